//! The configuration that flannel hands to its delegate.

use std::path::Path;

use anyhow::Result;
pub use cni_shim_cni::flannel::SubnetEnv;
use cni_shim_cni::flannel::{Config, DEFAULT_SUBNET_FILE};
use serde_json::Value;

use super::json::Fields;

pub fn subnet_file(config: &Value) -> &Path {
    Path::new(config.text("subnetFile").unwrap_or(DEFAULT_SUBNET_FILE))
}

/// Without a usable subnet file, the values that come from it are left out.
pub fn delegate(config: &Value) -> Result<Value> {
    let env = SubnetEnv::read(subnet_file(config)).ok();
    let flannel: Config = cni_shim_cni::json::decode(config)?;
    Ok(flannel.for_delegate(config.text("name").unwrap_or_default(), env.as_ref())?)
}
