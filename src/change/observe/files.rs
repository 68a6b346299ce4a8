//! Observes what stands at each name in the stable directory, and judges the foreign files.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use anyhow::Result;

use crate::change::request::Request;
use crate::change::snapshot::{Occupant, Snapshot};
use crate::change::workspace::Workspace;
use crate::names::{PluginName, Time};
use crate::node::memo::Memo;
use crate::node::stamp::Stamp;
use crate::source::foreign::{File, Verdict, hash, judge, judge_in_place};
use crate::source::{Skipped, Stage};
use crate::store::top::{Found, Kind};
use crate::store::{Origin, Store, place};
use crate::{catalog, executable, k3s, os};

/// How long a file that was just changed is given to become a plugin, as by a late `chmod`.
const SETTLING: Duration = Duration::from_millis(500);

/// Notes each name's occupant. Returns how each one looked, so that it is replaced only if it
/// still looks the same.
pub fn list(store: &Store, snapshot: &mut Snapshot) -> Result<BTreeMap<PluginName, Found>> {
    let (top, mut all) = (store.top(), BTreeMap::new());
    for file_name in top.names()? {
        let (found, name) = (top.look(&file_name), file_name.to_string_lossy());
        match name.parse::<PluginName>() {
            Ok(name) => {
                snapshot.occupants.insert(name.clone(), occupant(store.dir(), &name, found));
                all.insert(name, found);
            }
            Err(error) if found.kind == Kind::Foreign => {
                snapshot.misnamed.push(Skipped { name: name.into(), reason: error.to_string() });
            }
            Err(_) => {}
        }
    }
    Ok(all)
}

fn occupant(dir: &Path, name: &PluginName, found: Found) -> Occupant {
    let path = dir.join(name);
    match found.kind {
        Kind::Absent => Occupant::Nothing,
        Kind::DanglingLink => Occupant::DanglingLink,
        Kind::Directory => Occupant::Directory,
        Kind::Entry => Occupant::Entry,
        Kind::OtherEntry => Occupant::OtherEntry,
        Kind::DamagedEntry if path.is_symlink() => Occupant::LinkToEntry,
        Kind::DamagedEntry => Occupant::DamagedEntry,
        Kind::K3sLink => Occupant::K3sLink(k3s::bin_behind(&path)),
        Kind::Foreign => Occupant::File(File {
            verdict: Verdict::NotAsked,
            digest: None,
            link: way_out(dir, &path),
            is_script: executable::is_script(&path),
        }),
    }
}

/// The first path outside `dir` that the link at `path` leads to. Later links stay unresolved, since
/// a package may be upgraded by moving one of them.
fn way_out(dir: &Path, path: &Path) -> Option<PathBuf> {
    const LINKS_MAX: usize = 40;
    let next = |path: &PathBuf| Some(path.parent()?.join(fs::read_link(path).ok()?));
    let is_outside = |path: &PathBuf| path.parent().is_some_and(|it| os::real_path(it) != dir);
    let path = std::iter::successors(Some(path.into()), next).take(LINKS_MAX).find(is_outside)?;
    path.to_str().is_some().then_some(path)
}

