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

use crate::names::Time;
use crate::store::attempt::{Attempt, Progress};
use crate::store::{Store, disk};

/// How long a sync that a call started waits for k3s, or another command, to release a lock.
pub const PATIENCE: Duration = Duration::from_millis(150);
/// How long a call waits for a sync that another call started.
const WAIT: Duration = Duration::from_millis(250);
/// How long a call waits for its own sync. One that takes longer goes on without it.
const WAIT_FOR_OWN: Duration = Duration::from_secs(3);
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

pub fn follow(store: &Store) {
    let is_due = || has_moved(store) && !has_failed_lately(store);
    if !is_due() || access(&store.root(), AccessFlags::W_OK).is_err() {
        return;
    }
    let Ok(gate) = disk::open_or_create(&store.sync_lock_path(), disk::PRIVATE_FILE) else {
        return;
    };
    let is_on_trial = || Attempt::read(store).is_some_and(|it| it.progress == Progress::OnTrial);
    let fail = |reason| Attempt::note(store, Progress::Failed(reason));
    if gate.try_lock().is_err() {
        wait(WAIT, || is_on_trial() || gate.try_lock_shared().is_ok() || !has_moved(store));
    } else if is_due() {
        Attempt::note(store, Progress::Begun);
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
                    fail(format!("the sync was killed by signal {signal}"));
                }
            }
            Err(error) => fail(format!("cannot start a sync: {error}")),
        }
    }
}

/// Whether k3s has a whole release that was not seen. Half-way through an upgrade it has none.
fn has_moved(store: &Store) -> bool {
    let state = store.state().ok().filter(|state| state.follows_k3s());
    state.is_some_and(|state| store.unseen_release(&state).is_some())
}

fn has_failed_lately(store: &Store) -> bool {
    let age = |attempt: &Attempt| Time::now().0.abs_diff(attempt.time.0);
    let recent = Attempt::read(store).filter(|it| age(it) < RETRY_INTERVAL.as_secs());
    recent.and_then(Attempt::failure).is_some()
}

fn wait(limit: Duration, mut is_done: impl FnMut() -> bool) {
    let end = Instant::now() + limit;
    while !is_done() && Instant::now() < end {
        thread::sleep(Duration::from_millis(8));
    }
}
