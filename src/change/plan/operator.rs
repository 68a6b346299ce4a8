//! The commands by which the operator edits the local layer: `install`, `use`, `adopt` and `remove`.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::fmt::Display;

use anyhow::{Context, Result, bail, ensure};

use super::arrivals::catch_up;
use super::inputs::Inputs;
use super::{bundles, following};
use crate::change::request::Removal;
use crate::change::snapshot::{Occupant, Snapshot};
use crate::change::target::{DesiredFile, Target};
use crate::names::{BundleId, PluginName};
use crate::source::Extent;
use crate::source::foreign::Verdict;
use crate::store::{Origin, Row, Table};
use crate::{catalog, k3s, text};

/// `install` with no source.
pub fn bare_install(
    inputs: Inputs,
    target: &mut Target,
    only: &BTreeSet<PluginName>,
    all: bool,
    require_plugins: bool,
) -> Result<()> {
    let (dir, was_managed) = (inputs.snapshot.dir.display(), target.state.is_managed());
    let advice = format!("{dir} is managed already; `cni-shim adopt` takes more of its files");
    catch_up(inputs, target, &BTreeSet::new())?;
    match only.iter().find(|name| target.layers.top(name).is_none()) {
        Some(_) if was_managed => bail!(advice),
        Some(name) => bail!("{dir} has no working plugin {name} to take over"),
        None => target.remarks.notes.extend((all && was_managed).then_some(advice)),
    }
    if !target.state.is_managed() {
        ensure!(
            !require_plugins,
            "{dir} has no plugins yet; try again once the provider has started"
        );
        target.remarks.note(
            "found no plugins; name some with `cni-shim install SOURCE`, or use cni-shim's own \
             with `cni-shim install --native`",
        );
    }
    Ok(())
}

pub fn install(inputs: Inputs, target: &mut Target, is_activated: bool) -> Result<()> {
    let offer = inputs.snapshot.offers.first().context("the source was not read")?;
    let claimed = offer.builds.keys().filter(|_| is_activated).cloned().collect();
    catch_up(inputs, target, &claimed)?;
    let (bundle, rows) = bundles::add(inputs.snapshot, target, offer)?;
    if is_activated {
        choose(inputs.snapshot, target, "install", &bundle, rows, offer.extent != Extent::Part);
    } else if target.layers.resolve().values().all(|row| row.bundle != bundle)
        && target.state.waiting.insert(bundle.clone())
    {
        target.log(format!("install {bundle} --no-activate"));
    }
    Ok(())
}

pub fn use_bundle(
    inputs: Inputs,
    target: &mut Target,
    id: &BundleId,
    only: &BTreeSet<PluginName>,
) -> Result<()> {
    // The bundle may be one that this very change makes, of k3s's release or of the files that it
    // adopts.
    let of_k3s = inputs.snapshot.k3s.linked.values().filter(|offer| offer.label == *id);
    let known = target.bundles.get(id).map(|bundle| &bundle.builds).into_iter();
    let known = known.chain(of_k3s.map(|offer| &offer.builds)).flat_map(|builds| builds.keys());
    let is_chosen = |name: &PluginName| only.is_empty() || only.contains(name);
    let claimed = known.filter(|name| is_chosen(name)).cloned().collect();
    catch_up(inputs, target, &claimed)?;

    let bundle = target.bundles.get(id).with_context(|| no_such_bundle(inputs, target, id))?;
    if let Some(name) = only.iter().find(|name| !bundle.builds.contains_key(name)) {
        bail!("{id} has no {name}; it has: {}", text::list(bundle.builds.keys()));
    }
    let builds = bundle.builds.iter().filter(|(name, _)| is_chosen(name));
    let rows = builds.map(|(name, build)| (name.clone(), Row::new(name, id, build))).collect();
    let is_whole = only.is_empty() && !bundle.partial;
    if id.name() == k3s::BUNDLE {
        following::pass_over(inputs.snapshot, target);
    }
    choose(inputs.snapshot, target, "use", id, rows, is_whole);
    Ok(())
}

/// Makes `rows` serve. `is_whole`: they are all of their source, so a name that they lack was
/// dropped upstream.
fn choose(
    snapshot: &Snapshot,
    target: &mut Target,
    verb: &str,
    bundle: &BundleId,
    rows: Table,
    is_whole: bool,
) {
    let mut command = format!("{verb} {bundle}");
    if is_whole {
        bundles::mark_carried(target, bundle, &rows);
    } else {
        command +=
            &format!(" --only {}", text::excerpt(&text::list(rows.keys()).replace(' ', ""), 80));
    }
    let builds = rows.iter().map(|(name, row)| (name, &row.build));
    target.remarks.warnings.extend(target.state.standings.reminder(bundle, builds));
    for (name, row) in rows {
        target.state.standings.pardon(&name, &row.build.digest);
        let is_newer =
            |it: &Row| snapshot.compare(&name, &row.build, &it.build) == Some(Ordering::Greater);
        // A bundle that belongs to another layer goes back there, and follows its source again.
        let origin = match &target.layers.stack(&name).node {
            _ if target.state.declared(&name) == Some(&row) => Origin::Declaration,
            _ if bundle.name() == k3s::BUNDLE => Origin::K3s,
            Some(node) if node.row.bundle == *bundle => node.origin,
            Some(node) if is_newer(&node.row) => Origin::Patch,
            _ => Origin::Operator,
        };
        target.layers.edit(&name, |stack| {
            if origin != Origin::Declaration {
                (stack.declared, stack.local) = (None, None);
            }
            stack.put(origin, row);
        });
    }
    target.commit(command);
}

