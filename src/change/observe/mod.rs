//! Reads the disk and runs plugins, to make a [`Snapshot`]. It writes only in the staging area.
//!
//! The request decides how closely things are looked at, since hashing a build takes time and
//! judging a file runs it as root.

mod configurations;
mod files;
mod k3s;
mod stored;
mod user;

use std::collections::BTreeSet;
use std::fs::File;

use anyhow::Result;

pub use self::configurations::conf_dir;
use super::snapshot::{Extent, Occupant, Offer, Program, Snapshot};
use super::workspace::{self, Workspace};
use super::{Import, Options, Request};
use crate::names::{Generation, PluginName, Time};
use crate::pods::Pods;
use crate::source::{Selection, Stage};
use crate::store::attachments::Attachment;
use crate::store::{Store, disk, program};

/// The most generations that one change prunes, since each takes an open file.
const PRUNED_MAX: usize = 512;

pub fn snapshot(
    options: &Options,
    request: &Request,
    workspace: &mut Workspace,
) -> Result<Snapshot> {
    let store = &options.store;
    if !workspace.is_open() {
        return Ok(Snapshot::empty(store.dir().into(), Time::now()));
    }
    let mut snapshot = Snapshot {
        user: user::read(request),
        store: stored::read(store, request)?,
        attachments: attachments(store, request).map_err(|error| disk::explain(&error)),
        is_disk_full: store.is_disk_full(),
        warnings: Vec::from_iter(workspace::exposure(store.dir())),
        ..Snapshot::empty(store.dir().into(), Time::now())
    };
    let locked = snapshot.attachments.iter().flatten().filter(|it| it.locked);
    let locked = BTreeSet::from_iter(locked.map(|it| store.lock_warning(&it.container)));
    snapshot.warnings.extend(locked);
    configurations::read(options, request, &mut snapshot);
    workspace.found = files::list(store, &mut snapshot)?;
    snapshot.program = read_program(options, request, &snapshot)?;

    let stage = &mut workspace.stage;
    // A declaration must mean the same on every node, whichever networks it has at the moment.
    let is_declared = matches!(request, Request::Apply { .. });
    let known =
        if is_declared { Selection::default() } else { snapshot.configurations.selection() };
    for import in request.imports() {
        let offer = verify(import, stage, known.clone());
        snapshot.offers.push(offer.map_err(|error| import.blame(error))?);
    }
    snapshot.k3s = k3s::read(options, request, stage, &mut snapshot)?;
    let names = names_concerned(request, &snapshot);
    if let Some(k3s) = &mut snapshot.k3s {
        k3s::find_programs(k3s, &names);
    }
    files::judge_all(store, request, workspace, &names, &mut snapshot)?;
    stored::check_builds(options, request, &mut workspace.stage, &mut snapshot);
    snapshot.staged = workspace.stage.digests();
    Ok(snapshot)
}

/// The attachments that hold a generation. A dead pod that holds nothing else has no use for its
/// DEL, and so is no reason to refuse an uninstall.
fn attachments(store: &Store, request: &Request) -> Result<Vec<Attachment>> {
    let mut all = store.attachments()?;
    if matches!(request, Request::Uninstall) && !all.is_empty() {
        let pods = Pods::read(store, &[]);
        all.retain(|it| {
            pods.get(&it.container).is_none_or(|pod| pod.is_running() || pod.holds_anything())
        });
    }
    Ok(all)
}

/// Stages and verifies the plugins of a source.
fn verify(import: &Import, stage: &mut Stage, known: Selection) -> Result<Offer> {
    let Import { source, label, only, all, sha256, .. } = import;
    let selection = Selection { only: only.clone(), all: *all, ..known };
    let (builds, skipped) = source.import(stage, &selection, sha256.as_ref())?;
    Ok(Offer {
        label: label.clone().map_or_else(|| source.label(stage, &builds), Ok)?,
        is_label_given: label.is_some(),
        source: source.lasting_path().into(),
        archive: source.archive_digest()?,
        builds,
        extent: match (only.is_empty(), all) {
            (false, _) => Extent::Part,
            (true, false) => Extent::Whole,
            (true, true) => Extent::All,
        },
        skipped,
    })
}

/// The names that are in the table, or that the request could bring into it.
fn names_concerned(request: &Request, snapshot: &Snapshot) -> BTreeSet<PluginName> {
    let stored = &snapshot.store;
    let mut names = BTreeSet::from_iter(stored.table().into_iter().flat_map(|it| it.keys()));
    let upgrade = snapshot.k3s.as_ref().and_then(|k3s| k3s.upgrade.as_ref()?.as_ref().ok());
    names.extend(upgrade.into_iter().flat_map(|offer| offer.builds.keys()));
    if let (Request::Apply { .. }, Some(declared)) = (request, &stored.state.declared) {
        names.extend(declared.rows().map(|(name, _)| name));
    }
    match request {
        Request::Install { activate: false, .. } => {}
        Request::Use { only, .. } | Request::Adopt(only) if !only.is_empty() => names.extend(only),
        Request::Use { bundle, .. } => {
            names.extend(stored.bundles.get(bundle).into_iter().flat_map(|it| it.builds.keys()));
        }
        Request::Rollback(named) => {
            let goal = stored.rollback_goal(*named).and_then(|goal| stored.manifest(goal).ok());
            names.extend(goal.into_iter().flat_map(|goal| goal.table.keys()));
        }
        _ => names.extend(snapshot.offers.iter().flat_map(|offer| offer.builds.keys())),
    }
    names.into_iter().cloned().collect()
}

fn read_program(options: &Options, request: &Request, snapshot: &Snapshot) -> Result<Program> {
    // Comparing the two programs means hashing both, so it is done only where the answer matters.
    let matters = request.upgrades_self()
        || !request.is_on_call()
            && snapshot.occupants.values().any(|it| *it == Occupant::OtherEntry);
    Ok(match program::is_installed(&options.store) {
        false => Program::Missing,
        true if matters && !program::is_same(&options.store, &options.own_path)? => {
            Program::OtherRelease
        }
        true => Program::Same,
    })
}

/// Locks the tables of `generations`, and then reads the attachments again.
///
/// A call holds a shared lock on its table from before it records itself until it execs. So once
/// a table is locked here, every attachment that can ever hold its generation is on record.
pub fn shut_out_calls(
    store: &Store,
    generations: &[Generation],
    snapshot: &mut Snapshot,
) -> Result<Vec<File>> {
    let mut locks = Vec::new();
    for number in generations {
        match File::open(store.table_path(*number)) {
            Ok(table) if locks.len() < PRUNED_MAX && table.try_lock().is_ok() => locks.push(table),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            _ => drop(snapshot.in_call.insert(*number)),
        }
    }
    if !generations.is_empty() {
        snapshot.attachments = Ok(store.attachments()?);
    }
    Ok(locks)
}
