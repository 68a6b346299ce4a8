//! The stable directory as a request would leave it, and the switches that lead there.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::Serialize;

use crate::names::{BundleId, Digest, Generation, PluginName, Time};
use crate::source::Skipped;
use crate::store::attachments::Attachment;
use crate::store::{Bundle, Event, LOG_MAX, Layers, Manifest, Row, State, Table};

#[derive(Clone, Debug, Default)]
pub struct Target {
    pub state: State,
    /// A planner edits these, and then calls [`Self::commit`].
    pub layers: Layers,
    /// The manifest of the generation that `state` makes active.
    pub active: Option<Manifest>,
    pub switches: Vec<Switch>,
    /// The manifests that are new, or whose layers have changed.
    pub manifests: BTreeMap<Generation, Manifest>,
    /// Those in the store, and those that this change adds.
    pub bundles: BTreeMap<BundleId, Bundle>,
    /// What the checks compare new builds with: the table that pods have been running on.
    pub baseline: Table,
    /// The builds that came by themselves, from k3s, a package or an installer.
    pub arrivals: Table,
    /// What is to stand at each name. A name that is not here is left as it is.
    pub files: BTreeMap<PluginName, DesiredFile>,
    /// The stable directory is to get the running `cni-shim`.
    pub replaces_program: bool,
    pub store: StoreFate,
    /// The bundles that `remove` named. The meta-plugin form no longer keeps them.
    pub removed_bundles: BTreeSet<BundleId>,
    /// Attachments that move to the active generation.
    pub released: Vec<Attachment>,
    /// How many generations to keep besides the active one, if the change prunes.
    pub keep: Option<usize>,
    /// Pruning is what was asked for, and so counts as a change.
    pub is_pruning_asked: bool,
    /// Reasons to refuse the change, which `--force` overrides.
    pub objections: Vec<String>,
    pub remarks: Remarks,
    pub author: Author,
}

/// What the log says of each event of a change.
#[derive(Clone, Debug, Default)]
pub struct Author {
    pub now: Time,
    pub user: String,
    /// The digest of each source that has been read since the last event.
    pub sources: BTreeMap<BundleId, Digest>,
}

/// One atomic switch to another generation.
#[derive(Clone, Debug, Serialize)]
pub struct Switch {
    pub generation: Generation,
    pub command: String,
    pub changes: Vec<Difference>,
    #[serde(skip)]
    pub table: Table,
    /// The state that makes it active.
    #[serde(skip)]
    pub state: State,
}

/// How one name differs between two tables.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Difference {
    pub plugin: PluginName,
    pub from: Option<BundleId>,
    pub to: Option<BundleId>,
    /// Afterwards it keeps a build that the latest version of its bundle lacks.
    pub carried: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum DesiredFile {
    Entry,
    /// A copy of this build.
    Copy(Row),
    /// The link of k3s or a package.
    Link(PathBuf),
    Nothing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum StoreFate {
    /// Not created, not migrated and not repaired.
    #[default]
    LeftAlone,
    /// Whichever of those it needs.
    Sound,
    Removed,
}

/// What the user is told, beyond what the ops say.
#[derive(Clone, Debug, Default)]
pub struct Remarks {
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    pub skipped: Vec<Skipped>,
    /// Why k3s's upgrade is not followed.
    pub unfollowed: Option<String>,
    /// A note explains why something that the user may have meant was not done.
    pub fell_short: bool,
}

impl Remarks {
    pub fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }

    pub fn warn(&mut self, warning: impl Into<String>) {
        self.warnings.push(warning.into());
    }
}

impl Target {
    /// Makes the edited layers the active ones, and returns whether they differ. Only a different
    /// table takes a new generation, so that each step of `rollback` changes what pods run.
    pub fn commit(&mut self, command: String) -> bool {
        let active = self.active.clone();
        let earlier = active.as_ref().map(|it| it.layers.clone()).unwrap_or_default();
        match active {
            _ if earlier == self.layers => return false,
            Some(active) if earlier.resolve() == self.layers.resolve() => {
                self.activate(command, active)
            }
            _ => self.advance(command, self.state.active),
        }
        true
    }

    /// Gives the edited layers a new generation.
    pub fn advance(&mut self, command: String, parent: Option<Generation>) {
        let (number, created) = (Generation::after(self.state.last), self.author.now);
        self.state.last = Some(number);
        let layers = self.layers.clone();
        let manifest = Manifest { number, parent, created, command: command.clone(), layers };
        self.manifests.insert(number, manifest.clone());
        self.activate(command, manifest);
    }

    /// Makes a generation the active one, and gives it the edited layers.
    pub fn activate(&mut self, command: String, mut manifest: Manifest) {
        let (generation, table) = (manifest.number, self.layers.resolve());
        if manifest.layers != self.layers {
            manifest.layers = self.layers.clone();
            self.manifests.insert(generation, manifest.clone());
        }
        let earlier = self.active.replace(manifest).map(|it| it.layers.resolve());
        let is_switch = self.state.active.replace(generation) != Some(generation);
        self.state.waiting.retain(|bundle| table.values().all(|row| row.bundle != *bundle));
        self.log(command.clone());
        if is_switch {
            let changes = differences(&earlier.unwrap_or_default(), &table);
            let state = self.state.clone();
            self.switches.push(Switch { generation, command, changes, table, state });
        }
    }

    pub fn log(&mut self, command: String) {
        let Author { now, user, sources } = &mut self.author;
        let (time, user, sources) = (*now, Some(user.clone()), std::mem::take(sources));
        let log = &mut self.state.log;
        log.push(Event { time, command, generation: self.state.active, user, sources });
        log.drain(..log.len().saturating_sub(LOG_MAX));
    }
}

/// The digest of the build that `table` gives a name.
pub fn digest_in<'a>(table: &'a Table, name: &PluginName) -> Option<&'a Digest> {
    table.get(name).map(|row| &row.build.digest)
}

fn differences(before: &Table, after: &Table) -> Vec<Difference> {
    let names: BTreeSet<_> = before.keys().chain(after.keys()).collect();
    let changed = names.into_iter().filter(|name| before.get(*name) != after.get(*name));
    let difference = |name: &PluginName| Difference {
        plugin: name.clone(),
        from: before.get(name).map(|row| row.bundle.clone()),
        to: after.get(name).map(|row| row.bundle.clone()),
        carried: after.get(name).is_some_and(|row| row.carried),
    };
    changed.map(difference).collect()
}
