//! Gives a dead pod's addresses back, once nothing leads to them.

use std::collections::BTreeSet;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use cni_shim_cni::caller::{Command, Failure};
use cni_shim_cni::host_local;
use serde_json::Value;

use super::plugins::Request;
use super::report::Busy;
use super::turn::Turn;
use crate::answer::Doubt;
use crate::catalog::{RuleKind, is_host_local};
use crate::pods::rules::Rules;
use crate::pods::{Link, Pod, Rule, State};
use crate::store::Build;

/// The `dataDir` that host-local gets in a repair. Its DEL goes by the container ID, which may be a
/// new pod's by then, so [`Cleared::release`] removes the leases instead.
pub const NO_LEASES: &str = "/run/cni-shim/no-leases";
/// A call holds host-local's lock for milliseconds.
const LOCK_PATIENCE: Duration = Duration::from_secs(3);

/// The proof that no rule leads to a dead pod's addresses. Whatever can free one is a method of it.
pub struct Cleared<'a> {
    turn: &'a Turn<'a>,
    pod: &'a Pod,
}

impl<'a> Cleared<'a> {
    /// Gives the pod's own rules instead, if any are left. The kernel is asked, since a DEL can
    /// fail after it has done its work, and can succeed without doing it.
    pub fn prove(turn: &'a Turn<'a>, pod: &'a Pod) -> Result<Result<Self, Vec<Rule>>> {
        let (pods, addresses) = (&turn.diagnosis.pods, pod.addresses());
        if let Some(gap) = pods.unread.first() {
            bail!(gap.doubt.clone());
        }
        let leads_here = |rule: &Rule| rule.address.is_some_and(|it| addresses.contains(&it));
        let others = turn.diagnosis.with_stale_rules().filter(|it| !std::ptr::eq(*it, pod));
        let others = Vec::from_iter(others.filter(|it| it.rules.iter().any(leads_here)));
        if pod.rules.is_empty() && others.is_empty() {
            return Ok(Ok(Self { turn, pod }));
        }
        let rules = Rules::read();
        let rules = rules.required()?;
        let remaining = |pod: &Pod| {
            let is_its = |rule: &Rule| {
                let is_same = |it: &Rule| {
                    (it.kind, it.backend, it.address) == (rule.kind, rule.backend, rule.address)
                };
                rule.kind != RuleKind::Firewall || pod.rules.iter().any(is_same)
            };
            Vec::from_iter(rules.of(pod).into_iter().filter(is_its))
        };
        let own = remaining(pod);
        if !own.is_empty() {
            return turn.check().map(|()| Err(own));
        }
        // An address that a live pod has is not this one's to give back.
        let is_taken = |rule: &Rule| {
            let mut live = pods.all.iter().filter(|it| it.state == State::Live);
            rule.address.is_some_and(|address| live.any(|it| it.has_lease(address)))
        };
        let is_in_the_way = |rule: &Rule| leads_here(rule) && !is_taken(rule);
        if let Some(other) = others.into_iter().find(|it| remaining(it).iter().any(is_in_the_way)) {
            let why = format!("a rule of {} still leads to its address", other.id);
            match other.state {
                State::Dead => bail!(Busy(why)),
                _ => bail!(Doubt(format!("{why}, and {}", other.reason))),
            }
        }
        Ok(Ok(Self { turn, pod }))
    }

    /// Sends one plugin of the pod's chain its DEL, in the namespace at `netns`, or in none. The
    /// inner error is the plugin's own.
    pub fn del(
        &self,
        link: &Link,
        build: Option<&Build>,
        netns: &str,
    ) -> Result<Result<(), Failure>> {
        let mut list = link.list.clone();
        if link.ipam().is_some_and(is_host_local) {
            list.plugins.iter_mut().for_each(hide_leases);
        }
        // The path of its own namespace may be another pod's by now.
        let mut attachment = link.cached.pod.clone();
        attachment.netns = netns.into();
        let result = self.own_result(link);
        self.turn.call(&Request {
            command: Command::Del,
            pod: self.pod,
            list: &list,
            attachment: &attachment,
            result: result.as_ref(),
            build,
            backend: None,
        })
    }

    /// Runs `forget` and then removes the pod's leases, all under host-local's locks.
    pub fn release(self, forget: impl FnOnce() -> Result<()>) -> Result<()> {
        self.turn.let_go()?;
        let dirs = BTreeSet::from_iter(self.pod.leases.iter().map(|lease| &lease.dir));
        let stores = dirs.into_iter().filter(|dir| dir.exists()).map(|dir| Ok((dir, lock(dir)?)));
        let stores = stores.collect::<Result<Vec<_>>>()?;
        self.turn.record_del()?;
        forget()?;
        for (dir, store) in stores {
            let leases = self.pod.leases.iter().filter(|it| it.dir == *dir && it.is_unchanged());
            leases.into_iter().try_for_each(|lease| store.release(lease.address))?;
        }
        Ok(())
    }

    /// The cached result, without the addresses that have passed to other pods. A plugin may remove
    /// things by address, whoever has it.
    fn own_result(&self, Link { cached, .. }: &Link) -> Option<Value> {
        let taken =
            BTreeSet::from_iter(self.turn.diagnosis.pods.not_dead().flat_map(Pod::addresses));
        let mut outcome = cached.outcome.clone();
        outcome.ips.retain(|ip| !taken.contains(&ip.address.ip()));
        match outcome == cached.outcome {
            true => cached.result.clone(),
            false => outcome.encode(cni_shim_cni::Version::LATEST).ok(),
        }
    }
}

/// Go matches keys in any case.
fn hide_leases(config: &mut Value) {
    let members = config.as_object_mut().into_iter().flatten();
    let ipams = members.filter(|(key, _)| key.eq_ignore_ascii_case("ipam"));
    for ipam in ipams.filter_map(|(_, ipam)| ipam.as_object_mut()) {
        ipam.retain(|key, _| !key.eq_ignore_ascii_case("dataDir"));
        ipam.insert("dataDir".into(), NO_LEASES.into());
    }
}

fn lock(dir: &Path) -> Result<host_local::Store> {
    let start = Instant::now();
    while start.elapsed() < LOCK_PATIENCE {
        if let Some(store) = host_local::Store::try_open(dir.into())? {
            return Ok(store);
        }
        thread::sleep(Duration::from_millis(1));
    }
    bail!(Doubt(format!("another process keeps {}/lock; `lslocks` shows which", dir.display())))
}
