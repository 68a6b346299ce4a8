//! Whose a port is, as attachments come and go in any order.

use std::process::Command;
use std::thread;

use cni_shim_lab::traffic::Protocol::Tcp;
use cni_shim_lab::traffic::{NODE, probe, reach};
use cni_shim_lab::{Daemon, Test, assert_nothing_left, sh};
use serde_json::{Value, json};

use crate::site::{self, GATEWAY, Plugins, Pod, Ports, mapping, on_site, owners, tcp};

const HOLDERS: &str = "map hostports4";

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(a_late_del_leaves_the_newer_pods_port),
        Test::new(a_port_returns_to_the_newest_pod_still_there),
        Test::new(a_claim_to_a_reused_address_never_returns),
        Test::new(a_second_network_does_not_take_its_own_pods_port),
        Test::new(a_repeated_add_changes_nothing),
        Test::new(del_goes_by_owner_and_not_by_request),
        Test::new(gc_removes_only_this_networks_stale_attachments),
        Test::new(a_range_of_ports_comes_and_goes_whole),
        Test::case(parallel_calls_lose_and_leak_nothing, "with_the_lock"),
        Test::case(parallel_calls_lose_and_leak_nothing, "without_it"),
    ];
    for plugins in Plugins::BOTH {
        tests.push(Test::case(live_pods_get_a_port_in_the_order_of_asking, plugins));
        tests.push(Test::case(one_address_against_any_address, plugins));
    }
    on_site(tests)
}

fn live_pods_get_a_port_in_the_order_of_asking(plugins: Plugins) {
    let (lan, names) = (site::lan(), ["first", "second", "third"]);
    let pods = names.map(Pod::new);
    let claims = pods.each_ref().map(|pod| pod.ports([tcp(8080)]).by(plugins).add());
    for (name, ports) in names.iter().zip(&claims) {
        claims[2].call("CHECK").ok();
        assert_eq!(reach(&lan, Tcp, (NODE, 8080)).server, *name);
        ports.del();
    }
    assert_eq!(probe(&lan, Tcp, (NODE, 8080)), None);
}

fn one_address_against_any_address(plugins: Plugins) {
    let (lan, [one, any]) = (site::lan(), ["one", "any"].map(Pod::new));
    let at_node = |port| mapping("tcp", &NODE.to_string(), port);
    let server_at = |address, port| reach(&lan, Tcp, (address, port)).server;
    any.ports([tcp(8080)]).by(plugins).add();
    one.ports([at_node(8080), at_node(8081)]).by(plugins).add();
    let any_ports = any.ports([tcp(8080), tcp(8081)]).by(plugins).add();

    assert_eq!(server_at(NODE, 8080), "any");
    assert_eq!(server_at(NODE, 8081), "one");
    assert_eq!(server_at(GATEWAY, 8081), "any");
    any_ports.del();
    assert_eq!(server_at(NODE, 8080), "one");
}

fn a_late_del_leaves_the_newer_pods_port() {
    let lan = site::lan();
    let (old, new) = (Pod::new("old"), Pod::new("new"));
    let old_ports = old.ports([tcp(8080)]).add();
    old.netns.sh("ip link delete eth0");
    let new_ports = new.ports([tcp(8080)]).add();
    assert_eq!(reach(&lan, Tcp, (NODE, 8080)).server, "new");
    old_ports.call("CHECK").ok();
    assert_eq!(reach(&lan, Tcp, (NODE, 8080)).server, "new");

    old_ports.del();
    old_ports.del();
    assert_eq!(reach(&lan, Tcp, (NODE, 8080)).server, "new");
    new_ports.call("CHECK").ok();

    new_ports.del();
    assert_eq!(probe(&lan, Tcp, (NODE, 8080)), None);
}

fn a_port_returns_to_the_newest_pod_still_there() {
    let claim = |(id, host)| Ports::imaginary(id, host, [tcp(8080)]).add();
    let [a, b, c, d] = [("a", 2), ("b", 3), ("c", 4), ("d", 5)].map(claim);
    for (leaving, holder) in [(c, "d"), (d, "b"), (b, "a")] {
        leaving.del();
        assert_eq!(owners(HOLDERS), [format!("cbr0 {holder} eth0")]);
    }
    a.call("CHECK").ok();
    a.del();
    assert_nothing_left();
}

fn a_claim_to_a_reused_address_never_returns() {
    Ports::imaginary("dead", 2, [tcp(8080)]).add();
    let between = Ports::imaginary("between", 3, [tcp(8080)]).add();
    Ports::imaginary("also-dead", 2, [tcp(8080)]).add();
    Ports::imaginary("live", 2, [tcp(8080)]).add().del();
    between.del();
    assert_nothing_left();
}

