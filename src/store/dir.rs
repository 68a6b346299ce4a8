//! Where a store and its files are, and how one of them is read or replaced.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use cni_shim_entry::layout;
use nix::sys::statvfs::statvfs;

use super::disk;
use crate::k3s::K3s;

/// The version of the on-disk format that this release writes.
pub const FORMAT: u64 = 2;

pub(super) const FORMAT_FILE: &str = "format";
pub(super) const BUNDLES: &str = "bundles";
pub(super) const MANIFEST: &str = "manifest.json";

#[derive(Clone, Debug)]
pub struct Store {
    dir: PathBuf,
}

impl Store {
    /// The store of the stable directory `dir`. Neither need exist yet.
    pub fn open(dir: &Path) -> Result<Self> {
        let store = Self { dir: dir.into() };
        match store.format()? {
            Some(format) if format > FORMAT => bail!(
                "the store in {} has format {format}, which is newer than this cni-shim's \
                 ({FORMAT}); run {}, or upgrade this one",
                dir.display(),
                store.command_path().display()
            ),
            _ => Ok(store),
        }
    }

    /// The stable directory.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn root(&self) -> PathBuf {
        self.dir.join(layout::STORE)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    /// The copy of `cni-shim` that the entries call.
    pub fn command_path(&self) -> PathBuf {
        self.dir.join(layout::COMMAND)
    }

    /// Where a change prepares its files. It is on the store's file system, and has its SELinux label.
    pub fn staging_dir(&self) -> PathBuf {
        self.path("staging")
    }

    pub fn k3s(&self) -> Option<K3s> {
        K3s::beside(&self.dir)
    }

    /// `None` if there is no store, or its format file is lost.
    pub(super) fn format(&self) -> Result<Option<u64>> {
        let path = self.path(FORMAT_FILE);
        match fs::read(&path) {
            Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).trim().parse().ok()),
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Ok(None)
            }
            Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    /// Whether the disk has too little room to be sure that a repair fits: a copy of `cni-shim`,
    /// a table and some entries.
    pub fn is_disk_full(&self) -> bool {
        const BYTES: u128 = 16 << 20;
        const FILES: u128 = 16;
        statvfs(&self.dir).is_ok_and(|disk| {
            let room = u128::from(disk.blocks_free()) * u128::from(disk.fragment_size());
            disk.blocks() > 0 && room < BYTES
                || disk.files() > 0 && u128::from(disk.files_free()) < FILES
        })
    }

    /// Gives `path` this content, durably and in one step.
    pub(super) fn replace(&self, path: &Path, content: &[u8]) -> Result<()> {
        let staged = self.staging_dir().join("file");
        disk::write(&staged, content, disk::PUBLIC_FILE)?;
        disk::rename(&staged, path)?;
        disk::sync_parent(path)
    }

    /// The names in a directory of the store that parse, in order.
    pub(super) fn names_in<T: FromStr + Ord>(&self, dir: &str) -> Result<Vec<T>> {
        let names = disk::list(&self.path(dir))?;
        let mut parsed: Vec<T> =
            names.iter().filter_map(|name| name.to_str()?.parse().ok()).collect();
        parsed.sort();
        Ok(parsed)
    }
}

pub(super) fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_json::from_slice(&bytes).with_context(|| format!("{} is damaged", path.display()))
}

pub(super) fn to_json(value: &impl serde::Serialize) -> Result<Vec<u8>> {
    let mut bytes = serde_json::to_vec_pretty(value)?;
    bytes.push(b'\n');
    Ok(bytes)
}
