//! Follows real pods from their first ADD until they have started or failed.
//!
//! A pod has started once libcni's cache has its address. It has failed if its DEL comes first.
//! Entries report both calls here, but only while the [`Started`] file does not vouch for the node.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use cni_shim_entry::call::{Call, Verb};
use cni_shim_entry::layout::{ATTACHMENTS, STARTED};
use cni_shim_entry::record::SETUP_WINDOW;
use cni_shim_entry::route::Lookup;
use cni_shim_entry::site::Site;
use cni_shim_entry::started::Started;
use cni_shim_entry::steering::Steering;
use cni_shim_entry::text::Text;

use super::attempt::{Attempt, Ending, Outcome};
use super::health::WINDOW;
use super::ledger::{Ledger, micros};
use super::probation::{Builds, Setback};
use super::sandbox::{Sandbox, proof_of_start};
use crate::names::{Generation, Time};
use crate::node::libcni;
use crate::store::{Standing, State, Store, disk};
use crate::{text, watch};

/// Kubernetes allows 63 characters for a namespace, and 253 for a name.
const POD_MAX: usize = 320;

pub struct Events<'a> {
    store: &'a Store,
    state: State,
    active: Generation,
    ledger: &'a mut Ledger,
    now_us: u64,
}

/// Takes note of a pod's first ADD, or of a DEL, before the call goes on.
pub fn note(store: &Store, site: &mut Site, call: &Call) -> Result<()> {
    let [namespace, name, container, interface] =
        [call.pod_namespace(), call.pod_name(), call.container, call.interface]
            .map(String::from_utf8_lossy);
    let pod = text::excerpt(&format!("{namespace}/{name}"), POD_MAX);
    update(store, |events| match call.verb() {
        Verb::Add => {
            let mut steering = Steering::default();
            for (name, generation) in events.ledger.probation.steer(&pod, events.active) {
                if store.table(generation).is_ok() {
                    steering.add(name.as_str().as_bytes(), generation.0);
                }
            }
            Lookup::begin(site, call).follow(site, call, steering);
            events.added(&pod, &container, &interface);
        }
        _ => events.deleted(&pod, &container),
    })
}

/// Notes which attempts have started since, and then runs `more`.
pub fn update<T>(store: &Store, more: impl FnOnce(&mut Events) -> T) -> Result<T> {
    Ledger::update(store, |ledger| {
        let state = store.state()?;
        let active = state.active.context("no generation is active")?;
        let mut events = Events { store, state, active, ledger, now_us: micros(SystemTime::now()) };
        events.settle();
        Ok(more(&mut events))
    })?
}

/// The ledger for a reader, with the attempts that have started since it was written.
pub fn current(store: &Store) -> Result<Ledger> {
    let (mut ledger, active) = (Ledger::read(store)?, store.state()?.active);
    for (attempt, _) in take_started(&mut ledger) {
        let (generation, now_us) =
            (active.unwrap_or(attempt.generation), micros(SystemTime::now()));
        ledger.outcomes.push(attempt.into_start(generation, now_us));
    }
    Ok(ledger)
}

/// Each comes with the path of its file in the cache.
fn take_started(ledger: &mut Ledger) -> Vec<(Attempt, PathBuf)> {
    let cached = libcni::interfaces_of(&ledger.attempts.iter().map(|it| &*it.container).collect());
    let file_of = |attempt: &Attempt| {
        let files = cached.get(&attempt.container)?;
        attempt.interfaces.iter().all(|it| files.contains_key(it)).then_some(())?;
        proof_of_start(files).cloned()
    };
    let started = ledger.attempts.extract_if(.., |attempt| file_of(attempt).is_some());
    started.filter_map(|attempt| file_of(&attempt).map(|file| (attempt, file))).collect()
}

