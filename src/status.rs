//! What a stable directory holds, as one value.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;

use crate::k3s;
use crate::names::{BundleId, Digest, Generation, PluginName, Time};
use crate::pods::{Pod, Pods};
use crate::store::attempt::Attempt;
use crate::store::last_heal::LastHeal;
use crate::store::top::Kind;
use crate::store::{
    self, Build, Depth, Judge, Layers, Origin, Row, Standing, State, Store, Wish, hash_file,
};
use crate::{node, os, source, verify, version};

#[derive(Debug, Serialize)]
pub struct Status {
    pub dir: PathBuf,
    pub managed: bool,
    pub generation: Option<Generation>,
    /// The bundles in the active table.
    pub bundles: BTreeSet<BundleId>,
    pub conf_dir: Option<PathBuf>,
    pub k3s: Option<Following>,
    /// Set once `apply` has pinned a name.
    pub declaration: Option<Declaration>,
    pub plugins: Vec<Plugin>,
    /// Entries that the active table lacks, and that stay for the DEL of older attachments.
    pub retired: Vec<String>,
    pub foreign: Vec<Foreign>,
    pub attachments: Attachments,
    pub tracing_until: Option<Time>,
    /// `heal` runs by itself, as it does unless `--no-heal` was given.
    pub heals: bool,
    pub last_heal: Option<LastHeal>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Following {
    pub follows: bool,
    /// k3s runs a release that no sync has brought yet.
    pub sync_due: bool,
    pub sync_failure: Option<String>,
    /// The release that k3s runs was refused, so only `cni-shim sync` tries it again.
    pub failed_trial: bool,
    /// The release that k3s runs, as `k3s@VERSION`.
    pub release: Option<String>,
    /// Its plugins that another release of k3s serves.
    pub held_back: BTreeSet<PluginName>,
    /// Its plugins that an override serves, each with the override's bundle.
    pub hidden: BTreeMap<PluginName, BundleId>,
}

#[derive(Debug, Serialize)]
pub struct Declaration {
    /// The declared bundle of each name.
    pub pinned: BTreeMap<PluginName, BundleId>,
    /// The names that a command on this node has moved. `apply` leaves them until the file changes.
    pub held: Vec<PluginName>,
}

#[derive(Debug, Serialize)]
pub struct Plugin {
    pub name: PluginName,
    pub bundle: BundleId,
    /// The version that the build itself gives, in its banner.
    pub version: Option<String>,
    pub sha256: Digest,
    pub size: u64,
    pub cni_versions: Vec<String>,
    /// Who brought the build.
    pub origin: Origin,
    #[serde(flatten)]
    pub standing: Standing,
    /// The other builds that k3s, a package or an installer offers, and that were rejected.
    pub rejected: Vec<Rejected>,
    /// The latest version of its bundle lacks it, so it keeps its last build.
    pub carried: bool,
    pub entry: Entry,
    /// The file that serves the name in place of the build, if its entry is overwritten.
    pub overwritten_by: Option<Overwrite>,
    /// What is wrong with its build, as far as the size and the mode tell.
    pub damage: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Rejected {
    pub sha256: Digest,
    pub by: Judge,
}

/// Neither field is known while the file is being written, or if it cannot be read.
#[derive(Debug, Serialize)]
pub struct Overwrite {
    pub version: Option<String>,
    pub sha256: Option<Digest>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Entry {
    Ok,
    Missing,
    Damaged,
    /// Another file stands in its place, and serves the name.
    Overwritten,
}

#[derive(Debug, Serialize)]
pub struct Foreign {
    pub name: String,
    /// The bundle whose build would serve the name, were this file not there.
    pub hides: Option<BundleId>,
    /// It has a writer, or the name of an installer's temporary file.
    pub unfinished: bool,
}

#[derive(Debug, Serialize)]
pub struct Attachments {
    /// Those of running pods, one for each interface. Only root can count them.
    pub live: Option<usize>,
    pub by_generation: BTreeMap<Generation, usize>,
    /// The pods that those attachments belong to.
    pub pods: Option<usize>,
    pub pods_by_generation: BTreeMap<Generation, usize>,
    /// How many of them have some plugins from another generation, after they had failed.
    pub fallen_back: usize,
    /// Why calls run unrecorded, if they do.
    pub unrecorded: Option<&'static str>,
}

impl Status {
    pub fn read(store: &Store, conf_dir: Option<&PathBuf>, pods: &Pods) -> Result<Self> {
        let (state, damage) = store.read_state()?;
        let layers = store.active_layers(&state)?;
        let table = layers.resolve();
        let mut warnings =
            Vec::from_iter(damage.map(|it| format!("the state file needs `cni-shim sync`: {it}")));
        if let Some(active) = state
            .active
            .filter(|it| store.manifest(*it).is_ok_and(|it| !store.is_table_intact(&it)))
        {
            warnings
                .push(format!("the table of generation {active} is damaged; run `cni-shim sync`"));
        }

        let (top, mut retired, mut foreign) = (store.top(), Vec::new(), Vec::new());
        for file_name in top.names()? {
            let name = file_name.to_string_lossy().into_owned();
            let row = name.parse().ok().and_then(|name: PluginName| table.get(&name));
            match top.look(&file_name).kind {
                Kind::Absent | Kind::K3sLink => {}
                kind if kind.is_entry() && row.is_some() => {}
                kind if kind.is_entry() && !store.dir().join(&file_name).is_symlink() => {
                    retired.push(name)
                }
                _ => foreign.push(Foreign {
                    unfinished: source::is_temporary(&name)
                        || os::is_being_written(&store.dir().join(&file_name)),
                    hides: row.map(|row| row.bundle.clone()),
                    name,
                }),
            }
        }
        Ok(Self {
            dir: store.dir().into(),
            managed: state.is_managed(),
            heals: !state.no_heal,
            last_heal: LastHeal::read(store),
            generation: state.active,
            bundles: table.values().map(|row| row.bundle.clone()).collect(),
            conf_dir: state.conf_dir(conf_dir, node::runtime_using(store.dir()).as_ref()),
            k3s: Following::read(store, &state, &layers),
            declaration: Declaration::read(&state, &layers),
            plugins: layers
                .names()
                .filter_map(|name| {
                    Some(Plugin::read(store, &state, name, layers.top(name)?, top.look(name).kind))
                })
                .collect(),
            retired,
            foreign,
            attachments: Attachments::read(store, &state, pods),
            tracing_until: state.tracing_until(Time::now()),
            warnings,
        })
    }
}

impl Following {
    pub fn read(store: &Store, state: &State, layers: &Layers) -> Option<Self> {
        let release = store.k3s()?.release();
        let is_unseen = state.is_managed() && store.unseen_release(state).is_some();
        let refusal = release.as_ref().and_then(|it| state.refusal_of(&it.target));
        let failure = || Some(Attempt::read(store).filter(|_| is_unseen)?.failure);
        let mut following = Self {
            follows: state.follows_k3s(),
            sync_due: is_unseen || refusal.is_some(),
            sync_failure: refusal.map(String::from).or_else(failure),
            failed_trial: refusal.is_some(),
            release: None,
            held_back: BTreeSet::new(),
            hidden: BTreeMap::new(),
        };
        match release {
            // k3s has been downgraded, so what is wrong with that release no longer matters.
            Some(release) if following.sync_failure.is_some() && release.is_abandoned() => {
                following =
                    Self { sync_due: false, sync_failure: None, failed_trial: false, ..following };
            }
            Some(release) => following.compare(&release.bin, layers),
            None => {}
        }
        Some(following)
    }

