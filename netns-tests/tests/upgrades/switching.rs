//! Switching plugins under live pods and under load.

use cni_shim_lab::Component::{self, Containerd2, Containerd16, Plugins11, Plugins19};
use cni_shim_lab::{
    Netns, StableDir, Test, assert_nothing_left, files, life_cycle, network, sh, under_load,
};
use serde_json::json;

use crate::support::{is_newest, on_node, snapshot};

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        on_node(Test::new(no_call_fails_through_a_thousand_switches)),
        on_node(Test::new(copying_over_one_entry_harms_no_other)),
    ];
    for release in [Containerd16, Containerd2] {
        tests.push(
            on_node(Test::case(pods_live_through_upgrade_and_rollback, release)).needs([release]),
        );
    }
    tests
}

fn pods_live_through_upgrade_and_rollback(release: Component) {
    life_cycle::run(release, &[Plugins11, Plugins19]);
}

fn no_call_fails_through_a_thousand_switches() {
    let dir = StableDir::new("/opt/cni/bin");
    // Each switch checks every build of its bundle, so the bundles hold only what the chain runs.
    for (set, bundle) in [(Plugins11, "core@1.1.1"), (Plugins19, "core@1.9.1")] {
        let only = "--only=bridge,host-local,portmap,bandwidth";
        dir.run(["install", set.path().to_str().unwrap(), only, "--as", bundle]);
    }
    let (caller, chain) = (dir.caller(), network::bridge_chain("1.0.0"));
    let pods: Vec<_> = (0..4).map(|worker| Netns::new(&format!("pod{worker}"))).collect();

    let life = |worker: usize| {
        let ports = json!([{"hostPort": 8000 + worker, "containerPort": 80, "protocol": "tcp"}]);
        let mut pod = pods[worker].attachment();
        // A hostPort takes twenty processes, and four at once would starve the switches.
        if worker == 0 {
            pod = pod.with_capability("portMappings", ports);
        }
        let result = caller.add(&chain, &pod).unwrap();
        caller.del(&chain, &pod, Some(&result)).unwrap();
    };
    // The first ADD makes the bridge and portmap's base chains, which the Go plugins race for.
    life(0);
    let lives = under_load(pods.len(), life, || {
        for bundle in ["core@1.1.1", "core@1.9.1"].iter().cycle().take(1000) {
            assert_eq!(dir.json(["use", bundle])["changed"], true);
        }
    });

    println!("pod lives for each worker: {lives:?}");
    assert!(lives.iter().all(|lives| *lives > 1), "a worker stood still: {lives:?}");
    assert_nothing_left();
}

fn copying_over_one_entry_harms_no_other() {
    let dir = StableDir::new("/opt/cni/bin");
    dir.install_set(Plugins19);
    let before = snapshot(dir.path());

    sh(format!("cp -f {:?} {:?}", Plugins11.path().join("portmap"), dir.path().join("portmap")));

    let after = snapshot(dir.path());
    let changed: Vec<_> = before.lines().filter(|line| !after.contains(line)).collect();
    assert!(matches!(changed[..], [line] if line.ends_with(" ./portmap")), "{changed:?}");
    for plugin in files::names(Plugins19.path()) {
        assert_eq!(is_newest(&dir, &plugin), plugin != "portmap", "{plugin}");
    }
    let (chain, pod) = (network::bridge_chain("1.0.0"), Netns::new("pod").attachment());
    let result = dir.caller().add(&chain, &pod).unwrap();
    dir.caller().del(&chain, &pod, Some(&result)).unwrap();
    assert_nothing_left();
}
