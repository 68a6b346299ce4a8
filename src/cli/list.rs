//! `cni-shim list`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;

use super::{Context, Exit, Report};
use crate::names::{BundleId, PluginName, Time};
use crate::store::{Build, Bundle};
use crate::{status, text};

#[derive(Serialize)]
struct List {
    dir: PathBuf,
    bundles: Vec<Item>,
}

#[derive(Serialize)]
struct Item {
    id: BundleId,
    name: String,
    version: String,
    source: String,
    installed: Time,
    /// The names that it owns in the active table.
    active: BTreeSet<PluginName>,
    /// It was installed and has not yet been activated.
    waiting: bool,
    /// The names whose builds have failed, or were rolled back.
    rejected: BTreeSet<PluginName>,
    plugins: BTreeMap<PluginName, Plugin>,
}

#[derive(Serialize)]
struct Plugin {
    #[serde(flatten)]
    build: Build,
    /// The version that the build itself gives, in its banner.
    version: Option<String>,
}

pub fn run(context: &Context) -> Result<Exit> {
    let store = context.store()?;
    let state = store.state()?;
    let table = store.active_table(&state).unwrap_or_default();
    let plugin = |(name, build): (PluginName, Build)| {
        let version = status::build_version(&store, &name, &build);
        (name, Plugin { build, version })
    };
    let item = |Bundle { id, source, installed, builds, .. }: Bundle| Item {
        name: id.name().into(),
        version: id.version().into(),
        source,
        installed,
        active: table
            .iter()
            .filter(|(_, row)| row.bundle == id)
            .map(|(name, _)| name.clone())
            .collect(),
        waiting: state.waiting.contains(&id),
        rejected: builds
            .iter()
            .filter(|(name, build)| state.standings.of(name, &build.digest).is_rejected())
            .map(|(name, _)| name.clone())
            .collect(),
        plugins: builds.into_iter().map(plugin).collect(),
        id,
    };
    context.show(&List {
        dir: store.dir().into(),
        bundles: store.bundles()?.into_values().map(item).collect(),
    })
}

impl Report for List {
    fn lines(&self) -> Vec<String> {
        let row = |item: &Item| {
            let state = match item.active.len() {
                0 if !item.rejected.is_empty() => "rejected".into(),
                0 if item.waiting => "not yet activated".into(),
                0 => "not active".into(),
                count if count == item.plugins.len() => "active".into(),
                _ => format!("active for {}", text::excerpt(&text::list(&item.active), 40)),
            };
            // A multicall binary counts once.
            let sizes: BTreeMap<_, _> =
                item.plugins.values().map(|it| (&it.build.digest, it.build.size)).collect();
            let size = text::size(sizes.values().fold(0, |sum, size| size.saturating_add(sum)));
            [item.id.to_string(), state, item.plugins.len().to_string(), size, item.source.clone()]
        };
        let table = text::columns(
            ["BUNDLE", "STATE", "PLUGINS", "SIZE", "SOURCE"],
            self.bundles.iter().map(row),
        );
        let builds = text::columns(
            ["BUNDLE", "VERSION", "SHA-256", "PLUGINS"],
            self.bundles.iter().flat_map(build_rows),
        );
        let heading = format!("Stable directory: {}", self.dir.display());
        [vec![heading], table, vec![String::new()], builds].concat()
    }
}

/// One row for each build of a bundle. The names of a multicall binary share theirs.
fn build_rows(item: &Item) -> Vec<[String; 4]> {
    let mut names = BTreeMap::<_, Vec<_>>::new();
    for (name, Plugin { build, version }) in &item.plugins {
        let version = version.as_deref().unwrap_or("unknown");
        names.entry((version, build.digest.short())).or_default().push(name);
    }
    let mut builds = Vec::from_iter(names);
    builds.sort_by_key(|(_, names)| names[0]);
    let row = |((version, sha256), names): ((&str, &str), Vec<&PluginName>)| {
        [item.id.to_string(), version.into(), sha256.into(), text::list(names)]
    };
    builds.into_iter().map(row).collect()
}
