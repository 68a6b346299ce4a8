//! Whether a directory is a fit place for plugins that run as root.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::geteuid;

use super::Store;
use crate::k3s;

/// The flags of the mount that `path` is on, or would be made on.
pub fn mount_flags(path: &Path) -> FsFlags {
    path.ancestors().find_map(|dir| statvfs(dir).ok()).map_or(FsFlags::empty(), |disk| disk.flags())
}

pub fn check_mount(dir: &Path) -> Result<()> {
    let (flags, dir) = (mount_flags(dir), dir.display());
    ensure!(
        !flags.contains(FsFlags::ST_RDONLY),
        "{dir} is on a read-only file system; remount it read-write, or choose another with --dir"
    );
    ensure!(
        !flags.contains(FsFlags::ST_NOEXEC),
        "{dir} is mounted noexec, so no plugin can run there; remount it with exec, or choose \
         another with --dir"
    );
    Ok(())
}

/// Links can lead `--dir` to where k3s would remove the store, or where entries could not see it upgrade.
pub fn check_links(store: &Store) -> Result<()> {
    let dir = store.dir();
    ensure!(
        !k3s::is_bin(dir),
        "{} belongs to one release of k3s, and the next upgrade leaves it behind; use k3s's \
         data/cni, or make the runtime's bin dir a real directory",
        dir.display()
    );
    let multicall = dir.join(k3s::MULTICALL).canonicalize().unwrap_or_default();
    ensure!(
        store.k3s().is_some() || !multicall.parent().is_some_and(k3s::is_bin),
        "k3s keeps its links in {}, but its upgrades cannot be followed from there; make k3s's \
         data/cni the real directory, and name that with --dir",
        dir.display()
    );
    Ok(())
}

/// A warning if users other than root can change what is at `path`.
pub fn exposure(path: &Path) -> Option<String> {
    let metadata = path.metadata().ok()?;
    let is_trusted = [0, geteuid().as_raw()].contains(&metadata.uid());
    (!is_trusted || metadata.mode() & 0o022 != 0).then(|| {
        format!(
            "{0} can be written by users other than root, who can so run anything as root; \
             `chown root` and `chmod go-w` it",
            path.display()
        )
    })
}
