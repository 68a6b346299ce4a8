//! Reads all that the node has for its pods, and joins it by container ID.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use cni_shim_cni::json::Fields;

use super::calls::{self, Calls};
use super::judge::Judge;
use super::list::Pods;
use super::mounts::Mounts;
use super::namespaces::Namespaces;
use super::pod::{Pod, PodId, State};
use super::rule::Rule;
use super::rules::{Accept, Rules, SharedRules};
use super::{files, networks, shaping};
use crate::answer::{Answer, Gap};
use crate::names::Time;
use crate::netconf::Need;
use crate::node::libcni::{self, Cached};
use crate::store::Store;

/// For how long what a pod left is the runtime's to clean up, unless the operator says otherwise.
pub const GRACE: Duration = Duration::from_secs(120);

/// Looks at the node's pods, as often as it is asked.
#[derive(Clone)]
pub struct Survey<'a> {
    store: &'a Store,
    /// Those of the node's configurations, which may name other places for leases.
    pub(super) needs: &'a [Need],
    /// A lease with no known namespace is not judged until it is older than this.
    pub(super) grace: Duration,
    caches: libcni::Reader,
}

impl Pods {
    pub fn read(store: &Store, needs: &[Need]) -> Self {
        Survey::new(store, needs, GRACE).look()
    }

    /// The same, for a command that has nothing to say without the records.
    pub fn with_records(store: &Store, needs: &[Need]) -> Result<Self> {
        let mut pods = Self::read(store, needs);
        pods.unread_records.take().map_or(Ok(pods), Err)
    }
}

impl Pod {
    /// One pod, with its records and its files in the caches. It is not judged.
    pub fn from_caches(store: &Store, needs: &[Need], container: &str) -> Result<Self> {
        let configs = Vec::from_iter(needs.iter().map(|need| &*need.config));
        let mut cached = libcni::Reader::of_container(container).read(&configs, &|_| true).files;
        cached.retain(|it| it.pod.container_id == container);
        networks::add_siblings(&mut cached, needs);
        let id =
            PodId { container: container.into(), name: cached.iter().find_map(Cached::pod_name) };
        let records = store.record_file(container.as_ref())?.map(|file| file.attachments);
        Ok(Self { id, cached, records: records.unwrap_or_default(), ..Self::default() })
    }
}

impl<'a> Survey<'a> {
    pub fn new(store: &'a Store, needs: &'a [Need], grace: Duration) -> Self {
        Self { store, needs, grace, caches: libcni::Reader::default() }
    }

    /// Makes later looks take the next part of the [backlog](Pods::backlog).
    pub fn next_batch(&mut self) {
        self.caches.next_batch();
    }

    /// The order is what makes this safe beside an ADD. By the time the calls are listed, the ADD
    /// behind anything that was found before is either among them, or has set its interface up.
    pub fn look(&mut self) -> Pods {
        let mut found = Gathering::default();
        let unread_records = found.add_records(self.store).err();
        self.add_holdings(&mut found);
        let Calls { all: calls, sight: seen_calls } = calls::running();
        for call in calls {
            found.entry(&call.container).calls.push(call);
        }
        let Gathering { named, nameless, unclaimed_files, backlog, unread, rules, accepts, .. } =
            found;
        let mut all = Vec::from_iter(named.into_values().chain(nameless));
        let accepts = with_unexplained(&mut all, accepts);
        let mut namespaces = Namespaces::read(all.iter().flat_map(Pod::netns_paths));
        if unread_records.is_some() {
            namespaces.sight = Answer::unknown("cni-shim's records cannot be read; run it as root");
        }

        self.judge(&mut all, &namespaces);
        give_accepts(&mut all, accepts, &namespaces);
        let idle_links = shaping::idle_links(namespaces.host_links, &all);
        let (nameless, all) = all.into_iter().partition(|pod| pod.id.container.is_empty());
        Pods {
            all,
            nameless,
            unclaimed_files,
            backlog,
            idle_links,
            rules: rules.unwrap_or_else(|| Answer::unknown("they were not read")),
            sight: namespaces.sight,
            calls: seen_calls,
            unread,
            unread_records,
        }
    }

