//! Bundles: `bundles/<NAME@VERSION>/` holds a manifest, and a `bin` of links to the builds.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use cni_shim_entry::layout::BUILDS;
use serde::{Deserialize, Serialize};

use super::dir::{BUNDLES, MANIFEST, read_json, to_json};
use super::{Builds, Store, disk};
use crate::names::{BundleId, Time};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bundle {
    pub id: BundleId,
    /// The directory, file or archive that it came from, where `sync` looks for a lost build.
    pub source: String,
    pub installed: Time,
    pub builds: Builds,
    /// It has only some of its source's plugins, so far.
    #[serde(default)]
    pub partial: bool,
}

impl Store {
    pub fn bundle_dir(&self, id: &BundleId) -> PathBuf {
        self.path(BUNDLES).join(id)
    }

    /// A directory for `CNI_PATH` with all of a bundle's plugins.
    pub fn bundle_bin(&self, id: &BundleId) -> PathBuf {
        self.bundle_dir(id).join("bin")
    }

    /// A file whose presence says that the meta-plugin form has run this bundle.
    pub fn bundle_used_mark(&self, id: &BundleId) -> PathBuf {
        self.bundle_dir(id).join("used")
    }

    /// Likewise, for the form with no `bundle`, which runs an entry.
    pub fn table_used_mark(&self) -> PathBuf {
        self.path("used")
    }

    /// Every bundle's directory, also those that an interrupted change left unfinished.
    pub fn bundle_ids(&self) -> Result<Vec<BundleId>> {
        self.names_in(BUNDLES)
    }

    pub fn bundle(&self, id: &BundleId) -> Result<Bundle> {
        read_json(&self.bundle_dir(id).join(MANIFEST))
    }

    /// One with no manifest at all is only debris, or is being written.
    pub fn is_bundle_damaged(&self, id: &BundleId) -> bool {
        self.bundle(id).is_err() && self.bundle_dir(id).join(MANIFEST).exists()
    }

    /// The bundles whose manifests can be read.
    pub fn bundles(&self) -> Result<BTreeMap<BundleId, Bundle>> {
        let ids = self.bundle_ids()?.into_iter();
        Ok(ids.filter_map(|id| self.bundle(&id).ok().map(|bundle| (id, bundle))).collect())
    }

    /// Writes a bundle, or adds names to one. The manifest comes last.
    pub fn put_bundle(&self, bundle: &Bundle) -> Result<()> {
        let (dir, bin) = (self.bundle_dir(&bundle.id), self.bundle_bin(&bundle.id));
        disk::ensure_dir(&dir, disk::PUBLIC_DIR)?;
        disk::ensure_dir(&bin, disk::PUBLIC_DIR)?;
        for (name, build) in &bundle.builds {
            let target = Path::new("../../..").join(BUILDS).join(&build.digest).join(name);
            disk::ensure_link(&target, &bin.join(name))?;
        }
        disk::sync(&bin)?;
        self.replace(&dir.join(MANIFEST), &to_json(bundle)?)
    }
}
