//! Completes a target with all that its table needs: manifests, builds, `cni-shim` and entries.
//!
//! A new build and a lost one are the same case here, and so are a new entry and a deleted one.
//! That is why any command finishes the work of one that was interrupted.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};

use super::retention::KEEP;
use super::{Standing, StoreFate, Target, bundles};
use crate::change::Request;
use crate::change::snapshot::{Extent, Occupant, Offer, Program, Snapshot};
use crate::names::{BundleId, PluginName};
use crate::store::{Builds, Table};
use crate::{catalog, text};

pub fn complete(snapshot: &Snapshot, request: &Request, target: &mut Target) -> Result<()> {
    target.store = StoreFate::Sound;
    target.keep = target.keep.or(Some(KEEP));
    if let Some(dir) = &snapshot.configurations.given_dir {
        target.timeline.state.conf_dir = Some(dir.clone());
    }
    target.replaces_program = match snapshot.program {
        Program::Missing => !request.is_on_call(),
        Program::OtherRelease => request.upgrades_self(),
        Program::Same => false,
    };
    if request.is_thorough() {
        restore_bundles(snapshot, target)?;
        restore_retired_entries(snapshot, target);
    }
    require_builds(snapshot, request, target)?;
    require_entries(snapshot, request, target)
}

/// Makes a lost manifest anew, from the rows that name its bundle. Its source is forgotten.
fn restore_bundles(snapshot: &Snapshot, target: &mut Target) -> Result<()> {
    let stored = &snapshot.store;
    let manifests = stored.retained().filter_map(|number| stored.manifest(number).ok());
    let adopted = stored.state.adopted.iter().map(|(name, adoption)| (name, &adoption.row));
    let adopted = adopted.filter(|(_, row)| stored.damaged_bundles.contains(&row.bundle));
    let mut lost = BTreeMap::<&BundleId, Builds>::new();
    for (name, row) in manifests.flat_map(|manifest| &manifest.table).chain(adopted) {
        if !target.bundles.contains_key(&row.bundle) {
            lost.entry(&row.bundle).or_default().insert(name.clone(), row.build.clone());
        }
    }
    for (id, builds) in lost {
        let (label, source, skipped) = (id.clone(), String::new(), Vec::new());
        let offer = Offer {
            label,
            is_label_given: true,
            source,
            archive: None,
            builds,
            extent: Extent::Part,
            skipped,
        };
        bundles::add(snapshot, target, &offer)?;
    }
    Ok(())
}

/// A name that was removed needs its entry for as long as an attachment may send it a DEL.
fn restore_retired_entries(snapshot: &Snapshot, target: &mut Target) {
    let held = BTreeSet::from_iter(snapshot.attachments.iter().flatten().map(|it| it.generation));
    let manifests = held.into_iter().filter_map(|number| snapshot.store.manifest(number).ok());
    for name in manifests.flat_map(|manifest| manifest.table.keys()) {
        if *snapshot.occupant(name) == Occupant::Nothing && !catalog::is_watched(name.as_str()) {
            target.top.entry(name.clone()).or_insert(Standing::Entry);
        }
    }
}

fn require_builds(snapshot: &Snapshot, request: &Request, target: &mut Target) -> Result<()> {
    let (before, after) = (snapshot.store.table().cloned().unwrap_or_default(), target.served());
    let steps = target.timeline.steps.iter().map(|step| &step.manifest.table);
    let rows = steps.chain([&after]).flatten().map(|(name, row)| (name, &row.build));
    let bundles = target.bundles.values().filter(|_| request.is_thorough());
    let builds = rows.chain(bundles.flat_map(|bundle| &bundle.builds));
    target.builds.extend(builds.map(|(name, build)| (build.digest.clone(), name.clone())));

    for (key @ (digest, name), damage) in &snapshot.store.unusable {
        if !target.builds.contains(key) || snapshot.staged.contains(digest) {
            continue;
        }
        let is_in = |table: &Table| table.get(name).is_some_and(|row| row.build.digest == *digest);
        let problem = format!(
            "{}: its build {damage}, and its source no longer has it; install it again, or use \
             another bundle",
            snapshot.store.describe_build(name, digest).unwrap_or_else(|| name.to_string())
        );
        match (is_in(&after), is_in(&before)) {
            (true, false) => bail!("refused to activate {problem}"),
            (true, true) if request.is_thorough() => target.remarks.unrepaired.push(problem),
            _ => target.remarks.warn(problem),
        }
    }
    Ok(())
}

fn require_entries(snapshot: &Snapshot, request: &Request, target: &mut Target) -> Result<()> {
    // Entries go with the stable directory's `cni-shim`, which may be of another release than this.
    let is_own_release = target.replaces_program || snapshot.program == Program::Same;
    for name in target.timeline.table.keys() {
        let is_new = snapshot.store.table().is_ok_and(|before| !before.contains_key(name));
        if is_new && !target.top.contains_key(name) {
            check_harmless(snapshot, name)?;
        }
        let is_due = match snapshot.occupant(name) {
            Occupant::Entry | Occupant::File(_) => false,
            Occupant::OtherEntry => is_own_release && !request.is_on_call(),
            Occupant::DamagedEntry | Occupant::LinkToEntry => !request.is_on_call(),
            // Its installer deleted it, so it is not brought back unasked.
            _ if catalog::is_watched(name.as_str()) => matches!(request, Request::Install { .. }),
            Occupant::Nothing | Occupant::DanglingLink | Occupant::K3sLink(_) => true,
            Occupant::Directory => {
                let problem = format!(
                    "{} is a directory, where {name}'s entry belongs; move it away",
                    snapshot.dir.join(name).display()
                );
                ensure!(!is_new, problem);
                target.remarks.warn(problem);
                false
            }
        };
        if is_due {
            target.top.insert(name.clone(), Standing::Entry);
        }
    }
    Ok(())
}

fn check_harmless(snapshot: &Snapshot, name: &PluginName) -> Result<()> {
    match snapshot.k3s.as_ref().and_then(|k3s| k3s.programs.get(name)) {
        Some(program) if !snapshot.configurations.selection().is_known(name.as_str()) => bail!(
            "an entry named {name} would take the place of k3s's {}; give the plugin another name",
            text::visible(program.display())
        ),
        _ => Ok(()),
    }
}
