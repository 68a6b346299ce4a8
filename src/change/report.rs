//! What a change did, or would do, told from its ops. Text and `--json` both come from these
//! values, so a dry run cannot disagree with the real one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::diff::Op;
use super::inspect::Inventory;
use super::retention::{Pruning, Reason};
use super::rulings::Rulings;
use super::snapshot::{Occupant, Program, Snapshot};
pub use super::target::Difference;
use super::target::{DesiredFile, StoreFate, Switch, Target};
use crate::names::{BundleId, Digest, Generation, PluginName};
use crate::source::Skipped;
use crate::store::attachments::{Attachment, count_pods};
use crate::store::{FORMAT, Manifest};
use crate::text;
use crate::trial::Trial;

/// A change that was made, or that a dry run worked out.
pub struct Change {
    pub(super) snapshot: Snapshot,
    pub(super) target: Target,
    pub(super) inventory: Inventory,
    pub(super) rulings: Rulings,
    pub(super) ops: Vec<Op>,
    pub(super) pruning: Pruning,
    pub(super) dry_run: bool,
}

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
    /// The builds that came by themselves or were untried, and failed a check of this change.
    pub rejected: Vec<Rejection>,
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
pub struct Rejection {
    pub plugin: PluginName,
    pub sha256: Digest,
    pub reason: String,
}

