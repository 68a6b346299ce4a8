//! What is wrong with the node's pods. `doctor` reports it, and `heal` repairs what it can.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use cni_shim_cni::json::Fields;

use super::calls::{Call, FileLocks, HANG, Holder};
use super::files::{self, modified};
use super::list::Pods;
use super::pod::{Pod, PodId, Stage, State, is_recent};
use super::rule::{Port, Rule};
use crate::answer::Answer;
use crate::catalog::RuleKind;
use crate::names::Time;
use crate::netconf::Need;

/// A DEL keeps failing if its pod is still cached this long after the first.
const FAILING_DEL: Duration = Duration::from_secs(60);
/// A pod is in a loop if it has had this many sandboxes on record, and lost one within [`LOOP_PAUSE`].
const SANDBOXES_OF_A_LOOP: usize = 5;
const LOOP_PAUSE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub enum Fault {
    /// A dead pod still has a lease, a rule or a file.
    Leak { pod: PodId },
    /// A lease names no container, or the firewall plugin's rules are for an address that no pod
    /// has, so no DEL frees them. It is one of [`Pods::nameless`].
    NamelessLeak { address: IpAddr },
    /// The bandwidth plugin's link has outlived its pod.
    IdleLink { name: String },
    /// A file of a cache, of flannel or of multus is not JSON, and can fail a DEL.
    EmptyFile { path: PathBuf },
    /// The rules that a live pod got on this network are gone.
    LostRules { pod: PodId, kind: RuleKind, network: String },
    /// A dead pod's rule gets the traffic for a live pod's hostPort.
    ShadowedPort { dead: PodId, live: PodId, port: Port },
    /// Live pods on one network have the same address.
    SharedAddress { address: IpAddr, pods: Vec<PodId> },
    /// The runtime has not got through the pod's DEL since this time.
    FailingDel { pod: PodId, since: Time },
    /// The pod `namespace/name` has had this many sandboxes in the last five minutes.
    RepeatedSandboxes { name: String, count: usize },
    HangingCall {
        pod: PodId,
        call: Call,
        /// The process that has the lock for which it waits.
        holder: Option<Holder>,
    },
    /// A call hangs, its caller is gone, and it keeps other calls or the pod's clean-up waiting.
    /// These are its processes.
    OrphanedCall { pod: PodId, calls: Vec<Call> },
}

impl Fault {
    /// What it is about, without what changes between two looks.
    pub(super) fn subject(&self) -> String {
        match self {
            Self::RepeatedSandboxes { name, .. } => name.clone(),
            Self::HangingCall { call, .. } => call.pid.to_string(),
            Self::OrphanedCall { pod, .. } => format!("orphan {}", pod.container),
            _ => format!("{self:?}"),
        }
    }
}

impl Pods {
    /// `needs` are those of the node's configurations.
    pub(super) fn faults(&self, needs: &[Need], grace: Duration) -> Vec<Fault> {
        let mut faults = Vec::new();
        for pod in &self.all {
            if pod.state == State::Dead && pod.holds_anything() {
                faults.push(Fault::Leak { pod: pod.id.clone() });
            }
            faults.extend(self.lost_rules(pod));
            faults.extend(failing_del(pod, needs));
        }
        let dead = self.nameless.iter().filter(|it| it.state == State::Dead);
        faults.extend(dead.flat_map(Pod::addresses).map(|address| Fault::NamelessLeak { address }));
        if let Answer::Known(links) = &self.idle_links {
            faults.extend(links.iter().map(|link| Fault::IdleLink { name: link.name.clone() }));
        }
        faults.extend(self.empty_files(grace).map(|path| Fault::EmptyFile { path: path.clone() }));
        faults.extend(self.hanging_calls(needs));
        faults.extend(self.shadowed_ports());
        faults.extend(self.shared_addresses());
        faults.extend(self.repeated_sandboxes());
        faults
    }

