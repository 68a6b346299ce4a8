//! Frees what dead pods hold: first the rules, then whatever the chain's plugins keep, and last the
//! addresses.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use cni_shim_cni::caller::{Cause, Failure};

use super::address::Cleared;
use super::leftovers::{SET_ASIDE_DIR, set_aside};
use super::options::Options;
use super::plugins::Plugins;
use super::repair::Repair;
use super::report::{Item, Subject};
use super::stand_in::StandIn;
use super::turn::Turn;
use super::unhook;
use crate::answer::{Answer, Doubt};
use crate::catalog::{self, RuleKind};
use crate::pods::{Diagnosis, Link, Pod, Pods, State};
use crate::store::disk;
use crate::text;

pub fn plan<'a>(options: &'a Options, _: &Plugins, diagnosis: &'a Diagnosis) -> Vec<Repair<'a>> {
    let mut dead = Vec::from_iter(diagnosis.leaking());
    // Those that need no plugin take no time. The rest go in a new order at each run, so that pods
    // whose DEL hangs cannot keep the others waiting for ever.
    dead.sort_by_cached_key(|pod| match pod.rules.is_empty() {
        true if !pod.chain().links.iter().any(|it| needs_del(pod, it) || ipam_of(it).is_some()) => {
            (0, 0)
        }
        is_harmless => (1 + u8::from(is_harmless), cni_shim_kernel::random()),
    });
    let grace = humantime::format_duration(options.grace);
    let repair = |pod: &'a Pod| match pod.is_recent(options.grace) {
        false => Repair::of_pod(item_for(pod), pod, move |turn| free(turn, pod)),
        true => Repair::from(item_for(pod).about(&pod.id).skipped(format!(
            "it is dead, but within the grace of {grace}, in which the runtime may send its DEL"
        ))),
    };
    let pods = &diagnosis.pods;
    let unsure = pods.all.iter().chain(pods.nameless.iter().filter(|it| !it.leases.is_empty()));
    let unsure =
        unsure.filter(|pod| pod.state == State::Unsure && pod.holds_anything()).map(|pod| {
            let item = Item::due(Subject::UnsurePod, format!("free {}", holdings(pod)), "");
            Repair::from(item.about(&pod.id).skipped(&pod.reason))
        });
    dead.into_iter().map(repair).chain(unsure).collect()
}

fn item_for(pod: &Pod) -> Item {
    let what = format!("free {}", holdings(pod));
    match (pod.id.container.is_empty(), pod.leases.first()) {
        (false, _) => Item::due(Subject::DeadPod, what, &pod.reason),
        (true, Some(lease)) => Item::due(
            Subject::EmptyLease,
            format!("{what} on {}", lease.network()),
            "its lease is empty, and nothing has the address",
        ),
        (true, None) => Item::due(
            Subject::Leftover,
            format!("remove the firewall plugin's rules for {}", text::list(pod.addresses())),
            "no pod has that address",
        ),
    }
}

fn free(turn: &Turn, pod: &Pod) -> Result<Option<String>> {
    let removed = unhook::remove_rules(turn, pod);
    let cleared = match Cleared::prove(turn, pod)? {
        Ok(cleared) => cleared,
        Err(rules) => {
            removed?;
            return Err(anyhow!("the plugin's DEL did not remove them")
                .context(unhook::by_hand(rules.iter())));
        }
    };
    if pod.cached.iter().any(|cached| !cached.is_trusted) {
        bail!(Doubt("its cache file is not trusted, so its plugins are not known".into()));
    }

    let (chain, mut missing) = (pod.chain(), BTreeSet::new());
    let mut del = |link: &Link| match send_del(turn, &cleared, pod, link)? {
        Some(result) => result.map(|()| true).with_context(|| by_hand(pod)),
        None => {
            missing.insert(link.plugin().to_owned());
            Ok(false)
        }
    };
    for link in chain.links.iter().rev() {
        let was_sent = needs_del(pod, link) && may_get_del(turn, pod, link)? && del(link)?;
        // A plugin that has no namespace to work in may return before it has called its IPAM.
        if let Some(ipam) = ipam_of(link).filter(|it| !was_sent || it.known().is_some()) {
            del(&ipam)?;
        }
    }

    cleared.release(|| {
        let saved = pod.saved.iter().map(|it| &it.file.path).chain(&chain.saved);
        saved.into_iter().try_for_each(|path| disk::remove(path))?;
        let forget = if missing.is_empty() { disk::remove } else { set_aside as fn(&Path) -> _ };
        pod.cached.iter().rev().try_for_each(|cached| forget(&cached.path))
    })?;
    Ok((!missing.is_empty()).then(|| {
        format!(
            "no DEL went to {}, which is not installed, so its cache file is in {SET_ASIDE_DIR}",
            text::list(missing)
        )
    }))
}

