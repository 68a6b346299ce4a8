//! Counts the changes that a node refuses, for `idle --metrics`.
//!
//! A refused change leaves the stable directory as it was, and a full disk is one reason to refuse.
//! So the count is under `/run`: a file with one byte for each refusal. `idle --metrics` makes the
//! file, and where it has not run since the node started, nothing is counted.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::node::RUN_DIR;

/// The count of the node whose root is `root`.
pub struct Refusals(File);

impl Refusals {
    pub fn create(root: &Path) -> io::Result<Self> {
        File::options().append(true).create(true).open(Self::path(root)).map(Self)
    }

    pub fn open(root: &Path) -> io::Result<Self> {
        File::options().append(true).open(Self::path(root)).map(Self)
    }

    pub fn path(root: &Path) -> PathBuf {
        run_dir(root).join("refusals")
    }

    pub fn add_one(&mut self) -> io::Result<()> {
        self.0.write_all(b".")
    }

    pub fn count(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }
}

/// [`RUN_DIR`] on the node whose root is `root`.
pub fn run_dir(root: &Path) -> PathBuf {
    root.join(RUN_DIR.trim_start_matches('/'))
}
