//! One pod, with all that the node has for it.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use serde::Serialize;

use super::calls::Call;
use super::files::{Lease, Saved};
use super::rule::Rule;
use crate::names::{Generation, Time};
use crate::node::libcni::Cached;
use crate::node::stamp::Seen;
use crate::store::attachments::Attachment;

const LOOPBACK: &str = "lo";

/// One sandbox. A pod that is restarted gets a new one, under the same name.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct PodId {
    pub container: String,
    /// `namespace/name`, where the runtime passed it.
    #[serde(rename = "pod")]
    pub name: Option<String>,
}

impl fmt::Display for PodId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            Some(name) => f.write_str(name),
            None => write!(f, "sandbox {}", self.container),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Live,
    /// Its namespace is provably gone, and nothing live uses what it holds.
    Dead,
    #[default]
    Unsure,
}

/// How far the runtime has got with a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// It has had an ADD, and no DEL.
    Attached,
    /// cni-shim itself failed its ADD.
    Refused,
    /// Its DEL is running.
    Deleting,
    /// It has had a DEL, and still holds something.
    DelFailed,
    Deleted,
    /// It has had no DEL, yet its interface and all that it held are gone, as after a GC.
    Freed,
}

#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub id: PodId,
    pub state: State,
    /// The evidence for the state, such as "its namespace is gone".
    pub reason: String,
    /// cni-shim's records, one for each interface. They may have expired.
    pub records: Vec<Attachment>,
    /// A call that does not go on holds the lock of its records.
    pub is_locked: bool,
    pub cached: Vec<Cached>,
    pub leases: Vec<Lease>,
    pub saved: Vec<Saved>,
    pub rules: Vec<Rule>,
    pub calls: Vec<Call>,
    /// When anything was last written about it.
    pub touched: Option<Time>,
    /// The names of the interfaces in its namespace, if that is known and could be entered.
    pub links: Option<BTreeSet<String>>,
}

impl Pod {
    /// Whether a DEL would have anything to free.
    pub fn holds_anything(&self) -> bool {
        !(self.cached.is_empty()
            && self.leases.is_empty()
            && self.saved.is_empty()
            && self.rules.is_empty())
    }

    pub fn stage(&self) -> Stage {
        let records = || self.main_records();
        let is_gone =
            |it: &Attachment| self.links.as_ref().is_some_and(|all| !all.contains(&it.interface));
        let is_idle = self.calls.is_empty();
        match self.deleted() {
            Some(_) if !is_idle => Stage::Deleting,
            Some(_) if self.holds_anything() => Stage::DelFailed,
            Some(_) => Stage::Deleted,
            None if records().any(|it| it.refused) => Stage::Refused,
            None if is_idle
                && !self.holds_anything()
                && records().next().is_some()
                && records().all(is_gone) =>
            {
                Stage::Freed
            }
            None => Stage::Attached,
        }
    }

    /// Whether it counts among the node's pods: it may be live, and nobody has taken it down.
    pub fn is_running(&self) -> bool {
        self.state != State::Dead && matches!(self.stage(), Stage::Attached | Stage::Refused)
    }

    /// The time of its first DEL, once that has reached every interface but loopback.
    pub fn deleted(&self) -> Option<Time> {
        self.main_records().map(|it| it.deleted).min()?
    }

    pub fn added(&self) -> Option<Time> {
        self.records.iter().map(|it| it.added).min()
    }

    /// The record that decides which builds get its DEL, if one still does.
    pub fn routing(&self) -> Option<&Attachment> {
        let current = self.main_records().filter(|it| !it.has_expired() || !self.cached.is_empty());
        current.max_by_key(|it| (it.is_live(), std::cmp::Reverse(it.added)))
    }

    pub fn generation(&self) -> Option<Generation> {
        self.routing().map(|it| it.generation)
    }

