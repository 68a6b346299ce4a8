//! Where a change stages its files: in the locked store, or for a dry run in a temporary directory.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::geteuid;
use tempfile::TempDir;

use super::{Options, Request};
use crate::k3s;
use crate::names::PluginName;
use crate::source::Stage;
use crate::store::Store;
use crate::store::lock::Lock;
use crate::store::top::Found;

pub struct Workspace {
    pub stage: Stage,
    /// How each name in the stable directory looked when it was observed.
    pub found: BTreeMap<PluginName, Found>,
    lock: Option<Lock>,
    temporary: Option<TempDir>,
}

impl Workspace {
    pub fn open(options: &Options, request: &Request) -> Result<Self> {
        let store = &options.store;
        let (mut lock, mut temporary) = (None, None);
        // With nothing to uninstall there is nothing to lock, and no need for a writable place.
        if store.exists() || !matches!(request, Request::Uninstall) {
            check_mount(store.dir())?;
            if !store.root().exists() {
                check_place(store)?;
            }
            if options.dry_run {
                temporary = Some(temporary_dir()?);
            } else {
                lock = Some(Lock::take(store, options.patience)?);
                // A newer cni-shim may have had the lock before.
                Store::open(store.dir())?;
            }
        }
        let staging = temporary.as_ref().map_or(store.staging_dir(), |dir| dir.path().into());
        let (stage, found) = (Stage::new(staging), BTreeMap::new());
        Ok(Self { stage, found, lock, temporary })
    }

    /// False if there was nothing to uninstall. A store that has appeared since is not locked.
    pub fn is_open(&self) -> bool {
        self.lock.is_some() || self.temporary.is_some()
    }
}

/// The flags of the mount that `path` is on, or would be made on.
pub fn mount_flags(path: &Path) -> FsFlags {
    path.ancestors().find_map(|dir| statvfs(dir).ok()).map_or(FsFlags::empty(), |disk| disk.flags())
}

fn check_mount(dir: &Path) -> Result<()> {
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
fn check_place(store: &Store) -> Result<()> {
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

/// A dry run writes nothing in the stable directory, but must run what it verifies.
fn temporary_dir() -> Result<TempDir> {
    let places = [std::env::temp_dir(), "/var/tmp".into(), "/run".into(), "/dev/shm".into()];
    let mut usable = places.iter().filter(|dir| !mount_flags(dir).contains(FsFlags::ST_NOEXEC));
    let private = std::os::unix::fs::PermissionsExt::from_mode(crate::store::disk::PRIVATE_DIR);
    let mut builder = tempfile::Builder::new();
    builder.prefix("cni-shim-").permissions(private);
    usable.find_map(|dir| builder.tempdir_in(dir).ok()).context(
        "a dry run needs a temporary directory in which programs can run; name one in TMPDIR",
    )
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
