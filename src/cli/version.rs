//! `cni-shim --version`, which is for pasting into a bug report, and so never fails.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use cni_shim_entry::layout::STORE;
use serde::Serialize;

use super::{Context, Exit, Report};
use crate::executable::ENTRY;
use crate::names::{BundleId, Generation};
use crate::store::FORMAT;
use crate::text;

#[derive(Default, Serialize)]
struct Version {
    version: &'static str,
    commit: &'static str,
    target: &'static str,
    /// "tuned" or "portable".
    entry: &'static str,
    entry_size: usize,
    format: u64,
    dir: Option<PathBuf>,
    generation: Option<Generation>,
    bundles: BTreeSet<BundleId>,
    /// Why the stable directory could not be read.
    unreadable: Option<String>,
}

pub fn line() -> String {
    format!("cni-shim {}", env!("CARGO_PKG_VERSION"))
}

pub fn run(context: &Context) -> Result<Exit> {
    let mut version = Version {
        version: env!("CARGO_PKG_VERSION"),
        commit: env!("CNI_SHIM_COMMIT"),
        target: env!("CNI_SHIM_TARGET"),
        entry: env!("CNI_SHIM_ENTRY"),
        entry_size: ENTRY.len(),
        format: FORMAT,
        ..Version::default()
    };
    if context.dir.join(STORE).try_exists().unwrap_or(true) {
        version.dir = Some(context.dir.clone());
        version.unreadable =
            version.read(context).err().map(|error| super::output::explain(&error));
    }
    context.show(&version)
}

impl Version {
    fn read(&mut self, context: &Context) -> Result<()> {
        let store = context.store()?;
        let state = store.state()?;
        self.generation = state.active;
        self.bundles = store.active_table(&state)?.into_values().map(|row| row.bundle).collect();
        Ok(())
    }
}

impl Report for Version {
    fn lines(&self) -> Vec<String> {
        let mut facts = vec![
            ("commit", self.commit.into()),
            ("target", self.target.into()),
            ("entry", format!("{}, {} bytes", self.entry, self.entry_size)),
            ("format", self.format.to_string()),
            (
                "directory",
                self.dir.as_ref().map_or("none is managed".into(), |it| it.display().to_string()),
            ),
        ];
        match &self.unreadable {
            Some(reason) => facts.push(("unreadable", reason.clone())),
            None if self.dir.is_none() => {}
            None => facts.extend([
                ("generation", text::list(self.generation)),
                ("bundles", text::list(&self.bundles)),
            ]),
        }
        let facts = facts.iter().map(|(label, value)| format!("{:12}{value}", format!("{label}:")));
        [line()].into_iter().chain(facts).collect()
    }
}
