//! Removes the native plugins' nftables table, and `route_localnet` with it, once no pod needs them.

use std::collections::BTreeSet;

use anyhow::Result;
use cni_shim_cni::json::Fields;
use cni_shim_kernel::nftables::{Netfilter, Owner, TABLE};
use cni_shim_kernel::sysctl;

use super::{Item, Options, Subject};
use crate::catalog::RuleKind;
use crate::pods::{Backend, Pod, Pods, State};

/// What bridge calls its bridge, unless the configuration names another.
const DEFAULT_BRIDGE: &str = "cni0";

/// Returns nothing if there is no table, or if a pod needs it.
pub fn retire(options: &Options, pods: &Pods) -> Option<Item> {
    let is_over = |pod: &Pod| pod.state == State::Dead && !pod.is_recent(options.grace);
    let is_native = |pod: &&Pod| pod.rules.iter().any(|rule| rule.backend == Backend::Native);
    if !pods.has_native_table
        || pods.blindness.is_some()
        || !pods.all.iter().filter(is_native).all(is_over)
    {
        return None;
    }
    let has_host_port = |pod: &Pod| {
        pod.rules.iter().any(|it| it.kind == RuleKind::HostPort)
            || pod.duties().iter().any(|it| it.kind == RuleKind::HostPort)
    };
    let needs_localnet =
        |pods: &Pods| pods.all.iter().any(|pod| !is_over(pod) && has_host_port(pod));
    let keys = if needs_localnet(pods) { Vec::new() } else { localnet_keys(options) };
    let also = if keys.is_empty() { "" } else { ", and turn route_localnet off" };
    let item = Item::due(
        Subject::NativeTable,
        format!("remove the nftables table inet {TABLE}{also}"),
        "no live pod needs it",
    );
    if options.dry_run {
        return Some(item);
    }

    let dead =
        BTreeSet::from_iter(pods.all.iter().filter(is_native).map(|pod| pod.id.container.as_str()));
    let is_dead = |owner: &Owner| {
        dead.iter().any(|id| {
            owner.container() == Owner::new("", id, "").container() || owner.container() == Some(id)
        })
    };
    let remove = || -> Result<bool> {
        // The table has the rules that make route_localnet safe, so it goes second.
        keys.iter().try_for_each(|key| sysctl::set(key, "0"))?;
        let is_removed = Netfilter::open()
            .and_then(|mut it| it.transact(|table| table.delete_table_if_unused(is_dead)));
        // portmap sets the key after its rules, so an ADD that came meanwhile shows here.
        if !keys.is_empty() && needs_localnet(&options.read_pods()) {
            keys.iter().try_for_each(|key| sysctl::set(key, "1"))?;
        }
        Ok(is_removed?)
    };
    match remove() {
        Ok(false) => None,
        removed => Some(item.tried(removed.map(drop))),
    }
}

/// The sysctls that are on for the pods' bridges. On any other link it is the operator's setting.
fn localnet_keys(options: &Options) -> Vec<String> {
    let named = options.needs.iter().filter_map(|need| need.config.text("bridge"));
    let bridges = BTreeSet::from_iter(named.chain([DEFAULT_BRIDGE]));
    let bridges = bridges.into_iter().filter(|name| cni_shim_cni::is_interface_name(name));
    let keys = bridges.map(|name| format!("ipv4/conf/{name}/route_localnet"));
    keys.filter(|key| sysctl::get(key).is_ok_and(|value| value == "1")).collect()
}
