//! Do running pods' native rules ignore a rule of the site's in iptables' nat table?
//!
//! `plugins.rs` reports the same rule while the native plugins are active. Their ADD does not look
//! for it, so new pods start and ignore it too.

use std::collections::BTreeSet;
use std::path::Path;

use cni_shim_kernel::Result;
use cni_shim_kernel::exemption::Exemption;
use cni_shim_kernel::nftables::{
    Family, HOSTPORTS, POD_SUBNETS, Peers, Ruleset, Shape, TABLE, TableFamily,
};

use super::facts::Node;
use super::finding::{Finding, Id};
use crate::catalog::{self, RuleKind};
use crate::netconf::Fields;

pub fn check(node: &Node) -> Vec<Finding> {
    let ruleset = node.host.as_ref().ok().and_then(|host| host.ruleset.as_ref().ok());
    let Some(ruleset) = ruleset.filter(|_| node.is_real()) else { return Vec::new() };
    let finding = |(kind, backend_key, plugin)| {
        // With its nftables back end, upstream's plugin would not obey the rule either.
        let is_chosen = node.needs_in_use().any(|(_, need)| {
            catalog::get(&need.plugin).is_some_and(|known| known.rules == Some(kind))
                && need.config.text(backend_key) == Some("nftables")
        });
        let place = format!("table inet {TABLE}");
        let finding = |cause| {
            let remedy = format!(
                "serve upstream's plugin with `cni-shim use BUNDLE --only {plugin}` and recreate \
                 the pods, or remove the rule"
            );
            Finding::new(Id::FirewallBypassed, Path::new(&place), cause, remedy)
        };
        match (!is_chosen).then(|| ignored_by(kind, ruleset))? {
            Ok(rule) => {
                let rule = rule?.describe();
                Some(finding(format!("the {kind} rules of running pods ignore {rule}")).error())
            }
            Err(error) => Some(finding(format!("the {kind} rules may ignore iptables: {error}"))),
        }
    };
    [(RuleKind::HostPort, "backend", "portmap"), (RuleKind::Masquerade, "ipMasqBackend", "bridge")]
        .into_iter()
        .filter_map(finding)
        .collect()
}

fn ignored_by(kind: RuleKind, ruleset: &Ruleset) -> Result<Option<Exemption>> {
    let elements =
        |shape: Shape, family| ruleset.elements(TableFamily::Inet, TABLE, &shape.of(family).name());
    let mut subnets = BTreeSet::new();
    for family in Family::BOTH {
        if kind == RuleKind::Masquerade {
            let pods = elements(POD_SUBNETS, family)?;
            subnets.extend(
                pods.iter().filter_map(|pod| Some(Peers::from_element(pod, family)?.subnet)),
            );
        } else if !elements(HOSTPORTS, family)?.is_empty() {
            return Exemption::from_host_ports(ruleset);
        }
    }
    if subnets.is_empty() {
        return Ok(None);
    }
    Exemption::from_masquerade(ruleset, &Vec::from_iter(subnets))
}
