//! Observes the store: its state, generations and bundles.

use anyhow::Result;
use cni_shim_entry::layout::ATTACHMENTS;

use crate::change::snapshot::Stored;
use crate::store::Store;

/// The contents are those of `moved_from`, if k3s has left that store for `own`.
pub fn read(own: &Store, moved_from: Option<Store>) -> Result<Stored> {
    let store = moved_from.as_ref().unwrap_or(own);
    let (state, damage) = store.read_state()?;
    let is_copy_stale = !store.needs_migration() && !store.is_state_copied();
    let mut stored = Stored {
        exists: own.exists(),
        is_prepared: own.is_prepared(),
        needs_migration: own.needs_migration(),
        has_records: own.path(ATTACHMENTS).is_dir(),
        displaced: own.displaced_after_removal(),
        meta_table: store.table_used_mark().exists(),
        state,
        state_damage: damage.or(is_copy_stale.then_some("its copy is damaged or out of date")),
        ..Stored::default()
    };
    for number in store.generations()? {
        let (manifest, damage) = match store.manifest(number) {
            Ok(manifest) if !store.is_table_intact(&manifest) => (Ok(manifest), Some("table")),
            Ok(manifest) => (Ok(manifest), None),
            Err(error) => (store.salvage(number, &stored.state).ok_or(error), Some("manifest")),
        };
        let is_mendable = manifest.is_ok() && Some(number) <= stored.state.last;
        stored.mendable.extend(damage.filter(|_| is_mendable).map(|file| (number, file)));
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
    for digest in own.digests()? {
        stored.builds.insert(digest.clone(), own.build_size(&digest).unwrap_or(0));
    }
    Ok(Stored { moved_from, ..stored })
}
