//! Which of the node's addresses have hostPorts: all but those that IPVS holds for Services.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use cni_shim_lab::Component::{Program, Shim};
use cni_shim_lab::traffic::Protocol::Tcp;
use cni_shim_lab::traffic::{NODE, NODE_V6, Server, reach};
use cni_shim_lab::{Guest, Netns, StableDir, Test, sh};

use crate::site::{self, POD_PORT, Plugins, Pod, mapping, on_site, tcp};

const CLUSTER_IPS: [&str; 2] = ["10.43.0.10", "fd43::10"];
/// A load balancer's addresses, in the subnets of the LAN.
const EXTERNAL_IPS: [&str; 2] = ["192.0.2.50", "2001:db8::50"];
const VIRTUAL_IPS: [&str; 2] = ["203.0.113.7", "2001:db8:7::7"];

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(an_address_that_comes_later_has_the_hostports),
        Test::new(beside_ipvs_it_has_them_after_heal).needs([Shim]),
        Test::new(a_local_route_has_the_hostports),
    ];
    for order in ["services_first", "pods_first"] {
        tests.push(Test::case(service_addresses_are_left_alone, order));
        let real = Test::case(an_ipvs_service_keeps_its_port, order);
        tests.push(real.needs([Program("ipvsadm")]).in_guest(Guest::new()));
    }
    on_site(tests)
}

fn ip(address: &str) -> IpAddr {
    address.parse().unwrap()
}

fn has_ipvs_loaded() -> bool {
    Path::new("/proc/net/ip_vs").exists()
}

/// Makes the Services' addresses local, as kube-proxy does.
fn add_ipvs_link(kind: &str) {
    sh(format!("ip link add kube-ipvs0 type {kind}; ip link set kube-ipvs0 up"));
    for address in CLUSTER_IPS.iter().chain(&EXTERNAL_IPS) {
        sh(format!("ip address add {address} dev kube-ipvs0 nodad"));
    }
    // A neighbour is answered for an IPv6 address only on the link that has it.
    sh(format!("ip -n lan route add {} via {NODE_V6}", EXTERNAL_IPS[1]));
}

/// Runs `add_services` before or after a pod takes port 8080, and asks from everywhere.
fn assert_services_answer(order: &str, lan: &Netns, client: &Pod, add_services: impl Fn()) {
    let pod = Pod::new("pod");
    if order == "services_first" {
        add_services();
    }
    let ports = pod.ports([tcp(8080), mapping("tcp", CLUSTER_IPS[0], 8080)]).add();
    let assert_answers = |clients: &[&Netns], addresses: [IpAddr; 2], server: &str| {
        for (from, to) in clients.iter().flat_map(|from| addresses.map(|to| (from, to))) {
            assert_eq!(reach(from, Tcp, (to, 8080)).server, server, "{} to {to}", from.path());
        }
    };
    let everywhere = [lan, &Netns::host(), &client.netns];
    if order == "pods_first" {
        add_services();
        if has_ipvs_loaded() {
            assert_answers(&everywhere, CLUSTER_IPS.map(ip), "service");
            assert_answers(&[lan], EXTERNAL_IPS.map(ip), "service");
        }
        // The others look like new addresses of the node until the next ADD or heal.
        client.ports([]).add();
    }
    assert_answers(&everywhere, CLUSTER_IPS.map(ip), "service");
    assert_answers(&everywhere, EXTERNAL_IPS.map(ip), "service");
    assert_answers(&everywhere, [NODE.into(), NODE_V6.into()], "pod");
    assert_eq!(reach(&Netns::host(), Tcp, ([127, 0, 0, 1], 8080)).server, "pod");
    ports.call("CHECK").ok();
}

/// For a kernel without IPVS. A server on the node gets what IPVS would get.
fn service_addresses_are_left_alone(order: &str) {
    let lan = site::lan();
    let _service = Server::start("service", &Netns::host(), 8080);
    assert_services_answer(order, &lan, &Pod::new("client"), || add_ipvs_link("bridge"));
}

