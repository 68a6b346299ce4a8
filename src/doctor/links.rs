//! Do the pods' subnets and MTU fit the links that the node has?

use std::net::IpAddr;

use cni_shim_kernel::rtnl::Link;
use cni_shim_kernel::sysctl;
use ipnetwork::IpNetwork;

use super::network::{Host, subnet_of};
use super::routed::Routed;
use super::{Finding, Id, Node, Place};
use crate::catalog::{self, Delegates, LinkKind};
use crate::netconf::flannel::{self, SubnetEnv};
use crate::netconf::{Fields, Need};

/// The MTU of a pod whose configuration gives none.
const ETHERNET_MTU: u32 = 1500;

pub fn check(node: &Node) -> Vec<Finding> {
    let (Ok(host), true) = (&node.host, node.is_real()) else { return Vec::new() };
    let mut findings = Vec::new();
    for network in Routed::all(node) {
        findings.extend(old_bridge_address(host, &network));
        findings.extend(lan_overlap(node, host, &network));
        findings.extend(routed_mtu(node, host, &network));
    }
    findings.extend(node.needs_in_use().filter_map(|(place, need)| macvlan_mtu(host, place, need)));
    findings
}

/// A bridge serves one subnet in IPv4, and any number that do not overlap in IPv6.
fn old_bridge_address(host: &Host, network: &Routed) -> Option<Finding> {
    if network.need.config.field("forceAddress") == true {
        return None;
    }
    let bridge = host.link(network.bridge?)?;
    let present = Vec::from_iter(host.addresses(bridge));
    let mut missing = network.gateways.iter().filter(|gateway| !present.contains(gateway));
    let (wanted, old) = missing.find_map(|wanted| {
        let mut others = present.iter().filter(|other| !network.gateways.contains(other));
        let old =
            others.find(|old| wanted.is_ipv4() && old.is_ipv4() || overlap(*wanted, **old))?;
        Some((wanted, old))
    })?;
    let name = &bridge.name;
    let cause =
        format!("the bridge {name} has the address {old} and needs {wanted}, so no pod can start");
    let remedy = format!(
        "if {old} is left from an earlier subnet, run `ip address del {old} dev {name}` and delete \
         the pods that still use it; \"forceAddress\": true lets the plugin replace the address"
    );
    Some(Finding::new(Id::BridgeAddressStale, network.place.clone(), cause, remedy).error())
}

fn lan_overlap(node: &Node, host: &Host, network: &Routed) -> Option<Finding> {
    let cluster = cluster_networks(node, network);
    let lans = host.lans().filter(|(link, _)| Some(link.name.as_str()) != network.bridge);
    let findings = lans.filter_map(|(link, address)| {
        let lan = subnet_of(address);
        let own = network.gateways.iter().copied().map(subnet_of).find(|own| overlap(*own, lan));
        let pods = own.or_else(|| cluster.iter().copied().find(|all| overlap(*all, lan)))?;
        let is_taken = |router: IpAddr| pods.contains(router) && lan.contains(router);
        let cuts_off = pods.prefix() <= lan.prefix() || host.routers().any(is_taken);
        if !cuts_off && is_carved_out(link, lan) {
            return None;
        }
        let cause = format!(
            "the pods' range {pods} overlaps {lan} on {}, so pods cannot reach the machines there",
            link.name
        );
        let remedy = "give the pods a range that the node's networks do not use (on k3s, \
                      --cluster-cidr), or renumber that network";
        let is_uplink = host.uplink().is_some_and(|uplink| uplink.index == link.index);
        let finding = Finding::new(Id::RangeOverlapsLan, network.place.clone(), cause, remedy);
        Some(finding.error_if(own.is_some() && cuts_off && is_uplink))
    });
    findings.min()
}

