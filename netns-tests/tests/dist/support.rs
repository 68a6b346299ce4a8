//! The files of `dist/`, and what every way of installing must be able to do.

use std::path::PathBuf;

use cni_shim_lab::{Caller, Component, Netns, assert_nothing_left, network, sh};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const BIN_DIR: &str = "/opt/cni/bin";
pub const HELM: Component = Component::Program("helm");
pub const PROMTOOL: Component = Component::Program("promtool");

/// `dist/cni-shim-VERSION-ENDING`.
pub fn shipped(ending: &str) -> PathBuf {
    Component::Dist.path().join(format!("cni-shim-{VERSION}-{ending}"))
}

/// Makes changes to `/usr` private to this node.
pub fn own_usr() {
    cni_shim_lab::node::assert_inside();
    sh("mkdir -p /run/usr/upper /run/usr/work
        mount -t overlay -o lowerdir=/usr,upperdir=/run/usr/upper,workdir=/run/usr/work node /usr");
}

/// With `cni_shim` installs Go's plugins and then the native ones, and attaches a pod with each.
pub fn assert_installs_and_attaches(cni_shim: &str) {
    for source in [format!("{:?}", Component::Plugins19.path()), "--native".into()] {
        sh(format!("cd /; {cni_shim} install {source}"));
        assert_attaches();
    }
    let version = sh(format!("{BIN_DIR}/cni-shim --version"));
    assert!(
        version.contains("tuned") && version.contains(&format!("native@{VERSION}")),
        "{version}"
    );
}

pub fn assert_attaches() {
    let (caller, pod) = (Caller::new(BIN_DIR), Netns::new("pod"));
    let chain = network::bridge_chain("1.0.0");
    let result = caller.add(&chain, &pod.attachment()).unwrap();
    sh(format!("ping -c1 -W30 {}", network::address(&result)));
    caller.del(&chain, &pod.attachment(), Some(&result)).unwrap();
    assert_nothing_left();
    sh("ip netns delete pod");
}

/// A portmap that only gives this version in its banner, and answers VERSION.
pub fn portmap(version: &str) -> String {
    let answer = r#"{"cniVersion":"1.0.0","supportedVersions":["0.4.0","1.0.0"]}"#;
    format!(
        "#!/bin/sh\n[ -n \"$CNI_COMMAND\" ] && echo '{answer}' || echo 'CNI portmap plugin v{version}' >&2\n"
    )
}

/// The value of the metric `cni_shim_NAME` on a page. `name` includes its labels.
pub fn sample(page: &str, name: &str) -> Option<u64> {
    let start = format!("cni_shim_{name} ");
    page.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok())
}
