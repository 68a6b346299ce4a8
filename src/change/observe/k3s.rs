//! Observes the k3s beside the stable directory: its releases, and what is in their `bin`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::files;
use crate::change::snapshot::{Extent, K3s, Occupant, Offer, Release, Snapshot, Verdict};
use crate::change::{Import, Options, Request, workspace};
use crate::k3s;
use crate::names::PluginName;
use crate::source::{Source, Stage};
use crate::store::{self, Bundle, disk};

pub fn read(
    options: &Options,
    request: &Request,
    stage: &mut Stage,
    snapshot: &mut Snapshot,
) -> Result<Option<K3s>> {
    let store = &options.store;
    let Some(data) = store.k3s() else { return Ok(None) };
    let has_failure_note = store.sync_failure().is_some();
    let Some(current) = data.release() else {
        return Ok(Some(K3s { has_failure_note, ..K3s::default() }));
    };
    let plugins = k3s::bundled_plugins(&current.bin);
    let release = Release { target: current.target, bin: current.bin, plugins };
    let mut found = K3s { has_failure_note, ..K3s::default() };

    let state = &snapshot.store.state;
    let has_failed = store.failed_trial().as_ref() == Some(&release.target);
    let is_takeover = request.takes_over() && !state.is_managed();
    if is_takeover {
        for bin in bins_to_take_over(&release, snapshot) {
            found.linked.insert(bin.clone(), import(&bin, request, stage, snapshot)?);
        }
    } else if request.follows_k3s(state)
        && state.is_managed()
        && state.k3s_seen.as_ref() != Some(&release.target)
        && (options.retries_release || !has_failed)
    {
        let upgrade = import(&release.bin, request, stage, snapshot);
        found.upgrade = Some(upgrade.map_err(|error| disk::explain(&error)));
        found.earlier_refusal = has_failed.then(|| store.sync_failure().unwrap_or_default());
    }
    if is_takeover || matches!(request, Request::TakeOver { .. }) {
        for bin in data.release_bins().iter().filter_map(|bin| bin.canonicalize().ok()) {
            find_stranded(bin, stage, snapshot, &mut found)?;
        }
    }
    if matches!(request, Request::Uninstall) {
        found.originals = originals(&release, snapshot);
    }
    Ok(Some(K3s { release: Some(release), ..found }))
}

/// The releases that k3s's links lead to, and the current one if it has a name with no link.
fn bins_to_take_over(current: &Release, snapshot: &Snapshot) -> BTreeSet<PathBuf> {
    let linked = |occupant: &Occupant| match occupant {
        Occupant::K3sLink(bin) => bin.clone(),
        _ => None,
    };
    let mut occupants = current.plugins.iter().map(|name| snapshot.occupant(name));
    let has_vacancy = occupants.any(|it| linked(it).is_none() && !it.is_foreign());
    let bins = snapshot.occupants.values().filter_map(linked);
    bins.chain(has_vacancy.then(|| current.bin.clone())).collect()
}

/// Verifies the plugins that a release bundles. The rest of its `bin` is not k3s's to bring.
fn import(bin: &Path, request: &Request, stage: &mut Stage, snapshot: &Snapshot) -> Result<Offer> {
    // Nobody watches a sync that a call starts, so it must not run what a user could have planted.
    let mut paths = bin.ancestors().take(3).map(PathBuf::from).chain([bin.join(k3s::MULTICALL)]);
    if let Some(exposure) = paths.find_map(|path| workspace::exposure(&path))
        && request.is_on_call()
    {
        bail!("{exposure}, or run `cni-shim sync` by hand");
    }
    let only = k3s::bundled_plugins(bin);
    ensure!(!only.is_empty(), "{} has no links to `cni`, so no plugins to follow", bin.display());
    let import = Import {
        source: Source::open(bin)?,
        label: None,
        only,
        all: false,
        sha256: None,
        lines: None,
    };
    let offer = super::verify(&import, stage, snapshot.configurations.selection())?;
    Ok(Offer { extent: Extent::All, skipped: Vec::new(), ..offer })
}

/// Verifies the add-ons in a release's `bin` that nothing in the stable directory serves.
fn find_stranded(
    bin: PathBuf,
    stage: &mut Stage,
    snapshot: &mut Snapshot,
    found: &mut K3s,
) -> Result<()> {
    let (selection, mut stranded) = (snapshot.configurations.selection(), BTreeMap::new());
    for name in k3s::add_ons(&bin).into_iter().filter(|name| selection.takes(name.as_str())) {
        let is_served = snapshot.occupant(&name).is_foreign()
            || snapshot.store.table().is_ok_and(|table| table.contains_key(&name))
            || found.linked.values().any(|offer| offer.builds.contains_key(&name))
            || found.stranded.iter().any(|(_, earlier)| earlier.contains_key(&name));
        // A name is rescued only once, so that a bare `install` never undoes a `remove`.
        let is_from_here =
            |it: &Bundle| bin == Path::new(&it.source) && it.builds.contains_key(&name);
        let was_rescued = snapshot.store.state.rescued.contains(&name)
            || snapshot.store.bundles.values().any(is_from_here);
        if is_served || was_rescued {
            continue;
        }
        let path = bin.join(&name);
        match files::judge(stage, &name, &path, None)? {
            Verdict::Plugin(plugin) => drop(stranded.insert(name, plugin)),
            verdict => snapshot.warnings.push(format!("left {}: {verdict}", path.display())),
        }
    }
    found.stranded.push((bin, stranded));
    Ok(())
}

/// For each name that k3s still bundles, the release's binary that is identical to its build.
fn originals(current: &Release, snapshot: &Snapshot) -> BTreeMap<PluginName, PathBuf> {
    let mut digests = BTreeMap::new();
    let mut originals = BTreeMap::new();
    for (name, row) in snapshot.store.table().into_iter().flatten() {
        if row.bundle.name() != k3s::BUNDLE || !current.plugins.contains(name) {
            continue;
        }
        let source = snapshot.store.bundles.get(&row.bundle).map(|it| PathBuf::from(&it.source));
        let bins = [current.bin.clone()].into_iter().chain(source);
        let original = bins.map(|bin| bin.join(k3s::MULTICALL)).find(|path| {
            let digest = digests.entry(path.clone()).or_insert_with(|| store::hash_file(path).ok());
            digest.as_ref() == Some(&row.build.digest)
        });
        originals.extend(original.map(|path| (name.clone(), path)));
    }
    originals
}

/// k3s puts the stable directory first in its PATH, so an entry there would take a program over.
pub fn find_programs(found: &mut K3s, names: &BTreeSet<PluginName>) {
    let Some(Release { bin, .. }) = &found.release else { return };
    for name in names {
        let mut paths = [bin.join(name), bin.join("aux").join(name)].into_iter();
        let program = paths.find(|path| path.exists() && !k3s::is_bundled(path));
        found.programs.extend(program.map(|path| (name.clone(), path)));
    }
}
