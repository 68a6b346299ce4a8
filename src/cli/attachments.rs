//! `cni-shim attachments`.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{ArgGroup, Subcommand};
use serde::Serialize;

use super::flags::Changing;
use super::{Context, Exit, Report, change};
use crate::change::report::Released;
use crate::change::{Change, Chosen, Request};
use crate::names::{BundleId, Digest, Generation, PluginName, Time};
use crate::pods::{Builds, Pod, PodId, Pods, Stage, State};
use crate::store::attachments::{Attachment, count_pods};
use crate::text;

#[derive(clap::Args)]
pub struct Args {
    /// Only the running pods that were set up by a build which is no longer active
    #[arg(long)]
    outdated: bool,

    /// Only the running pods that run this plugin; with --outdated, an outdated build of it
    #[arg(long, value_name = "NAME")]
    plugin: Option<PluginName>,

    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Move attachments to the active generation, whose builds will then tear them down
    Release(Release),
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("which").args(["pods", "generation", "all"]).required(true)))]
struct Release {
    /// A container ID or the start of one, a pod's name, or namespace/name
    #[arg(value_name = "POD")]
    pods: Vec<String>,
    /// The pods that this generation set up
    #[arg(long, value_name = "N")]
    generation: Option<Generation>,
    /// All of them
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    flags: Changing,
}

#[derive(Serialize)]
struct Listing {
    dir: PathBuf,
    /// The active one.
    generation: Option<Generation>,
    pods: Vec<Row>,
    /// The records of those pods, one for each interface.
    attachments: Vec<Attachment>,
    warnings: Vec<String>,
    /// The listing answers --outdated or --plugin.
    #[serde(skip)]
    is_filtered: bool,
}

/// One sandbox.
#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    id: PodId,
    namespace: Option<String>,
    name: Option<String>,
    state: State,
    reason: String,
    stage: Stage,
    /// A call that does not go on holds the lock of its records.
    locked: bool,
    generation: Option<Generation>,
    added: Option<Time>,
    interfaces: Vec<String>,
    addresses: Vec<IpAddr>,
    plugins: Vec<Plugin>,
}

#[derive(Serialize)]
struct Plugin {
    name: PluginName,
    bundle: BundleId,
    sha256: Digest,
    outdated: bool,
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    let is_filtered = args.outdated || args.plugin.is_some();
    if let Some(Command::Release(args)) = args.command {
        ensure!(
            !is_filtered,
            "`attachments release` takes neither --outdated nor --plugin; name pods, or a generation"
        );
        return release(context, args);
    }
    let store = context.store()?;
    let needs = context.needs(&store);
    let pods = Pods::with_records(&store, &needs)?;
    let builds = Builds::read(&store, &needs, &pods.all)?;
    if let Some(plugin) = &args.plugin {
        ensure!(
            store.bundles()?.values().any(|bundle| bundle.builds.contains_key(plugin)),
            "no bundle in {} has a plugin {plugin}; `cni-shim status` lists the plugins",
            store.dir().display()
        );
    }
    let is_wanted = |it: &Plugin| {
        (it.outdated || !args.outdated) && args.plugin.as_ref().is_none_or(|name| it.name == *name)
    };

    let (mut rows, mut attachments) = (Vec::new(), Vec::new());
    for pod in &pods.all {
        let mut row = Row::of(pod, &builds);
        row.plugins.retain(is_wanted);
        let is_known = pod.generation().is_some() || pod.holds_anything() || pod.is_locked;
        if is_known && (!is_filtered || pod.is_running() && !row.plugins.is_empty()) {
            attachments.extend(pod.records.iter().filter(|it| !it.has_expired()).cloned());
            rows.push(row);
        }
    }
    rows.sort_by_key(|it| (it.generation, it.added));
    attachments.sort_by_key(|it| (it.generation, it.added));
    let locked = pods.all.iter().filter(|pod| pod.is_locked);
    let mut warnings = Vec::from_iter(locked.map(|pod| store.lock_warning(&pod.id.container)));
    if pods.backlog > 0 && !is_filtered {
        let files = text::count(pods.backlog, "more cache file");
        warnings
            .push(format!("{files} of ended pods are not listed; `cni-shim heal` removes them"));
    }
    let (dir, generation) = (store.dir().into(), store.state()?.active);
    context.show(&Listing { dir, generation, pods: rows, attachments, warnings, is_filtered })
}

