//! No change among real releases is refused, on the configurations that real nodes have.

use std::env;

use cni_shim_lab::Component::{Native, Plugins11, Plugins19, Program, Upstream};
use cni_shim_lab::{Component, Guest, Run, StableDir, Test, files, network, sh};
use serde_json::json;

use crate::configs;
use crate::support::*;

pub fn tests() -> Vec<Test> {
    let changes = configs::ALL.map(|name| on_node(Test::case(soak_no_change_is_refused, name)));
    let mut tests = Vec::from(changes);
    let guest = Guest::new().block("nf_tables");
    let legacy = Test::new(without_nf_tables_the_native_plugins_are_refused).in_guest(guest);
    tests.push(on_node(legacy).needs([Program("iptables-legacy")]));
    tests
}

/// Stores a set of Go plugins as `core@VERSION`. Neither set has flannel, so it comes from upstream
/// or, failing that, stays the native one.
fn store(dir: &StableDir, set: Component, version: &str) {
    let (source, names) = (format!("/opt/{set}"), format!("{CHAIN},firewall,ptp,tuning"));
    for name in names.split(',') {
        files::copy_program(set.path().join(name), format!("{source}/{name}"));
    }
    if Upstream("flannel").missing().is_none() {
        files::copy_program(Upstream("flannel").path(), format!("{source}/flannel"));
    }
    dir.run(["install", "--no-activate", "--as", &format!("core@{version}"), &source]);
}

/// Goes from each of three releases to each other one. The full count is 102 changes in a row.
fn soak_no_change_is_refused(name: &str) {
    let config = configs::prepare(name);
    let dir = node(&config);
    for provider in ["calico", "cilium-cni"] {
        write_plugin(dir.path().join(provider), "exit 1");
    }
    store(&dir, Plugins11, "1.1.1");
    store(&dir, Plugins19, "1.9.1");
    let stored = dir.json(["install", "--native", "--no-activate"]);
    let (old, new, native) = ("core@1.1.1", "core@1.9.1", stored["installed"].as_array().unwrap());
    let native = native.last().unwrap().as_str().unwrap();
    dir.run(["use", old, "--no-trial"]);

    let count = if env::var_os("LAB_SOAK").is_some() { 102 } else { 6 };
    for bundle in [new, native, old, native, new, old].iter().cycle().take(count) {
        let change = dir.json(["use", bundle]);
        let steps = passed_steps(tried(&change["trial"], config["name"].as_str().unwrap()));
        assert!(steps.contains(&"no link left"), "{change:#}");
        assert_eq!(change["warnings"], json!([]));
    }
}

fn without_nf_tables_the_native_plugins_are_refused() {
    // A guest has its modules on a network mount, which Linux 5.10 hides from a trial.
    sh("modprobe ip_tables; modprobe ip6_tables
        for name in iptables ip6tables; do ln -sf /usr/sbin/$name-legacy /etc/alternatives/$name; done");
    let dir = node(&network::bridge_chain("1.0.0"));
    add_go_plugins(&Vec::from_iter(CHAIN.split(',')));
    dir.run(["install"]);
    dir.run(["test"]);

    // Behind these scripts the native plugins cannot tell preflight what they lack.
    for name in CHAIN.split(',') {
        sh(format!("ln -s {:?} /opt/native/{name}", Native.path()));
        write_plugin(format!("/opt/wrapped/{name}"), &format!("exec /opt/native/{name}"));
    }
    let mut install = dir.command(["install", "/opt/wrapped", "--as", "wrapped@1"]);
    let refusal = install.run().fails_with("refused, since a trial pod fails");
    assert!(
        refusal.says("step \"ADD pod 1\": portmap: ") && refusal.says("nf_tables"),
        "{refusal:?}"
    );
    assert!(files::same_content(dir.which("portmap"), Plugins19.path().join("portmap")));
    install.args(["--no-trial", "--dry-run"]).run().ok();
}
