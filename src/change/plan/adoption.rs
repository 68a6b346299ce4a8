//! Adoption: cni-shim saves every foreign file before an entry replaces it. A working plugin
//! becomes a build, and any other file goes to the store's `displaced` directory.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, bail};
use cni_shim_entry::layout::STORE;

use super::bundles;
use super::inputs::Inputs;
use crate::change::request::Request;
use crate::change::snapshot::Snapshot;
use crate::change::target::{DesiredFile, Target};
use crate::names::{BundleId, PluginName};
use crate::source::Skipped;
use crate::source::foreign::{File, Verdict};
use crate::store::{OfferedFile, Origin, Row, Standing};
use crate::{catalog, text};

/// Edits the layers for the files of installers, and returns the bundles that it brought in.
pub fn adopt(
    inputs: Inputs,
    target: &mut Target,
    claimed: &BTreeSet<PluginName>,
) -> Result<BTreeSet<BundleId>> {
    let (snapshot, mut taken) = (inputs.snapshot, Vec::new());
    leave_to_installers(snapshot, target);
    for (name, file) in snapshot.files() {
        if gives_way(inputs, target, name, file, claimed.contains(name))? {
            target.files.insert(name.clone(), DesiredFile::Entry);
            let source = file.link.as_deref().and_then(Path::parent).unwrap_or(&snapshot.dir);
            taken.push((source, name, file));
        }
    }
    for (name, (dir, file)) in &snapshot.k3s.stranded {
        target.remarks.note(format!("found {name} stranded in {}", dir.display()));
        taken.push((dir, name, file));
    }

    let files = BTreeMap::from_iter(taken.iter().map(|(_, name, file)| (*name, *file)));
    let mut adopted = BTreeSet::new();
    for (name, row) in bundles::add_files(snapshot, target, taken)? {
        let bundle = row.bundle.clone();
        adopted.extend(weigh(inputs, target, &name, files[&name], row).then_some(bundle));
    }
    Ok(adopted)
}

/// Whether an entry is to take the place of a file. If not, this says why where that is news.
fn gives_way(
    Inputs { snapshot, request, rulings }: Inputs,
    target: &mut Target,
    name: &PluginName,
    file: &File,
    is_claimed: bool,
) -> Result<bool> {
    let (serving, is_takeover) = (target.layers.top(name), !snapshot.store.state.is_managed());
    let selection = snapshot.selection(request);
    let (is_served, is_taken) = (serving.is_some(), selection.takes(name.as_str()));
    let must_go = is_claimed || serving.is_some_and(|it| it.origin == Origin::Declaration);
    let is_saved = serving.is_some_and(|it| Some(&it.row.build.digest) == file.digest.as_ref());
    let is_asked = selection.all || selection.is_named(name.as_str());
    let postponed = file.digest.as_ref().and_then(|digest| rulings.postponed.get(digest));
    let (path, verdict) = (snapshot.dir.join(name), &file.verdict);
    let path = path.display();

    let reason = match verdict {
        _ if catalog::is_watched(name.as_str()) => "its installer watches it".into(),
        _ if !(is_served || is_claimed || is_taken) => {
            "it is not a known plugin; if it is a plugin, `cni-shim adopt` takes it".into()
        }
        Verdict::NotAsked | Verdict::Plugin(_)
            if file.is_script && !(must_go || is_asked || is_saved) =>
        {
            "it is a script, which may need the files beside it; if it does not, `cni-shim adopt` \
             takes it"
                .into()
        }
        Verdict::Plugin(_) => match postponed {
            Some(reason) => reason.clone(),
            None => return Ok(true),
        },
        Verdict::Broken(_) | Verdict::Unsavable(_)
            if must_go || is_served && matches!(verdict, Verdict::Broken(_)) =>
        {
            target.remarks.warn(format!("{path} is set aside in {STORE}/displaced: {verdict}"));
            return Ok(true);
        }
        Verdict::Unjudged(_) if is_claimed => {
            target.objections.push(format!("{path} would be replaced, and {verdict}"));
            return Ok(true);
        }
        _ if is_claimed => bail!("cannot adopt {path}: {verdict}"),
        // Generation 1 is made once, so a passing fault must not keep a plugin out of it.
        Verdict::Unjudged(_) if is_takeover => {
            target.objections.push(format!("{path} would not be taken over: {verdict}"));
            verdict.to_string()
        }
        _ => verdict.to_string(),
    };
    if is_takeover {
        target.remarks.skipped.push(Skipped { name: name.to_string(), reason });
    } else if is_served && !catalog::is_watched(name.as_str()) {
        target.remarks.warn(format!("left {path} as it is: {reason}"));
        // Once a script has been seen, it is no longer the latest change for `rollback` to undo.
        if file.is_script && file.digest.is_some() && postponed.is_none() {
            let seen = target.state.offered.files.entry(name.clone()).or_default();
            if seen.sha256 != file.digest {
                *seen = OfferedFile { sha256: file.digest.clone(), ..OfferedFile::default() };
            }
        }
    }
    Ok(false)
}

