//! Makes verified builds a bundle. A label never names two different contents.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};

use super::Target;
use super::timeline::Claim;
use crate::change::snapshot::{Extent, Loose, Offer, Snapshot};
use crate::names::{BundleId, PluginName};
use crate::source::label;
use crate::store::{Builds, Bundle};

/// Adds an offer to the store. If a label that was derived already names other content, the
/// content's hash is added to it.
pub fn add(snapshot: &Snapshot, target: &mut Target, offer: &Offer) -> Result<Claim> {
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
    target.timeline.sources.insert(id.clone(), digest);
    let mut builds = offer.builds.clone();
    for (name, build) in &mut builds {
        // The first answer to VERSION stands, so that a repeated install changes nothing.
        *build = bundle.builds.entry(name.clone()).or_insert_with(|| build.clone()).clone();
        target.builds.insert((build.digest.clone(), name.clone()));
    }
    Ok(Claim { bundle: id, builds })
}

/// Adds loose files from the directory `source`, sorted into bundles.
pub fn add_loose(
    snapshot: &Snapshot,
    target: &mut Target,
    source: &Path,
    files: BTreeMap<PluginName, Loose>,
) -> Result<Vec<Claim>> {
    let files = files.into_iter().map(|(name, Loose { build, version })| (name, build, version));
    let offer = |(label, builds): (BundleId, Builds)| Offer {
        label,
        is_label_given: false,
        source: source.to_string_lossy().into(),
        archive: None,
        builds,
        extent: Extent::Whole,
        skipped: Vec::new(),
    };
    label::group(files)?.into_iter().map(|group| add(snapshot, target, &offer(group))).collect()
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
