//! `cni-shim doctor`: silent on a healthy node, and naming each fault that is planted on one.

use std::collections::BTreeSet;
use std::process::ExitCode;

use cni_shim_lab::Test;

mod configs;
mod fault;
mod firewall;
mod forwarding;
mod given;
mod healthy;
mod host;
mod hostports;
mod links;
mod outage;
mod outcomes;
mod output;
mod pods;
mod providers;
mod real;
mod runtime;
mod store;

fn main() -> ExitCode {
    let planted = faults().map(fault::Fault::into_test).collect();
    let complete = vec![Test::new(every_finding_in_the_manual_is_planted)];
    cni_shim_lab::run([
        complete,
        planted,
        outages().map(|outage| outage.test).collect(),
        healthy::tests(),
        real::tests(),
        hostports::tests(),
        output::tests(),
    ])
}

fn faults() -> impl Iterator<Item = fault::Fault> {
    [
        store::faults(),
        runtime::faults(),
        configs::faults(),
        given::faults(),
        host::faults(),
        hostports::faults(),
        providers::faults(),
    ]
    .into_iter()
    .flatten()
}

fn outages() -> impl Iterator<Item = outage::Outage> {
    [
        forwarding::all(),
        firewall::all(),
        links::all(),
        providers::all(),
        pods::all(),
        outcomes::all(),
    ]
    .into_iter()
    .flatten()
}

/// A unit test of doctor holds the manual to the code.
fn every_finding_in_the_manual_is_planted() {
    let page = include_str!("../../../docs/findings.md");
    let (_, table) = page.split_once("\n## Findings\n").unwrap();
    let listed = table.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next());
    let planted = faults().filter_map(|fault| fault.id()).chain(outages().map(|outage| outage.id));
    assert_eq!(BTreeSet::from_iter(listed), planted.collect());
}
