//! Following k3s's upgrades, and holding a user's choice against them.

use std::collections::BTreeMap;

use anyhow::Result;

use super::adoption::{self, Claimed};
use super::timeline::Claim;
use super::{Target, bundles, declaration};
use crate::change::snapshot::{Offer, Release, Snapshot};
use crate::names::{BundleId, PluginName};
use crate::{k3s, text};

/// Adopts what installers wrote over entries, and moves to the release that k3s now runs.
pub fn sync(snapshot: &Snapshot, target: &mut Target) -> Result<()> {
    if !snapshot.store.state.is_managed() {
        let dir = snapshot.dir.display();
        target.remarks.note(format!("{dir} is not managed; `cni-shim install` takes it over"));
        return Ok(());
    }
    let brought = upgrade(snapshot).into_iter().flat_map(|offer| offer.builds.keys());
    let claimed = Claimed::wanted(target.timeline.table.keys().chain(brought));
    adoption::adopt(snapshot, target, &claimed)?;
    follow(snapshot, target)
}

/// Moves k3s's names to the release that it now runs. Files that were not adopted stay as they are.
pub fn follow(snapshot: &Snapshot, target: &mut Target) -> Result<()> {
    let (Some(offer), Some(release)) = (upgrade(snapshot), snapshot.unseen_release()) else {
        return Ok(());
    };
    let Claim { bundle, mut builds } = bundles::add(snapshot, target, offer)?;
    let mut left = BTreeMap::new();
    for (name, file) in snapshot.files().filter(|(name, _)| !target.top.contains_key(name)) {
        if target.timeline.table.contains_key(name) {
            left.extend(file.digest.clone().map(|digest| (name.clone(), digest)));
        } else {
            // A file that stays keeps its name, also if k3s has started to bundle that name.
            builds.remove(name);
        }
    }
    target.timeline.state.k3s_seen = Some(release.target.clone());
    let mut claim = Claim { bundle, builds };
    declaration::pass_over(target, &mut claim);
    target.timeline.follow(format!("sync {}", claim.bundle), &claim, left);
    Ok(())
}

fn upgrade(snapshot: &Snapshot) -> Option<&Offer> {
    snapshot.k3s.as_ref()?.upgrade.as_ref()?.as_ref().ok()
}

/// The choice of one of k3s's releases holds until k3s's next upgrade. So an earlier upgrade,
/// which no call has followed yet, is passed over.
pub fn hold(snapshot: &Snapshot, target: &mut Target, chosen: &BundleId) {
    let timeline = &mut target.timeline;
    let Some(release) = snapshot.unseen_release() else { return };
    let is_passed_over = timeline.state.k3s_seen.as_ref() == Some(&release.target);
    if chosen.name() != k3s::BUNDLE || !timeline.state.follows_k3s() || is_passed_over {
        return;
    }
    timeline.state.k3s_seen = Some(release.target.clone());
    let is_own = |name: &&PluginName| {
        timeline.table.get(name).is_none_or(|row| row.bundle.name() == k3s::BUNDLE)
    };
    let advice = how_to_get(release, release.plugins.iter().filter(is_own));
    target.remarks.note(format!("k3s's last upgrade will not be followed; {advice}"));
}

pub fn how_to_get<'a>(release: &Release, names: impl Iterator<Item = &'a PluginName>) -> String {
    let names = text::list(names.filter(|name| release.plugins.contains(name))).replace(' ', "");
    format!(
        "`cni-shim install {} --only {names}` brings the current plugins",
        release.bin.display()
    )
}
