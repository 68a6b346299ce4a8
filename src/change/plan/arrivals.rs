//! Acts on what has come by itself since the last change, so that the order of the generations is
//! the order of events.

use std::collections::BTreeSet;

use anyhow::Result;

use super::inputs::Inputs;
use super::{adoption, following};
use crate::change::target::Target;
use crate::names::{Generation, PluginName};
use crate::text;

/// `claimed` are the names that the request is about to serve from the table, whatever file stands
/// there now.
pub fn catch_up(inputs: Inputs, target: &mut Target, claimed: &BTreeSet<PluginName>) -> Result<()> {
    if target.state.is_managed() {
        undo_rejected(inputs, target);
        let adopted = adoption::adopt(inputs, target, claimed)?;
        target.commit(format!("adopt {}", text::list(adopted)));
        following::packages(inputs, target)?;
        following::k3s(inputs, target)?;
    } else if inputs.request.takes_over() {
        take_over(inputs, target, claimed)?;
    }
    Ok(())
}

/// The first change: the plugins that already serve the node become generation 1.
fn take_over(inputs: Inputs, target: &mut Target, claimed: &BTreeSet<PluginName>) -> Result<()> {
    let snapshot = inputs.snapshot;
    target.remarks.skipped.extend(snapshot.misnamed.iter().cloned());
    adoption::adopt(inputs, target, claimed)?;
    following::take_over_k3s(snapshot, target)?;
    target.baseline = target.layers.resolve();
    if !target.baseline.is_empty() {
        let original = Generation::after(target.state.last);
        target.state.original = Some(original);
        target.commit("take over".into());
        let pods = text::count(snapshot.running_pods, "pod");
        let note = format!("{pods} from before cni-shim will keep generation {original}");
        target.remarks.notes.extend((snapshot.running_pods > 0).then_some(note));
    }
    Ok(())
}

/// An untried build that has now failed gives way to what its name had before.
fn undo_rejected(Inputs { snapshot, rulings, .. }: Inputs, target: &mut Target) {
    let (stored, mut undone) = (&snapshot.store, BTreeSet::new());
    for (name, digest) in rulings.standings.keys() {
        let wish = target.layers.top(name).filter(|it| it.row.build.digest == *digest).cloned();
        let fault = target.state.standings.of(name, digest).fault();
        let (Some(wish), Some(fault)) = (wish, fault) else { continue };
        let Some(fallback) = stored.fallback(&stored.state, name) else { continue };
        target.remarks.warn(format!("{name} of {} is undone: {fault}", wish.row.bundle));
        target.layers.edit(name, |stack| *stack = fallback.layers.stack(name).clone());
        target.state.waiting.extend(wish.origin.is_operator().then(|| wish.row.bundle.clone()));
        undone.insert(wish.row.bundle);
    }
    target.commit(format!("undo {}, which failed its trial", text::list(undone)));
    target.baseline = target.layers.resolve();
}