/// Gives a file's build its layer, unless a rule is against that. Returns whether it did.
fn weigh(inputs: Inputs, target: &mut Target, name: &PluginName, file: &File, row: Row) -> bool {
    let (Inputs { snapshot, request, .. }, Row { bundle, build, .. }) = (inputs, &row);
    let (sha256, link) = (Some(build.digest.clone()), file.link.clone());
    let offered = OfferedFile { sha256, bundle: Some(bundle.clone()), link };
    let is_repeat =
        target.state.offered.files.insert(name.clone(), offered.clone()) == Some(offered);
    let is_asked = matches!(request, Request::Adopt(names) if names.contains(name));
    let stack = target.layers.stack(name);
    let newer = stack.local.as_ref().filter(|local| {
        local.origin.is_operator()
            && snapshot.compare(name, &local.row.build, build) == Some(Ordering::Greater)
    });

    let Some(serving) = target.layers.top(name).cloned() else {
        // The file serves pods already, and there is nothing to compare it with or go back to.
        target.baseline.insert(name.clone(), row.clone());
        return put(target, name, file, row);
    };
    let is_same = serving.row.build.digest == build.digest;
    let is_declared = serving.origin == Origin::Declaration;
    let objection = match (target.state.standings.of(name, &build.digest), newer) {
        _ if is_same && (is_repeat || !is_declared && file.link.is_none()) => return false,
        _ if is_asked || is_same => None,
        (Standing::Rejected { reason, .. }, _) => Some(format!("it was rejected: {reason}")),
        (_, Some(newer)) => Some(format!("it is older than {}", newer.row.bundle)),
        _ if is_repeat && !row.matches_daemon => {
            Some("its installer has brought nothing new".into())
        }
        _ => None,
    };
    let unused = |why| format!("the file at {name} is kept as {bundle}, and not used: {why}");
    if let Some(objection) = objection {
        target.remarks.warn(unused(objection));
        return false;
    } else if is_declared && !is_same {
        target.remarks.note(unused(format!("{name} is declared")));
    } else if !is_asked {
        target.arrivals.insert(name.clone(), row.clone());
    }
    put(target, name, file, row)
}

fn put(target: &mut Target, name: &PluginName, file: &File, row: Row) -> bool {
    target.state.standings.pardon(name, &row.build.digest);
    target.layers.edit(name, |stack| {
        stack.local = None;
        stack.put(if file.link.is_some() { Origin::Link } else { Origin::Installer }, row);
    });
    true
}

/// Some installers watch their file, copy it back when it changes, and delete it when they are
/// uninstalled. Once one of those has replaced or deleted its entry, the name leaves the table.
fn leave_to_installers(snapshot: &Snapshot, target: &mut Target) {
    let mut names = BTreeSet::from_iter(target.layers.names().cloned());
    names.retain(|it| catalog::is_watched(it.as_str()) && !snapshot.occupant(it).is_own_entry());
    for name in &names {
        target.layers.edit(name, |stack| *stack = Default::default());
        target.baseline.remove(name);
    }
    target.commit(format!("leave {} to its installer", text::list(&names)));
}
