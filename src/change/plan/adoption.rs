//! Adoption: cni-shim saves every foreign file before an entry replaces it. A working plugin
//! becomes part of a generation, and any other file goes to the store's `displaced` directory.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};

use super::{Standing, Target, bundles, declaration};
use crate::change::snapshot::{File, Snapshot, Verdict};
use crate::names::PluginName;
use crate::{catalog, text};

/// The names that a request is about to serve from the table, whatever file stands there now.
#[derive(Default)]
pub struct Claimed {
    names: BTreeSet<PluginName>,
    /// The request is refused if such a file cannot be judged. Otherwise that file stays.
    is_required: bool,
    /// Files to leave as they are, though they stand at the table's names.
    pub left_alone: BTreeSet<PluginName>,
}

impl Claimed {
    pub fn none() -> Self {
        Self::default()
    }

    pub fn required<'a>(names: impl IntoIterator<Item = &'a PluginName>) -> Self {
        Self { is_required: true, ..Self::wanted(names) }
    }

    pub fn wanted<'a>(names: impl IntoIterator<Item = &'a PluginName>) -> Self {
        Self { names: names.into_iter().cloned().collect(), ..Self::default() }
    }
}

/// Plans one generation for the foreign files at the table's names and at the claimed ones.
/// A file at a declared name is only kept, as a waiting bundle.
pub fn adopt(snapshot: &Snapshot, target: &mut Target, claimed: &Claimed) -> Result<()> {
    let (mut adopted, mut shelved) = (BTreeMap::new(), BTreeMap::new());
    for (name, file) in snapshot.files() {
        let (row, is_claimed) = (target.timeline.table.get(name), claimed.names.contains(name));
        let is_settled = target.top.contains_key(name)
            || claimed.left_alone.contains(name)
            || catalog::is_watched(name.as_str());
        if is_settled || row.is_none() && !is_claimed {
            continue;
        }
        let is_pinned = row.is_some() && target.timeline.state.is_pinned(name);
        let (path, verdict) = (snapshot.dir.join(name), &file.verdict);
        let path = path.display();
        match verdict {
            Verdict::Plugin(plugin) => {
                if row.is_none_or(|row| row.build.digest != plugin.build.digest) {
                    if is_pinned { &mut shelved } else { &mut adopted }
                        .insert(name.clone(), plugin.clone());
                }
            }
            Verdict::Broken(reason) if is_claimed || is_pinned => {
                target.remarks.warn(format!("{path} is no working plugin: {reason}"));
            }
            Verdict::Unjudged(_) if is_claimed && claimed.is_required => {
                target.objections.push(format!("{path} would be replaced, and {verdict}"));
            }
            _ if is_claimed && claimed.is_required => bail!("cannot adopt {path}: {verdict}"),
            _ => {
                target.remarks.warn(format!("left {path} as it is: {verdict}"));
                continue;
            }
        }
        replace_with_entry(target, name, file);
    }
    declaration::disown(target, adopted.keys());
    let claims = bundles::add_loose(snapshot, target, &snapshot.dir, adopted)?;
    let command = format!("adopt {}", text::list(claims.iter().map(|claim| &claim.bundle)));
    target.timeline.adopt(command, &claims);
    for claim in bundles::add_loose(snapshot, target, &snapshot.dir, shelved)? {
        declaration::shelve(target, &claim);
    }
    leave_to_installers(snapshot, target);
    target.baseline = target.timeline.table.clone();
    Ok(())
}

pub fn replace_with_entry(target: &mut Target, name: &PluginName, file: &File) {
    target.top.insert(name.clone(), Standing::Entry);
    if let (Some(link), Verdict::Plugin(_)) = (&file.link, &file.verdict) {
        let link = link.display();
        target
            .remarks
            .note(format!("the link {name} is kept as a copy, and no longer follows {link}"));
    }
}

/// Some installers watch their file, copy it back when it changes, and delete it when they are
/// uninstalled. Once one of those has replaced or deleted its entry, the name leaves the table.
fn leave_to_installers(snapshot: &Snapshot, target: &mut Target) {
    let mut names = BTreeSet::from_iter(target.timeline.table.keys().cloned());
    names.retain(|name| {
        catalog::is_watched(name.as_str()) && !snapshot.occupant(name).is_own_entry()
    });
    let command = format!("leave {} to its installer", text::list(&names));
    target.timeline.remove(command, &names, &BTreeSet::new());
}

/// `cni-shim adopt`.
pub fn adopt_named(
    snapshot: &Snapshot,
    target: &mut Target,
    names: &BTreeSet<PluginName>,
) -> Result<()> {
    for name in names {
        let path = snapshot.dir.join(name);
        let path = path.display();
        ensure!(
            !catalog::is_watched(name.as_str()),
            "cannot adopt {path}: its installer watches it, and would copy it back at once; leave \
             it to that installer"
        );
        match snapshot.occupant(name).file().map(|file| &file.verdict) {
            Some(Verdict::Plugin(_)) => ensure!(
                !target.timeline.state.is_pinned(name) || !target.timeline.table.contains_key(name),
                "cannot adopt {path}: {name} is declared; `cni-shim sync` keeps the file as a \
                 bundle, which `cni-shim use` activates"
            ),
            Some(verdict) => bail!("cannot adopt {path}: {verdict}"),
            None => ensure!(
                target.timeline.table.contains_key(name),
                "there is no foreign file to adopt at {path}; `cni-shim status` lists them"
            ),
        }
    }
    adopt(snapshot, target, &Claimed::required(names))
}
