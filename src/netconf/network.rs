//! One network configuration, accepted and rejected as libcni does.

use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use cni_shim_cni::{Version, footprint, is_identifier};
use serde_json::{Value, json};

use super::budget::Budget;
use super::json::{self, Fields};
use crate::node::{Kind, input};

/// The network that containerd adds to every pod.
pub const LOOPBACK_NETWORK: &str = "cni-loopback";

#[derive(Clone, Debug)]
pub struct Network {
    pub name: String,
    /// What the runtime may send, in case its age is not known. The likeliest is first.
    pub cni_versions: Vec<String>,
    /// Each is an object with a `type`.
    pub plugins: Vec<Value>,
    /// The runtime sends no CHECK.
    pub disable_check: bool,
}

impl Network {
    /// The network that containerd adds to every pod.
    pub fn loopback() -> Self {
        Self {
            name: LOOPBACK_NETWORK.into(),
            cni_versions: vec!["0.3.1".into()],
            plugins: vec![json!({ "type": "loopback" })],
            disable_check: false,
        }
    }

    /// Reads a file, whose extension says whether it is a list. `runtime` is who reads it.
    pub fn read(path: &Path, runtime: Option<Kind>) -> Result<Self> {
        let budget = Budget::of_network();
        let value = json::parse_within(&input::read(path)?, &budget)?;
        if path.extension().is_none_or(|extension| extension != "conflist") {
            ensure!(
                value.text("type").is_some() || value.field("plugins").is_null(),
                "it holds a list of plugins, so its name must end in .conflist"
            );
            return Self::single(value);
        }
        let mut network = Self::list(&value, runtime)?;
        let inlined_only = value.is_set("loadOnlyInlinedPlugins");
        if !inlined_only && runtime != Some(Kind::Containerd1) && is_identifier(&network.name) {
            network.plugins.extend(plugins_in(&path.with_file_name(&network.name), &budget)?);
        }
        ensure!(
            !network.plugins.is_empty() || value.text("type").is_none(),
            "it holds one plugin and no \"plugins\", so its name must end in .conf"
        );
        network.with_plugins()
    }

    /// Reads a list or a single plugin, as multus does in `delegates` and in `spec.config`.
    pub fn embedded(value: &Value) -> Result<Self> {
        if value.field("plugins").is_null() {
            Self::single(value.clone())
        } else {
            Self::list(value, None)?.with_plugins()
        }
    }

    fn single(value: Value) -> Result<Self> {
        let value = plugin(value)?;
        Ok(Self {
            name: value.text("name").unwrap_or_default().into(),
            cni_versions: vec![value.text("cniVersion").unwrap_or(Version::V0_1_0.as_str()).into()],
            plugins: vec![value],
            disable_check: false,
        })
    }

    /// Unlike a plugin's keys, those of a list count in their exact case only.
    pub(super) fn list(value: &Value, runtime: Option<Kind>) -> Result<Self> {
        ensure!(value.is_object(), "it is not a JSON object");
        for key in ["name", "plugins"] {
            let miscased = value.get(key).is_none() && !value.field(key).is_null();
            ensure!(!miscased, "the key {key:?} of a list must be in lower case");
        }
        let name = value["name"].as_str().context("it has no \"name\" string")?;
        let single = match value.get("cniVersion") {
            Some(version) => version.as_str().context("\"cniVersion\" is not a string")?,
            None => "",
        };
        let newest = Version::newest_offered(value).map(Version::as_str);
        let single = if single.is_empty() { Version::V0_1_0.as_str() } else { single };
        // libcni learned `cniVersions` in 1.2, which some releases of containerd 1 have.
        let mut cni_versions = match (newest, runtime) {
            (Some(newest), Some(Kind::Containerd2 | Kind::CriO)) => vec![newest.into()],
            (Some(newest), _) if value.get("cniVersion").is_none() => vec![newest.into()],
            (Some(newest), _) => vec![newest.into(), single.into()],
            (None, _) => vec![single.to_owned()],
        };
        cni_versions.dedup();

        let plugins = match value.get("plugins") {
            Some(Value::Array(plugins)) if !plugins.is_empty() => plugins.as_slice(),
            Some(_) => bail!("\"plugins\" is not a list with a plugin in it"),
            None => &[],
        };
        let plugins = plugins.iter().zip(1..).map(|(config, position)| {
            plugin(config.clone()).with_context(|| format!("in plugin {position} of the list"))
        });
        Ok(Self {
            name: name.into(),
            cni_versions,
            plugins: plugins.collect::<Result<_>>()?,
            disable_check: value.is_set("disableCheck"),
        })
    }

    /// This network, if `budget` has room to keep it.
    pub fn within(self, budget: &Budget) -> Result<Self> {
        budget
            .spend(self.name.len() + self.plugins.iter().map(footprint::of_value).sum::<usize>())?;
        Ok(self)
    }

    pub(super) fn with_plugins(self) -> Result<Self> {
        ensure!(!self.plugins.is_empty(), "it has no \"plugins\"");
        Ok(self)
    }
}

/// The plugins in the directory named after the network, beside its `file`, that were there at
/// `time`. libcni runs them after the list's own, but leaves them out of its cache.
pub fn plugins_beside(file: &Path, network: &str, time: SystemTime) -> Vec<Value> {
    let files = files_in(&file.with_file_name(network), &["conf"]).unwrap_or_default();
    let was_there =
        |file: &&PathBuf| file.metadata().and_then(|it| it.modified()).is_ok_and(|it| it <= time);
    let budget = Budget::of_network();
    files.iter().filter(was_there).filter_map(|file| plugin_in(file, &budget).ok()).collect()
}

fn plugin_in(file: &Path, budget: &Budget) -> Result<Value> {
    plugin(json::parse_within(&input::read(file)?, budget)?)
}

/// The plugins that libcni adds to a list from the directory that has the list's name.
pub fn plugins_in(dir: &Path, budget: &Budget) -> Result<Vec<Value>> {
    let files = files_in(dir, &["conf"]).unwrap_or_default();
    files
        .iter()
        .map(|file| plugin_in(file, budget).with_context(|| format!("in {}", file.display())))
        .collect()
}

/// Checks the fields that libcni decodes before it runs a plugin.
fn plugin(config: Value) -> Result<Value> {
    ensure!(config.is_object(), "it is not a JSON object");
    for key in ["type", "name", "cniVersion"] {
        ensure!(
            matches!(config.field(key), Value::Null | Value::String(_)),
            "{key:?} is not a string"
        );
    }
    for key in ["ipam", "dns", "capabilities"] {
        ensure!(
            matches!(config.field(key), Value::Null | Value::Object(_)),
            "{key:?} is not an object"
        );
    }
    for (name, value) in config.field("capabilities").as_object().into_iter().flatten() {
        ensure!(value.is_boolean() || value.is_null(), "capability {name:?} is not true or false");
    }
    ensure!(config.text("type").is_some(), "it has no \"type\"");
    Ok(config)
}

/// What libcni would try to read in `dir`, sorted: anything but a directory, if the name ends so.
pub fn files_in(dir: &Path, extensions: &[&str]) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in dir.read_dir()? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let listed = name.rsplit_once('.').is_some_and(|(_, end)| extensions.contains(&end));
        if listed && !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files.push(entry.path());
        }
    }
    files.sort();
    Ok(files)
}
