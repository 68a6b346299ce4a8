//! Builds: `builds/<SHA-256>/` holds the file once, and a link to it under each of its names.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use cni_shim_entry::layout::BUILDS;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest as _, Sha256};

use super::Store;
use super::disk::{self, At};
use crate::names::{Digest, PluginName};
use crate::node::memo::Memo;
use crate::node::stamp::Stamp;
use crate::os;

/// No plugin can have this name.
pub const BUILD_FILE: &str = "_build";

/// A verified build, as one plugin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Build {
    #[serde(rename = "sha256")]
    pub digest: Digest,
    pub size: u64,
    /// Its whole answer to VERSION.
    pub answer: Value,
}

pub type Builds = BTreeMap<PluginName, Build>;

impl Build {
    /// The cniVersions that it speaks.
    pub fn versions(&self) -> BTreeSet<&str> {
        let versions = crate::netconf::Fields::list(&self.answer, "supportedVersions");
        versions.iter().filter_map(Value::as_str).collect()
    }

    /// Whether it is of the native bundle, which says so in its answer to VERSION.
    pub fn is_native(&self) -> bool {
        self.answer["cni-shim.checksConfig"] == true
    }

    pub fn speaks(&self, version: &str) -> bool {
        self.versions().contains(version)
    }
}

/// How closely a stored build is examined.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// As an entry does, and its mode.
    Size,
    /// Its hash too, unless this very file had the right one within the hour. A write changes the
    /// file's stamp, so only a failing disk can go unseen until the next hour.
    RecentContent,
    Content,
}

impl Store {
    pub fn build_dir(&self, digest: &Digest) -> PathBuf {
        self.path(BUILDS).join(digest)
    }

    pub fn build_file(&self, digest: &Digest) -> PathBuf {
        self.build_dir(digest).join(BUILD_FILE)
    }

    /// The path that an entry executes.
    pub fn build_path(&self, name: &PluginName, build: &Build) -> PathBuf {
        self.build_dir(&build.digest).join(name)
    }

    pub fn digests(&self) -> Result<Vec<Digest>> {
        self.names_in(BUILDS)
    }

    /// Fails with what is wrong with a stored build, in words that follow "its build".
    pub fn check_build(&self, name: &PluginName, build: &Build, depth: Depth) -> Result<()> {
        let path = self.build_path(name, build);
        let metadata = match path.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => anyhow::bail!("is missing"),
            metadata => metadata.map_err(|error| anyhow::anyhow!("cannot be read: {error}"))?,
        };
        ensure!(metadata.len() == build.size, "has {} bytes, not {}", metadata.len(), build.size);
        ensure!(metadata.mode() & 0o100 != 0, "is not executable");
        ensure!(metadata.mode() & 0o022 == 0, "can be written by other users");
        if depth == Depth::Size {
            return Ok(());
        }
        let question = format!("{:?} in hour {}", Stamp::of(&path), os::uptime().as_secs() / 3600);
        let memo = Memo { name: format!("build-{}", build.digest), question };
        if depth == Depth::RecentContent && memo.recall() == Some(true) {
            return Ok(());
        }
        let digest = match hash_file(&path) {
            // Only its owner can hash a private build.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Ok(()),
            digest => digest.map_err(|error| anyhow::anyhow!("cannot be read: {error}"))?,
        };
        let is_intact = digest == build.digest;
        memo.keep(&is_intact);
        ensure!(is_intact, "was altered");
        Ok(())
    }

    /// Moves the file `staged` into the store, as the build of each of `names`. It is durable once
    /// `builds` has been flushed, which several builds can share.
    pub fn put_build(
        &self,
        digest: &Digest,
        staged: &Path,
        names: &BTreeSet<PluginName>,
    ) -> Result<()> {
        let dir = self.build_dir(digest);
        disk::sync(staged)?;
        if !dir.is_dir() {
            disk::make_dir(&dir, disk::PUBLIC_DIR)?;
        }
        disk::rename(staged, &dir.join(BUILD_FILE))?;
        for name in names {
            disk::ensure_link(BUILD_FILE.as_ref(), &dir.join(name))?;
        }
        disk::sync(&dir)
    }

    pub fn build_size(&self, digest: &Digest) -> Result<u64> {
        let path = self.build_file(digest);
        Ok(path.metadata().at("read", &path)?.len())
    }
}

pub fn hash_file(path: &Path) -> io::Result<Digest> {
    hash(os::open_regular(path)?, |_| {})
}

/// The SHA-256 of all that `reader` gives. `inspect` sees each piece of it.
pub fn hash(mut reader: impl Read, mut inspect: impl FnMut(&[u8])) -> io::Result<Digest> {
    let mut hasher = Sha256::new();
    let mut buffer = vec![0; 256 << 10];
    loop {
        match reader.read(&mut buffer)? {
            0 => return Ok(Digest::of(hasher)),
            length => {
                hasher.update(&buffer[..length]);
                inspect(&buffer[..length]);
            }
        }
    }
}
