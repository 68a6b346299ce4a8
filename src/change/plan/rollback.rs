//! `rollback`: brings an earlier generation's layers back.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use super::arrivals::catch_up;
use super::following;
use super::inputs::Inputs;
use crate::change::snapshot::{Snapshot, Stored};
use crate::change::target::{Target, digest_in};
use crate::names::{Generation, PluginName};
use crate::store::{Judge, Layers, Manifest, Origin, Standing};
use crate::{catalog, text};

/// `only` is empty for all names.
pub fn rollback(
    inputs: Inputs,
    target: &mut Target,
    named: Option<Generation>,
    only: &BTreeSet<PluginName>,
) -> Result<()> {
    let (snapshot, stored) = (inputs.snapshot, &inputs.snapshot.store);
    let active = stored.state.active.with_context(|| {
        let dir = snapshot.dir.display();
        format!("{dir} has no generation to roll back; run `cni-shim install` first")
    })?;
    let is_known = |name: &&_| stored.manifests().any(|it| it.layers.top(name).is_some());
    if let Some(name) = only.iter().find(|name| !is_known(name)) {
        bail!("there is no plugin {name}; the plugins are: {}", text::list(target.layers.names()));
    }
    let mut claimed = overwritten(snapshot, target);
    claimed.retain(|name| only.is_empty() || only.contains(name));
    let goal = match named {
        Some(number) => retained(stored, number)?,
        None if !claimed.is_empty() => stored.manifest(active)?,
        None => last_change(stored, target, only)?,
    };
    let mut command = format!("rollback {}", goal.number);
    if target.active.is_none() {
        // The active generation is lost, and adoption needs one to add to.
        target.layers = goal.layers.clone();
        target.activate(command.clone(), goal.clone());
    }
    claimed.extend(moved(&target.layers, &restored(target, goal, only)));
    catch_up(inputs, target, &claimed)?;

    let layers = restored(target, goal, only);
    let earlier = std::mem::replace(&mut target.layers, layers);
    judge(snapshot, target, &earlier, &claimed, goal.number <= active);
    let k3s = |layers: &Layers, name| {
        layers.stack(name).node.clone().filter(|wish| wish.origin == Origin::K3s)
    };
    if earlier.names().any(|name| k3s(&earlier, name) != k3s(&target.layers, name)) {
        following::pass_over(snapshot, target);
    }
    let is_in_scope = |name: &&PluginName| only.is_empty() || only.contains(*name);
    let added = target.layers.names().filter(|name| goal.layers.top(name).is_none());
    if let kept @ [_, ..] = &Vec::from_iter(added.filter(is_in_scope))[..] {
        let kept = text::list(kept);
        target
            .remarks
            .note(format!("kept {kept}: a rollback drops nothing that an installer added"));
    }

    let table = target.layers.resolve();
    if !only.is_empty() {
        command += &format!(" --only {}", text::list(only).replace(' ', ""));
        target.commit(command);
    } else if table == goal.layers.resolve() && target.state.active != Some(goal.number) {
        target.activate(command, goal.clone());
    } else if table == earlier.resolve() {
        target.commit(command);
    } else {
        // It stands in for the goal, so the next rollback goes one step further.
        target.advance(command, goal.parent);
    }
    Ok(())
}

/// The names at which an installer has written another file since the last change.
fn overwritten(snapshot: &Snapshot, target: &Target) -> BTreeSet<PluginName> {
    let files = snapshot.files().filter(|(name, file)| {
        let seen = target.state.offered.files.get(*name).filter(|it| it.bundle.is_none());
        let is_seen = file.is_script && seen.is_some_and(|it| it.sha256 == file.digest);
        let serving = digest_in(&target.baseline, name);
        serving.is_some() && serving != file.digest.as_ref() && !is_seen
    });
    files.map(|(name, _)| name.clone()).filter(|it| !catalog::is_watched(it.as_str())).collect()
}

