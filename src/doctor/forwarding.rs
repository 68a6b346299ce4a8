//! Does the node pass on the traffic of the pods for which it is the gateway?
//!
//! Plugins and providers set much of this up as pods start, so a network is judged only while it
//! has pods.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use cni_shim_kernel::iptables::LegacyTable;
use cni_shim_kernel::nftables::{Family, Ruleset, TableFamily};
use cni_shim_kernel::rtnl::Link;
use cni_shim_kernel::sysctl;
use ipnetwork::IpNetwork;

use super::network::{Host, subnet_of};
use super::routed::Routed;
use super::{Finding, Id, Node, firewall};
use crate::node::input;

pub fn check(node: &Node) -> Vec<Finding> {
    let Ok(host) = &node.host else { return Vec::new() };
    let mut findings = Vec::new();
    for network in Routed::all(node).filter(Routed::has_default_route) {
        for &gateway in &network.gateways {
            let Some(link) = network.link_with_pods(host, gateway) else { continue };
            let pods = subnet_of(gateway);
            findings.extend(forwarding_off(host, link, pods));
            if let Ok(ruleset) = &host.ruleset {
                findings.extend(bridge_netfilter_off(host, ruleset, link, pods));
                findings.extend(firewall::check(host, ruleset, link, pods, &network));
            }
        }
    }
    findings
}

fn forwarding_off(host: &Host, link: &Link, pods: IpNetwork) -> Option<Finding> {
    // The link on which a packet arrives decides, and the answers arrive on the uplink.
    let mut links = [Some(link), host.uplink_of(pods)].into_iter().flatten();
    let (closed, key) = links.find_map(|it| Some((it, forwarding_obstacle(&it.name, pods)?)))?;
    let cause = format!("forwarding is off for {}, so the pods in {pods} are cut off", closed.name);
    // An operator may close the uplink on purpose, and give the pods another link.
    Some(sysctl_finding(Id::ForwardingOff, &key, cause, "").error_if(closed.index == link.index))
}

/// The sysctl that keeps the node from forwarding what arrives on `link`, in the family of `pods`.
fn forwarding_obstacle(link: &str, pods: IpNetwork) -> Option<String> {
    let has = |key: &str, value: &str| sysctl::get(key).is_ok_and(|actual| actual == value);
    let off = |key: String| has(&key, "0").then_some(key);
    if pods.is_ipv4() {
        let own = off(format!("ipv4/conf/{link}/forwarding"))?;
        off("ipv4/ip_forward".into()).or(Some(own))
    } else {
        let is_forced = has(&format!("ipv6/conf/{link}/force_forwarding"), "1");
        off("ipv6/conf/all/forwarding".into()).filter(|_| !is_forced)
    }
}

/// A Service's pod answers its client directly over the bridge. Only if netfilter sees that answer
/// does it get the Service's address back.
fn bridge_netfilter_off(
    host: &Host,
    ruleset: &Ruleset,
    bridge: &Link,
    pods: IpNetwork,
) -> Option<Finding> {
    host.ports(bridge).nth(1)?;
    let tables = if pods.is_ipv4() { "iptables" } else { "ip6tables" };
    let key = format!("bridge/bridge-nf-call-{tables}");
    let first = match sysctl::get(&key) {
        Ok(value) if value == "0" => "",
        Err(error) if error.kind() == ErrorKind::NotFound => "load the module br_netfilter, ",
        _ => return None,
    };
    let own_setting = format!("/sys/class/net/{}/bridge/nf_call_{tables}", bridge.name);
    if input::read(Path::new(&own_setting)).is_ok_and(|value| value.trim() == "1")
        || !has_kube_proxy(ruleset, Family::of(pods.ip()))
    {
        return None;
    }
    let cause = format!(
        "traffic within {} bypasses kube-proxy's rules, so a pod cannot reach a Service, such as \
         DNS, whose pod is on this node",
        bridge.name
    );
    Some(sysctl_finding(Id::BridgeNetfilterOff, &key, cause, first))
}

/// kube-proxy makes the first chain in its iptables and IPVS modes, and the second in nftables mode.
fn has_kube_proxy(ruleset: &Ruleset, family: Family) -> bool {
    let tables = if family == Family::V4 { TableFamily::Ip } else { TableFamily::Ip6 };
    let has = |table, chain| ruleset.rules(tables, table, chain).is_ok_and(|it| !it.is_empty());
    let legacy = || LegacyTable::read(family, "nat").ok().flatten();
    has("nat", "KUBE-SERVICES")
        || has("kube-proxy", "services")
        || legacy().is_some_and(|table| !table.summaries("KUBE-SERVICES").is_empty())
}

/// `first` is what must be done before the sysctl can be set.
fn sysctl_finding(id: Id, key: &str, cause: String, first: &str) -> Finding {
    let remedy = format!(
        "{first}run `sysctl -w net/{key}=1`, and set it so in /etc/sysctl.d, where no later file \
         may turn it off"
    );
    Finding::new(id, &PathBuf::from(format!("/proc/sys/net/{key}")), cause, remedy)
}
