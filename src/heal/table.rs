//! Removes the native plugins' nftables table, and `route_localnet` with it, once no pod needs them.
//!
//! The rules of dead pods go with it. That needs no native plugin, and after `k3s-uninstall.sh`
//! there is none.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use cni_shim_cni::json::Fields;
use cni_shim_kernel::nftables::{Netfilter, Owner, TABLE};
use cni_shim_kernel::sysctl;

use super::options::Options;
use super::plugins::Plugins;
use super::repair::Repair;
use super::report::{Busy, Item, Outcome, Subject};
use crate::answer::Answer;
use crate::catalog::RuleKind;
use crate::pods::{Backend, Diagnosis, Pod, Pods, State};

/// What bridge calls its bridge, unless the configuration names another.
const DEFAULT_BRIDGE: &str = "cni0";

pub fn plan<'a>(options: &'a Options, _: &Plugins, diagnosis: &'a Diagnosis) -> Vec<Repair<'a>> {
    let pods = &diagnosis.pods;
    Vec::from_iter(due(options, pods).map(|item| Repair::of_node(item, |_| remove(options, pods))))
}

/// Returns nothing if there is no table, or if a pod needs it.
pub fn retire(options: &Options, pods: &Pods) -> Option<Item> {
    let item = options.attempt(due(options, pods)?, || remove(options, pods));
    Some(item).filter(|item| item.outcome != Outcome::Left)
}

fn due(options: &Options, pods: &Pods) -> Option<Item> {
    let (Answer::Known(rules), Answer::Known(())) = (&pods.rules, &pods.sight) else { return None };
    if !rules.has_native_table || !with_native_rules(pods).all(|pod| is_over(options, pod)) {
        return None;
    }
    let also =
        if localnet_keys(options, pods).is_empty() { "" } else { ", and turn route_localnet off" };
    let what = format!("remove the nftables table inet {TABLE}{also}");
    Some(Item::due(Subject::NativeTable, what, "no live pod needs it"))
}

fn remove(options: &Options, pods: &Pods) -> Result<()> {
    let is_dead = |owner: &Owner| {
        with_native_rules(pods).map(|pod| pod.id.container.as_str()).any(|id| {
            owner.container() == Owner::new("", id, "").container() || owner.container() == Some(id)
        })
    };
    // The table has the rules that make route_localnet safe, so it goes second.
    let keys = localnet_keys(options, pods);
    keys.iter().try_for_each(|key| sysctl::set(key, "0"))?;
    let is_removed = Netfilter::open()
        .and_then(|mut it| it.transact(|table| table.delete_table_if_unused(is_dead)));
    // portmap sets the key after its rules, so an ADD that came meanwhile shows here.
    if !keys.is_empty() && needs_localnet(options, &options.survey().look()) {
        keys.iter().try_for_each(|key| sysctl::set(key, "1"))?;
    }
    ensure!(is_removed?, Busy("a pod has come that needs it".into()));
    Ok(())
}

fn with_native_rules(pods: &Pods) -> impl Iterator<Item = &Pod> {
    pods.all.iter().filter(|pod| pod.rules.iter().any(|rule| rule.backend == Backend::Native))
}

fn is_over(options: &Options, pod: &Pod) -> bool {
    pod.state == State::Dead && !pod.is_recent(options.grace)
}

fn needs_localnet(options: &Options, pods: &Pods) -> bool {
    pods.all.iter().filter(|pod| !is_over(options, pod)).any(|pod| {
        pod.rules.iter().any(|it| it.kind == RuleKind::HostPort)
            || pod.expected_rules().iter().any(|it| it.kind == RuleKind::HostPort)
    })
}

/// The sysctls that are on for the pods' bridges, unless a pod needs them. On any other link it is
/// the operator's setting.
fn localnet_keys(options: &Options, pods: &Pods) -> Vec<String> {
    if needs_localnet(options, pods) {
        return Vec::new();
    }
    let named = options.needs.iter().filter_map(|need| need.config.text("bridge"));
    let bridges = BTreeSet::from_iter(named.chain([DEFAULT_BRIDGE]));
    let bridges = bridges.into_iter().filter(|name| cni_shim_cni::is_interface_name(name));
    let keys = bridges.map(|name| format!("ipv4/conf/{name}/route_localnet"));
    keys.filter(|key| sysctl::get(key).is_ok_and(|value| value == "1")).collect()
}
