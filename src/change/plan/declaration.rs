//! `apply`: makes the declared layer what the declaration says, once for each change of that.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use sha2::{Digest as _, Sha256};

use super::arrivals::catch_up;
use super::inputs::Inputs;
use super::{bundles, operator};
use crate::change::target::Target;
use crate::names::{Digest, PluginName};
use crate::source::{Import, Offer, Skipped};
use crate::store::{OfferedDeclaration, Origin, Table};
use crate::{catalog, text};

pub fn apply(
    inputs: Inputs,
    target: &mut Target,
    imports: &[Import],
    require_plugins: bool,
) -> Result<()> {
    let items = Vec::from_iter(imports.iter().zip(&inputs.snapshot.offers));
    // For each name, the last item that has it.
    let mut winners = BTreeMap::new();
    for (index, (import, offer)) in items.iter().enumerate() {
        let names = declarable(import, offer, target).map_err(|error| import.blame(error))?;
        winners.extend(names.into_iter().map(|name| (name.clone(), index)));
    }
    let (content, earlier) = (content(&items), target.state.offered.declaration.as_ref());
    if earlier.map_or(items.is_empty(), |earlier| earlier.content == content) {
        operator::bare_install(inputs, target, &BTreeSet::new(), false, require_plugins)?;
        if let held @ [_, ..] = &Vec::from_iter(target.state.held(&target.layers))[..] {
            target.remarks.warn(format!(
                "this node is held: a command here changed {}, and `apply` leaves that until the \
                 declaration changes",
                text::list(held)
            ));
        }
        return Ok(());
    }
    catch_up(inputs, target, &winners.keys().cloned().collect())?;

    let mut rows = Table::new();
    for index in BTreeSet::from_iter(winners.values().copied()) {
        let (import, offer) = items[index];
        let (_, offered) =
            bundles::add(inputs.snapshot, target, offer).map_err(|error| import.blame(error))?;
        rows.extend(offered.into_iter().filter(|(name, _)| winners.get(name) == Some(&index)));
    }
    target.layers.retain(|wish| wish.origin != Origin::Declaration);
    for (name, row) in &rows {
        target.state.standings.pardon(name, &row.build.digest);
        target.layers.edit(name, |stack| stack.put(Origin::Declaration, row.clone()));
    }
    let bundles = BTreeSet::from_iter(rows.values().map(|row| &row.bundle));
    let command = format!("apply {}", text::list(bundles));
    target.state.offered.declaration = Some(OfferedDeclaration { content, rows });
    if !target.commit(command.clone()) {
        target.log(command);
    }
    Ok(())
}

/// The names of an offer that can be pinned.
///
/// A plugin that somebody else keeps up to date is refused, unless it only came along with others
/// of its family, as dhcp does with the reference plugins.
fn declarable<'a>(
    import: &Import,
    offer: &'a Offer,
    target: &mut Target,
) -> Result<Vec<&'a PluginName>> {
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
