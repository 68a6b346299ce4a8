//! Repairs the stable directory, as `sync` does.

use std::time::{Duration, Instant};

use anyhow::anyhow;

use super::options::{Occasion, Options};
use super::report::{Item, Outcome, Subject};
use crate::change::{self, Request, Trigger};
use crate::relocation::Relocation;
use crate::store::attempt::Attempt;
use crate::store::lock::{Busy, Patience};
use crate::store::{State, disk};
use crate::{text, watch};

/// How long a change, or k3s's own upgrade, may keep the pods' repairs waiting.
const PATIENCE: Duration = Duration::from_secs(10);
const SYNC: &str = "sync the stable directory";
/// An installer may still be at work, so the directory is synced again if it has changed meanwhile.
const ROUNDS: usize = 3;

/// Syncs, and tells the entries what has been seen. A directory that is not managed is left as it is.
pub fn sync(options: &Options, occasion: &Occasion) -> Vec<Item> {
    let (store, mut items) = (options.store, Vec::<Item>::new());
    let renew = || {
        let is_real = !options.dry_run && store.root().exists();
        is_real.then(|| watch::renew(store, occasion.conf_dir, occasion.files)).flatten()
    };
    let note = |seen: Option<_>| seen.into_iter().for_each(|it| watch::note(store, Some(it), None));
    let mut seen = renew();
    for round in 1..=ROUNDS {
        items.retain(|item| item.outcome == Outcome::Done);
        let Some(more) = sync_once(options, occasion) else {
            let busy = Item::due(Subject::StableDirectory, SYNC, "");
            items.push(busy.skipped("another cni-shim, or k3s, holds its lock"));
            // No state has this fingerprint, so the next call tries again.
            note(seen.map(|_| [b'0'; 16]));
            return items;
        };
        items.extend(more);
        let now = renew();
        if now == seen || round == ROUNDS {
            break;
        }
        seen = now;
    }
    note(seen);
    items
}

/// `None` if the store's lock was not to be had.
fn sync_once(options: &Options, occasion: &Occasion) -> Option<Vec<Item>> {
    let store = match Relocation::of(options.store) {
        // The directory that k3s now uses is the one to protect, whichever of the two was named.
        Some(relocation) => relocation.to,
        None if options.store.root().exists() => options.store.clone(),
        None => return Some(Vec::new()),
    };
    let change = change::Options {
        store,
        conf_dir: None,
        dry_run: options.dry_run,
        force: false,
        no_trial: false,
        own_path: occasion.own_path.into(),
        patience: Patience::Until(Instant::now() + PATIENCE),
    };
    let item = |why: String| Item::due(Subject::StableDirectory, SYNC, why);
    let trigger = if occasion.caller.is_some() { Trigger::Call } else { Trigger::Heal };
    let outcome = match change::run(&change, &Request::Sync(trigger)) {
        Ok(change) => change.outcome(),
        Err(error) if error.is::<Busy>() => return None,
        Err(error) => {
            let reason = disk::explain(&error);
            let is_due =
                |state: State| change.store.unseen_release(&state).is_some() && state.follows_k3s();
            if !options.dry_run && change.store.state().is_ok_and(is_due) {
                Attempt::note(&change.store, &reason);
            }
            return Some(vec![item(String::new()).tried(Err(anyhow!(reason)))]);
        }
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
    Some(made.into_iter().chain(left).collect())
}
