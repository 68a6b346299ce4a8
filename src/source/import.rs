//! What a command takes from a source, and the verified builds that this gives.

use std::collections::BTreeSet;

use anyhow::{Error, Result};

use super::checksum::Mismatch;
use super::{Selection, Skipped, Source, Stage};
use crate::declaration::Lines;
use crate::names::{BundleId, Digest, PluginName};
use crate::store::Builds;

/// A source, and what to take from it.
pub struct Import {
    pub source: Source,
    /// Without one, the label is derived from the source.
    pub label: Option<BundleId>,
    pub only: BTreeSet<PluginName>,
    pub all: bool,
    pub sha256: Option<Digest>,
    /// Where it stands, if it is an item of a declaration.
    pub lines: Option<Lines>,
}

impl Import {
    /// Stages and verifies the plugins of a source.
    pub fn verify(&self, stage: &mut Stage, known: Selection) -> Result<Offer> {
        let Import { source, label, only, all, sha256, .. } = self;
        let selection = Selection { only: only.clone(), all: *all, ..known };
        let (builds, skipped) = source.import(stage, &selection, sha256.as_ref())?;
        Ok(Offer {
            label: label.clone().map_or_else(|| source.label(stage, &builds), Ok)?,
            is_label_given: label.is_some(),
            source: source.lasting_path().into(),
            archive: source.archive_digest()?,
            builds,
            extent: match (only.is_empty(), all) {
                (false, _) => Extent::Part,
                (true, false) => Extent::Whole,
                (true, true) => Extent::All,
            },
            skipped,
        })
    }

    /// Begins an error with the line of the declaration that caused it.
    pub fn blame(&self, error: Error) -> Error {
        match &self.lines {
            Some(lines) if error.is::<Mismatch>() => error.context(lines.sha256.clone()),
            Some(lines) => error.context(lines.source.clone()),
            None => error,
        }
    }
}

/// Verified builds that can become a bundle.
#[derive(Clone, Debug)]
pub struct Offer {
    pub label: BundleId,
    /// The user chose the label, so it may not be altered to make it unique.
    pub is_label_given: bool,
    /// Where a repair can look for the builds.
    pub source: String,
    /// The SHA-256 of the source, if that is an archive.
    pub archive: Option<Digest>,
    pub builds: Builds,
    pub extent: Extent,
    pub skipped: Vec<Skipped>,
}

/// How much of its source an offer is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Extent {
    /// The plugins that `--only` named.
    Part,
    /// Its known plugins.
    Whole,
    /// Perhaps more than those, as with `--all`.
    All,
}

impl Offer {
    /// One that no command has named.
    pub fn new(label: BundleId, source: String, builds: Builds, extent: Extent) -> Self {
        let skipped = Vec::new();
        Self { label, is_label_given: false, source, archive: None, builds, extent, skipped }
    }
}
