//! Files that leave their place: those that an entry displaces, and the store itself.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::Store;
use super::disk::{self, At};
use crate::names::{PluginName, Time};

/// What the store is renamed to, so that it is never seen half removed.
const DOOMED: &str = ".cni-shim.removed";
/// Where the files that were set aside outlive the store.
const DISPLACED: &str = ".cni-shim.displaced";

impl Store {
    /// Whether anything of cni-shim's is in the stable directory, apart from entries.
    pub fn exists(&self) -> bool {
        let parts = [self.root(), self.dir().join(DOOMED), self.command_path()];
        parts.iter().any(|path| path.symlink_metadata().is_ok())
    }

    /// Gives the file at `name` a second name in the store, unless it is empty.
    pub fn set_aside(&self, name: &PluginName) -> Result<()> {
        let (path, dir) = (self.dir().join(name), self.displaced_dir());
        if !path.symlink_metadata().is_ok_and(|metadata| metadata.len() > 0) {
            return Ok(());
        }
        disk::ensure_dir(&dir, disk::PRIVATE_DIR)?;
        let mut places = (Time::now().0..).map(|time| dir.join(format!("{name}.{time}")));
        let kept =
            places.find(|place| place.symlink_metadata().is_err()).context("no name is free")?;
        fs::hard_link(&path, kept).at("keep", &path)?;
        disk::sync(&dir)
    }

    /// Removes the store and `cni-shim`.
    pub fn remove(&self) -> Result<()> {
        let (doomed, displaced) = (self.dir().join(DOOMED), self.dir().join(DISPLACED));
        let files = disk::list(&self.displaced_dir())?;
        for file in &files {
            disk::ensure_dir(&displaced, disk::PRIVATE_DIR)?;
            disk::rename(&self.displaced_dir().join(file), &displaced.join(file))?;
        }
        disk::remove(&doomed)?;
        disk::rename(&self.root(), &doomed)?;
        disk::remove(&doomed)?;
        // Last, so that it is there to be run again if this is interrupted.
        disk::remove(&self.command_path())?;
        disk::sync(self.dir())
    }

    /// Where the files that were set aside are once the store is removed. Only root can list them.
    pub fn displaced_after_removal(&self) -> Vec<PathBuf> {
        let files = disk::list(&self.displaced_dir()).unwrap_or_default();
        files.iter().map(|file| self.dir().join(DISPLACED).join(file)).collect()
    }

    /// Where files that were no working plugins are kept when an entry replaces them.
    pub fn displaced_dir(&self) -> PathBuf {
        self.path("displaced")
    }
}