    fn add_holdings(&mut self, found: &mut Gathering) {
        let mounts = LazyCell::new(Mounts::read);
        let exists = |netns: &Path| netns.exists() || mounts.find(netns).is_some();
        let configs = Vec::from_iter(self.needs.iter().map(|need| &*need.config));
        let mut reading = self.caches.read(&configs, &exists);
        let mut anonymous = self.add_files(std::mem::take(&mut reading.files), found);
        found.add_rules();
        let known = HashSet::<&str>::from_iter(found.named.keys().map(String::as_str));
        reading.complete(|container| known.contains(container));
        if !reading.files.is_empty() {
            anonymous.extend(self.add_files(reading.files, found));
        }
        anonymous.into_iter().for_each(|cached| found.add_anonymous(cached));
        found.backlog = reading.waiting;
        found.unread.append(&mut reading.gaps);
    }

    /// Adds `cached`, and the plugins' files in the places that are known by now. Returns those of
    /// `cached` that name no container.
    fn add_files(&self, mut cached: Vec<Cached>, found: &mut Gathering) -> Vec<Cached> {
        networks::add_siblings(&mut cached, self.needs);
        let earlier = networks::needs_of(&cached, self.store.dir(), &[]);
        let needs = Vec::from_iter(self.needs.iter().chain(&earlier));
        for dir in found.new_dirs(files::lease_dirs(&needs)) {
            match files::leases(&dir) {
                Answer::Known(leases) => leases.into_iter().for_each(|lease| {
                    found.entry_with(&lease.container, &lease.file.path).leases.push(lease);
                }),
                unknown => found.unread.extend(unknown.gap("the leases of pods")),
            }
        }
        for saved in
            found.new_dirs(files::saving_dirs(&needs)).iter().flat_map(|it| files::saved(it))
        {
            found.entry_with(&saved.container, &saved.file.path).saved.push(saved);
        }
        let (anonymous, named): (Vec<_>, Vec<_>) =
            cached.into_iter().partition(|it| it.pod.container_id.is_empty());
        named.into_iter().for_each(|it| found.add_cached(&it.pod.container_id.clone(), it));
        anonymous
    }

    fn judge(&self, all: &mut [Pod], namespaces: &Namespaces) {
        let configured = self.needs.iter().filter_map(|need| need.config.text("name"));
        let cached = all.iter().flat_map(|pod| &pod.cached).map(|it| it.network.as_str());
        let networks = BTreeSet::from_iter(configured.chain(cached));
        let judge = Judge::new(all, namespaces, &networks, self.grace);
        let verdicts = Vec::from_iter((0..all.len()).map(|index| judge.verdict(index)));
        for (pod, verdict) in all.iter_mut().zip(verdicts) {
            let links = verdict.namespace.and_then(|index| namespaces.all[index].links.as_ref());
            pod.links = links.map(|links| links.iter().map(|link| link.name.clone()).collect());
            (pod.state, pod.reason) = (verdict.state, verdict.reason);
        }
    }
}

/// Makes a nameless pod of each address that has the firewall plugin's two rules, and that no pod
/// has. Returns the rules of the other addresses.
fn with_unexplained(all: &mut Vec<Pod>, accepts: Vec<Accept>) -> Vec<Rule> {
    if accepts.is_empty() {
        return Vec::new();
    }
    let known = BTreeSet::from_iter(all.iter().flat_map(Pod::addresses));
    let (explained, others): (Vec<_>, Vec<_>) =
        accepts.into_iter().partition(|it| known.contains(&it.address));
    // A single rule may be the operator's own.
    let pairs = others.into_iter().filter(|it| it.is_pair);
    all.extend(pairs.map(|it| Pod { rules: vec![it.rule()], ..Pod::default() }));
    explained.iter().map(Accept::rule).collect()
}

