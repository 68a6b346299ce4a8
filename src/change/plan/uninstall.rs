//! `uninstall`: each entry becomes what it stands for, and the store goes. What runs stays the same.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::change::snapshot::{Occupant, Snapshot};
use crate::change::target::{DesiredFile, StoreFate, Target};
use crate::names::Generation;
use crate::source::foreign::Verdict;
use crate::store::Table;
use crate::{catalog, k3s, text};

pub fn uninstall(snapshot: &Snapshot, target: &mut Target) -> Result<()> {
    if !snapshot.store.exists {
        return Ok(());
    }
    target.store = StoreFate::Removed;
    let entries = snapshot.occupants.iter().filter(|(_, occupant)| occupant.is_own_entry());
    target.files.extend(entries.map(|(name, _)| (name.clone(), DesiredFile::Nothing)));

    let table = &snapshot.store.table()?;
    for (name, row) in table {
        let file = match (snapshot.occupant(name), snapshot.originals.get(name)) {
            (Occupant::File(file), ..) => {
                target.objections.extend(match &file.verdict {
                    Verdict::Plugin(_) | Verdict::Unsavable(_) | Verdict::NotAsked => None,
                    Verdict::Broken(_) => {
                        Some(format!("{name} would stay a broken file; run `cni-shim sync`"))
                    }
                    verdict => Some(format!("{name} would stay as it is, and {verdict}")),
                });
                continue;
            }
            (Occupant::Directory | Occupant::K3sLink(_), ..) => continue,
            (Occupant::Nothing, ..) if catalog::is_watched(name.as_str()) => continue,
            (_, Some(original)) => DesiredFile::Link(original.clone()),
            (_, None) => DesiredFile::Copy(row.clone()),
        };
        target.files.insert(name.clone(), file);
    }
    for kept in snapshot.store.displaced.iter().map(|path| path.display()) {
        target.remarks.warn(format!("{kept} was no working plugin; delete it if it is of no use"));
    }
    target.remarks.warnings.extend(older_links(snapshot, target));
    target.objections.extend(dependent_pods(snapshot, table)?);
    target.objections.extend(meta_plugin_use(snapshot));
    Ok(())
}

/// After a rollback, or before an upgrade is followed, the links do not lead to k3s's latest.
fn older_links(snapshot: &Snapshot, target: &Target) -> Option<String> {
    let bin = &snapshot.k3s.release.as_ref()?.bin;
    let is_older = |it: &DesiredFile| matches!(it, DesiredFile::Link(to) if to.ends_with(k3s::MULTICALL) && !to.starts_with(bin));
    let names =
        Vec::from_iter(target.files.iter().filter(|(_, it)| is_older(it)).map(|(name, _)| name));
    (!names.is_empty()).then(|| {
        format!(
            "{} will lead to an earlier k3s release than the current one until k3s's next \
             upgrade; do not delete that release's directory before then",
            text::list(names)
        )
    })
}

/// The pods that were set up by a build other than the one that would remain.
fn dependent_pods(snapshot: &Snapshot, table: &Table) -> Result<Vec<String>> {
    let mut holders = BTreeMap::<Generation, BTreeSet<&str>>::new();
    for attachment in snapshot.attachments()?.iter().filter(|it| it.is_live()) {
        for generation in attachment.generations() {
            holders.entry(generation).or_default().insert(attachment.owner());
        }
    }
    let objection = |(number, pods): (Generation, BTreeSet<&str>)| {
        let held = snapshot.store.manifest(number).ok()?.layers.resolve();
        let lost = held.iter().filter(|(name, row)| {
            table
                .get(name)
                .is_none_or(|it| !it.matches_daemon && it.build.digest != row.build.digest)
        });
        let bundles = BTreeSet::from_iter(lost.map(|(_, row)| &row.bundle));
        (!bundles.is_empty()).then(|| {
            format!(
                "these pods need {} of generation {number} for their DEL: {}; delete them, or run \
                 `cni-shim attachments release --generation {number}`",
                text::list(bundles),
                text::list(pods)
            )
        })
    };
    Ok(holders.into_iter().filter_map(objection).collect())
}

fn meta_plugin_use(snapshot: &Snapshot) -> Vec<String> {
    let needs = snapshot.configurations.needs.iter().filter(|need| need.is_meta);
    let files = BTreeSet::from_iter(needs.map(|need| &need.file)).into_iter().map(|file| {
        format!("{} has the type cni-shim; give it its plugin's own type first", file.display())
    });
    // NetworkAttachmentDefinitions cannot be read from here, so any use of the form may be by one.
    let has_run = snapshot.store.meta_table || !snapshot.store.meta_bundles.is_empty();
    let definitions = "the meta-plugin form has set pods up; use --force once no \
                       NetworkAttachmentDefinition has the type cni-shim, and the pods that had \
                       one are gone";
    files.chain(has_run.then(|| definitions.into())).collect()
}
