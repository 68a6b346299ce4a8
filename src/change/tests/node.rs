//! A node in memory. It is observed and written as a real one is, but has no disk.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::change::diff::Op;
use crate::change::request::Request;
use crate::change::snapshot::{K3s, Occupant, Program, Snapshot, Stored};
use crate::change::target::DesiredFile;
use crate::k3s::Release;
use crate::names::{BundleId, Digest, Generation, PluginName, Time};
use crate::source::foreign::{File, UnbundledPlugin, Verdict};
use crate::source::{Extent, Offer};
use crate::store::attachments::Attachment;
use crate::store::{Build, Builds};

pub const NAMES: [&str; 5] = ["bridge", "dhcp", "flannel", "multus", "portmap"];

#[derive(Clone, Debug)]
pub struct Node {
    /// All that lasts between commands.
    pub disk: Snapshot,
    /// How many releases k3s has unpacked; none on a node without k3s.
    releases: u64,
    /// The files that were set aside.
    pub displaced: usize,
}

pub fn name(text: &str) -> PluginName {
    text.parse().unwrap()
}

pub fn build(number: u64) -> Build {
    Build {
        digest: format!("{number:07x}{:057}", 0).parse().unwrap(),
        size: number,
        answer: json!({}),
    }
}

pub fn file(verdict: Verdict) -> Occupant {
    let mut file = File { verdict, digest: None, link: None, is_script: false };
    file.digest = file.build().map(|build| build.digest.clone());
    Occupant::File(file)
}

pub fn plugin(build: Build) -> Occupant {
    file(Verdict::Plugin(UnbundledPlugin { build, version: None }))
}

/// A label always stands for the same builds, and each version has a different set of names.
pub fn offer(bundle: &str, version: u64) -> Offer {
    let is_in = |index: usize| index == 0 || !(index as u64 + version).is_multiple_of(3);
    let names = NAMES.iter().enumerate().filter(|(index, _)| is_in(*index));
    let number = |index| match bundle {
        "k3s" => 1000 + version,
        _ => 10_000 * bundle.len() as u64 + 10 * version + index as u64,
    };
    Offer {
        label: BundleId::new(bundle, &version.to_string()).unwrap(),
        is_label_given: bundle != "k3s",
        source: bin(version).display().to_string(),
        builds: names.map(|(index, it)| (name(it), build(number(index)))).collect(),
        extent: Extent::Whole,
        skipped: Vec::new(),
        archive: None,
    }
}

fn bin(release: u64) -> PathBuf {
    format!("/data/{release}/bin").into()
}

fn release_of(bin: &Path) -> u64 {
    bin.iter().nth(2).unwrap().to_str().unwrap().parse().unwrap()
}

impl Node {
    pub fn new(has_k3s: bool) -> Self {
        let disk = Snapshot { dir: "/data/cni".into(), now: Time(1), ..Snapshot::default() };
        let mut node = Self { disk, releases: 0, displaced: 0 };
        if has_k3s {
            node.releases = 1;
            node.relink();
        }
        node
    }

    pub fn upgrade_k3s(&mut self) {
        if self.releases > 0 {
            self.releases += 1;
            self.relink();
        }
    }

    fn relink(&mut self) {
        for name in offer("k3s", self.releases).builds.into_keys() {
            if matches!(self.disk.occupant(&name), Occupant::Nothing | Occupant::K3sLink(_)) {
                self.disk.occupants.insert(name, Occupant::K3sLink(Some(bin(self.releases))));
            }
        }
    }

    pub fn attachments(&mut self) -> &mut Vec<Attachment> {
        &mut self.disk.attachments
    }

    pub fn start_pod(&mut self, container: String) {
        let Some(generation) = self.disk.store.state.active else { return };
        let call = cni_shim_entry::call::Call::from_env([&b"CNI_IFNAME=eth0"[..]].into_iter());
        let record = cni_shim_entry::record::Record::new(&call, generation.0, 1);
        self.attachments().push(Attachment::new(&container, &record, false));
    }

    /// The build that a call of `name` runs, for a pod on the generation `held` or for a new one.
    pub fn serves(&self, name: &PluginName, held: Option<Generation>) -> Option<Digest> {
        let stored = &self.disk.store;
        match self.disk.occupant(name) {
            Occupant::Entry => {
                let row = |number| Some(&stored.manifest(number).ok()?.layers.top(name)?.row);
                let build = &held.and_then(row).or_else(|| row(stored.state.active?))?.build;
                stored.builds.contains_key(&build.digest).then(|| build.digest.clone())
            }
            Occupant::K3sLink(bin) => Some(build(1000 + release_of(bin.as_ref()?)).digest),
            occupant => occupant.file()?.digest.clone(),
        }
    }

