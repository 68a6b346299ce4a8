//! `cni-shim attachments`.

use std::collections::{BTreeMap, BTreeSet};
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
use crate::store::attachments::Attachment;
use crate::text;

#[derive(clap::Args)]
pub struct Args {
    /// Also list the pods that have ended, as --json always does
    #[arg(long, conflicts_with_all = ["outdated", "plugin"])]
    all: bool,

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
    /// All of them; this also lists the pods that have ended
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
    #[serde(skip)]
    lists_ended: bool,
}

#[derive(Serialize)]
struct Moved {
    #[serde(flatten)]
    report: Released,
    /// The node's pods, for the state of those that were moved.
    #[serde(skip)]
    pods: Pods,
    #[serde(skip)]
    lists_ended: bool,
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
    #[serde(skip)]
    is_running: bool,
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
    if let Some(Command::Release(chosen)) = args.command {
        ensure!(
            !is_filtered && !args.all,
            "`attachments release` takes neither --outdated nor --plugin, and --all only after \
             `release`; name pods, or a generation"
        );
        return release(context, chosen);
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
    context.show(&Listing {
        dir,
        generation,
        pods: rows,
        attachments,
        warnings,
        is_filtered,
        lists_ended: args.all,
    })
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
            is_running: pod.is_running(),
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
            word(self.stage, self.state).into(),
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

/// The stage, or for a pod that nobody has taken down, the state.
fn word(stage: Stage, state: State) -> &'static str {
    match (stage, state) {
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
    let report =
        change::make(context, args.flags.into(), &Request::Release(pods), Change::released)?;
    let exit = args.flags.exit(report.changed);
    let pods = if report.changed { Pods::read(&context.store()?, &[]) } else { Pods::default() };
    context.show(&Moved { report, pods, lists_ended: args.all })?;
    Ok(exit)
}

impl Report for Listing {
    fn lines(&self) -> Vec<String> {
        if self.is_filtered {
            let rows = self.pods.iter().map(Row::filtered_cells);
            return text::columns(["NAMESPACE", "NAME", "PLUGINS"], rows);
        }
        let header = ["POD", "CONTAINER", "INTERFACES", "GENERATION", "BUNDLES", "ADDED", "STATE"];
        let mut lines = vec![format!("Stable directory: {}", self.dir.display())];
        let (shown, ended): (Vec<_>, Vec<_>) =
            self.pods.iter().partition(|row| row.is_running || self.lists_ended);
        lines.extend(text::columns(header, shown.into_iter().map(Row::cells)));
        if !ended.is_empty() {
            let ended = text::count(ended.len(), "ended pod");
            lines.push(format!("Not shown: {ended}; `cni-shim attachments --all` lists them"));
        }
        lines
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

impl Report for Moved {
    fn warnings(&self) -> &[String] {
        &self.report.warnings
    }

    fn lines(&self) -> Vec<String> {
        let Released { dir, changed, dry_run, generation, released, .. } = &self.report;
        let mut by_container = BTreeMap::<_, Vec<_>>::new();
        released.iter().for_each(|it| by_container.entry(&it.container).or_default().push(it));
        let (mut rows, mut running, mut ended) = (Vec::new(), 0, 0);
        for (container, moved) in by_container {
            let pod = self.pods.get(container);
            let is_running = pod.is_some_and(Pod::is_running);
            *(if is_running { &mut running } else { &mut ended }) += 1;
            if is_running || self.lists_ended {
                rows.push([
                    or_dash(moved.iter().find_map(|it| it.pod.as_ref())),
                    container.chars().take(24).collect(),
                    joined(pod.iter().flat_map(|pod| pod.interfaces()).map(String::from)),
                    joined(BTreeSet::from_iter(moved.iter().map(|it| it.generation.to_string()))),
                    or_dash(moved.iter().map(|it| it.added).min()),
                    or_dash(pod.map(|pod| word(pod.stage(), pod.state))),
                ]);
            }
        }
        let mut count = text::count(running, "running pod");
        if ended > 0 {
            count += &format!(" and {}", text::count(ended, "ended pod"));
        }

        let mut lines = vec![format!("Stable directory: {}", dir.display())];
        if !rows.is_empty() {
            let header = ["POD", "CONTAINER", "INTERFACES", "GENERATION", "ADDED", "STATE"];
            lines.extend(text::columns(header, rows));
        }
        let generation = text::list(generation);
        lines.push(match (changed, dry_run) {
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
