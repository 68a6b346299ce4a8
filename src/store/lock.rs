//! The locks that a change holds: k3s's, where there is one, and then the store's.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Result, ensure};
use cni_shim_entry::layout::STATE;
use nix::unistd::geteuid;

use super::Store;
use super::disk::{self, At};

#[derive(Clone, Copy)]
pub enum Patience {
    /// Wait, and tell the user so through this function.
    Forever(fn(&str)),
    Until(Instant),
}

/// A lock was held for longer than the patience that was given.
#[derive(Debug)]
pub struct Busy(PathBuf);

impl fmt::Display for Busy {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "another process holds {}", self.0.display())
    }
}

impl std::error::Error for Busy {}

/// The right to change a store, and its empty staging directory.
///
/// If the directories were made for this lock and no state was written, they go with it: a first
/// change that is refused leaves nothing behind.
pub struct Lock {
    store: Store,
    /// Outermost first.
    made: Vec<PathBuf>,
    /// Released only after `drop` has cleaned up.
    files: Vec<File>,
}

impl Lock {
    pub fn take(store: &Store, patience: Patience) -> Result<Self> {
        let mut lock = Self { store: store.clone(), made: Vec::new(), files: Vec::new() };
        let k3s = store.k3s().map(|k3s| flock(&k3s.lock_path(), "k3s or cni-shim", patience));
        let k3s = k3s.transpose()?;
        let path = store.path("lock");
        let own = loop {
            lock.make_dirs()?;
            let file = flock(&path, "another cni-shim", patience)?;
            // Whoever held it may have removed the store.
            let held = file.metadata().at("read", &path)?.ino();
            if path.metadata().is_ok_and(|metadata| metadata.ino() == held) {
                break file;
            }
        };
        lock.files.extend([own].into_iter().chain(k3s));
        // The directory itself stays between changes, so that `prune` needs no room on a full disk.
        disk::ensure_dir(&store.staging_dir(), disk::PRIVATE_DIR)?;
        disk::empty(&store.staging_dir())?;
        Ok(lock)
    }

    fn make_dirs(&mut self) -> Result<()> {
        let root = self.store.root();
        let missing: Vec<_> = root.ancestors().take_while(|dir| !dir.exists()).collect();
        for dir in missing.into_iter().rev() {
            if disk::ensure_dir(dir, disk::PUBLIC_DIR)? {
                self.made.push(dir.into());
            }
        }
        let metadata = root.symlink_metadata().at("read", &root)?;
        let is_trusted = [0, geteuid().as_raw()].contains(&metadata.uid());
        ensure!(
            metadata.is_dir() && is_trusted && metadata.mode() & 0o022 == 0,
            "{} must be a directory that only root can write to, since it decides what runs as \
             root; check what is in it, then correct its owner and mode or move it away",
            root.display()
        );
        Ok(())
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let root = self.store.root();
        if !self.files.is_empty() {
            // The next change removes whatever cannot be removed now.
            let _ = disk::empty(&self.store.staging_dir());
            if self.made.contains(&root) && !self.store.path(STATE).exists() {
                let _ = disk::remove(&root);
            }
        }
        for dir in self.made.iter().rev() {
            let _ = fs::remove_dir(dir);
        }
    }
}

/// Only its owner can open the file, so nobody else can hold changes up.
fn flock(path: &Path, holder: &str, patience: Patience) -> Result<File> {
    let file = disk::open_or_create(path, disk::PRIVATE_FILE)?;
    loop {
        match (file.try_lock(), patience) {
            (Ok(()), _) => return Ok(file),
            (Err(TryLockError::Error(error)), _) => return Err(error).at("lock", path),
            (_, Patience::Forever(say)) => {
                say(&format!("waiting for {holder} to release {}", path.display()));
                return file.lock().at("lock", path).map(|()| file);
            }
            (_, Patience::Until(end)) if Instant::now() >= end => {
                return Err(Busy(path.into()).into());
            }
            _ => thread::sleep(Duration::from_millis(5)),
        }
    }
}
