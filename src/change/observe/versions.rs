//! Observes the versions of the builds that compete with one of the operator's. Each takes a run of
//! the plugin, so the others are not asked.

use std::collections::BTreeMap;

use crate::change::request::Request;
use crate::change::snapshot::Snapshot;
use crate::names::{Digest, PluginName};
use crate::source::Stage;
use crate::store::{Build, Store};
use crate::version::Version;

pub fn read(
    store: &Store,
    request: &Request,
    stage: &Stage,
    snapshot: &Snapshot,
) -> BTreeMap<(PluginName, Digest), Version> {
    let Snapshot { store: stored, k3s, .. } = snapshot;
    let layers = stored.active().ok().flatten().map(|active| &active.layers);
    let chosen = match request {
        Request::Use { bundle, .. } => stored.bundles.get(bundle).map(|bundle| &bundle.builds),
        Request::Install { .. } => snapshot.offers.first().map(|offer| &offer.builds),
        _ => None,
    };
    let files = snapshot.files().chain(&snapshot.packages);
    let releases = k3s.linked.values().chain(k3s.upgrade.iter().flatten());
    let arrivals = files.filter_map(|(name, file)| Some((name, file.build()?)));
    let arrivals = Vec::from_iter(arrivals.chain(releases.flat_map(|offer| &offer.builds)));

    let mut rivals = Vec::new();
    for (name, build) in &arrivals {
        let local = layers.and_then(|it| it.stack(name).local.as_ref());
        let operators = local.filter(|it| it.origin.is_operator()).map(|it| &it.row.build);
        rivals.extend(operators.map(|other| (*name, [*build, other])));
    }
    for (name, build) in chosen.into_iter().flatten() {
        let node = layers.and_then(|it| it.stack(name).node.as_ref()).map(|it| &it.row.build);
        let arrived = arrivals.iter().filter(|(it, _)| *it == name).map(|(_, build)| *build);
        rivals.extend(node.into_iter().chain(arrived).map(|other| (name, [build, other])));
    }

    let rivals = rivals.into_iter().filter(|(_, [a, b])| a.digest != b.digest);
    let builds =
        rivals.flat_map(|(name, pair)| pair.map(|it| ((name.clone(), it.digest.clone()), it)));
    let ask = |name: &PluginName, build: &Build| match stage.file(&build.digest) {
        Some(_) => Version::of(&stage.runnable(name, &build.digest).ok()?),
        None => Version::of_stored(stored.moved_from.as_ref().unwrap_or(store), name, build),
    };
    let builds = BTreeMap::from_iter(builds).into_iter();
    builds.filter_map(|(key, build)| ask(&key.0, build).map(|version| (key, version))).collect()
}
