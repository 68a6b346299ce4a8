//! The node layer: k3s's release, and the files of packages that links led to.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};

use super::bundles;
use super::inputs::Inputs;
use crate::change::snapshot::{Occupant, Snapshot};
use crate::change::target::Target;
use crate::names::PluginName;
use crate::store::{OfferedFile, OfferedRelease, Origin, Row};
use crate::text;

/// Moves k3s's names to the release that it now runs.
pub fn k3s(Inputs { snapshot, request, rulings }: Inputs, target: &mut Target) -> Result<()> {
    let (Some(release), Some(upgrade)) = (&snapshot.k3s.release, &snapshot.k3s.upgrade) else {
        return Ok(());
    };
    let digest = upgrade.iter().flat_map(|it| it.builds.values()).next().map(|it| &it.digest);
    let postponed = digest.and_then(|digest| rulings.postponed.get(digest));
    let (Ok(offer), Some(digest), None) = (upgrade, digest, postponed) else {
        target.remarks.unfollowed = upgrade.as_ref().err().or(postponed).cloned();
        return Ok(());
    };
    let sha256 = Some(digest.clone());
    target.state.offered.k3s = Some(OfferedRelease { target: release.target.clone(), sha256 });
    let earlier = target.state.standings.fault_of(digest).filter(|_| !request.retries_release());
    if let Some(fault) = rulings.fault_of(digest).or(earlier) {
        target.remarks.unfollowed = Some(fault.into());
        return Ok(());
    }

    let (bundle, rows) = bundles::add(snapshot, target, offer)?;
    bundles::mark_carried(target, &bundle, &rows);
    for (name, row) in rows {
        if target.state.standings.of(&name, digest).fault().is_some() {
            target.state.standings.pardon(&name, digest);
        }
        if is_for_k3s(snapshot, target, &name) {
            bring(snapshot, target, &name, Origin::K3s, row);
        }
    }
    target.commit(format!("sync {bundle}"));
    Ok(())
}

/// A package's link keeps its name, and so does a file that was not adopted.
fn is_for_k3s(snapshot: &Snapshot, target: &Target, name: &PluginName) -> bool {
    let is_linked = target.layers.stack(name).node.iter().any(|it| it.origin == Origin::Link);
    !is_linked && (target.layers.top(name).is_some() || !snapshot.occupant(name).is_foreign())
}

/// Moves each name that was a link to the file that its package now has.
pub fn packages(Inputs { snapshot, rulings, .. }: Inputs, target: &mut Target) -> Result<()> {
    let changed = snapshot.packages.iter().filter_map(|(name, file)| {
        let is_due = !rulings.postponed.contains_key(file.digest.as_ref()?);
        is_due.then_some((file.link.as_deref().and_then(Path::parent)?, name, file))
    });
    let mut brought = BTreeSet::new();
    for (name, row) in bundles::add_files(snapshot, target, changed.collect())? {
        let (sha256, bundle) = (Some(row.build.digest.clone()), Some(row.bundle.clone()));
        let link = snapshot.packages[&name].link.clone();
        target.state.offered.files.insert(name.clone(), OfferedFile { sha256, bundle, link });
        if target.layers.stack(&name).node.iter().any(|it| it.origin == Origin::Link) {
            brought.insert(row.bundle.clone());
            bring(snapshot, target, &name, Origin::Link, row);
        }
    }
    target.commit(format!("sync {}", text::list(brought)));
    Ok(())
}

/// Puts a build in the node layer. The operator's patch gives way if the node has caught up.
fn bring(snapshot: &Snapshot, target: &mut Target, name: &PluginName, origin: Origin, row: Row) {
    if target.state.standings.of(name, &row.build.digest).is_rejected() {
        let bundle = &row.bundle;
        return target.remarks.warn(format!("{name} of {bundle} is not used: it was rejected"));
    }
    target.arrivals.insert(name.clone(), row.clone());
    let mut patch = None;
    target.layers.edit(name, |stack| {
        patch = stack.local.take_if(|local| {
            let order = snapshot.compare(name, &row.build, &local.row.build);
            local.origin == Origin::Patch && order.is_some_and(Ordering::is_ge)
        });
        stack.put(origin, row);
    });
    let note = |patch| format!("the node's {name} has caught up with {patch}, and replaces it");
    target.remarks.notes.extend(patch.map(|patch| note(patch.row.bundle)));
}

/// Each of k3s's names gets the build that its link leads to or, with no link, the current one.
pub fn take_over_k3s(snapshot: &Snapshot, target: &mut Target) -> Result<()> {
    if !snapshot.k3s.is_present {
        return Ok(());
    }
    let current = snapshot.k3s.release.as_ref().context(
        "k3s's data/current names no whole release; start k3s, which unpacks one, and try again",
    )?;
    let seen = OfferedRelease { target: current.target.clone(), sha256: None };
    target.state.offered.k3s = Some(seen);
    for (bin, offer) in &snapshot.k3s.linked {
        let mut names = BTreeSet::from_iter(offer.builds.keys());
        names.retain(|name| match snapshot.occupant(name) {
            Occupant::K3sLink(Some(linked)) => linked == bin,
            _ => *bin == current.bin && is_for_k3s(snapshot, target, name),
        });
        if names.is_empty() {
            continue;
        }
        let (bundle, mut rows) = bundles::add(snapshot, target, offer)?;
        rows.retain(|name, _| names.contains(name));
        for (name, row) in rows {
            target.layers.edit(&name, |stack| stack.put(Origin::K3s, row));
        }
        target.remarks.note(match *bin == current.bin {
            true => format!("found k3s, which runs {bundle}"),
            false => format!(
                "found k3s, whose links for {} lead to the earlier release {bundle}{}",
                text::list(&names),
                how_to_get(snapshot, names)
            ),
        });
    }
    Ok(())
}

/// The operator's choice among k3s's releases holds until k3s's next upgrade. So an earlier upgrade,
/// which no call has followed yet, is passed over.
pub fn pass_over(snapshot: &Snapshot, target: &mut Target) {
    let release = snapshot.k3s.release.as_ref().filter(|it| !target.state.has_seen(&it.target));
    let Some(release) = release.filter(|_| target.state.follows_k3s()) else { return };
    let seen = OfferedRelease { target: release.target.clone(), sha256: None };
    target.state.offered.k3s = Some(seen);
    let is_own = |name: &&_| target.layers.top(name).is_none_or(|it| it.origin == Origin::K3s);
    let advice = how_to_get(snapshot, snapshot.k3s.plugins.iter().filter(is_own).collect());
    target.remarks.note(format!("k3s's last upgrade will not be followed{advice}"));
}

/// The end of a sentence, which is empty if the current release has none of `names`.
fn how_to_get(snapshot: &Snapshot, mut names: BTreeSet<&PluginName>) -> String {
    names.retain(|name| snapshot.k3s.plugins.contains(*name));
    let release = snapshot.k3s.release.as_ref().filter(|_| !names.is_empty());
    release.map_or(String::new(), |release| {
        let (bin, names) = (release.bin.display(), text::list(names).replace(' ', ""));
        format!("; `cni-shim install {bin} --only {names}` brings the current plugins")
    })
}
