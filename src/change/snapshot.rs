//! Everything that planning may know about a node, as plain data. [`super::observe`] fills it in.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, anyhow};

use super::Request;
use crate::names::{BundleId, Digest, Generation, PluginName, Time};
use crate::netconf::Need;
use crate::source::{BEING_WRITTEN, Selection, Skipped};
use crate::store::attachments::Attachment;
use crate::store::{Build, Builds, Bundle, Manifest, State, Table};
use crate::trial::Subject;

/// Something that was read, or the reason why it could not be.
pub type Reading<T> = Result<T, String>;

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub dir: PathBuf,
    pub now: Time,
    /// Who asks for the change.
    pub user: String,
    pub store: Stored,
    /// What stands at each name in the stable directory.
    pub occupants: BTreeMap<PluginName, Occupant>,
    /// Files in the stable directory whose names no plugin can have.
    pub misnamed: Vec<Skipped>,
    pub program: Program,
    pub k3s: Option<K3s>,
    /// The verified plugins of each of the request's imports.
    pub offers: Vec<Offer>,
    /// The files in the staging area, from which a build can be written or restored.
    pub staged: BTreeSet<Digest>,
    pub configurations: Configurations,
    /// Only root can read them.
    pub attachments: Reading<Vec<Attachment>>,
    /// Generations that a call is reading at this moment.
    pub in_call: BTreeSet<Generation>,
    /// The disk has no room for an adoption or a repair.
    pub is_disk_full: bool,
    /// What the operator should know, whatever the plan turns out to be.
    pub warnings: Vec<String>,
}

/// The contents of the store.
#[derive(Clone, Debug, Default)]
pub struct Stored {
    /// Something of cni-shim's is in the stable directory, if only from an interrupted uninstall.
    pub exists: bool,
    /// It has all the directories and files of an empty store.
    pub is_prepared: bool,
    /// The directory of attachment records is there.
    pub has_records: bool,
    pub state: State,
    pub state_damage: Option<&'static str>,
    /// Also those that an interrupted change left unfinished.
    pub generations: BTreeMap<Generation, Reading<Manifest>>,
    /// Generations with a file that can be written again from the other, and which file it is.
    pub mendable: BTreeMap<Generation, &'static str>,
    pub bundles: BTreeMap<BundleId, Bundle>,
    /// Bundles whose manifest cannot be read.
    pub damaged_bundles: BTreeSet<BundleId>,
    /// Bundles that an interrupted change left with no manifest.
    pub unfinished_bundles: BTreeSet<BundleId>,
    /// The size of each file under `builds`.
    pub builds: BTreeMap<Digest, u64>,
    /// Of the builds that the request may need, those that are missing or damaged. The text
    /// follows "its build".
    pub unusable: BTreeMap<(Digest, PluginName), String>,
    /// Bundles that the meta-plugin form has run.
    pub meta_bundles: BTreeSet<BundleId>,
    /// The meta-plugin form has run with no bundle.
    pub meta_table: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Occupant {
    Nothing,
    DanglingLink,
    Directory,
    /// This release's entry, intact.
    Entry,
    /// An intact entry of another release.
    OtherEntry,
    DamagedEntry,
    /// Somebody's link to an entry.
    LinkToEntry,
    /// One of k3s's own links, with the `bin` of the release that it leads to, if that is there.
    K3sLink(Option<PathBuf>),
    File(File),
}

/// A foreign file.
#[derive(Clone, Debug, PartialEq)]
pub struct File {
    pub verdict: Verdict,
    /// Known if the file was read.
    pub digest: Option<Digest>,
    /// Where it leads, if it is a link out of the stable directory.
    pub link: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// Judging a file runs it as root, so only the files that the request concerns are judged.
    NotAsked,
    Plugin(Loose),
    /// It is no working plugin, for this reason.
    Broken(String),
    BeingWritten,
    /// It may well be a working plugin: the attempt to run it failed, or took too long.
    Unjudged(String),
}

/// A verified plugin that came in no bundle.
#[derive(Clone, Debug, PartialEq)]
pub struct Loose {
    pub build: Build,
    /// From its banner.
    pub version: Option<String>,
}

/// The stable directory's copy of `cni-shim`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Program {
    /// Absent, or damaged.
    Missing,
    Same,
    OtherRelease,
}

