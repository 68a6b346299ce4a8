//! The CNI protocol: everything between the process boundary and a [`Plugin`].

mod delegate;
mod serve;

pub use cni_shim_cni::*;
pub use delegate::Delegate;
pub use serve::{Verb, explain, serve, warn};

use serde_json::Value;

/// One plugin. The environment, the network name and the version have been checked by the time
/// any verb is called.
pub trait Plugin {
    fn name(&self) -> &'static str;

    fn oldest_version(&self) -> Version {
        Version::V0_1_0
    }

    /// Fails with [`Error::unsupported`] if `config` uses an option that is not implemented.
    ///
    /// Runs before every ADD, and for `--check-config`. It looks at nothing but `config`.
    fn refuse_unsupported(&self, _config: &Value) -> Result<()> {
        Ok(())
    }

    /// Fails with code 2 if some pods of `config` could not be served on this node.
    ///
    /// Runs for `--check-config` alone. ADD fails only for a pod that needs what the kernel lacks.
    fn refuse_node(&self, _config: &Value) -> Result<()> {
        Ok(())
    }

    /// Sets the attachment up, or fails and leaves nothing of it.
    fn add(&self, call: &Call, attachment: &Attachment) -> Result<Outcome>;

    fn check(&self, call: &Call, attachment: &Attachment) -> Result<()>;

    /// Removes the attachment, tolerating whatever is already missing.
    fn del(&self, call: &Call, attachment: &Attachment) -> Result<()>;

    /// Removes what this network holds for attachments other than the `valid` ones.
    fn gc(&self, _call: &Call, _valid: &ValidAttachments) -> Result<()> {
        Ok(())
    }

    /// The bridge that this plugin joins every pod of the network to, if it knows of one.
    fn bridge_of(&self, _call: &Call) -> Option<String> {
        None
    }

    fn status(&self, _call: &Call) -> Result<()> {
        Ok(())
    }
}
