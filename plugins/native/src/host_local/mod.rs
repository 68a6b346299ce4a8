//! host-local: addresses from configured ranges, with a file on this host for each lease.

mod config;
mod lock;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::net::IpAddr;

use cni_shim_cni::host_local::{Store, scan_unlocked};

use crate::protocol::{
    Attachment, Call, Error, IpConfig, Outcome, Plugin, Result, ValidAttachments, finish_all,
    is_interface_name,
};
use config::Config;

pub struct HostLocal;

impl Plugin for HostLocal {
    fn name(&self) -> &'static str {
        "host-local"
    }

    fn add(&self, call: &Call, attachment: &Attachment) -> Result<Outcome> {
        let config = Config::new(call, attachment.only_arg("IP")?)?;
        let dns = config.dns()?;
        let store = lock::in_time(config::directory(call)?, Store::create)?;
        let leases = Leases::read(&store, attachment)?;
        let ips = choose(&config, &leases, |set| store.last_reserved(set))?;
        commit(&store, &ips, attachment)?;
        Ok(Outcome { ips, routes: config.routes, dns, ..Outcome::default() })
    }

    /// Takes no lock, so that a call that is stuck with it cannot cost a running pod.
    fn check(&self, call: &Call, attachment: &Attachment) -> Result<()> {
        let Attachment { container_id, ifname, .. } = attachment;
        let mut has_lease = false;
        scan_unlocked(&config::directory(call)?, |_, owner| {
            has_lease |=
                owner.container_id == container_id && owner.ifname.is_none_or(|it| it == ifname);
        })?;
        let lack = || Error::new(format!("{ifname} of {container_id} has no lease"));
        has_lease.then_some(()).ok_or_else(lack)
    }

    fn del(&self, call: &Call, attachment: &Attachment) -> Result<()> {
        let Some(store) = lock::in_time(config::directory(call)?, Store::open)? else {
            return Ok(());
        };
        finish_all(Leases::read(&store, attachment)?.held.into_iter().map(|ip| store.release(ip)))
    }

    fn gc(&self, call: &Call, valid: &ValidAttachments) -> Result<()> {
        let Some(store) = lock::in_time(config::directory(call)?, Store::open)? else {
            return Ok(());
        };
        let mut stale = Vec::new();
        store.scan(|ip, owner| {
            // A file without an interface is not known to be a pod's: people reserve addresses so.
            let ifname = owner.ifname.filter(|it| is_interface_name(it));
            let is_stale = ifname.is_some_and(|it| !valid.contains(owner.container_id, it));
            stale.extend(is_stale.then_some(ip));
        })?;
        finish_all(stale.into_iter().map(|ip| store.release(ip)))
    }
}

/// A network's leases, as they concern one attachment.
#[derive(Debug, Default)]
struct Leases {
    taken: BTreeSet<IpAddr>,
    /// Those that name the attachment; failing any, those that name only its container.
    held: Vec<IpAddr>,
}

impl Leases {
    fn read(store: &Store, attachment: &Attachment) -> Result<Self> {
        let (mut taken, mut held, mut unspecific) = (Vec::new(), Vec::new(), Vec::new());
        store.scan(|ip, owner| {
            taken.push(ip);
            match owner.ifname {
                _ if owner.container_id != attachment.container_id => {}
                Some(ifname) => held.extend((ifname == attachment.ifname).then_some(ip)),
                None => unspecific.push(ip),
            }
        })?;
        let held = if held.is_empty() { unspecific } else { held };
        Ok(Self { taken: taken.into_iter().collect(), held })
    }
}

/// Picks an address from each range set. `previous` gives the last one that a set gave out.
fn choose(
    config: &Config,
    leases: &Leases,
    previous: impl Fn(usize) -> Option<IpAddr>,
) -> Result<Vec<IpConfig>> {
    let is_free = |lease: &IpConfig| !leases.taken.contains(&lease.address.ip());
    let mut unserved = config.requested.clone();
    let mut chosen = Vec::new();
    for (index, set) in config.sets.iter().enumerate() {
        let request = unserved.iter().copied().find(|ip| set.contains(*ip));
        chosen.push(if let Some(ip) = request {
            unserved.remove(&ip);
            set.lease(ip).filter(is_free).ok_or_else(|| {
                Error::new(format!("the requested address {ip} is taken, or is the gateway"))
            })?
        } else if let Some(ip) = leases.held.iter().find(|ip| set.contains(**ip)) {
            return Err(Error::new(format!("the attachment already has {ip}"))
                .details("a second ADD needs a DEL before it"));
        } else {
            // Runbooks and alerts look for these words.
            let exhausted = || Error::new(format!("no IP addresses available in range set: {set}"));
            set.candidates(previous(index)).find(is_free).ok_or_else(exhausted)?
        });
    }
    match unserved.first() {
        Some(ip) => Err(Error::new(format!("no range set is left for the requested address {ip}"))
            .details("each range set gives one address, from within its ranges")),
        None => Ok(chosen),
    }
}

/// Writes all of the leases, or none.
fn commit(store: &Store, leases: &[IpConfig], attachment: &Attachment) -> Result<()> {
    let mut written = Vec::new();
    let committed = leases.iter().enumerate().try_for_each(|(set, lease)| {
        let ip = lease.address.ip();
        store.reserve(ip, attachment)?;
        written.push(ip);
        store.set_last_reserved(set, ip)
    });
    committed.map_err(|error| error.after(finish_all(written.iter().map(|ip| store.release(*ip)))))
}
