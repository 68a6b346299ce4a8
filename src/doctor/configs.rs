//! Can the runtime load the network configurations, and do plugins find their own files?

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Finding, Id, Node, Place};
use crate::catalog::{self, Delegates, Ranges};
use crate::netconf::flannel::{self, SubnetEnv};
use crate::netconf::{ConfFile, Fields, Need, Unchecked, json};
use crate::node::input;

pub fn check(node: &Node) -> Vec<Finding> {
    let Some(conf_dir) = &node.conf_dir else { return Vec::new() };
    let mut findings = Vec::from_iter(node.files.iter().filter_map(invalid));
    // A runtime configuration that could not be read may name another directory.
    let is_certain = node.runtime.iter().all(|runtime| runtime.unreadable.is_empty());
    if is_certain && !node.files.iter().any(|file| file.chosen && !file.is_handlers) {
        let provide = "start the network provider, which writes one, or name the right directory \
                       with --conf-dir";
        let finding = |cause: &str, remedy| Finding::new(Id::ConfigNone, conf_dir, cause, remedy);
        findings.push(match conf_dir.read_dir() {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                finding("no configurations were checked: permission denied", "run doctor as root")
            }
            Err(error) => finding(&format!("it cannot be listed: {error}"), provide).error(),
            Ok(_) => finding(
                "it has no .conflist, .conf or .json file that the runtime can use",
                provide,
            )
            .error(),
        });
    }
    findings
}

/// A warning, if `error` is about cni-shim's own limits and proves no fault.
pub fn unchecked(place: impl Into<Place>, error: &anyhow::Error) -> Option<Finding> {
    let cause = format!("it was not checked: {}", error.downcast_ref::<Unchecked>()?);
    Some(Finding::new(
        Id::ConfigInvalid,
        place,
        cause,
        "simplify it, or check it by starting a pod",
    ))
}

fn invalid(file: &ConfFile) -> Option<Finding> {
    let error = file.network.as_ref().err().or(file.broken_delegate.as_ref());
    if let Some(finding) = error.and_then(|error| unchecked(&file.path, error)) {
        return Some(finding);
    }
    let cause = match (&file.network, &file.broken_delegate) {
        (Err(error), _) if is_denied(error) => {
            let cause = "it was not checked: permission denied";
            return Some(Finding::new(Id::ConfigInvalid, &file.path, cause, "run doctor as root"));
        }
        (Err(error), _) if file.chosen => {
            format!("the runtime will reject this file, and then loads no other: {error:#}")
        }
        (Err(error), _) => {
            format!("pods do not use this file, and the runtime would reject it: {error:#}")
        }
        (Ok(_), Some(error)) => format!("its delegates cannot be run: {error:#}"),
        (Ok(network), None) => bad_name(&network.name)?,
    };
    let remedy = "correct the file, or move it out of the directory";
    Some(Finding::new(Id::ConfigInvalid, &file.path, cause, remedy).error_if(file.chosen))
}

pub fn bad_name(name: &str) -> Option<String> {
    (!cni_shim_cni::is_identifier(name)).then(|| {
        format!(
            "the network's \"name\" is {name:?}; it must be a letter or digit, then those, `_`, \
             `.` or `-`"
        )
    })
}

/// What doctor may not read, root may: that is no proof of a fault.
fn is_denied(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|io| io.kind() == ErrorKind::PermissionDenied)
}

pub fn plugin_files(node: &Node) -> Vec<Finding> {
    let needs = node.needs_in_use().filter(|_| node.is_real());
    needs.filter_map(|(place, need)| own_files(node, place, need)).collect()
}

/// Whether a plugin lacks a file that its daemon or its installer writes.
pub fn own_files(node: &Node, place: Place, need: &Need) -> Option<Finding> {
    match catalog::get(&need.plugin)? {
        known if known.delegates == Delegates::Flannel => subnet_file(&need.config),
        known if known.ranges == Some(Ranges::Whereabouts) => {
            whereabouts(node, place, &need.config)
        }
        _ => None,
    }
}

fn subnet_file(config: &Value) -> Option<Finding> {
    let file = flannel::subnet_file(config);
    let error: anyhow::Error = SubnetEnv::read(file).err()?.into();
    let cause = format!("flannel cannot use its subnet file: {error:#}");
    let remedy = "flannel's daemon (on k3s, k3s itself) writes it: read its log, and restart it";
    Some(Finding::new(Id::FlannelSubnetFile, file, cause, remedy).error_if(!is_denied(&error)))
}

fn whereabouts(node: &Node, place: Place, config: &Value) -> Option<Finding> {
    let error = whereabouts_kubeconfig(config.field("ipam")).err()?;
    let conf_dir = node.conf_dir.as_deref().unwrap_or(Path::new("/etc/cni/net.d"));
    let remedy = format!(
        "check that whereabouts' pod has written {0}, and in \"ipam\" set \
         \"configuration_path\": \"{0}/whereabouts.conf\" and \
         \"kubernetes\": {{\"kubeconfig\": \"{0}/whereabouts.kubeconfig\"}}",
        conf_dir.join("whereabouts.d").display()
    );
    let finding = Finding::new(Id::WhereaboutsPaths, place, format!("{error:#}"), remedy);
    Some(finding.error_if(!is_denied(&error)))
}

/// The file whose values whereabouts takes for those that `ipam` lacks.
pub fn whereabouts_defaults(ipam: &Value) -> Result<Value> {
    const DEFAULTS: [&str; 3] = [
        "/etc/kubernetes/cni/net.d/whereabouts.d/whereabouts.conf",
        "/etc/cni/net.d/whereabouts.d/whereabouts.conf",
        "/host/etc/cni/net.d/whereabouts.d/whereabouts.conf",
    ];
    let named = ipam.text("configuration_path");
    let file = named.into_iter().chain(DEFAULTS).map(Path::new).find(|file| may_exist(file));
    let file = file.with_context(|| {
        format!("whereabouts looks for {}, which does not exist", named.unwrap_or(DEFAULTS[1]))
    })?;
    let read = || json::parse(&input::read(file)?);
    read().with_context(|| format!("whereabouts cannot use {}", file.display()))
}

pub fn whereabouts_kubeconfig(ipam: &Value) -> Result<PathBuf> {
    let defaults = whereabouts_defaults(ipam)?;
    let kubeconfig =
        [ipam, &defaults].into_iter().find_map(|from| from.field("kubernetes").text("kubeconfig"));
    let kubeconfig = kubeconfig.context("whereabouts is given no kubeconfig")?;
    ensure!(
        may_exist(Path::new(kubeconfig)),
        "whereabouts' kubeconfig {kubeconfig} does not exist"
    );
    Ok(kubeconfig.into())
}

fn may_exist(file: &Path) -> bool {
    file.try_exists().unwrap_or(true)
}
