//! What a change did, or would do, told from its ops. Text and `--json` both come from these
//! values, so a dry run cannot disagree with the real one.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::diff::Op;
pub use super::plan::Difference;
use super::plan::retention::Reason;
use super::plan::{Standing, Step};
use super::snapshot::{Occupant, Program};
use super::{Change, Pruning};
use crate::names::{BundleId, Generation, PluginName};
use crate::source::Skipped;
use crate::store::attachments::{Attachment, count_pods};
use crate::text;
use crate::trial::Trial;

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub dir: PathBuf,
    /// Where the configurations that were checked are.
    pub conf_dir: Option<PathBuf>,
    /// The files there that could be read, and so were checked.
    pub configurations: Vec<PathBuf>,
    pub changed: bool,
    pub dry_run: bool,
    pub previous_generation: Option<Generation>,
    pub generation: Option<Generation>,
    /// Bundles that came into the store.
    pub installed: Vec<BundleId>,
    pub switches: Vec<Switch>,
    /// Names that got an entry.
    pub entries: Vec<PluginName>,
    /// The stable directory got this release of `cni-shim`.
    pub upgraded_self: bool,
    pub repaired: Vec<String>,
    /// Damage to the active generation that `sync` found and could not mend.
    pub unrepaired: Vec<String>,
    /// Why k3s's upgrade could not be followed. The rest of the change was made without it.
    pub unfollowed: Option<String>,
    /// The trial that the change took, if it altered a build in use.
    pub trial: Option<Trial>,
    pub skipped: Vec<Skipped>,
    pub pruning: Pruning,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    /// Something that was asked for was not done, and the output says why.
    #[serde(skip)]
    pub fell_short: bool,
}

#[derive(Debug, Serialize)]
pub struct Switch {
    pub generation: Generation,
    pub command: String,
    pub changes: Vec<Difference>,
}

#[derive(Debug, Default, Serialize)]
pub struct Uninstalled {
    pub dir: PathBuf,
    pub changed: bool,
    pub dry_run: bool,
    /// Names that are k3s's own links again.
    pub links: Vec<PluginName>,
    /// Names that are real files again.
    pub files: Vec<PluginName>,
    /// Entries that stood for nothing.
    pub removed: Vec<PluginName>,
    /// Names that k3s bundles, and will not update because they are regular files.
    pub not_updated_by_k3s: Vec<PluginName>,
    /// The native plugins' nftables table went too, since no pod needed it.
    pub removed_native_table: bool,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Released {
    pub dir: PathBuf,
    pub changed: bool,
    pub dry_run: bool,
    pub generation: Option<Generation>,
    /// Each with the generation that it held.
    pub released: Vec<Attachment>,
    pub warnings: Vec<String>,
}

impl Change {
    /// Pruning on the way is housekeeping, and counts only where the command asked for it.
    fn is_change(&self) -> bool {
        let is_removed = |id: &BundleId| self.target.removed_bundles.contains(id);
        self.ops.iter().any(|op| !matches!(op, Op::NoteFollowing(_) | Op::NoteFailedTrial(_)))
            || self.target.is_pruning_asked && !self.pruning.is_empty()
            || self.pruning.removed_bundles.iter().any(is_removed)
    }

    pub fn outcome(&self) -> Outcome {
        let Self { snapshot, target, ops, .. } = self;
        let (mut installed, mut entries, mut unfollowed) = (Vec::new(), BTreeSet::new(), None);
        for op in ops {
            match op {
                Op::PutBundle(bundle) => installed.push(bundle.id.clone()),
                Op::Place(name, Standing::Entry) => drop(entries.insert(name.clone())),
                Op::NoteFollowing(reason) => unfollowed = reason.clone(),
                _ => {}
            }
        }
        let switch = |step: &Step| Switch {
            generation: step.manifest.number,
            command: step.command.clone(),
            changes: step.changes.clone(),
        };
        let state_damage = snapshot.store.state_damage.filter(|_| !ops.is_empty());
        let state_repair = state_damage.map(|damage| format!("the state file ({damage})"));
        let kept = self.why_bundles_stay();
        Outcome {
            dir: snapshot.dir.clone(),
            conf_dir: snapshot.configurations.dir.clone(),
            configurations: snapshot.configurations.files.clone(),
            changed: self.is_change(),
            dry_run: self.dry_run,
            previous_generation: snapshot.store.state.active,
            generation: target.timeline.state.active,
            installed,
            switches: target.timeline.steps.iter().map(switch).collect(),
            entries: entries.into_iter().collect(),
            upgraded_self: ops.iter().any(|op| matches!(op, Op::PutProgram)),
            repaired: state_repair
                .into_iter()
                .chain(ops.iter().flat_map(|op| self.repairs(op)))
                .collect(),
            unrepaired: target.remarks.unrepaired.clone(),
            fell_short: target.remarks.fell_short || unfollowed.is_some() || !kept.is_empty(),
            unfollowed,
            trial: target.remarks.trial.clone(),
            skipped: target.remarks.skipped.clone(),
            pruning: self.pruning.clone(),
            notes: [target.remarks.notes.clone(), kept].concat(),
            warnings: target.remarks.warnings.clone(),
        }
    }

