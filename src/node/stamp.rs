//! Tells whether another program has replaced or rewritten a file.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// A file's inode and the time of its last change. Only equality counts, so the clock may be set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(u64, i64, i64);

impl Stamp {
    pub fn of(path: &Path) -> Option<Self> {
        path.metadata().ok().map(|file| Self(file.ino(), file.ctime(), file.ctime_nsec()))
    }
}
