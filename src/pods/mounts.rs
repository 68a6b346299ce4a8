//! The network namespaces that are mounted, as the container runtime sees them.
//!
//! A caller in a container or under systemd's sandboxing has other mounts than the runtime, so a
//! path that is missing for it proves nothing. The runtime's own table in `/proc` does.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cni_shim_kernel::mounts::{self, MountInfo};

use crate::node;

/// The inode of the PID namespace that the kernel starts with.
const FIRST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// Whose mounts were read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MountView {
    /// A runtime's daemon, or the machine's own first process.
    Node,
    /// The first process of a PID namespace in which no runtime runs. That is a node in a
    /// container after its runtime has stopped, or else just a container.
    ContainerInit,
    /// The node's processes are hidden, or are in another network namespace than this one.
    Nobody,
}

pub struct Mounts {
    pub view: MountView,
    /// Each namespace's mount point, with the directory in `/proc` of a process that has it.
    namespaces: BTreeMap<PathBuf, PathBuf>,
    /// The last part of each of those mount points.
    names: BTreeSet<OsString>,
    /// The device that every namespace is on.
    nsfs: Option<u64>,
}

impl Mounts {
    pub fn read() -> Self {
        let (init, own) = (Path::new("/proc/1"), Path::new("/proc/self"));
        let inode = |path: &Path| path.metadata().ok().map(|it| it.ino());
        let (runtimes, own_network) = (node::daemon_dirs(), inode(&own.join("net/dev")));
        let mut namespaces = BTreeMap::new();
        let mut witnesses = Vec::new();
        for process in runtimes.iter().map(PathBuf::as_path).chain([init, own]) {
            let Ok(table) = mounts::of(process) else { continue };
            for mount in table.iter().filter(|mount| mounts::is_netns(mount)) {
                namespaces.entry(mount.mount_point.clone()).or_insert_with(|| process.to_owned());
            }
            // Unlike `ns/net`, this file can be examined with no privilege.
            if inode(&process.join("net/dev")).is_some_and(|it| Some(it) == own_network) {
                witnesses.push((process, cni_state_is_bind_mounted(&table)));
            }
        }

        let is_machine = inode(&own.join("ns/pid")) == Some(FIRST_PID_NAMESPACE);
        let is_init = fs::read_link(own).is_ok_and(|pid| pid == Path::new("1"));
        let view = match witnesses.first() {
            Some((first, _)) if runtimes.iter().any(|runtime| runtime == first) => MountView::Node,
            _ if !runtimes.is_empty() => MountView::Nobody,
            Some((first, _)) if *first == init && is_machine => MountView::Node,
            Some((first, false)) if *first == init && !is_init => MountView::ContainerInit,
            _ => MountView::Nobody,
        };
        let names =
            namespaces.keys().filter_map(|point| point.file_name()).map(Into::into).collect();
        Self { view, namespaces, names, nsfs: device(&own.join("ns/net")) }
    }

    /// A path by which the namespace that a runtime calls `netns` may be opened, if it is mounted.
    pub fn find(&self, netns: &Path) -> Option<PathBuf> {
        self.names.get(netns.file_name()?)?;
        // The table has real paths, and /var/run is a link that this process may lack.
        let in_run = netns.strip_prefix("/var/run").map(|rest| Path::new("/run").join(rest));
        let resolved = || Some(netns.parent()?.canonicalize().ok()?.join(netns.file_name()?));
        let mount = (self.namespaces.get_key_value(netns))
            .or_else(|| self.namespaces.get_key_value(&in_run.ok()?))
            .or_else(|| self.namespaces.get_key_value(&resolved()?))?;
        Some(self.through(mount))
    }

    /// A path to each mounted namespace.
    pub fn all(&self) -> impl Iterator<Item = PathBuf> {
        self.namespaces.iter().map(|mount| self.through(mount))
    }

    /// The mount point itself if this process has the mount, and otherwise the way through `/proc`.
    fn through(&self, (point, process): (&PathBuf, &PathBuf)) -> PathBuf {
        if device(point) == self.nsfs {
            return point.clone();
        }
        process.join("root").join(point.strip_prefix("/").unwrap_or(point))
    }
}

fn device(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|it| it.dev())
}

/// Whether `/var/lib/cni` comes from a bind mount, as it does in a pod with a hostPath volume.
fn cni_state_is_bind_mounted(table: &[MountInfo]) -> bool {
    let above = table.iter().filter(|it| Path::new("/var/lib/cni").starts_with(&it.mount_point));
    above.max_by_key(|it| it.mount_point.as_os_str().len()).is_some_and(|mount| mount.root != "/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_path_volume_is_bind_mounted_and_a_disk_of_its_own_is_not() {
        let with = |line: &str| {
            let table = format!("1 0 8:1 / / rw - ext4 /dev/sda1 rw\n{line}");
            cni_state_is_bind_mounted(&mounts::parse(table.as_bytes()).unwrap())
        };
        assert!(!with("2 1 8:2 / /var rw - ext4 /dev/sda2 rw"));
        assert!(with("2 1 8:3 /var/lib /var/lib rw - ext4 /dev/b rw"));
    }
}
