//! Runs ops. This is the only code that writes to a stable directory, apart from calls.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, thread};

use anyhow::{Context, Result, ensure};
use cni_shim_entry::layout::GENERATIONS;

use super::Options;
use super::diff::Op;
use super::plan::{Remarks, Standing};
use super::workspace::Workspace;
use crate::executable::{self, ENTRY};
use crate::names::{Generation, PluginName};
use crate::store::disk::{self, At};
use crate::store::top::{self, Found};
use crate::store::{BUILD_FILE, Store, program};
use crate::text;

/// An interpreter opens a script some time after the `execve` that ends a call's hold on it.
const SCRIPT_GRACE: Duration = Duration::from_millis(200);
/// A call that began in an entry has long found its build after this time.
const UNINSTALL_GRACE: Duration = Duration::from_secs(1);

/// The context of an error that came after a switch, so that nobody takes it for a refusal.
#[derive(Debug)]
pub struct Unfinished(Generation);

impl fmt::Display for Unfinished {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "generation {} is active, but the change is not finished", self.0)
    }
}

pub fn apply(
    options: &Options,
    workspace: &Workspace,
    ops: &[Op],
    remarks: &mut Remarks,
) -> Result<()> {
    if ops.is_empty() {
        return Ok(());
    }
    let store = &options.store;
    let active = || store.state().ok().and_then(|state| state.active);
    let before = active();
    let mut writer = Writer {
        options,
        store,
        workspace,
        remarks,
        found: workspace.found.clone(),
        inherited: None,
        flushed: BTreeSet::new(),
        has_waited_for_scripts: false,
    };
    writer.run(ops).map_err(|error| match active() {
        Some(active) if Some(active) != before => error.context(Unfinished(active)),
        _ => error,
    })
}

struct Writer<'a> {
    options: &'a Options,
    store: &'a Store,
    workspace: &'a Workspace,
    remarks: &'a mut Remarks,
    /// What stood at each name when it was observed, or when this change last wrote it.
    found: BTreeMap<PluginName, Found>,
    /// How many attachments from before cni-shim are on record, and for which generation.
    inherited: Option<(usize, Generation)>,
    flushed: BTreeSet<PathBuf>,
    has_waited_for_scripts: bool,
}

