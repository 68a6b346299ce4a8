//! What several topics share.

use std::fmt;
use std::path::Path;

use cni_shim_lab::Component::{self, Multicall, Plugins09, Plugins11, Plugins19, Shim};
use cni_shim_lab::k3s::Release;
use cni_shim_lab::traffic::{Protocol, Server, reach};
use cni_shim_lab::{Attachment, Caller, Containerd, K3s, Netns, Output, Pod, StableDir, Test};
use cni_shim_lab::{files, network, sh, under_load, wait_for};
use serde_json::{Value, json};

/// Every plugin that a pod runs on k3s.
pub const CHAIN: [&str; 6] =
    ["loopback", "flannel", "bridge", "host-local", "portmap", "bandwidth"];

/// Puts a test on a node that has cni-shim, every set of Go plugins and the k3s model.
pub fn on_node(test: Test) -> Test {
    test.in_node().needs([Shim, Multicall, Plugins09, Plugins11, Plugins19])
}

/// k3s's default network, at the newest cniVersion that the flannel of `Plugins09` speaks.
pub fn k3s_network() -> Value {
    network::write_flannel_subnet();
    network::flannel_chain("0.4.0")
}

/// How a bin dir is kept. Symlinks are the control: they show that a test can fail.
#[derive(Clone, Copy, PartialEq)]
pub enum Keeper {
    CniShim,
    Symlinks,
}

impl Keeper {
    pub const BOTH: [Self; 2] = [Self::CniShim, Self::Symlinks];

    /// Makes `set` the plugins in `dir`.
    pub fn switch(self, dir: &StableDir, set: Component) {
        match self {
            Self::CniShim => drop(dir.install_set(set)),
            Self::Symlinks => drop(sh(format!(
                "mkdir -p {dir:?}; cp -r {:?} /opt; ln -sf /opt/{set}/* {dir:?}",
                set.path(),
                dir = dir.path(),
            ))),
        }
    }
}

impl fmt::Display for Keeper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::CniShim { "cni-shim" } else { "symlinks" })
    }
}

/// Fills `dir` with plain copies of `set`, as a node without cni-shim has them.
pub fn copy_plugins(set: Component, dir: &StableDir) {
    sh(format!("mkdir -p {dir:?}; cp {:?}/* {dir:?}", set.path(), dir = dir.path()));
}

pub fn version(caller: &Caller, plugin: &str) -> Output {
    caller.call("VERSION", &json!({"cniVersion": "0.4.0", "type": plugin}), &Attachment::default())
}

/// Whether `plugin` is answered by release 1.9, the only one here that speaks cniVersion 1.1.0.
#[track_caller]
pub fn is_newest(dir: &StableDir, plugin: &str) -> bool {
    let answer = version(&dir.caller(), plugin).ok().json();
    answer["supportedVersions"].as_array().unwrap().contains(&json!("1.1.0"))
}

/// Runs `action` while each of `plugins` is called over and over, and must always answer.
pub fn with_no_gap(dir: &StableDir, plugins: &[&str], action: impl FnOnce()) {
    let call = |worker: usize| drop(version(&dir.caller(), plugins[worker]).ok());
    under_load(plugins.len(), call, action);
}

/// Asserts that the life of the first pod after a k3s upgrade is enough to have `release` followed.
///
/// No call waits for that, so the pod itself may get the release before, though never a mix of the two.
pub fn assert_follows(k3s: &K3s, release: &Release, containerd: &Containerd, first_pod: Pod) {
    containerd.delete(&first_pod);
    let [added, deleted] = ["ADD", "DEL"].map(|verb| k3s.served(verb, &first_pod.id));
    assert!(added.len() == 1 && added == deleted, "{added:?}, then {deleted:?}");
    let multicall = k3s.bin(release).join("cni");
    wait_for("the sync", || files::same_content(k3s.stable_dir().which("bridge"), &multicall));
}

#[track_caller]
pub fn assert_reachable(pod: &Pod) {
    let _server = Server::start(&pod.id, &pod.netns, 80);
    assert_eq!(reach(&Netns::host(), Protocol::Tcp, (pod.address, 80)).server, pod.id);
}

/// Every name, link and content under `dir`.
pub fn snapshot(dir: &Path) -> String {
    sh(format!(
        "cd {dir:?}; (find . -printf '%p %y %m %l\\n'; find . -type f -exec cksum {{}} +) | sort"
    ))
}
