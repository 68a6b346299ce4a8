//! The two sets of plugins, and configurations that several topics use.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use cni_shim_lab::{Attachment, Caller, Component, Netns, Test, files, network, sh};
use serde_json::{Value, json};

pub const FLANNEL: Component = Component::Upstream("flannel");
pub const STRACE: Component = Component::Program("strace");
pub const NAMES: [&str; 6] =
    ["bandwidth", "bridge", "flannel", "host-local", "loopback", "portmap"];

/// A test on a node that has both sets.
pub fn on_node(test: Test) -> Test {
    test.in_node().needs([Component::Native, Component::Plugins19])
}

/// The native bundle with no shim: a directory of links to it. Other plugins are Go's.
pub fn native() -> Caller {
    let links = linked("/opt/native", &Component::Native.path(), &NAMES);
    Caller { path: vec![links, Component::Plugins19.path()] }
}

/// The Go plugins, with upstream's flannel if the test has it.
pub fn go() -> Caller {
    let mut caller = Caller::new(Component::Plugins19.path());
    if FLANNEL.missing().is_none() {
        caller.path.push(linked("/opt/go", &FLANNEL.path(), &["flannel"]));
    }
    caller
}

pub fn linked(dir: impl Into<PathBuf>, program: &Path, names: &[&str]) -> PathBuf {
    let dir = dir.into();
    fs::create_dir_all(&dir).unwrap();
    for link in names.iter().map(|name| dir.join(name)).filter(|link| !link.is_symlink()) {
        symlink(program, link).unwrap();
    }
    dir
}

/// Runs `work` on a host with no links and no CNI state, and gives it that many new pods.
pub fn on_fresh_host<T: Send>(pods: usize, work: impl FnOnce(&[Netns]) -> T + Send) -> T {
    let host = Netns::new("host");
    let pods: Vec<_> = (1..=pods).map(|number| Netns::new(&format!("pod{number}"))).collect();
    let result = host.enter(|| work(&pods));
    sh("ip -all netns delete; rm -rf /var/lib/cni /tmp/state");
    result
}

/// `base`, with the members of `changes` put in.
pub fn merged(mut base: Value, changes: Value) -> Value {
    for (key, value) in changes.as_object().unwrap() {
        base[key] = value.clone();
    }
    base
}

pub fn list(plugins: impl IntoIterator<Item = Value>) -> Value {
    json!({"name": "net", "cniVersion": "1.1.0", "plugins": Vec::from_iter(plugins)})
}

/// bridge as the default gateway of 10.42.0.0/24, but for `changes`.
pub fn bridge(changes: Value) -> Value {
    let ipam = json!({"type": "host-local", "subnet": "10.42.0.0/24"});
    merged(json!({"type": "bridge", "isDefaultGateway": true, "ipam": ipam}), changes)
}

pub fn dual_stack() -> Value {
    let ranges = json!([[{"subnet": "10.42.0.0/24"}], [{"subnet": "fd00:42::/64"}]]);
    json!({"type": "host-local", "ranges": ranges})
}

/// k3s's default list at the latest version, on a node where flannel's daemon has run.
pub fn k3s_chain() -> Value {
    network::write_flannel_subnet();
    network::flannel_chain("1.1.0")
}

/// The pod's attachment, with a bandwidth limit in each direction.
pub fn limited(pod: &Netns) -> Attachment {
    let limits = json!({
        "ingressRate": 8_000_000, "ingressBurst": 800_000,
        "egressRate": 16_000_000, "egressBurst": 1_600_000,
    });
    pod.attachment().with_capability("bandwidth", limits)
}

/// The IDs of the node's processes that have this name, zombies included.
pub fn processes_named(name: &str) -> Vec<String> {
    let name_of = |pid: &str| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    files::names("/proc").into_iter().filter(|pid| name_of(pid).trim_end() == name).collect()
}