/// Judges the foreign files that could become builds: those of known plugins, and those at names
/// that a bundle has or the request gives.
pub fn judge_all(
    store: &Store,
    request: &Request,
    workspace: &mut Workspace,
    snapshot: &mut Snapshot,
) -> Result<()> {
    let (selection, stored) = (snapshot.selection(request), &snapshot.store);
    let table = stored.table().unwrap_or_default();
    let adopts = request.edits_layers() && (stored.state.is_managed() || request.takes_over());
    let is_unattended = request.is_unattended();
    // These two are the cures for a full disk, so they must work on one.
    let is_cramped = snapshot.is_disk_full
        && matches!(request, Request::Rollback { .. } | Request::Prune { .. });
    for (name, occupant) in &mut snapshot.occupants {
        let Occupant::File(file) = occupant else { continue };
        let (path, row) = (store.dir().join(name), table.get(name));
        let is_named = stored.bundles.values().any(|it| it.builds.contains_key(name))
            || snapshot.offers.iter().any(|it| it.builds.contains_key(name))
            || matches!(request, Request::Adopt(names) if names.contains(name));
        // Nobody watches `heal`, so it must not run a new file that a user could have planted.
        let is_known = selection.takes(name.as_str())
            && (!file.is_script || selection.all || !selection.only.is_empty())
            && !(is_unattended && place::exposure(&path).is_some());
        let is_due = adopts && (row.is_some() || is_named && !is_unattended || is_known)
            || row.is_some() && matches!(request, Request::Uninstall);
        if !is_due || catalog::is_watched(name.as_str()) {
            continue;
        }

        let mut look = || {
            workspace.found.insert(name.clone(), store.top().look(name));
            match is_cramped {
                true => Ok(judge_in_place(&path, row)),
                false => judge(&mut workspace.stage, name, &path, row),
            }
        };
        let mut judged = look();
        // One failure is no proof: the plugin may have been short of memory or threads.
        if !judged.iter().all(|it| matches!(it.verdict, Verdict::Plugin(_) | Verdict::Unjudged(_)))
        {
            if is_fresh(&path) {
                thread::sleep(SETTLING);
            }
            judged = look();
        }
        // An installer may have put something else there since the directory was listed.
        let found = workspace.found[name];
        let is_broken = judged.iter().any(|it| matches!(it.verdict, Verdict::Broken(_)));
        if found.kind != Kind::Foreign || is_broken && !found.is_still(&path) {
            file.verdict = Verdict::BeingWritten;
        } else {
            *file = File { link: way_out(store.dir(), &path), ..judged? };
        }
    }
    Ok(())
}

/// Judges the files of packages that have changed since they were last offered.
pub fn read_packages(request: &Request, stage: &mut Stage, snapshot: &mut Snapshot) -> Result<()> {
    for (name, offered) in snapshot.store.state.offered.files.iter() {
        let is_due = request.is_thorough() && snapshot.occupant(name).file().is_none();
        let Some(path) = offered.link.as_ref().filter(|it| is_due && it.exists()) else { continue };
        let question = format!("{path:?} at {:?}", Stamp::of(path));
        let memo = Memo { name: format!("package-{name}"), question };
        let digest = memo.recall().or_else(|| hash(path).inspect(|digest| memo.keep(digest)));
        if digest == offered.sha256 {
            continue;
        }
        match judge(stage, name, path, None)? {
            file if file.build().is_some() => {
                snapshot.packages.insert(name.clone(), File { link: Some(path.clone()), ..file });
            }
            File { verdict, .. } => {
                snapshot.warnings.push(format!("{} is not followed: {verdict}", path.display()));
            }
        }
    }
    Ok(())
}

/// For each name of the node layer, the file of k3s or its package that is identical to its build.
pub fn originals(snapshot: &Snapshot) -> BTreeMap<PluginName, PathBuf> {
    let (stored, mut digests) = (&snapshot.store, BTreeMap::new());
    let layers = stored.active().ok().flatten().map(|active| &active.layers);
    let original = |name: &PluginName| {
        let wish = layers?.top(name)?;
        let paths: Vec<PathBuf> = match wish.origin {
            Origin::Link => Vec::from_iter(stored.state.offered.files.get(name)?.link.clone()),
            Origin::K3s if snapshot.k3s.plugins.contains(name) => {
                let source =
                    stored.bundles.get(&wish.row.bundle).map(|it| it.source.clone().into());
                let bins = snapshot.k3s.release.iter().map(|it| it.bin.clone()).chain(source);
                bins.map(|bin| bin.join(k3s::MULTICALL)).collect()
            }
            _ => return None,
        };
        let path = paths.into_iter().find(|path| {
            let digest = digests.entry(path.clone()).or_insert_with(|| hash(path));
            digest.as_ref() == Some(&wish.row.build.digest)
        });
        Some((name.clone(), path?))
    };
    layers.into_iter().flat_map(|layers| layers.names()).filter_map(original).collect()
}

fn is_fresh(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| Time::now().0.abs_diff(it.ctime().cast_unsigned()) <= 1)
}
