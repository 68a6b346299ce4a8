//! The one list of what is attached to this node, and whether it is alive.
//!
//! [`Pods::read`] joins cni-shim's records, the runtimes' and multus's caches, the plugins' files
//! and rules, the running calls and the kernel's namespaces, by container ID. [`judge`] then gives
//! each pod its state, and [`diagnose`] says what is wrong. Nothing here changes a pod.

mod builds;
mod calls;
mod duties;
mod faults;
mod files;
mod judge;
mod mounts;
mod namespaces;
mod networks;
mod pod;
mod rules;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use cni_shim_cni::json::Fields;
use cni_shim_entry::record::Record;

pub use self::builds::Builds;
pub use self::calls::Call;
pub use self::duties::Duty;
pub use self::faults::{Diagnosis, Fault, diagnose};
pub use self::files::Lease;
use self::judge::Judge;
use self::namespaces::Namespaces;
pub use self::networks::delegated_needs;
pub use self::pod::{Pod, PodId, Stage, State};
use self::rules::Rules;
pub use self::rules::{Backend, Owner};
use crate::names::Time;
use crate::netconf::Need;
use crate::node::libcni;
use crate::store::Store;

/// For how long what a pod left is the runtime's to clean up, unless the operator says otherwise.
pub const GRACE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Pods {
    /// By container ID.
    pub all: Vec<Pod>,
    /// The leases that name no container, each judged as a pod that has nothing else.
    pub nameless: Vec<Pod>,
    /// The files of the caches that are not JSON, and that no known pod is named in.
    pub unclaimed_files: Vec<PathBuf>,
    /// The addresses that the firewall plugin lets through, if the rules could be read.
    pub forwarded: Option<BTreeSet<IpAddr>>,
    pub has_native_table: bool,
    /// The names of the node's links.
    pub host_links: BTreeSet<String>,
    /// Why no pod can be called dead from here, if that is so.
    pub blindness: Option<&'static str>,
    /// Why the records could not be read, as by a user other than root.
    pub unread_records: Option<anyhow::Error>,
}

impl Pods {
    /// `needs` are those of the node's configurations, which may name other places for leases.
    pub fn read(store: &Store, needs: &[Need]) -> Self {
        Self::read_with(store, needs, GRACE)
    }

    /// The same, for a command that has nothing to say without the records.
    pub fn with_records(store: &Store, needs: &[Need]) -> Result<Self> {
        let mut pods = Self::read(store, needs);
        pods.unread_records.take().map_or(Ok(pods), Err)
    }

    /// A lease with no known namespace is not judged until it is older than `grace`.
    ///
    /// The order is what makes this safe beside an ADD. By the time the calls are listed, the ADD
    /// behind anything that was found before is either among them, or has set its interface up.
    pub fn read_with(store: &Store, needs: &[Need], grace: Duration) -> Self {
        let mut pods = Gathering::default();
        let unread_records = pods.add_records(store).err();
        let unclaimed_files = pods.add_files(store, needs);
        let rules = pods.add_rules();
        for call in calls::running() {
            pods.entry(&call.container).calls.push(call);
        }
        let mut all = Vec::from_iter(pods.named.into_values().chain(pods.nameless));
        let mut namespaces = Namespaces::read(all.iter().flat_map(Pod::netns_paths));
        if unread_records.is_some() {
            namespaces.blindness = Some("cni-shim's records cannot be read; run it as root");
        }

        let configured = needs.iter().filter_map(|need| need.config.text("name"));
        let cached = all.iter().flat_map(|pod| &pod.cached).map(|it| it.network.as_str());
        let names = BTreeSet::from_iter(configured.chain(cached));
        let networks = names.into_iter().map(String::from).collect();
        let judge = Judge::new(&all, &namespaces, &networks, grace);
        let verdicts = Vec::from_iter((0..all.len()).map(|index| judge.verdict(index)));
        for (pod, verdict) in all.iter_mut().zip(verdicts) {
            let links = verdict.namespace.and_then(|index| namespaces.all[index].links.as_ref());
            pod.links = links.map(|links| links.iter().map(|link| link.name.clone()).collect());
            (pod.state, pod.reason) = (verdict.state, verdict.reason);
        }
        let (nameless, all) = all.into_iter().partition(|pod| pod.id.container.is_empty());
        let host_links = namespaces.host_links.into_iter().map(|link| link.name).collect();
        let blindness = namespaces.blindness;
        let has_native_table = rules.as_ref().is_some_and(|it| it.has_native_table);
        let forwarded = rules.map(|it| it.forwarded);
        Self {
            all,
            nameless,
            unclaimed_files,
            forwarded,
            has_native_table,
            host_links,
            blindness,
            unread_records,
        }
    }

    pub fn get(&self, container: &str) -> Option<&Pod> {
        let found = self.all.binary_search_by(|pod| pod.id.container.as_str().cmp(container));
        self.all.get(found.ok()?)
    }

