//! The commands that only make a request, and how every change is shown.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::Args;

use super::flags::{Changing, Checked};
use super::{Context, Exit, Report, output};
use crate::change::report::{Difference, Outcome};
use crate::change::{self, Change, KEEP, Options, Pruning, Removal, Request, Trigger};
use crate::names::{BundleId, Generation, PluginName};
use crate::store::lock::Patience;
use crate::{node, text, timer, watch};

#[derive(Args)]
pub struct Use {
    /// The bundle, as `cni-shim list` shows it
    #[arg(value_name = "NAME@VERSION")]
    bundle: BundleId,
    /// Activate only these of its plugins
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    only: Vec<PluginName>,
    #[command(flatten)]
    flags: Checked,
}

pub fn use_bundle(context: &Context, Use { bundle, only, flags }: Use) -> Result<Exit> {
    run(context, flags, &Request::Use { bundle, only: only.into_iter().collect() })
}

#[derive(Args)]
pub struct Rollback {
    /// A number from `cni-shim history`; without it, one more step back each time
    generation: Option<Generation>,
    /// Roll back only these plugins
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    only: Vec<PluginName>,
    #[command(flatten)]
    flags: Checked,
}

pub fn rollback(context: &Context, Rollback { generation, only, flags }: Rollback) -> Result<Exit> {
    run(context, flags, &Request::Rollback { generation, only: only.into_iter().collect() })
}

#[derive(Args)]
pub struct Sync {
    #[command(flatten)]
    flags: Checked,
}

pub fn sync(context: &Context, Sync { flags }: Sync) -> Result<Exit> {
    let outcome = make(context, flags, &Request::Sync(Trigger::Operator), Change::outcome)?;
    let exit = conclude(context, flags.changing, &outcome)?;
    Ok(if say_unfollowed("error", &outcome) { Exit::Failed } else { exit })
}

#[derive(Args)]
pub struct Adopt {
    /// The names of the files, as `cni-shim status` shows them
    #[arg(required = true, value_name = "PLUGIN")]
    plugins: Vec<PluginName>,
    #[command(flatten)]
    flags: Checked,
}

pub fn adopt(context: &Context, Adopt { plugins, flags }: Adopt) -> Result<Exit> {
    run(context, flags, &Request::Adopt(plugins.into_iter().collect()))
}

#[derive(Args)]
pub struct Remove {
    /// A plugin, a bundle as NAME@VERSION, or every version of a bundle as NAME
    #[arg(value_name = "BUNDLE|PLUGIN")]
    target: Removal,
    #[command(flatten)]
    flags: Checked,
}

pub fn remove(context: &Context, Remove { target, flags }: Remove) -> Result<Exit> {
    run(context, flags, &Request::Remove(target))
}

#[derive(Args)]
pub struct Prune {
    /// How many generations to keep besides the active one, this time
    #[arg(long, value_name = "N", default_value_t = KEEP)]
    keep: usize,
    #[command(flatten)]
    flags: Changing,
}

pub fn prune(context: &Context, Prune { keep, flags }: Prune) -> Result<Exit> {
    let outcome = make(context, flags.into(), &Request::Prune { keep }, Change::outcome)?;
    let exit = conclude(context, flags, &outcome)?;
    if !context.json {
        let Pruning { kept_generations, kept_bundles, .. } = &outcome.pruning;
        let generations = kept_generations
            .iter()
            .map(|it| [format!("generation {}", it.id), it.reason.to_string()]);
        let bundles = kept_bundles.iter().map(|it| [it.id.to_string(), it.reason.to_string()]);
        output::print(&text::columns(["KEPT", "WHY"], generations.chain(bundles)))?;
    }
    Ok(exit)
}

fn options(context: &Context, flags: Checked) -> Result<Options> {
    Ok(Options {
        store: context.store()?,
        conf_dir: context.conf_dir.clone(),
        dry_run: flags.changing.dry_run,
        force: flags.force,
        no_trial: flags.no_trial,
        own_path: context.own_path.clone(),
        patience: Patience::Forever(output::say),
    })
}

/// Makes the change or, with `--dry-run`, works it out, and returns its `report`.
pub fn make<T>(
    context: &Context,
    flags: Checked,
    request: &Request,
    report: fn(&Change) -> T,
) -> Result<T> {
    let options = options(context, flags)?;
    let (store, was_current) = (&options.store, watch::is_current(&options.store));
    let report = report(&change::run(&options, request)?);
    if !options.dry_run && store.root().exists() {
        let (conf_dir, files) =
            context.configurations(store, node::runtime_using(store.dir()).as_ref());
        let seen = watch::renew(store, conf_dir.as_deref(), &files);
        // What this change has written itself is no reason for a call to start heal.
        watch::note(store, seen.filter(|_| was_current || request.is_thorough()), None);
    }
    Ok(report)
}

/// Runs `install` or `apply`, which also see to the timer.
pub fn set_up(context: &Context, flags: Checked, request: &Request) -> Result<Exit> {
    let mut outcome = make(context, flags, request, Change::outcome)?;
    let (store, dry_run) = (context.store()?, flags.changing.dry_run);
    let is_wanted = request.heal().unwrap_or_else(|| !store.state().is_ok_and(|it| it.no_heal));
    match timer::arrange(store.dir(), is_wanted, context.is_in_pod, dry_run) {
        Ok(timer::Arrangement { changed, summary }) => {
            outcome.changed |= changed;
            let is_news = changed || outcome.upgraded_self || request.heal().is_some();
            outcome.notes.extend(summary.filter(|_| outcome.changed && is_news));
        }
        Err(error) => outcome.warnings.push(format!("heal has no timer: {error:#}")),
    }
    let exit = conclude(context, flags.changing, &outcome);
    say_unfollowed("warning", &outcome);
    exit
}

