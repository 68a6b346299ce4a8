//! What has become of real pods, in one bounded file that only root can read.

use std::io::Write;
use std::time::{Duration, Instant, SystemTime};
use std::{fs, thread};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::attempt::{Attempt, Outcome};
use super::counts::Counts;
use super::failures::{Cause, Failures};
use super::probation::Probation;
use crate::names::Time;
use crate::store::Store;
use crate::store::disk::{self, At};

const FILE: &str = "pods";
/// The longest that a call waits for the others, before it goes on unrecorded.
const PATIENCE: Duration = Duration::from_secs(3);
const ATTEMPTS_MAX: usize = 256;
const OUTCOMES_MAX: usize = 256;

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Ledger {
    /// Those that have neither started nor failed yet.
    pub attempts: Vec<Attempt>,
    /// Oldest first. While pods start and nothing changes, none is added.
    pub outcomes: Vec<Outcome>,
    pub failures: Failures,
    pub probation: Probation,
    pub counts: Counts,
    /// Syslog has heard of a failed ADD, and not yet of the recovery.
    pub owes_recovery: bool,
}

impl Ledger {
    /// Whether a runtime has ever called for a pod.
    pub fn exists(store: &Store) -> bool {
        store.path(FILE).exists()
    }

    /// One that is missing or damaged is empty.
    pub fn read(store: &Store) -> Result<Self> {
        let path = store.path(FILE);
        match fs::read(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Self::default()),
            bytes => Ok(serde_json::from_slice(&bytes.at("read", &path)?).unwrap_or_default()),
        }
    }

    /// Changes the file under its lock. It is not flushed, so that no call waits for the disk.
    pub fn update<T>(store: &Store, change: impl FnOnce(&mut Self) -> T) -> Result<T> {
        let [path, staged, lock] = [FILE, "pods.new", "pods-lock"].map(|name| store.path(name));
        let (lock, start) = (disk::open_or_create(&lock, disk::PRIVATE_FILE)?, Instant::now());
        while lock.try_lock().is_err() {
            ensure!(start.elapsed() < PATIENCE, "{} stays locked", path.display());
            thread::sleep(Duration::from_millis(2));
        }
        let mut ledger = Self::read(store)?;
        let result = change(&mut ledger);
        ledger.attempts.drain(..ledger.attempts.len().saturating_sub(ATTEMPTS_MAX));

        let bytes = serde_json::to_vec(&ledger)?;
        if fs::read(&path).ok().as_ref() != Some(&bytes) {
            disk::remove(&staged)?;
            disk::create(&staged, disk::PRIVATE_FILE)?.write_all(&bytes).at("write", &staged)?;
            disk::rename(&staged, &path)?;
        }
        Ok(result)
    }

    /// Returns the oldest outcomes, for which there is no more room.
    pub fn add_outcome(&mut self, outcome: Outcome) -> impl Iterator<Item = Outcome> {
        self.counts.add_setup(&outcome.container, outcome.result);
        self.outcomes.push(outcome);
        self.outcomes.drain(..self.outcomes.len().saturating_sub(OUTCOMES_MAX))
    }

    /// Puts a failure on record. Syslog hears of the first of its kind.
    pub fn add_failure(&mut self, pod: &str, container: &str, cause: Cause) {
        let (message, is_add) = (format!("pod {pod} fails: {cause}"), cause.verb == "ADD");
        self.counts.add_failure(&cause);
        if self.failures.add(pod, container, cause, Time::now()) {
            log::error!("{message}");
            self.owes_recovery |= is_add;
        }
    }

    /// Why the attempt with this outcome failed, or a later one of its pod.
    pub fn cause_of(&self, outcome: &Outcome) -> Option<&Cause> {
        let mut rows = self.failures.0.iter().filter(|it| it.pod == outcome.pod);
        rows.rfind(|it| it.cause.verb == "ADD").map(|it| &it.cause)
    }
}

/// Microseconds since 1970.
pub fn micros(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as u64
}
