//! Why the latest attempt to follow a k3s upgrade failed, for `status` and `doctor`.
//!
//! It says nothing about the release's build: what a trial finds is a standing. The file has its
//! room from the start and is written in place with no lock, so that it can say that the disk is full.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Store;
use super::disk::{self, At};
use crate::text;

const FILE: &str = "sync-attempt";
const SIZE: usize = 4096;
/// Leaves room for JSON's escapes.
const REASON_MAX: usize = 1000;

#[derive(Serialize, Deserialize)]
pub struct Attempt {
    /// What k3s's `current` link said.
    release: String,
    pub failure: String,
}

impl Attempt {
    /// The latest attempt at the release that k3s runs.
    pub fn read(store: &Store) -> Option<Self> {
        let attempt: Self = serde_json::from_slice(&fs::read(store.path(FILE)).ok()?).ok()?;
        (attempt.release == store.k3s()?.release()?.target).then_some(attempt)
    }

    pub fn note(store: &Store, reason: &str) {
        let Some(release) = store.k3s().and_then(|k3s| k3s.release()) else { return };
        let attempt = Self { release: release.target, failure: text::excerpt(reason, REASON_MAX) };
        if Self::read(store).is_none_or(|earlier| earlier.failure != attempt.failure) {
            log::error!("{}: cannot follow k3s's upgrade: {reason}", store.dir().display());
            let _ = write(store, serde_json::to_vec(&attempt).unwrap_or_default());
        }
    }

    pub(super) fn has_room(store: &Store) -> bool {
        store.path(FILE).metadata().is_ok_and(|file| file.len() == SIZE as u64)
    }

    pub(super) fn make_room(store: &Store) -> Result<()> {
        write(store, Vec::new())
    }
}

fn write(store: &Store, mut json: Vec<u8>) -> Result<()> {
    let path = store.path(FILE);
    json.resize(SIZE, b' ');
    let mut file = disk::open_or_create(&path, disk::PUBLIC_FILE)?;
    // A call may have made the file, under any umask.
    let _ = file.set_permissions(Permissions::from_mode(disk::PUBLIC_FILE));
    file.write_all(&json).and_then(|()| file.set_len(SIZE as u64)).at("write", &path)
}
