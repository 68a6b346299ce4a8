//! Keeps attachment records bounded.

use std::cell::LazyCell;
use std::ffi::OsString;
use std::fs;

use anyhow::Result;
use cni_shim_entry::layout::{ATTACHMENTS, TALLY};
use cni_shim_entry::record::Record;
use cni_shim_entry::sys::Access;
use cni_shim_entry::tally;

use super::Store;
use super::disk::{self, At};
use crate::names::Time;
use crate::node::libcni;

/// A sweep that finds more than this makes room, so that the next is not due at once.
const ROOMY: usize = tally::CAP as usize / 8 * 7;

/// A container's file that has not expired. Those that order first are evicted first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Survivor {
    is_live: bool,
    added: u64,
    container: OsString,
}

/// Says whether a container's record, though it has not expired, is of no more use.
pub type IsFinished<'a> = &'a dyn Fn(&str, &Record) -> bool;

impl Store {
    /// Removes the records that have expired or are finished, and the oldest beyond the cap.
    ///
    /// An expired record stays while libcni still lists its container, because its DEL then keeps
    /// failing.
    pub fn sweep(&self, is_finished: Option<IsFinished>) -> Result<()> {
        let path = self.path(TALLY);
        let file = disk::open_or_create(&path, disk::PRIVATE_FILE)?;
        if file.try_lock().is_err() {
            return Ok(());
        }
        let count = || file.metadata().map(|it| it.len()).at("read", &path);
        let counted = count()?;
        let (now, listed) = (Time::now().0, LazyCell::new(libcni::listed_containers));
        let is_kept = |container: &str, record: &Record| match record.has_expired(now) {
            true => listed(container),
            false => !is_finished.is_some_and(|is_finished| is_finished(container, record)),
        };
        let containers = disk::list(&self.path(ATTACHMENTS))?.into_iter();
        let mut survivors: Vec<_> =
            containers.filter_map(|container| self.sweep_one(container, is_kept)).collect();

        survivors.sort();
        for evicted in survivors.drain(..survivors.len().saturating_sub(ROOMY)) {
            if evicted.is_live {
                log::warn!("too many attachments: dropped the record of {:?}", evicted.container);
            }
            disk::remove(&self.record_path(&evicted.container))?;
        }
        // Entries have gone on adding records since the listing.
        file.set_len(survivors.len() as u64 + count()?.saturating_sub(counted)).at("write", &path)
    }

    fn sweep_one(
        &self,
        container: OsString,
        is_kept: impl Fn(&str, &Record) -> bool,
    ) -> Option<Survivor> {
        // The file is removed under its lock, so an entry that waits for it will make a new one.
        let records = self.records(&container, Access::Update).ok()?;
        let all = records.iter().map(|(_, record)| record);
        let kept: Vec<_> = all.filter(|it| is_kept(&container.to_string_lossy(), it)).collect();
        let Some(added) = kept.iter().map(|record| record.added).max() else {
            let _ = fs::remove_file(self.record_path(&container));
            return None;
        };
        Some(Survivor { is_live: kept.iter().any(|it| it.deleted.is_none()), added, container })
    }
}
