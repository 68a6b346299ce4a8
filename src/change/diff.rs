//! The writes that lead from a snapshot to a target, in an order that serves every call at every
//! moment. Nothing here touches the disk.
//!
//! First comes all that nothing refers to yet: builds, bundles and generations. Then each switch
//! is one write of the state. A vacant name gets its entry before the switch that brings the name.
//! A file that serves a name gets its entry only after the active table has that file's build.

use std::collections::{BTreeMap, BTreeSet};

use super::inspect::Inventory;
use super::retention::Pruning;
use super::snapshot::{Occupant, Snapshot};
use super::target::{DesiredFile, StoreFate, Target, digest_in};
use crate::names::{BundleId, Digest, Generation, PluginName};
use crate::store::attachments::Attachment;
use crate::store::{Bundle, Manifest, State, Store, Table};

#[derive(Clone, Debug)]
pub enum Op {
    /// Makes whatever is missing of an empty store.
    PrepareStore,
    /// Moves a staged file into the store, under each of these names.
    PutBuild(Digest, BTreeSet<PluginName>),
    PutBundle(Bundle),
    /// Forgets that the meta-plugin form has run a bundle.
    Unmark(BundleId),
    PutGeneration(Manifest),
    /// Copies the running `cni-shim` into the stable directory.
    PutProgram,
    /// Keeps the file at a name in `displaced`, because it is about to be replaced.
    SetAside(PluginName),
    /// Replaces what stands at a name, unless somebody else has done so since it was observed.
    Place(PluginName, DesiredFile),
    /// Gives this generation the pods that foreign files or k3s's links have set up. The files
    /// stood at these names.
    InheritPods(Generation, BTreeSet<PluginName>),
    /// If it names another active generation, this is a switch.
    WriteState(Box<State>),
    MoveAttachment(Attachment, Generation),
    /// Copies the attachment records of the store that k3s has left.
    CopyRecords(Store),
    /// Ends a migration.
    RemoveMarkers,
    /// Leaves the reason why k3s's upgrade could not be followed.
    NoteFailedSync(String),
    RemoveGeneration(Generation),
    RemoveBundle(BundleId),
    RemoveBuild(Digest),
    /// Removes the store, and the stable directory's `cni-shim`.
    RemoveStore,
}

pub fn ops(snapshot: &Snapshot, target: &Target, inventory: &Inventory) -> Vec<Op> {
    let (stored, is_sound) = (&snapshot.store, target.store == StoreFate::Sound);
    let mut ops = Vec::new();
    if is_sound {
        fill_store(snapshot, target, inventory, &mut ops);
    }
    let entries = target.files.iter().filter(|(_, file)| **file == DesiredFile::Entry);
    let mut entries = Entries(entries.map(|(name, _)| (name, snapshot.occupant(name))).collect());
    if let (Some(active), Ok(table)) = (stored.state.active, stored.table()) {
        entries.hand_over(active, &table, &mut ops);
    }
    let mut written = &stored.state;
    for switch in &target.switches {
        let is_vacancy = |name: &PluginName, occupant: &Occupant| {
            *occupant == Occupant::Nothing && switch.table.contains_key(name)
        };
        entries.place(is_vacancy, &mut ops);
        ops.push(Op::WriteState(switch.state.clone().into()));
        written = &switch.state;
        entries.hand_over(switch.generation, &switch.table, &mut ops);
    }
    let is_stale = stored.state_damage.is_some() || stored.needs_migration;
    if is_sound && (*written != target.state || is_stale && target.switches.is_empty()) {
        ops.push(Op::WriteState(target.state.clone().into()));
    }
    entries.place(|_, _| true, &mut ops);

    for (name, file) in target.files.iter().filter(|(_, file)| **file != DesiredFile::Entry) {
        let file = if inventory.lost.contains_key(name) { &DesiredFile::Nothing } else { file };
        ops.push(Op::Place(name.clone(), file.clone()));
    }
    let moves = target.released.iter().zip(target.state.active.iter().cycle());
    ops.extend(moves.map(|(attachment, active)| Op::MoveAttachment(attachment.clone(), *active)));
    ops.extend((is_sound && stored.needs_migration).then_some(Op::RemoveMarkers));
    // A release that was refused has been seen, and its standing has the reason.
    let is_unseen = snapshot.k3s.release.iter().any(|it| !target.state.has_seen(&it.target));
    ops.extend(target.remarks.unfollowed.clone().filter(|_| is_unseen).map(Op::NoteFailedSync));
    ops.extend((target.store == StoreFate::Removed).then_some(Op::RemoveStore));
    ops
}

