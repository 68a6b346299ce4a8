//! Examines the stored builds that a target needs, and stages a copy of each that is unusable.
//!
//! A new build and a lost one are the same case here. That is one reason why any command finishes
//! the work of one that was interrupted.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};

use super::request::Request;
use super::snapshot::Snapshot;
use super::target::{DesiredFile, StoreFate, Target, digest_in};
use crate::names::{Digest, PluginName};
use crate::source::{Source, Stage};
use crate::store::{Build, Depth, Store, disk};

#[derive(Clone, Debug, Default)]
pub struct Inventory {
    /// The builds to write from the staging area. The text follows "its build".
    pub staged: BTreeMap<(Digest, PluginName), String>,
    /// Names whose active build cannot be restored, each with a sentence that says so.
    pub lost: BTreeMap<PluginName, String>,
    /// The same for other builds, and for a request that is not meant to repair.
    pub warnings: Vec<String>,
}

pub fn inspect(
    store: &Store,
    request: &Request,
    stage: &mut Stage,
    snapshot: &Snapshot,
    target: &Target,
) -> Result<Inventory> {
    let (before, after) = (snapshot.store.table().unwrap_or_default(), target.layers.resolve());
    let (mut inventory, mut hashed) = (Inventory::default(), BTreeSet::new());
    let is_strict = request.is_thorough() || target.store == StoreFate::Removed;
    let is_staged = |digest: &Digest| stage.file(digest).is_some();
    for ((digest, name), build) in needed(request, snapshot, target, is_staged) {
        let [was_active, is_active] =
            [&before, &after].map(|it| digest_in(it, name) == Some(digest));
        // A build that goes on serving is only looked at as an entry would, which is quick.
        let is_hash_due = is_strict || is_active && !was_active || stage.file(digest).is_some();
        let depth = match request {
            _ if !is_hash_due || hashed.contains(digest) => Depth::Size,
            _ if request.is_unattended() => Depth::RecentContent,
            _ => Depth::Content,
        };
        let Err(damage) = examine(store, stage, name, build, depth) else {
            hashed.extend((depth != Depth::Size).then_some(digest));
            continue;
        };
        if stage_copy(store, stage, snapshot, name, digest) {
            inventory.staged.insert((digest.clone(), name.clone()), damage.to_string());
            continue;
        }
        let problem = format!(
            "{}: its build {damage}, and its source no longer has it; install it again, or use \
             another bundle",
            snapshot.store.describe_build(name, digest).unwrap_or_else(|| name.to_string())
        );
        match (is_active, was_active) {
            (true, false) => bail!("refused to activate {problem}"),
            (true, true) if is_strict => drop(inventory.lost.insert(name.clone(), problem)),
            _ => inventory.warnings.push(problem),
        }
    }
    Ok(inventory)
}

/// The builds that must be usable once `target` is reached, or on the way there.
pub fn needed<'a>(
    request: &Request,
    snapshot: &Snapshot,
    target: &'a Target,
    is_staged: impl Fn(&Digest) -> bool,
) -> BTreeMap<(&'a Digest, &'a PluginName), &'a Build> {
    let is_all = request.is_thorough() || snapshot.store.moved_from.is_some();
    let rows = target.layers.wishes().map(|(name, wish)| (name, &wish.row));
    let rows = rows.chain(target.switches.iter().flat_map(|switch| &switch.table));
    let bundled = target.bundles.values().flat_map(|bundle| &bundle.builds);
    let bundled = bundled.filter(|(_, build)| is_all || is_staged(&build.digest));
    let builds: Vec<_> = match target.store {
        StoreFate::Sound => rows.map(|(name, row)| (name, &row.build)).chain(bundled).collect(),
        _ => Vec::from_iter(target.files.iter().filter_map(|(name, file)| match file {
            DesiredFile::Copy(row) => Some((name, &row.build)),
            _ => None,
        })),
    };
    builds.into_iter().map(|(name, build)| ((&build.digest, name), build)).collect()
}

fn examine(
    store: &Store,
    stage: &Stage,
    name: &PluginName,
    build: &Build,
    depth: Depth,
) -> Result<()> {
    store.check_build(name, build, depth)?;
    let is_private = |path| disk::program_mode_of(path).is_ok_and(|it| it == disk::PRIVATE_PROGRAM);
    let (original, stored) = (stage.file(&build.digest), store.build_file(&build.digest));
    ensure!(
        !original.as_deref().is_some_and(is_private) || is_private(&stored),
        "can be read by other users"
    );
    Ok(())
}

/// Stages a build from wherever its content still is, and returns whether that was anywhere.
fn stage_copy(
    store: &Store,
    stage: &mut Stage,
    snapshot: &Snapshot,
    name: &PluginName,
    digest: &Digest,
) -> bool {
    // In its own store, only its link or its mode may be wrong.
    for store in [store].into_iter().chain(&snapshot.store.moved_from) {
        if stage.file(digest).is_none() {
            let _ = stage.add_file(&store.build_file(digest));
        }
    }
    for bundle in snapshot.store.bundles.values() {
        let has_it = bundle.builds.get(name).is_some_and(|it| it.digest == *digest);
        if has_it && stage.file(digest).is_none() {
            let _ = Source::open(bundle.source.as_ref()).and_then(|it| it.restage(stage, name));
        }
    }
    stage.file(digest).is_some()
}
