//! libcni's caches. A runtime writes one file after each successful ADD, and removes it after a
//! successful DEL. The file has all that is needed to repeat a call.
//!
//! Some nodes have 300,000 files of pods that are long gone. So a [`Reader`] keeps the files of pods
//! whose namespace exists, and only one batch of the others.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::{self, Metadata};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use cni_shim_cni::json::Fields;
use cni_shim_cni::{Outcome, caller};
use serde_json::Value;

use super::input;
use super::stamp::{Seen, Stamp};
use crate::answer::Gap;
use crate::catalog::{self, Delegates};
use crate::os;

/// containerd's and CRI-O's cache, then cri-dockerd's.
const RUNTIME_CACHES: [&str; 2] = ["/var/lib/cni/results", "/var/lib/cni/cache/results"];
/// A file takes about 8 KiB once it is parsed.
const BATCH: usize = 1500;

/// One file of a cache. What a damaged file or an early libcni does not say is empty.
#[derive(Clone, Debug)]
pub struct Cached {
    /// Its name is `<network>-<container ID>-<interface>`, and any of those can hold a dash.
    pub path: PathBuf,
    stamp: Stamp,
    pub written: SystemTime,
    /// The file is not JSON. A power cut leaves such files.
    pub is_damaged: bool,
    /// multus made the call, as part of the runtime's call to multus.
    pub is_delegate: bool,
    /// Only root can write the file. Otherwise `config` is null, since it decides what runs as root.
    pub is_trusted: bool,
    pub network: String,
    /// The list or the single plugin that the ADD ran. Pods on one network share the value.
    pub config: Arc<Value>,
    /// What the caller said about the pod.
    pub pod: caller::Pod,
    pub result: Option<Value>,
    /// The same result, decoded.
    pub outcome: Outcome,
}

impl Cached {
    pub fn seen(&self) -> Seen {
        Seen { path: self.path.clone(), stamp: Some(self.stamp) }
    }

    /// `namespace/name`, if the caller passed it.
    pub fn pod_name(&self) -> Option<String> {
        let arg = |wanted| self.pod.args.iter().find(|(key, _)| key == wanted).map(|it| &*it.1);
        let name = arg("K8S_POD_NAME").filter(|name| !name.is_empty())?;
        Some(format!("{}/{name}", arg("K8S_POD_NAMESPACE").unwrap_or_default()))
    }
}

/// Every container ID that the file of a cache at `path` can be about, to judge by its name.
pub fn containers_in(path: &Path) -> impl Iterator<Item = &str> {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let after_dashes = name.match_indices('-').map(|(at, _)| &name[at + 1..]);
    after_dashes.flat_map(|rest| rest.match_indices('-').map(move |(at, _)| &rest[..at]))
}

fn is_named_after(path: &Path, container: &str) -> bool {
    containers_in(path).any(|it| it == container)
}

/// Tells whether a file of the caches in the usual places is named after a container. It reads none.
pub fn listed_containers() -> impl Fn(&str) -> bool {
    let dirs = RUNTIME_CACHES.map(PathBuf::from).into_iter().chain(delegates_dirs([]));
    let (hasher, mut hashes) = (RandomState::new(), HashSet::new());
    for file in dirs.flat_map(fs::read_dir).flatten().flatten() {
        hashes.extend(containers_in(&file.path()).map(|container| hasher.hash_one(container)));
    }
    move |container| hashes.contains(&hasher.hash_one(container))
}

/// The runtimes' files for each of `containers` that has any, by interface. It reads none.
pub fn interfaces_of(containers: &BTreeSet<&str>) -> BTreeMap<String, BTreeMap<String, PathBuf>> {
    let mut found = BTreeMap::<_, BTreeMap<_, _>>::new();
    let dirs = RUNTIME_CACHES.iter().filter(|_| !containers.is_empty());
    for path in dirs.flat_map(fs::read_dir).flatten().flatten().map(|file| file.path()) {
        let Some(container) = containers_in(&path).find(|it| containers.contains(it)) else {
            continue;
        };
        if let Some((_, interface)) = path.to_string_lossy().rsplit_once(&format!("-{container}-"))
        {
            found.entry(container.into()).or_default().insert(interface.into(), path.clone());
        }
    }
    found
}

/// Whether the result in a cache's file has an address. No runtime starts a pod without one.
pub fn has_address(path: &Path) -> bool {
    let json = Content::read(path).ok().and_then(|content| content.json).unwrap_or_default();
    Outcome::of_result(&json["result"]).is_ok_and(|outcome| !outcome.ips.is_empty())
}

