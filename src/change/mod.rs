//! The one path of every change: observe, plan, check, diff, apply.
//!
//! `docs/architecture.md` follows a change through these steps, and says where a new kind of
//! request goes.

mod apply;
mod check;
mod diff;
mod observe;
mod plan;
pub mod report;
mod request;
mod snapshot;
#[cfg(test)]
mod tests;
mod workspace;

use std::path::PathBuf;

use anyhow::Result;

pub use self::apply::Unfinished;
pub use self::check::FailedTrial;
use self::diff::Op;
pub use self::observe::conf_dir;
use self::plan::Target;
pub use self::plan::retention::{KEEP, Pruning};
pub use self::request::{Chosen, Import, Removal, Request, Tracing};
use self::snapshot::Snapshot;
use self::workspace::Workspace;
pub use self::workspace::{exposure, mount_flags};
use crate::store::lock::Patience;
use crate::store::{Depth, Store, disk};

pub struct Options {
    pub store: Store,
    /// `--conf-dir`, which is remembered.
    pub conf_dir: Option<PathBuf>,
    pub dry_run: bool,
    pub force: bool,
    pub no_trial: bool,
    /// A k3s release that has failed its trial is tried again. Only `sync` by hand asks for that.
    pub retries_release: bool,
    /// How a build is examined where its size is not enough.
    pub depth: Depth,
    /// The running `cni-shim`, which a change copies into the stable directory.
    pub own_path: PathBuf,
    pub patience: Patience,
}

/// A change that was made, or that a dry run worked out. [`report`] describes it.
pub struct Change {
    snapshot: Snapshot,
    target: Target,
    ops: Vec<Op>,
    pruning: Pruning,
    dry_run: bool,
}

pub fn run(options: &Options, request: &Request) -> Result<Change> {
    let mut workspace = Workspace::open(options, request)?;
    let mut snapshot = observe::snapshot(options, request, &mut workspace)?;

    let decide = |snapshot: &Snapshot| -> Result<Target> {
        let mut target = plan::target(snapshot, request)?;
        check::check(options, request, &workspace, snapshot, &mut target)?;
        Ok(target)
    };
    let target = match (decide(&snapshot), snapshot.k3s.as_mut()) {
        // A k3s release that is refused must not block a repair, so plan again without it.
        (Err(error), Some(k3s)) if matches!(k3s.upgrade, Some(Ok(_))) => {
            k3s.upgrade = Some(Err(disk::explain(&error)));
            let trial = error.downcast::<FailedTrial>().ok().map(|failed| failed.trial);
            k3s.has_failed_trial = trial.is_some();
            let mut target = decide(&snapshot)?;
            target.remarks.trial = trial.or(target.remarks.trial);
            target
        }
        (target, _) => target?,
    };

    let ops = diff::ops(&snapshot, &target);
    let (pruning, dry_run) = (Pruning::default(), options.dry_run);
    let mut change = Change { snapshot, target, ops, pruning, dry_run };
    if !dry_run {
        apply::apply(options, &workspace, &change.ops, &mut change.target.remarks)?;
        report::log(&change);
    }
    match change.prune(options, &workspace) {
        Err(error) if !matches!(request, Request::Prune { .. }) => {
            change.target.remarks.warn(format!("could not prune: {error:#}"));
        }
        pruned => pruned?,
    }
    Ok(change)
}

impl Change {
    /// Removes what no rule keeps. This comes after the switch, with a fresh look at the
    /// attachments, because pods went on starting on the old generation until then.
    fn prune(&mut self, options: &Options, workspace: &Workspace) -> Result<()> {
        let Some(keep) = self.target.keep else { return Ok(()) };
        let plan = |snapshot: &Snapshot| plan::retention::pruning(snapshot, &self.target, keep);
        if self.dry_run {
            self.pruning = plan(&self.snapshot)?;
            return Ok(());
        }
        let store = &options.store;
        store.sweep(None)?;
        self.snapshot.attachments = Ok(store.attachments()?);
        let unneeded = plan(&self.snapshot)?.removed_generations;
        let _locks = observe::shut_out_calls(store, &unneeded, &mut self.snapshot)?;

        let pruning = plan(&self.snapshot)?;
        apply::apply(options, workspace, &diff::removals(&pruning), &mut self.target.remarks)?;
        report::log_pruning(store.dir(), &pruning);
        self.pruning = pruning;
        Ok(())
    }
}
