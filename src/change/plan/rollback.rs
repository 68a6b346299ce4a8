//! `rollback`: which generation it returns to, and which adopted files it gives back.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};

use super::adoption::{self, Claimed};
use super::{Standing, Target, following};
use crate::change::snapshot::Snapshot;
use crate::names::{Generation, PluginName};
use crate::store::{Manifest, Table};
use crate::{catalog, text};

pub fn rollback(snapshot: &Snapshot, target: &mut Target, named: Option<Generation>) -> Result<()> {
    let (stored, dir) = (&snapshot.store, snapshot.dir.display());
    let active = stored.state.active.with_context(|| {
        format!("{dir} has no generation to roll back; run `cni-shim install` first")
    })?;
    let (number, left_alone) = match named {
        Some(number) => (number, BTreeSet::new()),
        None => latest_change(snapshot, stored.manifest(active)?)?,
    };
    ensure!(
        stored.retained().any(|retained| retained == number),
        "generation {number} is not retained; name one that is: {}",
        text::list(stored.retained())
    );
    let goal = stored.manifest(number)?;
    let table = &target.timeline.table;
    let returning = goal.table.iter().filter(|(name, row)| table.get(name) != Some(row));
    for bundle in BTreeSet::from_iter(returning.map(|(_, row)| &row.bundle)) {
        following::hold(snapshot, target, bundle);
    }
    if stored.table().is_err() {
        // Adoption adds to the active table, so first there must be one.
        target.timeline.return_to(goal.clone(), &Table::new());
    }

    let mut claimed = Claimed::required(target.timeline.table.keys().chain(goal.table.keys()));
    claimed.left_alone = left_alone;
    adoption::adopt(snapshot, target, &claimed)?;
    let files = files_to_give_back(snapshot, target, goal);
    warn_of_pods(snapshot, target, &files)?;
    target.timeline.return_to(goal.clone(), &files);
    for (name, row) in files {
        target.remarks.note(format!("the adopted {name} becomes a foreign file again"));
        target.top.insert(name, Standing::File(row));
    }
    Ok(())
}

/// What a bare `rollback` undoes: the generation to return to, and the files to leave alone.
///
/// The latest change may be a file that an installer wrote over an entry. But a file that was
/// already there when the active generation was made is an earlier change than that generation.
fn latest_change(
    snapshot: &Snapshot,
    active: &Manifest,
) -> Result<(Generation, BTreeSet<PluginName>)> {
    let (mut earlier, mut is_overwritten) = (BTreeSet::new(), false);
    for (name, file) in snapshot.files().filter(|(name, _)| !catalog::is_watched(name.as_str())) {
        let Some(row) = active.table.get(name) else { continue };
        let left = active.files_left.as_ref().and_then(|files| files.get(name));
        if left.is_some() && file.digest.as_ref() == left {
            earlier.insert(name.clone());
        } else {
            is_overwritten |= file.digest.as_ref() != Some(&row.build.digest);
        }
    }
    // cni-shim 0.1 did not note the files that it left when it followed k3s.
    let is_order_unknown = active.files_left.is_none() && active.command.starts_with("sync ");
    ensure!(
        !(is_overwritten && is_order_unknown),
        "a foreign file stands in place of an entry, and it may be older or newer than k3s's \
         upgrade; run `cni-shim rollback {}` to undo only the file, or `cni-shim rollback {}` to \
         undo both",
        active.number,
        text::list(active.parent)
    );
    let number = if is_overwritten { Some(active.number) } else { active.parent };
    let number = number.with_context(|| {
        format!("generation {} is the first, so there is nothing to roll back to", active.number)
    })?;
    Ok((number, earlier))
}

/// The files that were foreign in the time of `goal`, and have been adopted since.
fn files_to_give_back(snapshot: &Snapshot, target: &mut Target, goal: &Manifest) -> Table {
    let mut files = target.timeline.foreign_in(goal);
    files.retain(|name, row| {
        if snapshot.occupant(name).is_foreign() && !target.top.contains_key(name) {
            return false;
        }
        let loss = snapshot.loss(name, &row.build);
        let warning = loss.map(|loss| format!("cannot give {name} back: its build {loss}"));
        target.remarks.warnings.extend(warning);
        loss.is_none()
    });
    files
}

/// A foreign file gets every call, whichever build set a pod up.
fn warn_of_pods(snapshot: &Snapshot, target: &mut Target, files: &Table) -> Result<()> {
    if files.is_empty() {
        return Ok(());
    }
    let attachments = snapshot.attachments()?.iter().filter(|it| it.is_live());
    let held = attachments.filter_map(|it| snapshot.store.manifest(it.generation).ok());
    let others = held.flat_map(|manifest| &manifest.table).filter(|(name, row)| {
        files.get(name).is_some_and(|file| file.build.digest != row.build.digest)
    });
    for (name, bundle) in BTreeSet::from_iter(others.map(|(name, row)| (name, &row.bundle))) {
        target.remarks.warn(format!(
            "the file {name} will also tear down the pods that {bundle} set up; `cni-shim adopt \
             {name}` gives them their own build again"
        ));
    }
    Ok(())
}