impl Row {
    fn of(pod: &Pod, builds: &Builds) -> Self {
        let names = pod.id.name.as_ref().and_then(|it| it.split_once('/'));
        let plugins = builds.all_of(pod).into_iter().map(|(name, it)| Plugin {
            name,
            bundle: it.bundle.clone(),
            sha256: it.build.digest.clone(),
            outdated: it.is_outdated,
        });
        Self {
            id: pod.id.clone(),
            namespace: names.map(|(namespace, _)| namespace.into()),
            name: names.map(|(_, name)| name.into()),
            state: pod.state,
            reason: pod.reason.clone(),
            stage: pod.stage(),
            locked: pod.is_locked,
            generation: pod.generation(),
            added: pod.added(),
            interfaces: pod.interfaces().into_iter().map(String::from).collect(),
            addresses: pod.addresses().into_iter().collect(),
            plugins: plugins.collect(),
        }
    }

    /// The stage, or for a pod that nobody has taken down, the state.
    fn word(&self) -> &'static str {
        match (self.stage, self.state) {
            (Stage::Attached, State::Live) => "live",
            (Stage::Attached, State::Dead) => "dead",
            (Stage::Attached, State::Unsure) => "unsure",
            (Stage::Refused, _) => "refused",
            (Stage::Deleting, _) => "deleting",
            (Stage::DelFailed, _) => "del-failed",
            (Stage::Deleted, _) => "deleted",
            (Stage::Freed, _) => "freed",
        }
    }

    fn cells(&self) -> [String; 7] {
        let bundles = BTreeSet::from_iter(self.plugins.iter().map(|it| it.bundle.to_string()));
        [
            or_dash(self.id.name.as_ref()),
            self.id.container.chars().take(24).collect(),
            joined(self.interfaces.iter().cloned()),
            or_dash(self.generation),
            joined(bundles),
            or_dash(self.added),
            self.word().into(),
        ]
    }

    /// The first two are what `kubectl delete pod -n` takes.
    fn filtered_cells(&self) -> [String; 3] {
        let plugins = joined(self.plugins.iter().map(|it| format!("{}={}", it.name, it.bundle)));
        [
            or_dash(self.namespace.as_ref()),
            self.name.clone().unwrap_or(self.id.container.clone()),
            plugins,
        ]
    }
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map(|it| it.to_string()).filter(|it| !it.is_empty()).unwrap_or_else(|| "-".into())
}

fn joined(words: impl IntoIterator<Item = String>) -> String {
    or_dash(Some(Vec::from_iter(words).join(",")))
}

fn release(context: &Context, args: Release) -> Result<Exit> {
    let pods = match args.generation {
        Some(number) => Chosen::OfGeneration(number),
        None if args.all => Chosen::All,
        None => Chosen::Named(args.pods),
    };
    let released =
        change::make(context, args.flags.into(), &Request::Release(pods), Change::released)?;
    context.show(&released)?;
    Ok(args.flags.exit(released.changed))
}

fn table(attachments: &[Attachment]) -> Vec<String> {
    let row = |it: &Attachment| {
        let state = match (it.deleted, it.refused) {
            (Some(_), _) => "deleted",
            (None, true) => "refused",
            (None, false) => "live",
        };
        let (pod, container) =
            (it.pod.clone().unwrap_or_else(|| "-".into()), it.container.chars().take(24).collect());
        [
            pod,
            container,
            it.interface.clone(),
            it.generation.to_string(),
            it.added.to_string(),
            state.into(),
        ]
    };
    text::columns(
        ["POD", "CONTAINER", "INTERFACE", "GENERATION", "ADDED", "STATE"],
        attachments.iter().map(row),
    )
}

impl Report for Listing {
    fn lines(&self) -> Vec<String> {
        if self.is_filtered {
            let rows = self.pods.iter().map(Row::filtered_cells);
            return text::columns(["NAMESPACE", "NAME", "PLUGINS"], rows);
        }
        let header = ["POD", "CONTAINER", "INTERFACES", "GENERATION", "BUNDLES", "ADDED", "STATE"];
        let mut lines = vec![format!("Stable directory: {}", self.dir.display())];
        lines.extend(text::columns(header, self.pods.iter().map(Row::cells)));
        lines
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

impl Report for Released {
    fn warnings(&self) -> &[String] {
        &self.warnings
    }

    fn lines(&self) -> Vec<String> {
        let (count, generation) = (count_pods(&self.released), text::list(self.generation));
        let mut lines = vec![format!("Stable directory: {}", self.dir.display())];
        lines.extend(table(&self.released).into_iter().filter(|_| self.changed));
        lines.push(match (self.changed, self.dry_run) {
            (false, _) => {
                format!(
                    "Nothing to do; none is to move to generation {generation}, which is active"
                )
            }
            (true, false) => format!("Done; moved {count} to generation {generation}"),
            (true, true) => format!("Dry run: {count} would move to generation {generation}"),
        });
        lines
    }
}