impl Writer<'_> {
    fn run(&mut self, ops: &[Op]) -> Result<()> {
        // Whatever takes room is written first, so that a full disk stops the change before a switch.
        for (index, op) in ops.iter().enumerate() {
            if let Op::Place(name, standing) = op {
                self.stage(index, name, standing)?;
            }
        }
        for (index, op) in ops.iter().enumerate() {
            self.write(index, op)?;
            let is_placing = |op: &Op| matches!(op, Op::Place(..));
            if is_placing(op) && !ops.get(index + 1).is_some_and(is_placing) {
                disk::sync(self.store.dir())?;
            }
        }
        if let Some((count @ 1.., number)) = self.inherited {
            let count = text::count(count, "pod");
            self.remarks
                .note(format!("{count} from before cni-shim will keep generation {number}"));
        }
        Ok(())
    }

    fn write(&mut self, index: usize, op: &Op) -> Result<()> {
        let store = self.store;
        match op {
            Op::PrepareStore => store.prepare(),
            Op::PutBuild(digest, names) => {
                let staged = self.workspace.stage.file(digest).context("a build was not staged")?;
                store.put_build(digest, &staged, names)
            }
            Op::PutBundle(bundle) => store.put_bundle(bundle),
            Op::Unmark(id) => disk::remove(&store.bundle_used_mark(id)),
            Op::MendGeneration(manifest) => store.rewrite_generation(manifest),
            Op::PutGeneration(manifest) => store.put_generation(manifest),
            Op::PutProgram => program::install(store, &self.options.own_path),
            Op::SetAside(name) => {
                if let Some(kept) = store.set_aside(name)? {
                    self.remarks.note(format!("kept the file {name} as {}", kept.display()));
                }
                Ok(())
            }
            Op::Place(name, Standing::Nothing) => {
                store.top().remove_entry(name, &self.staged(index))
            }
            Op::Place(name, standing) => self.place(index, name, standing),
            Op::InheritPods(number, names) => {
                store.inherit_recorded_pods(*number, names);
                let running = store.record_running_pods(*number);
                if store.state()?.original == Some(*number) {
                    self.inherited = Some((running, *number));
                }
                Ok(())
            }
            Op::WriteState(state) => store.write_state(state),
            Op::MoveAttachment(attachment, number) => store.move_attachment(attachment, *number),
            Op::NoteFollowing(Some(reason)) => {
                store.note_sync_failure(reason);
                Ok(())
            }
            Op::NoteFailedTrial(release) => {
                store.note_failed_trial(release);
                Ok(())
            }
            Op::NoteFollowing(None) => store.clear_sync_failure(),
            Op::RemoveGeneration(number) => {
                // The state that stopped naming it may be from a change that died before its flush.
                self.flush_once(store.root())?;
                self.discard(index, store.generation_dir(*number))
            }
            Op::RemoveBundle(id) => {
                self.flush_once(store.path(GENERATIONS))?;
                self.discard(index, store.bundle_dir(id))
            }
            Op::RemoveBuild(digest) => {
                self.flush_once(store.path(GENERATIONS))?;
                let dir = store.build_dir(digest);
                if !self.has_waited_for_scripts && executable::is_script(&dir.join(BUILD_FILE)) {
                    thread::sleep(SCRIPT_GRACE);
                    self.has_waited_for_scripts = true;
                }
                disk::remove(&dir)
            }
            Op::RemoveStore => {
                // The entries may have gone in an uninstall that died before its flush.
                disk::sync(store.dir())?;
                if store.generations().is_ok_and(|all| !all.is_empty()) {
                    thread::sleep(UNINSTALL_GRACE);
                }
                for kept in store.remove()? {
                    let kept = kept.display();
                    self.remarks.warn(format!(
                        "{kept} was no working plugin; delete it if it is of no use"
                    ));
                }
                Ok(())
            }
        }
    }

    /// The place in the staging area that belongs to one op.
    fn staged(&self, index: usize) -> PathBuf {
        self.store.staging_dir().join(format!("op-{index}"))
    }

    fn stage(&self, index: usize, name: &PluginName, standing: &Standing) -> Result<()> {
        let staged = self.staged(index);
        match standing {
            Standing::Entry => disk::write(&staged, ENTRY, disk::PROGRAM),
            Standing::File(row) => {
                let copy = self.workspace.stage.file(&row.build.digest);
                let build = copy.unwrap_or_else(|| self.store.build_path(name, &row.build));
                disk::write(&staged, File::open(&build).at("read", &build)?, disk::PROGRAM)
            }
            Standing::Link(target) => symlink(target, &staged).at("create", &staged),
            Standing::Nothing => Ok(()),
        }
    }

    fn place(&mut self, index: usize, name: &PluginName, standing: &Standing) -> Result<()> {
        let (staged, top) = (self.staged(index), self.store.top());
        let (found, placed) = (self.found.get(name).unwrap_or(&Found::NOTHING), top.look(&staged));
        if top::swap_in(&staged, &self.store.dir().join(name), found)? {
            self.found.insert(name.clone(), placed);
            return Ok(());
        }
        // An entry that should have gone would be left with no table behind it.
        let is_stranded = *standing != Standing::Entry && top.look(name).kind.is_entry();
        ensure!(!is_stranded, "{name} is being written; try again");
        self.remarks
            .warn(format!("left {name} as it is: it changed meanwhile; run `cni-shim sync`"));
        Ok(())
    }

    /// Removes a directory in such a way that it is never seen half removed.
    fn discard(&self, index: usize, dir: PathBuf) -> Result<()> {
        let doomed = self.store.staging_dir().join(format!("removed-{index}"));
        disk::rename(&dir, &doomed)?;
        disk::remove(&doomed)
    }

    fn flush_once(&mut self, dir: PathBuf) -> Result<()> {
        if self.flushed.insert(dir.clone()) { disk::sync(&dir) } else { Ok(()) }
    }
}
