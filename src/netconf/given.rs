//! Files that an operator names: NetworkAttachmentDefinitions, or a network configuration.

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::budget::Budget;
use super::{Fields, Network, json};
use crate::node::{Kind, input};

pub const DEFINITION: &str = "NetworkAttachmentDefinition";

/// One network of such a file.
pub struct Given {
    /// Its definition, as `namespace/name`. multus runs a definition, and the runtime any other.
    pub definition: Option<String>,
    pub network: Result<Network>,
}

/// Reads `path`, or stdin for `-`. `runtime` is who would read a configuration.
pub fn read(path: &Path, runtime: Option<Kind>) -> Result<Vec<Given>> {
    if path.extension().is_some_and(|end| end == "conf" || end == "conflist") && path.is_file() {
        return Ok(vec![Given { definition: None, network: Network::read(path, runtime) }]);
    }
    let bytes = if path == Path::new("-") {
        input::read_stream(io::stdin())?
    } else {
        input::read_stream(File::open(path)?)?
    };
    // Like kubectl, this follows a byte order mark. PowerShell saves output as UTF-16.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let is_json = text.trim_start().starts_with('{');
    let documents = if is_json { json::parse_stream(&text)? } else { input::yaml(&text)? };

    if let [config] = &documents[..]
        && is_json
        && config["kind"].is_null()
        && ["type", "plugins", "cniVersion"].iter().any(|key| !config.field(key).is_null())
    {
        let network = json::parse(&String::from_utf8_lossy(&bytes))
            .and_then(|config| Network::embedded(&config));
        return Ok(vec![Given { definition: None, network }]);
    }

    let mut given = Vec::new();
    let budget = Budget::of_definitions();
    let mut understood = false;
    for document in &documents {
        let items = document["items"].as_array();
        understood |= items.is_some_and(Vec::is_empty);
        for object in items.map_or(std::slice::from_ref(document), Vec::as_slice) {
            if object["kind"] != DEFINITION {
                continue;
            }
            understood = true;
            let metadata = &object["metadata"];
            let name = metadata.text("name").unwrap_or("unnamed");
            let definition =
                metadata.text("namespace").map_or(name.into(), |space| format!("{space}/{name}"));
            let network = network_of(object, name).transpose().map(|it| it?.within(&budget));
            given.extend(network.map(|network| Given { definition: Some(definition), network }));
        }
    }
    ensure!(understood, "it holds no {DEFINITION}");
    Ok(given)
}

/// A definition with no `spec.config` leaves multus to find a file by its name.
fn network_of(definition: &Value, name: &str) -> Result<Option<Network>> {
    let text = match &definition["spec"]["config"] {
        Value::String(text) if !text.is_empty() => text,
        Value::Null if !definition["config"].is_null() => {
            bail!("`config` must be indented under `spec`")
        }
        Value::Null | Value::String(_) => return Ok(None),
        _ => bail!("spec.config must be a string: put the JSON in quotes, or after `config: |`"),
    };
    let read = || {
        let mut config = json::parse(text)?;
        if config.is_object() && config.get("name").is_none_or(|name| name == "") {
            config["name"] = name.into();
        }
        Network::embedded(&config)
    };
    read().context("in spec.config").map(Some)
}
