//! portmap: forwards ports of the host to a pod.

mod claims;
mod config;
mod flows;
pub mod guard;
mod marks;
mod rules;

use std::collections::BTreeSet;

use ipnetwork::IpNetwork;
use serde_json::Value;

use crate::kernel::exemption::Exemption;
use crate::kernel::netlink;
use crate::kernel::netns::Netns;
use crate::kernel::rtnl::Rtnl;
use crate::nftables::{Netfilter, Owner, Peers, Transaction, node_addresses};
use crate::protocol::{
    Attachment, Call, Error, Outcome, Plugin, Result, ValidAttachments, json, warn,
};
use crate::{helper, support};
use config::{Config, Plan};
use rules::{FEATURES, LAYOUT};

pub struct Portmap;

impl Plugin for Portmap {
    fn name(&self) -> &'static str {
        "portmap"
    }

    fn refuse_unsupported(&self, config: &Value) -> Result<()> {
        config::refuse_unsupported(config)
    }

    fn refuse_node(&self, config: &Value) -> Result<()> {
        if !config::takes_mappings(config) {
            return Ok(());
        }
        if config::upstream_uses_iptables(config) {
            support::refuse_exemption("hostPorts", Exemption::from_host_ports)?;
        }
        if json::text(config, "externalSetMarkChain").is_some()
            && let Some(mark) = marks::unusual_kube_mark()
        {
            let option = format!("a {} that sets the mark {mark:#x}", marks::KUBE_CHAIN);
            return Err(Error::unsupported("portmap", &option));
        }
        support::require(FEATURES, "hostPorts")
    }

    fn add(&self, call: &Call, attachment: &Attachment) -> Result<Outcome> {
        let previous = call.required_prev_result()?;
        let config: Config = call.decode()?;
        let (plan, owner) = (config.plan(&previous, &attachment.ifname)?, call.owner(attachment));
        if Netfilter::has_been_used() {
            let addresses = Vec::from_iter(previous.addresses_of(&attachment.ifname));
            warn(maintain(&config, &owner, &addresses));
        }
        if plan.mappings.is_empty() {
            return Ok(previous);
        }
        let host = Rtnl::open()?;
        let netfilter = support::transact(FEATURES, |table| stage(table, &host, &owner, &plan))?;
        // Only now is the guard in place.
        if let Err(error) = guard::allow_localhost(&host, &plan.snat) {
            return Err(error.after(remove(|other| *other == owner)));
        }
        flows::redirect(&netfilter, &plan.mappings);
        Ok(previous)
    }

    /// Restores what the pod has lost. CRI-O and Nomad kill a workload whose CHECK fails, and much
    /// that removes these rules would have left upstream's alone.
    fn check(&self, call: &Call, attachment: &Attachment) -> Result<()> {
        let previous = call.required_prev_result()?;
        let plan = call.decode::<Config>()?.plan(&previous, &attachment.ifname)?;
        // With a refused option the pod is upstream's, and native rules would ignore that option.
        if plan.mappings.is_empty() || self.refuse_unsupported(&call.config).is_err() {
            return Ok(());
        }
        let (owner, host) = (call.owner(attachment), Rtnl::open()?);
        let restore = |table: &mut Transaction| stage(table, &host, &owner, &plan);
        if !Netfilter::open()?.would_change(restore)? {
            return Ok(());
        }
        if Netns::open_if_alive(&attachment.netns)?.is_none() {
            return Err(Error::new(
                "the pod's hostPorts are not in force, and its namespace is gone",
            )
            .details("recreate the pod"));
        }
        let netfilter = support::transact(FEATURES, restore)?;
        warn(guard::allow_localhost(&host, &plan.snat));
        flows::redirect(&netfilter, &plan.mappings);
        Ok(())
    }

    fn del(&self, call: &Call, attachment: &Attachment) -> Result<()> {
        if !config::has_mappings(&call.config) {
            return Ok(());
        }
        let leaving = call.owner(attachment);
        remove(|owner| *owner == leaving)
    }

    fn gc(&self, call: &Call, valid: &ValidAttachments) -> Result<()> {
        remove(Owner::stale(&call.network, valid.iter()))
    }
}

/// Stages whatever is missing of an attachment's `plan`, and of the rules that all pods share. A
/// chain comes before the rules that lead to it.
fn stage(table: &mut Transaction, host: &Rtnl, owner: &Owner, plan: &Plan) -> netlink::Result<()> {
    guard::repair(table)?;
    marks::add(table, owner, &plan.snat, plan.mark)?;
    LAYOUT.add(table, owner, &plan.snat)?;
    node_addresses::repair(table, host)?;
    claims::claim(table, owner, &plan.mappings)
}

/// What every ADD does for the node, even one with no mappings. It removes the mappings of pods that
/// had this one's `addresses` and have had no DEL, as after `k3s-killall.sh`. It also restores the
/// loopback guard, and brings the node's addresses up to date in the rules.
fn maintain(config: &Config, owner: &Owner, addresses: &[IpNetwork]) -> Result<()> {
    let Some(mut netfilter) = Netfilter::open_if_supported()? else { return Ok(()) };
    let mut dead = netfilter.read(|table| last_holders(table, config, addresses))?;
    dead.retain(|other| other.same_network(owner) && !other.same_container(owner));
    if !dead.is_empty() {
        remove(|other| dead.contains(other))?;
    }
    let host = Rtnl::open()?;
    Ok(netfilter.transact_if_needed(|table| {
        guard::repair_if_needed(table, &host)?;
        node_addresses::refresh(table, &host)
    })?)
}

/// The owners of the mappings that lead to `addresses`. With `snat`, each also has clients that a
/// pod's address can be looked up by, so the time that this takes does not grow with the table.
fn last_holders(
    table: &Transaction,
    config: &Config,
    addresses: &[IpNetwork],
) -> netlink::Result<BTreeSet<Owner>> {
    if !config.has_snat() {
        return claims::leading_to(table, &Vec::from_iter(addresses.iter().map(IpNetwork::ip)));
    }
    let possible_clients = |address: &IpNetwork| {
        let pod = address.ip();
        let subnets = [*address, pod.into()].into_iter().chain(IpNetwork::new(pod, 0));
        subnets.map(move |subnet| Peers { pod, subnet })
    };
    let owners = addresses.iter().flat_map(possible_clients).map(|it| LAYOUT.owner_of(table, it));
    owners.filter_map(netlink::Result::transpose).collect()
}

fn remove(gone: impl Fn(&Owner) -> bool) -> Result<()> {
    let Some(mut netfilter) = Netfilter::open_if_supported()? else { return Ok(()) };
    let released = netfilter.transact(|table| {
        LAYOUT.remove(table, &gone)?;
        marks::remove(table, &gone)?;
        claims::release(table, &gone)
    })?;
    flows::cut(&netfilter, &released);
    helper::close(netfilter.into_sockets());
    Ok(())
}
