//! The faults that two looks at the node agree on.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use rustix::thread::CapabilitySet;

use super::chain::Link;
use super::faults::Fault;
use super::files;
use super::list::Pods;
use super::pod::{Pod, Stage, State};
use super::survey::Survey;
use crate::answer::Gap;
use crate::node::stamp::Seen;
use crate::node::{Kind, Runtime, input};
use crate::{os, text};

/// Between two plugins of a chain no process is at work, and the pod is half set up or half gone.
const SECOND_LOOK: Duration = Duration::from_millis(150);
/// Where containerd, CRI-O and podman mount namespaces, and where Docker does.
const NETNS_DIRS: [&str; 2] = ["/run/netns", "/run/docker/netns"];

#[derive(Default)]
pub struct Diagnosis {
    pub pods: Pods,
    pub faults: Vec<Fault>,
    /// Files that change when a pod arrives, and that no repair writes, as they were before the
    /// last look. They are noted only if there is a fault.
    pub signs_of_arrival: Vec<Seen>,
    /// The containers that are not known to be live, and have rules.
    stale: Vec<String>,
    grace: Duration,
}

impl Survey<'_> {
    /// Reads the pods. If anything is wrong it reads them again, and keeps what both looks found.
    pub fn diagnose(&mut self) -> Diagnosis {
        let (needs, grace) = (self.needs, self.grace);
        let pods = self.look();
        let suspects = BTreeSet::from_iter(pods.faults(needs, grace).iter().map(Fault::subject));
        if suspects.is_empty() {
            return Diagnosis { pods, grace, ..Diagnosis::default() };
        }
        let netns_dirs =
            pods.not_dead().flat_map(Pod::netns_paths).filter_map(|it| Path::new(it).parent());
        let netns_dirs = netns_dirs.filter(|dir| !dir.starts_with("/proc"));
        let mut signs =
            BTreeSet::from_iter(netns_dirs.chain(NETNS_DIRS.map(Path::new)).map(PathBuf::from));
        for dir in files::lease_dirs(&Vec::from_iter(needs)) {
            signs.extend(input::matching(&dir, "last_reserved_ip.*"));
        }
        let signs_of_arrival = signs.into_iter().map(Seen::now).collect();
        drop(pods);

        thread::sleep(SECOND_LOOK);
        let pods = self.look();
        let mut faults = pods.faults(needs, grace);
        faults.retain(|fault| suspects.contains(&fault.subject()));
        let stale = pods.all.iter().filter(|pod| pod.state != State::Live && !pod.rules.is_empty());
        let stale = stale.map(|pod| pod.id.container.clone()).collect();
        Diagnosis { pods, faults, signs_of_arrival, stale, grace }
    }
}

impl Diagnosis {
    /// The pods of each [`Fault::Leak`] and [`Fault::NamelessLeak`].
    pub fn leaking(&self) -> impl Iterator<Item = &Pod> {
        let (mut named, mut addresses) = (Vec::new(), BTreeSet::new());
        for fault in &self.faults {
            match fault {
                Fault::Leak { pod } => named.extend(self.pods.get(&pod.container)),
                Fault::NamelessLeak { address } => drop(addresses.insert(*address)),
                _ => {}
            }
        }
        let nameless = self.pods.nameless.iter().filter(|pod| pod.state == State::Dead);
        named.into_iter().chain(nameless.filter(move |pod| pod.addresses().is_subset(&addresses)))
    }

    /// The pods that have rules, and are not known to be live.
    pub fn with_stale_rules(&self) -> impl Iterator<Item = &Pod> {
        self.stale.iter().filter_map(|container| self.pods.get(container))
    }

    /// All that could not be told about the pods of `runtime`.
    pub fn gaps(&self, runtime: Option<&Runtime>) -> Vec<Gap> {
        let live = || {
            let pods = self.pods.all.iter();
            pods.filter(|pod| pod.state == State::Live && pod.stage() == Stage::Attached)
        };
        let mut beyond = Vec::new();
        if runtime.is_some_and(|it| it.kind == Kind::CriO) && live().next().is_some() {
            let why =
                "CRI-O makes those rules itself, and only a new pod gets them back after a flush";
            beyond.push(Gap::new("the hostPorts of pods", why));
        }
        let is_unlisted =
            |pod: &&Pod| pod.cached.iter().all(|it| it.is_damaged) && pod.calls.is_empty();
        if let count @ 1.. =
            live().filter(is_unlisted).filter(|it| !it.is_recent(self.grace)).count()
        {
            let subject = format!("the rules of {}", text::count(count, "live pod"));
            beyond
                .push(Gap::new(subject, "the runtime's cache does not say which rules to expect"));
        }
        let has_multus = |pod: &Pod| pod.chain().links.iter().any(Link::is_multus);
        if live().any(has_multus) {
            let why = "multus keeps its cache out of sight; mount its `cniDir` from the same path on the node";
            beyond.push(Gap::new("the rules of multus's pods", why));
        }
        let has_firewall = |pod: &Pod| pod.chain().links.iter().any(|link| link.uses_firewalld());
        if Path::new("/run/firewalld").exists() && live().any(has_firewall) {
            beyond
                .push(Gap::new("the pods in firewalld's zones", "cni-shim does not ask firewalld"));
        }
        let is_closed = |pod: &&Pod| pod.links.is_none() && !pod.expected_rules().is_empty();
        let closed =
            Some(live().filter(is_closed).count()).filter(|count| *count > 0).map(|count| {
                let subject = format!("the rules of {}", text::count(count, "live pod"));
                match os::has_capabilities(CapabilitySet::SYS_ADMIN) {
                    true => Gap::new(subject, "no path leads to their namespace").without_remedy(),
                    false => Gap::new(subject, "looking into their namespace takes CAP_SYS_ADMIN"),
                }
            });
        self.pods
            .gaps()
            .into_iter()
            .chain(closed)
            .chain(beyond.into_iter().map(Gap::without_remedy))
            .collect()
    }
}
