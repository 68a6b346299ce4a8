//! Everything that planning may know about a node, as plain data. [`super::observe`] fills it in.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};

use super::request::Request;
use crate::k3s::Release;
use crate::names::{BundleId, Digest, Generation, PluginName, Time};
use crate::netconf::Need;
use crate::source::foreign::File;
use crate::source::{Offer, Selection, Skipped};
use crate::store::attachments::Attachment;
use crate::store::{Build, Bundle, Manifest, Standing, State, Store, Table};
use crate::trial::Subject;
use crate::version::Version;

/// Something that was read, or the reason why it could not be.
pub type Reading<T> = Result<T, String>;

#[derive(Clone, Debug, Default)]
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
    pub k3s: K3s,
    /// The files of packages that are followed, where they are not what was last offered.
    pub packages: BTreeMap<PluginName, File>,
    /// For an uninstall: each name's file in k3s's release or in a package, if that is its build.
    pub originals: BTreeMap<PluginName, PathBuf>,
    /// The verified plugins of each of the request's imports.
    pub offers: Vec<Offer>,
    /// Of the builds that compete with one of the operator's.
    pub versions: BTreeMap<(PluginName, Digest), Version>,
    pub configurations: Configurations,
    pub attachments: Vec<Attachment>,
    /// Why those could not be read, if so. Only root can read them.
    pub attachments_error: Option<String>,
    /// For a takeover: how many pods the runtime lists.
    pub running_pods: usize,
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
    /// It may have files of format 1. They have been read as format 2.
    pub needs_migration: bool,
    /// All else here was read from that store, which k3s has left for this one.
    pub moved_from: Option<Store>,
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
    /// The files that entries have displaced, by the paths that they have after an uninstall.
    pub displaced: Vec<PathBuf>,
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

/// The stable directory's copy of `cni-shim`.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Program {
    /// Absent, or damaged.
    #[default]
    Missing,
    Same,
    /// Other bytes, of this version or an earlier one.
    Replaceable,
    Later(semver::Version),
}

/// The k3s whose `data/cni` the stable directory is.
#[derive(Clone, Debug, Default)]
pub struct K3s {
    pub is_present: bool,
    /// The release that `current` names. There is none half-way through an upgrade.
    pub release: Option<Release>,
    /// The plugins that it bundles.
    pub plugins: BTreeSet<PluginName>,
    /// Its other programs, which an entry of the same name would take over.
    pub programs: BTreeMap<PluginName, PathBuf>,
    /// For a takeover or `adopt`: that release and those that links lead to, by their `bin`.
    pub linked: BTreeMap<PathBuf, Offer>,
    /// The release that the request is to follow, or why it cannot be read.
    pub upgrade: Option<Reading<Offer>>,
    /// Add-ons in directories where the runtime no longer looks, each with its directory.
    pub stranded: BTreeMap<PluginName, (PathBuf, File)>,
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
    pub fn occupant(&self, name: &PluginName) -> &Occupant {
        self.occupants.get(name).unwrap_or(&Occupant::Nothing)
    }

    pub fn files(&self) -> impl Iterator<Item = (&PluginName, &File)> {
        self.occupants.iter().filter_map(|(name, occupant)| Some((name, occupant.file()?)))
    }

    pub fn attachments(&self) -> Result<&[Attachment]> {
        self.attachments_error.as_ref().map_or(Ok(&self.attachments), |why| Err(anyhow!("{why}")))
    }

    /// The order of two builds' versions, if both are known and of one project.
    pub fn compare(&self, name: &PluginName, a: &Build, b: &Build) -> Option<Ordering> {
        let version = |build: &Build| self.versions.get(&(name.clone(), build.digest.clone()));
        version(a)?.compare(version(b)?)
    }

    /// Which of the stable directory's files a request adopts, besides those over entries.
    pub fn selection(&self, request: &Request) -> Selection {
        let known = self.configurations.selection();
        match request {
            Request::TakeOver { only, all, .. } if !self.store.state.is_managed() => {
                Selection { only: only.clone(), all: *all, ..known }
            }
            _ => known,
        }
    }
}

impl Stored {
    /// `None` before the first generation.
    pub fn active(&self) -> Result<Option<&Manifest>> {
        let Some(active) = self.state.active else { return Ok(None) };
        self.manifest(active).map(Some).with_context(|| {
            format!(
                "generation {active} is active and damaged; run `cni-shim sync`, and if that \
                 fails, name another to `cni-shim rollback`"
            )
        })
    }

    pub fn table(&self) -> Result<Table> {
        Ok(self.active()?.map(|active| active.layers.resolve()).unwrap_or_default())
    }

    pub fn manifest(&self, number: Generation) -> Result<&Manifest> {
        match self.generations.get(&number) {
            Some(manifest) => manifest.as_ref().map_err(|reason| anyhow!("{reason}")),
            None => Err(anyhow!("generation {number} is missing")),
        }
    }

    /// The generations that can be made active, oldest first.
    pub fn retained(&self) -> impl DoubleEndedIterator<Item = Generation> {
        self.generations.keys().copied().filter(|number| Some(*number) <= self.state.last)
    }

    /// The manifests of those, where they can be read.
    pub fn manifests(&self) -> impl DoubleEndedIterator<Item = &Manifest> {
        self.retained().filter_map(|number| self.manifest(number).ok())
    }

    /// What an untried build is compared with, and gives way to if it fails: the latest generation
    /// whose build of that name is neither untried nor rejected in `state`.
    pub fn fallback(&self, state: &State, name: &PluginName) -> Option<&Manifest> {
        self.manifests().rfind(|manifest| {
            let wish = manifest.layers.top(name);
            let standing = wish.map(|wish| state.standings.of(name, &wish.row.build.digest));
            matches!(standing, Some(Standing::Unproven | Standing::Proven))
        })
    }

    /// Whether a retained generation runs this build.
    pub fn has_served(&self, name: &PluginName, digest: &Digest) -> bool {
        self.manifests()
            .filter_map(|it| it.layers.top(name))
            .any(|it| it.row.build.digest == *digest)
    }

    /// "portmap of core@1.9.1", if a stored bundle has this build.
    pub fn describe_build(&self, name: &PluginName, digest: &Digest) -> Option<String> {
        let has_it = |it: &&Bundle| it.builds.get(name).is_some_and(|it| it.digest == *digest);
        self.bundles.values().find(has_it).map(|bundle| format!("{name} of {}", bundle.id))
    }

    /// Whether a bundle was in the store, and has no readable manifest now.
    pub fn has_lost(&self, id: &BundleId) -> bool {
        let mut wishes = self.manifests().flat_map(|manifest| manifest.layers.wishes());
        self.damaged_bundles.contains(id)
            || !self.bundles.contains_key(id) && wishes.any(|(_, wish)| wish.row.bundle == *id)
    }
}

impl Occupant {
    pub fn file(&self) -> Option<&File> {
        match self {
            Self::File(file) => Some(file),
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

    /// The bundles that the meta-plugin form is to run, each with the file that names it.
    pub fn bundles(&self) -> impl Iterator<Item = (BundleId, &Path)> {
        self.needs
            .iter()
            .filter_map(|need| Some((need.bundle.as_ref()?.parse().ok()?, &*need.file)))
    }
}
