//! `cni-shim which`.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use serde::Serialize;

use super::{Context, Exit, Report};
use crate::names::{BundleId, Digest, Generation, PluginName};
use crate::pods::{Builds, Pods};
use crate::text;

#[derive(clap::Args)]
pub struct Args {
    /// The plugin's name
    plugin: PluginName,

    /// Answer for one pod: its container ID or the start of it, its name, or namespace/name
    #[arg(long, value_name = "ID")]
    container: Option<String>,
}

/// A foreign file has a path and nothing else.
#[derive(Serialize)]
struct Answer {
    dir: PathBuf,
    plugin: PluginName,
    path: PathBuf,
    bundle: Option<BundleId>,
    generation: Option<Generation>,
    sha256: Option<Digest>,
    warnings: Vec<String>,
}

pub fn run(context: &Context, Args { plugin, container }: Args) -> Result<Exit> {
    let store = context.store()?;
    let (dir, mut warnings) = (store.dir().to_owned(), Vec::new());
    let state = store.state()?;
    let table = store.active_table(&state)?;
    let mut found =
        table.get(&plugin).map(|row| (row.bundle.clone(), state.active, row.build.clone()));

    if let Some(word) = container {
        let needs = context.needs(&store);
        let pods = Pods::with_records(&store, &needs)?;
        // A running sandbox speaks for the pod, before an earlier one.
        let pod = pods.named(&word)?.into_iter().max_by_key(|it| (it.is_running(), it.added()));
        let builds = Builds::read(&store, &needs, &pods.all)?;
        let serving = pod.and_then(|pod| builds.of(pod, &plugin));
        let is_pinned = serving.is_some_and(|it| it.generation.is_none());
        if !is_pinned && pod.is_none_or(|pod| pod.generation().is_none()) {
            warnings
                .push(format!("{word:?} has no attachment on record, so it gets the active table"));
        }
        found = serving.map(|it| (it.bundle.clone(), it.generation, it.build.clone())).or(found);
    }

    // The meta-plugin form runs a bundle's build without passing the name in the stable directory.
    let is_pinned = found.as_ref().is_some_and(|(_, generation, _)| generation.is_none());
    if !is_pinned && store.top().look(&plugin).kind.serves_itself() {
        let path = dir.join(&plugin);
        warnings.push(format!("{} is not an entry, so it serves the name itself", path.display()));
        return context.show(&Answer {
            dir,
            plugin,
            path,
            bundle: None,
            generation: None,
            sha256: None,
            warnings,
        });
    }
    let (bundle, generation, build) = found.with_context(|| {
        format!(
            "{plugin} is not in the table of {}, which has: {}",
            dir.display(),
            text::list(table.keys())
        )
    })?;
    let path = store.build_path(&plugin, &build);
    let (bundle, sha256) = (Some(bundle), Some(build.digest));
    context.show(&Answer { dir, plugin, path, bundle, generation, sha256, warnings })
}

impl Report for Answer {
    fn lines(&self) -> Vec<String> {
        vec![self.path.display().to_string()]
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }
}
