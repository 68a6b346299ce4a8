//! The table that release 0.1 wrote for two live pods, as `release-0.1.nft` has it, goes on working.

use std::process::Command;

use cni_shim_lab::traffic::Protocol::Tcp;
use cni_shim_lab::traffic::{NEIGHBOUR, NODE, NODE_V6, Server, reach};
use cni_shim_lab::{Netns, Run, Test, assert_nothing_left, sh};

use crate::site::{self, GATEWAY, Plugins, Pod, Ports, on_site, tcp};

pub fn tests() -> Vec<Test> {
    on_site([Test::new(its_pods_are_served_checked_and_deleted)])
}

fn its_pods_are_served_checked_and_deleted() {
    let lan = site::lan();
    let _neighbour = Server::start("neighbour", &lan, 80);
    let mut bridge = site::bridge();
    bridge["ipMasq"] = true.into();
    let start = |name: &'static str, port: u16| {
        let pod = Pod::attach(name, Plugins::Native, &bridge);
        (name, pod.ports([tcp(port)]).add(), pod, port)
    };
    let assert_all_work = |pods: &[(&str, Ports, Pod, u16)]| {
        for (name, ports, pod, port) in pods {
            assert_eq!(reach(&lan, Tcp, (NODE, *port)).server, *name);
            assert_eq!(reach(&lan, Tcp, (NODE_V6, *port)).server, *name);
            assert_eq!(reach(&pod.netns, Tcp, (NODE, *port)).client, GATEWAY);
            assert_eq!(reach(&Netns::host(), Tcp, ([127, 0, 0, 1], *port)).client, GATEWAY);
            assert_eq!(reach(&pod.netns, Tcp, (NEIGHBOUR, 80)).client, NODE);
            ports.call("CHECK").ok();
        }
    };

    let mut pods = vec![start("first", 8001), start("second", 8002)];
    sh("nft delete table inet cni_shim");
    Command::new("nft").args(["--file", "-"]).run_with(include_str!("release-0.1.nft")).ok();
    assert_all_work(&pods);
    pods.push(start("upgraded", 8003));
    assert_all_work(&pods);

    for (_, ports, pod, _) in &pods {
        ports.del();
        Plugins::Native.caller().call("DEL", &bridge, &pod.netns.attachment()).ok();
    }
    assert_nothing_left();
}
