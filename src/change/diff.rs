//! The writes that lead from a snapshot to a target, in an order that serves every call at every
//! moment. Nothing here touches the disk.
//!
//! First comes all that nothing refers to yet: builds, bundles and generations. Then each switch
//! is one write of the state. A vacant name gets its entry before the switch that brings the name.
//! A file that serves a name gets its entry only after the active table has that file's build.

use std::collections::{BTreeMap, BTreeSet};

use super::Pruning;
use super::plan::{Standing, StoreFate, Target};
use super::snapshot::{Occupant, Snapshot};
use crate::names::{BundleId, Digest, Generation, PluginName};
use crate::store::attachments::Attachment;
use crate::store::{Bundle, Manifest, State, Table};

#[derive(Clone, Debug)]
pub enum Op {
    /// Makes whatever is missing of an empty store.
    PrepareStore,
    /// Moves a staged file into the store, under each of these names.
    PutBuild(Digest, BTreeSet<PluginName>),
    PutBundle(Bundle),
    /// Forgets that the meta-plugin form has run a bundle.
    Unmark(BundleId),
    MendGeneration(Manifest),
    PutGeneration(Manifest),
    /// Copies the running `cni-shim` into the stable directory.
    PutProgram,
    /// Keeps the file at a name in `displaced`, because it is about to be replaced.
    SetAside(PluginName),
    /// Replaces what stands at a name, unless somebody else has done so since it was observed.
    Place(PluginName, Standing),
    /// Gives this generation the pods that foreign files or k3s's links have set up. The files
    /// stood at these names.
    InheritPods(Generation, BTreeSet<PluginName>),
    /// If it names another active generation, this is a switch.
    WriteState(State),
    MoveAttachment(Attachment, Generation),
    /// Leaves the reason why k3s's upgrade was not followed, or clears it.
    NoteFollowing(Option<String>),
    /// Keeps calls from trying this release of k3s again.
    NoteFailedTrial(String),
    RemoveGeneration(Generation),
    RemoveBundle(BundleId),
    RemoveBuild(Digest),
    /// Removes the store, and the stable directory's `cni-shim`.
    RemoveStore,
}

pub fn ops(snapshot: &Snapshot, target: &Target) -> Vec<Op> {
    let (stored, timeline) = (&snapshot.store, &target.timeline);
    let mut ops = Vec::new();
    let mut top = Top::new(snapshot, target);
    if target.store == StoreFate::Sound {
        fill_store(snapshot, target, &mut ops);
    }

    if let (Some(active), Ok(table)) = (stored.state.active, stored.table()) {
        top.hand_over(active, table, &mut ops);
    }
    let mut written = &stored.state;
    for (index, step) in timeline.steps.iter().enumerate() {
        top.fill_vacancies(&step.manifest.table, &mut ops);
        if index + 1 == timeline.steps.len() {
            // A file that is given back must stand before the table that lacks its name is active.
            top.place_files(&mut ops);
        }
        ops.push(Op::WriteState(step.state.clone()));
        written = &step.state;
        top.hand_over(step.manifest.number, &step.manifest.table, &mut ops);
    }
    if target.store == StoreFate::Sound
        && (*written != timeline.state || stored.state_damage.is_some())
    {
        ops.push(Op::WriteState(timeline.state.clone()));
    }
    top.place_files(&mut ops);
    top.place_entries(|_, _| true, &mut ops);

    let moves = target.released.iter().zip(timeline.state.active.iter().cycle());
    ops.extend(moves.map(|(attachment, active)| Op::MoveAttachment(attachment.clone(), *active)));
    match target.store {
        StoreFate::Sound => {
            ops.extend(following_note(snapshot, target).into_iter().chain(trial_note(snapshot)))
        }
        StoreFate::Removed => ops.push(Op::RemoveStore),
        StoreFate::LeftAlone => {}
    }
    ops
}

/// Generations go first, then what only they needed. So wherever this is interrupted, nothing that
/// remains refers to something that is gone.
pub fn removals(pruning: &Pruning) -> Vec<Op> {
    let entries = pruning.removed_entries.iter().map(|it| Op::Place(it.clone(), Standing::Nothing));
    (pruning.removed_generations.iter().copied().map(Op::RemoveGeneration))
        .chain(entries)
        .chain(pruning.removed_bundles.iter().cloned().map(Op::RemoveBundle))
        .chain(pruning.removed_builds.iter().cloned().map(Op::RemoveBuild))
        .collect()
}