/// The files of pods whose namespace exists, and a batch of the others. The runtimes' come first.
pub fn all() -> Vec<Cached> {
    Reader::default().read(&[], &Path::exists).files
}

/// The networks that multus has attached pods to.
pub fn delegates() -> Vec<Cached> {
    all().into_iter().filter(|it| it.is_delegate).collect()
}

/// Where multus caches its delegates: in the usual place, and where one of `configs` says.
fn delegates_dirs<'a>(configs: impl IntoIterator<Item = &'a Value>) -> BTreeSet<PathBuf> {
    let dir = |name: &str, config: &Value| {
        catalog::get(name).filter(|known| known.delegates == Delegates::Multus)?;
        Some(catalog::saving_dir(name, config)?.join("results"))
    };
    let plugins = configs.into_iter().flat_map(|it| it.list("plugins").iter().chain([it]));
    let named = plugins.filter_map(|it| dir(it.text("plugin").or(it.text("type"))?, it));
    named.chain(catalog::names().filter_map(|name| dir(name, &Value::Null))).collect()
}

/// Reads the caches, as often as it is asked, and remembers which files it has put off.
#[derive(Clone, Default)]
pub struct Reader {
    /// The files whose namespace is gone, by a hash of their path.
    stale: HashMap<u64, Place>,
    hasher: RandomState,
    batch_len: usize,
    /// It reads only the files that are named after this container.
    only: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Waiting,
    InBatch,
    InEarlierBatch,
}

/// What one look at the caches found.
#[derive(Default)]
pub struct Reading {
    pub files: Vec<Cached>,
    /// How many files wait for a later batch.
    pub waiting: usize,
    pub gaps: Vec<Gap>,
    /// The files that are not in the batch, each with the index of its directory.
    unread: Vec<(Box<Path>, usize)>,
    dirs: Vec<Dir>,
    configs: HashMap<String, Arc<Value>>,
}

struct Dir {
    path: PathBuf,
    is_trusted: bool,
    is_multus: bool,
}

/// A file's JSON, not yet taken apart.
struct Content {
    metadata: Metadata,
    /// `None` if it is not JSON.
    json: Option<Value>,
}

impl Reader {
    pub fn of_container(container: &str) -> Self {
        Self { only: Some(container.into()), ..Self::default() }
    }

    /// `configs` may name more places for multus's cache. `exists` tells of a namespace's path.
    pub fn read(&mut self, configs: &[&Value], exists: &dyn Fn(&Path) -> bool) -> Reading {
        let mut reading = Reading::default();
        for dir in RUNTIME_CACHES {
            self.read_dir(dir.into(), exists, &mut reading);
        }
        let cached = reading.configs.values().map(Arc::as_ref);
        for dir in delegates_dirs(configs.iter().copied().chain(cached)) {
            self.read_dir(dir, exists, &mut reading);
        }
        reading
    }

    /// Makes later readings leave this batch out, and take the next.
    pub fn next_batch(&mut self) {
        let batch = self.stale.values_mut().filter(|place| **place == Place::InBatch);
        batch.for_each(|place| *place = Place::InEarlierBatch);
        self.batch_len = 0;
    }

    fn read_dir(&mut self, path: PathBuf, exists: &dyn Fn(&Path) -> bool, reading: &mut Reading) {
        if reading.dirs.iter().any(|dir| os::same_file(&dir.path, &path)) {
            return;
        }
        let (index, first) = (reading.dirs.len(), reading.files.len());
        let is_trusted = path.metadata().is_ok_and(|it| is_roots(&it));
        let is_multus = !RUNTIME_CACHES.map(Path::new).contains(&&*path);
        reading.dirs.push(Dir { path: path.clone(), is_trusted, is_multus });
        let listed = fs::read_dir(&path).and_then(|mut entries| {
            entries.try_for_each(|entry| {
                self.read_file(entry?.path(), index, exists, reading);
                Ok(())
            })
        });
        reading.note(&path, listed);
        reading.files[first..].sort_by(|a, b| a.path.cmp(&b.path));
    }

