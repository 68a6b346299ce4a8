//! Decides what a request leads to. Nothing here touches the disk.

mod adoption;
mod bundles;
mod declaration;
mod following;
mod remove;
mod repair;
pub mod retention;
mod rollback;
mod settings;
mod takeover;
mod timeline;
mod uninstall;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use self::adoption::Claimed;
use self::timeline::{Claim, Timeline};
pub use self::timeline::{Difference, Step};
use super::Request;
use super::snapshot::{Extent, Snapshot};
use crate::names::{BundleId, Digest, PluginName};
use crate::source::{NAMES_MAX, Skipped};
use crate::store::attachments::Attachment;
use crate::store::{Bundle, Row, Table};
use crate::text;
use crate::trial::Trial;

/// The stable directory as a request would leave it.
#[derive(Clone, Debug)]
pub struct Target {
    /// The switches to make, and the state and the table after them.
    pub timeline: Timeline,
    /// What pods run before the request's own switch: the table, with the adopted files in it.
    pub baseline: Table,
    /// Those in the store, and those that this change adds.
    pub bundles: BTreeMap<BundleId, Bundle>,
    /// The builds that must be usable in the store.
    pub builds: BTreeSet<(Digest, PluginName)>,
    /// What is to stand at each name. A name that is not here is left as it is.
    pub top: BTreeMap<PluginName, Standing>,
    /// The stable directory is to get the running `cni-shim`.
    pub replaces_program: bool,
    pub store: StoreFate,
    /// The bundles that `remove` named. The meta-plugin form no longer keeps them.
    pub removed_bundles: BTreeSet<BundleId>,
    /// Attachments that move to the active generation.
    pub released: Vec<Attachment>,
    /// How many generations to keep besides the active one, if the change prunes.
    pub keep: Option<usize>,
    /// Entries that nothing needs are pruned too.
    pub prunes_entries: bool,
    /// Pruning is what was asked for, and so counts as a change.
    pub is_pruning_asked: bool,
    /// Reasons to refuse the change, which `--force` overrides.
    pub objections: Vec<String>,
    pub remarks: Remarks,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    Entry,
    /// A copy of this build.
    File(Row),
    /// One of k3s's own links.
    Link(PathBuf),
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StoreFate {
    /// Not created, and not repaired.
    LeftAlone,
    /// Created if need be, and repaired.
    Sound,
    Removed,
}

/// What the user is told, beyond what the ops say.
#[derive(Clone, Debug, Default)]
pub struct Remarks {
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    pub skipped: Vec<Skipped>,
    /// Damage to the active generation that a sync cannot mend.
    pub unrepaired: Vec<String>,
    /// A note explains why something that the user may have meant was not done.
    pub fell_short: bool,
    /// The trial that the change took, if it altered a build in use.
    pub trial: Option<Trial>,
}

impl Remarks {
    pub fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }

    pub fn warn(&mut self, warning: impl Into<String>) {
        self.warnings.push(warning.into());
    }
}

pub fn target(snapshot: &Snapshot, request: &Request) -> Result<Target> {
    let mut planned = Target::unchanged(snapshot, request)?;
    let target = &mut planned;
    if request.takes_over() && !snapshot.store.state.is_managed() {
        takeover::take_over(
            snapshot,
            target,
            &snapshot.configurations.takeover_selection(request),
        )?;
    }
    match request {
        Request::TakeOver { only, all, follow, require_plugins } => {
            settings::follow(target, *follow);
            takeover::bare_install(snapshot, target, only, *all, *require_plugins)?;
        }
        Request::Install { activate, follow, .. } => {
            settings::follow(target, *follow);
            install(snapshot, target, *activate)?;
        }
        Request::Apply { imports, require_plugins } => {
            declaration::apply(snapshot, target, imports, *require_plugins)?;
        }
        Request::Use { bundle, only } => use_bundle(snapshot, target, bundle, only)?,
        Request::Rollback(named) => rollback::rollback(snapshot, target, *named)?,
        Request::Sync => following::sync(snapshot, target)?,
        Request::FollowK3s => following::follow(snapshot, target)?,
        Request::Adopt(names) => adoption::adopt_named(snapshot, target, names)?,
        Request::Remove(removal) => remove::remove(snapshot, target, removal)?,
        Request::Prune { keep } => {
            (target.keep, target.is_pruning_asked) = (Some(*keep), true);
            if snapshot.is_disk_full {
                target
                    .remarks
                    .warn("the disk was too full to adopt or repair; run `cni-shim sync`");
                return Ok(planned);
            }
            adoption::adopt(snapshot, target, &Claimed::none())?;
        }
        Request::Trace(tracing) => settings::trace(snapshot, target, *tracing)?,
        Request::Release(pods) => {
            return settings::release(snapshot, target, pods).map(|()| planned);
        }
        Request::Uninstall => return uninstall::uninstall(snapshot, target).map(|()| planned),
    }
    if !target.timeline.state.is_managed() {
        return Ok(Target { keep: None, ..planned });
    }
    let names = target.timeline.table.len();
    ensure!(
        names <= NAMES_MAX,
        "the table would have {names} names, and the limit is {NAMES_MAX}; remove some, or use \
         --only"
    );
    repair::complete(snapshot, request, target)?;
    Ok(planned)
}

