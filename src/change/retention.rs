//! Which generations, bundles, builds and entries a change keeps, and why.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::Result;
use serde::{Serialize, Serializer};

use super::snapshot::Snapshot;
use super::target::{DesiredFile, Target};
use crate::names::{BundleId, Digest, Generation, PluginName};
use crate::store::{Layers, Standing};
use crate::text;

/// How many generations besides the active one are kept for `rollback`.
pub const KEEP: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Pruning {
    pub kept_generations: Vec<Kept<Generation>>,
    pub kept_bundles: Vec<Kept<BundleId>>,
    pub removed_generations: Vec<Generation>,
    pub removed_bundles: Vec<BundleId>,
    pub removed_builds: Vec<Digest>,
    pub removed_entries: Vec<PluginName>,
    pub freed_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Kept<T> {
    pub id: T,
    pub reason: Reason,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reason {
    Active,
    /// It is among this many that were active last.
    Recent(usize),
    Original,
    /// This many pods hold it.
    Held(usize),
    InCall,
    /// This name goes back to it if its untried build fails.
    Fallback(PluginName),
    /// A pod that fails on this name's active build gets it.
    Alternative(PluginName),
    Waiting,
    /// It is in a layer beneath this name's active build.
    Beneath(PluginName),
    Declared(PluginName),
    Configured,
    MetaPlugin,
    /// It is the latest file that an installer or a package brought for this name.
    Offered(PluginName),
    InGeneration(Generation),
}

impl Pruning {
    pub fn is_empty(&self) -> bool {
        self.removed_generations.is_empty()
            && self.removed_bundles.is_empty()
            && self.removed_builds.is_empty()
            && self.removed_entries.is_empty()
    }
}

/// The layers of each generation, where they can be read.
type Generations<'a> = BTreeMap<Generation, Option<&'a Layers>>;

/// What stays and what goes once `target` is reached, with `keep` earlier generations.
pub fn pruning(snapshot: &Snapshot, target: &Target, keep: usize) -> Result<Pruning> {
    let stored = &snapshot.store;
    let old = stored.generations.iter().map(|(number, it)| (*number, it.as_ref().ok()));
    let new = target.manifests.iter().map(|(number, manifest)| (*number, Some(manifest)));
    let all = Generations::from_iter(old.chain(new).map(|(n, it)| (n, it.map(|it| &it.layers))));
    let mut holders = BTreeMap::new();
    let held = snapshot.attachments()?.iter();
    let held = held.flat_map(|it| it.generations().map(move |number| (number, &it.container)));
    for (generation, _) in BTreeSet::from_iter(held.filter(|it| all.contains_key(&it.0))) {
        *holders.entry(generation).or_insert(0) += 1;
    }
    let generations = kept_generations(snapshot, target, &all, &holders, keep);
    let mut pruning = Pruning {
        removed_generations: all
            .keys()
            .filter(|it| !generations.contains_key(it))
            .copied()
            .collect(),
        removed_entries: unneeded_entries(snapshot, target, holders.keys().map(|it| all[it])),
        ..Pruning::default()
    };

    // If a kept generation or bundle cannot be read, what it needs is unknown, and so stays.
    let kept = generations.keys().map(|number| Some((*number, all[number]?)));
    if let Some(kept) = kept.collect::<Option<BTreeMap<_, _>>>() {
        let ids = target.bundles.keys().chain(&stored.damaged_bundles);
        let ids = BTreeSet::from_iter(ids.chain(&stored.unfinished_bundles).cloned());
        let mut bundles = kept_bundles(snapshot, target, &kept);
        bundles.retain(|id, _| ids.contains(id));
        pruning.removed_bundles = ids.into_iter().filter(|id| !bundles.contains_key(id)).collect();
        if bundles.keys().all(|id| target.bundles.contains_key(id)) {
            let builds = target.bundles.values().flat_map(|bundle| bundle.builds.values());
            let mut sizes = BTreeMap::from_iter(builds.map(|it| (it.digest.clone(), it.size)));
            sizes.extend(stored.builds.clone());
            // A kept generation needs its builds even if their bundle's directory was deleted.
            let wishes = kept.values().flat_map(|layers| layers.wishes());
            let in_bundles = bundles.keys().flat_map(|id| target.bundles[id].builds.values());
            for build in in_bundles.chain(wishes.map(|(_, wish)| &wish.row.build)) {
                sizes.remove(&build.digest);
            }
            pruning.freed_bytes = sizes.values().sum();
            pruning.removed_builds = sizes.into_keys().collect();
        }
        pruning.kept_bundles =
            bundles.into_iter().map(|(id, reason)| Kept { id, reason }).collect();
    }
    pruning.kept_generations =
        generations.into_iter().map(|(id, reason)| Kept { id, reason }).collect();
    Ok(pruning)
}

fn kept_generations(
    snapshot: &Snapshot,
    target: &Target,
    all: &Generations,
    holders: &BTreeMap<Generation, usize>,
    keep: usize,
) -> BTreeMap<Generation, Reason> {
    let state = &target.state;
    let mut kept = BTreeMap::from_iter(state.active.map(|active| (active, Reason::Active)));
    let by_recency = state.log.iter().rev().filter_map(|event| event.generation);
    for number in by_recency.chain(all.keys().rev().copied()) {
        if kept.len() <= keep && all.contains_key(&number) && Some(number) <= state.last {
            kept.entry(number).or_insert(Reason::Recent(keep));
        }
    }
    let original = state.original.filter(|original| all.contains_key(original));
    let fallbacks = target.layers.resolve().into_iter().filter_map(|(name, row)| {
        state.standings.of(&name, &row.build.digest).is_untried().then_some(())?;
        Some((snapshot.store.fallback(state, &name)?.number, Reason::Fallback(name)))
    });
    // Only where pods run the name, which is so once they have judged a build of it.
    let retained = Vec::from_iter(snapshot.store.manifests());
    let alternatives = target.layers.names().filter_map(|name| {
        let other = state.alternative(&target.layers, &retained, name)?;
        let standing = state.standings.of(name, &other.layers.top(name)?.row.build.digest);
        (*standing == Standing::Proven || standing.has_failed_pods())
            .then(|| (other.number, Reason::Alternative(name.clone())))
    });
    let others = (original.map(|number| (number, Reason::Original)).into_iter())
        .chain(holders.iter().map(|(number, count)| (*number, Reason::Held(*count))))
        .chain(fallbacks)
        .chain(alternatives.filter(|_| !target.is_pruning_asked))
        .chain(snapshot.in_call.iter().map(|number| (*number, Reason::InCall)));
    for (number, reason) in others {
        kept.entry(number).or_insert(reason);
    }
    kept
}

fn kept_bundles(
    snapshot: &Snapshot,
    target: &Target,
    generations: &BTreeMap<Generation, &Layers>,
) -> BTreeMap<BundleId, Reason> {
    let (state, mut kept) = (&target.state, BTreeMap::new());
    let mut keep = |id: &BundleId, reason: Reason| {
        kept.entry(id.clone()).or_insert(reason);
    };
    target.layers.resolve().values().for_each(|row| keep(&row.bundle, Reason::Active));
    state.waiting.iter().for_each(|id| keep(id, Reason::Waiting));
    for (name, wish) in target.layers.wishes() {
        keep(&wish.row.bundle, Reason::Beneath(name.clone()));
    }
    for (name, row) in state.offered.declaration.iter().flat_map(|it| &it.rows) {
        keep(&row.bundle, Reason::Declared(name.clone()));
    }
    snapshot.configurations.bundles().for_each(|(id, _)| keep(&id, Reason::Configured));
    let used = snapshot.store.meta_bundles.difference(&target.removed_bundles);
    used.for_each(|id| keep(id, Reason::MetaPlugin));
    for (number, layers) in generations.iter().rev() {
        layers.wishes().for_each(|(_, it)| keep(&it.row.bundle, Reason::InGeneration(*number)));
    }
    for (name, file) in &state.offered.files {
        file.bundle.iter().for_each(|id| keep(id, Reason::Offered(name.clone())));
    }
    kept
}

/// Entries that the active table lacks, unless one of the `held` generations needs them for a DEL.
fn unneeded_entries<'a>(
    snapshot: &Snapshot,
    target: &Target,
    held: impl Iterator<Item = Option<&'a Layers>>,
) -> Vec<PluginName> {
    let mut names = BTreeSet::from_iter(snapshot.occupants.keys().chain(target.files.keys()));
    names.retain(|name| match target.files.get(name) {
        Some(file) => *file == DesiredFile::Entry,
        None => snapshot.occupant(name).is_own_entry(),
    });
    names.retain(|name| target.layers.top(name).is_none());
    for layers in held {
        names.retain(|name| layers.is_some_and(|layers| layers.top(name).is_none()));
    }
    names.into_iter().cloned().collect()
}

impl fmt::Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Active => write!(formatter, "active"),
            Self::Recent(keep) => write!(formatter, "one of the last {keep}"),
            Self::Original => write!(formatter, "the plugins from before cni-shim"),
            Self::Held(count) => write!(formatter, "held by {}", text::count(*count, "pod")),
            Self::InCall => write!(formatter, "a call is using it"),
            Self::Waiting => write!(formatter, "installed and not yet activated"),
            Self::Fallback(name) => write!(formatter, "{name} returns to it if a trial fails"),
            Self::Alternative(name) => write!(formatter, "pods get it if they fail on {name}"),
            Self::Beneath(name) => write!(formatter, "beneath the active {name}"),
            Self::Declared(name) => write!(formatter, "declared for {name}"),
            Self::Configured => write!(formatter, "named in a network configuration"),
            Self::MetaPlugin => write!(formatter, "run by the meta-plugin form"),
            Self::Offered(name) => write!(formatter, "the installer's latest {name}"),
            Self::InGeneration(number) => write!(formatter, "in generation {number}"),
        }
    }
}

impl Serialize for Reason {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
