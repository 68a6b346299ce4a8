//! Which generations, bundles, builds and entries a change keeps, and why.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::Result;
use serde::{Serialize, Serializer};

use super::{Standing, Target};
use crate::change::snapshot::Snapshot;
use crate::names::{BundleId, Digest, Generation, PluginName};
use crate::store::{Declared, Table};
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
    Waiting,
    /// It is declared for this name, or the name goes back to it when it leaves the declaration.
    Declared(PluginName),
    Configured,
    MetaPlugin,
    /// A rollback could give this file back.
    Adopted(PluginName),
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

/// What stays and what goes once `target` is reached, with `keep` earlier generations.
pub fn pruning(snapshot: &Snapshot, target: &Target, keep: usize) -> Result<Pruning> {
    let stored = &snapshot.store;
    let mut tables: BTreeMap<Generation, Option<&Table>> = BTreeMap::new();
    tables.extend(
        stored.generations.iter().map(|(n, it)| (*n, it.as_ref().ok().map(|it| &it.table))),
    );
    let steps = target.timeline.steps.iter().map(|step| &step.manifest);
    tables.extend(steps.map(|manifest| (manifest.number, Some(&manifest.table))));

    let mut holders = BTreeMap::new();
    let held = snapshot.attachments()?.iter().filter(|it| tables.contains_key(&it.generation));
    for (generation, _) in BTreeSet::from_iter(held.map(|it| (it.generation, &it.container))) {
        *holders.entry(generation).or_insert(0) += 1;
    }
    let generations = kept_generations(snapshot, target, &tables, &holders, keep);
    let mut pruning = Pruning {
        removed_generations: tables
            .keys()
            .filter(|it| !generations.contains_key(it))
            .copied()
            .collect(),
        ..Pruning::default()
    };

    // If a kept generation or bundle cannot be read, what it needs is unknown, and so stays.
    if let Some(mut bundles) = kept_bundles(snapshot, target, &tables, &generations) {
        let ids =
            target.bundles.keys().chain(&stored.damaged_bundles).chain(&stored.unfinished_bundles);
        let ids = BTreeSet::from_iter(ids);
        bundles.retain(|id, _| ids.contains(id));
        pruning.removed_bundles =
            ids.into_iter().filter(|id| !bundles.contains_key(id)).cloned().collect();
        if bundles.keys().all(|id| target.bundles.contains_key(id)) {
            let mut sizes = stored.builds.clone();
            let builds = target.bundles.values().flat_map(|bundle| bundle.builds.values());
            let staged = builds.filter(|build| snapshot.staged.contains(&build.digest));
            sizes.extend(staged.map(|build| (build.digest.clone(), build.size)));
            // A kept generation needs its builds even if their bundle's directory was deleted.
            let rows =
                generations.keys().filter_map(|number| tables[number]).flat_map(Table::values);
            let in_bundles = bundles.keys().flat_map(|id| target.bundles[id].builds.values());
            for build in in_bundles.chain(rows.map(|row| &row.build)) {
                sizes.remove(&build.digest);
            }
            pruning.freed_bytes = sizes.values().sum();
            pruning.removed_builds = sizes.into_keys().collect();
        }
        pruning.kept_bundles =
            bundles.into_iter().map(|(id, reason)| Kept { id, reason }).collect();
    }
    if target.prunes_entries {
        pruning.removed_entries =
            unneeded_entries(snapshot, target, holders.keys().map(|it| tables[it]));
    }
    pruning.kept_generations =
        generations.into_iter().map(|(id, reason)| Kept { id, reason }).collect();
    Ok(pruning)
}

fn kept_generations(
    snapshot: &Snapshot,
    target: &Target,
    tables: &BTreeMap<Generation, Option<&Table>>,
    holders: &BTreeMap<Generation, usize>,
    keep: usize,
) -> BTreeMap<Generation, Reason> {
    let state = &target.timeline.state;
    let mut kept = BTreeMap::from_iter(state.active.map(|active| (active, Reason::Active)));
    let by_recency = state.log.iter().rev().filter_map(|event| event.generation);
    for number in by_recency.chain(tables.keys().rev().copied()) {
        if kept.len() <= keep && tables.contains_key(&number) && Some(number) <= state.last {
            kept.entry(number).or_insert(Reason::Recent(keep));
        }
    }
    let original = state.original.filter(|original| tables.contains_key(original));
    let others = (original.map(|number| (number, Reason::Original)).into_iter())
        .chain(holders.iter().map(|(number, count)| (*number, Reason::Held(*count))))
        .chain(snapshot.in_call.iter().map(|number| (*number, Reason::InCall)));
    for (number, reason) in others {
        kept.entry(number).or_insert(reason);
    }
    kept
}

fn kept_bundles(
    snapshot: &Snapshot,
    target: &Target,
    tables: &BTreeMap<Generation, Option<&Table>>,
    generations: &BTreeMap<Generation, Reason>,
) -> Option<BTreeMap<BundleId, Reason>> {
    let (state, table) = (&target.timeline.state, &target.timeline.table);
    let mut kept = BTreeMap::new();
    let mut keep = |id: &BundleId, reason: Reason| {
        kept.entry(id.clone()).or_insert(reason);
    };
    table.values().for_each(|row| keep(&row.bundle, Reason::Active));
    state.waiting.iter().for_each(|id| keep(id, Reason::Waiting));
    for (name, row) in state.declared.iter().flat_map(Declared::rows) {
        keep(&row.bundle, Reason::Declared(name.clone()));
    }
    let needs = snapshot.configurations.needs.iter();
    let configured = needs.filter_map(|need| need.bundle.as_ref()?.parse().ok());
    configured.for_each(|id| keep(&id, Reason::Configured));
    let used = snapshot.store.meta_bundles.difference(&target.removed_bundles);
    used.for_each(|id| keep(id, Reason::MetaPlugin));
    for (name, adoption) in &state.adopted {
        if generations.keys().next().is_some_and(|oldest| *oldest < adoption.since) {
            keep(&adoption.row.bundle, Reason::Adopted(name.clone()));
        }
    }
    for number in generations.keys().rev() {
        let rows = tables.get(number).copied()??.values();
        rows.for_each(|row| keep(&row.bundle, Reason::InGeneration(*number)));
    }
    Some(kept)
}

/// Entries that the active table lacks, unless one of the `held` tables needs them for a DEL.
fn unneeded_entries<'a>(
    snapshot: &Snapshot,
    target: &Target,
    held: impl Iterator<Item = Option<&'a Table>>,
) -> Vec<PluginName> {
    let mut names = BTreeSet::from_iter(snapshot.occupants.keys().chain(target.top.keys()));
    names.retain(|name| {
        let standing = target.top.get(name);
        let is_entry =
            standing.map_or(snapshot.occupant(name).is_own_entry(), |it| *it == Standing::Entry);
        is_entry && !target.timeline.table.contains_key(name)
    });
    for table in held {
        names.retain(|name| table.is_some_and(|table| !table.contains_key(name)));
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
            Self::Declared(name) => write!(formatter, "`apply` may need its {name}"),
            Self::Configured => write!(formatter, "named in a network configuration"),
            Self::MetaPlugin => write!(formatter, "run by the meta-plugin form"),
            Self::Adopted(name) => write!(formatter, "the file {name}, as it was adopted"),
            Self::InGeneration(number) => write!(formatter, "in generation {number}"),
        }
    }
}

impl Serialize for Reason {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