impl Events<'_> {
    /// Counts the pods that have started with nobody looking, as most do, and proves their builds.
    pub fn survey(&mut self) {
        let containers = disk::list(&self.store.path(ATTACHMENTS)).unwrap_or_default();
        let mut containers = BTreeSet::from_iter(containers.iter().filter_map(|it| it.to_str()));
        self.ledger.counts.keep_only(&containers);
        containers.retain(|it| !self.ledger.counts.has(it));
        let cached = libcni::interfaces_of(&containers);
        let Ok(manifest) = self.store.manifest(self.active) else { return };
        let mut unproven = manifest.layers.resolve();
        unproven.retain(|name, row| {
            *self.state.standings.of(name, &row.build.digest) == Standing::Unproven
        });

        let mut proven = Builds::new();
        for container in containers {
            let sandbox = Sandbox::read(self.store, container);
            let has_started = cached.get(container).and_then(proof_of_start).is_some();
            let is_gone = sandbox.records.iter().all(|it| it.deleted.is_some() && !it.refused);
            let is_pod = sandbox.records.iter().any(|it| !it.pod.as_bytes().is_empty());
            if is_pod && (is_gone || has_started) {
                self.ledger.counts.add_setup(container, Ending::of_start(sandbox.is_steered()));
            }
            // A pod that is older than its generation was moved there, and has not run its builds.
            let is_current = sandbox.records.iter().all(|it| {
                it.generation == self.active.0
                    && it.added > manifest.created.0
                    && it.deleted.is_none()
            });
            let is_news = unproven.keys().any(|it| !proven.contains_key(it) && sandbox.has_run(it));
            if has_started && is_current && is_news {
                proven.extend(sandbox.proves(&self.state));
            }
        }
        self.ledger.probation.prove(&proven);
    }

    fn added(&mut self, pod: &str, container: &str, interface: &str) {
        if let Some(known) = self.ledger.attempts.iter_mut().find(|it| it.container == container) {
            known.interfaces.insert(interface.into());
        } else if let Some(mut attempt) =
            self.attempt(pod, &Sandbox::read(self.store, container), container)
        {
            (attempt.began_us, attempt.interfaces) = (self.now_us, [interface.into()].into());
            self.ledger.attempts.push(attempt);
        }
    }

    fn deleted(&mut self, pod: &str, container: &str) {
        let (sandbox, now) = (Sandbox::read(self.store, container), Time::now().0);
        let is_known = self.ledger.outcomes.iter().any(|it| it.container == container);
        let pending = self.ledger.attempts.extract_if(.., |it| it.container == container).last();
        // An old pod may have lost its file in the cache to `heal`, or to a person.
        let is_new = || {
            sandbox
                .records
                .iter()
                .all(|it| it.deleted.is_none() && now.abs_diff(it.added) <= SETUP_WINDOW)
                && !is_known
                && proof_of_start(&sandbox.cached()).is_none()
        };
        let failed =
            pending.or_else(|| self.attempt(pod, &sandbox, container).filter(|_| is_new()));
        if let Some(attempt) = failed {
            self.fail(attempt, &sandbox);
        }
        // The runtime repeats a DEL that has failed.
        let is_repeated = sandbox.records.iter().all(|it| it.deleted.is_some());
        let has_failed =
            self.ledger.outcomes.iter().any(|it| it.container == container && it.has_failed());
        sandbox.set_traced((is_repeated || has_failed).then_some(now));
    }

    fn attempt(&self, pod: &str, sandbox: &Sandbox, container: &str) -> Option<Attempt> {
        let record = sandbox.records.first()?;
        Some(Attempt {
            container: container.into(),
            pod: pod.into(),
            began_us: record.added.saturating_mul(1_000_000),
            generation: Generation(record.generation),
            is_steered: sandbox.is_steered(),
            interfaces: Default::default(),
        })
    }

    fn settle(&mut self) {
        self.ledger.probation.forget_before(self.now_us.saturating_sub(WINDOW * 1_000_000));
        for (attempt, file) in take_started(self.ledger) {
            let (sandbox, pod) = (Sandbox::read(self.store, &attempt.container), &attempt.pod);
            let is_unmoved = sandbox.generation() == Some(attempt.generation);
            let proven = if is_unmoved { sandbox.proves(&self.state) } else { Builds::new() };
            self.ledger.probation.started(pod, attempt.is_steered, &proven, self.now_us);
            self.end(attempt.clone().into_start(self.active, self.now_us));

            if !attempt.is_steered && std::mem::take(&mut self.ledger.owes_recovery) {
                log::info!("pods start again: {pod} has started");
            }
            let is_settled = !self.ledger.needs_tracing(Time::now())
                && !self.ledger.probation.awaits_retry(self.active);
            if !attempt.is_steered && is_unmoved && is_settled {
                self.vouch(&sandbox, &attempt.container, file.as_os_str().as_bytes());
            }
        }
        // No runtime waits this long, so it has died, or the node has restarted.
        let is_awaited =
            |it: &Attempt| self.now_us.abs_diff(it.began_us) / 1_000_000 <= SETUP_WINDOW;
        self.ledger.attempts.retain(is_awaited);
    }

    /// Ends tracing, for as long as the node stays as it was for this pod.
    fn vouch(&self, sandbox: &Sandbox, container: &str, file: &[u8]) -> Option<()> {
        let record = sandbox.records.iter().rfind(|it| it.node.is_some())?;
        let at = memchr::memmem::rfind(file, container.as_bytes())?;
        let cache = [Text::of(&file[..at])?, Text::of(&file[at + container.len()..])?];
        let line = Started { generation: record.generation, node: record.node?, cache }.encode()?;
        let started = disk::open_or_create(&self.store.path(STARTED), disk::PRIVATE_FILE).ok()?;
        started.write_all_at(&line, 0).ok()
    }

    fn fail(&mut self, attempt: Attempt, sandbox: &Sandbox) {
        let Attempt { container, pod, began_us, is_steered, .. } = attempt;
        if fs::remove_file(self.store.path(STARTED)).is_ok() {
            // What stops pods may be something that heal can repair, such as leaked addresses.
            watch::note(self.store, None, Some(Duration::ZERO));
        }
        let (cause, mut unproven) = (sandbox.cause(&self.state), sandbox.proves(&self.state));
        if !unproven.is_empty() {
            self.survey();
            unproven.retain(|name, digest| !self.ledger.probation.is_proven(name, digest));
        }
        // No pod proves an untried build, so it is in doubt only until one has started.
        if self.ledger.outcomes.iter().all(|it| it.generation != self.active || it.has_failed()) {
            unproven.extend(sandbox.ran_with(&self.state, Standing::is_untried));
        }
        let earlier =
            self.ledger.outcomes.iter().rfind(|it| it.pod == pod).filter(|it| it.has_failed());
        // A pod that failed in the same way before a build came says nothing about that build.
        let is_same = |it: &&Outcome| {
            self.ledger.cause_of(it).is_some_and(|it| it.says_the_same(&cause, &pod))
        };
        if let Some(earlier) = earlier.filter(is_same) {
            unproven.retain(|name, _| earlier.unproven.contains(name));
        }
        self.ledger.probation.failed(Setback {
            pod: pod.clone(),
            active: self.active,
            began_us,
            was_steered: is_steered,
            is_late: earlier.is_some(),
            culprit: cause.plugin.clone(),
            words: cause.traced.then(|| cause.to_string()),
            alternatives: sandbox.alternatives(&self.state).unwrap_or_default(),
        });
        self.ledger.add_failure(&pod, &container, cause);
        let (time_us, generation, unproven) =
            (self.now_us, self.active, unproven.into_keys().collect());
        self.end(Outcome { container, pod, time_us, generation, result: Ending::Failed, unproven });
    }

    fn end(&mut self, outcome: Outcome) {
        // A flood of failures must not fill the disk with their records, which heal sweeps late.
        for forgotten in self.ledger.add_outcome(outcome).filter(Outcome::has_failed) {
            let _ = fs::remove_file(self.store.record_path(forgotten.container));
        }
    }
}
