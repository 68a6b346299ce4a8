//! Finds what pods have left on a node.

use std::net::IpAddr;

use crate::{files, node, sh};

/// Asserts that no trace of any pod remains.
#[track_caller]
pub fn assert_nothing_left() {
    let left = leftovers();
    assert!(left.is_empty(), "left on the node:\n{}", left.join("\n"));
}

/// One line for each link, lease, flannel file and rule that belongs to a pod. What pods share (the
/// bridge, base chains) and links named `lan*` do not count.
pub fn leftovers() -> Vec<String> {
    node::assert_inside();
    let kinds = [
        ("link", links()),
        ("lease", leases()),
        ("flannel", files::names("/var/lib/cni/flannel")),
        ("iptables", rules("iptables-save; ip6tables-save")),
        ("nft", rules("nft list ruleset")),
    ];
    let lines =
        kinds.iter().flat_map(|(kind, all)| all.iter().map(move |one| format!("{kind}: {one}")));
    lines.collect()
}

/// host-local's leases, as `network/address`.
pub fn leases() -> Vec<String> {
    let mut leases = Vec::new();
    for network in files::names("/var/lib/cni/networks") {
        let names = files::names(format!("/var/lib/cni/networks/{network}"));
        let addresses = names.iter().filter(|name| name.parse::<IpAddr>().is_ok());
        leases.extend(addresses.map(|address| format!("{network}/{address}")));
    }
    leases
}

fn links() -> Vec<String> {
    let listing = sh("for kind in veth ifb macvlan; do ip -brief link show type $kind; done");
    let names = listing.lines().filter_map(|line| line.split([' ', '@']).next());
    names.filter(|name| !name.starts_with("lan")).map(str::to_owned).collect()
}

fn rules(listing: &str) -> Vec<String> {
    let listing = sh(listing);
    let lines = listing.lines().map(str::trim).filter(|line| !line.starts_with('#'));
    // The native portmap has shared rules for the node's own addresses.
    lines
        .filter(|line| !line.contains("goto hostport_dnat"))
        .filter(|line| names_an_address(line) || names_a_pod_chain(line))
        .map(str::to_owned)
        .collect()
}

/// Base rules mention no addresses but loopback and multicast ones, whoever wrote them.
fn names_an_address(rule: &str) -> bool {
    // What follows `&` or `|` is a mask.
    let rule = rule.replace("& ", "&").replace("| ", "|");
    let words = rule.split([' ', ',', '/', '[', ']']);
    let without_port = |word: &str| word.split(':').next()?.parse().ok();
    let mut addresses =
        words.filter_map(|word| word.parse::<IpAddr>().ok().or_else(|| without_port(word)));
    addresses.any(|address| {
        !(address.is_loopback() || address.is_multicast() || address.is_unspecified())
    })
}

/// The Go plugins end the name of a pod's own chain with a hash.
fn names_a_pod_chain(rule: &str) -> bool {
    let chains = rule.split([' ', ':']).filter(|word| word.starts_with("CNI-"));
    let mut endings = chains.filter_map(|chain| chain.rsplit('-').next());
    endings.any(|ending| ending.len() > 16 && ending.bytes().all(|byte| byte.is_ascii_hexdigit()))
}
