//! The counters. They live in the store, so they outlast every process. Only root can read them.

use super::Page;
use crate::heal::Totals;
use crate::trace::{BOUNDS_MS, Ending, Latencies, Ledger};

pub fn describe_pods<'a>(
    page: &mut Page,
    mut ledger: Ledger,
    plugins: impl Iterator<Item = &'a str>,
) {
    page.counter("pod_setups_total", "Attempts to set up a pod's network, by how they ended.");
    let names =
        [(Ending::Started, "started"), (Ending::FellBack, "fell-back"), (Ending::Failed, "failed")];
    for (ending, name) in names {
        page.sample(&[("outcome", name)], ledger.counts.setups.get(&ending).unwrap_or(&0));
    }
    page.counter("call_failures_total", "Calls that failed for a pod, by the plugin at fault.");
    // Prometheus sees no increase in a counter that it first meets above zero.
    for plugin in plugins {
        for verb in ["ADD", "DEL"] {
            ledger.counts.failures.entry(plugin, verb);
        }
    }
    for (plugin, verb, count) in ledger.counts.failures.iter() {
        page.sample(&[("plugin", plugin), ("verb", verb)], count);
    }
}

pub fn describe_calls(page: &mut Page, latencies: &Latencies) {
    page.histogram("call_duration_seconds", "How long traced calls took, with their delegates.");
    for (plugin, verb, histogram) in latencies.iter() {
        let labels = [("plugin", plugin), ("verb", verb)];
        let bounds = BOUNDS_MS.map(|bound| (bound as f64 / 1e3).to_string());
        let buckets = bounds.iter().map(String::as_str).zip(histogram.within);
        for (bound, count) in buckets.chain([("+Inf", histogram.count)]) {
            page.part("_bucket", &[labels[0], labels[1], ("le", bound)], count);
        }
        page.part("_sum", &labels, histogram.sum_us as f64 / 1e6);
        page.part("_count", &labels, histogram.count);
    }
}

pub fn describe_healing(page: &mut Page, totals: &Totals) {
    page.counter("heal_runs_total", "Runs of heal.");
    page.sample(&[], totals.runs);
    if let Some(succeeded) = totals.succeeded() {
        page.gauge("heal_succeeded", "Whether the last run of heal left all well.");
        page.sample(&[], u8::from(succeeded));
    }
    page.counter("heal_repairs_total", "Repairs that heal made or failed to make, by kind.");
    let mut repairs = totals.repairs.clone();
    for common in ["stable-directory", "dead-pod", "lost-rules"] {
        repairs.entry(common.into()).or_default();
    }
    for (kind, counts) in &repairs {
        for (outcome, count) in ["done", "failed"].iter().zip(counts) {
            page.sample(&[("kind", kind), ("outcome", outcome)], count);
        }
    }
}