impl Target {
    fn unchanged(snapshot: &Snapshot, request: &Request) -> Result<Self> {
        let stored = &snapshot.store;
        let table = match (stored.table(), request) {
            // The way out of a lost generation is to name another.
            (Err(_), Request::Rollback(named))
                if named.is_some() && *named != stored.state.active =>
            {
                Table::new()
            }
            (table, _) => table?.clone(),
        };
        Ok(Self {
            timeline: Timeline::new(
                stored.state.clone(),
                table.clone(),
                snapshot.now,
                &snapshot.user,
            ),
            baseline: table,
            bundles: stored.bundles.clone(),
            builds: BTreeSet::new(),
            top: BTreeMap::new(),
            replaces_program: false,
            store: StoreFate::LeftAlone,
            removed_bundles: BTreeSet::new(),
            released: Vec::new(),
            keep: None,
            prunes_entries: !request.is_on_call(),
            is_pruning_asked: false,
            objections: Vec::new(),
            remarks: Remarks {
                warnings: snapshot.warnings.clone(),
                skipped: snapshot.offers.iter().flat_map(|offer| offer.skipped.clone()).collect(),
                ..Remarks::default()
            },
        })
    }

    /// What serves each name afterwards: the table, and the files that are given back.
    pub fn served(&self) -> Table {
        let files = self.top.iter().filter_map(|(name, standing)| match standing {
            Standing::File(row) => Some((name.clone(), row.clone())),
            _ => None,
        });
        self.timeline.table.clone().into_iter().chain(files).collect()
    }

    fn no_such_bundle(&self, snapshot: &Snapshot, wanted: &dyn std::fmt::Display) -> String {
        let (dir, installed) = (snapshot.dir.display(), text::list(self.bundles.keys()));
        format!("{wanted} is not installed in {dir}; the bundles there are: {installed}")
    }
}

fn install(snapshot: &Snapshot, target: &mut Target, is_activated: bool) -> Result<()> {
    let offer = snapshot.offers.first().context("the source was not read")?;
    let claim = bundles::add(snapshot, target, offer)?;
    if is_activated {
        declaration::disown(target, claim.builds.keys());
        return activate(snapshot, target, "install", &claim, offer.extent != Extent::Part);
    }
    adoption::adopt(snapshot, target, &Claimed::none())?;
    target.timeline.shelve(format!("install {} --no-activate", claim.bundle), &claim.bundle);
    Ok(())
}

fn use_bundle(
    snapshot: &Snapshot,
    target: &mut Target,
    id: &BundleId,
    only: &BTreeSet<PluginName>,
) -> Result<()> {
    let bundle = target.bundles.get(id).with_context(|| target.no_such_bundle(snapshot, id))?;
    if let Some(name) = only.iter().find(|name| !bundle.builds.contains_key(name)) {
        bail!("{id} has no {name}; it has: {}", text::list(bundle.builds.keys()));
    }
    let mut claim = Claim { bundle: id.clone(), builds: bundle.builds.clone() };
    claim.builds.retain(|name, _| only.is_empty() || only.contains(name));
    let is_whole = only.is_empty() && !bundle.partial;
    following::hold(snapshot, target, id);
    activate(snapshot, target, "use", &claim, is_whole)
}

/// Gives a claim its names. `is_whole`: the source was imported in full, so a name that it lacks
/// was dropped upstream.
fn activate(
    snapshot: &Snapshot,
    target: &mut Target,
    verb: &str,
    claim: &Claim,
    is_whole: bool,
) -> Result<()> {
    adoption::adopt(snapshot, target, &Claimed::required(claim.builds.keys()))?;
    if is_whole {
        target.timeline.upgrade(format!("{verb} {}", claim.bundle), claim);
    } else {
        let only = text::excerpt(&text::list(claim.builds.keys()).replace(' ', ""), 80);
        let command = format!("{verb} {} --only {only}", claim.bundle);
        target.timeline.claim(command, std::slice::from_ref(claim));
    }
    Ok(())
}
