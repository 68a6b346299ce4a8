//! The running `cni-shim`, and its copy in the stable directory.

use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::Result;
use cni_shim_entry::layout::COMMAND;
use cni_shim_kernel::process::Program;
use semver::Version;

use super::Store;
use super::disk::{self, At};
use crate::executable;

/// How long another `cni-shim` is waited for.
const PATIENCE: Duration = Duration::from_secs(5);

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

/// The version of the stable directory's `cni-shim`, if it is later than the running one's.
pub fn later_version(store: &Store) -> Option<Version> {
    let path = &store.command_path();
    let output = Program { path, args: &["-V"], env: &[], stdin: b"", timeout: PATIENCE }.run();
    let line = String::from_utf8(output.ok()?.stdout).ok()?;
    let version: Version = line.trim().strip_prefix("cni-shim ")?.parse().ok()?;
    (version > env!("CARGO_PKG_VERSION").parse().ok()?).then_some(version)
}

/// Copies the running program into the stable directory.
///
/// A call that has just started the earlier program would refuse a store of a later format. So in a
/// store that is about to be migrated, this also waits for such calls to reach their builds.
pub fn install(store: &Store, own_path: &Path) -> Result<()> {
    let [staged, earlier] = [COMMAND, "earlier"].map(|name| store.staging_dir().join(name));
    disk::write(&staged, open(own_path)?, disk::PROGRAM)?;
    if store.needs_migration() {
        let _ = fs::hard_link(store.command_path(), &earlier);
    }
    disk::rename(&staged, &store.command_path())?;
    disk::sync(store.dir())?;

    // The kernel lets nobody open a running program for writing.
    let is_busy = |error: io::Error| error.kind() == io::ErrorKind::ExecutableFileBusy;
    let end = Instant::now() + PATIENCE;
    while File::options().write(true).open(&earlier).is_err_and(is_busy) && Instant::now() < end {
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