    /// Whether no pod that may be live has `address` besides `pod`. The lease is read again,
    /// since a pod may have started after this list was made.
    pub fn is_only_user(&self, pod: &Pod, network: &str, address: IpAddr) -> bool {
        let mut others = self.all.iter().filter(|it| it.id != pod.id && it.state != State::Dead);
        let leases = self.all.iter().flat_map(|it| &it.leases);
        let dirs = leases.map(|it| it.dir.clone()).filter(|dir| dir.ends_with(network));
        let usual = Path::new(cni_shim_cni::host_local::DEFAULT_DATA_DIR).join(network);
        let dirs = BTreeSet::from_iter(dirs.chain([usual]));
        !others.any(|it| it.addresses().contains(&address))
            && dirs
                .iter()
                .filter_map(|dir| files::lessee(dir, address))
                .all(|it| it == pod.id.container)
    }

    /// The sandboxes of the one pod that `word` names.
    pub fn named(&self, word: &str) -> Result<Vec<&Pod>> {
        crate::text::of_pod(&self.all, word, |pod| (&pod.id.container, pod.id.name.as_deref()))
    }
}

/// Sweeps the records from within an ADD, whose namespace is `own_netns`.
///
/// A record goes when its namespace has gone and its pod holds nothing more. A missing namespace
/// means nothing to a process with other mounts than the runtime's, so only those in the same
/// directory as one that this process can see are judged.
pub fn sweep(store: &Store, own_netns: &Path) -> Result<()> {
    let judged_dir = own_netns.parent().filter(|_| own_netns.is_absolute() && own_netns.exists());
    // It is rare for a namespace to go with no DEL, so this is seldom read.
    let holders = std::cell::LazyCell::new(|| {
        let mut pods = Gathering::default();
        pods.add_files(store, &[]);
        pods.add_rules();
        pods.named
    });
    let is_finished = |container: &str, record: &Record| {
        let netns = PathBuf::from(&*String::from_utf8_lossy(record.netns.as_bytes()));
        record.deleted.is_none()
            && judged_dir.is_some_and(|dir| netns.parent() == Some(dir))
            && netns.try_exists().is_ok_and(|exists| !exists)
            && !holders.contains_key(container)
    };
    store.sweep(Some(&is_finished))
}

/// The pods, while what is known of them is being read.
#[derive(Default)]
struct Gathering {
    named: BTreeMap<String, Pod>,
    nameless: Vec<Pod>,
}

impl Gathering {
    fn entry(&mut self, container: &str) -> &mut Pod {
        let id = PodId { container: container.into(), name: None };
        if container.is_empty() {
            self.nameless.push(Pod::default());
            let last = self.nameless.len() - 1;
            return &mut self.nameless[last];
        }
        self.named.entry(container.into()).or_insert(Pod { id, ..Pod::default() })
    }

    /// The same, for a pod that has the file at `path`.
    fn entry_with(&mut self, container: &str, path: &Path) -> &mut Pod {
        let pod = self.entry(container);
        pod.touched = pod.touched.max(modified(path));
        pod
    }

    fn add_records(&mut self, store: &Store) -> Result<()> {
        for file in store.record_files()? {
            let pod = self.entry(&file.container);
            pod.id.name = file.attachments.iter().find_map(|it| it.pod.clone());
            pod.touched = file.attachments.iter().map(|it| it.deleted.unwrap_or(it.added)).max();
            (pod.records, pod.is_locked) = (file.attachments, file.is_locked);
        }
        Ok(())
    }

    /// Returns the damaged files of the caches that are named after no known pod.
    fn add_files(&mut self, store: &Store, needs: &[Need]) -> Vec<PathBuf> {
        let cached = libcni::all();
        let earlier = networks::needs_of(&cached, store.dir(), &[]);
        let needs = Vec::from_iter(needs.iter().chain(&earlier));
        for lease in files::leases(&needs) {
            self.entry_with(&lease.container, &lease.path()).leases.push(lease);
        }
        for saved in files::saved(&needs) {
            self.entry_with(&saved.container, &saved.path).saved.push(saved);
        }

        let (anonymous, named): (Vec<_>, Vec<_>) =
            cached.into_iter().partition(|it| it.pod.container_id.is_empty());
        let mut unclaimed_files = Vec::new();
        for cached in named.into_iter().chain(anonymous) {
            let by_name = || {
                self.named
                    .keys()
                    .filter(|id| libcni::is_named_after(&cached.path, id))
                    .max_by_key(|id| id.len())
            };
            let stated = Some(&cached.pod.container_id).filter(|id| !id.is_empty());
            let Some(container) = stated.or_else(by_name).cloned() else {
                unclaimed_files.extend(cached.is_damaged.then_some(cached.path));
                continue;
            };
            let pod = self.entry_with(&container, &cached.path);
            pod.id.name = cached.pod_name().or(pod.id.name.take());
            pod.cached.push(cached);
        }

        unclaimed_files
    }

    /// Returns what belongs to no pod by name, if the rules can be read.
    fn add_rules(&mut self) -> Option<Rules> {
        let mut rules = Rules::read().ok()?;
        for mut rule in rules.owned.drain(..).filter(|rule| !rule.owner.container.is_empty()) {
            if let Some((start, _)) = rule.owner.container.split_once('~')
                && let Some(whole) = self.named.keys().find(|id| id.starts_with(start))
            {
                rule.owner.container = whole.clone();
            }
            self.entry(&rule.owner.container).rules.push(rule);
        }
        Some(rules)
    }
}

fn modified(path: &Path) -> Option<Time> {
    path.metadata().and_then(|file| file.modified()).ok().map(Time::of)
}
