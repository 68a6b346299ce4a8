//! Following a k3s upgrade on the way to serving a call.
//!
//! Of the calls that notice the upgrade, one wins a lock and starts `cni-shim sync`. The sync is a
//! process of its own, so that nothing it does or suffers reaches the plugin. All of the calls wait
//! for it briefly, though not for its trial, and then serve whichever table is active.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use nix::unistd::{AccessFlags, access};

use crate::store::{Store, disk};

/// How long a sync that a call started waits for k3s, or another command, to release a lock.
pub const PATIENCE: Duration = Duration::from_millis(150);
/// How long a call waits for a sync that another call started.
const WAIT: Duration = Duration::from_millis(250);
/// How long a call waits for its own sync. One that takes longer goes on without it.
const WAIT_FOR_OWN: Duration = Duration::from_secs(3);
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

pub fn follow(store: &Store) {
    let is_due = || has_moved(store) && !is_held_off(store);
    if !is_due() || access(&store.root(), AccessFlags::W_OK).is_err() {
        return;
    }
    let Ok(gate) = disk::open_or_create(&store.sync_lock_path(), disk::PRIVATE_FILE) else {
        return;
    };
    let is_on_trial = || store.sync_lock_path().metadata().is_ok_and(|gate| gate.len() > 0);
    if gate.try_lock().is_err() {
        wait(WAIT, || is_on_trial() || gate.try_lock_shared().is_ok() || !has_moved(store));
    } else if is_due() {
        let _ = gate.set_len(0);
        // The lock goes with the descriptor, and so lasts as long as the sync does.
        let mut sync = Command::new(store.command_path());
        sync.args(["sync", "--on-call", "--dir"]).arg(store.dir()).env_clear().current_dir("/");
        match sync.stdin(gate).stdout(Stdio::null()).stderr(Stdio::null()).spawn() {
            Ok(mut child) => {
                let start = Instant::now();
                wait(WAIT_FOR_OWN, || {
                    !matches!(child.try_wait(), Ok(None)) || start.elapsed() > WAIT && is_on_trial()
                });
                // A sync that fails says why itself, unless it is killed, as for want of memory.
                if let Some(signal) = child.try_wait().ok().flatten().and_then(|it| it.signal()) {
                    store.note_sync_failure(&format!("the sync was killed by signal {signal}"));
                }
            }
            Err(error) => store.note_sync_failure(&format!("cannot start a sync: {error}")),
        }
    }
}

/// Whether k3s has a whole release that was not seen. Half-way through an upgrade it has none.
fn has_moved(store: &Store) -> bool {
    let state = store.state().ok().filter(|state| state.k3s_seen.is_some());
    state.is_some_and(|state| store.unseen_release(&state).is_some())
}

/// A trial is too costly to repeat, so its failure holds for as long as k3s runs that release. Any
/// other failure holds for a minute.
fn is_held_off(store: &Store) -> bool {
    match store.failed_trial() {
        Some(failed) => {
            store.k3s().and_then(|k3s| k3s.release()).is_some_and(|it| it.target == failed)
        }
        None => has_failed_lately(store),
    }
}

fn has_failed_lately(store: &Store) -> bool {
    store.sync_mark_path().metadata().is_ok_and(|mark| {
        let age = mark.modified().ok().and_then(|time| time.elapsed().ok());
        mark.len() > 0 && age.is_some_and(|age| age < RETRY_INTERVAL)
    })
}

fn wait(limit: Duration, mut is_done: impl FnMut() -> bool) {
    let end = Instant::now() + limit;
    while !is_done() && Instant::now() < end {
        thread::sleep(Duration::from_millis(8));
    }
}
