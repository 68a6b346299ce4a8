//! Reads the disk and runs plugins, to make a [`Snapshot`]. It writes only in the staging area.
//!
//! Judging a file runs it as root, so only files that are known or named are judged.

mod configurations;
mod files;
mod k3s;
mod stored;
mod user;
mod versions;

use std::collections::BTreeSet;
use std::fs::File;

use anyhow::Result;

use super::request::{Options, Request};
use super::snapshot::{Occupant, Program, Snapshot};
use super::workspace::Workspace;
use crate::names::{Generation, Time};
use crate::node::libcni;
use crate::pods::Pods;
use crate::relocation::Relocation;
use crate::source::Selection;
use crate::store::attachments::Attachment;
use crate::store::{Store, disk, place, program};

/// The most generations that one change prunes, since each takes an open file.
const PRUNED_MAX: usize = 512;

pub fn snapshot(
    options: &Options,
    request: &Request,
    workspace: &mut Workspace,
) -> Result<Snapshot> {
    let store = &options.store;
    if !workspace.is_open() {
        return Ok(Snapshot { dir: store.dir().into(), ..Snapshot::default() });
    }
    let may_move = request.edits_layers() && !workspace.is_disk_full;
    let relocation = may_move.then(|| Relocation::of(store)).flatten();
    let moved_from = relocation.filter(|it| it.to.dir() == store.dir()).map(|it| it.from);
    let attachments = attachments(moved_from.as_ref().unwrap_or(store), request);
    let mut snapshot = Snapshot {
        dir: store.dir().into(),
        now: Time::now(),
        user: user::read(request),
        store: stored::read(store, moved_from)?,
        attachments_error: attachments.as_ref().err().map(disk::explain),
        attachments: attachments.unwrap_or_default(),
        is_disk_full: workspace.is_disk_full,
        warnings: Vec::from_iter(place::exposure(store.dir())),
        ..Snapshot::default()
    };
    let locked = snapshot.attachments.iter().filter(|it| it.locked);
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
        let offer = import.verify(stage, known.clone());
        snapshot.offers.push(offer.map_err(|error| import.blame(error))?);
    }
    k3s::read(store, request, stage, &mut snapshot)?;
    files::judge_all(store, request, workspace, &mut snapshot)?;
    files::read_packages(request, &mut workspace.stage, &mut snapshot)?;
    snapshot.versions = versions::read(store, request, &workspace.stage, &snapshot);
    if matches!(request, Request::Uninstall) {
        snapshot.originals = files::originals(&snapshot);
    } else if request.takes_over() && !snapshot.store.state.is_managed() {
        let pods = libcni::all().into_iter().map(|cached| cached.pod.container_id);
        snapshot.running_pods = BTreeSet::from_iter(pods).len();
    }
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

fn read_program(options: &Options, request: &Request, snapshot: &Snapshot) -> Result<Program> {
    // Comparing the two programs means hashing both, so it is done only where the answer matters.
    let matters = request.upgrades_self()
        || snapshot.store.needs_migration
        || snapshot.occupants.values().any(|it| *it == Occupant::OtherEntry);
    let store = &options.store;
    Ok(match program::is_installed(store) {
        false => Program::Missing,
        true if matters && !program::is_same(store, &options.own_path)? => {
            program::later_version(store).map_or(Program::Replaceable, Program::Later)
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
        snapshot.attachments = store.attachments()?;
    }
    Ok(locks)
}
