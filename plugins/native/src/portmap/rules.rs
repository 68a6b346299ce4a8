//! portmap's chains, maps and rules.

use crate::nftables::End::{Destination, Source};
use crate::nftables::Field::{Address, DestinationPort, First, Last, Protocol};
use crate::nftables::{
    Chain, DISPLACED, Family, Feature, HOSTPORTS, Hook, Layout, Prefix, Rule, Set,
};

pub const FEATURES: &[Feature] = &[
    Feature::Tables,
    Feature::NatChains,
    Feature::Fib,
    Feature::Conntrack,
    Feature::ConntrackLabels,
    Feature::Dnat,
    Feature::Masquerade,
];

pub const LAYOUT: Layout = Layout {
    chains: &[PREROUTING, OUTPUT, DNAT, POSTROUTING],
    maps: &[HOSTPORTS, DISPLACED],
    peers: "snat_sources",
    fixed_rules,
    peers_rule,
};

/// The conntrack label of a connection that was looked up in the hostPorts. If it has been redirected
/// too, it is to a hostPort: after DNAT nothing else tells it from one to a Service with the same
/// ports. Unlike a packet mark, a label means nothing to routing.
const LABEL: u8 = 113;

/// One step after iptables and kube-proxy, so that no pod can take a Service's port.
const AFTER_SERVICES: i32 = -99;

pub const PREROUTING: Chain =
    hooked("prerouting", "nat", libc::NF_INET_PRE_ROUTING, AFTER_SERVICES);
pub const OUTPUT: Chain = hooked("output", "nat", libc::NF_INET_LOCAL_OUT, AFTER_SERVICES);
pub const DNAT: Chain = Chain { name: "hostport_dnat", hook: None };
const POSTROUTING: Chain = hooked("hostport_snat", "nat", libc::NF_INET_POST_ROUTING, 99);

pub const fn hooked(name: &'static str, kind: &'static str, point: i32, priority: i32) -> Chain {
    Chain { name, hook: Some(Hook { kind, point, priority }) }
}

fn fixed_rules() -> Vec<Rule> {
    let mut rules = vec![
        // The rules of `addresses.rs` follow in these two chains, and lead to DNAT.
        Rule::new(&PREROUTING, "to this host").foreign_destination().accept(),
        // IPv6 has no `route_localnet`. A refusal lets a client of `localhost` go on to IPv4.
        Rule::new(&OUTPUT, "cannot reach a pod").loopback(Destination, Family::V6).accept(),
        Rule::new(&OUTPUT, "to this host").foreign_destination().accept(),
    ];
    for family in Family::BOTH {
        let zero = First(Destination, Prefix { family, length: 0 });
        for (which, address) in [("one", Address(Destination, family)), ("any", zero)] {
            let (key, map) = ([address, Protocol, DestinationPort], HOSTPORTS.of(family));
            let rule = Rule::new(&DNAT, format!("{which} {family} address")).family(family);
            rules.push(rule.label(LABEL).dnat(&key, map, family));
        }
    }
    rules
}

fn peers_rule(sources: Set, prefix: Prefix) -> Rule {
    let Prefix { family, length } = prefix;
    Rule::new(&POSTROUTING, format!("{family} clients in a /{length}"))
        .labelled(LABEL)
        .redirected()
        .family(family)
        .within(
            &[First(Source, prefix), Last(Source, prefix), Address(Destination, family)],
            sources,
        )
        .masquerade()
}
