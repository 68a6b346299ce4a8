//! `idle --heal-every`: runs `heal` once in each period, and logs what it did.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::runner::Runner;

const DONE: &str = "done";

pub struct Healer {
    period: Duration,
    /// When `heal` is to run next.
    pub due: Instant,
    /// What the last run found, so that a fault which stays is logged once.
    last_items: Vec<Item>,
}

/// What is used of `heal --json`.
#[derive(Deserialize)]
struct Report {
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
        Self { period, due: Instant::now(), last_items: Vec::new() }
    }

    /// Runs `heal`, and returns whether it repaired anything.
    pub fn heal(&mut self, runner: &mut Runner, say: fn(&str)) -> Result<bool> {
        self.due = Instant::now() + self.period;
        let stdout = runner.run(&["heal", "--json"])?.stdout;
        let report: Report = serde_json::from_str(&stdout).ok().context("heal failed")?;
        for item in &report.items {
            let Item { kind, outcome, pod, what, why } = item;
            if outcome == DONE || !self.last_items.contains(item) {
                let pod = pod.as_ref().map(|pod| format!(" {pod}")).unwrap_or_default();
                say(&format!("heal: {outcome}: {kind}{pod}: {what} ({why})"));
            }
        }
        self.last_items = report.items;
        Ok(self.last_items.iter().any(|item| item.outcome == DONE))
    }
}
