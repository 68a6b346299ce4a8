//! The order of fsyncs: whenever the power fails, nothing on the disk refers to what is not.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use cni_shim_lab::Component::Program;
use cni_shim_lab::Test;

use crate::interruptions::{CHANGES, Change};
use crate::support::strace::Syscall;

/// Nothing depends on these after a reboot.
const VOLATILE: [&str; 8] =
    ["last-heal", "heal-totals", "attachments", "tally", "lock", ".lock", "watch", "sync-attempt"];

pub fn tests() -> Vec<Test> {
    let case = |change| Test::case(nothing_is_used_before_it_is_flushed, change);
    CHANGES.map(|change| case(change).needs([Program("strace")])).into()
}

fn nothing_is_used_before_it_is_flushed(change: Change) {
    let (scene, args) = change.prepare();
    let calls = scene.changes_of(&args);
    let top = scene.path().strip_prefix(scene.at("node")).unwrap();
    assert_eq!(replay(top, &calls), Ok(()));

    // The replay would prove nothing if it could not tell a missing flush.
    let without_flushes: Vec<_> = calls.into_iter().filter(|call| call.name != "fsync").collect();
    assert!(replay(top, &without_flushes).is_err());
}

fn replay(top: &Path, calls: &[Syscall]) -> Result<(), String> {
    let store = top.join(".cni-shim");
    let mut cache = Cache { top: top.into(), store, dirty: BTreeSet::new() };
    for call in calls {
        cache.apply(call).map_err(|path| format!("{path:?} is not flushed at {}", call.line))?;
    }
    let is_promised = |path: &Path| path == top || path == cache.store;
    cache.require(is_promised).map_err(|path| format!("{path:?} is not flushed at the end"))
}

/// The files whose content, and the directories whose names, a power failure could lose.
struct Cache {
    top: PathBuf,
    store: PathBuf,
    dirty: BTreeSet<PathBuf>,
}

impl Cache {
    fn apply(&mut self, call: &Syscall) -> Result<(), PathBuf> {
        let (first, last) = (&call.paths[0], call.paths.last().unwrap());
        if last.iter().any(|part| VOLATILE.iter().any(|name| part == *name)) {
            return Ok(());
        }
        match &*call.name {
            "fsync" | "fdatasync" => drop(self.dirty.remove(first)),
            name if name.starts_with("rename") => self.rename(first, last, call)?,
            name if name.starts_with("unlink") || name == "rmdir" => self.remove(first)?,
            name if call.is_open() || name.starts_with("mkdir") || name.contains("link") => {
                self.touch_parent(last)
            }
            "sendfile" => drop(self.dirty.insert(first.clone())),
            _ => drop(self.dirty.insert(last.clone())),
        }
        Ok(())
    }

    fn rename(&mut self, from: &Path, to: &Path, call: &Syscall) -> Result<(), PathBuf> {
        if !self.is_live(to) && self.is_live(from) {
            return self.remove(from);
        }
        if self.is_live(to) {
            self.require(|path| path.starts_with(from))?;
        }
        if to == self.store.join("state") {
            self.require(|path| self.is_live(path))?;
        } else if call.line.contains("RENAME_EXCHANGE") {
            // The file goes, so the state that stands in for it must stay.
            self.require(|path| path == self.store)?;
        }
        let moved = |path: PathBuf| path.strip_prefix(from).map_or(path.clone(), |it| to.join(it));
        self.dirty = std::mem::take(&mut self.dirty).into_iter().map(moved).collect();
        self.touch_parent(to);
        Ok(())
    }

    /// What referred to `path` must be gone for good first.
    fn remove(&mut self, path: &Path) -> Result<(), PathBuf> {
        let generations = self.store.join("generations");
        if path == self.store {
            self.require(|dirty| dirty == self.top)?;
        } else if path.starts_with(&generations) {
            self.require(|dirty| dirty == self.store)?;
        } else if ["builds", "bundles"].iter().any(|dir| path.starts_with(self.store.join(dir))) {
            self.require(|dirty| dirty == self.store || dirty == generations)?;
        }
        self.dirty.retain(|dirty| !dirty.starts_with(path));
        self.touch_parent(path);
        Ok(())
    }

    fn touch_parent(&mut self, path: &Path) {
        self.dirty.extend(path.parent().map(PathBuf::from));
    }

    fn is_live(&self, path: &Path) -> bool {
        !path.starts_with(self.store.join("staging"))
            && !path.starts_with(self.top.join(".cni-shim.removed"))
    }

    fn require(&self, matters: impl Fn(&Path) -> bool) -> Result<(), PathBuf> {
        self.dirty.iter().find(|path| matters(path)).cloned().map_or(Ok(()), Err)
    }
}
