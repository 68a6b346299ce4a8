//! Ending the tracked flows that a change of mappings has made wrong.
//!
//! The rules are right by then, and conntrack's netlink interface is optional, so a failure is only
//! a warning. DEL does not leave this to a helper, which could cut the flows of the address's next pod.

use std::collections::BTreeMap;

use crate::kernel::rtnl::Rtnl;
use crate::nftables::conntrack::{Flow, Selection};
use crate::nftables::{Mapping, Netfilter, Protocol};
use crate::protocol::{Context, Result, warn};

/// A UDP client that was sending before the mapping existed would never reach the pod.
pub fn redirect(netfilter: &Netfilter, added: &[Mapping]) {
    let udp = added.iter().filter(|mapping| mapping.protocol == Protocol::Udp);
    warn(forget(netfilter, udp, |flow, mapping| flow.reached != mapping.pod));
}

/// A client that keeps its source port would go on to reach the next pod with this address.
pub fn cut(netfilter: &Netfilter, removed: &[Mapping]) {
    warn(forget(netfilter, removed.iter(), |flow, mapping| flow.reached == mapping.pod));
}

/// Considers only flows to this host: those that pass through to another's port 53 are not ours.
fn forget<'a>(
    netfilter: &Netfilter,
    mappings: impl Iterator<Item = &'a Mapping>,
    stale: impl Fn(&Flow, &Mapping) -> bool,
) -> Result<()> {
    // Each listing walks the kernel's whole table, so there is one per family and protocol.
    let mut groups = BTreeMap::<_, BTreeMap<u16, Vec<&Mapping>>>::new();
    for mapping in mappings {
        let ports = groups.entry((mapping.family(), mapping.protocol)).or_default();
        ports.entry(mapping.host.port()).or_default().push(mapping);
    }
    for ((family, protocol), ports) in groups {
        let (routes, mut known) = (Rtnl::open()?, BTreeMap::new());
        let mut is_local = |ip| *known.entry(ip).or_insert_with(|| routes.is_local(ip));
        let port = ports.keys().next().copied().filter(|_| ports.len() == 1);
        netfilter
            .forget_flows(&Selection { family, protocol: protocol as u8, port }, |flow| {
                ports.get(&flow.asked.port()).into_iter().flatten().any(|mapping| {
                    let (host, asked) = (mapping.host.ip(), flow.asked.ip());
                    stale(flow, mapping)
                        && (host == asked || host.is_unspecified() && is_local(asked))
                })
            })
            .cannot("clear conntrack entries")?;
    }
    Ok(())
}
