//! The MAC of a gateway bridge, which pods and the LAN remember, stays what it was.

use cni_shim_lab::{Caller, Netns, Test, sh};
use serde_json::json;

use crate::support::*;

/// A bridge follows the lowest MAC among its ports, and any pod's is lower than this one.
const UPLINK: &str = "ip link add lan0 address fe:ff:ff:ff:ff:ff master br0 type veth";

pub fn tests() -> Vec<Test> {
    vec![
        on_node(Test::new(a_bridge_that_someone_else_made_keeps_its_mac)),
        on_node(Test::new(a_bridge_that_has_lost_its_ports_gets_a_lasting_mac)),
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
