//! What a command asks for.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Error, Result};

use crate::declaration::Lines;
use crate::names::{BundleId, Digest, Generation, PluginName};
use crate::source::Source;
use crate::source::checksum::Mismatch;
use crate::store::State;

pub enum Request {
    /// `install` with no source: take the directory over or, if that is done, sync.
    TakeOver {
        only: BTreeSet<PluginName>,
        all: bool,
        /// `--follow` or `--no-follow`.
        follow: Option<bool>,
        require_plugins: bool,
    },
    Install {
        import: Import,
        activate: bool,
        follow: Option<bool>,
    },
    /// Keep the node on the items of a declaration. It syncs too.
    Apply {
        imports: Vec<Import>,
        require_plugins: bool,
    },
    Use {
        bundle: BundleId,
        only: BTreeSet<PluginName>,
    },
    /// Without a number, undo the latest change.
    Rollback(Option<Generation>),
    Sync,
    /// The sync that a call starts when it notices a k3s upgrade. A pod waits for it and nobody
    /// watches it, so it adopts no file, replaces no entry and repairs only what is quick.
    FollowK3s,
    Adopt(BTreeSet<PluginName>),
    Remove(Removal),
    Prune {
        keep: usize,
    },
    Trace(Tracing),
    /// Move attachments to the active generation.
    Release(Chosen),
    Uninstall,
}

impl Request {
    /// The sources whose plugins it brings.
    pub fn imports(&self) -> &[Import] {
        match self {
            Self::Install { import, .. } => std::slice::from_ref(import),
            Self::Apply { imports, .. } => imports,
            _ => &[],
        }
    }

    /// Whether it puts the running `cni-shim` in place of another release's. Only `install` and `apply` do,
    /// so that running an older copy of the program downgrades nothing.
    pub fn upgrades_self(&self) -> bool {
        matches!(self, Self::TakeOver { .. } | Self::Install { .. } | Self::Apply { .. })
    }

    /// Whether it checks and repairs the whole store, and not only what is about to serve.
    pub fn is_thorough(&self) -> bool {
        matches!(self, Self::TakeOver { .. } | Self::Apply { .. } | Self::Sync)
    }

    /// Whether it takes over a directory that is not yet managed.
    pub fn takes_over(&self) -> bool {
        self.upgrades_self() || matches!(self, Self::Use { .. } | Self::Adopt(_) | Self::Remove(_))
    }

    pub fn follows_k3s(&self, state: &State) -> bool {
        match self {
            Self::Sync | Self::FollowK3s => true,
            Self::TakeOver { follow, .. } => follow.unwrap_or(!state.no_follow),
            Self::Apply { .. } => !state.no_follow,
            _ => false,
        }
    }

    pub fn is_on_call(&self) -> bool {
        matches!(self, Self::FollowK3s)
    }
}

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
    /// Begins an error with the line of the declaration that caused it.
    pub fn blame(&self, error: Error) -> Error {
        match &self.lines {
            Some(lines) if error.is::<Mismatch>() => error.context(lines.sha256.clone()),
            Some(lines) => error.context(lines.source.clone()),
            None => error,
        }
    }
}

/// What `remove` takes.
#[derive(Clone, Debug)]
pub enum Removal {
    Bundle(BundleId),
    /// A plugin or, if no bundle has a plugin of this name, every version of a bundle.
    Name(PluginName),
}

impl FromStr for Removal {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.contains('@') {
            text.parse().map(Self::Bundle)
        } else {
            text.parse().map(Self::Name)
        }
    }
}

impl fmt::Display for Removal {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Bundle(id) => id.fmt(formatter),
            Self::Name(name) => name.fmt(formatter),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Tracing {
    /// For this long. Without a time, tracing that is already on keeps its end.
    On(Option<Duration>),
    Off,
}

/// A choice among the attachments.
#[derive(Clone, Debug)]
pub enum Chosen {
    All,
    OfGeneration(Generation),
    /// Each is a container ID or the start of one, a pod's name, or `namespace/name`.
    Named(Vec<String>),
}
