//! Makes the directories and files of an empty store, and tells a store that needs migrating.

use anyhow::Result;
use cni_shim_entry::layout::{ATTACHMENTS, BUILDS, GENERATIONS, STATE};

use super::attempt::Attempt;
use super::dir::{BUNDLES, FORMAT, FORMAT_FILE};
use super::state::STATE_COPY;
use super::{State, Store, disk, format1};

impl Store {
    /// Makes whatever is missing of an empty store. From here on, earlier releases refuse it.
    pub fn prepare(&self) -> Result<()> {
        for name in [BUILDS, BUNDLES, GENERATIONS] {
            disk::ensure_dir(&self.path(name), disk::PUBLIC_DIR)?;
        }
        disk::ensure_dir(&self.path(ATTACHMENTS), disk::PRIVATE_DIR)?;
        // This is made now because a sync can fail for want of the space to make it.
        if !Attempt::has_room(self) {
            Attempt::make_room(self)?;
        }
        if self.format()? != Some(FORMAT) {
            self.replace(&self.path(FORMAT_FILE), format!("{FORMAT}\n").as_bytes())?;
        }
        // The first state comes before the first generation, so that a lost state can be told.
        if !self.path(STATE).exists() && self.generations()?.is_empty() {
            self.write_state(&State::default())?;
        }
        Ok(())
    }

    /// Whether [`Self::prepare`] has nothing to do.
    pub fn is_prepared(&self) -> bool {
        [BUILDS, BUNDLES, GENERATIONS, ATTACHMENTS].iter().all(|name| self.path(name).is_dir())
            && Attempt::has_room(self)
            && self.path(STATE).exists()
            && self.format().is_ok_and(|format| format == Some(FORMAT))
    }

    /// Whether the stable directory's `cni-shim` may be one that knows only an earlier format.
    pub fn has_earlier_format(&self) -> bool {
        self.format().is_ok_and(|format| format.is_some_and(|format| format < FORMAT))
    }

    /// Whether any file may still be of format 1, as after a migration that was killed.
    pub fn needs_migration(&self) -> bool {
        self.has_earlier_format()
            || self.path(STATE).exists() && !self.path(STATE_COPY).exists()
            || format1::MARKERS.iter().any(|name| self.path(name).exists())
    }

    /// The last step of a migration.
    pub fn remove_format_1_markers(&self) -> Result<()> {
        format1::MARKERS.iter().try_for_each(|name| disk::remove(&self.path(name)))?;
        disk::sync(&self.root())
    }
}
