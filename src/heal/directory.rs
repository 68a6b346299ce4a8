//! Repairs the stable directory, as `sync` does.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::anyhow;

use super::{Item, Options, Subject};
use crate::change::{self, Request};
use crate::store::lock::{Busy, Patience};
use crate::store::{Depth, disk};
use crate::text;

/// How long a change, or k3s's own upgrade, may keep the pods' repairs waiting.
const PATIENCE: Duration = Duration::from_secs(10);

/// `own_path` is the running `cni-shim`. A directory that is not managed is left as it is.
pub fn sync(options: &Options, own_path: &Path) -> Vec<Item> {
    if !options.store.root().exists() {
        return Vec::new();
    }
    let change = change::Options {
        store: options.store.clone(),
        conf_dir: None,
        dry_run: options.dry_run,
        force: false,
        no_trial: false,
        retries_release: false,
        depth: Depth::RecentContent,
        own_path: own_path.into(),
        patience: Patience::Until(Instant::now() + PATIENCE),
    };
    let item = |why: String| Item::due(Subject::StableDirectory, "sync the stable directory", why);
    let outcome = match change::run(&change, &Request::Sync) {
        Ok(change) => change.outcome(),
        Err(error) if error.is::<Busy>() => {
            return vec![Item { remains: false, ..item(String::new()).left(error.to_string()) }];
        }
        Err(error) => return vec![item(String::new()).tried(Err(anyhow!(disk::explain(&error))))],
    };

    let repairs = outcome.repaired.iter().map(|it| format!("repair {it}"));
    let switches =
        outcome.switches.iter().map(|it| format!("{} as generation {}", it.command, it.generation));
    let done = Vec::from_iter(repairs.chain(switches));
    let why = if done.is_empty() { text::list(&outcome.notes) } else { text::list(done) };
    let made = outcome.changed.then(|| options.attempt(item(why), || Ok(())));
    let unrepaired = outcome.unrepaired.iter().map(|it| format!("cannot repair {it}"));
    let unfollowed =
        outcome.unfollowed.iter().map(|it| format!("cannot follow k3s's upgrade: {it}"));
    let left = unrepaired.chain(unfollowed).map(|why| item(String::new()).left(why));
    made.into_iter().chain(left).collect()
}
