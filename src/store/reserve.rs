//! Blocks and inodes that the store holds back, so that `rollback` works on a full disk.

use std::path::PathBuf;

use nix::fcntl::posix_fallocate;

use super::{Store, disk};

const RESERVE: &str = "reserve";
/// Enough for a generation, both copies of the state, an entry and a file that is set aside.
const FILES: usize = 8;
const FILE_SIZE: u32 = 128 << 10;

impl Store {
    /// Takes as much of the reserve as there is room for.
    pub fn fill_reserve(&self) {
        let _ = disk::ensure_dir(&self.path(RESERVE), disk::PRIVATE_DIR);
        let is_full = |path: &PathBuf| path.metadata().is_ok_and(|it| it.len() >= FILE_SIZE.into());
        for path in self.reserve_files().filter(|path| !is_full(path)) {
            if let Ok(file) = disk::open_or_create(&path, disk::PRIVATE_FILE) {
                let _ = posix_fallocate(&file, 0, FILE_SIZE.cast_signed().into());
            }
        }
    }

    pub fn spend_reserve(&self) {
        self.reserve_files().for_each(|path| drop(disk::remove(&path)));
    }

    fn reserve_files(&self) -> impl Iterator<Item = PathBuf> {
        (0..FILES).map(|index| self.path(RESERVE).join(index.to_string()))
    }
}
