//! What the state remembers of the declaration that was last applied.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Row, Table};
use crate::names::{Digest, PluginName};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Declared {
    /// A hash of the declaration's items, and of the builds that their sources gave.
    pub content: Digest,
    pub pinned: BTreeMap<PluginName, Pin>,
    /// The names that this declaration took out. A rollback can bring their builds back.
    pub dropped: BTreeMap<PluginName, Pin>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pin {
    /// What was declared for the name.
    pub row: Row,
    /// What the name goes back to when it leaves the declaration. It follows k3s's upgrades.
    pub otherwise: Option<Row>,
}

impl Pin {
    /// Whether `table` serves `name` with the declared build.
    pub fn is_met(&self, name: &PluginName, table: &Table) -> bool {
        table.get(name).is_some_and(|row| row.build.digest == self.row.build.digest)
    }
}

impl Declared {
    /// The names that a command on the node has moved away from the declaration.
    ///
    /// Neither installers nor k3s can move a declared name, so a difference is all that it takes to
    /// know of a hold. Undoing the difference ends it.
    pub fn held(&self, table: &Table) -> Vec<&PluginName> {
        let moved = self.pinned.iter().filter(|(name, pin)| !pin.is_met(name, table));
        moved.chain(self.brought_back(table)).map(|(name, _)| name).collect()
    }

    /// The dropped names that `table` serves as they were declared before.
    pub fn brought_back(&self, table: &Table) -> Vec<(&PluginName, &Pin)> {
        self.dropped.iter().filter(|(name, pin)| pin.is_met(name, table)).collect()
    }

    /// Every row that `apply`, or the end of a hold, may need.
    pub fn rows(&self) -> impl Iterator<Item = (&PluginName, &Row)> {
        let pins = self.pinned.iter().chain(&self.dropped);
        let otherwise = pins.filter_map(|(name, pin)| Some((name, pin.otherwise.as_ref()?)));
        self.pinned.iter().map(|(name, pin)| (name, &pin.row)).chain(otherwise)
    }
}
