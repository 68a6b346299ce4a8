//! Network namespaces.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use nix::sched::{CloneFlags, setns};
use nix::sys::statfs::{NSFS_MAGIC, fstatfs};

use crate::{Context, Error, Result, mounts};

const CURRENT: &str = "/proc/self/ns/net";

pub struct Netns(File);

impl Netns {
    pub fn open(path: &str) -> Result<Self> {
        Self::open_if_alive(path)?
            .ok_or_else(|| Error::new(format!("there is no network namespace at {path:?}")))
    }

    /// `None` if the path is empty, missing, or the plain file that an unmounted namespace leaves.
    pub fn open_if_alive(path: &str) -> Result<Option<Self>> {
        let file = match File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened.cannot(format_args!("open the network namespace {path:?}"))?,
        };
        let filesystem = fstatfs(&file).cannot(format_args!("examine {path:?}"))?;
        Ok((filesystem.filesystem_type() == NSFS_MAGIC).then_some(Self(file)))
    }

    /// Runs `work` inside the namespace. A socket opened there stays there.
    pub fn enter<T, E: From<Error>>(
        &self,
        work: impl FnOnce() -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        let home = File::open(CURRENT).cannot("open the plugin's own network namespace")?;
        setns(&self.0, CloneFlags::CLONE_NEWNET).cannot("enter the container's namespace")?;
        let result = work();
        setns(home, CloneFlags::CLONE_NEWNET).cannot("leave the container's namespace")?;
        result
    }
}

impl AsFd for Netns {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Where other network namespaces are mounted, as a runtime mounts each pod's.
pub fn mounted() -> Result<Vec<String>> {
    let mounts = mounts::of("/proc/self".as_ref()).cannot("list the mounts")?;
    let namespaces = mounts.into_iter().filter(mounts::is_netns);
    let paths = namespaces.map(|mount| mount.mount_point.to_string_lossy().into_owned());
    Ok(paths.filter(|path| !is_current(path)).collect())
}

/// Whether `path` names the namespace that this process is in.
pub fn is_current(path: &str) -> bool {
    let identity = |path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    identity(path).is_some_and(|theirs| Some(theirs) == identity(CURRENT))
}
