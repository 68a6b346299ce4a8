//! A configuration list, and what each of its plugins gets on standard input.

use serde_json::{Map, Value};

use super::{Command, Pod};
use crate::json::Fields;
use crate::{Code, Error, Outcome, Result, Version};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct List {
    pub name: String,
    /// It is empty if the configuration states none.
    pub cni_version: String,
    pub disable_check: bool,
    /// Each is an object with a `type`.
    pub plugins: Vec<Value>,
}

impl List {
    /// Reads a list, or a single plugin's configuration as a list of one. libcni's cache has both.
    pub fn parse(config: &Value) -> Result<Self> {
        let invalid = |msg: &str| Error::with_code(Code::CONFIG, msg);
        let plugins = match config.get("plugins") {
            Some(plugins) => plugins.as_array().cloned().unwrap_or_default(),
            None => vec![config.clone()],
        };
        if plugins.is_empty() || plugins.iter().any(|plugin| plugin.text("type").is_none()) {
            return Err(invalid("the configuration has no plugins, or one without a \"type\""));
        }
        let name = config.text("name").ok_or_else(|| invalid("the network has no \"name\""))?;
        let newest = Version::newest_offered(config).map(Version::as_str);
        Ok(Self {
            name: name.into(),
            cni_version: newest.or(config.text("cniVersion")).unwrap_or_default().into(),
            disable_check: config.is_set("disableCheck"),
            plugins,
        })
    }

    /// `None` for a version that is not known here, which the plugins may still speak.
    pub fn version(&self) -> Option<Version> {
        Version::parse(Some(self.cni_version.as_str()).filter(|text| !text.is_empty()))
    }

    /// Whether a runtime would send `command`: the version has it, and the list does not turn it off.
    pub fn takes(&self, command: Command) -> bool {
        match command {
            Command::Add | Command::Del => true,
            Command::Check => !self.disable_check && self.is_at_least(Version::V0_4_0),
            Command::Status => self.is_at_least(Version::V1_1_0),
        }
    }

    pub fn plugin_name(&self, index: usize) -> Option<&str> {
        self.plugins.get(index)?.text("type")
    }

    fn is_at_least(&self, oldest: Version) -> bool {
        self.version().is_none_or(|version| version >= oldest)
    }

    pub(super) fn config_for(
        &self,
        command: Command,
        index: usize,
        pod: &Pod,
        previous: Option<&Value>,
    ) -> Value {
        let plugin = self.plugins.get(index).unwrap_or(&Value::Null);
        let mut config = Value::Object(plugin.as_object().cloned().unwrap_or_default());
        config["name"] = self.name.as_str().into();
        config["cniVersion"] = self.cni_version.as_str().into();
        let takes_result = command == Command::Add || self.is_at_least(Version::V0_4_0);
        if let Some(result) = previous.filter(|_| takes_result) {
            config["prevResult"] = self.converted(result).unwrap_or_else(|| result.clone());
        }
        let wanted =
            pod.capability_args.iter().filter(|(key, _)| plugin.field("capabilities")[key] == true);
        let runtime_config: Map<_, _> =
            wanted.map(|(key, arg)| (key.clone(), arg.clone())).collect();
        if !runtime_config.is_empty() {
            config["runtimeConfig"] = runtime_config.into();
        }
        config
    }

    /// `result` in the shape of this list's version, if it has another.
    fn converted(&self, result: &Value) -> Option<Value> {
        let version = self.version().filter(|own| result["cniVersion"] != own.as_str())?;
        Outcome::of_result(result).and_then(|outcome| outcome.encode(version)).ok()
    }
}
