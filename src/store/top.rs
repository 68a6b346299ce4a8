//! The top level of the stable directory, which cni-shim shares with k3s and with installers.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use cni_shim_entry::hosted::read_entry;
use cni_shim_entry::layout::{COMMAND, STORE};

use super::Store;
use super::disk::{self, At};
use crate::executable::{self, ENTRY};
use crate::k3s::{self, K3s};
use crate::names::PluginName;
use crate::os;

/// What stands at a name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Absent,
    /// This release's entry, as it was written.
    Entry,
    /// The entry of another release.
    OtherEntry,
    /// An entry that is cut short, has the wrong mode, or is a link to another.
    DamagedEntry,
    /// One of k3s's own links, which is not foreign.
    K3sLink,
    DanglingLink,
    Directory,
    Foreign,
}

impl Kind {
    /// Whether calls of the name run this file, and never reach the table.
    pub fn serves_itself(self) -> bool {
        matches!(self, Self::Foreign | Self::K3sLink)
    }

    pub fn is_entry(self) -> bool {
        matches!(self, Self::Entry | Self::OtherEntry | Self::DamagedEntry)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Found {
    pub kind: Kind,
    stamp: Option<Stamp>,
}

/// Tells whether a file is still the one that was looked at. A rename leaves it as it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    file: (u64, u64),
    size: u64,
    modified: (i64, i64),
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            file: (metadata.dev(), metadata.ino()),
            size: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
        }
    }
}

impl Found {
    pub const NOTHING: Self = Self { kind: Kind::Absent, stamp: None };

    /// Whether `path` is what was found, unchanged and with no writer.
    pub fn is_still(&self, path: &Path) -> bool {
        path.symlink_metadata().ok().as_ref().map(Stamp::of) == self.stamp
            && !os::is_being_written(path)
    }
}

/// A reader of the top level.
pub struct Top<'a> {
    dir: &'a Path,
    k3s: Option<K3s>,
}

impl Store {
    pub fn top(&self) -> Top<'_> {
        Top { dir: self.dir(), k3s: self.k3s() }
    }
}

impl Top<'_> {
    /// Every name, except cni-shim's own two and k3s's `cni` link.
    pub fn names(&self) -> Result<Vec<std::ffi::OsString>> {
        let mut names = disk::list(self.dir)?;
        names.retain(|name| {
            name != COMMAND && name != STORE && !(self.k3s.is_some() && name == k3s::MULTICALL)
        });
        Ok(names)
    }

    pub fn look(&self, name: impl AsRef<Path>) -> Found {
        let path = self.dir.join(name);
        let metadata = path.symlink_metadata().ok();
        let kind = metadata.as_ref().map_or(Kind::Absent, |metadata| self.kind(&path, metadata));
        Found { kind, stamp: metadata.as_ref().map(Stamp::of) }
    }

    /// Removes an entry by way of `staged`, so that an installer's file that came just now goes back.
    pub fn remove_entry(&self, name: &PluginName, staged: &Path) -> Result<()> {
        let (found, path) = (self.look(name), self.dir.join(name));
        if found.kind.is_entry() {
            fs::rename(&path, staged).at("remove", &path)?;
            if !found.is_still(staged) {
                disk::rename(staged, &path)?;
            }
        }
        Ok(())
    }

    fn kind(&self, path: &Path, metadata: &Metadata) -> Kind {
        if metadata.is_dir() {
            return Kind::Directory;
        } else if self.k3s.as_ref().is_some_and(|k3s| k3s.is_own_link(path)) {
            return Kind::K3sLink;
        } else if !path.exists() {
            return Kind::DanglingLink;
        }
        let is_as_written = metadata.is_file()
            && metadata.nlink() == 1
            && metadata.mode() & 0o7777 == disk::PROGRAM;
        match read_entry(path) {
            None => Kind::Foreign,
            Some(_) if !is_as_written => Kind::DamagedEntry,
            Some(bytes) if bytes == ENTRY => Kind::Entry,
            Some(_) if executable::check_format(path).is_ok() => Kind::OtherEntry,
            Some(_) => Kind::DamagedEntry,
        }
    }
}

/// Puts `staged` at `path` with no gap, provided that what was `found` there still is.
///
/// Installers take no lock. So the two files are swapped, and swapped back if what came out has
/// changed since it was looked at. Returns whether `staged` is in place.
pub fn swap_in(staged: &Path, path: &Path, found: &Found) -> Result<bool> {
    let attempt = || -> io::Result<bool> {
        if found.kind == Kind::Absent {
            return os::rename_new(staged, path).map(|()| true);
        } else if !found.is_still(path) {
            return Ok(false);
        }
        os::exchange(staged, path)?;
        if found.is_still(staged) { Ok(true) } else { os::exchange(staged, path).map(|()| false) }
    };
    match attempt() {
        Err(error) if matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::NotFound) => {
            Ok(false)
        }
        // Without an exchange, a check just before the rename is the best to be had.
        Err(error) if error.kind() == ErrorKind::Unsupported => match found.is_still(path) {
            true => fs::rename(staged, path).map(|()| true),
            false => Ok(false),
        },
        outcome => outcome,
    }
    .at("put in place", path)
}
