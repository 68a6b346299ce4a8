//! The few things that an entry asks of the kernel, and all of this crate's unsafe code.
//!
//! `tuned` makes the system calls itself. `portable` offers the same through the standard library.

#[cfg(entry_program)]
mod child;
#[cfg(not(entry_tuned))]
mod portable;
mod process;
#[cfg(entry_tuned)]
mod start;
#[cfg(entry_tuned)]
mod tuned;

#[cfg(entry_program)]
pub use child::*;
#[cfg(not(entry_tuned))]
pub use portable::*;
pub use process::Process;
#[cfg(entry_tuned)]
pub use tuned::*;

/// An error number. Those named here are the same on every architecture that Kubernetes runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub i32);

impl Errno {
    pub const MISSING: Self = Self(2);
    pub const BUSY: Self = Self(11);
    pub const INVALID: Self = Self(22);
    pub const TEXT_BUSY: Self = Self(26);
    pub const TOO_LONG: Self = Self(36);
}

/// How a file is opened. It is always closed on exec, and a new one is its owner's alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    Read,
    /// Read and write.
    Update,
    /// Read and write, and create it if it is absent.
    Create,
    /// Read, write at the end only, and create it if it is absent.
    Append,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lock {
    Shared,
    Exclusive,
}

pub struct Stat {
    pub size: u64,
    /// The Unix time of the last write.
    pub modified: u64,
    /// Its inode and the time of its last change. Another file or content has other numbers.
    pub version: [u64; 3],
    /// Whether the file still has a name.
    pub is_linked: bool,
}

/// How `cni-shim` knows an entry of any release.
#[cfg(entry_program)]
#[used]
// SAFETY: nothing else is in this section, and nothing gives it a meaning.
#[unsafe(link_section = ".mark")]
static MARK: [u8; 32] = {
    let mut mark = crate::layout::MARK;
    mark.make_ascii_uppercase();
    mark
};
