//! What a run of `heal` is given.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::report::Item;
use crate::netconf::{ConfFile, Need};
use crate::node::Runtime;
use crate::pods::Survey;
use crate::store::Store;

pub struct Options<'a> {
    pub store: &'a Store,
    /// What the node's network configurations run.
    pub needs: &'a [Need],
    /// A dead pod is left to the runtime until its newest file is this old.
    pub grace: Duration,
    pub dry_run: bool,
}

/// Who has started the run, and on what kind of node.
pub struct Occasion<'a> {
    /// The running `cni-shim`.
    pub own_path: &'a Path,
    /// The runtime that uses the stable directory.
    pub runtime: Option<&'a Runtime>,
    pub conf_dir: Option<&'a Path>,
    pub files: &'a [ConfFile],
    /// The process whose call has started it, if a call has.
    pub caller: Option<i32>,
}

impl Options<'_> {
    pub(super) fn survey(&self) -> Survey<'_> {
        Survey::new(self.store, self.needs, self.grace)
    }

    /// Makes a repair, unless this is a dry run.
    pub(super) fn attempt(&self, item: Item, repair: impl FnOnce() -> Result<()>) -> Item {
        if self.dry_run { item } else { item.tried(repair()) }
    }
}