    /// Finds the plugins of the release in `bin` that get another build.
    fn compare(&mut self, bin: &Path, layers: &Layers) {
        self.release = k3s::short_hash(bin).map(|version| format!("{}@{version}", k3s::BUNDLE));
        let digest = LazyCell::new(|| hash_file(&bin.join(k3s::MULTICALL)).ok());
        let is_current = |row: &Row| {
            self.release.as_deref() == Some(row.bundle.as_str())
                || digest.as_ref() == Some(&row.build.digest)
        };
        for name in k3s::bundled_plugins(bin) {
            match layers.top(&name).filter(|wish| !is_current(&wish.row)) {
                Some(Wish { origin: Origin::K3s, .. }) => drop(self.held_back.insert(name)),
                Some(wish) => drop(self.hidden.insert(name, wish.row.bundle.clone())),
                None => {}
            }
        }
    }
}

impl Declaration {
    fn read(state: &State, layers: &Layers) -> Option<Self> {
        let rows = state.offered.declaration.as_ref()?.rows.iter();
        let pinned = rows.map(|(name, row)| (name.clone(), row.bundle.clone())).collect();
        Some(Self { pinned, held: state.held(layers).into_iter().cloned().collect() })
    }
}

impl Plugin {
    fn read(store: &Store, state: &State, name: &PluginName, wish: &Wish, found: Kind) -> Self {
        let row = &wish.row;
        let entry = match found {
            Kind::Entry | Kind::OtherEntry => Entry::Ok,
            Kind::DamagedEntry => Entry::Damaged,
            Kind::Absent | Kind::DanglingLink | Kind::Directory => Entry::Missing,
            Kind::Foreign | Kind::K3sLink => Entry::Overwritten,
        };
        let rejected = |(sha256, standing): (&Digest, &Standing)| match standing {
            Standing::Rejected { by, .. }
                if *sha256 != row.build.digest && state.is_offered(name, sha256) =>
            {
                Some(Rejected { sha256: sha256.clone(), by: *by })
            }
            _ => None,
        };
        Self {
            name: name.clone(),
            bundle: row.bundle.clone(),
            version: build_version(store, name, &row.build),
            sha256: row.build.digest.clone(),
            size: row.build.size,
            cni_versions: row.build.versions().into_iter().map(String::from).collect(),
            origin: wish.origin,
            standing: state.standings.of(name, &row.build.digest).clone(),
            rejected: state.standings.all_of(name).filter_map(rejected).collect(),
            carried: row.carried,
            entry,
            overwritten_by: (entry == Entry::Overwritten)
                .then(|| Overwrite::read(&store.dir().join(name))),
            damage: store
                .check_build(name, &row.build, Depth::Size)
                .err()
                .map(|it| format!("its build {it}")),
        }
    }
}

impl Overwrite {
    fn read(path: &Path) -> Self {
        let sha256 = (!os::is_being_written(path)).then(|| store::hash_file(path).ok()).flatten();
        Self {
            version: sha256.as_ref().and_then(|_| banner_version(&verify::banner(path).text)),
            sha256,
        }
    }
}

/// The version that a stored build gives in its banner.
pub fn build_version(store: &Store, name: &PluginName, build: &Build) -> Option<String> {
    banner_version(&version::stored_banner(store, name, build)?)
}

fn banner_version(banner: &str) -> Option<String> {
    Some(source::label::version_in_banner(banner)?.trim_start_matches('v').into())
}

impl Attachments {
    fn read(store: &Store, state: &State, pods: &Pods) -> Self {
        let is_known = pods.unread_records.is_none();
        let (mut by_generation, mut pods_by_generation) = (BTreeMap::new(), BTreeMap::new());
        let running = || pods.all.iter().filter(|pod| pod.is_running());
        for pod in running() {
            for attachment in pod.records.iter().filter(|it| it.is_live()) {
                *by_generation.entry(attachment.generation).or_insert(0) += 1;
            }
            if let Some(generation) = pod.generation() {
                *pods_by_generation.entry(generation).or_insert(0) += 1;
            }
        }
        Self {
            live: is_known.then(|| by_generation.values().sum()),
            pods: is_known.then(|| pods_by_generation.values().sum()),
            by_generation,
            pods_by_generation,
            fallen_back: running()
                .filter_map(Pod::routing)
                .filter(|it| !it.steering.is_empty())
                .count(),
            unrecorded: store.recording_obstacle().filter(|_| state.is_managed()),
        }
    }
}
