//! Whether real pods start, and whether they get what the running ones have.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::slice;
use std::sync::Arc;

use super::facts::Contents;
use super::finding::some_of;
use super::{Finding, Id, Node};
use crate::names::{Generation, PluginName, Time};
use crate::pods::needs_of;
use crate::store::{Standing, Table};
use crate::trace::{self, Cause, Ending, Ledger, Outcome, Trouble};
use crate::{catalog, text};

/// The latest thing that happened to the node's plugins or configurations.
struct Change {
    time: Time,
    what: String,
    place: PathBuf,
    /// Pods have failed since it, and none has shown that it works.
    is_suspect: bool,
    remedy: Option<String>,
}

pub fn failing(node: &Node) -> Vec<Finding> {
    let Ok(contents) = &node.contents else { return Vec::new() };
    // Pods do not fall back from the operator's build, and those that start may not use it.
    let is_operators = |name: &PluginName| {
        contents.layers.top(name).is_some_and(|it| {
            it.origin.is_operator()
                && *contents.state.standings.of(name, &it.row.build.digest) == Standing::Unproven
        })
    };
    let is_active = |it: &Outcome| Some(it.generation) == contents.state.active;
    let changed = contents.state.active.and_then(|it| Some(node.store.manifest(it).ok()?.created));
    let lasting = node.ledger.lasting_trouble(Time::now(), changed, |it| {
        is_active(it) && it.unproven.iter().any(is_operators)
    });
    let is_lasting = lasting.is_some();
    let Some(trouble) = lasting.or_else(|| node.ledger.trouble(Time::now())) else {
        return Vec::new();
    };
    let Trouble { outcomes, stuck, cause } = trouble;
    let failed = Vec::from_iter(outcomes.iter().filter(|it| it.has_failed()));
    let change = last_change(node, contents, cause, &failed);

    // One workload may be at fault itself, and so may a network that one tenant has defined.
    let is_tenants = cause.is_some_and(|it| {
        !["", "lo", "eth0"].contains(&&*it.interface)
            || it.plugin.as_ref().is_some_and(|it| catalog::adds_pods_networks(it.as_str()))
    });
    let owners = BTreeSet::from_iter(stuck.iter().map(|it| owner(&it.pod, is_tenants)));
    // After a rollback the pods may be gone, and then nothing would ever show that it has worked.
    let is_outage = stuck.last().is_some_and(is_active)
        && (owners.len() > 1 || change.as_ref().is_some_and(|it| it.is_suspect));

    let counted = if is_outage { Vec::from_iter(stuck) } else { failed };
    let pods = some_of(&Vec::from_iter(BTreeSet::from_iter(counted.iter().map(|it| &it.pod))));
    let Some(since) = since(&node.ledger, &counted) else { return Vec::new() };
    let mut text = match is_outage {
        true => format!("no pod has started since {since}, and these fail: {pods}"),
        false => {
            let (count, all) = (counted.len(), text::count(outcomes.len(), "attempt"));
            let percent = count * 100 / outcomes.len();
            format!("{count} of {all} to start a pod ({percent}%) failed since {since}: {pods}")
        }
    };
    text.extend(cause.map(|cause| format!("; {cause}")));
    text.extend(
        change.iter().map(|it| format!("; the last change was at {}: {}", it.time, it.what)),
    );

    let change = change.filter(|it| it.is_suspect);
    let remedy = match outcomes.last().map(|it| it.result) {
        Some(Ending::FellBack) if !is_lasting => {
            Some("wait: pods start on other builds, and cni-shim switches to those".into())
        }
        _ => change.as_ref().and_then(|it| it.remedy.clone()),
    };
    let remedy = remedy.unwrap_or(
        "fix what the plugin says; `cni-shim trace show --failed` has its whole error".into(),
    );
    let place = change.map_or(node.dir().into(), |it| it.place);
    let finding =
        Finding::new(Id::PodsFailing, &place, text, remedy).error_if(is_outage || is_lasting);
    vec![Finding { headline: cause.map(headline), ..finding }]
}

/// The plugin, and the end of its words, where an error that has been passed on has its cause.
fn headline(Cause { plugin, public_error: words, .. }: &Cause) -> String {
    const WORDS_MAX: usize = 48;
    let ends = || words.match_indices(": ").map(|(at, _)| &words[at + 2..]);
    let fitting = [words.as_str()].into_iter().chain(ends()).find(|it| it.len() <= WORDS_MAX);
    let end = fitting.or(ends().last()).unwrap_or(words);
    plugin.as_ref().map_or(end.into(), |plugin| format!("{plugin}: {end}"))
}

/// Whether `pods-failing` already tells why this pod keeps getting new sandboxes.
pub fn explains(node: &Node, pod: &str) -> bool {
    node.ledger.outcomes.iter().any(|it| it.pod == pod && it.has_failed())
}

/// A long outage has more attempts than are kept, but its rows know when they began.
fn since(ledger: &Ledger, failed: &[&Outcome]) -> Option<Time> {
    let first = failed.first()?;
    let is_cut =
        ledger.outcomes.iter().take_while(|it| it.time_us < first.time_us).all(Outcome::has_failed);
    let rows = ledger
        .failures
        .0
        .iter()
        .filter(|it| is_cut && it.pod == first.pod && it.last >= first.time());
    rows.map(|it| it.first).chain([first.time()]).min()
}

