//! The staging area: private copies of files, which are what is hashed, verified and then stored.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cni_shim_entry::hosted;
use memchr::memmem;

use crate::names::{Digest, PluginName};
use crate::store::disk::{self, At};
use crate::store::top::Stamp;
use crate::store::{self, BUILD_FILE, Build};
use crate::{os, verify};

pub const PLUGIN_MAX: u64 = 512 << 20;

/// A staged file that may or may not be a plugin.
#[derive(Clone, Debug)]
pub struct Blob {
    pub digest: Digest,
    pub size: u64,
    is_cni_shim: bool,
}

/// Laid out as the store's `builds` is, so that a build is verified as it will be run.
pub struct Stage {
    dir: PathBuf,
    blobs: BTreeMap<Digest, Blob>,
    /// The files copied so far, so that a multicall binary is copied once.
    copied: Vec<(Stamp, Blob)>,
}

impl Stage {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, blobs: BTreeMap::new(), copied: Vec::new() }
    }

    /// The staged file with this content.
    pub fn file(&self, digest: &Digest) -> Option<PathBuf> {
        self.blobs.contains_key(digest).then(|| self.dir.join(digest).join(BUILD_FILE))
    }

    /// Copies a file, by reflink where the file system can.
    pub fn add_file(&mut self, path: &Path) -> Result<Blob> {
        let file = os::open_regular(path).at("read", path)?;
        let metadata = file.metadata().at("read", path)?;
        let stamp = Stamp::of(&metadata);
        if let Some((_, blob)) = self.copied.iter().find(|(copied, _)| *copied == stamp) {
            return Ok(blob.clone());
        }
        let blob = self
            .add(&file, metadata.len(), metadata.mode())
            .with_context(|| format!("cannot copy it to {}", self.dir.display()))?;
        ensure!(
            Stamp::of(&file.metadata().at("read", path)?) == stamp,
            "{} is still being written; try again when it is finished",
            path.display()
        );
        self.copied.push((stamp, blob.clone()));
        Ok(blob)
    }

    /// Stages the `size` bytes that `content` must give. `mode` is that of the original.
    pub fn add(&mut self, content: impl Read, size: u64, mode: u32) -> Result<Blob> {
        ensure!(
            size <= PLUGIN_MAX,
            "it has {size} bytes, and the limit for a plugin is {} MiB",
            PLUGIN_MAX >> 20
        );
        let incoming = self.dir.join("incoming");
        disk::remove(&incoming)?;
        let mode = disk::program_mode(mode);
        let mut file = disk::create(&incoming, mode)?;
        let copied = io::copy(&mut content.take(size), &mut file)?;
        ensure!(copied == size, "it is truncated: it ends after {copied} of {size} bytes");
        let blob = examine(file, size).at("read", &incoming)?;

        let (dir, is_new) = (self.dir.join(&blob.digest), !self.blobs.contains_key(&blob.digest));
        if is_new {
            disk::make_dir(&dir, disk::PUBLIC_DIR)?;
        }
        // Of two files with the same content, the private one decides.
        if is_new || mode == disk::PRIVATE_PROGRAM {
            disk::rename(&incoming, &dir.join(BUILD_FILE))?;
            self.blobs.insert(blob.digest.clone(), blob.clone());
        }
        Ok(blob)
    }

    /// A path by which a staged file runs as `name`.
    pub fn runnable(&self, name: &PluginName, digest: &Digest) -> Result<PathBuf> {
        let path = self.dir.join(digest).join(name);
        disk::ensure_link(BUILD_FILE.as_ref(), &path)?;
        Ok(path)
    }

    /// Runs a staged file as `name`. The inner error says why it is no plugin.
    pub fn verify(&self, name: &PluginName, blob: &Blob) -> Result<Result<Build>> {
        if blob.is_cni_shim {
            let error = "it is cni-shim itself, or one of its entries; give the real plugin";
            return Ok(Err(anyhow::anyhow!(error)));
        }
        let answer = verify::version(&self.runnable(name, &blob.digest)?);
        Ok(answer.map(|answer| Build { digest: blob.digest.clone(), size: blob.size, answer }))
    }
}

/// Hashes a file, and looks for the entries' mark on the way.
fn examine(mut file: File, size: u64) -> io::Result<Blob> {
    let mark = hosted::mark();
    let finder = memmem::Finder::new(&mark);
    let (mut seam, mut is_cni_shim) = (Vec::new(), false);
    file.rewind()?;
    let digest = store::hash(file, |piece| {
        seam.extend(piece.iter().take(mark.len()));
        is_cni_shim |= finder.find(&seam).or_else(|| finder.find(piece)).is_some();
        seam = piece[piece.len().saturating_sub(mark.len())..].to_vec();
    })?;
    Ok(Blob { digest, size, is_cni_shim })
}