#[derive(Debug, Default, Serialize)]
pub struct Uninstalled {
    pub dir: PathBuf,
    pub changed: bool,
    pub dry_run: bool,
    /// Names that are links again, of k3s or a package.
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
        self.ops.iter().any(|op| !matches!(op, Op::NoteFailedSync(_)))
            || self.target.is_pruning_asked && !self.pruning.is_empty()
            || self.pruning.removed_bundles.iter().any(is_removed)
    }

    pub fn outcome(&self) -> Outcome {
        let Self { snapshot, target, inventory, rulings, ops, .. } = self;
        let (stored, remarks) = (&snapshot.store, &target.remarks);
        let (mut installed, mut entries) = (Vec::new(), Vec::new());
        for op in ops {
            match op {
                Op::PutBundle(bundle) => installed.push(bundle.id.clone()),
                Op::Place(name, DesiredFile::Entry) => entries.push(name.clone()),
                _ => {}
            }
        }
        entries.sort();
        let state_damage = stored.state_damage.filter(|_| !ops.is_empty());
        let mut repaired = Vec::from_iter(state_damage.map(|it| format!("the state file ({it})")));
        repaired.extend(ops.iter().flat_map(|op| self.repairs(op)));
        let by_pods = stored.table().unwrap_or_default().into_iter().filter_map(|(name, row)| {
            let standing = target.state.standings.of(&name, &row.build.digest);
            standing.has_failed_pods().then(|| ((name, row.build.digest), standing.clone()))
        });
        let standings = BTreeMap::from_iter(by_pods.chain(rulings.standings.clone()));
        let rejected = standings.iter().filter_map(|((name, digest), standing)| {
            let reason = standing.fault()?.into();
            Some(Rejection { plugin: name.clone(), sha256: digest.clone(), reason })
        });
        let is_migration = stored.needs_migration && target.store == StoreFate::Sound;
        let migration = is_migration.then(|| format!("the store goes to format {FORMAT}"));
        let kept = self.why_bundles_stay();
        Outcome {
            dir: snapshot.dir.clone(),
            conf_dir: snapshot.configurations.dir.clone(),
            configurations: snapshot.configurations.files.clone(),
            changed: self.is_change(),
            dry_run: self.dry_run,
            previous_generation: stored.state.active,
            generation: target.state.active,
            installed,
            switches: target.switches.clone(),
            entries,
            upgraded_self: ops.iter().any(|op| matches!(op, Op::PutProgram)),
            repaired,
            unrepaired: inventory.lost.values().cloned().collect(),
            unfollowed: remarks.unfollowed.clone(),
            rejected: rejected.collect(),
            trial: rulings.trial.clone(),
            skipped: remarks.skipped.clone(),
            pruning: self.pruning.clone(),
            fell_short: remarks.fell_short || remarks.unfollowed.is_some() || !kept.is_empty(),
            notes: [Vec::from_iter(migration), remarks.notes.clone(), kept].concat(),
            warnings: self.warnings(),
        }
    }

    fn warnings(&self) -> Vec<String> {
        let Self { target, inventory, rulings, .. } = self;
        [&target.remarks.warnings[..], &inventory.warnings, &rulings.warnings].concat()
    }

    /// What an op mends, as opposed to what it brings.
    fn repairs(&self, op: &Op) -> Vec<String> {
        let (snapshot, stored) = (&self.snapshot, &self.snapshot.store);
        let is_managed = stored.state.is_managed();
        let repair = match op {
            _ if stored.moved_from.is_some() => return Vec::new(),
            Op::PutBuild(digest, names) => {
                let describe = |name: &PluginName| {
                    let damage = self.inventory.staged.get(&(digest.clone(), name.clone()))?;
                    Some(format!("{} (its build {damage})", stored.describe_build(name, digest)?))
                };
                return names.iter().filter_map(describe).collect();
            }
            Op::PrepareStore if stored.needs_migration => return Vec::new(),
            Op::PrepareStore if is_managed && stored.has_records => {
                "the layout of the store".into()
            }
            Op::PrepareStore if is_managed => "the directory of attachment records".into(),
            Op::PutGeneration(Manifest { number, .. }) if stored.mendable.contains_key(number) => {
                format!("the {} of generation {number}", stored.mendable[number])
            }
            Op::PutBundle(bundle) if stored.has_lost(&bundle.id) => {
                format!("the manifest of {}", bundle.id)
            }
            Op::PutProgram if is_managed && snapshot.program == Program::Missing => {
                snapshot.dir.join(cni_shim_entry::layout::COMMAND).display().to_string()
            }
            Op::Place(name, DesiredFile::Entry)
                if !matches!(snapshot.occupant(name), Occupant::File(_) | Occupant::OtherEntry)
                    && (stored
                        .active()
                        .ok()
                        .flatten()
                        .is_some_and(|it| it.layers.top(name).is_some())
                        || self.target.layers.top(name).is_none()) =>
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
            let generation =
                kept_generations.iter().find(|it| *reason == Reason::InGeneration(it.id))?;
            let (number, why) = (generation.id, &generation.reason);
            let is_held =
                self.snapshot.attachments.iter().any(|it| it.generations().any(|it| it == number));
            let remedy = match () {
                () if self.target.state.original == Some(number) => {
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
            |id| self.target.removed_bundles.contains(id) && self.target.switches.is_empty();
        let kept = kept_bundles.iter().filter(|kept| is_asked(&kept.id));
        kept.filter_map(|kept| explain(&kept.id, &kept.reason)).collect()
    }

    pub fn uninstalled(&self) -> Uninstalled {
        let Self { snapshot, target, .. } = self;
        let mut report = Uninstalled {
            dir: snapshot.dir.clone(),
            changed: self.is_change(),
            dry_run: self.dry_run,
            warnings: self.warnings(),
            ..Uninstalled::default()
        };
        for op in &self.ops {
            match op {
                Op::Place(name, DesiredFile::Link(_)) => report.links.push(name.clone()),
                Op::Place(name, DesiredFile::Copy(_)) => report.files.push(name.clone()),
                Op::Place(name, DesiredFile::Nothing) => report.removed.push(name.clone()),
                _ => {}
            }
        }
        let bundled = snapshot.k3s.plugins.iter().filter(|name| {
            target.layers.top(name).is_some()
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
            warnings: self.warnings(),
        }
    }
}

/// Tells syslog of a change that was made.
pub(super) fn log(change: &Change) {
    let Change { snapshot, target, ops, .. } = change;
    let (outcome, dir, state) = (change.outcome(), snapshot.dir.display(), &target.state);
    let mut rejected = BTreeMap::<_, Vec<_>>::new();
    outcome.rejected.iter().for_each(|it| rejected.entry(&it.reason).or_default().push(&it.plugin));
    for (reason, plugins) in rejected {
        log::error!("{dir}: rejected the new {}: {reason}", text::list(plugins));
    }
    if !outcome.installed.is_empty() {
        log::info!("{dir}: stored {}", text::list(&outcome.installed));
    }
    for Switch { generation, command, changes, .. } in &outcome.switches {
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
