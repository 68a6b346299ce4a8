//! What the checks of one change have found. The plan takes it as an input.

use std::collections::BTreeMap;

use crate::names::{Digest, PluginName};
use crate::store::Standing;
use crate::trial::Trial;

#[derive(Clone, Debug, Default)]
pub struct Rulings {
    pub standings: BTreeMap<(PluginName, Digest), Standing>,
    /// Builds that came by themselves and whose check did not end, each with the reason. They stay
    /// as they are until a later change.
    pub postponed: BTreeMap<Digest, String>,
    /// The trial that rejected a build, or else the last one.
    pub trial: Option<Trial>,
    pub warnings: Vec<String>,
}

impl Rulings {
    /// Why this change has rejected a build, if it has.
    pub fn fault_of(&self, digest: &Digest) -> Option<&str> {
        self.standings.iter().filter(|((_, it), _)| it == digest).find_map(|(_, it)| it.fault())
    }
}
