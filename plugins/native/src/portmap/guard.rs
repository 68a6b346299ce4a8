//! `route_localnet`, and the rules that keep it from opening the node's 127.0.0.1 to others.

use std::collections::BTreeSet;

use crate::kernel::rtnl::Rtnl;
use crate::kernel::{self, netlink, sysctl};
use crate::nftables::End::{Destination, Source};
use crate::nftables::{Chain, Family, Netfilter, Peers, Rule, Transaction};
use crate::protocol::{Result, warn};

const CHAIN: Chain = Chain::hooked("loopback_guard", "filter", libc::NF_INET_PRE_ROUTING, -300);

/// `route_localnet` lifts the kernel's own ban on these addresses, and DNAT comes before that ban in
/// any case. Replies pass, since they are translated back only later.
fn rules() -> [Rule; 4] {
    [
        Rule::new(&CHAIN, "the host itself").arrived_on_loopback().accept(),
        Rule::new(&CHAIN, "forged IPv4 source").loopback(Source, Family::V4).drop(),
        Rule::new(&CHAIN, "IPv4 host only").loopback(Destination, Family::V4).drop(),
        Rule::new(&CHAIN, "IPv6 host only").loopback(Destination, Family::V6).drop(),
    ]
}

pub fn repair(transaction: &mut Transaction) -> netlink::Result<()> {
    if !transaction.has_rules(&rules())? {
        transaction.replace_rules(&[], &[CHAIN], &rules());
    }
    Ok(())
}

/// Restores the guard if any link needs it.
pub fn repair_if_needed(transaction: &mut Transaction, host: &Rtnl) -> netlink::Result<()> {
    if !transaction.has_rules(&rules())? && is_needed(host)? { repair(transaction) } else { Ok(()) }
}

/// Restores the guard for a new pod behind `link`, if that link needs it.
pub fn restore_for(link: &str) {
    let restore = || match Netfilter::open_if_supported()? {
        Some(mut netfilter) => Ok(netfilter.transact_if_needed(repair)?),
        None => Ok(()),
    };
    if Netfilter::has_been_used() && allows_localhost(link) {
        warn(restore());
    }
}

/// Whether `route_localnet` is on for a link that may lead to pods: one with an IPv4 address.
/// kube-proxy turns it on for `all`, which does not count, and has a guard of its own.
fn is_needed(host: &Rtnl) -> kernel::Result<bool> {
    let addresses = host.all_addresses()?.into_iter();
    let ipv4 = addresses.filter(|it| it.cidr.is_ipv4() && !it.cidr.ip().is_loopback());
    for index in BTreeSet::from_iter(ipv4.map(|address| address.link)) {
        if host.link_by_index(index)?.is_some_and(|link| allows_localhost(&link.name)) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Lets connections from 127.0.0.1 leave by the link towards the pod.
pub fn allow_localhost(host: &Rtnl, snat: &[Peers]) -> Result<()> {
    let Some(peers) = snat.iter().find(|peers| peers.pod.is_ipv4()) else { return Ok(()) };
    let Some(hop) = host.route_to(peers.pod)? else { return Ok(()) };
    let Some(link) = host.link_by_index(hop.link)? else { return Ok(()) };
    Ok(sysctl::ensure(&route_localnet(&link.name), "1")?)
}

fn allows_localhost(link: &str) -> bool {
    sysctl::get(&route_localnet(link)).is_ok_and(|value| value != "0")
}

fn route_localnet(link: &str) -> String {
    format!("ipv4/conf/{link}/route_localnet")
}
