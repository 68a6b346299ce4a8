//! The places that a command works on.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::output::{self, Exit, Report};
use crate::netconf::{self, ConfFile, Need};
use crate::node::{self, Runtime};
use crate::store::Store;

/// What every command is given.
pub struct Context {
    pub dir: PathBuf,
    pub conf_dir: Option<PathBuf>,
    pub json: bool,
    /// It runs with `--root`.
    pub is_in_pod: bool,
    /// The running program.
    pub own_path: PathBuf,
}

impl Context {
    pub fn store(&self) -> Result<Store> {
        let is_dir = self.dir.metadata().map_or(true, |metadata| metadata.is_dir());
        ensure!(
            is_dir,
            "{} is not a directory; name the runtime's CNI bin dir with --dir",
            self.dir.display()
        );
        Store::open(&self.dir)
    }

    /// The directory of network configurations, and its files as `runtime` reads them.
    pub fn configurations(
        &self,
        store: &Store,
        runtime: Option<&Runtime>,
    ) -> (Option<PathBuf>, Vec<ConfFile>) {
        let state = store.state().unwrap_or_default();
        let dir = state.conf_dir(self.conf_dir.as_ref(), runtime);
        let files = dir.as_ref().and_then(|dir| netconf::read_dir(dir, &self.dir, runtime).ok());
        (dir, files.unwrap_or_default())
    }

    /// What the node's network configurations run.
    pub fn needs(&self, store: &Store) -> Vec<Need> {
        let (_, files) = self.configurations(store, node::runtime_using(&self.dir).as_ref());
        files.into_iter().flat_map(|file| file.needs).collect()
    }

    /// Prints a command's result, as text or as JSON.
    pub fn show(&self, report: &impl Report) -> Result<Exit> {
        output::show(report, self.json).map(|()| Exit::Done)
    }
}
