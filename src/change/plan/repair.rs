//! Completes a target with all that its table needs: manifests, `cni-shim` and entries.
//!
//! A new entry and a deleted one are the same case here. That is one reason why any command
//! finishes the work of one that was interrupted.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};

use super::bundles;
use crate::change::request::Request;
use crate::change::retention::KEEP;
use crate::change::snapshot::{Occupant, Program, Snapshot};
use crate::change::target::{DesiredFile, StoreFate, Target};
use crate::names::{BundleId, PluginName};
use crate::source::{Extent, Offer};
use crate::store::Builds;
use crate::{catalog, text};

pub fn complete(snapshot: &Snapshot, request: &Request, target: &mut Target) -> Result<()> {
    target.store = StoreFate::Sound;
    target.keep = target.keep.or(Some(KEEP));
    if let Some(dir) = &snapshot.configurations.given_dir {
        target.state.conf_dir = Some(dir.clone());
    }
    target.replaces_program = match &snapshot.program {
        Program::Missing => !(snapshot.is_disk_full && matches!(request, Request::Rollback { .. })),
        // An earlier `cni-shim` could not read a store that has been migrated.
        Program::Replaceable => request.upgrades_self() || snapshot.store.needs_migration,
        Program::Later(version) if request.upgrades_self() => {
            target.remarks.note(format!("kept cni-shim {version}, which is later than this one"));
            false
        }
        Program::Later(_) | Program::Same => false,
    };
    if request.is_thorough() {
        restore_bundles(snapshot, target)?;
        restore_retired_entries(snapshot, target);
    }
    require_entries(snapshot, request, target)
}

/// Makes a lost manifest anew, from the wishes that name its bundle. Its source is forgotten.
fn restore_bundles(snapshot: &Snapshot, target: &mut Target) -> Result<()> {
    let mut lost = BTreeMap::<&BundleId, Builds>::new();
    for (name, wish) in snapshot.store.manifests().flat_map(|manifest| manifest.layers.wishes()) {
        if !target.bundles.contains_key(&wish.row.bundle) {
            lost.entry(&wish.row.bundle).or_default().insert(name.clone(), wish.row.build.clone());
        }
    }
    for (id, builds) in lost {
        let offer = Offer::new(id.clone(), String::new(), builds, Extent::Part);
        bundles::add(snapshot, target, &Offer { is_label_given: true, ..offer })?;
    }
    Ok(())
}

/// A name that was removed needs its entry for as long as an attachment may send it a DEL.
fn restore_retired_entries(snapshot: &Snapshot, target: &mut Target) {
    let held = BTreeSet::from_iter(snapshot.attachments.iter().flat_map(|it| it.generations()));
    let manifests = held.into_iter().filter_map(|number| snapshot.store.manifest(number).ok());
    for name in manifests.flat_map(|manifest| manifest.layers.names()) {
        if *snapshot.occupant(name) == Occupant::Nothing && !catalog::is_watched(name.as_str()) {
            target.files.insert(name.clone(), DesiredFile::Entry);
        }
    }
}

fn require_entries(snapshot: &Snapshot, request: &Request, target: &mut Target) -> Result<()> {
    // Entries go with the stable directory's `cni-shim`, which may be of another release than this.
    let is_own_release = target.replaces_program || snapshot.program == Program::Same;
    let before = snapshot.store.table();
    for name in target.layers.names() {
        let is_new = before.as_ref().is_ok_and(|before| !before.contains_key(name));
        if is_new && !target.files.contains_key(name) {
            check_harmless(snapshot, name)?;
        }
        let is_due = match snapshot.occupant(name) {
            Occupant::Entry | Occupant::File(_) => false,
            Occupant::OtherEntry => is_own_release,
            Occupant::DamagedEntry | Occupant::LinkToEntry => true,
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
            target.files.insert(name.clone(), DesiredFile::Entry);
        }
    }
    Ok(())
}

fn check_harmless(snapshot: &Snapshot, name: &PluginName) -> Result<()> {
    match snapshot.k3s.programs.get(name) {
        Some(program) if !snapshot.configurations.selection().is_known(name.as_str()) => bail!(
            "an entry named {name} would take the place of k3s's {}; give the plugin another name",
            text::visible(program.display())
        ),
        _ => Ok(()),
    }
}
