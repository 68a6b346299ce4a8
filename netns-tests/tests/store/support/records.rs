//! Makes time pass, by rewriting records as `docs/format.md` describes them.

use std::fs::{self, File};
use std::time::{SystemTime, UNIX_EPOCH};

use cni_shim_lab::files;
use cni_shim_lab::records::{self, line};

use super::Scene;

/// Longer than a record outlives its DEL.
pub const EXPIRY: i64 = 301;

impl Scene {
    /// The containers that have records.
    pub fn recorded(&self) -> Vec<String> {
        files::names(self.store("attachments"))
    }

    /// Moves all that a container did `seconds` into the past.
    pub fn age(&self, container: &str, seconds: i64) {
        records::age(&self.store("attachments").join(container), seconds);
    }

    /// Writes the record of a live pod with no netns, added `seconds` ago. The tally does not count it.
    pub fn plant_record(&self, container: &str, generation: u64, seconds: i64) {
        let fields = format!("eth0 {generation} {} - served - -", now() - seconds);
        fs::write(self.store("attachments").join(container), line(records::WIDTH, &fields))
            .unwrap();
    }

    pub fn set_tally(&self, count: u64) {
        let tally = File::options().write(true).open(self.store("tally")).unwrap();
        tally.set_len(count).unwrap();
    }
}

fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs().cast_signed()
}
