//! Live pods in the table that cni-shim 0.2 wrote for them.

use std::collections::BTreeSet;

use cni_shim_lab::Component::Shim;
use cni_shim_lab::traffic::Protocol::Tcp;
use cni_shim_lab::traffic::{NEIGHBOUR, NODE, NODE_V6, Server, reach};
use cni_shim_lab::{Netns, StableDir, Test, assert_nothing_left, cache, files, sh};
use serde_json::{Value, json};

use crate::site::{self, GATEWAY, Plugins, Pod, on_site, tcp};

/// What `nft list table` showed once that release had set up the pods `first` and `second`.
const TABLE: &str = include_str!("table-0.2.nft");

pub fn tests() -> Vec<Test> {
    on_site([Test::new(its_pods_work_are_healed_and_leave_nothing).needs([Shim])])
}

fn chain() -> Value {
    let mut bridge = site::bridge();
    bridge["ipMasq"] = true.into();
    let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
    json!({"cniVersion": "1.1.0", "name": "cbr0", "plugins": [bridge, portmap]})
}

/// The lines that a pod's CHECK and DEL need, which that release still serves: all but the list of
/// the node's addresses.
fn essentials(table: &str) -> BTreeSet<&str> {
    let lines = table.lines().filter(|line| !line.contains("goto hostport_dnat"));
    lines
        .map(|line| {
            line.trim().trim_start_matches("elements = { ").trim_end_matches([',', '}', ' '])
        })
        .collect()
}

fn its_pods_work_are_healed_and_leave_nothing() {
    let (lan, dir) = (site::lan(), StableDir::new("/opt/stable"));
    let _neighbour = Server::start("neighbour", &lan, 80);
    files::write("/etc/cni/net.d/10-pods.conflist", chain().to_string());
    dir.run(["install", "--native", "--no-trial", "--conf-dir", "/etc/cni/net.d"]);
    let attach = |name: &'static str, port: u16| {
        let pod = Pod::attach(name, Plugins::Native, &site::bridge());
        let attachment = pod.netns.attachment().with_capability("portMappings", json!([tcp(port)]));
        cache::write(cache::RUNTIME, &chain(), &attachment, &pod.result);
        (name, port, pod, attachment)
    };
    let pods = [attach("first", 8001), attach("second", 8002)];
    files::write("/tmp/table", TABLE);
    sh("nft -f /tmp/table; echo 1 >/proc/sys/net/ipv4/conf/cni0/route_localnet");
    let assert_all_work = || {
        for (name, port, pod, _) in &pods {
            assert_eq!(reach(&lan, Tcp, (NODE, *port)).server, *name);
            assert_eq!(reach(&lan, Tcp, (NODE_V6, *port)).server, *name);
            assert_eq!(reach(&pod.netns, Tcp, (NODE, *port)).client, GATEWAY);
            assert_eq!(reach(&Netns::host(), Tcp, ([127, 0, 0, 1], *port)).client, GATEWAY);
            assert_eq!(reach(&pod.netns, Tcp, (NEIGHBOUR, 80)).client, NODE);
        }
    };
    assert_all_work();
    let listing = || sh("nft list table inet cni_shim");
    let loaded = listing();

    dir.run(["heal"]);
    assert_eq!(listing(), loaded, "nothing was wrong");
    sh("ip address add 203.0.113.7 dev lo");
    dir.run(["heal"]);
    assert_eq!(reach(&lan, Tcp, ([203, 0, 113, 7], 8001)).server, "first");

    let newer =
        Netns::new("newer").attachment().with_capability("portMappings", json!([tcp(8003)]));
    let added = dir.caller().add(&chain(), &newer).unwrap();
    assert_all_work();
    let shared = listing();
    assert_eq!(Vec::from_iter(essentials(&loaded).difference(&essentials(&shared))), [&""; 0]);
    dir.caller().del(&chain(), &newer, Some(&added)).unwrap();

    sh("nft flush ruleset");
    dir.run(["heal"]);
    assert_all_work();

    sh("nft flush ruleset; nft -f /tmp/table");
    for (.., pod, attachment) in &pods {
        dir.caller().del(&chain(), attachment, Some(&pod.result)).unwrap();
    }
    assert_nothing_left();
}