fn fill_store(snapshot: &Snapshot, target: &Target, ops: &mut Vec<Op>) {
    let stored = &snapshot.store;
    if !stored.is_prepared {
        ops.push(Op::PrepareStore);
    }
    let mut builds = BTreeMap::<_, BTreeSet<_>>::new();
    for (digest, name) in target.builds.iter().filter(|it| stored.unusable.contains_key(it)) {
        if snapshot.staged.contains(digest) {
            builds.entry(digest.clone()).or_default().insert(name.clone());
        }
    }
    ops.extend(builds.into_iter().map(|(digest, names)| Op::PutBuild(digest, names)));
    let bundles = target.bundles.values().filter(|it| stored.bundles.get(&it.id) != Some(it));
    ops.extend(bundles.cloned().map(Op::PutBundle));
    ops.extend(target.removed_bundles.intersection(&stored.meta_bundles).cloned().map(Op::Unmark));

    let mendable = stored.retained().filter(|number| stored.mendable.contains_key(number));
    let mendable = mendable.filter_map(|number| stored.manifest(number).ok());
    ops.extend(mendable.cloned().map(Op::MendGeneration));
    let new = target.timeline.steps.iter().filter(|step| step.is_new);
    ops.extend(new.map(|step| Op::PutGeneration(step.manifest.clone())));
    ops.extend(target.replaces_program.then_some(Op::PutProgram));
}

fn trial_note(snapshot: &Snapshot) -> Option<Op> {
    let k3s = snapshot.k3s.as_ref().filter(|k3s| k3s.has_failed_trial)?;
    Some(Op::NoteFailedTrial(k3s.release.as_ref()?.target.clone()))
}

fn following_note(snapshot: &Snapshot, target: &Target) -> Option<Op> {
    let k3s = snapshot.k3s.as_ref()?;
    if let Some(Err(reason)) = &k3s.upgrade {
        return Some(Op::NoteFollowing(Some(reason.clone())));
    }
    let is_seen = target.timeline.state.k3s_seen.as_ref() == Some(&k3s.release.as_ref()?.target);
    (k3s.has_failure_note && is_seen).then_some(Op::NoteFollowing(None))
}

/// The names in the stable directory that are still to be written.
struct Top<'a> {
    entries: BTreeMap<&'a PluginName, &'a Occupant>,
    /// Names that are to be anything but an entry.
    files: Vec<(&'a PluginName, &'a Standing)>,
}

impl<'a> Top<'a> {
    fn new(snapshot: &'a Snapshot, target: &'a Target) -> Self {
        let mut top = Self { entries: BTreeMap::new(), files: Vec::new() };
        for (name, standing) in &target.top {
            let occupant = snapshot.occupant(name);
            match standing {
                Standing::File(row)
                    if occupant.build().is_some_and(|it| it.digest == row.build.digest) => {}
                Standing::Entry => drop(top.entries.insert(name, occupant)),
                _ => {
                    // Another file gives way to an entry first, so that it changes with the switch.
                    top.entries.extend(occupant.file().map(|_| (name, occupant)));
                    top.files.push((name, standing));
                }
            }
        }
        top
    }

    fn fill_vacancies(&mut self, table: &Table, ops: &mut Vec<Op>) {
        self.place_entries(|name, it| *it == Occupant::Nothing && table.contains_key(name), ops);
    }

    /// Gives their entries to the names that `table`, which is active, serves as their occupants do.
    fn hand_over(&mut self, active: Generation, table: &Table, ops: &mut Vec<Op>) {
        let is_due = |name: &PluginName, occupant: &Occupant| match (table.get(name), occupant) {
            (Some(row), Occupant::File(_)) => {
                occupant.build().is_some_and(|build| build.digest == row.build.digest)
            }
            (row, _) => row.is_some(),
        };
        let serving = self.entries.iter().filter(|(name, occupant)| {
            is_due(name, occupant) && matches!(occupant, Occupant::File(_) | Occupant::K3sLink(_))
        });
        let names = BTreeSet::from_iter(serving.map(|(name, _)| (*name).clone()));
        let inherit = (!names.is_empty()).then_some(Op::InheritPods(active, names));
        ops.extend(inherit.clone());
        self.place_entries(is_due, ops);
        // Again, for the pods that started while the files were being replaced.
        ops.extend(inherit);
    }

    fn place_entries(
        &mut self,
        is_due: impl Fn(&PluginName, &Occupant) -> bool,
        ops: &mut Vec<Op>,
    ) {
        self.entries.retain(|name, occupant| {
            if !is_due(name, occupant) {
                return true;
            }
            if occupant.file().is_some() && occupant.build().is_none() {
                ops.push(Op::SetAside((*name).clone()));
            }
            ops.push(Op::Place((*name).clone(), Standing::Entry));
            false
        });
    }

    fn place_files(&mut self, ops: &mut Vec<Op>) {
        for (name, standing) in std::mem::take(&mut self.files) {
            // Working plugins have given way to entries by now, so a file still here is broken.
            ops.extend(self.entries.remove(name).map(|_| Op::SetAside(name.clone())));
            ops.push(Op::Place(name.clone(), standing.clone()));
        }
    }
}
