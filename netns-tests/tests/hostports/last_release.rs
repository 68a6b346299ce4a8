//! A table that the last release wrote, with live pods in it, as both builds go on using it.

use std::os::unix::fs::symlink;

use cni_shim_lab::Component::LastRelease;
use cni_shim_lab::traffic::Protocol::Tcp;
use cni_shim_lab::traffic::{NEIGHBOUR, NODE, NODE_V6, Server, reach};
use cni_shim_lab::{Caller, Netns, Test, assert_nothing_left, sh};
use serde_json::json;

use crate::site::{self, GATEWAY, Plugins, Pod, Ports, on_site, tcp};

pub fn tests() -> Vec<Test> {
    on_site([Test::new(both_builds_share_its_table).needs([LastRelease])])
}

fn both_builds_share_its_table() {
    let lan = site::lan();
    let _neighbour = Server::start("neighbour", &lan, 80);
    sh("mkdir /opt/old");
    for name in ["bridge", "host-local", "portmap"] {
        symlink(LastRelease.path().join("cni-shim-plugins"), format!("/opt/old/{name}")).unwrap();
    }
    let (old, new) = (Caller::new("/opt/old"), Plugins::Native.caller());
    let mut bridge = site::bridge();
    bridge["ipMasq"] = true.into();
    let by = |caller: &Caller, ports: &Ports| Ports { caller: caller.clone(), ..ports.clone() };
    let start = |name: &'static str, caller: &Caller, port: u16| {
        let pod = Pod::attach_by(name, caller, &bridge);
        (name, by(caller, &pod.ports([tcp(port)])).add(), pod, port)
    };
    let assert_all_work = |pods: &[(&str, Ports, Pod, u16)]| {
        for (name, ports, pod, port) in pods {
            assert_eq!(reach(&lan, Tcp, (NODE, *port)).server, *name);
            assert_eq!(reach(&lan, Tcp, (NODE_V6, *port)).server, *name);
            assert_eq!(reach(&pod.netns, Tcp, (NODE, *port)).client, GATEWAY);
            assert_eq!(reach(&Netns::host(), Tcp, ([127, 0, 0, 1], *port)).client, GATEWAY);
            assert_eq!(reach(&pod.netns, Tcp, (NEIGHBOUR, 80)).client, NODE);
            for caller in [&old, &new] {
                by(caller, ports).call("CHECK").ok();
            }
        }
    };

    let mut pods = vec![start("first", &old, 8001), start("second", &old, 8002)];
    assert_all_work(&pods);
    pods.push(start("upgraded", &new, 8003));
    assert_all_work(&pods);

    // After a rollback, the last release keeps the new rules until it needs one more of its own.
    let rules = || sh("nft --handle list chain inet cni_shim prerouting");
    let upgraded = rules();
    pods.push(start("rolled-back", &old, 8004));
    assert_eq!(rules(), upgraded);
    // It does not list new addresses. The remedy in the docs lasts until the next upgrade.
    sh("ip address add 198.51.100.1/24 dev lan0
        for chain in prerouting output; do
            nft add rule inet cni_shim $chain goto hostport_dnat comment any
        done");
    assert_eq!(reach(&Netns::host(), Tcp, ([198, 51, 100, 1], 8004)).server, "rolled-back");
    Ports::imaginary("plain", 98, []).add();
    assert!(!rules().contains("\"any\""));
    let wider = json!({"cniVersion": "1.1.0", "ips": [{"address": "10.42.0.99/16"}]});
    by(&old, &Ports::imaginary("wide", 99, [tcp(9090)]).with("prevResult", wider)).add().del();
    assert!(rules().contains("jump hostport_dnat"));
    assert_all_work(&pods);
    pods.push(start("upgraded-again", &new, 8005));
    assert_all_work(&pods);

    for ((_, ports, pod, _), caller) in pods.iter().zip([&old, &new, &old, &new, &new]) {
        by(caller, ports).del();
        caller.call("DEL", &bridge, &pod.netns.attachment()).ok();
    }
    assert_nothing_left();
}
