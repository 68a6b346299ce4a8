//! The running `cni-shim`, and its copy in the stable directory.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use cni_shim_entry::layout::COMMAND;

use super::Store;
use super::disk::{self, At};
use crate::executable;

/// The running program. The file at `own_path` may have been replaced since it began.
fn open(own_path: &Path) -> Result<File> {
    File::open("/proc/self/exe").or_else(|_| File::open(own_path)).at("read", own_path)
}

/// Whether the stable directory has a whole `cni-shim`, of any release.
pub fn is_installed(store: &Store) -> bool {
    let path = store.command_path();
    let is_as_written = |it: Metadata| it.is_file() && it.mode() & 0o7777 == disk::PROGRAM;
    path.symlink_metadata().is_ok_and(is_as_written) && executable::check_format(&path).is_ok()
}

/// Whether the stable directory's `cni-shim` is the running one, byte for byte.
pub fn is_same(store: &Store, own_path: &Path) -> Result<bool> {
    let (own, path) = (open(own_path)?, store.command_path());
    let copy = File::open(&path).at("read", &path)?;
    let size = |file: &File| file.metadata().map(|metadata| metadata.len()).ok();
    Ok(size(&own) == size(&copy)
        && super::hash(own, |_| {}).at("read", own_path)?
            == super::hash(copy, |_| {}).at("read", &path)?)
}

/// Copies the running program into the stable directory.
pub fn install(store: &Store, own_path: &Path) -> Result<()> {
    let staged = store.staging_dir().join(COMMAND);
    disk::write(&staged, open(own_path)?, disk::PROGRAM)?;
    disk::rename(&staged, &store.command_path())?;
    disk::sync(store.dir())
}
