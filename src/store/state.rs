//! The state file: everything about a store that changes. Replacing it is the atomic switch.
//!
//! Its first line is what entries read. The rest is JSON, from which that line is derived.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use cni_shim_entry::head::{self, Head};
use cni_shim_entry::k3s::followed;
use cni_shim_entry::layout::STATE;
use cni_shim_entry::route::Fault;
use serde::{Deserialize, Serialize};

use super::disk::{self, At};
use super::{Declared, Row, Store, to_json};
use crate::k3s::Release;
use crate::names::{BundleId, Digest, Generation, PluginName, Time};

/// How many changes the log keeps.
pub const LOG_MAX: usize = 100;

const FAILED_TRIAL: &str = "failed-trial";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// `None` only while every bundle was installed with `--no-activate`.
    pub active: Option<Generation>,
    /// The highest number given. A generation above it is debris of an interrupted change.
    pub last: Option<Generation>,
    /// The generation of the plugins that were there before cni-shim. It is never pruned.
    pub original: Option<Generation>,
    /// Bundles that were installed and not yet activated.
    pub waiting: BTreeSet<BundleId>,
    /// Names that were foreign files. A rollback to before then gives the file back.
    #[serde(default)]
    pub adopted: BTreeMap<PluginName, Adoption>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub declared: Option<Declared>,
    /// Add-ons that were taken from a k3s release's own `bin`.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub rescued: BTreeSet<PluginName>,
    /// What k3s's `current` link said at the last sync. In k3s's image, which has no such link, it
    /// is the size and the Unix time of `/bin/cni`.
    pub k3s_seen: Option<String>,
    /// Calls do not follow k3s.
    pub no_follow: bool,
    /// The remembered `--conf-dir`.
    pub conf_dir: Option<PathBuf>,
    /// Calls are traced between these two times, so a clock that is set back ends tracing too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trace_from: Option<Time>,
    pub trace_until: Option<Time>,
    /// The latest changes, oldest first.
    pub log: Vec<Event>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Adoption {
    /// The generation that adopted the file.
    pub since: Generation,
    /// The file, whatever has served its name since.
    pub row: Row,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub time: Time,
    pub command: String,
    /// The generation that was active afterwards.
    pub generation: Option<Generation>,
    /// Who ran the command. Earlier releases did not record it.
    #[serde(default)]
    pub user: Option<String>,
    /// For each bundle that it brought, the SHA-256 of the archive or the file. For several files
    /// it is that of their `sha256sum` lines.
    #[serde(default)]
    pub sources: BTreeMap<BundleId, Digest>,
}

impl State {
    /// Whether a first change has been made.
    pub fn is_managed(&self) -> bool {
        self.last.is_some() || !self.log.is_empty()
    }

    /// Whether the declaration has this name.
    pub fn is_pinned(&self, name: &PluginName) -> bool {
        self.declared.as_ref().is_some_and(|declared| declared.pinned.contains_key(name))
    }

    pub fn follows_k3s(&self) -> bool {
        self.k3s_seen.is_some() && !self.no_follow
    }

    /// When tracing ends, if it is on.
    pub fn tracing_until(&self, now: Time) -> Option<Time> {
        self.trace_until.filter(|_| self.head().is_tracing(now.0))
    }

    pub fn describe_tracing(&self, now: Time) -> String {
        self.tracing_until(now)
            .map_or("tracing is off".into(), |end| format!("tracing is on until {end}"))
    }

    fn head(&self) -> Head {
        let seen = self.k3s_seen.as_ref().filter(|_| self.follows_k3s());
        Head {
            generation: self.active.map_or(0, |active| active.0),
            followed: seen.map(|target| followed(target.as_bytes())),
            trace_from: self.trace_from.map_or(0, |from| from.0),
            trace_until: self.trace_until.map_or(0, |until| until.0),
        }
    }
}

impl Store {
    /// The state, or the best that can be made of a damaged one.
    pub fn state(&self) -> Result<State> {
        Ok(self.read_state()?.0)
    }