pub fn run(context: &Context, flags: Checked, request: &Request) -> Result<Exit> {
    let outcome = make(context, flags, request, Change::outcome)?;
    let exit = conclude(context, flags.changing, &outcome);
    say_unfollowed("warning", &outcome);
    exit
}

pub fn conclude(context: &Context, flags: Changing, outcome: &Outcome) -> Result<Exit> {
    context.show(outcome)?;
    for problem in &outcome.unrepaired {
        output::say(&format!("error: cannot repair {problem}"));
    }
    Ok(if outcome.unrepaired.is_empty() { flags.exit(outcome.changed) } else { Exit::Failed })
}

/// Gives the reason why k3s's upgrade was not followed, and returns whether there is one.
pub fn say_unfollowed(severity: &str, outcome: &Outcome) -> bool {
    let say = |reason| output::say(&format!("{severity}: cannot follow k3s's upgrade: {reason}"));
    outcome.unfollowed.as_ref().map(say).is_some()
}

impl Report for Outcome {
    fn lines(&self) -> Vec<String> {
        let mut lines = vec![format!("Stable directory: {}", self.dir.display())];
        if self.dry_run && self.changed {
            lines.push("Dry run: this is what would happen".into());
        }
        let tense = |done: &'static str, due: &'static str| if self.dry_run { due } else { done };
        if !self.switches.is_empty() {
            lines.push(match &self.conf_dir {
                Some(dir) if self.configurations.is_empty() => {
                    format!("No configurations checked: {} has none to read", dir.display())
                }
                Some(dir) => format!("Checked against the configurations in {}", dir.display()),
                None => {
                    "No configurations checked: their directory is unknown, and --conf-dir names it"
                        .into()
                }
            });
        }
        for tried in self.trial.iter().flat_map(|trial| &trial.networks) {
            lines.push(format!("Trial of {}: {}", tried.network, tried.summary()));
            lines.extend(tried.not_tried.iter().map(|what| format!("  not tried: {what}")));
        }
        lines.extend(self.notes.iter().map(|note| capitalised(note)));

        let mut skipped = BTreeMap::<_, Vec<_>>::new();
        self.skipped.iter().for_each(|it| skipped.entry(&it.reason).or_default().push(&it.name));
        lines.extend(
            skipped
                .iter()
                .map(|(reason, names)| format!("Skipped {}: {reason}", text::list(names))),
        );

        if !self.installed.is_empty() {
            lines.push(format!(
                "{} {}",
                tense("Verified and stored", "Verified, and would store"),
                text::list(&self.installed)
            ));
        }
        if self.upgraded_self {
            lines.push(format!(
                "{} cni-shim {}",
                tense("Installed", "Would install"),
                env!("CARGO_PKG_VERSION")
            ));
        }
        for switch in &self.switches {
            lines.push(format!("Generation {}: {}", switch.generation, switch.command));
            lines.extend(describe_changes(&switch.changes));
        }
        if self.switches.is_empty() && self.repaired.is_empty() && !self.entries.is_empty() {
            lines.push(format!(
                "{} the entries {}",
                tense("Wrote", "Would write"),
                text::list(&self.entries)
            ));
        }
        lines.extend(
            self.repaired
                .iter()
                .map(|repair| format!("{} {repair}", tense("Repaired", "Would repair"))),
        );
        let pruned = describe_pruning(&self.pruning);
        lines.extend(pruned.iter().map(|all| format!("{} {all}", tense("Pruned", "Would prune"))));

        let active =
            self.generation.map_or("no generation".into(), |it| format!("generation {it}"));
        lines.push(match (self.changed, self.dry_run) {
            (false, _) if self.fell_short => format!("Nothing done; {active} is active"),
            (false, _) if pruned.is_some() => format!("Nothing else to do; {active} is active"),
            (false, _) => format!("Nothing to do; {active} is active"),
            (true, false) => format!("Done; {active} is active"),
            (true, true) => format!("Dry run: none of this was done; {active} would be active"),
        });
        lines
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

/// One line for the plugins that share a fate.
fn describe_changes(changes: &[Difference]) -> Vec<String> {
    let mut fates = BTreeMap::<_, Vec<_>>::new();
    for change in changes {
        let fate = match (&change.from, &change.to) {
            (_, Some(to)) if change.carried => {
                format!("kept from {to}, which the new version lacks")
            }
            (Some(from), Some(to)) if from != to => format!("{from} -> {to}"),
            (_, Some(to)) => to.to_string(),
            (from, None) => format!("removed from {}", text::list(from)),
        };
        fates.entry(fate).or_default().push(&change.plugin);
    }
    fates.iter().map(|(fate, plugins)| format!("  {fate}: {}", text::list(plugins))).collect()
}

fn describe_pruning(pruning: &Pruning) -> Option<String> {
    let generations = pruning.removed_generations.iter().map(|it| format!("generation {it}"));
    let bundles = pruning.removed_bundles.iter().map(BundleId::to_string);
    let entries = pruning.removed_entries.iter().map(|it| format!("the entry {it}"));
    let builds = Some(pruning.removed_builds.len()).filter(|count| *count > 0).map(|count| {
        format!("{} ({})", text::count(count, "build"), text::size(pruning.freed_bytes))
    });
    let all = generations.chain(bundles).chain(entries).chain(builds);
    (!pruning.is_empty()).then(|| text::list(all))
}

pub(super) fn capitalised(sentence: &str) -> String {
    let mut chars = sentence.chars();
    chars.next().map(|first| first.to_ascii_uppercase()).into_iter().chain(chars).collect()
}