    fn read_file(
        &mut self,
        path: PathBuf,
        dir: usize,
        exists: &dyn Fn(&Path) -> bool,
        reading: &mut Reading,
    ) {
        if self.only.as_ref().is_some_and(|container| !is_named_after(&path, container)) {
            return;
        }
        let key = self.hasher.hash_one(path.as_os_str());
        let mut content = None;
        if let Entry::Vacant(unknown) = self.stale.entry(key) {
            let Some(read) = reading.note(&path, Content::read(&path)) else { return };
            if !read.netns().is_some_and(|netns| exists(netns.as_ref())) {
                unknown.insert(Place::Waiting);
            }
            content = Some(read);
        }
        if let Some(place) = self.stale.get_mut(&key) {
            if *place == Place::Waiting && self.batch_len < BATCH {
                (*place, self.batch_len) = (Place::InBatch, self.batch_len + 1);
            }
            if *place != Place::InBatch {
                reading.waiting += usize::from(*place == Place::Waiting);
                return reading
                    .unread
                    .push((path.file_name().map_or(&*path, Path::new).into(), dir));
            }
        }
        reading.add(path, dir, content);
    }
}

impl Reading {
    /// Adds the files outside the batch that are named after a container which `is_known`, so that
    /// every pod has all of its files.
    pub fn complete(&mut self, is_known: impl Fn(&str) -> bool) {
        for (name, dir) in std::mem::take(&mut self.unread) {
            if containers_in(&name).any(&is_known) {
                self.add(self.dirs[dir].path.join(name), dir, None);
            }
        }
    }

    fn add(&mut self, path: PathBuf, dir: usize, content: Option<Content>) {
        let Some(content) = content.or_else(|| self.note(&path, Content::read(&path))) else {
            return;
        };
        let json = content.json.as_ref().unwrap_or(&Value::Null);
        let text = |key| json.text(key).unwrap_or_default().to_owned();
        let is_trusted = self.dirs[dir].is_trusted && is_roots(&content.metadata);
        let encoded = if is_trusted { text("config") } else { String::new() };
        let config = self.configs.entry(encoded).or_insert_with_key(|encoded| {
            let bytes = BASE64_STANDARD.decode(encoded).unwrap_or_default();
            Arc::new(serde_json::from_slice(&bytes).unwrap_or_default())
        });
        let result = json.get("result").filter(|result| result.is_object()).cloned();
        let pair = |pair: &Value| Some((pair[0].as_str()?.into(), pair[1].as_str()?.into()));
        let pod = caller::Pod {
            container_id: text("containerId"),
            netns: content.netns().unwrap_or_default().into(),
            ifname: text("ifName"),
            args: json.list("cniArgs").iter().filter_map(pair).collect(),
            capability_args: json["capabilityArgs"].as_object().cloned().unwrap_or_default(),
        };
        self.files.push(Cached {
            path,
            stamp: Stamp::from(&content.metadata),
            written: content.metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH),
            is_damaged: content.json.is_none(),
            is_delegate: self.dirs[dir].is_multus,
            is_trusted,
            network: text("networkName"),
            config: Arc::clone(config),
            pod,
            outcome: result.as_ref().and_then(|it| Outcome::of_result(it).ok()).unwrap_or_default(),
            result,
        });
    }

    /// A file that has gone is no gap, and nor is one that libcni cannot have written, such as a FIFO.
    fn note<T>(&mut self, path: &Path, read: io::Result<T>) -> Option<T> {
        if let Err(error) = &read
            && error.raw_os_error().is_some()
            && error.kind() != ErrorKind::NotFound
            && self.gaps.is_empty()
        {
            let why = format!("{} cannot be read: {error}", path.display());
            self.gaps.push(Gap::new("the pods in the runtime's cache", why));
        }
        read.ok()
    }
}

impl Content {
    fn read(path: &Path) -> io::Result<Self> {
        let file = os::open_regular(path)?;
        let (metadata, bytes) = (file.metadata()?, input::read_stream(file)?);
        Ok(Self { metadata, json: serde_json::from_str(&String::from_utf8_lossy(&bytes)).ok() })
    }

    /// containerd 1.6 names the namespace only in the result.
    fn netns(&self) -> Option<&str> {
        let json = self.json.as_ref()?;
        let interfaces = json["result"].list("interfaces").iter();
        let mut sandboxes = interfaces.filter_map(|it| it.text("sandbox"));
        json.text("netns").or_else(|| sandboxes.find(|it| it.starts_with('/')))
    }
}

fn is_roots(file: &Metadata) -> bool {
    file.uid() == 0 && file.mode() & 0o022 == 0
}
