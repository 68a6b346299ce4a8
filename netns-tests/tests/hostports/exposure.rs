//! What must not be reachable. Each test first or last shows that its traffic could get through.

use std::net::{IpAddr, Ipv4Addr};

use cni_shim_lab::Component::Shim;
use cni_shim_lab::traffic::Protocol::{Tcp, Udp};
use cni_shim_lab::traffic::{NEIGHBOUR, NEIGHBOUR_V6, NODE, NODE_V6, Server, probe, reach};
use cni_shim_lab::{Netns, StableDir, Test, assert_nothing_left, cache, sh, wait_for};
use serde_json::json;

use crate::site::{
    self, GATEWAY, POD_PORT, Plugins, Pod, Ports, mapping, on_site, tcp, udp_socket,
};

const LOCALHOST: Ipv4Addr = Ipv4Addr::LOCALHOST;
/// The rule that kubelet adds. Go's portmap has no guard of its own.
const KUBELET_GUARD: &str = "iptables -A INPUT ! -s 127.0.0.0/8 -d 127.0.0.0/8 \
    -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP";
const REMOVE_GUARD: &str = "nft flush chain inet cni_shim loopback_guard";

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(a_pod_cannot_pose_as_localhost),
        Test::case(a_udp_flow_follows_the_mapping, IpAddr::V4(NODE)),
        Test::case(a_udp_flow_follows_the_mapping, IpAddr::V6(NODE_V6)),
    ];
    for case in ["with_no_port", "with_a_port", "without_snat", "after_masq_all"] {
        tests.push(Test::case(a_dead_pods_port_does_not_lead_to_its_successor, case));
    }
    tests.push(Test::new(heal_takes_it_from_a_successor_of_gos).needs([Shim]));
    for case in ["heal", "heal_beside_masquerade", "uninstall"] {
        tests.push(Test::case(route_localnet_does_not_outlive_the_guard, case).needs([Shim]));
    }
    for plugin in ["portmap", "bridge"] {
        tests.push(Test::case(any_add_restores_the_guard, plugin));
    }
    for plugins in Plugins::BOTH {
        tests.extend([
            Test::case(traffic_to_another_host_passes_through, plugins),
            Test::case(a_localhost_port_from_outside, plugins),
            Test::case(a_pod_cannot_reach_the_nodes_loopback, plugins),
            Test::case(a_reused_address_is_not_exposed, plugins),
        ]);
    }
    on_site(tests)
}

/// Makes `netns` send what is for 127.0.0.1 to the node.
fn route_localhost(netns: &Netns, node: Ipv4Addr) {
    netns.sh(format!(
        "ip address del 127.0.0.1/8 dev lo
         echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet
         ip route add 127.0.0.1 via {node}"
    ));
}

fn traffic_to_another_host_passes_through(plugins: Plugins) {
    let lan = site::lan();
    let _neighbour = Server::start("neighbour", &lan, 8080);
    let (pod, client) = (Pod::new("pod"), Pod::new("client"));
    let host_ips = ["".into(), NEIGHBOUR.to_string(), NEIGHBOUR_V6.to_string()];
    let both = |host_ip: &String| ["tcp", "udp"].map(|protocol| mapping(protocol, host_ip, 8080));
    pod.ports(host_ips.iter().flat_map(both)).by(plugins).add();

    for from in [&client.netns, &Netns::host()] {
        for protocol in [Tcp, Udp] {
            assert_eq!(reach(from, protocol, (NEIGHBOUR, 8080)).server, "neighbour");
            assert_eq!(reach(from, protocol, (NEIGHBOUR_V6, 8080)).server, "neighbour");
            assert_eq!(reach(from, protocol, (NODE, 8080)).server, "pod");
        }
    }
}

/// Go's rules let a neighbour in that routes 127.0.0.1 to the node. Ours do not.
fn a_localhost_port_from_outside(plugins: Plugins) {
    let lan = site::lan();
    let pod = Pod::new("pod");
    pod.ports([mapping("tcp", "127.0.0.1", 8080)]).by(plugins).add();
    assert_eq!(reach(&Netns::host(), Tcp, (LOCALHOST, 8080)).server, "pod");
    assert_eq!(probe(&lan, Tcp, (NODE, 8080)), None);

    route_localhost(&lan, NODE);
    // As kube-proxy does. Without it the request gets in, but the reply cannot leave.
    sh(format!("echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet; {KUBELET_GUARD}"));
    if plugins == Plugins::Native {
        assert_eq!(probe(&lan, Tcp, (LOCALHOST, 8080)), None);
        sh(REMOVE_GUARD);
    }
    assert_eq!(reach(&lan, Tcp, (LOCALHOST, 8080)).server, "pod");
}

