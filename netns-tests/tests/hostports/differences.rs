//! Both sides of the intended differences from Go. `docs/hostports.md` lists the main ones.

use std::net::Ipv6Addr;

use cni_shim_lab::Component::Program;
use cni_shim_lab::traffic::Protocol::Tcp;
use cni_shim_lab::traffic::{NEIGHBOUR, NODE, Server, probe, reach};
use cni_shim_lab::{Netns, Test, sh, wait_for};

use crate::site::{self, GATEWAY, Plugins, Pod, mapping, on_site, tcp, udp_socket};

pub fn tests() -> Vec<Test> {
    on_site(Plugins::BOTH.into_iter().flat_map(|plugins| {
        [
            Test::case(two_pods_ask_for_one_port, plugins),
            Test::case(one_address_against_any_address, plugins),
            Test::case(a_service_of_the_node_on_ipv6_loopback, plugins),
            Test::case(flows_that_add_clears, plugins).needs([Program("conntrack")]),
            Test::case(a_flow_after_del, plugins),
            Test::case(an_exemption_from_masquerade_in_iptables, plugins),
            Test::case(an_exemption_from_hostports_in_iptables, plugins),
        ]
    }))
}

fn either<T>(plugins: Plugins, go: T, native: T) -> T {
    if plugins == Plugins::Go { go } else { native }
}

fn two_pods_ask_for_one_port(plugins: Plugins) {
    let (lan, pods) = (site::lan(), ["older", "newer"].map(Pod::new));
    for pod in &pods {
        pod.ports([tcp(8080)]).by(plugins).add();
    }
    assert_eq!(reach(&lan, Tcp, (NODE, 8080)).server, either(plugins, "older", "newer"));
}

fn one_address_against_any_address(plugins: Plugins) {
    let (lan, [one, any]) = (site::lan(), ["one", "any"].map(Pod::new));
    let at_node = |port| mapping("tcp", &NODE.to_string(), port);
    any.ports([tcp(8080)]).by(plugins).add();
    let one_ports = one.ports([at_node(8080), at_node(8081)]).by(plugins).add();
    any.ports([tcp(8080), tcp(8081)]).by(plugins).add();

    assert_eq!(reach(&lan, Tcp, (NODE, 8080)).server, either(plugins, "any", "one"));
    assert_eq!(reach(&lan, Tcp, (NODE, 8081)).server, "one");
    assert_eq!(reach(&lan, Tcp, (GATEWAY, 8081)).server, "any");
    one_ports.del();
    assert_eq!(reach(&lan, Tcp, (NODE, 8081)).server, "any");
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

fn an_exemption_from_masquerade_in_iptables(plugins: Plugins) {
    let lan = site::lan();
    let _server = Server::start("neighbour", &lan, 80);
    sh(format!("iptables -t nat -A POSTROUTING -d {NEIGHBOUR} -j ACCEPT"));
    let mut bridge = site::bridge();
    bridge["ipMasq"] = true.into();
    let pod = Pod::attach("pod", plugins, &bridge);
    let expected = either(plugins, pod.address_like(NODE), NODE.into());
    assert_eq!(reach(&pod.netns, Tcp, (NEIGHBOUR, 80)).client, expected);
}

fn an_exemption_from_hostports_in_iptables(plugins: Plugins) {
    let (lan, pod) = (site::lan(), Pod::new("pod"));
    let _service = Server::start("node", &Netns::host(), 8080);
    pod.ports([tcp(8080)]).by(plugins).add();
    sh(format!("iptables -t nat -I PREROUTING -s {NEIGHBOUR} -j ACCEPT"));
    assert_eq!(reach(&lan, Tcp, (NODE, 8080)).server, either(plugins, "node", "pod"));

    sh(format!("iptables -t raw -I PREROUTING -s {NEIGHBOUR} -p tcp --dport 8080 -j DROP"));
    assert_eq!(probe(&lan, Tcp, (NODE, 8080)), None);
}
