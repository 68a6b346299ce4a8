//! A node's metrics, for `idle --metrics` and node_exporter.

mod counters;
mod page;

use std::collections::BTreeMap;

pub use self::page::Page;
use crate::doctor::{Diagnosis, Id};
use crate::heal::Totals;
use crate::names::Digest;
use crate::status::{Entry, Status};
use crate::store::Store;
use crate::trace::{self, Ledger};

/// Stands for the bundle of a file that an installer wrote over an entry. No bundle has this name.
const FOREIGN: &str = "(foreign)";
const UNKNOWN: &str = "unknown";

/// Without `status`, which a damaged store cannot give, the findings are all that there is.
pub fn render(store: &Store, diagnosis: &Diagnosis, status: Option<&Status>) -> String {
    let mut page = Page::default();
    page.gauge("info", "The version of cni-shim, and its stable directory.");
    page.sample(&[("version", env!("CARGO_PKG_VERSION")), ("dir", &diagnosis.dir)], 1);

    page.gauge("findings", "Findings of doctor, by severity. An error stops pods.");
    page.sample(&[("severity", "error")], diagnosis.errors);
    page.sample(&[("severity", "warning")], diagnosis.warnings);
    page.gauge("findings_by_id", "Findings of doctor, by ID.");
    for &id in Id::ALL {
        page.sample(
            &[("id", id.as_str())],
            diagnosis.findings.iter().filter(|it| it.id == id).count(),
        );
    }

    page.gauge("pods_stuck", "Whether the finding pods-failing is an error.");
    page.sample(&[], u8::from(diagnosis.has_error(Id::PodsFailing)));

    let Some(status) = status else { return page.into_text() };
    page.gauge("generation", "The active generation, or 0 before the first.");
    page.sample(&[], status.generation.map_or(0, |generation| generation.0));
    describe_plugins(&mut page, status);
    describe_standings(&mut page, status);
    page.gauge("held", "Whether a command on the node has moved it off its declaration.");
    page.sample(&[], u8::from(status.declaration.as_ref().is_some_and(|it| !it.held.is_empty())));
    if status.attachments.live.is_some() {
        page.gauge("attachments", "Live attachments, by the generation that they hold.");
        let mut counts = status.attachments.by_generation.clone();
        if let Some(active) = status.generation {
            counts.entry(active).or_default();
        }
        for (generation, count) in counts {
            page.sample(&[("generation", &generation.to_string())], count);
        }
        page.gauge(
            "outdated_pods",
            "Running pods that were set up with another build than the active one.",
        );
        let mut counts = BTreeMap::from_iter(status.plugins.iter().map(|it| (it.name.clone(), 0)));
        diagnosis
            .outdated_builds()
            .into_iter()
            .for_each(|name| *counts.entry(name).or_default() += 1);
        counts.iter().for_each(|(name, count)| page.sample(&[("plugin", name.as_str())], count));
    }

    let plugins = status.plugins.iter().map(|it| it.name.as_str());
    if let Ok(ledger) = Ledger::read(store) {
        counters::describe_pods(&mut page, ledger, plugins);
    }
    trace::latencies(store).iter().for_each(|it| counters::describe_calls(&mut page, it));
    Totals::read(store).iter().for_each(|it| counters::describe_healing(&mut page, it));
    page.into_text()
}

fn describe_standings(page: &mut Page, status: &Status) {
    page.gauge(
        "build_standing",
        "Each active build, and each rejected one that is still on offer.",
    );
    for plugin in &status.plugins {
        let rejected = plugin.rejected.iter().map(|it| (&it.sha256, "rejected"));
        for (digest, standing) in rejected.chain([(&plugin.sha256, plugin.standing.as_str())]) {
            let labels = [
                ("plugin", plugin.name.as_str()),
                ("sha256", digest.as_str()),
                ("standing", standing),
            ];
            page.sample(&labels, 1);
        }
    }
}

/// Describes the file that a runtime would run for each name, even if the table names another.
fn describe_plugins(page: &mut Page, status: &Status) {
    let served = Vec::from_iter(status.plugins.iter().filter(|it| it.entry != Entry::Missing));
    page.gauge("plugin_info", "The bundle that serves each name in the active table.");
    for plugin in &served {
        let (bundle, version) = match &plugin.overwritten_by {
            Some(file) if file.sha256.as_ref() != Some(&plugin.sha256) => {
                (FOREIGN, file.version.as_deref().unwrap_or(UNKNOWN))
            }
            _ => (plugin.bundle.name(), plugin.bundle.version()),
        };
        page.sample(
            &[("plugin", plugin.name.as_str()), ("bundle", bundle), ("version", version)],
            1,
        );
    }
    page.gauge(
        "build_info",
        "The version in the banner, and the SHA-256, of what serves each name.",
    );
    for plugin in &served {
        let (version, sha256) = match &plugin.overwritten_by {
            Some(file) => (&file.version, file.sha256.as_ref()),
            None => (&plugin.version, Some(&plugin.sha256)),
        };
        let labels = [
            ("plugin", plugin.name.as_str()),
            ("version", version.as_deref().unwrap_or(UNKNOWN)),
            ("sha256", sha256.map_or(UNKNOWN, Digest::as_str)),
        ];
        page.sample(&labels, 1);
    }
}
