//! What all runs of `heal` have done, whoever started them, for the metrics.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::report::{Outcome, Report};
use crate::store::{Store, disk};

const FILE: &str = "heal-totals";

#[derive(Default, Deserialize, Serialize)]
pub struct Totals {
    pub runs: u64,
    /// By kind, the repairs that were made and those that failed.
    pub repairs: BTreeMap<String, [u64; 2]>,
    /// Whether the last run that ended left all well.
    was_healthy: Option<bool>,
    /// The runs that have begun since. One may still be at work, but any more have crashed.
    unfinished: u64,
}

impl Totals {
    /// Only root can read them.
    pub fn read(store: &Store) -> Option<Self> {
        let file = match File::open(store.path(FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Some(Self::default()),
            file => file.ok()?,
        };
        file.lock_shared().ok()?;
        Some(Self::of(&file))
    }

    pub fn succeeded(&self) -> Option<bool> {
        if self.unfinished > 1 { Some(false) } else { self.was_healthy }
    }

    /// Counts a run. A failure to do so fails no repair.
    pub(super) fn count(store: &Store, run: impl FnOnce() -> Result<Report>) -> Result<Report> {
        let _ = Self::update(store, |totals| totals.unfinished += 1);
        let result = run();
        let _ = Self::update(store, |totals| {
            (totals.runs, totals.unfinished) = (totals.runs + 1, 0);
            totals.was_healthy = Some(result.as_ref().is_ok_and(|report| report.healthy));
            for item in result.iter().flat_map(|report| &report.items) {
                let index =
                    [Outcome::Done, Outcome::Failed].iter().position(|it| *it == item.outcome);
                let kind = serde_json::json!(item.kind);
                if let (Some(index), Some(kind)) = (index, kind.as_str()) {
                    totals.repairs.entry(kind.into()).or_default()[index] += 1;
                }
            }
        });
        result
    }

    /// A new or damaged file counts from zero.
    fn of(file: &File) -> Self {
        let text = std::io::read_to_string(file).unwrap_or_default();
        serde_json::from_str(&text).unwrap_or_default()
    }

    fn update(store: &Store, change: impl FnOnce(&mut Self)) -> Result<()> {
        let file = disk::open_or_create(&store.path(FILE), disk::PRIVATE_FILE)?;
        file.lock()?;
        let mut totals = Self::of(&file);
        change(&mut totals);
        // It is padded, so that it is written in place even on a full disk.
        Ok(file.write_all_at(format!("{:1024}", serde_json::to_string(&totals)?).as_bytes(), 0)?)
    }
}
