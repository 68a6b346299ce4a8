//! Gives live pods their rules back, by repeating the ADD of the plugins that made them.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use cni_shim_cni::caller::{Command, List};
use cni_shim_cni::json::Fields;
use cni_shim_cni::{RESTORE_KEY, Version};
use cni_shim_kernel::nftables::{Family, Ruleset};

use super::options::Options;
use super::plugins::{Plugins, Request};
use super::repair::Repair;
use super::report::{Item, Subject};
use super::turn::Turn;
use crate::catalog::RuleKind;
use crate::pods::rules::{FAMILIES, HOSTPORT_TABLE, HOSTPORT_TABLE_CHAINS, Rules};
use crate::pods::{Backend, Diagnosis, ExpectedRules, Fault, Link, Pod};

const NO_GO_MASQUERADE: &str = "upstream's plugin cannot make them again; recreate the pod";

const NOT_OURS: &str = "it has no record and its network is not in the runtime's configurations, \
                        so other plugins may have set it up; run heal with their --dir";

/// The oldest pod comes first, so that the rules come out in the order they had.
pub fn plan<'a>(
    options: &'a Options,
    plugins: &Plugins,
    diagnosis: &'a Diagnosis,
) -> Vec<Repair<'a>> {
    let Diagnosis { pods, faults, .. } = diagnosis;
    let lost = faults.iter().filter_map(|fault| match fault {
        Fault::LostRules { pod, kind, .. } => {
            Some((pods.get(&pod.container)?.added(), &pod.container, *kind))
        }
        _ => None,
    });
    let repair = |(_, container, kind): (_, &String, RuleKind)| {
        let pod = pods.get(container)?;
        let why = "the pod is live and has lost them, as after a reload of the firewall";
        let item = Item::due(Subject::LostRules, format!("restore the {kind} rules"), why);
        let expected =
            Vec::from_iter(pod.expected_rules().into_iter().filter(|it| it.kind == kind));
        let build = |link: &Link| plugins.own_build(pod, link.plugin(), link.bundle.as_deref());
        let is_upstream = |it: &ExpectedRules| build(&it.link).is_some_and(|it| !it.is_native());
        // Runtimes share libcni's cache, and one's plugins could not remove the rules of another's.
        let is_another_runtimes = |ExpectedRules { link, .. }: &ExpectedRules| {
            pod.records.is_empty()
                && link.bundle.is_none()
                && build(link).is_some()
                && !options
                    .needs
                    .iter()
                    .any(|need| need.config.text("name") == Some(&link.list.name))
        };
        Some(if kind == RuleKind::Masquerade && expected.iter().any(is_upstream) {
            item.about(&pod.id).left(NO_GO_MASQUERADE).into()
        } else if expected.iter().any(is_another_runtimes) {
            item.about(&pod.id).left(NOT_OURS).into()
        } else {
            Repair::of_pod(item, pod, move |turn| restore(turn, pod, &expected).map(|()| None))
        })
    };
    BTreeSet::from_iter(lost).into_iter().filter_map(repair).collect()
}

fn restore(turn: &Turn, pod: &Pod, all: &[ExpectedRules]) -> Result<()> {
    let pods = &turn.diagnosis.pods;
    for expected in all {
        let families = expected.missing(pod, pods).required()?.clone();
        if families.is_empty() {
            continue;
        }
        let sent = match expected.kind {
            RuleKind::Masquerade => masquerade(turn, pod, &expected.link)?,
            kind => add(turn, pod, &expected.link, kind, &families)?,
        };
        let now = Pod { rules: Rules::read().required()?.of(pod), ..pod.clone() };
        if !expected.missing(&now, pods).required()?.is_empty() {
            turn.check()?;
            sent?;
            bail!(match expected.kind {
                RuleKind::Masquerade => NO_GO_MASQUERADE,
                _ => "the plugin's ADD did not bring them back; recreate the pod",
            });
        }
    }
    Ok(())
}

/// Repeats the ADD for those `families` alone. No DEL goes before it, so what is left of the pod's
/// rules serves throughout. The inner error is the plugin's own.
fn add(
    turn: &Turn,
    pod: &Pod,
    link: &Link,
    kind: RuleKind,
    families: &BTreeSet<Family>,
) -> Result<Result<()>> {
    let build = turn.plugins.own_build(pod, link.plugin(), link.bundle.as_deref());
    let (mut list, mut outcome) = (link.list.clone(), link.cached.outcome.clone());
    let is_native = build.is_some_and(|it| it.is_native());
    let mut backend = None;
    if !is_native && link.config().text("backend") != Some("nftables") {
        backend = *turn
            .plugins
            .setting
            .iptables
            .backend_for_new(kind, &turn.diagnosis.pods)
            .required()?;
    }
    if backend == Some(Backend::Nftables) && link.config().text("backend").is_none() {
        list.plugins.iter_mut().for_each(|config| config["backend"] = "nftables".into());
    }
    outcome.ips.retain(|ip| families.contains(&Family::of(ip.address.ip())));
    let result = outcome.encode(Version::LATEST)?;
    let (list, attachment, result) = (&list, &link.cached.pod, Some(&result));
    let sent = turn.call(&Request {
        command: Command::Add,
        pod,
        list,
        attachment,
        result,
        build,
        backend,
    });

    // Upstream's nftables back end has added what was left of the pod's rules a second time.
    if pod
        .rules
        .iter()
        .any(|rule| (rule.kind, rule.backend) == (RuleKind::HostPort, Backend::Nftables))
    {
        let ruleset = Ruleset::open()?;
        for ((_, family), chain) in
            FAMILIES.iter().flat_map(|it| HOSTPORT_TABLE_CHAINS.map(|chain| (it, chain)))
        {
            ruleset.remove_repeats(*family, HOSTPORT_TABLE, chain, &pod.id.container)?;
        }
    }
    Ok(sent?.map_err(Into::into))
}

/// bridge's ADD cannot be repeated, so the native one restores its masquerade during a CHECK that
/// asks for it. An early build ignores the request and fails the CHECK, and then the next is tried.
fn masquerade(turn: &Turn, pod: &Pod, Link { list, cached, .. }: &Link) -> Result<Result<()>> {
    let mut list =
        List { cni_version: Version::V1_0_0.as_str().into(), disable_check: false, ..list.clone() };
    list.plugins.iter_mut().for_each(|config| config[RESTORE_KEY] = true.into());
    let (list, attachment, result) = (&list, &cached.pod, cached.result.as_ref());
    let check = |build| {
        turn.call(&Request {
            command: Command::Check,
            pod,
            list,
            attachment,
            result,
            build,
            backend: None,
        })
    };
    for build in turn.plugins.builds_for(pod, "bridge", Backend::Native) {
        if check(Some(build))?.is_ok() {
            return Ok(Ok(()));
        }
    }
    Ok(check(None)?.map_err(Into::into))
}
