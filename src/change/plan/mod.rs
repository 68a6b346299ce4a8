//! Decides what a request leads to. Nothing here touches the disk.
//!
//! Every request that can make a generation first acts on what has come by itself since the last
//! change, in [`arrivals`], and then makes its own edit of the layers.

mod adoption;
mod arrivals;
mod bundles;
mod declaration;
mod following;
mod inputs;
mod operator;
mod repair;
mod rollback;
mod settings;
mod uninstall;
mod verdicts;

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use self::inputs::Inputs;
use super::request::Request;
use super::rulings::Rulings;
use super::snapshot::Snapshot;
use super::target::{Author, StoreFate, Target};
use crate::source::NAMES_MAX;

pub fn target(snapshot: &Snapshot, request: &Request, rulings: &Rulings) -> Result<Target> {
    let mut planned = unchanged(snapshot, request)?;
    let (inputs, target) = (Inputs { snapshot, request, rulings }, &mut planned);
    for ((name, digest), standing) in &rulings.standings {
        target.state.standings.set(name, digest, standing.clone());
    }
    if let Request::TakeOver { follow: Some(follow), .. }
    | Request::Install { follow: Some(follow), .. } = request
    {
        target.state.no_follow = !follow;
    }
    if let Some(heal) = request.heal() {
        target.state.no_heal = !heal;
    }
    match request {
        Request::TakeOver { only, all, require_plugins, .. } => {
            operator::bare_install(inputs, target, only, *all, *require_plugins)?;
        }
        Request::Install { activate, .. } => operator::install(inputs, target, *activate)?,
        Request::Apply { imports, require_plugins, .. } => {
            declaration::apply(inputs, target, imports, *require_plugins)?;
        }
        Request::Use { bundle, only } => operator::use_bundle(inputs, target, bundle, only)?,
        Request::Rollback { generation, only } => {
            rollback::rollback(inputs, target, *generation, only)?;
        }
        Request::Sync(_) if !target.state.is_managed() => {
            let dir = snapshot.dir.display();
            target.remarks.note(format!("{dir} is not managed; `cni-shim install` takes it over"));
        }
        Request::Sync(_) => arrivals::catch_up(inputs, target, &BTreeSet::new())?,
        Request::Adopt(names) => operator::adopt(inputs, target, names)?,
        Request::Remove(removal) => operator::remove(inputs, target, removal)?,
        Request::Prune { keep } => {
            (target.keep, target.is_pruning_asked) = (Some(*keep), true);
            if snapshot.is_disk_full {
                let warning = "the disk was too full to adopt or repair; run `cni-shim sync`";
                target.remarks.warn(warning);
                return Ok(planned);
            }
            arrivals::catch_up(inputs, target, &BTreeSet::new())?;
        }
        Request::Trace(tracing) => settings::trace(snapshot, target, *tracing)?,
        Request::Judge(verdicts) => {
            verdicts::judge(inputs, target, verdicts)?;
            // A proof alone writes the state, and leaves all else to heal.
            if target.switches.is_empty()
                && target.state.is_managed()
                && !snapshot.store.needs_migration
            {
                return Ok(Target { store: StoreFate::Sound, ..planned });
            }
        }
        Request::Release(pods) => {
            return settings::release(snapshot, target, pods).map(|()| planned);
        }
        Request::Uninstall => return uninstall::uninstall(snapshot, target).map(|()| planned),
    }
    if !target.state.is_managed() {
        return Ok(Target { keep: None, ..planned });
    }
    let names = target.layers.names().count();
    ensure!(
        names <= NAMES_MAX,
        "the table would have {names} names, and the limit is {NAMES_MAX}; remove some, or use \
         --only"
    );
    repair::complete(snapshot, request, target)?;
    Ok(planned)
}

fn unchanged(snapshot: &Snapshot, request: &Request) -> Result<Target> {
    let stored = &snapshot.store;
    let active = match (stored.active(), request) {
        // The way out of a lost generation is to name another.
        (Err(_), Request::Rollback { generation: named @ Some(_), .. })
            if *named != stored.state.active =>
        {
            None
        }
        (active, _) => active?.cloned(),
    };
    let layers = active.as_ref().map(|active| active.layers.clone()).unwrap_or_default();
    let mut target = Target {
        state: stored.state.clone(),
        baseline: layers.resolve(),
        layers,
        active,
        bundles: stored.bundles.clone(),
        author: Author { now: snapshot.now, user: snapshot.user.clone(), ..Author::default() },
        ..Target::default()
    };
    target.remarks.warnings = snapshot.warnings.clone();
    target.remarks.skipped = snapshot.offers.iter().flat_map(|it| it.skipped.clone()).collect();
    if let Some(earlier) = &stored.moved_from {
        let earlier = earlier.dir().display();
        target.state.moves += 1;
        target.remarks.note(format!("k3s no longer uses {earlier}, so its store is copied here"));
        target.log(format!("move from {earlier}"));
    }
    Ok(target)
}