/// The pod's namespace, or else its workload. Kubernetes ends the names of replicas in numbers, and
/// in hashes that have no vowel.
fn owner(pod: &str, is_by_namespace: bool) -> &str {
    let is_generated = |end: &str| {
        end.chars().all(|c| c.is_ascii_digit())
            || end.len() >= 5 && end.chars().all(|c| "bcdfghjklmnpqrstvwxz2456789".contains(c))
    };
    match (pod.split_once('/'), pod.rsplit_once('-')) {
        (Some((namespace, _)), _) if is_by_namespace => namespace,
        (_, Some((rest, end))) if is_generated(end) => owner(rest, false),
        _ => pod,
    }
}

fn last_change(
    node: &Node,
    contents: &Contents,
    cause: Option<&Cause>,
    failed: &[&Outcome],
) -> Option<Change> {
    let outcomes = &node.ledger.outcomes;
    let start = outcomes.iter().rposition(|it| it.result == Ending::Started);
    let between = start.and_then(|at| Some(outcomes[at].time_us..outcomes.get(at + 1)?.time_us));
    let configs =
        node.needs_in_use().filter(|(_, need)| !need.is_delegate).map(|(_, it)| it.file.clone());
    let configs =
        configs.map(|path| (path, "was changed", "undo that change, or correct the file"));
    let files = node
        .needs_in_use()
        .filter(|(_, it)| node.store.top().look(&it.plugin).kind.serves_itself());
    let files = files.map(|(_, it)| {
        (
            node.dir().join(&it.plugin),
            "was written by an installer",
            "have that installer bring a build that works",
        )
    });
    let of_files = configs.chain(files).filter_map(|(place, what, remedy)| {
        let modified = place.metadata().ok()?.modified().ok()?;
        Some(Change {
            time: Time::of(modified),
            what: format!("{} {what}", place.display()),
            is_suspect: between.as_ref().is_some_and(|it| it.contains(&trace::micros(modified))),
            remedy: Some(remedy.into()),
            place,
        })
    });
    let of_builds =
        change_of_builds(node, contents, cause.and_then(|it| it.plugin.as_ref()), failed);
    of_files.chain(of_builds).max_by_key(|it| (it.is_suspect, it.time))
}

/// The change that brought an unproven build on which pods have `failed`, and otherwise the latest.
fn change_of_builds(
    node: &Node,
    contents: &Contents,
    plugin: Option<&PluginName>,
    failed: &[&Outcome],
) -> Option<Change> {
    let Contents { state, table, .. } = contents;
    let digest =
        |table: &Table, name: &PluginName| table.get(name).map(|row| row.build.digest.clone());
    let is_new = |name| {
        digest(table, name).is_some_and(|it| *state.standings.of(name, &it) != Standing::Proven)
    };
    let mut suspects = BTreeSet::from_iter(failed.iter().flat_map(|it| &it.unproven));
    suspects.retain(|name| is_new(name));
    // If that plugin's build is not new, it may fail on what a new one gives it.
    if let Some(plugin) = plugin.filter(|it| suspects.contains(it)) {
        suspects = [plugin].into();
    }
    let mut brought = node.store.manifest(state.active?).ok()?;
    let mut way_back: Option<(Generation, Vec<&PluginName>)> = None;
    let mut manifest = brought.clone();
    while let Some(parent) = manifest
        .parent
        .filter(|it| *it < manifest.number)
        .and_then(|it| node.store.manifest(it).ok())
    {
        let then = parent.layers.resolve();
        let differs = |name: &&PluginName| {
            digest(&then, name).is_some_and(|it| Some(it) != digest(table, name))
        };
        let changed = Vec::from_iter(suspects.iter().copied().filter(differs));
        if !changed.is_empty() {
            (brought, way_back) = (manifest, Some((parent.number, changed)));
            break;
        }
        manifest = parent;
    }
    Some(Change {
        time: brought.created,
        what: format!("generation {}, {}", brought.number, brought.command),
        place: node.dir().into(),
        is_suspect: way_back.is_some(),
        remedy: way_back.map(|(number, names)| {
            format!(
                "run `cni-shim rollback {number} --only {}`",
                text::list(names).replace(' ', "")
            )
        }),
    })
}

/// A provider has rewritten its file without a plugin that was chained there, or another file wins.
pub fn chain(node: &Node) -> Vec<Finding> {
    let Some(file) = node.files.iter().find(|it| it.chosen && it.network.is_ok()) else {
        return Vec::new();
    };
    // Most pods share one configuration, which is therefore looked into once.
    let mut by_config = BTreeMap::<_, (_, Vec<_>)>::new();
    for pod in node.pods.pods.all.iter().filter(|pod| pod.is_running() && pod.id.name.is_some()) {
        for cached in pod.cached.iter().filter(|it| !it.is_delegate && it.pod.ifname == "eth0") {
            by_config
                .entry(Arc::as_ptr(&cached.config))
                .or_insert((cached, Vec::new()))
                .1
                .push(&pod.id);
        }
    }
    let mut lost = BTreeMap::<String, BTreeSet<_>>::new();
    for (cached, pods) in by_config.into_values() {
        for need in needs_of(slice::from_ref(cached), node.dir(), &node.bin_dirs()) {
            if !need.is_delegate && !node.needs_in_use().any(|(_, now)| now.plugin == need.plugin) {
                lost.entry(need.plugin).or_default().extend(pods.iter().copied());
            }
        }
    }
    let finding = |(plugin, pods): (String, BTreeSet<_>)| {
        let cause = format!(
            "new pods start without {plugin}, which these have: {}",
            some_of(&Vec::from_iter(pods))
        );
        let remedy = format!(
            "if they should have it, restart {plugin}'s installer or restore its configuration, and \
             then restart the pods that began without it; if not, restart these pods"
        );
        Finding::new(Id::ChainChanged, &file.path, cause, remedy)
    };
    lost.into_iter().map(finding).collect()
}
