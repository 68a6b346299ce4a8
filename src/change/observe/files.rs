//! Observes what stands at each name in the stable directory, and judges the foreign files.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::Result;

use crate::change::Request;
use crate::change::snapshot::{File, Loose, Occupant, Snapshot, Verdict};
use crate::change::workspace::Workspace;
use crate::names::{Digest, PluginName, Time};
use crate::source::{self, Skipped, Stage, label};
use crate::store::top::{Found, Kind};
use crate::store::{self, Row, Store, disk};
use crate::verify::Inconclusive;
use crate::{catalog, k3s, os};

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
            link: path.canonicalize().ok().filter(|target| !target.starts_with(dir)),
        }),
    }
}

/// Judges the foreign files at `names`, and those that a takeover would take.
pub fn judge_all(
    store: &Store,
    request: &Request,
    workspace: &mut Workspace,
    names: &BTreeSet<PluginName>,
    snapshot: &mut Snapshot,
) -> Result<()> {
    let is_takeover = request.takes_over() && !snapshot.store.state.is_managed();
    let selection = snapshot.configurations.takeover_selection(request);
    let table = snapshot.store.table().ok();
    for (name, occupant) in &mut snapshot.occupants {
        let Occupant::File(file) = occupant else { continue };
        let is_concerned = names.contains(name) || is_takeover && selection.takes(name.as_str());
        if !is_concerned || catalog::is_watched(name.as_str()) {
            continue;
        }
        let (path, row) = (store.dir().join(name), table.and_then(|table| table.get(name)));
        if matches!(request, Request::FollowK3s | Request::Trace(_) | Request::Release(_)) {
            // These adopt nothing. A new generation only notes which files it left in place.
            file.digest = request.is_on_call().then(|| hash(&path)).flatten();
            continue;
        }

        let mut look = || {
            workspace.found.insert(name.clone(), store.top().look(name));
            judge(&mut workspace.stage, name, &path, row)
        };
        let mut verdict = look();
        // One failure is no proof: the plugin may have been short of memory or threads.
        if matches!(verdict, Ok(Verdict::Broken(_) | Verdict::BeingWritten)) {
            if is_fresh(&path) {
                thread::sleep(SETTLING);
            }
            verdict = look();
        }
        file.verdict = match verdict {
            // `prune` is the cure for a full disk, so it must work on one.
            Err(error) if disk::is_full(&error) && matches!(request, Request::Prune { .. }) => {
                snapshot.is_disk_full = true;
                continue;
            }
            // An installer has put something else there since the directory was listed.
            _ if workspace.found[name].kind != Kind::Foreign => Verdict::BeingWritten,
            Ok(Verdict::Broken(_)) if !workspace.found[name].is_still(&path) => {
                Verdict::BeingWritten
            }
            verdict => verdict?,
        };
        file.digest = match &file.verdict {
            Verdict::Plugin(plugin) => Some(plugin.build.digest.clone()),
            _ => hash(&path),
        };
    }
    Ok(())
}

fn hash(path: &Path) -> Option<Digest> {
    path.metadata().ok().filter(|metadata| metadata.len() <= source::PLUGIN_MAX)?;
    store::hash_file(path).ok()
}

fn is_fresh(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| Time::now().0.abs_diff(it.ctime().cast_unsigned()) <= 1)
}

/// Stages and verifies a file as the plugin `name`. An error, such as a full disk, says nothing
/// about the file, and ends the change.
pub fn judge(
    stage: &mut Stage,
    name: &PluginName,
    path: &Path,
    row: Option<&Row>,
) -> Result<Verdict> {
    if os::is_being_written(path) {
        return Ok(Verdict::BeingWritten);
    }
    let stamp = || path.metadata().ok().as_ref().map(store::top::Stamp::of);
    let (before, size) = (stamp(), path.metadata().map_or(0, |metadata| metadata.len()));
    let obstacle = source::obstacle(path).or(match () {
        () if source::is_temporary(name.as_str()) => {
            Some("it has the name of an installer's temporary file")
        }
        () if size > source::PLUGIN_MAX => Some("it is over the limit of 512 MiB for a plugin"),
        () => None,
    });
    if let Some(obstacle) = obstacle {
        return Ok(Verdict::Broken(obstacle.into()));
    }
    let blob = match stage.add_file(path) {
        Err(_) if before.is_none() || stamp() != before => return Ok(Verdict::BeingWritten),
        blob => blob?,
    };
    if let Some(row) = row.filter(|row| row.build.digest == blob.digest) {
        return Ok(Verdict::Plugin(Loose { build: row.build.clone(), version: None }));
    }
    Ok(match stage.verify(name, &blob)? {
        Ok(build) => {
            Verdict::Plugin(Loose { version: label::banner_version(stage, name, &build), build })
        }
        Err(error) if error.is::<Inconclusive>() => Verdict::Unjudged(format!("{error:#}")),
        Err(error) => Verdict::Broken(format!("{error:#}")),
    })
}