/// multus offers a pod's mappings to each of its networks.
fn a_second_network_does_not_take_its_own_pods_port() {
    let first = Ports::imaginary("pod", 2, [tcp(8080)]).add();
    let mut second = Ports::imaginary("pod", 3, [tcp(8080)]).with("name", "storage");
    second.attachment.ifname = "net1".into();
    let second = second.add().add();
    assert_eq!(owners(HOLDERS), ["cbr0 pod eth0"]);
    second.call("CHECK").ok();

    first.del();
    assert_eq!(owners(HOLDERS), ["storage pod net1"]);
    second.del();
    assert_nothing_left();
}

fn a_repeated_add_changes_nothing() {
    let ports = Ports::imaginary("pod", 2, [tcp(8080), tcp(8080)]).add();
    let once = sh("nft --handle list ruleset");
    let ports = ports.add();
    assert_eq!(sh("nft --handle list ruleset"), once);

    Ports::imaginary("pod", 3, [tcp(8080)]).add().call("CHECK").ok();
    ports.call("CHECK").fails_with("not in force");
    ports.del();
    assert_nothing_left();
}

fn del_goes_by_owner_and_not_by_request() {
    let ports = Ports::imaginary("pod", 2, [tcp(8080), tcp(8081)]).add();
    let mut other_interface = ports.clone();
    other_interface.attachment.ifname = "eth1".into();
    other_interface.del();
    ports.clone().with("name", "other").del();
    Ports::imaginary("pod2", 2, [tcp(8080)]).del();
    ports.call("CHECK").ok();

    Ports::imaginary("pod", 9, [tcp(1)]).del();
    assert_nothing_left();
}

fn gc_removes_only_this_networks_stale_attachments() {
    let live = Ports::imaginary("live", 2, [tcp(8080)]).add();
    Ports::imaginary("stale", 3, [tcp(8080), tcp(8081)]).add();
    Ports::imaginary("staler", 4, [tcp(8080)]).add();
    Ports::imaginary("foreign", 5, [tcp(8082)]).with("name", "cbr").add();

    let gc = live.clone().with("runtimeConfig", Value::Null).with("prevResult", Value::Null);
    let valid = json!([{"containerID": "live", "ifname": "eth0"}]);
    gc.with("cni.dev/valid-attachments", valid).call("GC").ok();

    live.call("CHECK").ok();
    assert_eq!(owners(HOLDERS), ["cbr foreign eth0", "cbr0 live eth0"]);
    assert!(!sh("nft list ruleset").contains("stale"));
}

/// The batch is larger than a socket's buffer, and DEL lists a hash table that is still growing.
fn a_range_of_ports_comes_and_goes_whole() {
    let ports = Ports::imaginary("pod", 2, (10_000..15_000).map(tcp));
    ports.clone().add().del();
    assert_nothing_left();
    ports.add();
    assert_eq!(owners(HOLDERS).len(), 5000);
}

/// Each pod has a port of its own and wants a shared one, while another program keeps committing.
fn parallel_calls_lose_and_leak_nothing(lock: &str) {
    if lock == "without_it" {
        std::fs::create_dir("/run/cni-shim-plugins.lock").unwrap();
    }
    let churn = "while nft 'add table ip churn; delete table ip churn'; do sleep 0.05; done";
    let _churn = Daemon::start(Command::new("sh").args(["-c", churn]));
    let pod = |n: u8| Ports::imaginary(&format!("p{n:03}"), n, [tcp(1000 + u16::from(n)), tcp(80)]);
    let pods: Vec<Ports> = (1..=250).map(pod).collect();
    let at_once = |calls: Vec<(&str, &Ports)>| {
        thread::scope(|scope| {
            for (verb, ports) in calls {
                scope.spawn(move || ports.call(verb).ok());
            }
        });
    };
    let assert_held_by = |pods: &[Ports]| {
        let mut claims = [owners(HOLDERS), owners("map displaced4")].concat();
        claims.sort();
        let twice = |pod: &Ports| vec![format!("cbr0 {} eth0", pod.attachment.container_id); 2];
        let expected: Vec<_> = pods.iter().flat_map(twice).collect();
        assert_eq!(claims, expected);
        assert_eq!(owners(HOLDERS).len(), pods.len() + 1);
        assert_eq!(owners("set snat_sources4"), expected);
    };
    let each = |verb, pods| <[Ports]>::iter(pods).map(move |pod| (verb, pod));

    at_once(each("ADD", &pods[..200]).collect());
    assert_held_by(&pods[..200]);
    at_once(
        each("DEL", &pods[..50]).zip(each("ADD", &pods[200..])).flat_map(<[_; 2]>::from).collect(),
    );
    assert_held_by(&pods[50..]);
    at_once(each("DEL", &pods[50..]).collect());
    assert_nothing_left();
}
