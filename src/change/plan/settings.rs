//! The requests that leave the table as it is.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::change::request::{Chosen, Tracing};
use crate::change::snapshot::Snapshot;
use crate::change::target::Target;
use crate::names::Time;
use crate::store::attachments::Attachment;
use crate::text;

const TRACING_SPAN: Duration = Duration::from_secs(15 * 60);

pub fn trace(snapshot: &Snapshot, target: &mut Target, tracing: Tracing) -> Result<()> {
    let (state, now, dir) = (&mut target.state, snapshot.now, snapshot.dir.display());
    ensure!(state.is_managed(), "{dir} is not managed; run `cni-shim install` first");
    match (tracing, state.tracing_until(now)) {
        (Tracing::On(None), Some(_)) => {}
        (Tracing::On(span), _) => {
            let end = Time(now.0 + span.unwrap_or(TRACING_SPAN).as_secs());
            (state.trace_from, state.trace_until) = (Some(now), Some(end));
        }
        (Tracing::Always, _) => (state.trace_from, state.trace_until) = (None, Some(Time::NEVER)),
        // An end that has passed can stay. Any other would let tracing start again by itself.
        (Tracing::Off, _) if state.trace_until.is_some_and(|end| end <= now) => {}
        (Tracing::Off, _) => (state.trace_from, state.trace_until) = (None, None),
    }
    target.remarks.note(state.describe_tracing(now));
    Ok(())
}

/// `attachments release`.
pub fn release(snapshot: &Snapshot, target: &mut Target, pods: &Chosen) -> Result<()> {
    let (active, dir) = (snapshot.store.state.active, snapshot.dir.display());
    ensure!(active.is_some(), "{dir} has no generation; run `cni-shim install`");
    let all = snapshot.attachments()?;
    let mut containers = BTreeSet::new();
    if let Chosen::Named(words) = pods {
        for word in words {
            let of_pod = text::of_pod(all, word, |it| (&it.container, it.pod.as_deref()))?;
            ensure!(
                !of_pod.is_empty(),
                "{word:?} has no attachment on record; `cni-shim attachments --all` lists them"
            );
            containers.extend(of_pod.iter().map(|it| &it.container));
        }
    }
    let is_chosen = |it: &&Attachment| match pods {
        Chosen::All => true,
        Chosen::OfGeneration(number) => it.generations().any(|it| it == *number),
        Chosen::Named(_) => containers.contains(&it.container),
    };
    // The snapshot has a warning for each record that is locked.
    let chosen = all.iter().filter(is_chosen).filter(|it| !it.locked);
    target.released =
        chosen.filter(|it| it.generations().any(|it| Some(it) != active)).cloned().collect();
    Ok(())
}
