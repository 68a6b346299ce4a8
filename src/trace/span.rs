//! What is recorded of one call.

use serde::{Deserialize, Serialize};

use crate::names::{BundleId, Digest, PluginName};

/// One traced call. Configurations and results can hold secrets, so neither is in it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Span {
    /// Microseconds since 1970.
    pub start_us: u64,
    /// Like the exit status, absent while the call runs, and for good if its caller killed it.
    pub duration_us: Option<u64>,
    pub verb: String,
    pub plugin: PluginName,
    pub bundle: Option<BundleId>,
    pub sha256: Option<Digest>,
    pub pod: Option<String>,
    pub container: String,
    pub interface: String,
    /// As a shell gives it: 128 and the number for a signal.
    pub exit_status: Option<i32>,
    /// The `msg` and `details` of the plugin's error.
    pub error: Option<String>,
    /// The same with no value from the configuration. Absent if it only passes a delegate's on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub public_error: Option<String>,
    /// The plugin's process, and the one that called it.
    pub pid: u32,
    pub caller_pid: u32,
}

impl Span {
    pub(super) fn has_failed(&self) -> bool {
        self.exit_status.is_some_and(|status| status != 0)
    }

    /// Whether `other`, a call for the same container, is a delegate of this one that has failed.
    pub(super) fn passes_on(&self, other: &Self) -> bool {
        other.has_failed() && other.start_us > self.start_us && other.caller_pid != self.caller_pid
    }
}
