//! Reads format 1, which releases 0.1 and 0.2 wrote, as format 2.
//!
//! Format 1 kept each generation's table, so who wanted each build is worked out here. The first
//! change writes back what this gives. It writes the state last, because the manifests cannot be
//! read without it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use cni_shim_entry::head;
use cni_shim_entry::layout::STATE;
use serde::Deserialize;

use super::dir::{MANIFEST, read_json};
use super::{
    Bundle, Event, Judge, Layers, Manifest, OfferedDeclaration, OfferedFile, OfferedRelease,
    Origin, Row, Standing, State, Store, Table, hash_file,
};
use crate::k3s;
use crate::names::{BundleId, Digest, Generation, PluginName, Time};

/// The k3s release that failed its trial, and the reason. Format 2 has neither file.
pub const MARKERS: [&str; 3] = ["failed-trial", "sync-failure", "sync-lock"];

#[derive(Deserialize)]
struct OldState {
    active: Option<Generation>,
    last: Option<Generation>,
    original: Option<Generation>,
    waiting: BTreeSet<BundleId>,
    #[serde(default)]
    adopted: BTreeMap<PluginName, Adoption>,
    declared: Option<Declared>,
    #[serde(default)]
    rescued: BTreeSet<PluginName>,
    k3s_seen: Option<String>,
    no_follow: bool,
    conf_dir: Option<PathBuf>,
    trace_from: Option<Time>,
    trace_until: Option<Time>,
    log: Vec<Event>,
}

#[derive(Deserialize)]
struct Adoption {
    row: Row,
}

#[derive(Deserialize)]
struct Declared {
    content: Digest,
    pinned: BTreeMap<PluginName, Pin>,
    /// The names that the last declaration took out.
    dropped: BTreeMap<PluginName, Pin>,
}

#[derive(Deserialize)]
struct Pin {
    row: Row,
    /// What the name was to get when it left the declaration.
    otherwise: Option<Row>,
}

#[derive(Deserialize)]
struct OldManifest {
    number: Generation,
    parent: Option<Generation>,
    created: Time,
    command: String,
    table: Table,
}

fn parse(state_file: &[u8]) -> Option<OldState> {
    serde_json::from_slice(state_file.get(head::WIDTH..)?).ok()
}

pub fn state(store: &Store, state_file: &[u8]) -> Option<State> {
    let old = parse(state_file)?;
    let OldState { active, last, original, no_follow, trace_from, trace_until, .. } = old;
    let mut state = State { active, last, original, no_follow, ..State::default() };
    state.offered.files = offered_files(store, &old);
    state.offered.k3s = old.k3s_seen.map(|target| OfferedRelease { target, sha256: None });
    state.offered.declaration = old.declared.map(|Declared { content, pinned, .. }| {
        let rows = pinned.into_iter().map(|(name, pin)| (name, pin.row)).collect();
        OfferedDeclaration { content, rows }
    });
    reject_refused_release(store, &mut state);
    let OldState { waiting, conf_dir, log, .. } = old;
    Some(State { waiting, conf_dir, trace_from, trace_until, log, ..state })
}

/// Each name's latest file from an installer.
fn offered_files(store: &Store, old: &OldState) -> BTreeMap<PluginName, OfferedFile> {
    let offered = |sha256: &Digest, bundle: &BundleId| OfferedFile {
        sha256: Some(sha256.clone()),
        bundle: Some(bundle.clone()),
        link: None,
    };
    let mut files = BTreeMap::from_iter(old.rescued.iter().map(|it| (it.clone(), <_>::default())));
    for (name, Adoption { row }) in &old.adopted {
        files.insert(name.clone(), offered(&row.build.digest, &row.bundle));
    }
    let mut bundles = Vec::from_iter(store.bundles().unwrap_or_default().into_values());
    // Times are in seconds, so the log decides between bundles of the same one.
    let logged = |id| old.log.iter().position(|event| event.sources.contains_key(&id));
    bundles.sort_by_key(|bundle| (bundle.installed, logged(bundle.id.clone())));
    for bundle in bundles.iter().filter(|bundle| is_from_installer(store, bundle)) {
        for (name, build) in &bundle.builds {
            files.insert(name.clone(), offered(&build.digest, &bundle.id));
        }
    }
    // A bundle that came a second time has kept its first date. So the one that serves is the latest.
    let active = old
        .active
        .and_then(|it| read_json::<OldManifest>(&store.generation_dir(it).join(MANIFEST)).ok());
    for (name, row) in active.map(|manifest| manifest.table).unwrap_or_default() {
        if bundles.iter().any(|it| it.id == row.bundle && is_from_installer(store, it)) {
            files.insert(name, offered(&row.build.digest, &row.bundle));
        }
    }
    files
}

