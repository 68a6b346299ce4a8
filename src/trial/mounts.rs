//! Makes the machine's mounts read-only for the throwaway node, without waiting for any of them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cni_shim_kernel::mounts::{self, MountInfo};
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use crate::os;

/// File systems that a server or a daemon answers for, and so may never answer.
const REMOTE: [&str; 13] = [
    "9p", "afs", "autofs", "beegfs", "ceph", "cifs", "fuse", "fuseblk", "lustre", "nfs", "nfs4",
    "smb3", "virtiofs",
];

/// The options that a remount drops unless it repeats them.
const KEPT: [(&str, MsFlags); 3] =
    [("nosuid", MsFlags::MS_NOSUID), ("nodev", MsFlags::MS_NODEV), ("noexec", MsFlags::MS_NOEXEC)];

/// Makes every mount of this namespace read-only. The machine's own mounts stay as they are. Those
/// that hold none of the `needed` paths may be gone afterwards.
pub fn make_read_only(needed: &[&Path]) -> Result<()> {
    // From here on, no change reaches the namespace that this one is a copy of.
    change("/", MsFlags::MS_REC | MsFlags::MS_PRIVATE)?;
    set_all_read_only()
        .or_else(|_| remount_each(needed))
        .context("cannot make the machine's files read-only")
}

pub fn change(path: impl AsRef<Path>, flags: MsFlags) -> Result<()> {
    let path = path.as_ref();
    mount(None::<&str>, path, None::<&str>, flags, None::<&str>)
        .with_context(|| format!("cannot change the mount at {}", path.display()))
}

/// It takes Linux 5.12.
fn set_all_read_only() -> nix::Result<()> {
    let change = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY,
        attr_clr: 0,
        propagation: 0,
        userns_fd: 0,
    };
    let (path, size) = (c"/".as_ptr(), size_of_val(&change));
    // SAFETY: the path is a C string, and `change` has the given size. Both outlive the call.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            libc::AT_FDCWD,
            path,
            libc::AT_RECURSIVE,
            &change,
            size,
        )
    };
    Errno::result(result).map(drop)
}

/// A remount finds its mount by path, which asks each file system on the way. So the remote ones
/// are detached first. That can uncover others.
fn remount_each(needed: &[&Path]) -> Result<()> {
    let needed = Vec::from_iter(needed.iter().map(|path| os::real_path(path)));
    let mut mounts = reachable()?;
    while detach_remote(&mounts, &needed) {
        mounts = reachable()?;
    }
    for (path, info) in mounts {
        let kept = KEPT.iter().filter(|(option, _)| info.mount_options.contains_key(*option));
        let kept = MsFlags::from_iter(kept.map(|(_, flag)| *flag));
        let flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY | kept;
        change(path, flags).or_else(|error| {
            use Errno::{EACCES, EINVAL, ENAMETOOLONG, ENOENT, ENOTDIR, ESTALE};
            match error.downcast_ref() {
                // It has gone, or its path leads nowhere. Then a plugin cannot reach it either.
                Some(EACCES | EINVAL | ENAMETOOLONG | ENOENT | ENOTDIR | ESTALE) => Ok(()),
                _ => Err(error),
            }
        })?;
    }
    Ok(())
}

/// Returns whether it detached any. A mount takes those below it along.
fn detach_remote(mounts: &BTreeMap<PathBuf, MountInfo>, needed: &[PathBuf]) -> bool {
    let mut last: Option<&Path> = None;
    for (path, info) in mounts {
        // FUSE's types are such as `fuse.sshfs`.
        if info.fs_type.split('.').next().is_some_and(|kind| REMOTE.contains(&kind))
            && !needed.iter().any(|it| it.starts_with(path))
            && !last.is_some_and(|it| path.starts_with(it))
            && umount2(path, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW).is_ok()
        {
            last = Some(path);
        }
    }
    last.is_some()
}

/// The mounts that no other mount hides, by their paths.
fn reachable() -> Result<BTreeMap<PathBuf, MountInfo>> {
    let mounts = mounts::of("/proc/self".as_ref()).context("cannot read /proc/self/mountinfo")?;
    let mounts = Vec::from_iter(mounts.into_iter().map(|info| (info.mount_point.clone(), info)));
    let is_on_another = |info: &MountInfo| {
        info.pid != info.mnt_id && mounts.iter().any(|(_, other)| other.mnt_id == info.pid)
    };
    let root = mounts.iter().find(|(path, info)| path == Path::new("/") && !is_on_another(info));
    let root = root.context("/proc/self/mountinfo has no root")?.1.mnt_id;
    // `pid` is the ID of the parent mount.
    let children =
        BTreeMap::from_iter(mounts.iter().map(|(path, it)| ((it.pid, &**path), it.mnt_id)));
    // As the kernel does, this goes down from the root, and at each step to the topmost mount.
    let mount_at = |path: &Path| {
        Vec::from_iter(path.ancestors()).into_iter().rev().skip(1).fold(root, |mut id, step| {
            while let Some(child) = children.get(&(id, step)) {
                id = *child;
            }
            id
        })
    };
    Ok(mounts.iter().filter(|(path, info)| mount_at(path) == info.mnt_id).cloned().collect())
}
