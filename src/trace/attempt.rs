//! One try at setting a pod up, and how it ended.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::names::{Generation, PluginName, Time};

/// kubelet gives each a new container.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Attempt {
    pub container: String,
    pub pod: String,
    pub began_us: u64,
    pub generation: Generation,
    /// It got other builds than the active ones.
    pub is_steered: bool,
    /// Those for which the runtime itself has called.
    pub interfaces: BTreeSet<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Outcome {
    pub container: String,
    pub pod: String,
    pub time_us: u64,
    /// The one that was active.
    pub generation: Generation,
    pub result: Ending,
    /// The unproven builds that a failure speaks against.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unproven: BTreeSet<PluginName>,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    Started,
    /// It started, but not on the active builds.
    FellBack,
    Failed,
}

impl Attempt {
    pub fn into_start(self, generation: Generation, time_us: u64) -> Outcome {
        let result = Ending::of_start(self.is_steered);
        let Self { container, pod, .. } = self;
        Outcome { container, pod, time_us, generation, result, unproven: BTreeSet::new() }
    }
}

impl Ending {
    pub fn of_start(is_steered: bool) -> Self {
        if is_steered { Self::FellBack } else { Self::Started }
    }
}

impl Outcome {
    pub fn has_failed(&self) -> bool {
        self.result == Ending::Failed
    }

    pub fn time(&self) -> Time {
        Time(self.time_us / 1_000_000)
    }
}
