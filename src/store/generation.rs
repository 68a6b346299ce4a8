//! Generations: `generations/<number>/` holds a manifest, and the table that is derived from it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use cni_shim_entry::layout::{GENERATIONS, TABLE};
use cni_shim_entry::route::Fault;
use cni_shim_entry::table;
use cni_shim_entry::text::fingerprint;
use serde::{Deserialize, Serialize};

use super::{Build, Bundle, MANIFEST, State, Store, disk, read_json, to_json};
use crate::names::{BundleId, Digest, Generation, PluginName, Time};
use crate::text;

pub type Table = BTreeMap<PluginName, Row>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    /// The name's owner.
    pub bundle: BundleId,
    pub build: Build,
    /// A later version of the bundle lacks this name, so it keeps its last build.
    pub carried: bool,
    /// From the catalog, as it was when the row was made.
    pub matches_daemon: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub number: Generation,
    /// The generation that was active when this one was made, to which `rollback` returns.
    pub parent: Option<Generation>,
    pub created: Time,
    pub command: String,
    pub table: Table,
    /// For a generation that follows k3s: the foreign files that it left in place of entries.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub files_left: Option<BTreeMap<PluginName, Digest>>,
}

impl Manifest {
    /// The table as entries read it.
    fn encode(&self) -> Result<Vec<u8>> {
        let rows = self.table.iter().map(|(name, row)| {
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

    pub fn manifest(&self, number: Generation) -> Result<Manifest> {
        let path = self.generation_dir(number).join(MANIFEST);
        let manifest: Manifest = read_json(&path)?;
        ensure!(manifest.number == number, "{} belongs to another generation", path.display());
        Ok(manifest)
    }

    /// A generation's manifest, or if that is lost, the one that its table and the bundles imply.
    pub fn manifest_or_salvage(&self, number: Generation) -> Result<Manifest> {
        self.manifest(number).or_else(|error| self.salvage(number).ok_or(error))
    }

    fn salvage(&self, number: Generation) -> Option<Manifest> {
        let file = fs::File::open(self.table_path(number)).ok()?;
        let read = |line: &mut [u8], at| file.read_exact_at(line, at).map_err(|_| Fault::Damaged);
        let mut bundles = Vec::from_iter(self.bundles().ok()?.into_values());
        // Of two bundles with the same build, the later is taken for the name's owner.
        bundles.sort_by_key(|bundle| bundle.installed);
        let mut table = Table::new();
        for Bundle { id, builds, .. } in bundles {
            for (name, build) in builds {
                let found = table::lookup(number.0, name.as_str().as_bytes(), read).ok()?;
                if let Some(table::Row { digest, matches_daemon, .. }) = found
                    && digest == build.digest.as_str().as_bytes()
                {
                    table.insert(
                        name,
                        Row { bundle: id.clone(), build, carried: false, matches_daemon },
                    );
                }
            }
        }
        let parent = self.generations().ok()?.into_iter().rfind(|other| *other < number);
        let (created, command, files_left) = (Time::now(), "repaired".into(), None);
        let manifest = Manifest { number, parent, created, command, table, files_left };
        self.is_table_intact(&manifest).then_some(manifest)
    }

    /// The active generation's table, or an empty one before the first.
    pub fn active_table(&self, state: &State) -> Result<Table> {
        let Some(active) = state.active else { return Ok(Table::new()) };
        let manifest = self.manifest(active).with_context(|| {
            format!(
                "generation {active} is active and damaged; run `cni-shim sync`, and if that \
                 fails, name another to `cni-shim rollback`"
            )
        })?;
        Ok(manifest.table)
    }

    /// Whether the file that entries read is what the manifest says.
    pub fn is_table_intact(&self, manifest: &Manifest) -> bool {
        let found = fs::read(self.table_path(manifest.number));
        found.is_ok_and(|found| manifest.encode().is_ok_and(|expected| found == expected))
    }

    pub fn rewrite_generation(&self, manifest: &Manifest) -> Result<()> {
        self.replace(&self.generation_dir(manifest.number).join(MANIFEST), &to_json(manifest)?)?;
        self.replace(&self.table_path(manifest.number), &manifest.encode()?)
    }

    /// Writes a new generation. Nothing uses it until the state names it.
    pub fn put_generation(&self, manifest: &Manifest) -> Result<()> {
        let (staged, dir) =
            (self.staging_dir().join("generation"), self.generation_dir(manifest.number));
        disk::make_dir(&staged, disk::PUBLIC_DIR)?;
        disk::write(&staged.join(TABLE), manifest.encode()?.as_slice(), disk::PUBLIC_FILE)?;
        disk::write(&staged.join(MANIFEST), to_json(manifest)?.as_slice(), disk::PUBLIC_FILE)?;
        disk::sync(&staged)?;
        // An interrupted change may have left its own attempt at this number.
        disk::remove(&dir)?;
        disk::rename(&staged, &dir)?;
        disk::sync_parent(&dir)
    }
}
