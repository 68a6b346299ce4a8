//! Makes verified builds a bundle. A label never names two different contents.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::change::snapshot::Snapshot;
use crate::change::target::Target;
use crate::names::{BundleId, PluginName};
use crate::source::foreign::{File, Verdict};
use crate::source::{Extent, Offer, label};
use crate::store::{Builds, Bundle, Row, Table};

/// Adds an offer to the store. If a label that was derived already names other content, the
/// content's hash is added to it.
pub fn add(snapshot: &Snapshot, target: &mut Target, offer: &Offer) -> Result<(BundleId, Table)> {
    let fits = |id: &BundleId| target.bundles.get(id).is_none_or(|bundle| fits(bundle, offer));
    let mut id = offer.label.clone();
    if !offer.is_label_given {
        let version = format!("{}+{}", id.version(), label::content_hash(&offer.builds).short());
        let hashed = BundleId::new(id.name(), &version)?;
        if target.bundles.contains_key(&hashed) || !fits(&id) {
            id = hashed;
        }
    }
    ensure!(
        fits(&id),
        "{id} already names different content; give this one another version with --as"
    );

    let bundle = target.bundles.entry(id.clone()).or_insert_with(|| Bundle {
        id: id.clone(),
        source: offer.source.clone(),
        installed: snapshot.now,
        builds: Builds::new(),
        partial: offer.extent == Extent::Part,
    });
    if offer.extent != Extent::Part && std::mem::take(&mut bundle.partial) {
        bundle.source = offer.source.clone();
    }
    let digest = offer.archive.clone().unwrap_or_else(|| label::content_hash(&offer.builds));
    target.author.sources.insert(id.clone(), digest);
    let mut rows = Table::new();
    for (name, build) in &offer.builds {
        // The first answer to VERSION stands, so that a repeated install changes nothing.
        let build = bundle.builds.entry(name.clone()).or_insert_with(|| build.clone());
        rows.insert(name.clone(), Row::new(name, &id, build));
    }
    Ok((id, rows))
}

/// Gives a row to each of `files` that is a working plugin. Each comes with its directory. Those
/// that no bundle has yet are sorted into new ones.
pub fn add_files(
    snapshot: &Snapshot,
    target: &mut Target,
    files: Vec<(&Path, &PluginName, &File)>,
) -> Result<Table> {
    let (mut rows, mut new) = (Table::new(), BTreeMap::<_, Vec<_>>::new());
    for (dir, name, file) in files {
        let Verdict::Plugin(plugin) = &file.verdict else { continue };
        let offered = target.state.offered.files.get(name).and_then(|it| it.bundle.as_ref());
        let wished = target.layers.stack(name).wishes().map(|wish| &wish.row.bundle);
        let stored = offered.into_iter().chain(wished).find_map(|id| {
            let build = target.bundles.get(id)?.builds.get(name)?;
            (build.digest == plugin.build.digest).then(|| Row::new(name, id, build))
        });
        match stored {
            Some(row) => drop(rows.insert(name.clone(), row)),
            None => {
                let file = (name.clone(), plugin.build.clone(), plugin.version.clone());
                new.entry(dir).or_default().push(file);
            }
        }
    }
    for (dir, files) in new {
        for (label, builds) in label::group(files.into_iter())? {
            let offer = Offer::new(label, dir.to_string_lossy().into(), builds, Extent::Whole);
            rows.extend(add(snapshot, target, &offer)?.1);
        }
    }
    Ok(rows)
}

/// `rows` are a whole version of `bundle`. A name that it lacks keeps its last build, and is marked.
pub fn mark_carried(target: &mut Target, bundle: &BundleId, rows: &Table) {
    let lacking = target.layers.names().filter(|name| !rows.contains_key(*name));
    for name in Vec::from_iter(lacking.cloned()) {
        target.layers.edit(&name, |stack| {
            for wish in [&mut stack.local, &mut stack.node].into_iter().flatten() {
                if wish.row.bundle.name() == bundle.name() {
                    wish.row.carried = wish.row.bundle != *bundle;
                }
            }
        });
    }
}

/// Whether an offer can go into an existing bundle. The names that both have must have the same
/// builds. Other names must be from the same source, and either the bundle was only a part of that
/// source, or the user asked for more of it.
fn fits(bundle: &Bundle, offer: &Offer) -> bool {
    let is_same_source = bundle.source == offer.source;
    let is_rest = bundle.partial && (is_same_source || bundle.source.is_empty());
    offer.builds.iter().all(|(name, build)| match bundle.builds.get(name) {
        Some(stored) => stored.digest == build.digest,
        None => is_rest || offer.extent != Extent::Whole && is_same_source,
    })
}
