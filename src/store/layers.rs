//! Who wants which build for each plugin name, and the table that follows from that.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Build;
use crate::catalog;
use crate::names::{BundleId, PluginName};

/// The build that each name runs.
pub type Table = BTreeMap<PluginName, Row>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub bundle: BundleId,
    pub build: Build,
    /// A later version of the bundle lacks this name, so it keeps its last build.
    pub carried: bool,
    /// From the catalog, as it was when the row was made.
    pub matches_daemon: bool,
}

/// Who brought a build. That decides its layer.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    /// `apply`.
    Declaration,
    /// `install` or `use`.
    Operator,
    /// The same, for a build that was newer than the node's. It goes once the node has caught up.
    Patch,
    /// A file in the stable directory.
    Installer,
    /// A link from the stable directory into a package.
    Link,
    K3s,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wish {
    pub origin: Origin,
    #[serde(flatten)]
    pub row: Row,
}

/// One name's three layers, the highest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stack {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub declared: Option<Wish>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub local: Option<Wish>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<Wish>,
}

/// Each name that anybody wants a build for. No stack here is empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layers(BTreeMap<PluginName, Stack>);

impl Row {
    pub fn new(name: &PluginName, bundle: &BundleId, build: &Build) -> Self {
        let matches_daemon = catalog::get(name.as_str()).is_some_and(|it| it.daemon.is_some());
        Self { bundle: bundle.clone(), build: build.clone(), carried: false, matches_daemon }
    }
}

impl Origin {
    pub fn is_operator(self) -> bool {
        matches!(self, Self::Declaration | Self::Operator | Self::Patch)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Declaration => "declaration",
            Self::Operator => "operator",
            Self::Patch => "patch",
            Self::Installer => "installer",
            Self::Link => "link",
            Self::K3s => "k3s",
        })
    }
}

impl Stack {
    /// The highest first.
    pub fn wishes(&self) -> impl Iterator<Item = &Wish> {
        [&self.declared, &self.local, &self.node].into_iter().flatten()
    }

    /// Puts a build in the layer of its origin.
    pub fn put(&mut self, origin: Origin, row: Row) {
        let layer = match origin {
            Origin::Declaration => &mut self.declared,
            Origin::Operator | Origin::Patch | Origin::Installer => &mut self.local,
            Origin::Link | Origin::K3s => &mut self.node,
        };
        *layer = Some(Wish { origin, row });
    }
}

impl Layers {
    /// The wish that is granted: a name gets the build of the highest layer that has it.
    pub fn top(&self, name: &PluginName) -> Option<&Wish> {
        self.0.get(name)?.wishes().next()
    }

    pub fn resolve(&self) -> Table {
        self.0.keys().filter_map(|name| Some((name.clone(), self.top(name)?.row.clone()))).collect()
    }

    pub fn names(&self) -> impl Iterator<Item = &PluginName> {
        self.0.keys()
    }

    pub fn stack(&self, name: &PluginName) -> &Stack {
        static EMPTY: Stack = Stack { declared: None, local: None, node: None };
        self.0.get(name).unwrap_or(&EMPTY)
    }

    /// Every wish, granted or not.
    pub fn wishes(&self) -> impl Iterator<Item = (&PluginName, &Wish)> {
        self.0.iter().flat_map(|(name, stack)| stack.wishes().map(move |wish| (name, wish)))
    }

    pub fn edit(&mut self, name: &PluginName, edit: impl FnOnce(&mut Stack)) {
        let mut stack = self.0.remove(name).unwrap_or_default();
        edit(&mut stack);
        if stack != Stack::default() {
            self.0.insert(name.clone(), stack);
        }
    }

    /// Keeps the wishes for which `keep` is true. It may alter their rows.
    pub fn retain(&mut self, mut keep: impl FnMut(&mut Wish) -> bool) {
        self.0.retain(|_, Stack { declared, local, node }| {
            for layer in [&mut *declared, local, node] {
                layer.take_if(|wish| !keep(wish));
            }
            declared.is_some() || local.is_some() || node.is_some()
        });
    }
}
