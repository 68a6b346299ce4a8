//! Does the runtime run what is in the stable directory?

use std::collections::BTreeSet;
use std::path::Path;

use super::finding::some_of;
use super::{Finding, Id, Node};
use crate::netconf::{self, Need};
use crate::node::Runtime;
use crate::{catalog, k3s};

pub fn check(node: &Node) -> Vec<Finding> {
    let Some(runtime) = &node.runtime else { return Vec::new() };
    let name = &runtime.name;
    let mut findings = Vec::from_iter(runtime.unreadable.iter().map(|(file, why)| {
        Finding::new(
            Id::RuntimeConfigUnreadable,
            file,
            format!("this configuration of {name} cannot be read: {why}"),
            format!(
                "correct it before {name} restarts; if permission is denied, run doctor as root"
            ),
        )
    }));

    let config = runtime.config.as_deref().unwrap_or(node.dir());
    if let Some(dir) = runtime.versioned_dir() {
        let cause = format!(
            "{name} runs plugins from {}, which a k3s upgrade replaces with all that was added to \
             it",
            dir.display()
        );
        findings.push(Finding::new(
            Id::RuntimeVersionedDir,
            config,
            cause,
            runtime.remedy(node.dir()),
        ));
    } else if !runtime.uses(node.dir()) && findings.is_empty() {
        let dirs = Vec::from_iter(runtime.bin_dirs.iter().map(|dir| dir.display()));
        let mut cause = format!(
            "{name} runs plugins from {}, not from {}",
            some_of(&dirs),
            node.dir().display()
        );
        let missing = Vec::from_iter(missing_plugins(runtime, node.dir()));
        if !missing.is_empty() {
            cause += &format!("; it finds no {} there, so no pod can start", some_of(&missing));
        }
        let finding = Finding::new(Id::RuntimeOtherDir, config, cause, runtime.remedy(node.dir()));
        findings.push(finding.error_if(!missing.is_empty()));
    }
    findings
}

/// What pods need of a runtime that does not use `stable_dir`, and none of its own bin dirs has.
fn missing_plugins(runtime: &Runtime, stable_dir: &Path) -> BTreeSet<String> {
    let is_found = |need: &Need| {
        let in_bin_dir = runtime.bin_dirs.iter().any(|dir| dir.join(&need.plugin).is_file());
        in_bin_dir || need.elsewhere.is_some() || need.is_meta || need.bundle.is_some()
    };
    let files = netconf::read_dir(&runtime.conf_dir, stable_dir, Some(runtime)).unwrap_or_default();
    let needs = files.into_iter().flat_map(|file| file.needs);
    needs.filter(|need| need.wins && !is_found(need)).map(|need| need.plugin).collect()
}

/// containerd 1 is built with a libcni that cannot read a result of cniVersion 1.1.0.
pub fn cni_versions(node: &Node) -> Vec<Finding> {
    let Some(Runtime { name, release: Some((1, minor)), .. }) = &node.runtime else {
        return Vec::new();
    };
    // A distribution may have built 1.7 with a newer libcni.
    let is_certain = *minor <= 6;
    let unless = if is_certain { "" } else { ", unless it was built with libcni 1.2 or later" };
    let too_new = node.files.iter().filter(|file| {
        file.chosen && file.network.as_ref().is_ok_and(|network| network.cni_versions == ["1.1.0"])
    });
    let cause = format!("{name} 1.{minor} does not speak cniVersion 1.1.0{unless}");
    let remedy = "change the file's cniVersion to 1.0.0, or upgrade to containerd 2";
    let finding = |file: &netconf::ConfFile| {
        Finding::new(Id::VersionUnspoken, &file.path, &cause, remedy).error_if(is_certain)
    };
    too_new.map(finding).collect()
}

/// Finds files that are searched before an entry: in an earlier bin dir, or in multus's `binDir`.
pub fn hidden_entries(node: &Node) -> Vec<Finding> {
    let bin_dirs = node.runtime.as_ref().map_or(&[][..], |runtime| &runtime.bin_dirs);
    let in_bin_dir = |file: &Path| bin_dirs.iter().any(|dir| file.parent() == Some(dir));
    let hidden = node.needs_in_use().filter_map(|(_, need)| {
        let entry = node.dir().join(&need.plugin);
        let file = need.elsewhere.as_ref().filter(|_| need.hidden && entry.exists())?;
        let (searcher, setting) = if in_bin_dir(file) {
            (
                "the runtime searches this bin dir",
                "list the stable directory first in its bin dirs".into(),
            )
        } else {
            (
                "multus searches its binDir",
                format!("set multus's \"binDir\" to {}", node.dir().display()),
            )
        };
        let cause = format!("{searcher} first, so pods run this file and not {}", entry.display());
        Some(Finding::new(Id::EntryHidden, file, cause, format!("remove this file, or {setting}")))
    });
    hidden.collect()
}

/// Finds plugins that an installer put in one of k3s's releases, and that the stable directory lacks.
pub fn stranded_add_ons(node: &Node) -> Vec<Finding> {
    let (Some(k3s), Ok(contents)) = (node.store.k3s(), &node.contents) else { return Vec::new() };
    let is_wanted = |name: &str| {
        let removal = format!("remove {name}");
        (catalog::get(name).is_some() || node.needs().any(|(_, need)| need.plugin == name))
            && !contents.state.log.iter().any(|event| event.command == removal)
    };
    let (mut findings, mut seen) = (Vec::new(), BTreeSet::new());
    for bin in k3s.release_bins().iter().filter(|_| contents.state.is_managed()) {
        for name in k3s::add_ons(bin) {
            let is_served = contents.table.contains_key(&name) || node.dir().join(&name).exists();
            if is_served || !is_wanted(name.as_str()) || !seen.insert(name.clone()) {
                continue;
            }
            let dir = node.dir().display();
            let cause = format!("{name} is in the directory of one k3s release, and not in {dir}");
            let remedy = format!(
                "run `cni-shim install`, which rescues it, and point its installer at {dir}"
            );
            findings.push(Finding::new(Id::AddOnStranded, &bin.join(&name), cause, remedy));
        }
    }
    findings
}
