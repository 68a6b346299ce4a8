//! The state file: everything about a store that changes. Replacing it is the atomic switch.
//!
//! Its first line is what entries read. The rest is JSON, from which that line is derived.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result};
use cni_shim_entry::head::Head;
use cni_shim_entry::k3s::followed;
use cni_shim_entry::layout::STATE;
use serde::{Deserialize, Serialize};

use super::dir::to_json;
use super::standing::Standings;
use super::{Layers, Row, Store, Table, disk};
use crate::k3s::Release;
use crate::names::{BundleId, Digest, Generation, PluginName, Time};
use crate::node::Runtime;

/// How many changes the log keeps.
pub const LOG_MAX: usize = 100;

/// The same bytes again. They stand in for a state file that is damaged.
pub(super) const STATE_COPY: &str = "state-copy";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// `None` only while every bundle was installed with `--no-activate`.
    pub active: Option<Generation>,
    /// The highest number given. A generation above it is debris of an interrupted change.
    pub last: Option<Generation>,
    /// The generation of the plugins that were there before cni-shim. It is never pruned.
    pub original: Option<Generation>,
    /// Bundles that the operator installed, and that wait for `use` or `remove`.
    pub waiting: BTreeSet<BundleId>,
    pub offered: Offered,
    pub standings: Standings,
    /// Only `sync` by hand follows k3s.
    pub no_follow: bool,
    /// There is no timer, and a `heal` that a call starts only syncs.
    #[serde(default)]
    pub no_heal: bool,
    /// The remembered `--conf-dir`.
    pub conf_dir: Option<PathBuf>,
    /// Calls are traced between these two times, so a clock that is set back ends tracing too.
    pub trace_from: Option<Time>,
    pub trace_until: Option<Time>,
    /// How often the store has gone with k3s to another data directory. Of two copies, the one with
    /// the higher count is the later.
    pub moves: u64,
    /// The latest changes, oldest first.
    pub log: Vec<Event>,
}

/// What each source last offered. A source is acted on once for each change of its content, so
/// whatever the operator does afterwards lasts until the source changes again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offered {
    pub declaration: Option<OfferedDeclaration>,
    pub k3s: Option<OfferedRelease>,
    /// The files of installers and packages.
    pub files: BTreeMap<PluginName, OfferedFile>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OfferedDeclaration {
    /// A hash of the declaration's items, and of the builds that their sources gave.
    pub content: Digest,
    pub rows: Table,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OfferedRelease {
    /// What k3s's `current` link said. In k3s's image, which has no such link, it is the size and
    /// the Unix time of `/bin/cni`.
    pub target: String,
    /// That of its `cni`, if it was read.
    pub sha256: Option<Digest>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OfferedFile {
    pub sha256: Option<Digest>,
    /// Where it is saved. `None` if it was left in place, or the operator has removed it.
    pub bundle: Option<BundleId>,
    /// The package's file, if the name was a link to that. It is followed from then on.
    pub link: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub time: Time,
    pub command: String,
    /// The generation that was active afterwards.
    pub generation: Option<Generation>,
    /// Who ran the command. Release 0.1 did not record it.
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

    pub fn follows_k3s(&self) -> bool {
        self.offered.k3s.is_some() && !self.no_follow
    }

    /// Whether this release of k3s has been acted on. `target` is what its link says.
    pub fn has_seen(&self, target: &str) -> bool {
        self.offered.k3s.as_ref().is_some_and(|seen| seen.target == target)
    }

    /// Why this release of k3s was refused, if it was.
    pub fn refusal_of(&self, target: &str) -> Option<&str> {
        let seen = self.offered.k3s.as_ref().filter(|seen| seen.target == target)?;
        self.standings.refusal_of(seen.sha256.as_ref()?)
    }

    /// What the declaration last asked for a name.
    pub fn declared(&self, name: &PluginName) -> Option<&Row> {
        self.offered.declaration.as_ref()?.rows.get(name)
    }

    /// The names for which the declared layer is not what the declaration last offered, because a
    /// command on the node has changed it since.
    pub fn held<'a>(&'a self, layers: &'a Layers) -> BTreeSet<&'a PluginName> {
        let Some(declaration) = &self.offered.declaration else { return BTreeSet::new() };
        let is_held = |name: &&PluginName| {
            let active = layers.stack(name).declared.as_ref().map(|wish| &wish.row.build.digest);
            active != self.declared(name).map(|row| &row.build.digest)
        };
        declaration.rows.keys().chain(layers.names()).filter(is_held).collect()
    }

    /// The directory of network configurations: the one given, remembered, or used by the runtime.
    pub fn conf_dir(&self, given: Option<&PathBuf>, runtime: Option<&Runtime>) -> Option<PathBuf> {
        given.or(self.conf_dir.as_ref()).or(runtime.map(|runtime| &runtime.conf_dir)).cloned()
    }

    /// When tracing ends, if it is on.
    pub fn tracing_until(&self, now: Time) -> Option<Time> {
        self.trace_until.filter(|_| self.head().is_tracing(now.0))
    }

    pub fn describe_tracing(&self, now: Time) -> String {
        self.tracing_until(now)
            .map_or("tracing is off".into(), |end| format!("tracing is on {}", end.as_end()))
    }

    pub(super) fn head(&self) -> Head {
        let seen = self.offered.k3s.as_ref().filter(|_| self.follows_k3s());
        Head {
            generation: self.active.map_or(0, |active| active.0),
            followed: seen.map(|seen| followed(seen.target.as_bytes())),
            trace_from: self.trace_from.map_or(0, |from| from.0),
            trace_until: self.trace_until.map_or(0, |until| until.0),
        }
    }
}

impl Store {
    pub fn write_state(&self, state: &State) -> Result<()> {
        let line = state.head().encode().context("the state does not fit its first line")?;
        let bytes = [&line[..], &to_json(state)?].concat();
        // Both take their room before the switch.
        for name in [STATE, STATE_COPY] {
            disk::write(&self.staging_dir().join(name), bytes.as_slice(), disk::PUBLIC_FILE)?;
        }
        for name in [STATE, STATE_COPY] {
            disk::rename(&self.staging_dir().join(name), &self.path(name))?;
        }
        disk::sync(&self.root())
    }

    /// The release that k3s runs, if it is whole and has not been acted on.
    pub fn unseen_release(&self, state: &State) -> Option<Release> {
        self.k3s()?.release().filter(|release| !state.has_seen(&release.target))
    }
}