/// The k3s whose `data/cni` the stable directory is.
#[derive(Clone, Debug, Default)]
pub struct K3s {
    /// The release that `current` names. There is none half-way through an upgrade.
    pub release: Option<Release>,
    /// For a takeover: the plugins of each release that is to serve a name, by its `bin`.
    pub linked: BTreeMap<PathBuf, Offer>,
    /// The release that the request is to follow, or why it cannot be followed.
    pub upgrade: Option<Reading<Offer>>,
    /// Why `upgrade` was refused before, if it has already failed a trial.
    pub earlier_refusal: Option<String>,
    /// The reason in `upgrade` is the release's trial.
    pub has_failed_trial: bool,
    /// An earlier attempt to follow has left the reason for its failure.
    pub has_failure_note: bool,
    /// Add-ons in a release's own `bin`, where the runtime no longer looks, by that `bin`.
    pub stranded: Vec<(PathBuf, BTreeMap<PluginName, Loose>)>,
    /// k3s's programs that are no plugins, and whose names the request would give an entry.
    pub programs: BTreeMap<PluginName, PathBuf>,
    /// For an uninstall: each name's build, where a release's own binary is identical to it.
    pub originals: BTreeMap<PluginName, PathBuf>,
}

#[derive(Clone, Debug)]
pub struct Release {
    /// What the link `current` says.
    pub target: String,
    pub bin: PathBuf,
    pub plugins: BTreeSet<PluginName>,
}

/// Verified builds that can become a bundle.
#[derive(Clone, Debug)]
pub struct Offer {
    pub label: BundleId,
    /// The user chose the label, so it may not be altered to make it unique.
    pub is_label_given: bool,
    /// Where a repair can look for the builds.
    pub source: String,
    /// The SHA-256 of the source, if that is an archive.
    pub archive: Option<Digest>,
    pub builds: Builds,
    pub extent: Extent,
    pub skipped: Vec<Skipped>,
}

/// How much of its source an offer is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Extent {
    /// The plugins that `--only` named.
    Part,
    /// Its known plugins.
    Whole,
    /// Perhaps more than those, as with `--all`.
    All,
}

/// The node's network configurations.
#[derive(Clone, Debug, Default)]
pub struct Configurations {
    /// `--conf-dir`.
    pub given_dir: Option<PathBuf>,
    /// The directory that was read.
    pub dir: Option<PathBuf>,
    /// The files there that could be read.
    pub files: Vec<PathBuf>,
    pub needs: Vec<Need>,
    /// The networks that a trial would try.
    pub networks: Vec<Subject>,
}

impl Snapshot {
    /// A node with nothing on it.
    pub fn empty(dir: PathBuf, now: Time) -> Self {
        Self {
            dir,
            now,
            user: String::new(),
            store: Stored::default(),
            occupants: BTreeMap::new(),
            misnamed: Vec::new(),
            program: Program::Missing,
            k3s: None,
            offers: Vec::new(),
            staged: BTreeSet::new(),
            configurations: Configurations::default(),
            attachments: Ok(Vec::new()),
            in_call: BTreeSet::new(),
            is_disk_full: false,
            warnings: Vec::new(),
        }
    }

    pub fn occupant(&self, name: &PluginName) -> &Occupant {
        self.occupants.get(name).unwrap_or(&Occupant::Nothing)
    }

    pub fn files(&self) -> impl Iterator<Item = (&PluginName, &File)> {
        self.occupants.iter().filter_map(|(name, occupant)| Some((name, occupant.file()?)))
    }

    pub fn attachments(&self) -> Result<&[Attachment]> {
        self.attachments.as_deref().map_err(|reason| anyhow!("{reason}"))
    }

    /// Why a build is not in the store and cannot be put there, in words that follow "its build".
    pub fn loss(&self, name: &PluginName, build: &Build) -> Option<&String> {
        let damage = self.store.unusable.get(&(build.digest.clone(), name.clone()));
        damage.filter(|_| !self.staged.contains(&build.digest))
    }

