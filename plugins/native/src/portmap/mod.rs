//! portmap: forwards ports of the host to a pod.

mod claims;
mod config;
mod flows;
mod mapping;
mod rules;

use serde_json::Value;

use crate::kernel::rtnl::Rtnl;
use crate::kernel::sysctl;
use crate::nftables::{Netfilter, Owner};
use crate::protocol::{Attachment, Call, Error, Outcome, Plugin, Result, ValidAttachments};
use config::{Config, Plan};
use rules::LAYOUT;

/// The link on which kube-proxy, in IPVS mode, puts the address of every Service.
const IPVS_LINK: &str = "kube-ipvs0";

pub struct Portmap;

impl Plugin for Portmap {
    fn name(&self) -> &'static str {
        "portmap"
    }

    fn refuse_unsupported(&self, config: &Value) -> Result<()> {
        config::refuse_unsupported(config)
    }

    fn refuse_node(&self, config: &Value) -> Result<()> {
        if config::takes_mappings(config) { refuse_ipvs() } else { Ok(()) }
    }

    fn add(&self, call: &Call, attachment: &Attachment) -> Result<Outcome> {
        let previous = call.required_prev_result()?;
        let plan = call.decode::<Config>()?.plan(&previous, &attachment.ifname)?;
        if plan.mappings.is_empty() {
            return Ok(previous);
        }
        refuse_ipvs()?;
        let (owner, netfilter) = (call.owner(attachment), Netfilter::open()?);
        netfilter.transact(|transaction| {
            LAYOUT.add(transaction, &owner, &plan.snat)?;
            claims::claim(transaction, &owner, &plan.mappings)
        })?;
        // Only now is the guard in place.
        if let Err(error) = route_localnet(&plan) {
            return Err(error.after(remove(|other| *other == owner)));
        }
        flows::redirect(&netfilter, &plan.mappings);
        Ok(previous)
    }

    fn check(&self, call: &Call, attachment: &Attachment) -> Result<()> {
        let previous = call.required_prev_result()?;
        let plan = call.decode::<Config>()?.plan(&previous, &attachment.ifname)?;
        if plan.mappings.is_empty() {
            return Ok(());
        }
        let owner = call.owner(attachment);
        let fault = Netfilter::open()?.transact(|transaction| {
            let of_mappings = claims::fault(transaction, &owner, &plan.mappings)?;
            Ok(of_mappings.or(LAYOUT.fault(transaction, &owner, &plan.snat)?))
        })?;
        fault.map_or(Ok(()), |fault| Err(Error::new(fault).details("recreate the pod")))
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

/// In IPVS mode a Service's address is local, and only an ACCEPT in iptables keeps hostPorts off it.
/// That does not reach our table, so a hostPort 443 would capture every Service on that port.
fn refuse_ipvs() -> Result<()> {
    if Rtnl::open()?.link_by_name(IPVS_LINK)?.is_none() {
        return Ok(());
    }
    let remedy = format!("keep upstream's portmap; if IPVS is no longer used, delete {IPVS_LINK}");
    Err(Error::unsupported("portmap", "portMappings beside kube-proxy in IPVS mode")
        .details(remedy))
}

/// Lets connections from 127.0.0.1 leave by the interface towards the pod.
fn route_localnet(plan: &Plan) -> Result<()> {
    let Some(peers) = plan.snat.iter().find(|peers| peers.pod.is_ipv4()) else { return Ok(()) };
    let host = Rtnl::open()?;
    let Some(index) = host.route_to(peers.pod)?.map(|hop| hop.link) else { return Ok(()) };
    let Some(link) = host.link_by_index(index)? else { return Ok(()) };
    Ok(sysctl::ensure(&format!("ipv4/conf/{}/route_localnet", link.name), "1")?)
}

fn remove(gone: impl Fn(&Owner) -> bool) -> Result<()> {
    let Some(netfilter) = Netfilter::open_if_supported()? else { return Ok(()) };
    let released = netfilter.transact(|transaction| {
        LAYOUT.remove(transaction, &gone)?;
        claims::release(transaction, &gone)
    })?;
    flows::cut(&netfilter, &released);
    Ok(())
}
