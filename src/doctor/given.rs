//! The files of `doctor FILE...`: NetworkAttachmentDefinitions, or network configurations.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::facts::Given;
use super::finding::Place;
use super::{Finding, Id, Node, configs};
use crate::catalog::{self, Delegates};
use crate::netconf::given::{self, DEFINITION};
use crate::netconf::{Caller, Need, Network, Unchecked};

pub fn check(node: &Node) -> Vec<Finding> {
    let mut findings = Vec::from_iter(node.given.iter().filter_map(|given| given.fault.clone()));
    if let Some(given) = node.given.iter().find(|given| given.place.definition.is_some())
        && let Some(chosen) = node.files.iter().find(|file| file.chosen && !file.needs.is_empty())
        && multus(node).is_none()
    {
        findings.push(Finding::new(
            Id::MultusAbsent,
            &chosen.path,
            format!(
                "pods use this file, which does not run multus, so they ignore definitions such \
                 as {}",
                given.place
            ),
            "install multus so that its configuration is in this directory, and sorts first",
        ));
    }
    findings
}

fn multus(node: &Node) -> Option<&Need> {
    let is_multus =
        |name| catalog::get(name).is_some_and(|known| known.delegates == Delegates::Multus);
    node.files.iter().flat_map(|file| &file.needs).find(|need| need.wins && is_multus(&need.plugin))
}

/// Reads `path`, or stdin for `-`.
pub fn read(path: &Path, node: &Node) -> Vec<Given> {
    let runtime = Caller::new(path, true, node.dir(), &node.bin_dirs(), node.conf_dir.as_deref());
    let multus =
        runtime.clone().through_multus(multus(node).map_or(&Value::Null, |need| &need.config));
    let check = |given::Given { definition, network }| {
        let (caller, reader) =
            if definition.is_some() { (&multus, "multus") } else { (&runtime, "the runtime") };
        follow(Place { definition, ..path.into() }, network, caller, reader)
    };
    match given::read(path, node.runtime.as_ref().map(|runtime| runtime.kind)) {
        Ok(networks) => networks.into_iter().map(check).collect(),
        Err(error) => {
            let remedy = format!(
                "give doctor {DEFINITION}s in YAML or JSON, as kubectl takes or prints them, or a \
                 network configuration"
            );
            let fault = Finding::new(Id::FileUnusable, path, format!("{error:#}"), remedy).error();
            vec![Given { place: path.into(), needs: Vec::new(), fault: Some(fault) }]
        }
    }
}

fn follow(place: Place, network: Result<Network>, caller: &Caller, reader: &str) -> Given {
    let mut needs = Vec::new();
    let followed =
        network.and_then(|network| caller.network(&network, &mut needs).map(|()| network));
    let cause = match followed {
        Ok(network) => configs::bad_name(&network.name),
        Err(error) if error.is::<Unchecked>() => {
            return Given { fault: configs::unchecked(place.clone(), &error), place, needs };
        }
        Err(error) => Some(format!("{reader} will reject it: {error:#}")),
    };
    let fault = cause
        .map(|cause| Finding::new(Id::ConfigInvalid, place.clone(), cause, "correct it").error());
    Given { place, needs, fault }
}
