//! Tells whether another program has replaced or rewritten a file.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A file's inode and the time of its last change. Only equality counts, so the clock may be set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(u64, i64, i64);

impl Stamp {
    pub fn of(path: &Path) -> Option<Self> {
        path.metadata().ok().as_ref().map(Self::from)
    }
}

impl From<&Metadata> for Stamp {
    fn from(file: &Metadata) -> Self {
        Self(file.ino(), file.ctime(), file.ctime_nsec())
    }
}

/// A path, with what was there when it was read.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seen {
    pub path: PathBuf,
    pub stamp: Option<Stamp>,
}

impl Seen {
    pub fn now(path: PathBuf) -> Self {
        Self { stamp: Stamp::of(&path), path }
    }

    pub fn is_unchanged(&self) -> bool {
        Stamp::of(&self.path) == self.stamp
    }
}
