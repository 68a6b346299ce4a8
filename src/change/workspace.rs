//! Where a change stages its files: in the locked store, or for a dry run in a temporary directory.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use nix::sys::statvfs::FsFlags;
use tempfile::TempDir;

use super::request::{Options, Request};
use crate::names::PluginName;
use crate::source::Stage;
use crate::store::Store;
use crate::store::lock::Lock;
use crate::store::place::{check_links, check_mount, mount_flags};
use crate::store::top::Found;

pub struct Workspace {
    pub stage: Stage,
    /// How each name in the stable directory looked when it was observed.
    pub found: BTreeMap<PluginName, Found>,
    /// The disk had no room for an adoption or a repair when the change began.
    pub is_disk_full: bool,
    store: Store,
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
                check_links(store)?;
            }
            if options.dry_run {
                temporary = Some(temporary_dir()?);
            } else {
                lock = Some(Lock::take(store, options.patience)?);
                // A newer cni-shim may have had the lock before.
                Store::open(store.dir())?;
            }
        }
        let is_disk_full = store.is_disk_full();
        if is_disk_full && lock.is_some() && matches!(request, Request::Rollback { .. }) {
            store.spend_reserve();
        }
        let staging = temporary.as_ref().map_or(store.staging_dir(), |dir| dir.path().into());
        let (stage, found) = (Stage::new(staging), BTreeMap::new());
        Ok(Self { stage, found, is_disk_full, store: store.clone(), lock, temporary })
    }

    /// False if there was nothing to uninstall. A store that has appeared since is not locked.
    pub fn is_open(&self) -> bool {
        self.lock.is_some() || self.temporary.is_some()
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        if self.lock.is_some() && self.store.is_prepared() {
            self.store.fill_reserve();
        }
    }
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