/// Generations go first, then what only they needed. So wherever this is interrupted, nothing that
/// remains refers to something that is gone.
pub fn removals(pruning: &Pruning) -> Vec<Op> {
    let entries =
        pruning.removed_entries.iter().map(|it| Op::Place(it.clone(), DesiredFile::Nothing));
    (pruning.removed_generations.iter().copied().map(Op::RemoveGeneration))
        .chain(entries)
        .chain(pruning.removed_bundles.iter().cloned().map(Op::RemoveBundle))
        .chain(pruning.removed_builds.iter().cloned().map(Op::RemoveBuild))
        .collect()
}

fn fill_store(snapshot: &Snapshot, target: &Target, inventory: &Inventory, ops: &mut Vec<Op>) {
    let (stored, is_moved) = (&snapshot.store, snapshot.store.moved_from.is_some());
    // Calls must have a `cni-shim` that reads the new format before the store says that it has it.
    let mut program = target.replaces_program.then_some(Op::PutProgram);
    ops.extend(program.take_if(|_| stored.needs_migration));
    ops.extend((!stored.is_prepared).then_some(Op::PrepareStore));

    let mut builds = BTreeMap::<_, BTreeSet<_>>::new();
    for (digest, name) in inventory.staged.keys() {
        builds.entry(digest.clone()).or_default().insert(name.clone());
    }
    ops.extend(builds.into_iter().map(|(digest, names)| Op::PutBuild(digest, names)));
    let is_due = |it: &&Bundle| is_moved || stored.bundles.get(&it.id) != Some(it);
    ops.extend(target.bundles.values().filter(is_due).cloned().map(Op::PutBundle));
    ops.extend(target.removed_bundles.intersection(&stored.meta_bundles).cloned().map(Op::Unmark));

    let is_due = |it: &&Manifest| {
        (is_moved || stored.needs_migration || stored.mendable.contains_key(&it.number))
            && !target.manifests.contains_key(&it.number)
    };
    let manifests = stored.manifests().filter(is_due).chain(target.manifests.values());
    ops.extend(manifests.cloned().map(Op::PutGeneration));
    ops.extend(program);
    if let Some(earlier) = &stored.moved_from {
        let state = State { moves: target.state.moves, ..stored.state.clone() };
        ops.extend([Op::CopyRecords(earlier.clone()), Op::WriteState(state.into())]);
    }
}

/// The names that are still to get an entry, with what stands there now.
struct Entries<'a>(BTreeMap<&'a PluginName, &'a Occupant>);

impl Entries<'_> {
    /// Gives their entries to the names that `table`, which is active, serves as their occupants do.
    fn hand_over(&mut self, active: Generation, table: &Table, ops: &mut Vec<Op>) {
        let is_due = |name: &PluginName, occupant: &Occupant| match occupant.file() {
            Some(file) => file.build().is_some_and(|it| digest_in(table, name) == Some(&it.digest)),
            None => table.contains_key(name),
        };
        let serving = self.0.iter().filter(|(name, occupant)| {
            is_due(name, occupant) && matches!(occupant, Occupant::File(_) | Occupant::K3sLink(_))
        });
        let names = BTreeSet::from_iter(serving.map(|(name, _)| (*name).clone()));
        let inherit = (!names.is_empty()).then_some(Op::InheritPods(active, names));
        ops.extend(inherit.clone());
        self.place(is_due, ops);
        // Again, for the pods that started while the files were being replaced.
        ops.extend(inherit);
    }

    fn place(&mut self, is_due: impl Fn(&PluginName, &Occupant) -> bool, ops: &mut Vec<Op>) {
        for (name, occupant) in self.0.clone().into_iter().filter(|(name, it)| is_due(name, it)) {
            if occupant.file().is_some_and(|file| file.build().is_none()) {
                ops.push(Op::SetAside(name.clone()));
            }
            ops.push(Op::Place(name.clone(), DesiredFile::Entry));
            self.0.remove(name);
        }
    }
}
