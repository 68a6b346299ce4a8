//! Looks after what the native plugins' pods share: the nftables table, and `route_localnet`.
//!
//! Both go once no pod needs them, and the rules of dead pods with them. That needs no native
//! plugin, and after `k3s-uninstall.sh` there is none.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use cni_shim_cni::json::Fields;
use cni_shim_kernel::nftables::{Netfilter, Owner, TABLE, Transaction, node_addresses};
use cni_shim_kernel::rtnl::Rtnl;
use cni_shim_kernel::{netlink, sysctl};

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
    if let Some(item) = due(options, pods) {
        return vec![Repair::of_node(item, |_| remove(options, pods))];
    }
    let localnet = unguarded_localnet(options, pods)
        .map(|item| Repair::of_node(item, |_| with_localnet_off(options, pods, || Ok(()))));
    let addresses =
        outdated_addresses(pods).map(|item| Repair::of_node(item, |_| list_addresses()));
    localnet.into_iter().chain(addresses).collect()
}

/// Returns the removal of the table, or a failure. If a pod needs the table, it stays.
pub fn retire(options: &Options, pods: &Pods) -> Option<Item> {
    let Some(item) = due(options, pods) else {
        let turn_off = || with_localnet_off(options, pods, || Ok(()));
        let item = options.attempt(unguarded_localnet(options, pods)?, turn_off);
        return Some(item).filter(|item| item.outcome == Outcome::Failed);
    };
    Some(options.attempt(item, || remove(options, pods))).filter(|it| it.outcome != Outcome::Left)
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
    with_localnet_off(options, pods, || {
        let is_removed =
            Netfilter::open()?.transact(|table| table.delete_table_if_unused(is_dead))?;
        ensure!(is_removed, Busy("a pod has come that needs it".into()));
        Ok(())
    })
}

/// A flush of the ruleset takes portmap's guard, and leaves the sysctl that it was there for.
fn unguarded_localnet(options: &Options, pods: &Pods) -> Option<Item> {
    let (Answer::Known(rules), Answer::Known(())) = (&pods.rules, &pods.sight) else { return None };
    let is_the_operators =
        || sysctl::get("ipv4/conf/default/route_localnet").is_ok_and(|it| it == "1");
    let is_due = !rules.has_loopback_guard
        && Netfilter::has_been_used()
        && !localnet_keys(options, pods).is_empty()
        && !is_the_operators();
    let why = "no pod needs it, and it lets pods reach the node's 127.0.0.1";
    is_due.then(|| Item::due(Subject::NativeTable, "turn route_localnet off", why))
}

/// Turns `route_localnet` off unless a pod needs it, and then does the `rest`.
fn with_localnet_off(options: &Options, pods: &Pods, rest: impl Fn() -> Result<()>) -> Result<()> {
    let keys = localnet_keys(options, pods);
    keys.iter().try_for_each(|key| sysctl::set(key, "0"))?;
    let done = rest();
    // portmap sets the key after its rules, so an ADD that came meanwhile shows here.
    if !keys.is_empty() && needs_localnet(options, &options.survey().look()) {
        keys.iter().try_for_each(|key| sysctl::set(key, "1"))?;
    }
    done
}

fn outdated_addresses(pods: &Pods) -> Option<Item> {
    pods.rules.required().ok().filter(|rules| rules.has_native_table)?;
    let what = "bring the addresses that have hostPorts up to date";
    let item = Item::due(Subject::NativeTable, what, "the node's addresses have changed");
    match Netfilter::open().and_then(|netfilter| netfilter.would_change(refresh)) {
        Ok(is_outdated) => is_outdated.then_some(item),
        Err(error) => Some(Item { why: format!("they cannot be checked: {error}"), ..item }),
    }
}

fn list_addresses() -> Result<()> {
    Ok(Netfilter::open()?.transact(refresh)?)
}

fn refresh(table: &mut Transaction) -> netlink::Result<()> {
    node_addresses::refresh(table, &Rtnl::open()?)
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
