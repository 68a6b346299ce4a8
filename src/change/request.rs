//! What a command asks for.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::names::{BundleId, Digest, Generation, PluginName};
use crate::source::Import;
use crate::store::lock::Patience;
use crate::store::{Standing, State, Store};

/// How a request is carried out.
pub struct Options {
    pub store: Store,
    /// `--conf-dir`, which is remembered.
    pub conf_dir: Option<PathBuf>,
    pub dry_run: bool,
    pub force: bool,
    pub no_trial: bool,
    /// The running `cni-shim`, which a change copies into the stable directory.
    pub own_path: PathBuf,
    pub patience: Patience,
}

pub enum Request {
    /// `install` with no source: take the directory over or, if that is done, sync.
    TakeOver {
        only: BTreeSet<PluginName>,
        all: bool,
        /// `--follow` or `--no-follow`.
        follow: Option<bool>,
        /// `--heal` or `--no-heal`.
        heal: Option<bool>,
        require_plugins: bool,
    },
    Install {
        import: Import,
        activate: bool,
        follow: Option<bool>,
        heal: Option<bool>,
    },
    /// Keep the node on the items of a declaration. It syncs too.
    Apply {
        imports: Vec<Import>,
        heal: Option<bool>,
        require_plugins: bool,
    },
    Use {
        bundle: BundleId,
        only: BTreeSet<PluginName>,
    },
    /// Without a number, undo the latest change.
    Rollback {
        generation: Option<Generation>,
        only: BTreeSet<PluginName>,
    },
    Sync(Trigger),
    Adopt(BTreeSet<PluginName>),
    Remove(Removal),
    Prune {
        keep: usize,
    },
    Trace(Tracing),
    /// Act on what real pods have shown.
    Judge(Vec<Verdict>),
    /// Move attachments to the active generation.
    Release(Chosen),
    Uninstall,
}

/// The standing that real pods have earned a build.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Verdict {
    pub plugin: PluginName,
    pub sha256: Digest,
    #[serde(flatten)]
    pub standing: Standing,
}

/// What has started a sync.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trigger {
    Operator,
    Heal,
    /// A `heal` that a call has started.
    Call,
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

    /// Whether it puts the running `cni-shim` in place of an earlier release's.
    pub fn upgrades_self(&self) -> bool {
        matches!(self, Self::TakeOver { .. } | Self::Install { .. } | Self::Apply { .. })
    }

    /// Whether it checks and repairs the whole store, follows packages and tries untried builds.
    pub fn is_thorough(&self) -> bool {
        matches!(self, Self::TakeOver { .. } | Self::Apply { .. } | Self::Sync(_))
    }

    /// Whether it takes over a directory that is not yet managed.
    pub fn takes_over(&self) -> bool {
        self.upgrades_self() || matches!(self, Self::Use { .. } | Self::Adopt(_) | Self::Remove(_))
    }

    /// Whether it can make a generation, and so must first adopt what installers have written.
    pub fn edits_layers(&self) -> bool {
        !matches!(self, Self::Trace(_) | Self::Release(_) | Self::Uninstall)
    }

    pub fn follows_k3s(&self, state: &State) -> bool {
        match self {
            Self::Sync(Trigger::Operator) => true,
            Self::TakeOver { follow, .. } => follow.unwrap_or(!state.no_follow),
            Self::Sync(_) | Self::Apply { .. } => !state.no_follow,
            _ => false,
        }
    }

    /// Whether it gives a k3s release that was refused another chance.
    pub fn retries_release(&self) -> bool {
        matches!(self, Self::Sync(Trigger::Operator))
    }

    /// `--heal` or `--no-heal`.
    pub fn heal(&self) -> Option<bool> {
        match self {
            Self::TakeOver { heal, .. } | Self::Install { heal, .. } | Self::Apply { heal, .. } => {
                *heal
            }
            _ => None,
        }
    }

    /// Whether no person has asked for it.
    pub fn is_unattended(&self) -> bool {
        matches!(self, Self::Sync(Trigger::Heal | Trigger::Call) | Self::Judge(_))
    }

    pub fn is_on_call(&self) -> bool {
        matches!(self, Self::Sync(Trigger::Call) | Self::Judge(_))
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
    Always,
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