/// `cni-shim adopt`.
pub fn adopt(inputs: Inputs, target: &mut Target, names: &BTreeSet<PluginName>) -> Result<()> {
    let snapshot = inputs.snapshot;
    for name in names {
        let (path, serving) = (snapshot.dir.join(name), target.layers.top(name));
        let path = path.display();
        ensure!(
            !catalog::is_watched(name.as_str()),
            "cannot adopt {path}: its installer watches it, and would copy it back at once; leave \
             it to that installer"
        );
        match snapshot.occupant(name) {
            Occupant::File(file) if !matches!(file.verdict, Verdict::Plugin(_)) => {
                bail!("cannot adopt {path}: {}", file.verdict)
            }
            Occupant::File(_) => ensure!(
                serving.is_none_or(|it| it.origin != Origin::Declaration),
                "cannot adopt {path}: {name} is declared; `cni-shim sync` keeps the file as a \
                 bundle, which `cni-shim use` activates"
            ),
            Occupant::K3sLink(Some(_)) => {}
            _ => ensure!(
                serving.is_some(),
                "there is no foreign file to adopt at {path}; `cni-shim status` lists them"
            ),
        }
    }
    catch_up(inputs, target, names)?;

    // k3s has made these links for plugins of a release that was not followed.
    for name in names {
        if let (Occupant::K3sLink(Some(bin)), None) =
            (snapshot.occupant(name), target.layers.top(name))
        {
            let offer = snapshot.k3s.linked.get(bin).context("k3s is being upgraded; try again")?;
            let (bundle, mut rows) = bundles::add(snapshot, target, offer)?;
            rows.retain(|it, _| it == name);
            choose(snapshot, target, "adopt", &bundle, rows, false);
        }
    }
    Ok(())
}

pub fn remove(inputs: Inputs, target: &mut Target, removal: &Removal) -> Result<()> {
    let snapshot = inputs.snapshot;
    catch_up(inputs, target, &BTreeSet::new())?;
    let mut bundles = BTreeSet::from_iter(target.bundles.keys().cloned());
    bundles.extend(snapshot.store.damaged_bundles.iter().cloned());
    bundles.retain(|id| match removal {
        Removal::Bundle(wanted) => id == wanted,
        Removal::Name(name) => id.name() == name.as_str(),
    });
    let is_plugin = |name: &PluginName| {
        target.layers.top(name).is_some()
            || target.bundles.values().any(|bundle| bundle.builds.contains_key(name))
    };
    let plugin = match removal {
        Removal::Name(name) if is_plugin(name) => Some(name),
        _ => None,
    };
    let command = format!("remove {removal}");
    if let Some(name) = plugin {
        // If this change is also the takeover, k3s's link would go on serving the name.
        if target.layers.top(name).is_some()
            && matches!(snapshot.occupant(name), Occupant::K3sLink(_))
        {
            target.files.insert(name.clone(), DesiredFile::Entry);
        }
        target.layers.edit(name, |stack| *stack = Default::default());
        for id in std::mem::take(&mut bundles).intersection(&target.state.waiting) {
            target.remarks.fell_short = true;
            target.remarks.note(format!(
                "the bundle {id} still waits to be activated; `cni-shim remove {id}` removes it"
            ));
        }
    } else if bundles.is_empty() && !target.state.log.iter().any(|it| it.command == command) {
        let plugins = text::list(target.layers.names());
        bail!("{}; the plugins are: {plugins}", no_such_bundle(inputs, target, removal));
    }

    let before = target.state.clone();
    target.layers.retain(|wish| !bundles.contains(&wish.row.bundle));
    target.state.waiting.retain(|id| !bundles.contains(id));
    for (name, file) in &mut target.state.offered.files {
        if plugin == Some(name) || file.bundle.as_ref().is_some_and(|id| bundles.contains(id)) {
            file.bundle = None;
            file.link.take_if(|_| target.layers.stack(name).node.is_none());
        }
    }
    let is_news = target.state != before || !snapshot.store.meta_bundles.is_disjoint(&bundles);
    if !target.commit(command.clone()) && is_news {
        target.log(command);
    }
    target.remarks.warnings.extend(bundles.iter().filter_map(|id| meta_plugin_use(snapshot, id)));
    target.removed_bundles = bundles;
    Ok(())
}

/// What removing a bundle means for the networks that run it through the meta-plugin form.
fn meta_plugin_use(snapshot: &Snapshot, id: &BundleId) -> Option<String> {
    match snapshot.configurations.bundles().find(|(named, _)| named == id) {
        Some((_, file)) => {
            Some(format!("{id} stays in the store while {} names it", file.display()))
        }
        None => snapshot.store.meta_bundles.contains(id).then(|| {
            format!(
                "the meta-plugin form has run {id}; see that no NetworkAttachmentDefinition still \
                 names it"
            )
        }),
    }
}

fn no_such_bundle(inputs: Inputs, target: &Target, wanted: &dyn Display) -> String {
    let (dir, installed) = (inputs.snapshot.dir.display(), text::list(target.bundles.keys()));
    format!("{wanted} is not installed in {dir}; the bundles there are: {installed}")
}