fn a_pod_cannot_reach_the_nodes_loopback(plugins: Plugins) {
    site::lan();
    let _service = Server::start("node", &Netns::host(), 9000);
    let pod = Pod::new("pod");
    let ports = pod.ports([tcp(8080)]).by(plugins).add();
    if plugins == Plugins::Go {
        sh(KUBELET_GUARD);
    }
    route_localhost(&pod.netns, GATEWAY);
    reach(&pod.netns, Tcp, (GATEWAY, 9000));

    assert_eq!(probe(&pod.netns, Tcp, (LOCALHOST, 9000)), None);
    // `route_localnet` outlives the mapping, and so must the guard.
    ports.del();
    assert_eq!(probe(&pod.netns, Tcp, (LOCALHOST, 9000)), None);

    sh(if plugins == Plugins::Go { "iptables -F INPUT" } else { REMOVE_GUARD });
    assert_eq!(reach(&pod.netns, Tcp, (LOCALHOST, 9000)).server, "node");
}

fn any_add_restores_the_guard(plugin: &str) {
    site::lan();
    let _service = Server::start("node", &Netns::host(), 9000);
    let add_without_mappings = |name| match plugin {
        "bridge" => drop(Pod::attach(name, Plugins::Native, &site::bridge())),
        _ => drop(Ports::imaginary(name, 99, []).add()),
    };
    let pod = Pod::new("pod");
    // Before the first hostPort, someone else has turned it on, and may want such traffic.
    sh("echo 1 | tee /proc/sys/net/ipv4/conf/*/route_localnet");
    add_without_mappings("early");
    assert_eq!(sh("nft list ruleset"), "");
    sh("echo 0 | tee /proc/sys/net/ipv4/conf/*/route_localnet");

    pod.ports([tcp(8080)]).add();
    route_localhost(&pod.netns, GATEWAY);
    sh("nft flush ruleset");
    assert_eq!(reach(&pod.netns, Tcp, (LOCALHOST, 9000)).server, "node");
    add_without_mappings("late");
    assert_eq!(probe(&pod.netns, Tcp, (LOCALHOST, 9000)), None);
}

fn route_localnet_does_not_outlive_the_guard(case: &str) {
    site::lan();
    let _service = Server::start("node", &Netns::host(), 9000);
    let dir = StableDir::new("/opt/stable");
    dir.run(["install", "--native", "--no-trial"]);
    let mut bridge = site::bridge();
    bridge["ipMasq"] = (case == "heal_beside_masquerade").into();
    let pod = Pod::attach_by("pod", &dir.caller(), &bridge);
    let list = json!({"cniVersion": "1.1.0", "name": "cbr0", "plugins": [bridge]});
    cache::write(cache::RUNTIME, &list, &pod.netns.attachment(), &pod.result);
    Ports::imaginary("last", 99, [tcp(8080)]).add().del();
    route_localhost(&pod.netns, GATEWAY);
    sh("nft flush ruleset");
    assert_eq!(reach(&pod.netns, Tcp, (LOCALHOST, 9000)).server, "node");

    dir.run([if case == "uninstall" { "uninstall" } else { "heal" }]);
    assert_eq!(sh("cat /proc/sys/net/ipv4/conf/cni0/route_localnet"), "0");
    assert_eq!(probe(&pod.netns, Tcp, (LOCALHOST, 9000)), None);
    assert_eq!(sh("nft list ruleset").contains("cbr0 pod"), case == "heal_beside_masquerade");
}

fn a_pod_cannot_pose_as_localhost() {
    site::lan();
    let pod = Pod::new("pod");
    pod.ports([tcp(8080)]).add();
    pod.netns.sh("echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet");
    sh("echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter");
    let service = udp_socket(&Netns::host(), (GATEWAY, 9000));
    let forger = udp_socket(&pod.netns, (Ipv4Addr::new(127, 0, 0, 2), 0));
    let arrives = || {
        forger.send_to(b"?", (GATEWAY, 9000)).unwrap();
        service.recv(&mut [0]).is_ok()
    };
    assert!(!arrives());
    sh(REMOVE_GUARD);
    wait_for("the forged packet", arrives);
}

