//! Observes the k3s beside the stable directory: its releases, and what is in their `bin`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use crate::change::request::Request;
use crate::change::snapshot::{Occupant, Snapshot};
use crate::k3s;
use crate::source::{Extent, Import, Offer, Source, Stage, foreign};
use crate::store::{Store, disk, place};

pub fn read(
    store: &Store,
    request: &Request,
    stage: &mut Stage,
    snapshot: &mut Snapshot,
) -> Result<()> {
    let Some(data) = store.k3s() else { return Ok(()) };
    snapshot.k3s.is_present = true;
    let Some(release) = data.release() else { return Ok(()) };
    snapshot.k3s.plugins = k3s::bundled_plugins(&release.bin);
    snapshot.k3s.programs = k3s::programs(&release.bin);

    let state = &snapshot.store.state;
    let is_takeover = request.takes_over() && !state.is_managed();
    let is_retry = request.retries_release() && state.refusal_of(&release.target).is_some();
    let is_due = !state.has_seen(&release.target) || is_retry && !release.is_abandoned();
    if state.is_managed() && request.follows_k3s(state) && is_due {
        let upgrade = import(&release.bin, request, stage, snapshot);
        snapshot.k3s.upgrade = Some(upgrade.map_err(|error| disk::explain(&error)));
    }

    let is_taken = |name| is_takeover || matches!(request, Request::Adopt(it) if it.contains(name));
    let linked = snapshot.occupants.iter().filter_map(|(name, occupant)| match occupant {
        Occupant::K3sLink(bin) if is_taken(name) => bin.clone(),
        _ => None,
    });
    for bin in BTreeSet::from_iter(linked.chain(is_takeover.then(|| release.bin.clone()))) {
        let offer = import(&bin, request, stage, snapshot)?;
        snapshot.k3s.linked.insert(bin, offer);
    }

    let mut left = Vec::from_iter(snapshot.store.moved_from.iter().map(|it| it.dir().to_owned()));
    if is_takeover || matches!(request, Request::TakeOver { .. }) {
        left.extend(data.release_bins().iter().filter_map(|bin| bin.canonicalize().ok()));
    }
    left.iter().try_for_each(|dir| find_stranded(dir, stage, snapshot))?;
    snapshot.k3s.release = Some(release);
    Ok(())
}

/// Verifies the plugins that a release bundles. The rest of its `bin` is not k3s's to bring.
fn import(bin: &Path, request: &Request, stage: &mut Stage, snapshot: &Snapshot) -> Result<Offer> {
    // Nobody watches a sync by `heal`, so it must not run what a user could have planted.
    let mut paths = bin.ancestors().take(3).map(PathBuf::from).chain([bin.join(k3s::MULTICALL)]);
    if let Some(exposure) = paths.find_map(|path| place::exposure(&path))
        && request.is_unattended()
    {
        bail!("{exposure}, or run `cni-shim sync` by hand");
    }
    let only = k3s::bundled_plugins(bin);
    ensure!(!only.is_empty(), "{} has no links to `cni`, so no plugins to follow", bin.display());
    let source = Source::open(bin)?;
    let import = Import { source, label: None, only, all: false, sha256: None, lines: None };
    let offer = import.verify(stage, snapshot.configurations.selection())?;
    Ok(Offer { extent: Extent::All, skipped: Vec::new(), ..offer })
}

/// Verifies the add-ons in `dir` that nothing in the stable directory serves.
fn find_stranded(dir: &Path, stage: &mut Stage, snapshot: &mut Snapshot) -> Result<()> {
    let (selection, table) = (snapshot.configurations.selection(), snapshot.store.table());
    for name in k3s::add_ons(dir).into_iter().filter(|name| selection.takes(name.as_str())) {
        let is_served = snapshot.occupant(&name).is_foreign()
            || table.as_ref().is_ok_and(|table| table.contains_key(&name))
            || snapshot.k3s.plugins.contains(&name)
            || snapshot.k3s.stranded.contains_key(&name);
        // A name is rescued only once, so that a bare `install` never undoes a `remove`.
        if is_served || snapshot.store.state.offered.files.contains_key(&name) {
            continue;
        }
        let path = dir.join(&name);
        let file = foreign::judge(stage, &name, &path, None)?;
        match file.build() {
            Some(_) => drop(snapshot.k3s.stranded.insert(name, (dir.into(), file))),
            None => snapshot.warnings.push(format!("left {}: {}", path.display(), file.verdict)),
        }
    }
    Ok(())
}
