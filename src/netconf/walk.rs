//! Follows a network through every plugin that a pod would run.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cni_shim_cni::footprint;
use serde_json::Value;

use super::budget::Budget;
use super::json::Fields;
use super::{Need, Network, flannel, multus};
use crate::catalog::{self, Delegates};
use crate::node::same_file;

/// The `type` of the meta-plugin form.
const META_PLUGIN: &str = "cni-shim";

/// Real calls nest four deep, and a real network runs a dozen plugins.
const MAX_NESTING: usize = 8;
const MAX_NEEDS: usize = 1024;

/// The plugin that a configuration runs.
pub struct Named<'a> {
    pub plugin: &'a str,
    pub bundle: Option<&'a str>,
    pub is_meta: bool,
}

/// Reads `type`, and behind the meta-plugin form `plugin` and `bundle`.
pub fn plugin_of(config: &Value) -> Result<Named<'_>> {
    let is_meta = config.text("type") == Some(META_PLUGIN);
    let bundle = if is_meta { config.field("bundle") } else { &Value::Null };
    ensure!(bundle.is_null() || bundle.is_string(), "\"bundle\" must be a string");
    let key = if is_meta { "plugin" } else { "type" };
    let plugin = config.text(key).with_context(|| format!("a {key:?} is missing"))?;
    Ok(Named { plugin, bundle: config.text("bundle").filter(|_| is_meta), is_meta })
}

/// What a plugin inherits from those that run it.
#[derive(Clone)]
pub struct Caller {
    pub file: PathBuf,
    pub wins: bool,
    stable_dir: PathBuf,
    conf_dir: Option<PathBuf>,
    /// `CNI_PATH`.
    search: Vec<PathBuf>,
    cni_versions: Vec<String>,
    bundle: Option<String>,
    derived: bool,
    nesting: usize,
    /// Each need has its own copy of a configuration, so a small file can make large needs.
    budget: Budget,
}

impl Caller {
    /// The runtime, which searches `bin_dirs`, with the configuration in `file`.
    pub fn new(
        file: &Path,
        wins: bool,
        stable_dir: &Path,
        bin_dirs: &[PathBuf],
        conf_dir: Option<&Path>,
    ) -> Self {
        Self {
            file: file.into(),
            wins,
            stable_dir: stable_dir.into(),
            conf_dir: conf_dir.map(PathBuf::from),
            search: bin_dirs.into(),
            cni_versions: Vec::new(),
            bundle: None,
            derived: false,
            nesting: 0,
            budget: Budget::of_many(),
        }
    }

    /// The same runtime with another file. The two share one budget.
    pub fn with_file(&self, file: &Path, wins: bool) -> Self {
        Self { file: file.into(), wins, ..self.clone() }
    }

    /// The multus that has this configuration, run by `self`.
    pub fn through_multus(mut self, config: &Value) -> Self {
        self.search.insert(0, multus::bin_dir(config).into());
        self
    }

    /// Adds to `needs` what `network` runs. On an error, it holds what was found before.
    pub fn network(&self, network: &Network, needs: &mut Vec<Need>) -> Result<()> {
        let caller = Self { cni_versions: network.cni_versions.clone(), ..self.clone() };
        network.plugins.iter().try_for_each(|plugin| {
            let mut config = plugin.clone();
            config["name"] = network.name.as_str().into();
            config["cniVersion"] = network.cni_versions.first().cloned().into();
            caller.plugin(config, needs)
        })
    }

    fn plugin(&self, mut config: Value, needs: &mut Vec<Need>) -> Result<()> {
        ensure!(
            self.nesting < MAX_NESTING,
            "its delegates nest over {MAX_NESTING} deep, or in a loop"
        );
        ensure!(needs.len() < MAX_NEEDS, "it runs over {MAX_NEEDS} plugins");
        let mut caller = Self { nesting: self.nesting + 1, ..self.clone() };
        let Named { plugin, bundle, is_meta } = plugin_of(&config)?;
        let name = plugin.to_owned();
        if is_meta {
            caller.bundle = bundle.map(String::from);
            config["type"] = name.as_str().into();
        }
        let mut need = caller.need(&name, &config)?;
        if is_meta {
            (need.elsewhere, need.hidden, need.is_meta) = (None, false, true);
        }
        needs.push(need);

        match catalog::get(&name).map(|known| known.delegates).unwrap_or_default() {
            Delegates::None => Ok(()),
            Delegates::Ipam => {
                let ipam = config.field("ipam").text("type");
                let caller = Self { nesting: caller.nesting + 1, ..caller };
                needs.extend(ipam.map(|ipam| caller.need(ipam, &config)).transpose()?);
                Ok(())
            }
            Delegates::Flannel => {
                Self { derived: true, ..caller }.plugin(flannel::delegate(&config)?, needs)
            }
            Delegates::Multus => multus::networks(&config, &self.file, self.conf_dir.as_deref())
                .try_for_each(|found| {
                    let (file, network) = found?;
                    Self { file, ..caller.clone() }.through_multus(&config).network(&network, needs)
                }),
        }
    }

    fn need(&self, plugin: &str, config: &Value) -> Result<Need> {
        let names = self.cni_versions.iter().chain(&self.bundle).map(String::len).sum::<usize>();
        self.budget.spend(footprint::of_value(config) + plugin.len() + names)?;
        let stable = self.search.iter().position(|dir| same_file(dir, &self.stable_dir));
        let has_it = |dir: &PathBuf| !plugin.contains('/') && dir.join(plugin).is_file();
        // A link into the stable directory hides nothing.
        let is_other = |file: &PathBuf| !same_file(file, &self.stable_dir.join(plugin));
        let holders = self.search.iter().enumerate().filter(|(_, dir)| has_it(dir));
        let mut files = holders.map(|(index, dir)| (index, dir.join(plugin)));
        let found = files.next().filter(|(_, file)| is_other(file));
        Ok(Need {
            file: self.file.clone(),
            plugin: plugin.into(),
            cni_versions: self.cni_versions.clone(),
            bundle: self.bundle.clone(),
            config: Arc::new(config.clone()),
            wins: self.wins,
            hidden: found.as_ref().is_some_and(|(index, _)| Some(*index) < stable),
            elsewhere: found.map(|(_, file)| file),
            behind: files.map(|(_, file)| file).find(is_other),
            is_delegate: self.nesting > 1,
            is_meta: false,
            derived: self.derived,
        })
    }
}
