//! `remove`: takes a plugin out of the table, or a bundle out of use.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use super::Target;
use super::adoption::{self, Claimed};
use crate::change::Removal;
use crate::change::snapshot::Snapshot;
use crate::names::BundleId;
use crate::text;

pub fn remove(snapshot: &Snapshot, target: &mut Target, removal: &Removal) -> Result<()> {
    adoption::adopt(snapshot, target, &Claimed::none())?;
    let ids = target.bundles.keys().chain(&snapshot.store.damaged_bundles);
    let (mut names, mut bundles) = (BTreeSet::new(), BTreeSet::new());
    match removal {
        Removal::Bundle(wanted) => bundles.extend(ids.filter(|id| *id == wanted).cloned()),
        Removal::Name(name) => {
            let namesakes = ids.filter(|id| id.name() == name.as_str()).cloned();
            let is_plugin = target.timeline.table.contains_key(name)
                || target.bundles.values().any(|bundle| bundle.builds.contains_key(name));
            if is_plugin {
                names.insert(name.clone());
                for id in namesakes.filter(|id| target.timeline.state.waiting.contains(id)) {
                    target.remarks.fell_short = true;
                    target.remarks.note(format!(
                        "the bundle {id} still waits to be activated; `cni-shim remove {id}` \
                         removes it"
                    ));
                }
            } else {
                bundles.extend(namesakes);
            }
        }
    }
    let command = format!("remove {removal}");
    if names.is_empty() && bundles.is_empty() && !snapshot.store.has_logged(&command) {
        let plugins = text::list(target.timeline.table.keys());
        bail!("{}; the plugins are: {plugins}", target.no_such_bundle(snapshot, removal));
    }

    for id in &bundles {
        target.remarks.warnings.extend(meta_plugin_use(snapshot, id));
    }
    let before = target.timeline.state.clone();
    target.timeline.remove(command.clone(), &names, &bundles);
    if target.timeline.state == before && !snapshot.store.meta_bundles.is_disjoint(&bundles) {
        target.timeline.log(command);
    }
    target.removed_bundles = bundles;
    Ok(())
}

/// What removing a bundle means for the networks that run it through the meta-plugin form.
fn meta_plugin_use(snapshot: &Snapshot, id: &BundleId) -> Option<String> {
    let mut needs = snapshot.configurations.needs.iter();
    match needs
        .find(|need| need.bundle.as_ref().and_then(|it| it.parse().ok()).as_ref() == Some(id))
    {
        Some(need) => {
            Some(format!("{id} stays in the store while {} names it", need.file.display()))
        }
        None => snapshot.store.meta_bundles.contains(id).then(|| {
            format!(
                "the meta-plugin form has run {id}; see that no NetworkAttachmentDefinition still \
                 names it"
            )
        }),
    }
}
