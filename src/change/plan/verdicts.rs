//! Acts on what real pods have shown about builds.

use std::collections::BTreeSet;

use anyhow::Result;

use super::arrivals::catch_up;
use super::inputs::Inputs;
use crate::change::request::Verdict;
use crate::change::target::Target;
use crate::names::{BundleId, Digest, PluginName};
use crate::store::{Manifest, Origin, Standing};
use crate::text;

/// A verdict that events have overtaken is dropped.
pub fn judge(inputs: Inputs, target: &mut Target, verdicts: &[Verdict]) -> Result<()> {
    let retained = Vec::from_iter(inputs.snapshot.store.manifests());
    let (state, active) = (target.state.clone(), target.layers.clone());
    let (mut undone, mut restored) = (BTreeSet::new(), BTreeSet::new());
    for Verdict { plugin, sha256, standing } in verdicts {
        // k3s's one file has many names, and they go and come back together.
        for name in active.names() {
            let other = state.alternative(&active, &retained, name);
            let is_it = |digest: &Digest| digest == sha256;
            let has_it =
                |it: &&Manifest| it.layers.top(name).is_some_and(|it| is_it(&it.row.build.digest));
            match (state.standings.of(name, sha256), standing) {
                (Standing::Unproven, Standing::Proven) if name == plugin => {
                    target.state.standings.set(name, sha256, Standing::Proven);
                }
                (Standing::Unproven, Standing::Rejected { .. }) => {
                    let wish = active.top(name).filter(|it| is_it(&it.row.build.digest));
                    let (Some(wish), Some(other)) = (wish, other) else { continue };
                    target.state.standings.set(name, sha256, standing.clone());
                    undone.insert(wish.row.bundle.clone());
                    bring_back(target, name, other);
                }
                (earlier, Standing::Proven) if earlier.has_failed_pods() => {
                    let is_run = verdicts.iter().any(|it| it.plugin == *name && is_it(&it.sha256));
                    let standing = if is_run { Standing::Proven } else { Standing::Unproven };
                    target.state.standings.set(name, sha256, standing);
                    restored
                        .extend(other.filter(has_it).and_then(|it| bring_back(target, name, it)));
                }
                _ => {}
            }
        }
    }
    let undone = (!undone.is_empty())
        .then(|| format!("undo {}, which failed real pods", text::list(undone)));
    let restored = (!restored.is_empty())
        .then(|| format!("restore {}, which now starts pods", text::list(restored)));
    if target.commit(Vec::from_iter(undone.into_iter().chain(restored)).join("; ")) {
        // Pods have just started on these builds, so they take no trial.
        target.baseline = target.layers.resolve();
        catch_up(inputs, target, &BTreeSet::new())?;
    }
    Ok(())
}

/// Gives a name the build that it has in `other`, and returns that build's bundle.
fn bring_back(target: &mut Target, name: &PluginName, other: &Manifest) -> Option<BundleId> {
    let (then, wish) = (other.layers.stack(name), other.layers.top(name)?);
    target.layers.edit(name, |stack| {
        stack.local = then.local.clone();
        match wish.origin {
            Origin::Declaration => stack.put(Origin::Operator, wish.row.clone()),
            Origin::K3s | Origin::Link => stack.node = then.node.clone(),
            Origin::Operator | Origin::Patch | Origin::Installer => {}
        }
    });
    Some(wish.row.bundle.clone())
}
