//! Builds that serve pods untried or outdated, and new ones that were rejected.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use super::finding::{Finding, Id, some_of};
use crate::names::{BundleId, PluginName};
use crate::store::{Bundle, Layers, Origin, Row, Standing, State, Store};
use crate::text;
use crate::version::Version;

pub fn check(store: &Store, state: &State, layers: &Layers, bundles: &Bundles) -> Vec<Finding> {
    let outdated = layers.names().filter_map(|name| outdated(store, state, layers, name));
    [untried(store, state, layers), rejected(store, state, bundles), outdated.collect()].concat()
}

type Bundles = BTreeMap<BundleId, Bundle>;

fn untried(store: &Store, state: &State, layers: &Layers) -> Vec<Finding> {
    let table = &layers.resolve();
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (name, row) in table {
        if let Standing::Untried { reason } = state.standings.of(name, &row.build.digest) {
            groups.entry((&row.bundle, reason)).or_default().push(name);
        }
    }
    groups.into_iter().map(|((bundle, reason), names)| {
        let cause = format!("{} of {bundle} has passed no trial: {reason}", some_of(&names));
        let remedy = "fix that cause, and run `cni-shim heal` as root, which tries it and undoes it \
                      if it fails; `cni-shim sync --no-trial` accepts it as it is";
        Finding::new(Id::BuildUntried, store.dir(), cause, remedy)
    }).collect()
}

/// A rejection is news for as long as the build is the latest that its installer or the operator
/// brought. A release of k3s that failed a check has a finding of its own.
fn rejected(store: &Store, state: &State, bundles: &Bundles) -> Vec<Finding> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (id, bundle) in bundles {
        for (name, build) in &bundle.builds {
            let offered = state.offered.files.get(name).and_then(|file| file.bundle.as_ref());
            let standing = state.standings.of(name, &build.digest);
            let is_undone = standing.has_failed_pods() && state.is_offered(name, &build.digest);
            if let Some(fault) = standing.fault()
                && (is_undone || offered == Some(id) || state.waiting.contains(id))
            {
                groups.entry((id, fault)).or_default().push(name);
            }
        }
    }
    groups.into_iter().map(|((id, fault), names)| {
        let cause = format!("{id} was rejected: {}; so it does not serve {}", text::one_line(fault), some_of(&names));
        let remedy = format!(
            "wait for a build that works, or install one; or fix that cause, and run `cni-shim use {id} --only {}`",
            text::list(names).replace(' ', "")
        );
        Finding::new(Id::BuildRejected, store.dir(), cause, remedy)
    }).collect()
}

fn outdated(store: &Store, state: &State, layers: &Layers, name: &PluginName) -> Option<Finding> {
    let version = |row: &Row| Version::of_stored(store, name, &row.build);
    let mut wishes = layers.stack(name).wishes();
    let active = wishes.next()?;
    let mut hidden = wishes
        .map(|wish| &wish.row)
        .filter(|row| {
            row.build.digest != active.row.build.digest
                && !state.standings.of(name, &row.build.digest).is_rejected()
        })
        .peekable();
    let old = hidden.peek().and_then(|_| version(&active.row))?;
    let (newer, new) = hidden.find_map(|row| {
        Some((&row.bundle, version(row).filter(|it| it.compare(&old) == Some(Ordering::Greater))?))
    })?;
    let cause = format!("{name} {old} of {} hides {name} {new} of {newer}", active.row.bundle);
    let remedy = match active.origin {
        Origin::Declaration => format!("declare a newer {name}, or take it out of the declaration"),
        _ => format!("run `cni-shim use {newer} --only {name}`"),
    };
    Some(Finding::new(Id::BuildOutdated, &store.dir().join(name), cause, remedy))
}