    /// The release that k3s runs, if no sync has brought it yet.
    pub fn unseen_release(&self) -> Option<&Release> {
        let release = self.k3s.as_ref()?.release.as_ref()?;
        (self.store.state.k3s_seen.as_ref() != Some(&release.target)).then_some(release)
    }
}

impl Stored {
    /// The active generation's table, or an empty one before the first.
    pub fn table(&self) -> Result<&Table> {
        static EMPTY: Table = Table::new();
        let Some(active) = self.state.active else { return Ok(&EMPTY) };
        self.manifest(active).map(|manifest| &manifest.table).map_err(|error| {
            error.context(format!(
                "generation {active} is active and damaged; run `cni-shim sync`, and if that \
                 fails, name another to `cni-shim rollback`"
            ))
        })
    }

    pub fn manifest(&self, number: Generation) -> Result<&Manifest> {
        match self.generations.get(&number) {
            Some(manifest) => manifest.as_ref().map_err(|reason| anyhow!("{reason}")),
            None => Err(anyhow!("generation {number} is missing")),
        }
    }

    /// The generations that can be made active, oldest first.
    pub fn retained(&self) -> impl Iterator<Item = Generation> {
        self.generations.keys().copied().filter(|number| Some(*number) <= self.state.last)
    }

    /// The generation that `rollback` returns to, unless it only undoes an installer's file.
    pub fn rollback_goal(&self, named: Option<Generation>) -> Option<Generation> {
        named.or_else(|| self.manifest(self.state.active?).ok()?.parent)
    }

    /// "portmap of core@1.9.1", if a stored bundle has this build.
    pub fn describe_build(&self, name: &PluginName, digest: &Digest) -> Option<String> {
        let has_it = |it: &&Bundle| it.builds.get(name).is_some_and(|it| it.digest == *digest);
        self.bundles.values().find(has_it).map(|bundle| format!("{name} of {}", bundle.id))
    }

    /// Whether a bundle was in the store, and has no readable manifest now.
    pub fn has_lost(&self, id: &BundleId) -> bool {
        let manifests = self.retained().filter_map(|number| self.manifest(number).ok());
        let is_named = manifests.flat_map(|it| it.table.values()).any(|row| row.bundle == *id);
        self.damaged_bundles.contains(id) || is_named && !self.bundles.contains_key(id)
    }

    /// Whether the log has this command. It tells a repeated `remove` from a mistyped one.
    pub fn has_logged(&self, command: &str) -> bool {
        self.state.log.iter().any(|event| event.command == command)
    }
}

impl Occupant {
    pub fn file(&self) -> Option<&File> {
        match self {
            Self::File(file) => Some(file),
            _ => None,
        }
    }

    /// The build that it is, if it is a foreign file that was found to be a working plugin.
    pub fn build(&self) -> Option<&Build> {
        match &self.file()?.verdict {
            Verdict::Plugin(plugin) => Some(&plugin.build),
            _ => None,
        }
    }

    /// Whether cni-shim wrote it.
    pub fn is_own_entry(&self) -> bool {
        matches!(self, Self::Entry | Self::OtherEntry | Self::DamagedEntry)
    }

    /// Whether replacing it would lose something that somebody else put there.
    pub fn is_foreign(&self) -> bool {
        matches!(self, Self::File(_) | Self::Directory)
    }
}

impl Configurations {
    /// Takes the plugins that are known to the catalog or named in a configuration.
    pub fn selection(&self) -> Selection {
        let configured = self.needs.iter().map(|need| need.plugin.clone()).collect();
        Selection { configured, ..Selection::default() }
    }

    /// Which of the stable directory's files a takeover takes.
    pub fn takeover_selection(&self, request: &Request) -> Selection {
        match request {
            Request::TakeOver { only, all, .. } => {
                Selection { only: only.clone(), all: *all, ..self.selection() }
            }
            _ => self.selection(),
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NotAsked => formatter.write_str("it was not examined"),
            Self::Plugin(_) => formatter.write_str("it is a working plugin"),
            Self::Broken(reason) => formatter.write_str(reason),
            Self::BeingWritten => formatter.write_str(BEING_WRITTEN),
            Self::Unjudged(reason) => {
                write!(formatter, "it could not be judged ({reason}); try again")
            }
        }
    }
}
