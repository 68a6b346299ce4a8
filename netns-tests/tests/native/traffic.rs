//! Real traffic through networks that the native bundle set up.

use std::net::IpAddr;
use std::process::Command;

use cni_shim_lab::traffic::{self, Protocol, Server, reach};
use cni_shim_lab::{Component, Daemon, Netns, Test, network, sh};
use serde_json::{Value, json};

use crate::support::*;

pub fn tests() -> Vec<Test> {
    vec![
        on_node(Test::new(pods_reach_each_other_and_the_host)),
        on_node(Test::new(ipv6_is_usable_as_soon_as_add_returns)),
        on_node(Test::new(a_duplicate_ipv6_address_fails_add)),
        on_node(Test::new(hairpin_lets_a_pod_reach_itself_through_a_service)),
        on_node(Test::new(isolated_pods_reach_only_the_host)),
        on_node(Test::new(routes_get_all_of_their_attributes)),
        on_node(Test::new(a_bridge_serves_two_ipv4_ranges)),
        on_node(Test::new(iperf3_measures_each_limit)).needs([Component::Program("iperf3")]),
    ]
}

/// A pod on the network, with its addresses.
fn attach(name: &str, chain: &Value) -> (Netns, Vec<IpAddr>) {
    let pod = Netns::new(name);
    let result = native().add(chain, &pod.attachment()).unwrap();
    let address = |ip: &Value| network::address(&json!({"ips": [ip]}));
    (pod, result["ips"].as_array().unwrap().iter().map(address).collect())
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn pods_reach_each_other_and_the_host() {
    let (chain, host) = (list([bridge(json!({"ipam": dual_stack()}))]), Netns::host());
    let ((a, a_ips), (b, b_ips)) = (attach("a", &chain), attach("b", &chain));
    let _servers = [Server::start("b", &b, 80), Server::start("host", &host, 80)];
    for (family, gateway) in [network::GATEWAY, "fd00:42::1"].into_iter().enumerate() {
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            let answer = reach(&a, protocol, (b_ips[family], 80));
            assert_eq!((answer.server.as_str(), answer.client), ("b", a_ips[family]));
            assert_eq!(reach(&a, protocol, (ip(gateway), 80)).server, "host");
            assert_eq!(reach(&host, protocol, (b_ips[family], 80)).server, "b");
        }
    }
}

/// The very first pod is the hard case: the bridge and the gateway are as new as it is.
fn ipv6_is_usable_as_soon_as_add_returns() {
    let neighbour = traffic::lan();
    let (pod, ips) = attach("pod", &list([bridge(json!({"ipam": dual_stack()}))]));
    assert_eq!(
        pod.sh("ip address show eth0 tentative") + &sh("ip address show cni0 tentative"),
        ""
    );
    // One packet each, so nothing is sent again.
    pod.sh("ping -c 1 -W 30 fd00:42::1");
    neighbour.sh(format!("ping -c 1 -W 30 {}", ips[1]));
}

fn a_duplicate_ipv6_address_fails_add() {
    let chain = list([bridge(json!({"ipam": dual_stack(), "enabledad": true}))]);
    let (squatter, _) = attach("squatter", &chain);
    squatter.sh("ip address add fd00:42::3/64 dev eth0 nodad");
    let before = cni_shim_lab::leftovers();
    let refusal = native().add(&chain, &Netns::new("pod").attachment()).unwrap_err();
    refusal.fails_with("fd00:42::3/64 is in use");
    assert_eq!(cni_shim_lab::leftovers(), before);
}

fn hairpin_lets_a_pod_reach_itself_through_a_service() {
    let (pod, ips) = attach("pod", &k3s_chain());
    let _server = Server::start("pod", &pod, 80);
    sh(format!(
        "echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables
         iptables -t nat -A PREROUTING -d 10.43.0.1 -j DNAT --to-destination {0}
         iptables -t nat -A POSTROUTING -s {0} -d {0} -j MASQUERADE",
        ips[0]
    ));
    assert_eq!(reach(&pod, Protocol::Tcp, (ip("10.43.0.1"), 80)).server, "pod");

    sh("bridge link set dev $(ls /sys/class/net/cni0/brif) hairpin off");
    assert_eq!(traffic::probe(&pod, Protocol::Tcp, (ip("10.43.0.1"), 80)), None);
}

fn isolated_pods_reach_only_the_host() {
    let chain = list([bridge(json!({"portIsolation": true}))]);
    let ((a, _), (b, b_ips)) = (attach("a", &chain), attach("b", &chain));
    let _server = Server::start("b", &b, 80);
    reach(&Netns::host(), Protocol::Tcp, (b_ips[0], 80));
    assert_eq!(traffic::probe(&a, Protocol::Tcp, (b_ips[0], 80)), None);
}

fn routes_get_all_of_their_attributes() {
    let route = json!({"dst": "10.9.0.0/16", "table": 900, "scope": 200, "priority": 5, "mtu": 1300, "advmss": 1200});
    let chain = list([bridge(json!({"ipam": merged(dual_stack(), json!({"routes": [route]}))}))]);
    let pod = Netns::new("pod");
    let result = native().add(&chain, &pod.attachment()).unwrap();
    assert_eq!(
        pod.sh("ip route show table 900"),
        "10.9.0.0/16 via 10.42.0.1 dev eth0 scope site metric 5 mtu 1300 advmss 1200"
    );
    native().check(&chain, &pod.attachment(), &result).unwrap();
}

fn a_bridge_serves_two_ipv4_ranges() {
    let ranges = json!([[{"subnet": "10.42.0.0/24"}], [{"subnet": "10.7.0.0/24"}]]);
    let chain = list([bridge(json!({"ipam": {"type": "host-local", "ranges": ranges}}))]);
    let (pod, ips) = attach("pod", &chain);
    let _server = Server::start("host", &Netns::host(), 80);
    for (gateway, source) in [network::GATEWAY, "10.7.0.1"].into_iter().zip(ips) {
        assert_eq!(reach(&pod, Protocol::Tcp, (ip(gateway), 80)).client, source);
    }
}

fn iperf3_measures_each_limit() {
    let (pod, chain) = (Netns::new("pod"), k3s_chain());
    native().add(&chain, &limited(&pod)).unwrap();
    let mut server = Daemon::start(Command::new("iperf3").arg("--server"));
    for (direction, limit) in [("--reverse", 8e6), ("", 16e6)] {
        // The first second spends the burst. The window fits in the queue, since data that waits
        // behind a lost packet would be counted in a later second.
        let options = "--json --omit 1 --time 2 --window 32K --length 8K";
        let client = format!("iperf3 {options} --client {} {direction}", network::GATEWAY);
        // Load can only lower a reading, so a low one is repeated.
        let mut readings = Vec::new();
        server.wait_until(|| {
            let report = pod.try_sh(&client).json();
            readings.extend(report["end"]["sum_received"]["bits_per_second"].as_f64());
            readings.len() == 5 || readings.last().is_some_and(|rate| *rate > 0.9 * limit)
        });
        let share = readings[readings.len() - 1] / limit;
        println!("{direction} {share:.3} of the limit");
        assert!((0.9..1.1).contains(&share), "{readings:?} under a limit of {limit}");
    }
}