/// The firewall plugin's rules name no container. They belong to whoever has their address now, and
/// to a dead pod only if nobody does.
fn give_accepts(all: &mut [Pod], accepts: Vec<Rule>, namespaces: &Namespaces) {
    let mut claimants = BTreeMap::<IpAddr, Vec<usize>>::new();
    for (index, pod) in all.iter().enumerate().filter(|_| !accepts.is_empty()) {
        pod.addresses().into_iter().for_each(|it| claimants.entry(it).or_default().push(index));
    }
    for (address, rule) in accepts.into_iter().filter_map(|rule| Some((rule.address?, rule))) {
        let (dead, mut owners): (Vec<usize>, Vec<usize>) =
            claimants[&address].iter().partition(|it| all[**it].state == State::Dead);
        if owners.is_empty() && !namespaces.is_used(address) {
            owners.extend(dead.into_iter().max_by_key(|it| all[*it].has_lease(address)));
        }
        owners.into_iter().for_each(|index| all[index].rules.push(rule.clone()));
    }
}

/// The pods, while what is known of them is being read.
#[derive(Default)]
struct Gathering {
    named: BTreeMap<String, Pod>,
    nameless: Vec<Pod>,
    unclaimed_files: Vec<PathBuf>,
    backlog: usize,
    unread: Vec<Gap>,
    rules: Option<Answer<SharedRules>>,
    accepts: Vec<Accept>,
    /// The real paths of the plugins' directories that have been read.
    read_dirs: BTreeSet<PathBuf>,
}

impl Gathering {
    fn entry(&mut self, container: &str) -> &mut Pod {
        if container.is_empty() {
            self.nameless.push(Pod::default());
            let last = self.nameless.len() - 1;
            return &mut self.nameless[last];
        }
        let id = PodId { container: container.into(), name: None };
        self.named.entry(container.into()).or_insert(Pod { id, ..Pod::default() })
    }

    /// The same, for a pod that has the file at `path`.
    fn entry_with(&mut self, container: &str, path: &Path) -> &mut Pod {
        let pod = self.entry(container);
        pod.touched = pod.touched.max(files::modified(path));
        pod
    }

    /// Those of `dirs` that exist, and have not been read under any name.
    fn new_dirs(&mut self, dirs: BTreeSet<PathBuf>) -> Vec<PathBuf> {
        let is_new = |dir: &PathBuf| dir.canonicalize().is_ok_and(|it| self.read_dirs.insert(it));
        dirs.into_iter().filter(is_new).collect()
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

    fn add_cached(&mut self, container: &str, cached: Cached) {
        let pod = self.entry(container);
        pod.touched = pod.touched.max(Some(Time::of(cached.written)));
        pod.id.name = cached.pod_name().or(pod.id.name.take());
        // Most pods have one or two, and a vector would make room for four.
        pod.cached.reserve_exact(1);
        pod.cached.push(cached);
    }

    /// Adds a file whose content names no container.
    fn add_anonymous(&mut self, cached: Cached) {
        let known = libcni::containers_in(&cached.path).filter(|it| self.named.contains_key(*it));
        match known.max_by_key(|container| container.len()).map(String::from) {
            Some(container) => self.add_cached(&container, cached),
            None => self.unclaimed_files.extend(cached.is_damaged.then_some(cached.path)),
        }
    }

    fn add_rules(&mut self) {
        let Rules { owned, accepts, shared } = match Rules::read() {
            Answer::Known(rules) => rules,
            Answer::Unknown(doubt) => return self.rules = Some(Answer::Unknown(doubt)),
        };
        for mut rule in owned.into_iter().filter(|rule| !rule.owner.container.is_empty()) {
            if rule.owner.container.contains('~')
                && let Some(whole) = self.named.keys().find(|id| rule.owner.is(id))
            {
                rule.owner.container = whole.clone();
            }
            self.entry(&rule.owner.container).rules.push(rule);
        }
        (self.rules, self.accepts) = (Some(Answer::Known(shared)), accepts);
    }
}
