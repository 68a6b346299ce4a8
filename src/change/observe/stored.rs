//! Observes the store: its state, generations and bundles, and the health of its builds.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use cni_shim_entry::layout::ATTACHMENTS;

use crate::change::snapshot::{Snapshot, Stored};
use crate::change::{Options, Request};
use crate::names::PluginName;
use crate::source::{Source, Stage};
use crate::store::{BUILD_FILE, Build, Depth, Store, Table};

pub fn read(store: &Store, request: &Request) -> Result<Stored> {
    let (state, state_damage) = store.read_state()?;
    let mut stored = Stored {
        exists: store.exists(),
        is_prepared: store.is_prepared(),
        has_records: store.path(ATTACHMENTS).is_dir(),
        meta_table: store.table_used_mark().exists(),
        state,
        state_damage,
        ..Stored::default()
    };
    for number in store.generations()? {
        let is_checked = Some(number) == stored.state.active
            || Some(number) <= stored.state.last && !request.is_on_call();
        let (manifest, damage) = match store.manifest(number) {
            Ok(manifest) if is_checked && !store.is_table_intact(&manifest) => {
                (Ok(manifest), Some("table"))
            }
            Ok(manifest) => (Ok(manifest), None),
            Err(_) => (store.manifest_or_salvage(number), Some("manifest")),
        };
        stored.mendable.extend(damage.filter(|_| manifest.is_ok()).map(|file| (number, file)));
        stored.generations.insert(number, manifest.map_err(|error| format!("{error:#}")));
    }
    for id in store.bundle_ids()? {
        if store.bundle_used_mark(&id).exists() {
            stored.meta_bundles.insert(id.clone());
        }
        match store.bundle(&id) {
            Ok(bundle) => drop(stored.bundles.insert(id, bundle)),
            Err(_) if store.is_bundle_damaged(&id) => drop(stored.damaged_bundles.insert(id)),
            Err(_) => drop(stored.unfinished_bundles.insert(id)),
        }
    }
    for digest in store.digests()? {
        stored.builds.insert(digest.clone(), store.build_size(&digest).unwrap_or(0));
    }
    Ok(stored)
}

/// Checks the builds that the request may need, and stages a copy of each that is unusable.
pub fn check_builds(
    options: &Options,
    request: &Request,
    stage: &mut Stage,
    snapshot: &mut Snapshot,
) {
    let (store, active) = (&options.store, snapshot.store.table().ok());
    let is_hashing_all = request.is_thorough() || matches!(request, Request::Uninstall);
    let (mut intact, mut unusable) = (BTreeSet::new(), BTreeMap::new());
    for (name, build) in builds_concerned(request, snapshot) {
        // A build that is already serving is only looked at as an entry would, which is quick.
        let is_serving =
            active.and_then(|table| table.get(name)).map(|row| &row.build) == Some(build);
        let is_hash_due = is_hashing_all || !is_serving || stage.file(&build.digest).is_some();
        let is_hashed = is_hash_due && !intact.contains(&build.digest);
        let depth = if is_hashed { options.depth } else { Depth::Size };
        match store.check_build(name, build, depth) {
            Ok(()) => intact.extend(is_hashed.then_some(&build.digest)),
            Err(damage) => {
                let key = (build.digest.clone(), name.clone());
                if unusable.insert(key, damage.to_string()).is_none() {
                    stage_copy(store, request, stage, &snapshot.store, name, build);
                }
            }
        }
    }
    snapshot.store.unusable = unusable;
}

fn builds_concerned<'a>(
    request: &Request,
    snapshot: &'a Snapshot,
) -> Vec<(&'a PluginName, &'a Build)> {
    let Snapshot { store: stored, k3s, .. } = snapshot;
    let rows = |table: &'a Table| table.iter().map(|(name, row)| (name, &row.build));
    let adopted = stored.state.adopted.iter().map(|(name, adoption)| (name, &adoption.row.build));

    let mut builds = Vec::from_iter(stored.table().into_iter().flat_map(rows));
    builds.extend(snapshot.occupants.iter().filter_map(|(name, it)| Some((name, it.build()?))));
    builds.extend(snapshot.offers.iter().flat_map(|offer| &offer.builds));
    if let Some(k3s) = k3s {
        let offers = k3s.linked.values().chain(k3s.upgrade.iter().flatten());
        builds.extend(offers.flat_map(|offer| &offer.builds));
        let stranded = k3s.stranded.iter().flat_map(|(_, plugins)| plugins);
        builds.extend(stranded.map(|(name, plugin)| (name, &plugin.build)));
    }
    match request {
        Request::Use { bundle, .. } => {
            builds.extend(stored.bundles.get(bundle).into_iter().flat_map(|it| &it.builds));
        }
        Request::Rollback(named) => {
            let goal = stored.rollback_goal(*named).and_then(|goal| stored.manifest(goal).ok());
            builds.extend(goal.into_iter().flat_map(|goal| rows(&goal.table)).chain(adopted));
        }
        request if request.is_thorough() => {
            builds.extend(stored.bundles.values().flat_map(|bundle| &bundle.builds));
            let manifests = stored.retained().filter_map(|number| stored.manifest(number).ok());
            let orphans = manifests.flat_map(|manifest| &manifest.table);
            let orphans = orphans.filter(|(_, row)| !stored.bundles.contains_key(&row.bundle));
            builds.extend(orphans.map(|(name, row)| (name, &row.build)));
        }
        _ => {}
    }
    builds
}

/// Stages a build from wherever its content still is.
fn stage_copy(
    store: &Store,
    request: &Request,
    stage: &mut Stage,
    stored: &Stored,
    name: &PluginName,
    build: &Build,
) {
    let is_staged = |stage: &Stage| stage.file(&build.digest).is_some();
    if !is_staged(stage) {
        // Only its link or its mode may be wrong.
        let _ = stage.add_file(&store.build_dir(&build.digest).join(BUILD_FILE));
    }
    for bundle in stored.bundles.values().filter(|_| !request.is_on_call()) {
        if !is_staged(stage) && bundle.builds.get(name).is_some_and(|it| it.digest == build.digest)
        {
            let _ = Source::open(bundle.source.as_ref()).and_then(|it| it.restage(stage, name));
        }
    }
}
