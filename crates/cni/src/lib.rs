//! The CNI protocol, as both cni-shim and the native plugins speak it.

pub mod call;
pub mod caller;
mod error;
pub mod flannel;
pub mod footprint;
pub mod host_local;
pub mod json;
mod outcome;
#[cfg(test)]
mod properties;
#[cfg(test)]
mod tests;
mod version;

use std::path::{Path, PathBuf};

pub use call::{
    Attachment, Call, GcList, INTERFACE_NAME_RULE, ValidAttachments, is_identifier,
    is_interface_name,
};
pub use error::{Code, Context, Error, Result, finish_all};
pub use outcome::{Dns, Interface, IpConfig, Outcome, Route, parse_cidr};
pub use version::Version;

/// The key with which `cni-shim heal` asks the native bridge to make a pod's masquerade again,
/// in place of a CHECK. Any other plugin ignores it.
pub const RESTORE_KEY: &str = "cni-shim/restore";

/// The file that a runtime would run as the plugin `name`: the first in the directories of
/// `CNI_PATH`, whether it is executable or not.
pub fn find_plugin(name: &str, cni_path: &[PathBuf]) -> Option<PathBuf> {
    let dirs = cni_path.iter().filter(|dir| *dir != Path::new("") && !name.contains('/'));
    dirs.map(|dir| dir.join(name)).find(|path| path.is_file())
}
