//! portmap's chains, maps and rules.

use super::marks;
use crate::nftables::End::{Destination, Source};
use crate::nftables::Field::{Address, DestinationPort, First, Last, Protocol};
use crate::nftables::node_addresses::DNAT;
use crate::nftables::{
    Chain, DISPLACED, Family, Feature, HOSTPORTS, Layout, Prefix, Rule, SNAT_SOURCES, Set,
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
    chains: &[DNAT, FORWARD, POSTROUTING],
    maps: &[HOSTPORTS, DISPLACED],
    peers: SNAT_SOURCES,
    fixed_rules,
    peers_rules,
};

/// The conntrack label of a connection that was looked up in the hostPorts. If it has been redirected
/// too, it is to a hostPort: after DNAT nothing else tells it from one to a Service with the same
/// ports. Unlike a packet mark, a label means nothing to routing.
const LABEL: u8 = 113;

/// One step before iptables' mangle table, so that every forwarding rule sees the mark.
const FORWARD: Chain = Chain::hooked("hostport_forward", "filter", libc::NF_INET_FORWARD, -151);
const POSTROUTING: Chain = Chain::hooked("hostport_snat", "nat", libc::NF_INET_POST_ROUTING, 99);

fn fixed_rules() -> Vec<Rule> {
    let mut rules = vec![Rule::new(&FORWARD, "not the first packet").confirmed().accept()];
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

fn peers_rules(sources: Set, prefix: Prefix) -> Vec<Rule> {
    let Prefix { family, length } = prefix;
    let key = [First(Source, prefix), Last(Source, prefix), Address(Destination, family)];
    let clients = |chain| {
        let rule = Rule::new(chain, format!("{family} clients in a /{length}"));
        rule.labelled(LABEL).redirected().family(family).within(&key, sources)
    };
    vec![clients(&FORWARD).goto(&marks::CHAIN), clients(&POSTROUTING).masquerade()]
}
