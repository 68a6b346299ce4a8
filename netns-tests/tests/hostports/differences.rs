//! Both sides of the intended differences from Go. `docs/hostports.md` lists the main ones.

use std::net::Ipv6Addr;

use cni_shim_lab::Component::Program;
use cni_shim_lab::traffic::Protocol::Tcp;
use cni_shim_lab::traffic::{NEIGHBOUR, NODE, Server, probe, reach};
use cni_shim_lab::{Netns, Test, sh, wait_for};

use crate::site::{self, Plugins, Pod, mapping, on_site, tcp, udp_socket};

pub fn tests() -> Vec<Test> {
    on_site(Plugins::BOTH.into_iter().flat_map(|plugins| {
        [
            Test::case(a_service_of_the_node_on_ipv6_loopback, plugins),
            Test::case(flows_that_add_clears, plugins).needs([Program("conntrack")]),
            Test::case(a_flow_after_del, plugins),
        ]
    }))
}

fn either<T>(plugins: Plugins, go: T, native: T) -> T {
    if plugins == Plugins::Go { go } else { native }
}

fn a_service_of_the_node_on_ipv6_loopback(plugins: Plugins) {
    site::lan();
    let (host, pod) = (Netns::host(), Pod::new("pod"));
    let _service = Server::start("node", &host, 8080);
    pod.ports([tcp(8080)]).by(plugins).add();
    let loopback = (Ipv6Addr::LOCALHOST, 8080);
    match plugins {
        Plugins::Go => assert_eq!(probe(&host, Tcp, loopback), None),
        Plugins::Native => assert_eq!(reach(&host, Tcp, loopback).server, "node"),
    }
}

fn flows_that_add_clears(plugins: Plugins) {
    site::lan();
    let pod = Pod::new("pod");
    let flows = [("udp", NODE, 53), ("udp", NEIGHBOUR, 53), ("udp", NODE, 54), ("tcp", NODE, 53)];
    for (protocol, to, port) in flows {
        let state = if protocol == "tcp" { "--state ESTABLISHED" } else { "" };
        sh(format!(
            "conntrack -I -p {protocol} {state} -s 10.42.0.9 -d {to} --sport 1 --dport {port} -t 600"
        ));
    }
    pod.ports([mapping("udp", "", 53), tcp(53)]).by(plugins).add();
    let kept = flows.map(|(protocol, to, port)| {
        !sh(format!("conntrack -L -p {protocol} -d {to} --dport {port}")).is_empty()
    });
    assert_eq!(kept, [false, either(plugins, false, true), true, true]);
}

fn a_flow_after_del(plugins: Plugins) {
    let (lan, pod) = (site::lan(), Pod::new("pod"));
    let ports = pod.ports([mapping("udp", "", 5353)]).by(plugins).add();
    let client = udp_socket(&lan, (NEIGHBOUR, 0));
    let is_answered =
        || client.send_to(b"?", (NODE, 5353)).and_then(|_| client.recv(&mut [0])).is_ok();
    wait_for("an answer", is_answered);

    ports.del();
    while client.recv(&mut [0]).is_ok() {}
    match plugins {
        Plugins::Go => wait_for("another answer", is_answered),
        Plugins::Native => assert!(!is_answered()),
    }
}
