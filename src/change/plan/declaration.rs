//! `apply`: pins the names of a declaration, and gives back the names that have left it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use sha2::{Digest as _, Sha256};

use super::adoption::{self, Claimed};
use super::timeline::{self, Claim};
use super::{Target, bundles, following, takeover};
use crate::change::Import;
use crate::change::snapshot::{Offer, Snapshot};
use crate::names::{Digest, PluginName};
use crate::source::Skipped;
use crate::store::{Declared, Pin, State, Table};
use crate::{catalog, k3s, text};

pub fn apply(
    snapshot: &Snapshot,
    target: &mut Target,
    imports: &[Import],
    require_plugins: bool,
) -> Result<()> {
    let items = Vec::from_iter(imports.iter().zip(&snapshot.offers));
    // For each name, the last item that has it.
    let mut winners = BTreeMap::new();
    for (index, (import, offer)) in items.iter().enumerate() {
        let names = declarable(target, import, offer).map_err(|error| import.blame(error))?;
        winners.extend(names.into_iter().map(|name| (name, index)));
    }
    if items.is_empty() && !target.timeline.state.is_managed() {
        return takeover::found_no_plugins(snapshot, target, require_plugins);
    }

    let content = content(&items);
    let declared = target.timeline.state.declared.as_ref();
    let is_new = declared.map_or(!items.is_empty(), |declared| declared.content != content);
    if is_new {
        adoption::adopt(snapshot, target, &Claimed::required(winners.keys().copied()))?;
    }
    if snapshot.store.state.is_managed() {
        following::sync(snapshot, target)?;
    }
    if !is_new {
        warn_of_hold(target);
        return Ok(());
    }

    let mut rows = Table::new();
    for index in BTreeSet::from_iter(winners.values().copied()) {
        let (import, offer) = items[index];
        let Claim { bundle, builds } =
            bundles::add(snapshot, target, offer).map_err(|error| import.blame(error))?;
        let won = builds.iter().filter(|(name, _)| winners.get(name) == Some(&index));
        rows.extend(won.map(|(name, build)| (name.clone(), timeline::row(name, &bundle, build))));
    }
    switch(target, content, rows);
    Ok(())
}

/// Makes the one switch that pins `rows`, and gives every name that has left what it would have had.
fn switch(target: &mut Target, content: Digest, rows: Table) {
    let timeline = &mut target.timeline;
    let mut earlier = BTreeMap::new();
    if let Some(declared) = &timeline.state.declared {
        let pins = declared.pinned.iter().chain(declared.brought_back(&timeline.table));
        earlier.extend(pins.map(|(name, pin)| (name.clone(), pin.clone())));
    }

    let bundles = BTreeSet::from_iter(rows.values().map(|row| &row.bundle));
    let command = format!("apply {}", text::list(bundles));
    let (mut table, mut pinned) = (timeline.table.clone(), BTreeMap::new());
    for (name, row) in rows {
        let replaced = table.insert(name.clone(), row.clone());
        let otherwise = earlier.remove(&name).map_or(replaced, |pin| pin.otherwise);
        pinned.insert(name, Pin { row, otherwise });
    }
    let mut dropped = earlier;
    for (name, pin) in &dropped {
        match &pin.otherwise {
            Some(row) => table.insert(name.clone(), row.clone()),
            None => table.remove(name),
        };
    }
    dropped.retain(|name, pin| !pin.is_met(name, &table));
    timeline.declare(command, Declared { content, pinned, dropped }, table);
}