/// Starting a plugin costs more than all else here, so those that hold nothing are left out.
fn needs_del(pod: &Pod, link: &Link) -> bool {
    let Some(known) = link.known() else { return true };
    match known.rules {
        // A flush leaves the pod's own chain in iptables, though nothing leads to it.
        Some(RuleKind::HostPort) => {
            !link.mappings().is_empty() && !pod.rules.iter().any(|it| it.kind == RuleKind::HostPort)
        }
        Some(RuleKind::Firewall) => link.uses_firewalld(),
        _ => !known.ends_with_namespace,
    }
}

/// The link's IPAM plugin as a link of its own, if only a DEL can free what it holds.
fn ipam_of<'a>(link: &Link<'a>) -> Option<Link<'a>> {
    let is_free = |name| {
        catalog::is_host_local(name) || catalog::get(name).is_some_and(|it| it.ends_with_namespace)
    };
    let name = link.ipam().filter(|name| !is_free(name))?;
    let mut ipam = link.clone();
    ipam.list.plugins.iter_mut().for_each(|config| config["type"] = name.into());
    Some(ipam)
}

/// Whether the plugin's DEL can harm no other pod. One for a device unplugs it from whoever has it,
/// and firewalld's goes by address.
fn may_get_del(turn: &Turn, pod: &Pod, link: &Link) -> Result<bool> {
    let devices = link.devices();
    if !devices.is_empty() && *is_in_use(&devices, &turn.diagnosis.pods).required()? {
        return Ok(false);
    }
    let is_unleased = || !pod.addresses().into_iter().all(|address| pod.has_lease(address));
    if !devices.is_empty() || link.uses_firewalld() && is_unleased() {
        turn.alone()?;
    }
    Ok(true)
}

fn is_in_use(devices: &BTreeSet<String>, pods: &Pods) -> Answer {
    let has_one = |pod: &Pod| pod.chain().links.iter().any(|it| !it.devices().is_disjoint(devices));
    // A pod with a device has more links than loopback and its first.
    let is_unread = |pod: &&Pod| {
        let is_unlisted = pod.cached.iter().all(|it| it.pod.ifname == "lo")
            && pod.netns_paths().next().is_some()
            && pod.links.as_ref().is_none_or(|links| links.len() > 2);
        pod.is_running() && (is_unlisted || pod.cached.iter().any(|it| it.config.is_null()))
    };
    match (pods.not_dead().any(has_one), pods.not_dead().find(is_unread)) {
        (false, Some(pod)) => Answer::unknown(format!(
            "{} may have its device {} now, and no cache file tells; recreate that pod",
            pod.id,
            text::list(devices)
        )),
        (is_in_use, _) => Answer::Known(is_in_use),
    }
}

/// `None` if the plugin is no longer installed. If the pod's own build fails, the active one gets
/// the DEL, so that an upgrade can cure it.
fn send_del(
    turn: &Turn,
    cleared: &Cleared,
    pod: &Pod,
    link: &Link,
) -> Result<Option<Result<(), Failure>>> {
    let (plugins, name, bundle) = (turn.plugins, link.plugin(), link.bundle.as_deref());
    let own = plugins.own_build(pod, name, bundle);
    // No rule of the pod's is left, so all that portmap can do is to tidy up.
    let is_optional = link.known().is_some_and(|it| it.rules == Some(RuleKind::HostPort));
    if own.is_none() && !plugins.is_installed(pod, name) {
        return Ok(is_optional.then_some(Ok(())));
    }
    let mut result = cleared.del(link, own, "")?;
    let may_retry = |result: &Result<(), Failure>| {
        result.as_ref().is_err_and(|failure| !matches!(failure.cause, Cause::TimedOut))
    };
    if let Some(active) =
        own.and(plugins.builds_of(pod, name, bundle).get(1)).filter(|_| may_retry(&result))
    {
        result = cleared.del(link, Some(active), "")?.or(result);
    }
    if link.known().is_none() && may_retry(&result) {
        result = cleared.del(link, own, &StandIn::new("", &[])?.path)?.or(result);
    }
    Ok(Some(if is_optional { Ok(()) } else { result }))
}

fn by_hand(pod: &Pod) -> String {
    let paths = pod.cached.iter().filter_map(|cached| cached.path.to_str());
    let paths = shlex::try_join(paths).unwrap_or_default();
    format!(
        "its address stays reserved until the plugin works, or you give its DEL up with `rm {paths}`"
    )
}

/// "the address 10.42.0.7 and the hostPort 80/tcp".
fn holdings(pod: &Pod) -> String {
    let ports = BTreeSet::from_iter(pod.rules.iter().filter_map(|it| Some(it.port?.to_string())));
    let mut parts = Vec::from_iter(pod.leases.iter().map(|it| format!("address {}", it.address)));
    if !ports.is_empty() {
        parts.push(format!("hostPort {}", text::excerpt(&Vec::from_iter(ports).join(" "), 80)));
    }
    if pod.rules.iter().any(|rule| rule.kind == RuleKind::Masquerade) {
        parts.push("masquerade".into());
    }
    match parts.is_empty() {
        true if pod.rules.is_empty() => "the attachment".into(),
        true => "the rules".into(),
        false => format!("the {}", parts.join(" and the ")),
    }
}
