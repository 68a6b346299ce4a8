//! `cni-shim test`.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use serde::Serialize;

use super::change::capitalised;
use super::{Context, Exit, Report};
use crate::names::{BundleId, PluginName};
use crate::netconf::given;
use crate::store::{Build, Store};
use crate::trial::{self, Builds, Scope, Step, Subjects, Trial, Tried, Verdict};
use crate::{node, text};

#[derive(clap::Args)]
pub struct Args {
    /// A bundle to try in place of the active builds, as NAME@VERSION; and
    /// NetworkAttachmentDefinitions (YAML or JSON) or network configurations to try too; - is stdin
    #[arg(value_name = "BUNDLE|FILE")]
    operands: Vec<PathBuf>,
}

#[derive(Serialize)]
struct Tested {
    dir: PathBuf,
    bundle: Option<BundleId>,
    passed: bool,
    networks: Vec<Tried>,
    /// Configurations that cannot be read, each with the reason.
    invalid: Vec<String>,
    warnings: Vec<String>,
}

pub fn run(context: &Context, Args { operands }: Args) -> Result<Exit> {
    let (bundles, files): (Vec<_>, Vec<_>) =
        operands.iter().partition(|it| as_bundle(it).is_some());
    ensure!(bundles.len() <= 1, "only one bundle can be tried at a time");
    let bundle = bundles.first().and_then(|it| as_bundle(it));

    let store = context.store()?;
    let (state, _) = store.read_state()?;
    let (table, installed) = (store.active_table(&state)?, store.bundles()?);
    let locate = |name: &PluginName, build: &Build| store.build_path(name, build);
    let active = Builds::of(&store, &table, &installed, &Default::default(), &locate);
    let candidate = bundle.as_ref().map_or(Ok(active.clone()), |id| with_bundle(&active, id))?;
    let subjects = subjects(context, &store, &files)?;

    let Trial { networks, unavailable, aborted } =
        trial::run(&subjects.all, &candidate, &active, Scope::All);
    if let Some(reason) = unavailable.or(aborted) {
        bail!("cannot make a trial: {reason}");
    }
    let passed = subjects.unreadable.is_empty()
        && networks.iter().flat_map(|it| &it.steps).all(|step| !step.has_failed());
    let reminder = |id| state.standings.reminder(id, &installed.get(id)?.builds);
    let warnings = Vec::from_iter(bundle.as_ref().and_then(reminder));
    let (dir, invalid) = (store.dir().into(), subjects.unreadable);
    context.show(&Tested { dir, bundle, passed, networks, invalid, warnings })?;
    Ok(if passed { Exit::Done } else { Exit::Failed })
}

/// A file with an `@` in its name can be given as `./NAME`.
fn as_bundle(operand: &Path) -> Option<BundleId> {
    operand.to_str()?.parse().ok()
}

fn with_bundle(active: &Builds, id: &BundleId) -> Result<Builds> {
    let bundle = active.bundles.get(id.as_str()).with_context(|| {
        format!(
            "{id} is not installed in {}; the bundles there are: {}; `cni-shim install SOURCE \
             --dry-run` tries one that is not installed",
            active.stable_dir.display(),
            text::list(active.bundles.keys())
        )
    })?;
    let mut candidate = active.clone();
    candidate.names.extend(bundle.clone());
    Ok(candidate)
}

fn subjects(context: &Context, store: &Store, files: &[&PathBuf]) -> Result<Subjects> {
    let runtime = node::runtime_using(store.dir());
    let (conf_dir, on_node) = context.configurations(store, runtime.as_ref());
    let cached = node::libcni::delegates();
    let mut subjects =
        Subjects::of_node(store.dir(), conf_dir.as_deref(), runtime.as_ref(), &on_node, &cached);
    for path in files {
        let found = given::read(path, runtime.as_ref().map(|runtime| runtime.kind));
        let found = found.with_context(|| {
            format!(
                "{} is neither a bundle, as NAME@VERSION, nor a file of networks",
                path.display()
            )
        })?;
        for given::Given { definition, network } in found {
            match (network, definition) {
                (Ok(network), Some(_)) => subjects.add_definition(network, path),
                (Ok(network), None) => subjects.add_configuration(network, path),
                (Err(error), definition) => {
                    let which = definition.map(|name| format!(" ({name})")).unwrap_or_default();
                    subjects.unreadable.push(format!("{}{which}: {error:#}", path.display()));
                }
            }
        }
    }
    if subjects.all.is_empty() && subjects.unreadable.is_empty() {
        let place = conf_dir.map(|dir| format!(" in {}", dir.display())).unwrap_or_default();
        bail!("there is no network configuration to try{place}; give a file, or --conf-dir");
    }
    Ok(subjects)
}

impl Report for Tested {
    fn lines(&self) -> Vec<String> {
        let builds = self.bundle.as_ref().map_or("the active ones".into(), ToString::to_string);
        let mut lines = vec![
            format!("Stable directory: {}", self.dir.display()),
            format!("Builds:           {builds}"),
        ];
        for tried in &self.networks {
            lines.extend([
                String::new(),
                format!("Network {} ({})", tried.network, tried.file.display()),
            ]);
            lines.push(format!("  tried:     {}", text::list(&tried.plugins)));
            lines.extend(tried.not_tried.iter().map(|what| format!("  not tried: {what}")));
            lines.extend(tried.steps.iter().map(step_line));
            lines.extend(tried.failed_once.iter().filter_map(|step| {
                Some(format!("  failed once: {}: {}", step.step, step.fault()?))
            }));
        }
        lines.push(String::new());
        lines.extend(self.invalid.iter().map(|reason| format!("Invalid: {reason}")));
        let steps = || self.networks.iter().flat_map(|tried| &tried.steps);
        lines.push(if self.invalid.is_empty() || steps().any(Step::has_failed) {
            capitalised(&trial::summary(steps()))
        } else {
            format!("Failed: {} cannot be read", text::count(self.invalid.len(), "configuration"))
        });
        lines
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

fn step_line(step: &Step) -> String {
    let (mark, remark) = match step.result {
        Verdict::Passed => ("ok", ""),
        Verdict::Harmless => ("note", ""),
        Verdict::Failed => ("FAILED", ""),
        Verdict::Regressed => ("FAILED", " (the active builds pass)"),
    };
    let fault = step.fault().map(|fault| format!("  {fault}{remark}")).unwrap_or_default();
    format!("  {mark:6} {:24}{:8.1} ms{fault}", step.step, step.milliseconds)
}