    fn hanging_calls(&self, needs: &[Need]) -> Vec<Fault> {
        let hangs = |pod: &Pod, call: &Call| pod.awaits(call) && call.age() >= HANG;
        let pods =
            Vec::from_iter(self.all.iter().filter(|pod| pod.calls.iter().any(|it| hangs(pod, it))));
        if pods.is_empty() {
            return Vec::new();
        }
        let locks = FileLocks::read();
        let lease_dirs = files::lease_dirs(&Vec::from_iter(needs));
        let lease_locks = lease_dirs.iter().filter_map(|dir| dir.join("lock").metadata().ok());
        let lease_locks = Vec::from_iter(lease_locks.map(|lock| lock.ino()));
        // Any other process of an ADD could be a daemon that a live pod needs.
        let is_in_the_way = |call: &Call| {
            call.command == "DEL" && !locks.awaited.contains_key(&call.pid)
                || locks.awaited.values().any(|holder| holder.pid == call.pid)
                || locks
                    .held
                    .get(&call.pid)
                    .is_some_and(|held| held.iter().any(|it| lease_locks.contains(it)))
        };
        let mut faults = Vec::new();
        for pod in pods {
            let first_of = |call: &Call| {
                let parent = |call: &&Call| pod.calls.iter().find(|it| it.pid == call.parent);
                let mut line =
                    std::iter::successors(pod.calls.iter().find(|it| it.pid == call.pid), parent)
                        .take(pod.calls.len());
                line.by_ref().last().map_or(call.pid, |first| first.pid)
            };
            for first in pod.calls.iter().filter(|it| first_of(it) == it.pid && hangs(pod, it)) {
                let calls = Vec::from_iter(
                    pod.calls.iter().filter(|it| first_of(it) == first.pid).cloned(),
                );
                let pod = pod.id.clone();
                if calls.iter().any(is_in_the_way) && first.has_lost_its_caller() {
                    faults.push(Fault::OrphanedCall { pod, calls });
                    continue;
                }
                // The youngest of the processes is the one that the others wait for.
                let hanging = calls.into_iter().filter(|call| call.age() >= HANG);
                faults.extend(hanging.max_by_key(|call| (call.started, call.pid)).map(|call| {
                    Fault::HangingCall { pod, holder: locks.awaited.get(&call.pid).cloned(), call }
                }));
            }
        }
        faults
    }

    /// Only a pod that is known to have its interface counts: a DEL removes the rules first.
    fn lost_rules(&self, pod: &Pod) -> Vec<Fault> {
        let is_seen = self.sight == Answer::Known(());
        if !is_seen || pod.stage() != Stage::Attached || pod.calls.iter().any(|it| pod.awaits(it)) {
            return Vec::new();
        }
        let Some(links) = &pod.links else { return Vec::new() };
        let lost = pod.expected_rules().into_iter().filter(|expected| {
            links.contains(&expected.link.cached.pod.ifname)
                && matches!(expected.missing(pod, self), Answer::Known(missing) if !missing.is_empty())
        });
        lost.map(|it| Fault::LostRules {
            pod: pod.id.clone(),
            kind: it.kind,
            network: it.link.list.name,
        })
        .collect()
    }

    /// A running pod's file is left out: the native flannel does without its content, but takes
    /// its absence to mean that there is nothing to free.
    fn empty_files(&self, grace: Duration) -> impl Iterator<Item = &PathBuf> {
        let is_old = move |path: &&PathBuf| modified(path).is_some_and(|it| !is_recent(it, grace));
        let ended = self
            .all
            .iter()
            .filter(|pod| pod.state == State::Dead || pod.stage() == Stage::DelFailed);
        let of_pods = ended.flat_map(|pod| {
            let cached = pod.cached.iter().filter(|it| it.is_damaged).map(|it| &it.path);
            cached.chain(pod.saved.iter().filter(|it| it.is_damaged).map(|it| &it.file.path))
        });
        of_pods.chain(&self.unclaimed_files).filter(is_old)
    }

