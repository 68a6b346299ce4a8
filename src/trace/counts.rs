//! Running totals of pods and calls, for the metrics.

use std::collections::{BTreeMap, BTreeSet};

use cni_shim_entry::text::hash;
use serde::{Deserialize, Serialize};

use super::{Cause, Ending, Span};

/// The upper bounds of a histogram's buckets.
pub const BOUNDS_MS: [u64; 11] = [5, 10, 25, 50, 100, 250, 500, 1000, 2500, 10_000, 60_000];
const VERBS: [&str; 6] = ["ADD", "DEL", "CHECK", "GC", "STATUS", "VERSION"];
/// The most plugins that are counted, so that the metrics' labels are bounded.
const PLUGINS_MAX: usize = 64;
/// Stands for the plugin of a failure that came before the first entry. No plugin has this name.
const NO_PLUGIN: &str = "(none)";

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Counts {
    pub setups: BTreeMap<Ending, u64>,
    pub failures: ByCall<u64>,
    /// A hash of each container that is among `setups`, for as long as it has a record.
    counted: BTreeSet<u32>,
}

pub type Latencies = ByCall<Histogram>;

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Histogram {
    /// For each of [`BOUNDS_MS`], the calls that took no longer.
    pub within: [u64; BOUNDS_MS.len()],
    pub count: u64,
    pub sum_us: u64,
}

/// A value for each plugin and verb.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct ByCall<T>(BTreeMap<String, BTreeMap<String, T>>);

impl<T: Default> ByCall<T> {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str, &T)> {
        self.0.iter().flat_map(|(plugin, verbs)| {
            verbs.iter().map(move |(verb, value)| (plugin.as_str(), verb.as_str(), value))
        })
    }

    pub fn entry(&mut self, plugin: &str, verb: &str) -> Option<&mut T> {
        let has_room = self.0.len() < PLUGINS_MAX || self.0.contains_key(plugin);
        (has_room && VERBS.contains(&verb))
            .then(|| self.0.entry(plugin.into()).or_default().entry(verb.into()).or_default())
    }
}

impl Counts {
    pub fn has(&self, container: &str) -> bool {
        self.counted.contains(&key(container))
    }

    /// Each container counts once.
    pub fn add_setup(&mut self, container: &str, ending: Ending) {
        if self.counted.insert(key(container)) {
            add(self.setups.entry(ending).or_default(), 1);
        }
    }

    pub fn add_failure(&mut self, cause: &Cause) {
        let plugin = cause.plugin.as_ref().map_or(NO_PLUGIN, |it| it.as_str());
        self.failures.entry(plugin, &cause.verb).into_iter().for_each(|count| add(count, 1));
    }

    /// Forgets all other containers. The totals stay.
    pub fn keep_only(&mut self, containers: &BTreeSet<&str>) {
        self.counted =
            containers.iter().map(|it| key(it)).filter(|it| self.counted.contains(it)).collect();
    }
}

impl Latencies {
    /// A call that has not ended is left out.
    pub fn add(&mut self, span: &Span) {
        let Some(time_us) = span.duration_us else { return };
        let Some(histogram) = self.entry(span.plugin.as_str(), &span.verb) else { return };
        for (count, bound) in histogram.within.iter_mut().zip(BOUNDS_MS) {
            add(count, u64::from(time_us <= bound * 1000));
        }
        add(&mut histogram.count, 1);
        add(&mut histogram.sum_us, time_us);
    }
}

fn key(container: &str) -> u32 {
    hash(0, container.as_bytes()) as u32
}

fn add(total: &mut u64, more: u64) {
    *total = total.saturating_add(more);
}
