//! `idle --heal-every`: runs `heal` once in each period, logs what it did, and counts that.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::runner::Runner;
use crate::doctor::prometheus::Page;

const DONE: &str = "done";
/// The outcomes that are counted.
const OUTCOMES: [&str; 2] = [DONE, "failed"];

pub struct Healer {
    period: Duration,
    /// When `heal` is to run next.
    pub due: Instant,
    runs: u64,
    /// Whether the last run left all well.
    succeeded: bool,
    /// By kind, the repairs that were made and those that failed.
    repairs: BTreeMap<String, [u64; 2]>,
    /// What the last run found, so that a fault which stays is logged once.
    last_items: Vec<Item>,
}

/// What is used of `heal --json`.
#[derive(Deserialize)]
struct Report {
    healthy: bool,
    items: Vec<Item>,
}

#[derive(Deserialize, PartialEq)]
struct Item {
    kind: String,
    outcome: String,
    pod: Option<String>,
    what: String,
    why: String,
}

impl Healer {
    pub fn new(period: Duration) -> Self {
        let (repairs, last_items) = Default::default();
        Self { period, due: Instant::now(), runs: 0, succeeded: false, repairs, last_items }
    }

    /// Runs `heal`, and returns whether it repaired anything.
    pub fn heal(&mut self, runner: &mut Runner, say: fn(&str)) -> Result<bool> {
        self.due = Instant::now() + self.period;
        (self.runs, self.succeeded) = (self.runs + 1, false);
        let stdout = runner.run(&["heal", "--json"])?.stdout;
        let report: Report = serde_json::from_str(&stdout).ok().context("heal failed")?;
        for item in &report.items {
            let Item { kind, outcome, pod, what, why } = item;
            if let Some(index) = OUTCOMES.iter().position(|counted| counted == outcome) {
                self.repairs.entry(kind.clone()).or_default()[index] += 1;
            }
            if outcome == DONE || !self.last_items.contains(item) {
                let pod = pod.as_ref().map(|pod| format!(" {pod}")).unwrap_or_default();
                say(&format!("heal: {outcome}: {kind}{pod}: {what} ({why})"));
            }
        }
        (self.succeeded, self.last_items) = (report.healthy, report.items);
        Ok(self.last_items.iter().any(|item| item.outcome == DONE))
    }

    pub fn describe(&self, page: &mut Page) {
        page.counter("heal_runs_total", "Runs of heal.");
        page.sample(&[], self.runs);
        if self.runs > 0 {
            page.gauge("heal_succeeded", "Whether the last run of heal left all well.");
            page.sample(&[], u8::from(self.succeeded));
        }
        page.counter("heal_repairs_total", "Repairs that heal made or failed to make, by kind.");
        for (kind, counts) in &self.repairs {
            for (outcome, count) in OUTCOMES.iter().zip(counts) {
                page.sample(&[("kind", kind), ("outcome", outcome)], count);
            }
        }
    }
}