/// The names of an offer that can be pinned.
///
/// A plugin that somebody else keeps up to date is refused, unless it only came along with others
/// of its family, as dhcp does with the reference plugins.
fn declarable<'a>(
    target: &mut Target,
    import: &Import,
    offer: &'a Offer,
) -> Result<Vec<&'a PluginName>> {
    target.remarks.skipped.extend(offer.skipped.iter().cloned());
    let family = |name: &PluginName| catalog::get(name.as_str())?.family.as_ref();
    let names = Vec::from_iter(offer.builds.keys().filter(|name| obstacle(name).is_none()));
    for (name, reason) in offer.builds.keys().filter_map(|name| Some((name, obstacle(name)?))) {
        let has_family =
            family(name).is_some() && names.iter().any(|it| family(it) == family(name));
        if !has_family || import.only.contains(name) {
            bail!(
                "{name} cannot be declared: {reason}; leave it to its own installer, and name the \
                 other plugins with `only`"
            );
        }
        target.remarks.skipped.push(Skipped { name: name.to_string(), reason });
    }
    Ok(names)
}

fn obstacle(name: &PluginName) -> Option<String> {
    if catalog::is_watched(name.as_str()) {
        return Some("its installer watches it, and would copy it back".into());
    }
    let daemon = catalog::get(name.as_str())?.daemon.as_ref()?;
    Some(format!("it must match the version of its daemon ({daemon})"))
}

/// A hash that changes with an item's keys and with its source's builds. It does not change with
/// comments, with the layout, or with the directory that the files are in.
fn content(items: &[(&Import, &Offer)]) -> Digest {
    let mut hasher = Sha256::new();
    for (Import { only, all, sha256, .. }, offer) in items {
        let label = &offer.label;
        hasher.update(format!("{label} {all} {} {}\n", text::list(sha256), text::list(only)));
        for (name, build) in &offer.builds {
            hasher.update(format!("{name} {}\n", build.digest));
        }
    }
    Digest::of(hasher)
}

fn warn_of_hold(Target { timeline, remarks, .. }: &mut Target) {
    let held = timeline.state.declared.iter().flat_map(|declared| declared.held(&timeline.table));
    if let held @ [_, ..] = &Vec::from_iter(held)[..] {
        remarks.warn(format!(
            "this node is held: a command here changed {}, and `apply` leaves that until the \
             declaration changes",
            text::list(held)
        ));
    }
}

/// Notes that an installer or `install` has brought these names' builds. If a declaration once had
/// the same builds, they are no longer its leftovers, and so are no hold.
pub fn disown<'a>(target: &mut Target, names: impl IntoIterator<Item = &'a PluginName>) {
    if let Some(declared) = &mut target.timeline.state.declared {
        names.into_iter().for_each(|name| drop(declared.dropped.remove(name)));
    }
}

/// Keeps the files that an installer wrote over declared names as a waiting bundle. A name that
/// had no build before it was declared gets the latest such file when it leaves the declaration.
pub fn shelve(target: &mut Target, Claim { bundle, builds }: &Claim) {
    let State { declared, waiting, .. } = &mut target.timeline.state;
    for (name, pin) in declared.iter_mut().flat_map(|declared| &mut declared.pinned) {
        let had_none = pin.otherwise.as_ref().is_none_or(|row| waiting.contains(&row.bundle));
        if let Some(build) = builds.get(name).filter(|_| had_none) {
            pin.otherwise = Some(timeline::row(name, bundle, build));
        }
    }
    let names = text::list(builds.keys());
    target
        .remarks
        .note(format!("the file over the declared {names} is kept as {bundle}, and not used"));
    target.timeline.shelve(format!("keep {bundle}, written over the declared {names}"), bundle);
}

/// Keeps a k3s release off the declared names. It is what they go back to instead.
pub fn pass_over(target: &mut Target, release: &mut Claim) {
    let timeline = &mut target.timeline;
    let Some(Declared { pinned, dropped, .. }) = &mut timeline.state.declared else { return };
    for (name, pin) in pinned.iter_mut().chain(dropped) {
        let is_k3s = pin.otherwise.as_ref().is_none_or(|row| row.bundle.name() == k3s::BUNDLE);
        if let Some(build) = release.builds.get(name).filter(|_| is_k3s) {
            pin.otherwise = Some(timeline::row(name, &release.bundle, build));
        }
    }
    release
        .builds
        .retain(|name, _| !pinned.get(name).is_some_and(|it| it.is_met(name, &timeline.table)));
}
