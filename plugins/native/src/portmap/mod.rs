//! portmap: forwards ports of the host to a pod.

mod addresses;
mod claims;
mod config;
mod flows;
pub mod guard;
mod rules;

use std::io::{self, Write};

use serde_json::Value;

use crate::kernel::rtnl::Rtnl;
use crate::nftables::{Netfilter, Owner};
use crate::protocol::{Attachment, Call, Error, Outcome, Plugin, Result, ValidAttachments};
use crate::{helper, support};
use config::Config;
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
        if config::takes_mappings(config) {
            support::require(FEATURES, "hostPorts")
        } else {
            Ok(())
        }
    }

    fn add(&self, call: &Call, attachment: &Attachment) -> Result<Outcome> {
        let previous = call.required_prev_result()?;
        let plan = call.decode::<Config>()?.plan(&previous, &attachment.ifname)?;
        if plan.mappings.is_empty() {
            warn(maintain());
            return Ok(previous);
        }
        let (owner, host) = (call.owner(attachment), Rtnl::open()?);
        let netfilter = support::transact(FEATURES, |transaction| {
            guard::repair(transaction)?;
            LAYOUT.repair(transaction, &addresses::rules(&host)?, &plan.snat)?;
            LAYOUT.add(transaction, &owner, &plan.snat)?;
            claims::claim(transaction, &owner, &plan.mappings)
        })?;
        // Only now is the guard in place.
        if let Err(error) = guard::allow_localhost(&host, &plan.snat) {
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
            let of_rules = LAYOUT.fault(transaction, &owner, &plan.snat)?;
            Ok(of_mappings
                .or(of_rules)
                .or(guard::fault(transaction)?)
                .or(addresses::fault(transaction)?))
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

/// What an ADD with no mappings does for the other pods: it restores the loopback guard, and brings
/// the node's addresses up to date in the rules. A node that has never had the table is left alone.
fn maintain() -> Result<()> {
    if !Netfilter::has_been_used() {
        return Ok(());
    }
    let host = Rtnl::open()?;
    let needs_guard = guard::is_needed(&host)?;
    let Some(mut netfilter) = Netfilter::open_if_supported()? else { return Ok(()) };
    Ok(netfilter.transact_if_needed(|transaction| {
        if needs_guard {
            guard::repair(transaction)?;
        }
        if transaction.rule_names()?.iter().any(|(chain, _)| chain == rules::DNAT.name) {
            LAYOUT.repair(transaction, &addresses::rules(&host)?, &[])?;
        }
        Ok(())
    })?)
}

/// Reports a failure that is no reason to fail the call.
fn warn(result: Result<()>) {
    if let Err(error) = result {
        let _ = writeln!(io::stderr(), "portmap: {error}");
    }
}

fn remove(gone: impl Fn(&Owner) -> bool) -> Result<()> {
    let Some(mut netfilter) = Netfilter::open_if_supported()? else { return Ok(()) };
    let released = netfilter.transact(|transaction| {
        LAYOUT.remove(transaction, &gone)?;
        claims::release(transaction, &gone)
    })?;
    flows::cut(&netfilter, &released);
    helper::close(netfilter.into_sockets());
    Ok(())
}
