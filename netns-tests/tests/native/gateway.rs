//! MACs that others remember: a gateway bridge keeps its own, and a pod announces its new one.

use cni_shim_lab::{Caller, Netns, Test, sh};
use serde_json::json;

use crate::faults::with_fault;
use crate::support::*;

/// A bridge follows the lowest MAC among its ports, and any pod's is lower than this one.
const UPLINK: &str = "ip link add lan0 address fe:ff:ff:ff:ff:ff master br0 type veth";

pub fn tests() -> Vec<Test> {
    vec![
        on_node(Test::new(a_bridge_that_someone_else_made_keeps_its_mac)),
        on_node(Test::new(a_bridge_that_has_lost_its_ports_gets_a_lasting_mac)),
        on_node(Test::new(the_mac_is_fixed_before_a_port_joins)).needs([STRACE]),
        on_node(Test::new(the_host_reaches_a_new_pod_at_a_reused_address)),
    ]
}

fn bridge_mac() -> String {
    sh("ip -json link show br0 | jq -r '.[0].address'")
}

/// Adds and deletes two pods, and asserts that each was told the MAC that the bridge has in the end.
fn mac_after_two_pods(caller: &Caller, pods: &[Netns]) -> String {
    let chain = list([bridge(json!({"bridge": "br0"}))]);
    let added =
        Vec::from_iter(pods.iter().map(|pod| caller.add(&chain, &pod.attachment()).unwrap()));
    for (pod, added) in pods.iter().zip(&added) {
        caller.check(&chain, &pod.attachment(), added).unwrap();
        caller.del(&chain, &pod.attachment(), Some(added)).unwrap();
        assert_eq!(added["interfaces"][0]["mac"], bridge_mac());
        assert_ne!(added["interfaces"][1]["mac"], bridge_mac(), "it is the veth's");
    }
    bridge_mac()
}

fn a_bridge_that_someone_else_made_keeps_its_mac() {
    let has_gateway = format!("{UPLINK}; ip address add 10.42.0.1/24 dev br0");
    // Go's bridge keeps the MAC only if it is the one to add the gateway's address.
    for (caller, setup) in
        [(go(), ":"), (go(), UPLINK), (native(), ":"), (native(), UPLINK), (native(), &has_gateway)]
    {
        on_fresh_host(2, |pods| {
            sh(format!("ip link add br0 type bridge; {setup}"));
            let before = bridge_mac();
            assert_eq!(mac_after_two_pods(&caller, pods), before, "{setup}: {caller:?}");
        });
    }
}

fn a_bridge_that_has_lost_its_ports_gets_a_lasting_mac() {
    on_fresh_host(2, |pods| {
        sh(format!("ip link add br0 type bridge; {UPLINK}; ip link delete lan0"));
        assert_eq!(bridge_mac(), "00:00:00:00:00:00");
        assert_ne!(mac_after_two_pods(&native(), pods), "00:00:00:00:00:00");
    });
}

/// If it is right wherever one ADD stops, it is also right for ADDs that run at the same time.
fn the_mac_is_fixed_before_a_port_joins() {
    let config = bridge(json!({"bridge": "br0", "name": "net", "cniVersion": "1.1.0"}));
    for nth in 1..=8 {
        let pod = Netns::new(&format!("pod{nth}")).attachment();
        sh("ip link add br0 type bridge");
        let before = bridge_mac();
        let add = native().command("bridge", "ADD", &pod);
        with_fault(&add, "sendto", &format!("signal=KILL:when={nth}"), &config);
        assert_eq!(bridge_mac(), before, "killed at message {nth}");
        sh("ip link delete br0");
    }
}

fn the_host_reaches_a_new_pod_at_a_reused_address() {
    let (caller, pod) = (native(), Netns::new("pod").attachment());
    // While the bridge has another port, it keeps its ARP cache.
    caller.add(&list([bridge(json!({}))]), &Netns::new("other").attachment()).unwrap();
    let chain = list([bridge(json!({"args": {"cni": {"ips": ["10.42.0.9"]}}}))]);
    sh("echo 600000 >/proc/sys/net/ipv4/neigh/cni0/base_reachable_time_ms");
    for _ in 0..30 {
        caller.add(&chain, &pod).unwrap();
        sh("ping -c1 -w20 10.42.0.9");
        caller.del(&chain, &pod, None).unwrap();
    }
}