fn retained(stored: &Stored, number: Generation) -> Result<&Manifest> {
    ensure!(
        stored.retained().any(|retained| retained == number),
        "generation {number} is not retained; name one that is: {}",
        text::list(stored.retained())
    );
    stored.manifest(number)
}

/// The nearest earlier generation that makes a difference, and brings back no build that has failed.
fn last_change<'a>(
    stored: &'a Stored,
    target: &Target,
    only: &BTreeSet<PluginName>,
) -> Result<&'a Manifest> {
    let mut goal = stored.active()?.context("there is no active generation")?;
    let active = goal.number;
    while let Some(parent) = goal.parent.filter(|parent| *parent < goal.number) {
        goal = retained(stored, parent)?;
        let table = restored(target, goal, only).resolve();
        // `--only` makes a generation whose parent has the builds that it has just rejected.
        let is_rejected = table.iter().any(|(name, row)| {
            let standing = target.state.standings.of(name, &row.build.digest);
            digest_in(&target.baseline, name) != Some(&row.build.digest)
                && (standing.fault().is_some() || standing.is_rejected() && !only.is_empty())
        });
        if table != target.baseline && !is_rejected {
            return Ok(goal);
        }
    }
    let names = if only.is_empty() { "its plugins".into() } else { text::list(only) };
    bail!(
        "no generation before {active} has other builds of {names}, so there is nothing to roll back to"
    )
}

/// The layers after a rollback to `goal`.
fn restored(target: &Target, goal: &Manifest, only: &BTreeSet<PluginName>) -> Layers {
    let (mut layers, state) = (target.layers.clone(), &target.state);
    let names = target.layers.names().chain(goal.layers.names());
    for name in names.filter(|name| only.is_empty() || only.contains(*name)) {
        let is_add_on = state.offered.files.get(name).is_some_and(|it| it.bundle.is_some());
        layers.edit(name, |stack| {
            match goal.layers.top(name) {
                None if is_add_on => stack.declared = None,
                _ => *stack = goal.layers.stack(name).clone(),
            }
            // A name that gets the very build which is declared is not held.
            let serving = stack.wishes().next().map(|wish| &wish.row);
            if let Some(declared) = state.declared(name).filter(|it| Some(*it) == serving) {
                stack.put(Origin::Declaration, declared.clone());
            }
        });
    }
    layers
}

fn moved(before: &Layers, after: &Layers) -> Vec<PluginName> {
    let (before, after) = (before.resolve(), after.resolve());
    let names = before.keys().chain(after.keys());
    names.filter(|name| digest_in(&before, name) != digest_in(&after, name)).cloned().collect()
}

/// Rejects the builds and the files that go, unless this rollback only takes back an earlier one.
fn judge(
    snapshot: &Snapshot,
    target: &mut Target,
    earlier: &Layers,
    claimed: &BTreeSet<PluginName>,
    is_backward: bool,
) {
    let standings = &mut target.state.standings;
    for name in claimed {
        let [went, came] = [earlier, &target.layers].map(|it| it.top(name));
        let [went, came] = [went, came].map(|wish| wish.map(|it| &it.row.build.digest));
        let is_return = came.is_some_and(|digest| standings.of(name, digest).is_rejected());
        came.inspect(|digest| standings.pardon(name, digest));
        // Only its installer knows which daemon runs, and so may bring the build back.
        if earlier
            .top(name)
            .is_some_and(|it| it.row.matches_daemon && it.origin == Origin::Installer)
        {
            continue;
        }
        let file = snapshot.occupant(name).file().and_then(|file| file.digest.as_ref());
        for digest in went.into_iter().chain(file).filter(|digest| Some(*digest) != came) {
            if is_backward && !is_return && !standings.of(name, digest).is_rejected() {
                let reason = "it was rolled back".into();
                standings.set(name, digest, Standing::Rejected { by: Judge::Rollback, reason });
            }
        }
    }
}
