//! What doctor has read of the node, for its checks to look at.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::finding::{Finding, Place};
use super::network::Host;
use crate::names::{BundleId, PluginName};
use crate::netconf::{ConfFile, Need};
use crate::node::Runtime;
use crate::store::{Bundle, Layers, State, Store, Table};

pub struct Node {
    pub store: Store,
    pub contents: Result<Contents>,
    /// The runtime that uses the stable directory, or else the one that most likely runs the pods.
    pub runtime: Option<Runtime>,
    pub conf_dir: Option<PathBuf>,
    pub files: Vec<ConfFile>,
    pub given: Vec<Given>,
    pub host: Result<Host>,
    /// The needs of the networks that only multus's pods tell of.
    pub delegated: Vec<Need>,
    pub pods: crate::pods::Diagnosis,
    /// What has become of real pods. It is empty for all but root.
    pub ledger: crate::trace::Ledger,
}

/// A network from a file on the command line, or a whole file that yields none.
pub struct Given {
    pub place: Place,
    pub needs: Vec<Need>,
    pub fault: Option<Finding>,
}

/// What the store holds.
#[derive(Default)]
pub struct Contents {
    pub state: State,
    pub layers: Layers,
    pub table: Table,
    pub bundles: BTreeMap<BundleId, Bundle>,
}

impl Contents {
    pub fn read(store: &Store) -> Result<Self> {
        let state = store.state()?;
        let layers = store.active_layers(&state)?;
        Ok(Self { table: layers.resolve(), layers, bundles: store.bundles()?, state })
    }
}

impl Node {
    /// The stable directory.
    pub fn dir(&self) -> &Path {
        self.store.dir()
    }

    /// False on a workstation, where the files on the command line are all that can be checked.
    pub fn is_real(&self) -> bool {
        self.dir().exists() || self.conf_dir.is_some()
    }

    pub fn bin_dirs(&self) -> Vec<PathBuf> {
        let user = self.runtime.as_ref().filter(|runtime| runtime.uses(self.dir()));
        user.map_or_else(|| vec![self.dir().into()], |runtime| runtime.bin_dirs.clone())
    }

    pub fn has_in_table(&self, name: &str) -> bool {
        let (Ok(contents), Ok(name)) = (&self.contents, name.parse::<PluginName>()) else {
            return false;
        };
        contents.table.contains_key(&name)
    }

    /// Whether pods run the plugin `name`. If no configurations are known, they may run any.
    pub fn runs(&self, name: &str) -> bool {
        self.conf_dir.is_none()
            || self.needs_in_use().any(|(_, need)| need.plugin == name && need.elsewhere.is_none())
    }

    /// The needs of every configuration, each with the place that names it.
    pub fn needs(&self) -> impl Iterator<Item = (Place, &Need)> {
        let on_node = self
            .files
            .iter()
            .flat_map(|file| &file.needs)
            .chain(&self.delegated)
            .map(|need| (Place::from(&need.file), need));
        let given = self
            .given
            .iter()
            .flat_map(|given| given.needs.iter().map(|need| (given.place.clone(), need)));
        on_node.chain(given)
    }

    /// The needs of the configurations that pods use, and of those on the command line.
    pub fn needs_in_use(&self) -> impl Iterator<Item = (Place, &Need)> {
        self.needs().filter(|(_, need)| need.wins)
    }
}
