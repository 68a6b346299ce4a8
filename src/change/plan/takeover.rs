//! The first change: the plugins that already serve the node become generation 1.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};

use super::timeline::Claim;
use super::{Target, adoption, bundles, following};
use crate::catalog;
use crate::change::snapshot::{K3s, Occupant, Snapshot, Verdict};
use crate::names::PluginName;
use crate::source::{Selection, Skipped};

pub fn take_over(snapshot: &Snapshot, target: &mut Target, selection: &Selection) -> Result<()> {
    let mut files = BTreeMap::new();
    target.remarks.skipped.extend(snapshot.misnamed.iter().cloned());
    for (name, file) in snapshot.files() {
        let reason = match &file.verdict {
            _ if catalog::is_watched(name.as_str()) => "its installer watches it".into(),
            _ if !selection.takes(name.as_str()) => {
                "it is not a known plugin; if it is a plugin, `cni-shim adopt` takes it".into()
            }
            Verdict::Plugin(plugin) => {
                files.insert(name.clone(), plugin.clone());
                adoption::replace_with_entry(target, name, file);
                continue;
            }
            verdict => verdict.to_string(),
        };
        // A takeover happens once, so a passing fault must not keep a plugin out of it for good.
        if selection.takes(name.as_str()) && matches!(file.verdict, Verdict::Unjudged(_)) {
            let path = snapshot.dir.join(name);
            target.objections.push(format!("{} would not be taken over: {reason}", path.display()));
        }
        target.remarks.skipped.push(Skipped { name: name.to_string(), reason });
    }

    let mut claims = bundles::add_loose(snapshot, target, &snapshot.dir, files)?;
    if let Some(k3s) = &snapshot.k3s {
        claims.extend(k3s_links(snapshot, target, k3s)?);
        claims.extend(stranded_add_ons(snapshot, target)?);
    }
    target.timeline.take_over(&claims);
    target.baseline = target.timeline.table.clone();
    match selection.only.iter().find(|name| !target.baseline.contains_key(name)) {
        Some(name) => bail!("{} has no working plugin {name} to take over", snapshot.dir.display()),
        None => Ok(()),
    }
}

/// Each of k3s's names gets the build that its link leads to or, with no link, the current one.
fn k3s_links(snapshot: &Snapshot, target: &mut Target, k3s: &K3s) -> Result<Vec<Claim>> {
    let current = k3s.release.as_ref().context(
        "k3s's data/current names no whole release; start k3s, which unpacks one, and try again",
    )?;
    target.timeline.state.k3s_seen = Some(current.target.clone());
    let mut claims = Vec::new();
    for (bin, offer) in &k3s.linked {
        let mut claim = bundles::add(snapshot, target, offer)?;
        claim.builds.retain(|name, _| match snapshot.occupant(name) {
            Occupant::K3sLink(Some(linked)) => linked == bin,
            occupant => *bin == current.bin && !occupant.is_foreign(),
        });
        target.remarks.note(match *bin == current.bin {
            true => format!("found k3s, which runs {}", claim.bundle),
            false => format!(
                "found k3s, whose links lead to the earlier release {}; {}",
                claim.bundle,
                following::how_to_get(current, claim.builds.keys())
            ),
        });
        claims.push(claim);
    }
    Ok(claims)
}

fn stranded_add_ons(snapshot: &Snapshot, target: &mut Target) -> Result<Vec<Claim>> {
    let mut claims = Vec::new();
    for (bin, plugins) in snapshot.k3s.iter().flat_map(|k3s| &k3s.stranded) {
        for name in plugins.keys() {
            target.timeline.state.rescued.insert(name.clone());
            target.remarks.note(format!("found {name} stranded in {}", bin.display()));
        }
        claims.extend(bundles::add_loose(snapshot, target, bin, plugins.clone())?);
    }
    Ok(claims)
}

/// What `install` with no source does, besides a takeover.
pub fn bare_install(
    snapshot: &Snapshot,
    target: &mut Target,
    only: &BTreeSet<PluginName>,
    all: bool,
    require_plugins: bool,
) -> Result<()> {
    let dir = snapshot.dir.display();
    if !target.timeline.state.is_managed() {
        found_no_plugins(snapshot, target, require_plugins)?;
    } else if snapshot.store.state.is_managed() {
        let advice = format!("{dir} is managed already; `cni-shim adopt` takes more of its files");
        ensure!(only.iter().all(|name| target.timeline.table.contains_key(name)), advice);
        target.remarks.notes.extend(all.then_some(advice));
        following::sync(snapshot, target)?;

        let claims = stranded_add_ons(snapshot, target)?;
        let bundles = crate::text::list(claims.iter().map(|claim| &claim.bundle));
        target.timeline.claim(format!("rescue {bundles}"), &claims);
    }
    Ok(())
}

pub fn found_no_plugins(
    snapshot: &Snapshot,
    target: &mut Target,
    require_plugins: bool,
) -> Result<()> {
    let dir = snapshot.dir.display();
    ensure!(!require_plugins, "{dir} has no plugins yet; try again once the provider has started");
    target.remarks.note(
        "found no plugins; name some with `cni-shim install SOURCE`, or use cni-shim's own \
             with `cni-shim install --native`",
    );
    Ok(())
}
