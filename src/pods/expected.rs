//! The rules that a pod's plugins made at its ADD, to judge by its cached configuration.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;

use cni_shim_cni::json::Fields;
use cni_shim_kernel::nftables::Family;
use serde_json::Value;

use super::chain::Link;
use super::list::Pods;
use super::pod::{Pod, State};
use super::rule::{Port, Rule};
use crate::answer::Answer;
use crate::catalog::RuleKind;

/// The rules that one plugin keeps for one attachment.
pub struct ExpectedRules<'a> {
    pub kind: RuleKind,
    pub link: Link<'a>,
    /// The pod's addresses that it made rules for.
    addresses: Vec<IpAddr>,
}

impl Pod {
    pub fn expected_rules(&self) -> Vec<ExpectedRules<'_>> {
        self.chain().links.into_iter().filter_map(ExpectedRules::of).collect()
    }
}

impl Link<'_> {
    /// Whether it is the firewall plugin, and has handed the pod to firewalld. With no `backend` it
    /// does so if firewalld runs.
    pub fn uses_firewalld(&self) -> bool {
        let backend = self.config().text("backend");
        self.known().is_some_and(|it| it.rules == Some(RuleKind::Firewall))
            && backend.map_or_else(|| Path::new("/run/firewalld").exists(), |it| it != "iptables")
    }
}

impl<'a> ExpectedRules<'a> {
    fn of(link: Link<'a>) -> Option<Self> {
        let kind = link.known()?.rules?;
        let is_wanted = |address: &IpAddr| match kind {
            RuleKind::HostPort => mappings(&link, Family::of(*address)).next().is_some(),
            RuleKind::Masquerade => link.config().field("ipMasq") == true,
            RuleKind::Firewall => !link.uses_firewalld(),
        };
        let addresses = link.cached.outcome.addresses_of(&link.cached.pod.ifname).map(|it| it.ip());
        let addresses = Vec::from_iter(addresses.filter(is_wanted));
        (!addresses.is_empty()).then_some(Self { kind, link, addresses })
    }

    /// The families in which any of them is not in force.
    pub fn missing(&self, pod: &Pod, pods: &Pods) -> Answer<BTreeSet<Family>> {
        if let Answer::Unknown(doubt) = &pods.rules {
            return Answer::Unknown(doubt.clone());
        }
        let lacking = self.addresses.iter().filter(|address| !self.are_in_force(pod, **address));
        let mut families = BTreeSet::from_iter(lacking.map(|address| Family::of(*address)));
        if self.kind == RuleKind::HostPort && !families.is_empty() && self.has_successor(pod, pods)
        {
            families.clear();
        }
        Answer::Known(families)
    }

    fn are_in_force(&self, pod: &Pod, address: IpAddr) -> bool {
        let family = Family::of(address);
        let is_own =
            |rule: &&Rule| (rule.kind, rule.family, rule.is_hooked) == (self.kind, family, true);
        let mut rules = pod.rules.iter().filter(is_own);
        if self.kind != RuleKind::HostPort {
            return rules.any(|rule| rule.address == Some(address));
        }
        // portmap serves only the first address of each family.
        let rules =
            rules.filter(|rule| rule.address.is_some_and(|it| self.addresses.contains(&it)));
        let ports = Vec::from_iter(rules.map(|rule| rule.port));
        let is_served = |mapping| ports.iter().flatten().any(|port| is_port_of(mapping, port));
        mappings(&self.link, family).all(is_served)
            && (ports.contains(&None) || self.link.config().field("snat") == false)
    }

    /// Whether another live pod serves one of its ports. Then its rules went by a DEL, even if no
    /// record says so.
    fn has_successor(&self, pod: &Pod, pods: &Pods) -> bool {
        let others = pods.all.iter().filter(|it| it.id != pod.id && it.state == State::Live);
        let mut served =
            others.flat_map(|it| &it.rules).filter(|it| it.is_hooked).filter_map(|it| it.port);
        served.any(|port| {
            self.link.mappings().iter().any(|mapping| {
                is_port_of(mapping, &port)
                    && port.address == host_of(mapping).filter(|it| !it.is_unspecified())
            })
        })
    }
}

fn mappings<'a>(link: &'a Link, family: Family) -> impl Iterator<Item = &'a Value> {
    let is_of_family = move |it: &&Value| host_of(it).is_none_or(|it| Family::of(it) == family);
    link.mappings().iter().filter(is_of_family)
}

fn host_of(mapping: &Value) -> Option<IpAddr> {
    mapping.text("hostIP")?.parse().ok().map(|it: IpAddr| it.to_canonical())
}

fn is_port_of(mapping: &Value, port: &Port) -> bool {
    let protocol = mapping.text("protocol").unwrap_or("tcp").to_lowercase();
    port.to_string() == format!("{}/{protocol}", mapping.field("hostPort"))
}
