//! Repairs the stable directory, as `sync` does.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::anyhow;

use super::{Item, Options, Subject};
use crate::change::{self, Request, Trigger};
use crate::relocation::Relocation;
use crate::store::disk;
use crate::store::lock::{Busy, Patience};
use crate::text;

/// How long a change, or k3s's own upgrade, may keep the pods' repairs waiting.
const PATIENCE: Duration = Duration::from_secs(10);

/// `own_path` is the running `cni-shim`. A directory that is not managed is left as it is.
pub fn sync(options: &Options, own_path: &Path) -> Vec<Item> {
    let store = match Relocation::of(options.store) {
        // The directory that k3s now uses is the one to protect, whichever of the two was named.
        Some(relocation) => relocation.to,
        None if options.store.root().exists() => options.store.clone(),
        None => return Vec::new(),
    };
    let change = change::Options {
        store,
        conf_dir: None,
        dry_run: options.dry_run,
        force: false,
        no_trial: false,
        own_path: own_path.into(),
        patience: Patience::Until(Instant::now() + PATIENCE),
        on_trial: |_| {},
    };
    let item = |why: String| Item::due(Subject::StableDirectory, "sync the stable directory", why);
    let outcome = match change::run(&change, &Request::Sync(Trigger::Heal)) {
        Ok(change) => change.outcome(),
        Err(error) if error.is::<Busy>() => {
            return vec![Item { remains: false, ..item(String::new()).left(error.to_string()) }];
        }
        Err(error) => return vec![item(String::new()).tried(Err(anyhow!(disk::explain(&error))))],
    };

    let repairs = outcome.repaired.iter().map(|it| format!("repair {it}"));
    let switches =
        outcome.switches.iter().map(|it| format!("{} as generation {}", it.command, it.generation));
    let rejected =
        outcome.rejected.iter().filter(|it| Some(&it.reason) != outcome.unfollowed.as_ref());
    let rejected =
        rejected.map(|it| format!("reject the new {} ({})", it.plugin, text::one_line(&it.reason)));
    let mut done = Vec::from_iter(repairs.chain(rejected).chain(switches));
    if done.is_empty() {
        done.extend(outcome.entries.iter().map(|name| format!("put the entry {name} back")));
    }
    if done.is_empty() && outcome.trial.is_some() {
        done.push("try the untried builds".into());
    }
    done.extend(outcome.notes.iter().cloned());
    let why = if done.is_empty() { "bring its state up to date".into() } else { text::list(done) };
    let made = outcome.changed.then(|| options.attempt(item(why), || Ok(())));
    let unrepaired = outcome.unrepaired.iter().map(|it| format!("cannot repair {it}"));
    let unfollowed =
        outcome.unfollowed.iter().map(|it| format!("cannot follow k3s's upgrade: {it}"));
    let left = unrepaired.chain(unfollowed).map(|why| item(String::new()).left(why));
    made.into_iter().chain(left).collect()
}
