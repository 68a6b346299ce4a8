//! Waits beside the runtime for pods to start, and has the store act on what they have shown.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use cni_shim_entry::call::{Call, Verb};
use cni_shim_entry::{hosted, sys};
use nix::unistd::alarm;

use super::events;
use super::ledger::Ledger;
use crate::change::{self, Request};
use crate::store::lock::Patience;
use crate::store::{Store, disk};

/// `cni-shim --follow-pods DIR`.
pub const FOLLOW_FLAG: &str = "--follow-pods";
const LOCK: &str = "follow-lock";
/// A call waits for the note, so that must end whatever happens.
const NOTE_SECONDS: u32 = 10;
/// A pod that takes longer is seen by the next call, or the next `heal`.
const PATIENCE: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(100);

/// An entry's errand. If it fails, the call goes on untraced.
pub fn note_call(entry: &Path, call: &Call) {
    alarm::set(NOTE_SECONDS);
    let note = || {
        let mut site = hosted::site_of(entry).context("its entry has gone")?;
        let dir = sys::as_path(site.at_top(&[]).map_err(std::io::Error::from)?).canonicalize()?;
        let store = &Store::open(&dir)?;
        events::note(store, &mut site, call)?;
        if call.verb() == Verb::Add && lock(store).is_some() {
            // With the call's variables it would look like a plugin that is still at work.
            let mut follower = Command::new(store.command_path());
            follower.arg(FOLLOW_FLAG).arg(dir).env_clear().current_dir("/").process_group(0);
            follower.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
            follower.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        }
        anyhow::Ok(())
    };
    // On a full or read-only disk, syslog would hear of it for every pod. doctor reports both.
    let _ = note();
}

/// Runs until no pod is being set up, unless another process is doing that already.
pub fn follow(dir: &Path) -> Result<()> {
    let (store, start) = (&Store::open(dir)?, Instant::now());
    while let Some(lock) = lock(store) {
        thread::sleep(PAUSE);
        events::update(store, |_| ())?;
        act(store, &store.command_path())?;
        // A call that found the lock taken has left its attempt before this last look.
        drop(lock);
        let ledger = Ledger::read(store)?;
        if ledger.attempts.is_empty() && ledger.probation.verdicts.is_empty()
            || start.elapsed() > PATIENCE
        {
            break;
        }
    }
    Ok(())
}

/// For `heal`: looks at the pods that started untraced, and acts on every verdict that waits.
pub fn conclude(store: &Store, own_path: &Path) -> Result<()> {
    if !Ledger::exists(store) {
        return Ok(());
    }
    events::update(store, |events| events.survey())?;
    act(store, own_path)
}

fn act(store: &Store, own_path: &Path) -> Result<()> {
    let verdicts = Ledger::read(store)?.probation.verdicts;
    if verdicts.is_empty() {
        return Ok(());
    }
    let options = change::Options {
        store: store.clone(),
        conf_dir: None,
        dry_run: false,
        force: false,
        no_trial: false,
        own_path: own_path.into(),
        patience: Patience::Until(Instant::now() + PATIENCE),
    };
    change::run(&options, &Request::Judge(verdicts.clone()))?;
    Ledger::update(store, |it| it.probation.verdicts.retain(|it| !verdicts.contains(it)))
}

fn lock(store: &Store) -> Option<fs::File> {
    let file = disk::open_or_create(&store.path(LOCK), disk::PRIVATE_FILE).ok()?;
    file.try_lock().is_ok().then_some(file)
}
