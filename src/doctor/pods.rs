//! What the node's pods show of failures. `heal` works from the same list of faults.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::finding::some_of;
use super::{Finding, Id, Node, outcomes};
use crate::catalog::RuleKind;
use crate::pods::calls::{Call, Holder};
use crate::pods::{Fault, PodId};

pub fn check(node: &Node) -> Vec<Finding> {
    // A firewall reload takes the rules of every pod at once, so those make one finding.
    let mut lost = BTreeMap::<(RuleKind, &str), BTreeSet<&PodId>>::new();
    let mut findings = Vec::new();
    for fault in &node.pods.faults {
        match fault {
            Fault::LostRules { pod, kind, network } => {
                lost.entry((*kind, network.as_str())).or_default().insert(pod);
            }
            Fault::RepeatedSandboxes { name, .. } if outcomes::explains(node, name) => {}
            _ => findings.extend(finding(node, fault)),
        }
    }
    findings.extend(
        lost.into_iter().map(|((kind, network), pods)| lost_rules(node, kind, network, pods)),
    );
    findings.extend(leftovers(node));
    findings
}

/// What ended pods have left, besides leases and hostPorts, which have findings of their own.
fn leftovers(node: &Node) -> Option<Finding> {
    let links = node.pods.faults.iter().filter_map(|fault| match fault {
        Fault::IdleLink { name } => Some(format!("the link {name}")),
        _ => None,
    });
    let rules =
        node.pods.leaking().flat_map(|pod| &pod.rules).filter(|it| it.kind != RuleKind::HostPort);
    let rules =
        rules.filter_map(|rule| Some(format!("the {} rules for {}", rule.kind, rule.address?)));
    let all = Vec::from_iter(BTreeSet::from_iter(links.chain(rules)));
    let cause = format!("pods that have ended still have {}", some_of(&all));
    let remedy = "run `cni-shim heal`, which removes them";
    (!all.is_empty()).then(|| Finding::new(Id::PodLeftover, node.dir(), cause, remedy))
}

fn finding(node: &Node, fault: &Fault) -> Option<Finding> {
    let dir = node.dir();
    Some(match fault {
        // Leaks are reported by what has leaked: as leases, as hostPort rules, and as leftovers.
        Fault::Leak { .. } | Fault::NamelessLeak { .. } | Fault::IdleLink { .. } | Fault::LostRules { .. } => return None,
        Fault::ShadowedPort { dead, live, port } => Finding::new(
            Id::HostportShadowed,
            dir,
            format!("hostPort {port} of {live} gets no traffic, because a rule that the dead {dead} left comes first"),
            "run `cni-shim heal`, which removes the dead pod's rule; add `--grace 0s` if that pod \
             ended in the last two minutes",
        )
        .error(),
        Fault::SharedAddress { address, pods } => {
            let mut leases = node.pods.pods.all.iter().flat_map(|pod| &pod.leases);
            let lease = leases.find(|lease| lease.address == *address && pods.iter().any(|pod| pod.container == lease.container));
            let lessee = pods.iter().find(|pod| lease.is_some_and(|it| it.container == pod.container));
            let remedy = match lessee {
                Some(lessee) => format!(
                    "delete these pods, except {lessee}, which has the lease; never delete the lease file of a live pod"
                ),
                None => "unless they are meant to share it, delete all but one of these pods".into(),
            };
            let cause = format!("{} are live and have the same address, {address}", some_of(pods));
            // host-local never means to give an address twice. A static configuration may.
            let place = lease.map_or(dir, |lease| &lease.dir);
            Finding::new(Id::AddressShared, place, cause, remedy).error_if(lease.is_some())
        }
        Fault::EmptyFile { path } => Finding::new(
            Id::StateFileEmpty,
            path,
            "it is empty or cut short, as after a power cut, and can make a pod's DEL fail",
            "run `cni-shim heal`, which sets it aside",
        ),
        Fault::FailingDel { pod, since } => Finding::new(
            Id::DelFailing,
            dir,
            format!("the DEL of {pod} began at {since} and has not succeeded, so the pod stays in Terminating"),
            "read the plugin's error in the pod's events, or in `cni-shim trace show --failed`",
        ),
        Fault::RepeatedSandboxes { name, count } => Finding::new(
            Id::SandboxLoop,
            dir,
            format!("{name} has had {count} sandboxes in the last five minutes: its sandbox keeps ending"),
            "read the pod's events, and the runtime's log",
        ),
        Fault::HangingCall { pod, call, holder: None } => {
            let remedy = format!(
                "find what it waits for, such as a daemon; after `kill -KILL {}` the runtime tries again",
                call.pid
            );
            hanging(pod, call, "", remedy)
        }
        Fault::HangingCall { pod, call, holder: Some(Holder { pid, program }) } => {
            // The holder is the fault, and its own finding says what to do about it.
            let is_holder = |fault: &Fault| match fault {
                Fault::HangingCall { call, .. } => call.pid == *pid,
                Fault::OrphanedCall { calls, .. } => calls.iter().any(|call| call.pid == *pid),
                _ => false,
            };
            if node.pods.faults.iter().any(is_holder) {
                return None;
            }
            let reason = format!(", because {program} (process {pid}) holds a lock that it needs");
            hanging(pod, call, &reason, format!("find out why process {pid} keeps the lock, or end it with `kill -KILL {pid}`"))
        }
        Fault::OrphanedCall { pod, calls } => {
            let reason = "; its caller is gone, and it holds up other calls or the pod's clean-up";
            hanging(pod, calls.iter().max_by_key(|call| (call.started, call.pid))?, reason, "run `cni-shim heal`, which ends it".into())
        }
    })
}

fn hanging(pod: &PodId, call: &Call, reason: &str, remedy: String) -> Finding {
    let (program, command, seconds) = (&call.program, &call.command, call.age().as_secs());
    let cause = format!(
        "{program} has been at work on the {command} of {pod} for {seconds} seconds{reason}"
    );
    Finding::new(Id::CallHanging, &PathBuf::from(format!("/proc/{}", call.pid)), cause, remedy)
}

fn lost_rules(node: &Node, kind: RuleKind, network: &str, pods: BTreeSet<&PodId>) -> Finding {
    let effect = match kind {
        RuleKind::HostPort => "their hostPorts do not answer",
        RuleKind::Firewall => "a firewall that drops forwarded traffic cuts them off",
        RuleKind::Masquerade => "they reach only machines that have a route back to them",
    };
    let pods = some_of(&Vec::from_iter(pods));
    let cause = format!(
        "live pods have lost their {kind} rules on the network {network}, so {effect}: {pods}"
    );
    let remedy = "run `cni-shim heal`, which makes the rules again and restarts no pod; a firewall reload is the usual cause";
    Finding::new(Id::RulesLost, node.dir(), cause, remedy).error_if(kind == RuleKind::HostPort)
}
