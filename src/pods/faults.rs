//! What is wrong with the node's pods. `doctor` reports it, and `heal` repairs what it can.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use super::pod::is_recent;
use super::rules::{Port, Rule};
use super::{Call, Lease, Pod, PodId, Pods, Stage, State, modified};
use crate::catalog::RuleKind;
use crate::names::Time;
use crate::netconf::Need;
use crate::store::Store;

/// Between two plugins of a chain no process is at work, and the pod is half set up or half gone.
const SECOND_LOOK: Duration = Duration::from_millis(150);
/// A call that has run for this long hangs.
const HANG: Duration = Duration::from_secs(60);
/// A DEL keeps failing if its pod is still cached this long after the first.
const FAILING_DEL: Duration = Duration::from_secs(60);
/// A pod is in a loop if it has had this many sandboxes on record, and lost one within [`LOOP_PAUSE`].
const SANDBOXES_OF_A_LOOP: usize = 5;
const LOOP_PAUSE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub enum Fault {
    /// A dead pod still has a lease, a rule or a file.
    Leak {
        pod: PodId,
    },
    /// A lease names no container, so no DEL frees it, and nothing has its address.
    EmptyLease {
        lease: Lease,
    },
    /// A file of a cache, of flannel or of multus is not JSON, and can fail a DEL.
    EmptyFile {
        path: PathBuf,
    },
    /// The rules that a live pod got on this network are gone.
    LostRules {
        pod: PodId,
        kind: RuleKind,
        network: String,
    },
    /// A dead pod's rule gets the traffic for a live pod's hostPort.
    ShadowedPort {
        dead: PodId,
        live: PodId,
        port: Port,
    },
    /// Live pods on one network have the same address.
    SharedAddress {
        address: IpAddr,
        pods: Vec<PodId>,
    },
    /// The runtime has not got through the pod's DEL since this time.
    FailingDel {
        pod: PodId,
        since: Time,
    },
    /// The pod `namespace/name` has had this many sandboxes in the last five minutes.
    RepeatedSandboxes {
        name: String,
        count: usize,
    },
    HangingCall {
        pod: PodId,
        call: Call,
    },
}

impl Fault {
    /// What it is about, without what changes between two looks.
    fn subject(&self) -> String {
        match self {
            Self::RepeatedSandboxes { name, .. } => name.clone(),
            Self::HangingCall { call, .. } => call.pid.to_string(),
            _ => format!("{self:?}"),
        }
    }
}

#[derive(Default)]
pub struct Diagnosis {
    pub pods: Pods,
    pub faults: Vec<Fault>,
}

impl Diagnosis {
    /// The pods of each [`Fault::Leak`].
    pub fn leaking(&self) -> impl Iterator<Item = &Pod> {
        self.faults.iter().filter_map(|fault| match fault {
            Fault::Leak { pod } => self.pods.get(&pod.container),
            _ => None,
        })
    }
}

/// Reads the pods. If anything is wrong it reads them again, and keeps what both looks found.
///
/// A lease with no known namespace is not judged until it is older than `grace`.
pub fn diagnose(store: &Store, needs: &[Need], grace: Duration) -> Diagnosis {
    let look = || {
        let pods = Pods::read_with(store, needs, grace);
        Diagnosis { faults: pods.faults(grace), pods }
    };
    let first = look();
    if first.faults.is_empty() {
        return first;
    }
    let suspects = std::collections::BTreeSet::from_iter(first.faults.iter().map(Fault::subject));
    drop(first);
    thread::sleep(SECOND_LOOK);
    let mut second = look();
    second.faults.retain(|fault| suspects.contains(&fault.subject()));
    second
}

impl Pods {
    fn faults(&self, grace: Duration) -> Vec<Fault> {
        let mut faults = Vec::new();
        for pod in &self.all {
            let id = || pod.id.clone();
            if pod.state == State::Dead && pod.holds_anything() {
                faults.push(Fault::Leak { pod: id() });
            }
            faults.extend(self.lost_rules(pod));
            if let Some(since) = pod.deleted().filter(|since| !is_recent(*since, FAILING_DEL))
                && pod.cached.iter().any(|cached| !cached.is_delegate)
            {
                faults.push(Fault::FailingDel { pod: id(), since });
            }
            // A daemon that a plugin left running keeps the variables of an ADD that is over.
            let is_added = pod.cached.iter().any(|it| !it.is_delegate && it.pod.ifname != "lo");
            let calls = pod.calls.iter().filter(|call| call.command != "ADD" || !is_added);
            // The youngest of the processes is the one that the others wait for.
            let hanging = calls.filter(|call| call.age >= HANG);
            let hanging = hanging.max_by_key(|call| (std::cmp::Reverse(call.age), call.pid));
            faults.extend(hanging.map(|call| Fault::HangingCall { pod: id(), call: call.clone() }));
        }
        let dead =
            self.nameless.iter().filter(|it| it.state == State::Dead).flat_map(|it| &it.leases);
        faults.extend(dead.map(|lease| Fault::EmptyLease { lease: lease.clone() }));
        faults.extend(self.empty_files(grace).map(|path| Fault::EmptyFile { path: path.clone() }));
        faults.extend(self.shadowed_ports());
        faults.extend(self.shared_addresses());
        faults.extend(self.repeated_sandboxes());
        faults
    }

    /// Only a pod that is known to have its interface counts: a DEL removes the rules first.
    fn lost_rules(&self, pod: &Pod) -> Vec<Fault> {
        if self.blindness.is_some() || pod.stage() != Stage::Attached || !pod.calls.is_empty() {
            return Vec::new();
        }
        let duties = pod.duties().into_iter().filter(|duty| {
            pod.links.as_ref().is_some_and(|links| links.contains(&duty.cached.pod.ifname))
                && duty.is_neglected(pod, self)
        });
        duties
            .map(|it| Fault::LostRules {
                pod: pod.id.clone(),
                kind: it.kind,
                network: it.list.name,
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
            cached.chain(pod.saved.iter().filter(|it| it.is_damaged).map(|it| &it.path))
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
        let mut found = std::collections::BTreeSet::new();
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