    fn shadowed_ports(&self) -> Vec<Fault> {
        let mappings = |state| {
            let pods = self.all.iter().filter(move |pod| pod.state == state);
            let rules = pods.flat_map(|pod| pod.rules.iter().map(move |rule| (pod, rule)));
            rules.filter_map(|(pod, rule)| Some((pod, rule, rule.port.filter(|_| rule.is_hooked)?)))
        };
        let takes = |(dead, taken): (&Rule, Port), (live, port): (&Rule, Port)| {
            (taken.number, taken.protocol, dead.family) == (port.number, port.protocol, live.family)
                && (taken.address.is_none() || taken.address == port.address)
                && dead.rank < live.rank
                && dead.address != live.address
        };
        let mut found = BTreeSet::new();
        for (dead, stale, taken) in mappings(State::Dead) {
            let victims = mappings(State::Live)
                .filter(|(_, rule, port)| takes((stale, taken), (rule, *port)));
            found.extend(victims.map(|(live, _, port)| (&dead.id, &live.id, port)));
        }
        let fault = |(dead, live, port): (&PodId, &PodId, Port)| Fault::ShadowedPort {
            dead: dead.clone(),
            live: live.clone(),
            port,
        };
        found.into_iter().map(fault).collect()
    }

    fn shared_addresses(&self) -> Vec<Fault> {
        let mut users = BTreeMap::<(String, IpAddr), Vec<PodId>>::new();
        for pod in self.all.iter().filter(|pod| pod.is_running()) {
            let has = |interface: &str| pod.links.as_ref().is_some_and(|it| it.contains(interface));
            let cached = pod.cached.iter().filter(|it| has(&it.pod.ifname)).flat_map(|cached| {
                cached.outcome.ips.iter().map(|ip| (cached.network.clone(), ip.address.ip()))
            });
            for key in cached.filter(|(_, address)| !address.is_loopback()) {
                let pods = users.entry(key).or_default();
                pods.extend((!pods.contains(&pod.id)).then(|| pod.id.clone()));
            }
        }
        // Under multus the same address is in the runtime's cache and in the delegate's.
        let shared = users.into_iter().filter(|(_, pods)| pods.len() > 1);
        let shared = BTreeMap::from_iter(shared.map(|((_, address), pods)| (address, pods)));
        shared.into_iter().map(|(address, pods)| Fault::SharedAddress { address, pods }).collect()
    }

    fn repeated_sandboxes(&self) -> Vec<Fault> {
        let mut sandboxes = BTreeMap::<&String, Vec<&Pod>>::new();
        for pod in self.all.iter().filter(|pod| pod.generation().is_some()) {
            if let Some(name) = &pod.id.name {
                sandboxes.entry(name).or_default().push(pod);
            }
        }
        sandboxes.retain(|_, all| {
            let deleted = || all.iter().filter_map(|pod| pod.deleted());
            deleted().count() + 1 >= SANDBOXES_OF_A_LOOP
                && all.len() >= SANDBOXES_OF_A_LOOP
                && deleted().any(|time| is_recent(time, LOOP_PAUSE))
        });
        let fault = |(name, all): (&String, Vec<_>)| Fault::RepeatedSandboxes {
            name: name.clone(),
            count: all.len(),
        };
        sandboxes.into_iter().map(fault).collect()
    }
}

/// A DEL that succeeds removes the pod's file from the cache, but only that of the network which the
/// runtime has now. It then removes the namespace.
fn failing_del(pod: &Pod, needs: &[Need]) -> Option<Fault> {
    let since = pod.deleted().filter(|since| !is_recent(*since, FAILING_DEL))?;
    let in_use = || needs.iter().filter(|need| need.wins && !need.is_delegate);
    let is_in_use = |network: &str| in_use().any(|need| need.config.text("name") == Some(network));
    let mut cached = pod.cached.iter().filter(|it| !it.is_delegate);
    let is_awaited =
        cached.any(|it| pod.state != State::Dead || it.is_damaged || is_in_use(&it.network));
    is_awaited.then(|| Fault::FailingDel { pod: pod.id.clone(), since })
}
