//! Which of the node's addresses have hostPorts.
//!
//! kube-proxy in IPVS mode makes each Service's address local, on the link `kube-ipvs0`. A hostPort
//! 443 on every local address would capture every Service on that port, and kube-proxy may start
//! after the pod. No rule can ask which link has an address, so the rules list the node's own.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnetwork::IpNetwork;

use super::rules::{DNAT, OUTPUT, PREROUTING};
use crate::kernel::rtnl::Rtnl;
use crate::kernel::{Result, netlink};
use crate::nftables::{Rule, Transaction};

const IPVS_LINK: &str = "kube-ipvs0";

/// The rules that send a connection to a local address on to the hostPorts. Ask for them inside a
/// transaction, or a slow call could put an older list back.
pub fn rules(host: &Rtnl) -> Result<Vec<Rule>> {
    // Listed first, so that IPVS is noticed if any of its addresses is.
    let (addresses, routes) = (host.all_addresses()?, host.local_routes()?);
    let ipvs = host.link_by_name(IPVS_LINK)?.map(|link| link.index);
    let is_listed = |(range, link): &(IpNetwork, u32)| Some(*link) != ipvs && !is_link_local(range);
    let addresses = addresses.iter().map(|address| (address.cidr, address.link)).filter(is_listed);
    let addresses = Vec::from_iter(addresses.filter(|(cidr, _)| !cidr.ip().is_loopback()));

    // Nothing arrives on kube-ipvs0, so this one is safe for an address that comes at any time.
    let on_link = Rule::new(&PREROUTING, "an address of the link").destination_on_arrival_link();
    let mut rules = vec![on_link];
    // An IPv6 address has its route only once it is known to be unique.
    let mut own = BTreeSet::from_iter(addresses.iter().map(|(cidr, _)| cidr.ip().into()));
    own.extend(routes.into_iter().filter(is_listed).map(|(range, _)| range));
    for range in own {
        let rule = |chain| Rule::new(chain, format!("address {range}")).destination_in(range);
        rules.extend([&PREROUTING, &OUTPUT].map(rule));
    }
    if ipvs.is_none() {
        rules.extend(subnet_rules(host, &addresses)?);
    }
    Ok(rules.into_iter().map(|rule| rule.goto(&DNAT)).collect())
}

/// Says which chain leads to no hostPort at all. The list itself may be out of date.
pub fn fault(transaction: &Transaction) -> netlink::Result<Option<String>> {
    for chain in [&PREROUTING, &OUTPUT] {
        if !transaction.leads_to(chain, &DNAT)? {
            return Ok(Some(format!("no rule of chain {} leads to {}", chain.name, DNAT.name)));
        }
    }
    Ok(None)
}

/// Rules for the addresses that a link may get later in its own subnets, as from keepalived. They
/// are for the node itself and its pods: the first rule decides for clients on that link.
fn subnet_rules(host: &Rtnl, addresses: &[(IpNetwork, u32)]) -> Result<Vec<Rule>> {
    let wider = addresses.iter().filter(|(cidr, _)| *cidr != cidr.ip().into());
    let subnets = wider.filter_map(|(cidr, link)| {
        Some((IpNetwork::new(cidr.network(), cidr.prefix()).ok()?, *link))
    });
    let is_plain =
        |name: &String| name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
    let mut rules = Vec::new();
    for (subnet, index) in BTreeSet::from_iter(subnets) {
        let Some(link) = host.link_by_index(index)?.map(|link| link.name).filter(is_plain) else {
            continue;
        };
        let rule = |chain| Rule::new(chain, format!("subnet {subnet} of {link}"));
        rules.push(rule(&PREROUTING).not_arrived_on(&link).destination_in(subnet));
        rules.push(rule(&OUTPUT).destination_in(subnet));
    }
    Ok(rules)
}

/// Each pod's veth has such an address, and only clients on its own link can reach it.
fn is_link_local(range: &IpNetwork) -> bool {
    matches!(range.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local())
}
