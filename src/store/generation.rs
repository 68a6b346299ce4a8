//! Generations: `generations/<number>/` holds a manifest, and the table that is derived from it.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use cni_shim_entry::layout::{GENERATIONS, TABLE};
use cni_shim_entry::table;
use cni_shim_entry::text::fingerprint;
use serde::{Deserialize, Serialize};

use super::dir::{MANIFEST, to_json};
use super::{Layers, State, Store, disk};
use crate::names::{Generation, Time};
use crate::text;

/// A generation's table never changes. Its layers do, while it is active, where an edit is hidden
/// by a higher layer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub number: Generation,
    /// The generation to which `rollback` returns from this one.
    pub parent: Option<Generation>,
    pub created: Time,
    pub command: String,
    pub layers: Layers,
}

impl Manifest {
    /// The table as entries read it.
    fn encode(&self) -> Result<Vec<u8>> {
        let resolved = self.layers.resolve();
        let rows = resolved.iter().map(|(name, row)| {
            let row = table::Row {
                digest: row.build.digest.as_str().as_bytes().try_into()?,
                size: row.build.size,
                versions: fingerprint(0, text::list(row.build.versions()).as_bytes()),
                matches_daemon: row.matches_daemon,
            };
            Ok((name.as_str(), row))
        });
        let rows = rows.collect::<Result<Vec<_>>>()?;
        table::encode(self.number.0, &rows).context("a row does not fit the table")
    }
}

impl Store {
    pub fn generation_dir(&self, number: Generation) -> PathBuf {
        self.path(GENERATIONS).join(number.to_string())
    }

    pub fn table_path(&self, number: Generation) -> PathBuf {
        self.generation_dir(number).join(TABLE)
    }

    /// Every generation's directory, oldest first, also those of an interrupted change.
    pub fn generations(&self) -> Result<Vec<Generation>> {
        self.names_in(GENERATIONS)
    }

    /// The generations that can be made active, oldest first.
    pub fn retained(&self, state: &State) -> Result<Vec<Generation>> {
        let mut numbers = self.generations()?;
        numbers.retain(|number| Some(*number) <= state.last);
        Ok(numbers)
    }

    /// Whether the file that entries read is what the manifest says.
    pub fn is_table_intact(&self, manifest: &Manifest) -> bool {
        let found = fs::read(self.table_path(manifest.number));
        found.is_ok_and(|found| manifest.encode().is_ok_and(|expected| found == expected))
    }

    /// Writes a generation, or rewrites one that is there. Nothing uses a new one until the state
    /// names it.
    pub fn put_generation(&self, manifest: &Manifest) -> Result<()> {
        let dir = self.generation_dir(manifest.number);
        if dir.is_dir() {
            // Calls lock the table, so an intact one must stay the same file.
            if !self.is_table_intact(manifest) {
                self.replace(&dir.join(TABLE), &manifest.encode()?)?;
            }
            self.replace(&dir.join(MANIFEST), &to_json(manifest)?)?;
        } else {
            let staged = self.staging_dir().join("generation");
            disk::make_dir(&staged, disk::PUBLIC_DIR)?;
            disk::write(&staged.join(TABLE), manifest.encode()?.as_slice(), disk::PUBLIC_FILE)?;
            disk::write(&staged.join(MANIFEST), to_json(manifest)?.as_slice(), disk::PUBLIC_FILE)?;
            disk::sync(&staged)?;
            disk::remove(&dir)?;
            disk::rename(&staged, &dir)?;
        }
        disk::sync_parent(&dir)
    }
}