    pub fn table(&self) -> BTreeMap<PluginName, Digest> {
        let names = NAMES.map(name).into_iter();
        names.filter_map(|name| Some((name.clone(), self.serves(&name, None)?))).collect()
    }

    pub fn observe(&self, request: &Request) -> Snapshot {
        let mut snapshot = self.disk.clone();
        for import in request.imports() {
            let label = import.label.as_ref().unwrap();
            let mut offer = offer(label.name(), label.version().parse().unwrap());
            if !import.only.is_empty() {
                offer.builds.retain(|name, _| import.only.contains(name));
                offer.extent = Extent::Part;
            }
            snapshot.offers.push(offer);
        }
        if self.releases > 0 {
            self.observe_k3s(request, &mut snapshot);
        }
        snapshot
    }

    fn observe_k3s(&self, request: &Request, snapshot: &mut Snapshot) {
        let (stored, current) = (&self.disk.store, offer("k3s", self.releases));
        let plugins = BTreeSet::from_iter(current.builds.keys().cloned());
        let release = Release { target: self.releases.to_string(), bin: bin(self.releases) };
        let linked = self.disk.occupants.values().filter_map(|occupant| match occupant {
            Occupant::K3sLink(bin) => bin.clone(),
            _ => None,
        });
        let bins = linked.chain([release.bin.clone()]);
        let linked = bins.map(|bin| (bin.clone(), offer("k3s", release_of(&bin)))).collect();
        let is_due = request.follows_k3s(&stored.state) && !stored.state.has_seen(&release.target);
        let upgrade = (is_due && stored.state.is_managed()).then_some(Ok(current));
        for (name, row) in stored.table().into_iter().flatten() {
            if row.bundle.name() == "k3s" && plugins.contains(&name) {
                snapshot.originals.insert(name, bin(row.build.size - 1000).join("cni"));
            }
        }
        let release = Some(release);
        snapshot.k3s =
            K3s { is_present: true, release, plugins, linked, upgrade, ..K3s::default() };
    }

    pub fn apply(&mut self, op: &Op) {
        let Snapshot { store, occupants, program, attachments, .. } = &mut self.disk;
        let has = |store: &Stored, builds: Builds| {
            builds.values().all(|it| store.builds.contains_key(&it.digest))
        };
        match op.clone() {
            Op::PrepareStore => {
                (store.exists, store.is_prepared, store.has_records) = (true, true, true)
            }
            Op::PutBuild(digest, _) => {
                let size = u64::from_str_radix(digest.short(), 16).unwrap();
                store.builds.insert(digest, size);
            }
            Op::PutBundle(bundle) => {
                assert!(has(store, bundle.builds.clone()), "{} came before its builds", bundle.id);
                store.bundles.insert(bundle.id.clone(), bundle);
            }
            Op::PutGeneration(manifest) => {
                assert!(
                    manifest
                        .layers
                        .wishes()
                        .all(|(_, it)| store.bundles.contains_key(&it.row.bundle))
                );
                store.generations.insert(manifest.number, Ok(manifest));
            }
            Op::Unmark(id) => drop(store.meta_bundles.remove(&id)),
            Op::PutProgram => *program = Program::Same,
            Op::SetAside(_) => self.displaced += 1,
            Op::Place(name, DesiredFile::Nothing) => drop(occupants.remove(&name)),
            Op::Place(name, DesiredFile::Entry) => drop(occupants.insert(name, Occupant::Entry)),
            Op::Place(name, DesiredFile::Copy(row)) => {
                drop(occupants.insert(name, plugin(row.build)))
            }
            Op::Place(name, DesiredFile::Link(to)) => {
                occupants.insert(name, Occupant::K3sLink(to.parent().map(PathBuf::from)));
            }
            Op::WriteState(state) => store.state = *state,
            Op::MoveAttachment(moved, number) => {
                let same = attachments.iter_mut().filter(|it| it.container == moved.container);
                same.for_each(|attachment| attachment.generation = number);
            }
            Op::RemoveGeneration(number) => drop(store.generations.remove(&number)),
            Op::RemoveBundle(id) => drop(store.bundles.remove(&id)),
            Op::RemoveBuild(digest) => drop(store.builds.remove(&digest)),
            Op::RemoveStore => {
                (*store, *program) = (Stored::default(), Program::Missing);
                attachments.clear();
            }
            // The rest write nothing that decides which build serves a call here.
            _ => {}
        }
    }
}