/// Whether pods have a part of `lan` on purpose. In IPv6 that is usual, and in IPv4 the node must
/// answer ARP for them.
fn is_carved_out(link: &Link, lan: IpNetwork) -> bool {
    let answers =
        |name| sysctl::get(&format!("ipv4/conf/{name}/proxy_arp")).is_ok_and(|on| on == "1");
    lan.is_ipv6() || answers("all") || answers(&link.name)
}

/// The ranges from which flannel gives every node its subnet. It masquerades no traffic to them.
fn cluster_networks(node: &Node, network: &Routed) -> Vec<IpNetwork> {
    let flannel = callers(node, network).find(|(_, known)| known.delegates == Delegates::Flannel);
    let env =
        flannel.and_then(|(need, _)| SubnetEnv::read(flannel::subnet_file(&need.config)).ok());
    env.map(|env| env.networks).unwrap_or_default()
}

/// The known plugins of `network`'s configuration, among which is the one that delegates to it.
fn callers<'a>(
    node: &'a Node,
    network: &'a Routed,
) -> impl Iterator<Item = (&'a Need, &'static catalog::Plugin)> {
    let same =
        node.needs_in_use().filter(|(place, _)| network.need.derived && *place == network.place);
    same.filter_map(|(_, need)| Some((need, catalog::get(&need.plugin)?)))
}

fn routed_mtu(node: &Node, host: &Host, network: &Routed) -> Option<Finding> {
    if !network.has_default_route() {
        return None;
    }
    let mtu = configured_mtu(network.need).unwrap_or(ETHERNET_MTU);
    let mut uplink = host.uplink().filter(|link| Some(link.name.as_str()) != network.bridge)?;
    // Pods may have jumbo frames for another link's sake. The internet sends them nothing so large.
    if uplink.mtu >= ETHERNET_MTU {
        let lans = host.lans().map(|(link, _)| link);
        uplink = lans.chain([uplink]).max_by_key(|link| link.mtu)?;
    }
    // A tunnel that is too small for these pods is left from another backend.
    let tunnels = callers(node, network).flat_map(|(_, known)| &known.tunnels);
    let tunnel = tunnels
        .filter(|(name, _)| host.link(name).is_some_and(|tunnel| tunnel.mtu >= mtu))
        .max_by_key(|(_, overhead)| **overhead);
    let fits = uplink.mtu.saturating_sub(tunnel.map_or(0, |(_, overhead)| *overhead));
    (mtu > fits).then(|| {
        let added = tunnel.map(|(name, overhead)| format!(", {name} adds {overhead} bytes"));
        let cause = format!(
            "pods have an MTU of {mtu}{} and {} carries {}, so large transfers can hang while \
             small ones work",
            added.unwrap_or_default(),
            uplink.name,
            uplink.mtu
        );
        let remedy = format!(
            "set \"mtu\": {fits}, or under flannel restart its daemon so that it measures again; \
             then delete the running pods"
        );
        Finding::new(Id::MtuTooLarge, network.place.clone(), cause, remedy)
    })
}

fn macvlan_mtu(host: &Host, place: Place, need: &Need) -> Option<Finding> {
    let config = &need.config;
    if catalog::get(&need.plugin)?.link? != LinkKind::Macvlan
        || config.field("linkInContainer") == true
    {
        return None;
    }
    let master = config.text("master").map_or(host.default_link(), |name| host.link(name))?;
    let mtu = configured_mtu(need).filter(|mtu| *mtu > master.mtu)?;
    let cause = format!(
        "{} refuses an MTU of {mtu}, because its master {} carries {}",
        need.plugin, master.name, master.mtu
    );
    let remedy = "remove \"mtu\", or raise the master's";
    Some(Finding::new(Id::MtuTooLarge, place, cause, remedy).error())
}

fn configured_mtu(need: &Need) -> Option<u32> {
    need.config.field("mtu").as_u64()?.try_into().ok().filter(|mtu| *mtu != 0)
}

fn overlap(a: IpNetwork, b: IpNetwork) -> bool {
    a.contains(b.ip()) || b.contains(a.ip())
}
