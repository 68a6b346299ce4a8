//! flannel's configuration, and the one that it derives for its delegate.

mod subnet;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value, json};

pub use self::subnet::SubnetEnv;
use crate::{Call, Context, Error, Result, Route, json};

pub const DEFAULT_SUBNET_FILE: &str = "/run/flannel/subnet.env";

/// Where configurations are saved. DEL needs no other key, so a mistake in one cannot fail it.
pub fn data_dir(call: &Call) -> Result<PathBuf> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Keys {
        data_dir: Option<PathBuf>,
    }
    Ok(call.decode::<Keys>()?.data_dir.unwrap_or_else(|| "/var/lib/cni/flannel".into()))
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Config {
    subnet_file: Option<PathBuf>,
    cni_version: Option<String>,
    delegate: Map<String, Value>,
    ipam: Map<String, Value>,
    runtime_config: Option<Map<String, Value>>,
}

impl Config {
    pub fn subnet_env(&self) -> Result<SubnetEnv> {
        let path = self.subnet_file.as_deref().unwrap_or(Path::new(DEFAULT_SUBNET_FILE));
        SubnetEnv::read(path).cannot(format_args!("use {path:?}")).map_err(|error| {
            error.details("flannel writes it once it runs on this node; see its log")
        })
    }

    /// With no `env`, this is as much as can be known before flannel's daemon has run.
    pub fn for_delegate(&self, network: &str, env: Option<&SubnetEnv>) -> Result<Value> {
        let mut keys = self.delegate.clone();
        if let Some(key) = ["name", "ipam"].into_iter().find(|key| keys.contains_key(*key)) {
            return Err(Error::new(format!("delegate must not have {key:?}, which flannel sets")));
        }
        let plugin = keys.entry("type").or_insert("bridge".into());
        let plugin = plugin.as_str().ok_or_else(|| Error::new("delegate.type must be a string"))?;
        if plugin == "bridge" {
            keys.entry("isGateway").or_insert(true.into());
        }
        // Masquerading is the delegate's job only where it is not the daemon's.
        keys.entry("ipMasq").or_insert(env.is_none_or(|env| !env.ip_masq).into());
        if let Some(env) = env {
            keys.entry("mtu").or_insert(env.mtu.into());
        }

        let mut config = Value::Object(keys);
        config["name"] = network.into();
        config["ipam"] = self.ipam_for_delegate(env)?;
        if let Some(version) = &self.cni_version {
            config["cniVersion"] = version.as_str().into();
        }
        if let Some(runtime_config) = &self.runtime_config {
            config["runtimeConfig"] = runtime_config.clone().into();
        }
        Ok(config)
    }

    fn ipam_for_delegate(&self, env: Option<&SubnetEnv>) -> Result<Value> {
        let mut keys = self.ipam.clone();
        keys.entry("type").or_insert("host-local".into());
        keys.remove("ranges");
        let mut ipam = Value::Object(keys);
        let Some(env) = env else { return Ok(ipam) };
        let mut routes = json::decode::<Option<Vec<Route>>>(&ipam["routes"])?.unwrap_or_default();
        routes.extend(env.networks.iter().map(|network| Route::new(*network, None)));
        ipam["routes"] = json!(routes);
        ipam["ranges"] = env.subnets.iter().map(|subnet| json!([{ "subnet": subnet }])).collect();
        Ok(ipam)
    }
}