    /// Whether something was written about it in this boot, and within `grace` of now. The clock
    /// may have been set either way since, so nothing that protects a live pod rests on this.
    pub fn is_recent(&self, grace: Duration) -> bool {
        self.touched.is_some_and(|touched| is_recent(touched, grace))
    }

    /// For how much longer it is [recent](Self::is_recent).
    pub fn grace_left(&self, grace: Duration) -> Option<Duration> {
        let age = Time::now().0.abs_diff(self.touched.filter(|_| self.is_recent(grace))?.0);
        Some(grace.saturating_sub(Duration::from_secs(age)))
    }

    /// Its files, as they were read. A call for it removes or rewrites them.
    pub fn files(&self) -> impl Iterator<Item = Seen> {
        let of_plugins =
            self.leases.iter().map(|it| &it.file).chain(self.saved.iter().map(|it| &it.file));
        self.cached.iter().map(Cached::seen).chain(of_plugins.cloned())
    }

    pub fn has_lease(&self, address: IpAddr) -> bool {
        self.leases.iter().any(|lease| lease.address == address)
    }

    /// Whether the process is at work on a call. A daemon that a plugin left running keeps the
    /// variables of an ADD that is over.
    pub fn awaits(&self, call: &Call) -> bool {
        let is_added = || self.cached.iter().any(|it| !it.is_delegate && it.pod.ifname != LOOPBACK);
        call.command != "ADD" || !is_added()
    }

    pub fn addresses(&self) -> BTreeSet<IpAddr> {
        let results = self.cached.iter().flat_map(|it| &it.outcome.ips).map(|it| it.address.ip());
        let leases = self.leases.iter().map(|it| it.address);
        let rules = self.rules.iter().filter_map(|it| it.address);
        results.chain(leases).chain(rules).filter(|it| !it.is_loopback()).collect()
    }

    /// The names of its interfaces, without loopback.
    pub fn interfaces(&self) -> BTreeSet<&str> {
        let recorded = self.records.iter().map(|it| it.interface.as_str());
        let cached = self.cached.iter().map(|it| it.pod.ifname.as_str());
        let leased = self.leases.iter().filter_map(|it| it.interface.as_deref());
        recorded.chain(cached).chain(leased).filter(|it| !matches!(*it, "" | LOOPBACK)).collect()
    }

    /// Every path that was given for its namespace.
    pub fn netns_paths(&self) -> impl Iterator<Item = &str> {
        let recorded = self.records.iter().filter_map(|it| it.netns.as_deref());
        let cached = self.cached.iter().map(|it| it.pod.netns.as_str());
        let called = self.calls.iter().map(|it| it.netns.as_str());
        recorded.chain(cached).chain(called).filter(|it| it.starts_with('/'))
    }

    /// The links on the node that its results name.
    pub fn host_links(&self) -> impl Iterator<Item = &str> {
        let interfaces = self.cached.iter().flat_map(|it| &it.outcome.interfaces);
        interfaces.filter(|it| it.sandbox.is_empty()).map(|it| it.name.as_str())
    }

    /// The hardware addresses that its results give for its own interfaces, without loopback's.
    pub fn macs(&self) -> impl Iterator<Item = &str> {
        let interfaces = self.cached.iter().flat_map(|it| &it.outcome.interfaces);
        let own = interfaces.filter(|it| !it.sandbox.is_empty() && it.name != LOOPBACK);
        own.map(|it| it.mac.as_str()).filter(|it| !it.is_empty())
    }

    /// Its records without loopback's, unless that is the only one.
    fn main_records(&self) -> impl Iterator<Item = &Attachment> {
        let has_other = self.records.iter().any(|it| it.interface != LOOPBACK);
        self.records.iter().filter(move |it| !has_other || it.interface != LOOPBACK)
    }
}

pub fn is_recent(time: Time, grace: Duration) -> bool {
    let age = Duration::from_secs(Time::now().0.abs_diff(time.0));
    age < grace && age <= crate::os::uptime()
}