fn a_reused_address_is_not_exposed(plugins: Plugins) {
    let lan = site::lan();
    let mut bridge = site::bridge();
    bridge["runtimeConfig"] = json!({"ips": ["10.42.0.7/24", "fd42::7/64"]});
    let first = Pod::attach("first", Plugins::Go, &bridge);
    let ports = first.ports([tcp(8080), mapping("udp", "", 8080)]).by(plugins).add();
    assert_eq!(reach(&lan, Tcp, (NODE, 8080)).server, "first");
    let go = Plugins::Go.caller();
    go.call("DEL", &bridge, &first.netns.attachment()).ok();

    // The address is in use again before portmap hears of the first pod's end.
    let second = Pod::attach("second", Plugins::Go, &bridge);
    let own_ports = second.ports([tcp(9090)]).by(plugins).add();
    ports.del();

    sh("ip neighbour flush dev cni0");
    for node in [IpAddr::from(NODE), NODE_V6.into()] {
        assert_eq!(reach(&second.netns, Tcp, (node, 9090)).server, "second");
        assert_eq!(reach(&lan, Tcp, (node, 9090)).server, "second");
        assert_eq!([Tcp, Udp].map(|protocol| probe(&lan, protocol, (node, 8080))), [None, None]);
    }
    own_ports.del();
    go.call("DEL", &bridge, &second.netns.attachment()).ok();
    assert_nothing_left();
}

fn a_dead_pods_port_does_not_lead_to_its_successor(case: &str) {
    let lan = site::lan();
    let dead = Pod::attach("dead", Plugins::Native, &site::bridge());
    let snat = case != "without_snat";
    dead.ports([tcp(5432)]).with("snat", snat).with("masqAll", case == "after_masq_all").add();
    assert_eq!(reach(&lan, Tcp, (NODE, 5432)).server, "dead");
    // All that k3s-killall.sh does to a pod's network.
    dead.netns.sh("ip link delete eth0");
    sh("ip netns delete dead; ip link delete cni0; rm -r /var/lib/cni");

    let successor = Pod::attach("successor", Plugins::Native, &site::bridge());
    assert_eq!(successor.address_like(NODE), dead.address_like(NODE));
    successor.ports((case == "with_a_port").then(|| tcp(8080))).with("snat", snat).add();
    for node in [IpAddr::from(NODE), NODE_V6.into()] {
        assert_eq!(reach(&lan, Tcp, (successor.address_like(node), POD_PORT)).server, "successor");
        assert_eq!(probe(&lan, Tcp, (node, 5432)), None);
    }
    assert!(!sh("nft list ruleset").contains("dead"));
}

/// No native plugin hears of this successor.
fn heal_takes_it_from_a_successor_of_gos() {
    let (lan, dir) = (site::lan(), StableDir::new("/opt/stable"));
    let dead = Pod::attach("dead", Plugins::Native, &site::bridge());
    dead.ports([tcp(5432)]).add();
    dead.netns.sh("ip link delete eth0");
    sh("ip netns delete dead; ip link delete cni0; rm -r /var/lib/cni");
    let successor = Pod::attach("successor", Plugins::Go, &site::bridge());
    let list = json!({"cniVersion": "1.1.0", "name": "cbr0", "plugins": [site::bridge()]});
    cache::write(cache::RUNTIME, &list, &successor.netns.attachment(), &successor.result);
    assert_eq!(reach(&lan, Tcp, (NODE, 5432)).server, "successor");

    dir.run(["heal"]);
    assert_eq!(probe(&lan, Tcp, (NODE, 5432)), None);
}

/// One client keeps one source port throughout, so conntrack remembers each earlier answer.
fn a_udp_flow_follows_the_mapping(node: IpAddr) {
    let lan = site::lan();
    let (old, new) = (Pod::new("old"), Pod::new("new"));
    // Connections are tracked only once some rule needs it.
    old.ports([tcp(1)]).add();
    let any: IpAddr = if node.is_ipv4() { "0.0.0.0" } else { "::" }.parse().unwrap();
    let client = udp_socket(&lan, (any, 0));
    let answer = || {
        let mut buffer = [0; 64];
        client.send_to(b"?", (node, 5353)).unwrap();
        let length = client.recv(&mut buffer).ok()?;
        Some(String::from_utf8_lossy(&buffer[..length]).split(' ').next()?.to_owned())
    };
    let answered_by = |name: &str| (0..20).any(|_| answer().as_deref() == Some(name));

    assert_eq!(answer(), None);
    let old_ports = old.ports([mapping("udp", "", 5353)]).add();
    assert!(answered_by("old"));
    let new_ports = new.ports([mapping("udp", "", 5353), mapping("udp", "", 5354)]).add();
    assert!(answered_by("old"));
    old_ports.del();
    assert!(answered_by("new"));
    new_ports.del();
    // Answers that were on their way are not counted.
    while client.recv(&mut [0]).is_ok() {}
    assert_eq!(answer(), None);
}
