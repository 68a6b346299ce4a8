//! Which of the node's addresses have hostPorts: the chains `prerouting` and `output`.
//!
//! As a rule, every local address has them. But kube-proxy in IPVS mode makes each Service's address
//! local, on the link `kube-ipvs0`, and a hostPort 443 would capture every Service on that port. No
//! rule can ask which link has an address, so there the rules list the node's own.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;

use ipnetwork::IpNetwork;

use super::{Chain, End, Family, Rule, Transaction};
use crate::rtnl::Rtnl;
use crate::{Result, netlink};

const IPVS_LINK: &str = "kube-ipvs0";

/// One step after iptables and kube-proxy, so that no pod can take a Service's port.
const AFTER_SERVICES: i32 = -99;

const PREROUTING: Chain =
    Chain::hooked("prerouting", "nat", libc::NF_INET_PRE_ROUTING, AFTER_SERVICES);
const OUTPUT: Chain = Chain::hooked("output", "nat", libc::NF_INET_LOCAL_OUT, AFTER_SERVICES);
/// Where both lead. It is the caller's to fill.
pub const DNAT: Chain = Chain { name: "hostport_dnat", hook: None };

/// Writes both chains anew unless they fit the node. [`DNAT`] must exist, or be staged.
pub fn repair(transaction: &mut Transaction, host: &Rtnl) -> netlink::Result<()> {
    // The node is read inside the transaction, or a slow call could put an older list back.
    let rules = leading_to_dnat(if may_have_ipvs(host)? { listed(host)? } else { every_address() });
    if !are_in_place(transaction, &rules)? {
        transaction.replace_rules(&[], &[PREROUTING, OUTPUT], &rules);
    }
    Ok(())
}

/// Brings the chains up to date, on a node that has had a hostPort. A list that is still right
/// stays, since the portmap of cni-shim 0.2 writes one on every node.
pub fn refresh(transaction: &mut Transaction, host: &Rtnl) -> netlink::Result<()> {
    let is_unused = !transaction.rule_names()?.iter().any(|(chain, _)| chain == DNAT.name);
    if is_unused
        || !may_have_ipvs(host)? && are_in_place(transaction, &leading_to_dnat(every_address()))?
        || are_in_place(transaction, &leading_to_dnat(listed(host)?))?
    {
        return Ok(());
    }
    repair(transaction, host)
}

/// kube-proxy may start after the pod, so a kernel that has IPVS loaded counts too.
fn may_have_ipvs(host: &Rtnl) -> Result<bool> {
    Ok(Path::new("/proc/self/net/ip_vs").exists() || host.link_by_name(IPVS_LINK)?.is_some())
}

fn are_in_place(transaction: &Transaction, rules: &[Rule]) -> netlink::Result<bool> {
    let names = transaction.rule_names()?.iter();
    let present = names.filter(|(chain, _)| chain == PREROUTING.name || chain == OUTPUT.name);
    Ok(BTreeSet::from_iter(present) == rules.iter().map(|rule| &rule.name).collect())
}

/// The rules of both chains, where `tests` pick among the local addresses.
fn leading_to_dnat(tests: Vec<Rule>) -> Vec<Rule> {
    let exits = [
        Rule::new(&PREROUTING, "to this host").foreign_destination(),
        // IPv6 has no `route_localnet`. A refusal lets a client of `localhost` go on to IPv4.
        Rule::new(&OUTPUT, "cannot reach a pod").loopback(End::Destination, Family::V6),
        Rule::new(&OUTPUT, "to this host").foreign_destination(),
    ];
    let entries = tests.into_iter().map(|test| test.goto(&DNAT));
    exits.map(Rule::accept).into_iter().chain(entries).collect()
}

fn every_address() -> Vec<Rule> {
    [&PREROUTING, &OUTPUT].map(|chain| Rule::new(chain, "every local address")).into()
}

fn listed(host: &Rtnl) -> Result<Vec<Rule>> {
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
    Ok(rules)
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
