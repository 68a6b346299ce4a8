//! Network configurations, read as runtimes and plugins read them.

pub mod flannel;
pub mod given;
pub mod json;
pub mod multus;
mod network;
#[cfg(test)]
mod tests;
mod walk;

use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;

pub use self::json::Fields;
pub use self::network::Network;
pub use self::walk::{Caller, plugin_of};
use crate::node::{self, Kind, Runtime};

/// The network that containerd adds to every pod.
const LOOPBACK_NETWORK: &str = "cni-loopback";

/// A plugin that a pod would run.
#[derive(Clone, Debug)]
pub struct Need {
    /// The configuration that names it.
    pub file: PathBuf,
    pub plugin: String,
    /// The build must speak one of them.
    pub cni_versions: Vec<String>,
    /// The bundle that the meta-plugin form asks for.
    pub bundle: Option<String>,
    /// What it would get on stdin, as far as that can be known.
    pub config: Value,
    /// Pods use this file.
    pub wins: bool,
    /// A file outside the stable directory that serves it now.
    pub elsewhere: Option<PathBuf>,
    /// `elsewhere` is searched before the stable directory, so an entry would not be run.
    pub hidden: bool,
    /// A file outside the stable directory that is searched later, and so does not serve it now.
    pub behind: Option<PathBuf>,
    /// It is named by the meta-plugin form.
    pub is_meta: bool,
    /// Its caller completes `config` at each call, so what is absent now may be there then.
    pub derived: bool,
}

impl Need {
    /// Whether it may be run though no file names it.
    pub fn is_implicit(&self) -> bool {
        self.derived || self.config["name"] == LOOPBACK_NETWORK
    }
}

/// A file in the configuration directory.
pub struct ConfFile {
    pub path: PathBuf,
    /// The runtime picks this file. If it is invalid, containerd then loads nothing.
    pub chosen: bool,
    pub network: Result<Network>,
    pub needs: Vec<Need>,
    /// Why some of its delegates could not be followed.
    pub broken_delegate: Option<anyhow::Error>,
}

/// Reads the files of `conf_dir` as `runtime` does, or else as containerd would.
pub fn read_dir(
    conf_dir: &Path,
    stable_dir: &Path,
    runtime: Option<&Runtime>,
) -> io::Result<Vec<ConfFile>> {
    let kind = runtime.map(|runtime| runtime.kind);
    let mut assumed = Runtime::new("containerd");
    assumed.bin_dirs = vec![stable_dir.into()];
    let runtime = runtime.unwrap_or(&assumed);

    let paths = network::files_in(conf_dir, &["conf", "conflist", "json"])?;
    let read = |path: PathBuf| ConfFile {
        network: Network::read(&path, kind),
        path,
        chosen: false,
        needs: Vec::new(),
        broken_delegate: None,
    };
    let mut files: Vec<_> = paths.into_iter().map(read).collect();
    choose(&mut files, runtime);

    let loads = files.iter().all(|file| !file.chosen || file.network.is_ok());
    let mut loopback = (!runtime.internal_loopback).then(Network::loopback);
    let mut delegated = Vec::new();
    for file in &mut files {
        let Ok(network) = &file.network else { continue };
        let wins = file.chosen && loads;
        // A file that multus delegates to has been followed already.
        if !wins && delegated.iter().any(|path: &PathBuf| node::same_file(path, &file.path)) {
            continue;
        }
        let caller = Caller::new(&file.path, wins, stable_dir, &runtime.bin_dirs, Some(conf_dir));
        let mut networks = loopback.take_if(|_| wins).into_iter().chain([network.clone()]);
        file.broken_delegate = networks.try_for_each(|n| caller.network(&n, &mut file.needs)).err();
        delegated
            .extend(file.needs.iter().map(|need| need.file.clone()).filter(|p| *p != file.path));
    }
    Ok(files)
}

/// containerd takes the first files, whatever they hold. CRI-O takes the first that works.
fn choose(files: &mut [ConfFile], runtime: &Runtime) {
    if runtime.kind != Kind::CriO {
        files.iter_mut().take(runtime.max_networks).for_each(|file| file.chosen = true);
        return;
    }
    let is_installed = |plugin: &Value| {
        let name = plugin.text("type").unwrap_or_default();
        runtime.bin_dirs.iter().any(|dir| dir.join(name).is_file())
    };
    let wanted = |name| runtime.default_network.as_ref().is_none_or(|wanted| wanted == name);
    let candidates = files.iter().enumerate().filter_map(|(index, file)| {
        let network = file.network.as_ref().ok().filter(|network| wanted(&network.name))?;
        Some((!network.plugins.iter().all(is_installed), index))
    });
    if let Some((_, index)) = candidates.min() {
        files[index].chosen = true;
    }
}