    /// What an op mends, as opposed to what it brings.
    fn repairs(&self, op: &Op) -> Vec<String> {
        let (snapshot, stored) = (&self.snapshot, &self.snapshot.store);
        let is_managed = stored.state.is_managed();
        let repair = match op {
            Op::PutBuild(digest, names) => {
                let describe = |name: &PluginName| {
                    let damage = stored.unusable.get(&(digest.clone(), name.clone()))?;
                    Some(format!("{} (its build {damage})", stored.describe_build(name, digest)?))
                };
                return names.iter().filter_map(describe).collect();
            }
            Op::PrepareStore if is_managed && stored.has_records => {
                "the layout of the store".into()
            }
            Op::PrepareStore if is_managed => "the directory of attachment records".into(),
            Op::MendGeneration(manifest) => {
                format!(
                    "the {} of generation {}",
                    stored.mendable[&manifest.number], manifest.number
                )
            }
            Op::PutBundle(bundle) if stored.has_lost(&bundle.id) => {
                format!("the manifest of {}", bundle.id)
            }
            Op::PutProgram if is_managed && snapshot.program == Program::Missing => {
                snapshot.dir.join(cni_shim_entry::layout::COMMAND).display().to_string()
            }
            Op::Place(name, Standing::Entry)
                if !matches!(snapshot.occupant(name), Occupant::File(_) | Occupant::OtherEntry)
                    && (stored.table().is_ok_and(|table| table.contains_key(name))
                        || !self.target.timeline.table.contains_key(name)) =>
            {
                format!("the entry {name}")
            }
            _ => return Vec::new(),
        };
        vec![repair]
    }

    /// For a `remove` that had nothing to take out of the table: what keeps each of its bundles in
    /// the store, and how to be rid of it.
    fn why_bundles_stay(&self) -> Vec<String> {
        let Pruning { kept_bundles, kept_generations, .. } = &self.pruning;
        let explain = |id: &BundleId, reason: &Reason| {
            let generation = match reason {
                Reason::InGeneration(number) => {
                    kept_generations.iter().find(|it| it.id == *number)?
                }
                Reason::Adopted(_) => kept_generations.first()?,
                _ => return None,
            };
            let (number, why) = (generation.id, &generation.reason);
            let is_held =
                self.snapshot.attachments.iter().flatten().any(|it| it.generation == number);
            let remedy = match () {
                () if self.target.timeline.state.original == Some(number) => {
                    "only `cni-shim uninstall` removes that generation".into()
                }
                () if is_held => format!(
                    "delete its pods or run `cni-shim attachments release --generation {number}`, \
                     and then run `cni-shim prune --keep 0`"
                ),
                () => "`cni-shim prune --keep 0` removes it".into(),
            };
            Some(format!(
                "the bundle {id} is not in use, but generation {number} keeps it ({why}); {remedy}"
            ))
        };
        let is_asked =
            |id| self.target.removed_bundles.contains(id) && self.target.timeline.steps.is_empty();
        let kept = kept_bundles.iter().filter(|kept| is_asked(&kept.id));
        kept.filter_map(|kept| explain(&kept.id, &kept.reason)).collect()
    }

    pub fn uninstalled(&self) -> Uninstalled {
        let Self { snapshot, target, .. } = self;
        let mut report = Uninstalled {
            dir: snapshot.dir.clone(),
            changed: self.is_change(),
            dry_run: self.dry_run,
            warnings: target.remarks.warnings.clone(),
            ..Uninstalled::default()
        };
        for op in &self.ops {
            match op {
                Op::Place(name, Standing::Link(_)) => report.links.push(name.clone()),
                Op::Place(name, Standing::File(_)) => report.files.push(name.clone()),
                Op::Place(name, Standing::Nothing) => report.removed.push(name.clone()),
                _ => {}
            }
        }
        let releases = snapshot.k3s.iter().flat_map(|k3s| &k3s.release);
        let bundled = releases.flat_map(|release| &release.plugins).filter(|name| {
            target.timeline.table.contains_key(name)
                && !report.links.contains(name)
                && !matches!(snapshot.occupant(name), Occupant::K3sLink(_))
        });
        report.not_updated_by_k3s = bundled.cloned().collect();
        report
    }

    pub fn released(&self) -> Released {
        Released {
            dir: self.snapshot.dir.clone(),
            changed: self.is_change(),
            dry_run: self.dry_run,
            generation: self.snapshot.store.state.active,
            released: self.target.released.clone(),
            warnings: self.target.remarks.warnings.clone(),
        }
    }
}

/// Tells syslog of a change that was made.
pub(super) fn log(change: &Change) {
    let Change { snapshot, target, ops, .. } = change;
    let (outcome, dir, state) = (change.outcome(), snapshot.dir.display(), &target.timeline.state);
    if !outcome.installed.is_empty() {
        log::info!("{dir}: stored {}", text::list(&outcome.installed));
    }
    for Switch { generation, command, changes } in &outcome.switches {
        let changed = text::list(changes.iter().map(|change| &change.plugin));
        log::info!("{dir}: {command}: generation {generation} is active; changed: {changed}");
    }
    if state.trace_until != snapshot.store.state.trace_until {
        log::info!("{dir}: {}", state.describe_tracing(snapshot.now));
    }
    if outcome.upgraded_self {
        log::info!("{dir}: installed cni-shim {}", env!("CARGO_PKG_VERSION"));
    }
    outcome.repaired.iter().for_each(|repair| log::info!("{dir}: repaired {repair}"));
    if let (false, Some(active)) = (target.released.is_empty(), state.active) {
        log::info!("{dir}: released {} to generation {active}", count_pods(&target.released));
    }
    if matches!(ops.last(), Some(Op::RemoveStore)) {
        log::info!("{dir}: uninstalled");
    }
}

pub(super) fn log_pruning(dir: &Path, pruning: &Pruning) {
    if !pruning.is_empty() {
        let (generations, bundles) = (&pruning.removed_generations, &pruning.removed_bundles);
        let (generations, bundles) = (text::list(generations), text::list(bundles));
        log::info!("{}: pruned generations: {generations}; bundles: {bundles}", dir.display());
    }
}
