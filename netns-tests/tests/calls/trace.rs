//! `trace show` of pods that real containerd runs.

use cni_shim_lab::Component::{Containerd2, Containerd16, Plugins09, Plugins19, Shim};
use cni_shim_lab::{Component, Containerd, PodSpec, StableDir, Test};
use cni_shim_lab::{assert_nothing_left, network};
use serde_json::{Value, json};

pub fn tests() -> Vec<Test> {
    let test = |release| {
        Test::case(a_pod_shows_with_its_nested_calls, release)
            .needs([release, Shim, Plugins09, Plugins19])
    };
    vec![test(Containerd16).in_node(), test(Containerd2).in_node()]
}

/// Each call of `verb` on eth0 as `plugin(delegates)`.
fn outline(calls: &Value, verb: &str) -> String {
    let calls = calls.as_array().unwrap().iter();
    let calls = calls.filter(|call| call["verb"] == verb && call["interface"] == "eth0");
    let one = |call: &Value| {
        format!("{}({})", call["plugin"].as_str().unwrap(), outline(&call["calls"], verb))
    };
    calls.map(one).collect::<Vec<_>>().join(" ")
}

fn a_pod_shows_with_its_nested_calls(release: Component) {
    let dir = StableDir::new("/opt/cni/bin");
    dir.install_set(Plugins19);
    dir.install(Plugins09.path().join("flannel"), "flannel@0.9.0");
    network::write_flannel_subnet();
    let mut list = network::flannel_chain("0.4.0");
    let mut containerd = Containerd::start(release, dir.path(), &list);

    dir.run(["trace", "on"]);
    let pod = containerd.run(&PodSpec::new("web"));
    containerd.stop(&pod.id).unwrap();
    let calls = &dir.json(["trace", "show", "web"])["calls"];
    assert_eq!(outline(calls, "ADD"), "flannel(bridge(host-local())) portmap() bandwidth()");
    assert_eq!(outline(calls, "DEL"), "bandwidth() portmap() flannel(bridge(host-local()))");
    let is_loopback = |call: &&Value| call["plugin"] == "loopback" && call["calls"] == json!([]);
    assert_eq!(calls.as_array().unwrap().iter().filter(is_loopback).count(), 2);
    containerd.remove(&pod.id).unwrap();

    list["plugins"][0]["delegate"]["mtu"] = 7.into();
    containerd.set_network(&list);
    let error = containerd.try_run(&PodSpec::new("broken")).unwrap_err();
    let shown = dir.run(["trace", "show"]).stdout;
    let line = shown.lines().find(|line| line.contains("└─ ADD bridge")).expect(&shown);
    let (_, message) = line.split_once("exit 1: ").expect(line);
    assert!(shown.contains("Pod default/broken") && line.contains("core@1.9.1"), "{shown}");
    assert!(error.replace('\\', "").contains(message), "{message} is not in {error}");
    assert_nothing_left();
}
