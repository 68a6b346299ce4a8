//! Finding a network's live attachments, for a GC whose runtime names none.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnetwork::IpNetwork;

use crate::kernel::netns::{self, Netns};
use crate::kernel::rtnl::{Link, Rtnl};
use crate::owner::owner_of;
use crate::protocol::{Call, Result, ValidAttachments};

/// The attachments that still have a veth: one lasts as long as its pod's namespace, and its alias
/// names the pod. `None` if the network may have a pod that no alias names.
///
/// `bridge` is the one that the network's pods are joined to, if the plugin knows it.
pub fn attachments(call: &Call, bridge: Option<String>) -> Result<Option<ValidAttachments>> {
    let host = Rtnl::open()?;
    let links = host.every_link()?;
    let is_marked = |link: &&Link| link.kind == "veth" && owner_of(link, call).is_some();
    let marked: Vec<&Link> = links.iter().filter(is_marked).collect();
    let bridge = links.iter().find(|link| Some(&link.name) == bridge.as_ref());

    let in_use = marked.iter().filter_map(|veth| veth.master);
    let bridges: BTreeSet<u32> = in_use.chain(bridge.map(|link| link.index)).collect();
    if links.iter().any(|link| is_unmarked_port(link, &bridges))
        || may_have_pod_elsewhere(&marked, bridge.map_or(Ok(Vec::new()), |it| subnets(&host, it))?)?
    {
        return Ok(None);
    }
    let owners = marked.iter().filter_map(|veth| owner_of(veth, call));
    Ok(Some(owners.map(|(id, ifname)| (id.to_owned(), ifname.to_owned())).collect()))
}

/// Upstream's bridge plugin names its ports as the native one does, and gives them no alias.
fn is_unmarked_port(link: &Link, bridges: &BTreeSet<u32>) -> bool {
    link.name.starts_with("veth")
        && !link.alias.starts_with("cni:")
        && link.master.is_some_and(|master| bridges.contains(&master))
}

/// Whether a pod may be on the network by a link that leaves no sign on the host, such as a macvlan.
/// Such a pod gives itself away by an address in one of the network's subnets, if those are known.
fn may_have_pod_elsewhere(marked: &[&Link], mut own_subnets: Vec<IpNetwork>) -> Result<bool> {
    let paths = netns::mounted()?;
    let mut other_addresses = Vec::new();
    for path in &paths {
        let Some(netns) = Netns::open_if_alive(path)? else { return Ok(true) };
        let pod = netns.enter(Rtnl::open)?;
        for link in pod.every_link()? {
            let is_peer =
                |veth: &&Link| link.peer == Some(veth.index) && veth.peer == Some(link.index);
            let is_own = marked.iter().any(is_peer);
            if is_own { &mut own_subnets } else { &mut other_addresses }
                .extend(subnets(&pod, &link)?);
        }
    }
    if own_subnets.is_empty() {
        return Ok(!paths.is_empty());
    }
    Ok(other_addresses.iter().any(|other| own_subnets.iter().any(|own| own.contains(other.ip()))))
}

/// The link's addresses, without the link-local one that every link has.
fn subnets(rtnl: &Rtnl, link: &Link) -> Result<Vec<IpNetwork>> {
    let all = rtnl.addresses(link)?.into_iter().map(|address| address.cidr);
    Ok(all
        .filter(|cidr| !matches!(cidr.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local()))
        .collect())
}
