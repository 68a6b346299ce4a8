//! File operations whose errors name the path, and whose modes do not depend on the umask.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};

pub const PUBLIC_DIR: u32 = 0o755;
pub const PRIVATE_DIR: u32 = 0o700;
pub const PROGRAM: u32 = 0o755;
pub const PRIVATE_PROGRAM: u32 = 0o700;
pub const PUBLIC_FILE: u32 = 0o644;
pub const PRIVATE_FILE: u32 = 0o600;

/// The mode for a copy of a program that has `mode`. What other users cannot read stays private.
pub fn program_mode(mode: u32) -> u32 {
    if mode & 0o004 == 0 { PRIVATE_PROGRAM } else { PROGRAM }
}

/// The mode for a copy of the program at `path`.
pub fn program_mode_of(path: &Path) -> Result<u32> {
    Ok(program_mode(path.metadata().at("read", path)?.permissions().mode()))
}

/// Adds "cannot `verb` `path`" to an error.
pub trait At<T> {
    fn at(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(Into::into).with_context(|| format!("cannot {verb} {}", path.display()))
    }
}

/// Makes a new file, to read and write.
pub fn create(path: &Path, mode: u32) -> Result<File> {
    let file = File::options().read(true).write(true).create_new(true).mode(mode).open(path);
    let file = file.at("create", path)?;
    file.set_permissions(Permissions::from_mode(mode)).at("set the mode of", path)?;
    Ok(file)
}

/// Opens a file to update or to lock, and leaves what is in it.
pub fn open_or_create(path: &Path, mode: u32) -> Result<File> {
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .mode(mode)
        .open(path)
        .at("open", path)
}

/// Makes a new file, with its content on the disk.
pub fn write(path: &Path, mut content: impl Read, mode: u32) -> Result<()> {
    let mut file = create(path, mode)?;
    io::copy(&mut content, &mut file).and_then(|_| file.sync_all()).at("write", path)
}

pub fn make_dir(path: &Path, mode: u32) -> Result<()> {
    DirBuilder::new().mode(mode).create(path).at("create", path)
}

/// Makes a directory if it is missing, with its name on the disk. Returns whether it did.
pub fn ensure_dir(path: &Path, mode: u32) -> Result<bool> {
    if path.is_dir() {
        return Ok(false);
    }
    match DirBuilder::new().mode(mode).create(path) {
        Err(_) if path.is_dir() => Ok(false),
        made => made.at("create", path).and_then(|()| sync_parent(path)).map(|()| true),
    }
}

/// Makes `path` a link to `target`, unless it is one. A wrong link serves nobody, so it may vanish.
pub fn ensure_link(target: &Path, path: &Path) -> Result<()> {
    if fs::read_link(path).is_ok_and(|found| found == target) {
        return Ok(());
    }
    remove(path)?;
    symlink(target, path).at("create", path)
}

pub fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).at("put in place", to)
}

/// Flushes a file, or the names in a directory, to the disk.
pub fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).at("flush", path)
}

pub fn sync_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), sync)
}

/// Removes a file, a link or a whole tree, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    let removed = path.symlink_metadata().and_then(|metadata| match metadata.is_dir() {
        true => fs::remove_dir_all(path),
        false => fs::remove_file(path),
    });
    match removed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.at("remove", path),
    }
}

/// Removes all that is in a directory.
pub fn empty(dir: &Path) -> Result<()> {
    list(dir)?.iter().try_for_each(|name| remove(&dir.join(name)))
}

/// The names in a directory, in order. One that does not exist has none.
pub fn list(dir: &Path) -> Result<Vec<OsString>> {
    let mut names = match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        files => files
            .and_then(|files| files.map(|file| Ok(file?.file_name())).collect())
            .at("list", dir)?,
    };
    names.sort();
    Ok(names)
}

/// Whether `error` comes of a disk with no room.
pub fn is_full(error: &anyhow::Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|it| matches!(it.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
}

/// The error with its causes, and the remedy for those that any operation on a disk can meet.
pub fn explain(error: &anyhow::Error) -> String {
    format!("{error:#}{}", remedy(error).unwrap_or_default())
}

pub fn remedy(error: &anyhow::Error) -> Option<&'static str> {
    let cause = error.chain().find_map(|cause| cause.downcast_ref::<io::Error>());
    Some(match cause?.kind() {
        ErrorKind::PermissionDenied if !nix::unistd::geteuid().is_root() => {
            "; run cni-shim as root"
        }
        ErrorKind::PermissionDenied => "; check its mode, its attributes and the security policy",
        _ if is_full(error) => {
            "; the disk is full: free some space, as with `cni-shim prune --keep 0`, and try again"
        }
        ErrorKind::ReadOnlyFilesystem => "; remount it read-write",
        _ => return None,
    })
}