fn an_ipvs_service_keeps_its_port(order: &str) {
    let lan = site::lan();
    sh(
        "modprobe -a ip_vs br_netfilter
        echo 1 | tee /proc/sys/net/bridge/bridge-nf-call-ip*tables /proc/sys/net/ipv4/vs/conntrack",
    );
    let (endpoint, client) = (Pod::new("service"), Pod::new("client"));
    let add_service = |address: IpAddr, port| {
        let service = SocketAddr::new(address, port);
        let endpoint = SocketAddr::new(endpoint.address_like(address), POD_PORT);
        sh(format!("ipvsadm -A -t {service} -s rr; ipvsadm -a -t {service} -r {endpoint} -m"));
    };
    assert_services_answer(order, &lan, &client, || {
        add_ipvs_link("dummy");
        CLUSTER_IPS.iter().chain(&EXTERNAL_IPS).for_each(|address| add_service(ip(address), 8080));
    });

    // A node port's connection passes the hostPort rules, and must not be masqueraded as theirs.
    add_service(NODE.into(), 30080);
    endpoint.ports([tcp(9090)]).with("masqAll", true).add();
    assert_eq!(reach(&client.netns, Tcp, (NODE, 30080)).client, client.address_like(NODE));
}

/// As with keepalived, or a new lease from DHCP.
fn an_address_that_comes_later_has_the_hostports() {
    let lan = site::lan();
    let (pod, client) = (Pod::new("pod"), Pod::new("client"));
    let ports = pod.ports([tcp(8080)]).add();
    let assert_answers = |from: &Netns, address| {
        assert_eq!(reach(from, Tcp, (ip(address), 8080)).server, "pod");
    };
    let _node = Server::start("node", &Netns::host(), 8080);
    for address in EXTERNAL_IPS {
        sh(format!("ip address add {address} dev lan0 nodad"));
        for from in [&lan, &Netns::host(), &client.netns] {
            assert_answers(from, address);
        }
    }

    sh("ip address add 198.51.100.1/24 dev lan0");
    assert_answers(&lan, "198.51.100.1");
    add_virtual_ips();
    if has_ipvs_loaded() {
        client.ports([]).add();
    }
    for from in [&lan, &Netns::host(), &client.netns] {
        VIRTUAL_IPS.iter().chain(&["198.51.100.1"]).for_each(|it| assert_answers(from, it));
    }
    ports.call("CHECK").ok();
}

fn add_virtual_ips() {
    for address in VIRTUAL_IPS {
        sh(format!("ip address add {address} dev lo"));
    }
}

/// heal also notices that IPVS has come, and takes the hostPorts off its addresses.
fn beside_ipvs_it_has_them_after_heal() {
    let (lan, pod) = (site::lan(), Pod::new("pod"));
    let _service = Server::start("service", &Netns::host(), 8080);
    let heal = || StableDir::new("/opt/stable").json(["heal"]).to_string();
    let servers_at = |all: [&str; 2]| all.map(|it| reach(&lan, Tcp, (ip(it), 8080)).server);
    pod.ports([tcp(8080)]).add();

    add_ipvs_link("bridge");
    assert!(heal().contains("addresses"));
    assert_eq!(servers_at(CLUSTER_IPS), ["service"; 2]);

    add_virtual_ips();
    assert_eq!(servers_at(VIRTUAL_IPS), ["service"; 2]);
    heal();
    assert_eq!(servers_at(VIRTUAL_IPS), ["pod"; 2]);
    assert_eq!(servers_at(CLUSTER_IPS), ["service"; 2]);
    assert!(!heal().contains("addresses"));
}

/// Only beside IPVS do the rules list addresses.
fn a_local_route_has_the_hostports() {
    let lan = site::lan();
    sh("ip link add kube-ipvs0 type bridge
        ip route add local 198.51.100.0/24 dev lo
        ip link add 'lan\"}' up type bridge; ip address add 203.0.113.1/24 dev 'lan\"}'");
    let pod = Pod::attach("pod", Plugins::Native, &site::bridge());
    pod.ports([tcp(8080)]).add();
    // The odd name of a link must not become syntax.
    sh("nft list ruleset >/tmp/saved; nft flush ruleset; nft -f /tmp/saved");
    for address in ["198.51.100.7", "203.0.113.1"] {
        assert_eq!(reach(&lan, Tcp, (ip(address), 8080)).server, "pod");
    }
}
