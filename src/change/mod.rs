//! The one path of every change: observe, plan, inspect, check, diff, apply.
//!
//! `docs/architecture.md` follows a change through these steps, and says where a new kind of
//! request goes.

mod apply;
mod check;
mod diff;
mod inspect;
mod observe;
mod plan;
pub mod report;
mod request;
mod retention;
mod rulings;
mod snapshot;
mod target;
#[cfg(test)]
mod tests;
mod workspace;

use anyhow::Result;

pub use self::apply::Unfinished;
use self::check::Checker;
pub use self::check::FailedTrial;
use self::inspect::Inventory;
pub use self::report::Change;
pub use self::request::{Chosen, Options, Removal, Request, Tracing, Trigger, Verdict};
pub use self::retention::{KEEP, Pruning};
use self::rulings::Rulings;
use self::snapshot::Snapshot;
use self::target::Target;
use self::workspace::Workspace;
use crate::store::disk;

pub fn run(options: &Options, request: &Request) -> Result<Change> {
    let mut workspace = Workspace::open(options, request)?;
    let mut snapshot = observe::snapshot(options, request, &mut workspace)?;

    // A k3s release that cannot even be planned must not block a repair.
    if matches!(snapshot.k3s.upgrade, Some(Ok(_)))
        && let Err(error) = plan::target(&snapshot, request, &Rulings::default())
    {
        snapshot.k3s.upgrade = Some(Err(disk::explain(&error)));
    }
    let (target, inventory, rulings) = decide(options, request, &mut workspace, &snapshot)?;

    let ops = diff::ops(&snapshot, &target, &inventory);
    let (pruning, dry_run) = (Pruning::default(), options.dry_run);
    let mut change = Change { snapshot, target, inventory, rulings, ops, pruning, dry_run };
    if !dry_run {
        change.target.remarks.warnings.extend(apply::apply(options, &workspace, &change.ops)?);
        report::log(&change);
    }
    match prune(options, &workspace, &mut change) {
        Err(error) if !matches!(request, Request::Prune { .. }) => {
            change.target.remarks.warn(format!("could not prune: {error:#}"));
        }
        pruned => pruned?,
    }
    Ok(change)
}

/// Plans and checks. A build that came by itself and fails does not stop the change: that is
/// planned again without it. Each round rules at least one build out, so this ends.
fn decide(
    options: &Options,
    request: &Request,
    workspace: &mut Workspace,
    snapshot: &Snapshot,
) -> Result<(Target, Inventory, Rulings)> {
    let mut rulings = Rulings::default();
    loop {
        let target = plan::target(snapshot, request, &rulings)?;
        let stage = &mut workspace.stage;
        let inventory = inspect::inspect(&options.store, request, stage, snapshot, &target)?;
        let checker = Checker { options, request, stage, snapshot, target: &target };
        if checker.check(&inventory, &mut rulings)? {
            // The same plan, with the standings that the checks gave.
            return Ok((plan::target(snapshot, request, &rulings)?, inventory, rulings));
        }
    }
}

/// Removes what no rule keeps. This comes after the switch, with a fresh look at the attachments,
/// because pods went on starting on the old generation until then.
fn prune(options: &Options, workspace: &Workspace, change: &mut Change) -> Result<()> {
    let (Change { snapshot, target, pruning, .. }, store) = (change, &options.store);
    let Some(keep) = target.keep else { return Ok(()) };
    if options.dry_run {
        *pruning = retention::pruning(snapshot, target, keep)?;
        return Ok(());
    }
    store.sweep(None)?;
    (snapshot.attachments, snapshot.attachments_error) = (store.attachments()?, None);
    let unneeded = retention::pruning(snapshot, target, keep)?.removed_generations;
    let _locks = observe::shut_out_calls(store, &unneeded, snapshot)?;

    let planned = retention::pruning(snapshot, target, keep)?;
    apply::apply(options, workspace, &diff::removals(&planned))?;
    report::log_pruning(store.dir(), &planned);
    *pruning = planned;
    Ok(())
}
