//! The store: its state, tables and builds, and the mount that it is on.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;

use cni_shim_entry::layout::{ATTACHMENTS, STATE};
use nix::sys::statvfs::FsFlags;

use super::facts::Contents;
use super::finding::some_of;
use super::{Finding, Id, Node, standings};
use crate::names::{BundleId, Digest, PluginName};
use crate::relocation::Relocation;
use crate::status::Following;
use crate::store::place::mount_flags;
use crate::store::{Build, Depth, Store};
use crate::{os, text};

const REPAIR: &str = "run `cni-shim sync`";

pub fn check(node: &Node) -> Vec<Finding> {
    let store = &node.store;
    if let Some(Relocation { from, to }) = Relocation::of(store) {
        let (from, dir) = (from.dir().display(), to.dir().display());
        let cause = format!(
            "k3s now runs from another data dir, so pods get the plugins in {dir}, and not those \
             that cni-shim keeps in {from}"
        );
        let remedy = format!("run `cni-shim heal`, which copies the store to {dir}");
        return vec![Finding::new(Id::RuntimeOtherDir, to.dir(), cause, remedy)];
    }
    let Contents { state, layers, bundles, .. } = match &node.contents {
        Ok(contents) => contents,
        Err(error) => {
            let remedy = "run `cni-shim sync`, or `cni-shim rollback GENERATION` with one from \
                          `cni-shim history`";
            return vec![
                Finding::new(Id::StoreDamaged, &store.root(), format!("{error:#}"), remedy).error(),
            ];
        }
    };
    if !state.is_managed() {
        let cause = "cni-shim does not manage this directory, so nothing here can be rolled back";
        let finding = Finding::new(Id::NotInstalled, store.dir(), cause, "run `cni-shim install`");
        return Vec::from_iter((node.is_real() || node.given.is_empty()).then_some(finding));
    }

    let mut findings = Vec::new();
    if let Ok((_, Some(damage))) = store.read_state() {
        let cause = format!("the state is damaged: {damage}");
        findings.push(Finding::new(Id::StoreDamaged, &store.path(STATE), cause, REPAIR).error());
    }
    for number in store.retained(state).unwrap_or_default() {
        if !store.manifest(number).is_ok_and(|manifest| store.is_table_intact(&manifest)) {
            let cause = format!("the table of generation {number} is damaged");
            let finding =
                Finding::new(Id::StoreDamaged, &store.generation_dir(number), cause, REPAIR);
            findings.push(finding.error_if(state.active == Some(number)));
        }
    }
    for id in store.bundle_ids().unwrap_or_default() {
        if store.is_bundle_damaged(&id) {
            let cause = format!("the manifest of {id} is damaged, so no build can be pruned");
            let remedy =
                format!("{REPAIR}; if no generation has it, install it again or remove it");
            findings.push(Finding::new(Id::StoreDamaged, &store.bundle_dir(&id), cause, remedy));
        }
    }
    findings.extend(Following::read(store, state, layers).and_then(|k3s| k3s.sync_failure).map(
        |reason| {
            let cause = format!(
                "the plugins of k3s's latest release are not in use: {}",
                text::one_line(&reason)
            );
            let remedy = "fix that cause, or replace a faulty plugin with `cni-shim install SOURCE \
                      --only NAME`; then run `cni-shim sync`";
            Finding::new(Id::SyncRefused, store.dir(), cause, remedy)
        },
    ));
    findings.extend(standings::check(store, state, layers, bundles));
    findings
}

pub fn mount(node: &Node) -> Vec<Finding> {
    let (store, flags) = (&node.store, mount_flags(node.dir()));
    let mut findings = Vec::new();
    if flags.contains(FsFlags::ST_NOEXEC) && node.is_real() {
        let cause = "it is on a noexec mount, so no plugin in it can run";
        let remedy = "mount it with `exec`, and change /etc/fstab to match";
        findings.push(Finding::new(Id::MountNoexec, store.dir(), cause, remedy).error());
    }
    if let Some(obstacle) = store.recording_obstacle().filter(|_| store.root().exists()) {
        let (id, remedy) = if flags.contains(FsFlags::ST_RDONLY) {
            (Id::MountReadOnly, "mount it read-write; after a disk error, read `dmesg` first")
        } else if store.path(ATTACHMENTS).exists() {
            (Id::DiskFull, "free some space; `cni-shim prune --keep 0` removes old builds")
        } else {
            (Id::StoreDamaged, REPAIR)
        };
        let cause = format!("{obstacle}, so new pods are not held to the builds that set them up");
        findings.push(Finding::new(id, store.dir(), cause, remedy));
    }
    findings
}

/// One file of the store, with the names that it has.
struct Stored<'a> {
    build: &'a Build,
    names: BTreeSet<&'a PluginName>,
    bundle: &'a BundleId,
    is_active: bool,
    is_in_use: bool,
}

/// Hashes the builds that serve new pods. Of those that wait for a rollback it checks the size.
pub fn builds(node: &Node) -> Vec<Finding> {
    let Ok(Contents { table, bundles, .. }) = &node.contents else { return Vec::new() };
    let pinned: BTreeSet<(BundleId, &str)> = node
        .needs_in_use()
        .filter_map(|(_, need)| Some((need.bundle.as_ref()?.parse().ok()?, need.plugin.as_str())))
        .collect();
    let active = table
        .iter()
        .map(|(name, row)| (name, &row.build, &row.bundle, true, node.runs(name.as_str())));
    let kept = bundles.values().flat_map(|bundle| {
        bundle.builds.iter().map(|(name, build)| {
            let is_pinned = pinned.contains(&(bundle.id.clone(), name.as_str()));
            (name, build, &bundle.id, is_pinned, is_pinned)
        })
    });
    let mut files = BTreeMap::<&Digest, Stored>::new();
    for (name, build, bundle, is_active, is_in_use) in active.chain(kept) {
        let file = Stored { build, names: BTreeSet::new(), bundle, is_active, is_in_use };
        let file = files.entry(&build.digest).or_insert(file);
        file.names.insert(name);
        file.is_active |= is_active;
        file.is_in_use |= is_in_use;
    }

    // Hashing is the largest part of doctor's time.
    let (files, store) = (Vec::from_iter(files.into_values()), &node.store);
    let threads = thread::available_parallelism().map_or(1, |count| count.get().min(4));
    os::in_parallel(&files, threads, |file| damaged(store, file))
}

fn damaged(store: &Store, file: &Stored) -> Option<Finding> {
    let (name, fault) = file.names.iter().enumerate().find_map(|(index, name)| {
        let depth = if index == 0 && file.is_active { Depth::RecentContent } else { Depth::Size };
        Some((name, store.check_build(name, file.build, depth).err()?))
    })?;
    let names = some_of(&Vec::from_iter(&file.names));
    let finding = Finding::new(
        Id::BuildDamaged,
        &store.build_path(name, file.build),
        format!("the build of {names} in {} {fault}", file.bundle),
        "run `cni-shim sync`, which restores it from its source; if that is gone, install the \
         bundle again",
    );
    Some(finding.error_if(file.is_in_use))
}
