//! Gives live pods their rules back, by repeating the ADD of the plugins that made them.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use cni_shim_cni::caller::{Command, List};
use cni_shim_cni::json::Fields;
use cni_shim_cni::{RESTORE_KEY, Version};

use super::plugins::Plugins;
use super::{Item, Options, Subject};
use crate::catalog::RuleKind;
use crate::pods::{Backend, Diagnosis, Duty, Fault, Pod, Pods, Stage};

const NO_GO_MASQUERADE: &str = "upstream's plugin cannot make them again; recreate the pod";

const NOT_OURS: &str = "it has no record and its network is not in the runtime's configurations, \
                        so other plugins may have set it up; run heal with their --dir";

pub fn lost_rules(options: &Options, Diagnosis { pods, faults }: &Diagnosis) -> Vec<Item> {
    let lost = faults.iter().filter_map(|fault| match fault {
        Fault::LostRules { pod, kind, .. } => {
            Some((pods.get(&pod.container)?.added(), &pod.container, *kind))
        }
        _ => None,
    });
    // One at a time, and the oldest pod first, so that the rules come out in the order they had.
    let lost = BTreeSet::from_iter(lost);
    if lost.is_empty() {
        return Vec::new();
    }
    let plugins = Plugins::new(options, pods);
    let (mut items, mut attempts) = (Vec::new(), Vec::new());
    for (pod, kind) in lost.into_iter().filter_map(|(_, id, kind)| Some((pods.get(id)?, kind))) {
        let why = "the pod is live and has lost them, as after a reload of the firewall";
        let item =
            Item::due(Subject::LostRules, format!("restore the {kind} rules"), why).about(&pod.id);
        let duties = Vec::from_iter(pod.duties().into_iter().filter(|duty| duty.kind == kind));
        let is_upstream = |duty: &Duty| {
            plugins
                .own_build(pod, duty.plugin(), duty.bundle.as_deref())
                .is_some_and(|it| !it.is_native())
        };
        if kind == RuleKind::Masquerade && duties.iter().any(is_upstream) {
            items.push(item.left(NO_GO_MASQUERADE));
        } else if duties.iter().any(|duty| is_another_runtimes(options, &plugins, pod, duty)) {
            items.push(item.left(NOT_OURS));
        } else if options.dry_run {
            items.push(item);
        } else if is_attached(options, pod, &duties) {
            attempts.push((item, pod, kind, restore(options, &plugins, pod, pods, &duties)));
        }
    }
    if attempts.is_empty() {
        return items;
    }

    let after = options.read_pods();
    items.extend(attempts.into_iter().map(|(item, pod, kind, result)| {
        let now = after
            .get(&pod.id.container)
            .filter(|it| it.stage() == Stage::Attached && it.calls.is_empty());
        let is_lost = |pod: &Pod| {
            pod.duties().iter().any(|it| it.kind == kind && it.is_neglected(pod, &after))
        };
        let silent = match kind {
            RuleKind::Masquerade => NO_GO_MASQUERADE,
            _ => "the plugin's ADD did not bring them back; recreate the pod",
        };
        item.tried(if now.is_some_and(is_lost) { result.and(Err(anyhow!(silent))) } else { Ok(()) })
    }));
    items
}

/// Runtimes share libcni's cache, and one's plugins could not remove the rules of another's.
fn is_another_runtimes(options: &Options, plugins: &Plugins, pod: &Pod, duty: &Duty) -> bool {
    pod.records.is_empty()
        && duty.bundle.is_none()
        && plugins.own_build(pod, duty.plugin(), None).is_some()
        && !options.needs.iter().any(|need| need.config.text("name") == Some(&duty.list.name))
}

/// Whether the runtime has still not begun or finished the pod's DEL.
fn is_attached(options: &Options, pod: &Pod, duties: &[Duty]) -> bool {
    let records = options.store.record_file(pod.id.container.as_ref()).ok().flatten();
    let records = records.map(|it| it.attachments).unwrap_or_default();
    duties.iter().all(|Duty { cached, .. }| {
        cached.path.exists()
            && !records.iter().any(|it| it.interface == cached.pod.ifname && !it.is_live())
    })
}

/// `duties` are all of one kind.
fn restore(
    options: &Options,
    plugins: &Plugins,
    pod: &Pod,
    pods: &Pods,
    duties: &[Duty],
) -> Result<()> {
    let send = |command, duty: &Duty| {
        let build = plugins.own_build(pod, duty.plugin(), duty.bundle.as_deref());
        let Duty { list, cached, .. } = duty;
        plugins
            .straight_to(build)
            .one(command, list, 0, &cached.pod, cached.result.as_ref())
            .map(drop)
    };
    for (index, duty) in duties.iter().enumerate() {
        if duty.kind == RuleKind::Masquerade {
            masquerade(plugins, pod, duty)?;
            continue;
        }
        // Upstream's nftables back end would add what is left of the pod's rules a second time.
        // Its DEL removes those of all the pod's networks.
        let is_partial =
            pod.rules.iter().any(|it| (it.kind, it.backend) == (duty.kind, Backend::Nftables));
        if is_partial && index == 0 {
            send(Command::Del, duty)?;
        }
        send(Command::Add, duty)?;
    }
    // A DEL that came meanwhile may have missed these rules. Those that name the pod are freed by
    // the next run, but nothing would lead to the firewall plugin's.
    for duty in duties.iter().filter(|it| it.kind != RuleKind::Masquerade) {
        let is_own = |address| pods.is_only_user(pod, &duty.cached.network, address);
        if !is_attached(options, pod, duties) && pod.addresses().into_iter().all(is_own) {
            send(Command::Del, duty)?;
        }
    }
    Ok(())
}

/// bridge's ADD cannot be repeated, so the native one restores its masquerade during a CHECK that
/// asks for it. An early build ignores the request and fails the CHECK, and then the next is tried.
fn masquerade(plugins: &Plugins, pod: &Pod, Duty { list, cached, .. }: &Duty) -> Result<()> {
    let mut list =
        List { cni_version: Version::V1_0_0.as_str().into(), disable_check: false, ..list.clone() };
    list.plugins.iter_mut().for_each(|config| config[RESTORE_KEY] = true.into());
    let builds = plugins.builds_for(pod, "bridge", Backend::Native)?;
    let check =
        |build| plugins.straight_to(build).check(&list, &cached.pod, cached.result.as_ref());
    if !builds.into_iter().any(|build| check(Some(build)).is_ok()) {
        check(None)?;
    }
    Ok(())
}