/// Whether it was a file in the stable directory, or an add-on in one of k3s's releases.
fn is_from_installer(store: &Store, bundle: &Bundle) -> bool {
    let source = Path::new(&bundle.source);
    let is_in_release = store.k3s().is_some() && source.ancestors().nth(2) == store.dir().parent();
    bundle.id.name() != k3s::BUNDLE && (source == store.dir() || is_in_release)
}

fn reject_refused_release(store: &Store, state: &mut State) -> Option<()> {
    let [failed, reason, _] = MARKERS.map(|name| fs::read_to_string(store.path(name)).ok());
    let release = store.unseen_release(state).filter(|it| Some(&it.target) == failed.as_ref())?;
    let digest = hash_file(&release.bin.join(k3s::MULTICALL)).ok()?;
    let reason = reason.filter(|it| it.len() > 1).unwrap_or("it failed its trial".into());
    for name in k3s::bundled_plugins(&release.bin) {
        let standing = Standing::Rejected { by: Judge::Trial, reason: reason.clone() };
        state.standings.set(&name, &digest, standing);
    }
    state.offered.k3s = Some(OfferedRelease { target: release.target, sha256: Some(digest) });
    Some(())
}

pub fn manifest(store: &Store, path: &Path) -> Option<Manifest> {
    let OldManifest { number, parent, created, command, table } = read_json(path).ok()?;
    let state = fs::read(store.path(STATE)).ok().and_then(|bytes| parse(&bytes));
    let declared = state.and_then(|state| state.declared);
    let beneath_declared = |name: &PluginName, row: &Row| {
        let Declared { pinned, dropped, .. } = declared.as_ref()?;
        let pin = pinned.get(name).or(dropped.get(name))?;
        (pin.row.build.digest == row.build.digest).then(|| pin.otherwise.clone())
    };
    let layers = layers(store, table, beneath_declared);
    Some(Manifest { number, parent, created, command, layers })
}

/// Layers that resolve to `table`. For a row that was declared, `beneath_declared` gives the row
/// that it hides, if any.
pub fn layers(
    store: &Store,
    table: Table,
    beneath_declared: impl Fn(&PluginName, &Row) -> Option<Option<Row>>,
) -> Layers {
    let bundles = store.bundles().unwrap_or_default();
    let origin = |row: &Row| match bundles.get(&row.bundle) {
        _ if row.bundle.name() == k3s::BUNDLE => Origin::K3s,
        Some(bundle) if is_from_installer(store, bundle) => Origin::Installer,
        _ => Origin::Operator,
    };
    // The release that serves the other names also lies beneath those that were replaced.
    let serves = |id: &BundleId| table.values().any(|row| row.bundle == *id && !row.carried);
    let releases = bundles.values().filter(|bundle| bundle.id.name() == k3s::BUNDLE);
    let release = releases.max_by_key(|bundle| (serves(&bundle.id), bundle.installed));

    let mut layers = Layers::default();
    for (name, row) in &table {
        layers.edit(name, |stack| {
            if let Some((id, build)) = release.and_then(|it| Some((&it.id, it.builds.get(name)?))) {
                stack.put(Origin::K3s, Row::new(name, id, build));
            }
            match beneath_declared(name, row) {
                Some(hidden) => {
                    hidden.into_iter().for_each(|hidden| stack.put(origin(&hidden), hidden));
                    stack.put(Origin::Declaration, row.clone());
                }
                None => stack.put(origin(row), row.clone()),
            }
        });
    }
    layers
}
