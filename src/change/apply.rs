//! Runs ops. This is the only code that writes to a stable directory, apart from calls.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, thread};

use anyhow::{Context, Result, ensure};
use cni_shim_entry::layout::{BUILDS, GENERATIONS};

use super::diff::Op;
use super::request::Options;
use super::target::DesiredFile;
use super::workspace::Workspace;
use crate::executable::{self, ENTRY};
use crate::names::{Generation, PluginName};
use crate::store::attempt::Attempt;
use crate::store::disk::{self, At};
use crate::store::top::{self, Found};
use crate::store::{Store, program};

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

/// Returns warnings about what has changed on the disk since it was observed.
pub fn apply(options: &Options, workspace: &Workspace, ops: &[Op]) -> Result<Vec<String>> {
    if ops.is_empty() {
        return Ok(Vec::new());
    }
    let store = &options.store;
    let active = || store.state().ok().and_then(|state| state.active);
    let before = active();
    let mut writer = Writer {
        options,
        store,
        workspace,
        warnings: Vec::new(),
        flushed: BTreeSet::new(),
        has_waited_for_scripts: false,
    };
    writer.run(ops).map_err(|error| match active() {
        Some(active) if Some(active) != before => error.context(Unfinished(active)),
        _ => error,
    })?;
    Ok(writer.warnings)
}

struct Writer<'a> {
    options: &'a Options,
    store: &'a Store,
    workspace: &'a Workspace,
    warnings: Vec<String>,
    flushed: BTreeSet<PathBuf>,
    has_waited_for_scripts: bool,
}

impl Writer<'_> {
    fn run(&mut self, ops: &[Op]) -> Result<()> {
        // Whatever takes room is written first, so that a full disk stops the change before a switch.
        for (index, op) in ops.iter().enumerate() {
            if let Op::Place(name, file) = op {
                self.stage(index, name, file)?;
            }
        }
        for (index, op) in ops.iter().enumerate() {
            self.write(index, op)?;
            // Several writes to one directory share its flush.
            match (op, ops.get(index + 1)) {
                (Op::Place(..), Some(Op::Place(..)))
                | (Op::PutBuild(..), Some(Op::PutBuild(..))) => {}
                (Op::Place(..), _) => disk::sync(self.store.dir())?,
                (Op::PutBuild(..), _) => disk::sync(&self.store.path(BUILDS))?,
                _ => {}
            }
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
            Op::PutGeneration(manifest) => store.put_generation(manifest),
            Op::PutProgram => program::install(store, &self.options.own_path),
            Op::SetAside(name) => store.set_aside(name),
            Op::Place(name, DesiredFile::Nothing) => {
                store.top().remove_entry(name, &self.staged(index))
            }
            Op::Place(name, file) => self.place(index, name, file),
            Op::InheritPods(number, names) => {
                store.inherit_recorded_pods(*number, names);
                store.record_running_pods(*number);
                Ok(())
            }
            Op::WriteState(state) => store.write_state(state),
            Op::MoveAttachment(attachment, number) => store.move_attachment(attachment, *number),
            Op::CopyRecords(earlier) => store.copy_records(earlier),
            Op::RemoveMarkers => store.remove_format_1_markers(),
            Op::NoteFailedSync(reason) => {
                Attempt::note(store, reason);
                Ok(())
            }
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
                if !self.has_waited_for_scripts && executable::is_script(&store.build_file(digest))
                {
                    thread::sleep(SCRIPT_GRACE);
                    self.has_waited_for_scripts = true;
                }
                disk::remove(&store.build_dir(digest))
            }
            Op::RemoveStore => {
                // The entries may have gone in an uninstall that died before its flush.
                disk::sync(store.dir())?;
                if store.generations().is_ok_and(|all| !all.is_empty()) {
                    thread::sleep(UNINSTALL_GRACE);
                }
                store.remove()
            }
        }
    }

    /// The place in the staging area that belongs to one op.
    fn staged(&self, index: usize) -> PathBuf {
        self.store.staging_dir().join(format!("op-{index}"))
    }

    fn stage(&self, index: usize, name: &PluginName, file: &DesiredFile) -> Result<()> {
        let staged = self.staged(index);
        match file {
            DesiredFile::Entry => disk::write(&staged, ENTRY, disk::PROGRAM),
            DesiredFile::Copy(row) => {
                let copy = self.workspace.stage.file(&row.build.digest);
                let build = copy.unwrap_or_else(|| self.store.build_path(name, &row.build));
                let mode = disk::program_mode_of(&build)?;
                disk::write(&staged, File::open(&build).at("read", &build)?, mode)
            }
            DesiredFile::Link(target) => symlink(target, &staged).at("create", &staged),
            DesiredFile::Nothing => Ok(()),
        }
    }

    fn place(&mut self, index: usize, name: &PluginName, file: &DesiredFile) -> Result<()> {
        let found = self.workspace.found.get(name).unwrap_or(&Found::NOTHING);
        if !top::swap_in(&self.staged(index), &self.store.dir().join(name), found)? {
            // An entry that should have gone would be left with no table behind it.
            let is_stranded =
                *file != DesiredFile::Entry && self.store.top().look(name).kind.is_entry();
            ensure!(!is_stranded, "{name} is being written; try again");
            let warning =
                format!("left {name} as it is: it changed meanwhile; run `cni-shim sync`");
            self.warnings.push(warning);
        }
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
