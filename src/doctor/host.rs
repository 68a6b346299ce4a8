//! Faults of the node itself that look like network faults.

use std::path::Path;

use cni_shim_kernel::mounts::{self, MountOptFields};
use nix::sys::statvfs::FsFlags;

use super::{Finding, Id, Node};
use crate::catalog::{self, Requirement};
use crate::node::kubelet::{self, Kubelet};
use crate::node::{Kind, Runtime};
use crate::store::place::mount_flags;

pub fn check(node: &Node) -> Vec<Finding> {
    let requirer = |requirement| {
        let mut plugins = node.files.iter().flat_map(|file| &file.needs).filter(|need| need.wins);
        let requires =
            |name| catalog::get(name).is_some_and(|known| known.node.contains(&requirement));
        plugins.find(|need| requires(&need.plugin)).map(|need| need.plugin.as_str())
    };
    let kubelet = kubelet::read();
    let mut findings = Vec::new();
    // On a new node this fault stops the provider before it has written its configuration.
    let is_waiting = node.conf_dir.is_some() && node.files.is_empty();
    let user =
        requirer(Requirement::Flexvolume).or(is_waiting.then_some("a provider such as Calico"));
    findings.extend(user.and_then(|plugin| flexvolume(plugin, &kubelet)));
    findings.extend(node.runtime.as_ref().and_then(|runtime| cgroup_driver(runtime, &kubelet)));
    findings.extend(requirer(Requirement::SharedMounts).into_iter().flat_map(unshared_mounts));
    findings
}

fn flexvolume(plugin: &str, kubelet: &Kubelet) -> Option<Finding> {
    let dir = &kubelet.volume_plugin_dir;
    mount_flags(dir).contains(FsFlags::ST_RDONLY).then(|| {
        let cause =
            format!("it is on a read-only mount, so {plugin} cannot install its flexvolume driver");
        let remedy = "set kubelet's volumePluginDir and the pod's flexvolume host path to a \
                      writable directory, such as /var/lib/kubelet/volumeplugins";
        Finding::new(Id::FlexvolumeReadOnly, dir, cause, remedy)
    })
}

fn cgroup_driver(runtime: &Runtime, kubelet: &Kubelet) -> Option<Finding> {
    // k3s sets both sides itself, and what could not be read may set either.
    if runtime.k3s.is_some() || runtime.kind == Kind::Unknown || !runtime.unreadable.is_empty() {
        return None;
    }
    let config = kubelet.config.as_ref()?;
    let kubelets = kubelet.cgroup_driver.as_deref().unwrap_or("cgroupfs");
    let runtimes = if runtime.systemd_cgroup { "systemd" } else { "cgroupfs" };
    // containerd 1 cannot tell kubelet its driver.
    let keeps_its_own = || runtime.kind == Kind::Containerd1 || !kubelet.asks_for_cgroup_driver();
    (kubelets != runtimes && keeps_its_own()).then(|| {
        let name = &runtime.name;
        let setting = match runtime.kind {
            Kind::CriO => format!("cgroup_manager = {kubelets:?}"),
            _ => format!("SystemdCgroup = {}", !runtime.systemd_cgroup),
        };
        Finding::new(
            Id::CgroupDriverMismatch,
            config,
            format!(
                "kubelet's cgroup driver is {kubelets} and that of {name} is {runtimes}, which \
                 can make kubelet and pods crash-loop"
            ),
            format!(
                "set `cgroupDriver: {runtimes}` here, or `{setting}` for {name}, and restart it"
            ),
        )
    })
}

fn unshared_mounts(plugin: &str) -> Vec<Finding> {
    let table = mounts::of(Path::new("/proc/1")).unwrap_or_default();
    // Seen from a pod, a shared mount of the host is the master of the pod's own.
    let is_shared = |tag: &_| matches!(tag, MountOptFields::Shared(_) | MountOptFields::Master(_));
    let is_private = |point: &&str| {
        let mount = table.iter().rfind(|mount| mount.mount_point == Path::new(point));
        mount.is_some_and(|mount| !mount.opt_fields.iter().any(is_shared))
    };
    let finding = |point| {
        let cause = format!("it is not a shared mount, so the runtime cannot start {plugin}'s pod");
        let remedy = format!("run `mount --make-rshared {point}`, now and at each boot");
        Finding::new(Id::MountNotShared, Path::new(point), cause, remedy)
    };
    ["/", "/sys"].into_iter().filter(is_private).map(finding).collect()
}
