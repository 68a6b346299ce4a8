//! How far each build is trusted, and why.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Build;
use crate::names::{BundleId, Digest, PluginName};

/// How many builds of one name are remembered.
const REMEMBERED_MAX: usize = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "standing", rename_all = "kebab-case")]
pub enum Standing {
    /// No trial could run. The first `heal` or `sync` that can make one does.
    Untried {
        reason: String,
    },
    /// It has not started a real pod yet.
    Unproven,
    Proven,
    /// k3s and installers do not bring the same bytes back. The operator can.
    Rejected {
        by: Judge,
        reason: String,
    },
}

/// What rejected a build.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Judge {
    /// The check against the network configurations.
    Preflight,
    Trial,
    /// Real pods, which failed on it and started on the build before.
    Pods,
    Rollback,
}

/// For each name, the builds that are anything but unproven, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Standings(BTreeMap<PluginName, Vec<Remembered>>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Remembered {
    sha256: Digest,
    #[serde(flatten)]
    standing: Standing,
}

impl Standing {
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Untried { .. } => "untried",
            Self::Unproven => "unproven",
            Self::Proven => "proven",
            Self::Rejected { .. } => "rejected",
        }
    }

    pub fn is_untried(&self) -> bool {
        matches!(self, Self::Untried { .. })
    }

    pub fn is_rejected(&self) -> bool {
        matches!(self, Self::Rejected { .. })
    }

    pub fn has_failed_pods(&self) -> bool {
        matches!(self, Self::Rejected { by: Judge::Pods, .. })
    }

    /// Why it was rejected, if that was for a fault that cni-shim saw.
    pub fn fault(&self) -> Option<&str> {
        match self {
            Self::Rejected { by: Judge::Preflight | Judge::Trial | Judge::Pods, reason } => {
                Some(reason)
            }
            _ => None,
        }
    }
}

impl Standings {
    pub fn of(&self, name: &PluginName, digest: &Digest) -> &Standing {
        self.all_of(name).find(|it| it.0 == digest).map_or(&Standing::Unproven, |it| it.1)
    }

    pub fn all_of(
        &self,
        name: &PluginName,
    ) -> impl Iterator<Item = (&Digest, &Standing)> + use<'_> {
        self.0.get(name).into_iter().flatten().map(|it| (&it.sha256, &it.standing))
    }

    /// The fault of a file that has several names, as k3s's has, under any of them.
    pub fn fault_of(&self, digest: &Digest) -> Option<&str> {
        self.0.keys().find_map(|name| self.of(name, digest).fault())
    }

    /// The same, if a check refused the file before any pod ran it.
    pub fn refusal_of(&self, digest: &Digest) -> Option<&str> {
        let standings = self.0.keys().map(|name| self.of(name, digest));
        standings.filter(|it| !it.has_failed_pods()).find_map(Standing::fault)
    }

    /// A warning for whoever picks builds that real pods have rejected, which passed their trial.
    pub fn reminder<'a>(
        &self,
        bundle: &BundleId,
        builds: impl IntoIterator<Item = (&'a PluginName, &'a Build)>,
    ) -> Option<String> {
        let mut standings = builds.into_iter().map(|(name, build)| self.of(name, &build.digest));
        let fault = standings.find(|it| it.has_failed_pods())?.fault()?;
        Some(format!("{bundle} was rejected for a fault that a trial does not show: {fault}"))
    }

    pub fn set(&mut self, name: &PluginName, digest: &Digest, standing: Standing) {
        if *self.of(name, digest) == standing {
            return;
        }
        let mut all = self.0.remove(name).unwrap_or_default();
        all.retain(|it| it.sha256 != *digest);
        if all.len() >= REMEMBERED_MAX {
            all.remove(all.iter().position(|it| !it.standing.is_rejected()).unwrap_or(0));
        }
        if standing != Standing::Unproven {
            all.push(Remembered { sha256: digest.clone(), standing });
        }
        if !all.is_empty() {
            self.0.insert(name.clone(), all);
        }
    }

    /// Takes a rejection back.
    pub fn pardon(&mut self, name: &PluginName, digest: &Digest) {
        if self.of(name, digest).is_rejected() {
            self.set(name, digest, Standing::Unproven);
        }
    }
}
