//! A node under a real kubelet, after a bare `install`. It has no timer.

use std::time::Instant;

use cni_shim_lab::Component::{self, Containerd2, Containerd16, Native, Plugins19, Shim};
use cni_shim_lab::containerd::PAUSE_IMAGE;
use cni_shim_lab::{
    Containerd, Daemon, Kube, Netns, Run, StableDir, Test, assert_nothing_left, files, leases,
    network, records, sh, traffic, wait_for,
};
use serde_json::{Value, json};

use crate::kubelet::{self, is_ready};
use crate::support::BIN_DIR;

pub fn tests() -> Vec<Test> {
    let cases = |release| {
        [
            Test::case(a_full_range_takes_pods_again, release),
            Test::case(a_deleted_pod_leaves_nothing_whatever_has_changed, release),
        ]
        .map(|test| test.needs([release, Shim, Native, Plugins19]))
    };
    let tests = [Containerd16, Containerd2].into_iter().flat_map(cases);
    tests.map(|test| test.in_node().needs(Kube::NEEDS).needs(kubelet::NEEDS)).collect()
}

struct Node {
    dir: StableDir,
    /// Its range has two addresses.
    list: Value,
    containerd: Containerd,
    kube: Kube,
    _rest: (Netns, Daemon),
}

impl Node {
    fn start(release: Component) -> Self {
        for name in ["bandwidth", "bridge", "firewall", "host-local", "loopback", "portmap"] {
            files::copy_program(Plugins19.path().join(name), format!("{BIN_DIR}/{name}"));
        }
        let (lan, dir) = (traffic::lan(), StableDir::new(BIN_DIR));
        let mut list = network::bridge_chain("1.0.0");
        list["plugins"][0]["ipam"]["ranges"][0][0]["rangeEnd"] = "10.42.0.3".into();
        list["plugins"].as_array_mut().unwrap().push(json!({"type": "firewall"}));
        let containerd = Containerd::start(release, BIN_DIR, &list);
        dir.run(["install"]);
        let kube = Kube::start();
        Self { dir, list, containerd, kube, _rest: (lan, kubelet::start(traffic::NODE)) }
    }

    fn run(&self, name: &str) {
        let ports = json!([{"containerPort": 80, "hostPort": 8080}]);
        self.kube.create(&json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "annotations": {"kubernetes.io/egress-bandwidth": "100M"}},
            "spec": {
                "nodeName": "node",
                "enableServiceLinks": false,
                "terminationGracePeriodSeconds": 1,
                "containers": [{"name": "main", "image": PAUSE_IMAGE, "ports": ports}],
            },
        }));
        wait_for(&format!("the pod {name}"), || is_ready(&self.kube.get(&["pod", name])));
    }

    fn delete(&self, name: &str) {
        self.kube.kubectl().args(["delete", "pod", name]).run().ok();
    }
}

fn a_full_range_takes_pods_again(release: Component) {
    const GRACE_LEFT: i64 = 15;
    let node = Node::start(release);
    for container in ["a", "b"].map(|digit| digit.repeat(64)) {
        let netns = Netns::new(&container);
        node.dir.caller().add(&node.list, &netns.attachment()).unwrap();
        netns.crash();
    }
    node.dir.wait_for_heal();
    let (age, start) = (120 - GRACE_LEFT, Instant::now());
    sh(format!("find /var/lib/cni -type f -exec touch -d '{age} seconds ago' {{}} +"));
    let records = node.dir.path().join(".cni-shim/attachments");
    files::names(&records).iter().for_each(|name| records::age(&records.join(name), age));
    assert_eq!(leases().len(), 2);

    node.run("web");
    println!("it ran after {:?}, of which {GRACE_LEFT} s were the grace", start.elapsed());
    assert!(node.dir.run(["status"]).says("free the address"));
}

fn a_deleted_pod_leaves_nothing_whatever_has_changed(release: Component) {
    let mut node = Node::start(release);
    // So that it is the DEL which frees all.
    let _held_off = node.dir.hold_heal_off();
    for change in ["portmap", "bandwidth", "firewall", "name"] {
        node.run(change);
        let mut list = node.list.clone();
        list["plugins"].as_array_mut().unwrap().retain(|plugin| plugin["type"] != change);
        if change == "name" {
            list["name"] = "renamed".into();
        }
        node.containerd.set_network(&list);
        node.delete(change);
        assert_nothing_left();
        node.containerd.set_network(&node.list);
    }

    node.dir.run(["install", "--native", "--only=portmap"]);
    node.run("native");
    files::copy_program(Plugins19.path().join("portmap"), format!("{BIN_DIR}/portmap"));
    node.delete("native");
    assert_nothing_left();
}