    /// Like [`Self::state`], and says what is wrong with the file if it should be written again.
    pub fn read_state(&self) -> Result<(State, Option<&'static str>)> {
        let path = self.path(STATE);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            bytes => bytes.at("read", &path)?,
        };
        let (line, json) = bytes.split_at(bytes.len().min(head::WIDTH));
        match (Head::decode(line), serde_json::from_slice::<State>(json)) {
            (Err(Fault::NewerFormat), _) => bail!(
                "{} is of a newer format than this cni-shim's; upgrade cni-shim",
                path.display()
            ),
            (Ok(head), Ok(state)) if head == state.head() => Ok((state, None)),
            (Err(_), Ok(state)) => Ok((state, Some("its first line is damaged"))),
            (head, _) => self.recover_state(head.ok()),
        }
    }

    /// A state is written before the first generation is. So if there are generations and no
    /// readable state, the state was lost.
    fn recover_state(&self, head: Option<Head>) -> Result<(State, Option<&'static str>)> {
        let generations = self.generations()?;
        let Some(&last) = generations.last() else { return Ok((State::default(), None)) };
        let is_intact = |number: &&Generation| self.manifest(**number).is_ok();
        let (active, damage) = match head {
            Some(head) => (Some(Generation(head.generation)), "its settings and log are lost"),
            None => (
                generations.iter().rfind(is_intact).copied(),
                "it is lost, so the newest generation is taken for the active one",
            ),
        };
        let state = State {
            active: active.filter(|active| active.0 > 0),
            last: Some(last),
            original: generations.first().copied().filter(|first| first.0 == 1),
            // Which release was seen is lost. Taking the present one changes no plugin.
            k3s_seen: self.k3s().and_then(|k3s| k3s.release()).map(|release| release.target),
            no_follow: head.is_some_and(|head| head.followed.is_none()),
            ..State::default()
        };
        Ok((state, Some(damage)))
    }

    pub fn write_state(&self, state: &State) -> Result<()> {
        let line = state.head().encode().context("the state does not fit its first line")?;
        self.replace(&self.path(STATE), &[&line[..], &to_json(state)?].concat())
    }

    /// The release that k3s runs, if it is whole and no sync has brought it yet.
    pub fn unseen_release(&self, state: &State) -> Option<Release> {
        let release = self.k3s()?.release()?;
        (state.k3s_seen.as_ref() != Some(&release.target)).then_some(release)
    }

    /// A file that calls lock to elect one that syncs. Only its owner can open it, so nobody else
    /// can hold an upgrade off.
    pub fn sync_lock_path(&self) -> PathBuf {
        self.path("sync-lock")
    }

    /// After a sync that failed this file holds the reason, and the time of its last change is when.
    pub fn sync_mark_path(&self) -> PathBuf {
        self.path("sync-failure")
    }

    /// Leaves the reason for `status` and `doctor`, and holds the next try off.
    pub fn note_sync_failure(&self, reason: &str) {
        log::error!("{}: cannot follow k3s's upgrade: {reason}", self.dir().display());
        let _ = fs::remove_file(self.path(FAILED_TRIAL));
        if let Ok(mut mark) = disk::open_or_create(&self.sync_mark_path(), disk::PUBLIC_FILE) {
            // On a full disk a length can be set, though no byte can be written.
            let written = mark.write_all(reason.as_bytes()).map_or(1, |()| reason.len());
            let _ = mark.set_len(written as u64);
        }
    }

    /// Tells calls not to wait for this sync, by giving its lock file a length.
    pub fn note_trial_start(&self) {
        if let Ok(gate) = disk::open_or_create(&self.sync_lock_path(), disk::PRIVATE_FILE) {
            let _ = gate.set_len(1);
        }
    }

    /// `release` is what k3s's `current` link says. It follows [`Self::note_sync_failure`]. If it
    /// cannot be written, a call tries the release again.
    pub fn note_failed_trial(&self, release: &str) {
        let _ = self.replace(&self.path(FAILED_TRIAL), release.as_bytes());
    }

    /// The release of k3s that failed its trial, if that is why the last sync failed.
    pub fn failed_trial(&self) -> Option<String> {
        fs::read_to_string(self.path(FAILED_TRIAL)).ok()
    }

    pub fn clear_sync_failure(&self) -> Result<()> {
        let _ = fs::remove_file(self.path(FAILED_TRIAL));
        fs::write(self.sync_mark_path(), "").at("write", &self.sync_mark_path())
    }

    /// Why the last sync that a call started failed, if none has succeeded since.
    pub fn sync_failure(&self) -> Option<String> {
        match &*fs::read_to_string(self.sync_mark_path()).ok()? {
            "" => None,
            "\0" => Some("the disk was full".into()),
            reason => Some(reason.into()),
        }
    }
}
