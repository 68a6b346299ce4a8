//! Can every plugin that a pod would run be run, at the cniVersion of its configuration?

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::slice;

use anyhow::Result;
use nix::sys::statvfs::FsFlags;
use serde_json::Value;

use super::facts::Contents;
use super::finding::some_of;
use super::{Finding, Id, Node, Place};
use crate::netconf::{Fields, Need};
use crate::node::same_file;
use crate::preflight::{Kind, Problem, View};
use crate::store::place;
use crate::{catalog, verify};

/// Preflight's checks, on the table as it is.
pub fn check(node: &Node) -> Vec<Finding> {
    let (Ok(Contents { table, bundles, .. }), true) = (&node.contents, node.is_real()) else {
        return Vec::new();
    };
    let store = &node.store;
    let locate = &|name: &_, build: &_| store.build_path(name, build);
    let view = View { store, table, bundles, replaced: &BTreeSet::new(), locate };

    let mut findings = Vec::new();
    for (place, need) in node.needs() {
        let Some(Problem { kind, cause, remedy, .. }) = view.problems(slice::from_ref(need)).pop()
        else {
            continue;
        };
        let finding = match (kind, hidden_by(node, need, &view)) {
            (Kind::Unresolved, Some(next)) => Finding::new(
                Id::ConfigLeftover,
                place,
                format!("this file sorts before {}, so pods use it, and {cause}", next.display()),
                format!(
                    "if it is left from an earlier network provider, move it out of the \
                     directory; else {remedy}"
                ),
            ),
            (Kind::Unresolved, None) => Finding::new(Id::PluginMissing, place, cause, remedy),
            (Kind::UnspokenVersion, _) => Finding::new(Id::VersionUnspoken, place, cause, remedy),
            // Nothing is known to be wrong, so this is never an error.
            (Kind::Unchecked, _) => {
                findings.push(Finding::new(Id::OptionUnsupported, place, cause, remedy));
                continue;
            }
            (Kind::UnsupportedOption, _) => {
                Finding::new(Id::OptionUnsupported, place, cause, remedy)
            }
        };
        findings.push(finding.error_if(need.wins));
    }
    findings
}

/// The sound configuration that pods would use next, if `need` is the first plugin of the first.
fn hidden_by<'a>(node: &'a Node, need: &Need, view: &View) -> Option<&'a Path> {
    let [first, next, ..] = &node.files[..] else { return None };
    let main_plugin = first.network.as_ref().ok()?.plugins.first()?.text("type")?;
    let is_first =
        need.wins && need.file == first.path && need.plugin == main_plugin && !next.is_handlers;
    (is_first && next.network.is_ok() && view.problems(&next.needs).is_empty())
        .then_some(&next.path)
}

/// The same for the files that serve pods and are not cni-shim's, which nobody has verified.
pub fn foreign(node: &Node) -> Vec<Finding> {
    if place::mount_flags(node.dir()).contains(FsFlags::ST_NOEXEC) {
        return Vec::new();
    }
    let mut answers = BTreeMap::new();
    let finding = |(place, need): (Place, &Need)| {
        let file = foreign_file(node, need)?;
        let answer = match answers.entry(file.clone()).or_insert_with(|| ask(node, &file)) {
            Ok(answer) => answer.as_ref()?,
            Err(error) => {
                let cause = format!("pods run this file, which is not cni-shim's, and {error:#}");
                let remedy = "restart the pod that installs it, or install the plugin with \
                              `cni-shim install SOURCE`";
                return Some(Finding::new(Id::PluginBroken, &file, cause, remedy).error());
            }
        };
        let spoken =
            Vec::from_iter(answer.list("supportedVersions").iter().filter_map(Value::as_str));
        if need.cni_versions.iter().any(|version| spoken.contains(&version.as_str())) {
            return None;
        }
        let (file, wanted) = (file.display(), need.cni_versions.join(" or "));
        let cause = format!("{file} does not speak cniVersion {wanted}, only {}", some_of(&spoken));
        let remedy =
            format!("install a {} that does, or change the file's cniVersion", need.plugin);
        Some(Finding::new(Id::VersionUnspoken, place, cause, remedy).error())
    };
    node.needs_in_use().filter_map(finding).collect()
}

/// The file that serves `need`, unless a build does.
fn foreign_file(node: &Node, need: &Need) -> Option<PathBuf> {
    if need.bundle.is_some() || need.is_meta || need.plugin.contains('/') {
        return None;
    }
    let in_table = node.has_in_table(&need.plugin);
    if need.elsewhere.is_some() && (need.hidden || !in_table) {
        return need.elsewhere.clone();
    }
    let file = node.dir().join(&need.plugin);
    let is_foreign = node.store.top().look(&need.plugin).kind.serves_itself();
    // What stands for an entry and is no program at all is reported as a damaged entry.
    let is_damaged_entry = || in_table && verify::check_program(&file).is_err();
    (is_foreign && file.is_file() && !is_damaged_entry()).then_some(file)
}

/// A foreign file's answer to VERSION, if it is safe to ask.
///
/// A configuration can name any file, so only known plugins in the runtime's bin dirs are run.
fn ask(node: &Node, file: &Path) -> Result<Option<Value>> {
    verify::check_program(file)?;
    let is_safe = file.file_name().and_then(|name| catalog::get(name.to_str()?)).is_some()
        && node.bin_dirs().iter().any(|dir| file.parent().is_some_and(|it| same_file(it, dir)))
        && file.ancestors().take(2).all(|path| place::exposure(path).is_none());
    is_safe.then(|| verify::version(file)).transpose()
}
