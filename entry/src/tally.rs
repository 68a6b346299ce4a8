//! How an entry learns how many records there are, without listing them.
//!
//! The tally has one byte for each record file. Entries append a byte, which needs no lock; a sweep
//! sets the file to the true count.

use crate::layout::TALLY;
use crate::site::Site;
use crate::sys::{Access, Errno, File};

/// The most containers that have records. kubelet's default limit is 110 pods.
pub const CAP: u64 = 4096;

pub struct Tally {
    file: File,
    count: u64,
}

impl Tally {
    /// Fails where nothing can be recorded, as on a read-only disk.
    pub fn open(site: &mut Site) -> Result<Self, Errno> {
        let file = site.open(&[TALLY.as_bytes()], Access::Append)?;
        Ok(Self { count: file.stat()?.size, file })
    }

    pub fn is_full(&self) -> bool {
        self.count >= CAP
    }

    /// Whether a sweep must come soon, for new pods to go on being recorded.
    pub fn is_nearly_full(&self) -> bool {
        self.count >= CAP / 16 * 15
    }

    /// Counts one more record file.
    pub fn count_one(&self) {
        // Linux appends whatever the offset. The next sweep makes up for a lost byte.
        let _ = self.file.write_at(b".", 0);
    }
}
