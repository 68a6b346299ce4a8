//! Tables of configurations, good and bad, must come to the same through Go and the native bundle:
//! results, error codes, links, addresses, routes, sysctls, qdiscs and files.
//!
//! `docs/native.md` has the differences that an operator can meet. These smaller ones are intended
//! too. The native bundle:
//!
//! - takes a `CNI_NETNS` that is a plain file, in a DEL, for a namespace that is gone;
//! - refuses its own namespace before the work, where Go does so after it;
//! - refuses `%` in an interface's name, which the kernel would treat as a pattern;
//! - refuses a configuration over 64 MiB, or 256 MiB once parsed, and a container ID of about 4 KiB;
//! - leaves the spoof-check rules of a pod that Go set up;
//! - gives loopback's result the shape of the version asked for, where Go's is always 1.0.0;
//! - passes bridge's CHECK with no IPAM, with a route in another table or with several gateways, and
//!   when a bridge that is no gateway has taken a new port's MAC;
//! - keeps IPAM's DNS settings when bridge's `dns` has only empty lists;
//! - puts both of two IPv4 gateways on the bridge, where Go's second conflicts with its first;
//! - never lets a gateway bridge take a pod's MAC, even one that someone else made;
//! - makes the gateway `nodad`, and raises its bridge with `accept_dad=0`, unless `enabledad` is set;
//! - announces a pod's MAC again once the bridge forwards;
//! - chooses the MACs of new links itself, and gives the links an alias;
//! - gives bandwidth's egress filter one redirect, where Go adds a second that is never reached;
//! - writes a lease as `lease.draft` first, and does not fsync flannel's file;
//! - marks flannel's file with `cni-shim.addFailed` if it cannot undo a failed ADD;
//! - adds its own version to the banner, and `cni-shim.checksConfig` to its answer to VERSION.

mod bandwidth;
mod bridge;
mod captured;
mod case;
mod flannel;
mod host_local;
mod snapshot;

use cni_shim_lab::{Component, Test};
use serde_json::{Value, json};

use crate::support::{self, FLANNEL, dual_stack, on_node};
use case::{Case, bad, good};

pub fn tests() -> Vec<Test> {
    let table = |name: &str, cases: fn() -> Vec<Case>| {
        on_node(Test::named(format!("differential::{name}"), move || compare(cases())))
    };
    vec![
        table("versions", versions),
        table("loopback", loopback),
        table("bridge_keys", bridge::keys),
        table("bridge_addressing", bridge::addressing),
        table("bridge_refusals", bridge::refusals),
        table("bridge_damage", bridge::damage),
        table("host_local", host_local::allocations),
        table("host_local_refusals", host_local::refusals),
        table("bandwidth", bandwidth::cases),
        table("flannel", flannel::cases).needs([FLANNEL]),
        table("containerd_1_6", || captured::cases(Component::Containerd16))
            .needs([Component::Containerd16]),
        table("containerd_2", || captured::cases(Component::Containerd2))
            .needs([Component::Containerd2]),
    ]
}

fn compare(cases: Vec<Case>) {
    let faults: Vec<_> = cases.iter().flat_map(Case::faults).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

const VERSIONS: [&str; 7] = ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];

fn versions() -> Vec<Case> {
    let mut ipam = dual_stack();
    ipam["routes"] = json!([{"dst": "10.9.0.0/16"}, {"dst": "fd09::/64", "priority": 7}]);
    let bridge = support::bridge(json!({"ipam": ipam, "dns": {"nameservers": ["10.43.0.10"]}}));
    let mut cases = vec![
        good("no version", [bridge.clone()]).version(Value::Null),
        good("unknown version", [bridge.clone()]).version("1.2.0").code(1),
        good("version of another type", [bridge.clone()]).version(1).code(6),
        good("no network name", [bridge.clone()]).network("").code(7),
        good("a path as network name", [bridge.clone()]).network("../net").code(7),
        good("long interface name", [bridge.clone()]).ifname("a234567890123456").code(4),
        good("a path as interface name", [bridge.clone()]).ifname("../all").code(4),
        good("no interface name", [bridge.clone()]).ifname("").code(4),
        good("bandwidth at 0.2.0", [json!({"type": "bandwidth"})]).version("0.2.0").code(1),
        bad("no address at 0.2.0", [json!({"type": "bridge"})]).version("0.2.0"),
    ];
    for version in VERSIONS {
        let mut chain = vec![bridge.clone()];
        if version >= "0.3.0" {
            chain.push(json!({"type": "bandwidth", "egressRate": 8000, "egressBurst": 80000}));
        }
        cases.push(good(version, chain).version(version));
    }
    cases
}

fn loopback() -> Vec<Case> {
    let loopback = || json!({"type": "loopback"});
    let mut cases = vec![
        good("another interface name", [loopback()]).ifname("net1").args("UNKNOWN=1"),
        good("previous result", [support::bridge(json!({})), loopback()]),
        good("no IPv6", [loopback()])
            .before("ip netns exec pod1 sh -c 'echo 1 >/proc/sys/net/ipv6/conf/lo/disable_ipv6'"),
        good("lowered", [loopback()]).damage("ip -n pod1 link set lo down"),
        bad("stray address", [loopback()]).before("ip -n pod1 address add 10.1.1.1/32 dev lo"),
        bad("no namespace", [loopback()]).before("ip netns delete pod1"),
    ];
    cases.extend(VERSIONS.map(|version| {
        let case = good(version, [loopback()]).version(version);
        // Go's has the shape of 1.0.0 at every version.
        if version < "1.0.0" { case.but_for_the_result() } else { case }
    }));
    cases
}
