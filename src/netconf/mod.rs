//! Network configurations, read as runtimes and plugins read them.

mod budget;
pub mod flannel;
pub mod given;
pub mod json;
pub mod multus;
mod need;
mod network;
mod template;
#[cfg(test)]
mod tests;
mod walk;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;

use self::budget::Budget;
pub use self::budget::Unchecked;
pub use self::json::Fields;
pub use self::need::Need;
pub use self::network::{Network, plugins_beside};
pub use self::walk::{Caller, plugin_of};
use crate::node::{self, Kind, Runtime};

/// A file in the configuration directory.
pub struct ConfFile {
    pub path: PathBuf,
    /// The runtime picks this file. If it is invalid, containerd then loads nothing.
    pub chosen: bool,
    /// Only the pods of one runtime handler use its directory.
    pub is_handlers: bool,
    pub network: Result<Network>,
    pub needs: Vec<Need>,
    /// Why some of its delegates could not be followed.
    pub broken_delegate: Option<anyhow::Error>,
}

impl ConfFile {
    fn new(network: Result<Network>, path: PathBuf) -> Self {
        Self {
            path,
            chosen: false,
            is_handlers: false,
            network,
            needs: Vec::new(),
            broken_delegate: None,
        }
    }
}

/// Reads the files of `conf_dir` as `runtime` does, or else as containerd would. If that is the
/// runtime's own directory, its template and its other directories are read too.
pub fn read_dir(
    conf_dir: &Path,
    stable_dir: &Path,
    runtime: Option<&Runtime>,
) -> io::Result<Vec<ConfFile>> {
    let kind = runtime.map(|runtime| runtime.kind);
    let mut assumed = Runtime::new("containerd");
    assumed.bin_dirs = vec![stable_dir.into()];
    let runtime = runtime.unwrap_or(&assumed);

    let is_own = node::same_file(conf_dir, &runtime.conf_dir);
    let template = runtime.conf_template.as_ref().filter(|_| is_own);
    let others =
        runtime.other_conf_dirs.iter().filter(|(dir, _)| is_own && !node::same_file(dir, conf_dir));
    let others = BTreeMap::from_iter(others.cloned());

    let budget = Budget::of_network();
    let list = |dir: &Path, max_networks| -> io::Result<Vec<ConfFile>> {
        let read = |path: PathBuf| {
            ConfFile::new(Network::read(&path, kind).and_then(|it| it.within(&budget)), path)
        };
        let paths = network::files_in(dir, &["conf", "conflist", "json"])?;
        let mut files = Vec::from_iter(paths.into_iter().map(read));
        choose(&mut files, runtime, max_networks);
        Ok(files)
    };
    let mut files = match list(conf_dir, runtime.max_networks) {
        Err(error)
            if error.kind() == io::ErrorKind::NotFound
                && (template.is_some() || !others.is_empty()) =>
        {
            Vec::new()
        }
        files => files?,
    };
    if let Some(path) = template.filter(|_| files.is_empty()) {
        let network = template::read(path, runtime.kind);
        files.push(ConfFile { chosen: true, ..ConfFile::new(network, path.clone()) });
    }
    let caller = Caller::new(conf_dir, false, stable_dir, &runtime.bin_dirs, Some(conf_dir));
    follow(&mut files, &caller, runtime);
    for (dir, max_networks) in others {
        let mut more = list(&dir, max_networks).unwrap_or_default();
        follow(&mut more, &caller, runtime);
        files.extend(more.into_iter().map(|file| ConfFile { is_handlers: true, ..file }));
    }
    Ok(files)
}

/// Finds the needs of one directory's files.
fn follow(files: &mut [ConfFile], caller: &Caller, runtime: &Runtime) {
    let loads = files.iter().all(|file| !file.chosen || file.network.is_ok());
    let mut loopback = (!runtime.internal_loopback).then(Network::loopback);
    let mut delegated = Vec::new();
    for file in files {
        let Ok(network) = &file.network else { continue };
        let wins = file.chosen && loads;
        // A file that multus delegates to has been followed already.
        if !wins && delegated.iter().any(|path: &PathBuf| node::same_file(path, &file.path)) {
            continue;
        }
        let caller = caller.with_file(&file.path, wins);
        let mut networks = loopback.take_if(|_| wins).into_iter().chain([network.clone()]);
        file.broken_delegate = networks.try_for_each(|n| caller.network(&n, &mut file.needs)).err();
        delegated
            .extend(file.needs.iter().map(|need| need.file.clone()).filter(|p| *p != file.path));
    }
}

/// containerd takes the first files, whatever they hold. CRI-O takes the first that works.
///
/// CRI-O also skips a file whose only fault is its cniVersion. That file still counts as chosen here,
/// so that doctor reports an error: pods would silently get another network.
fn choose(files: &mut [ConfFile], runtime: &Runtime, max_networks: usize) {
    if runtime.kind != Kind::CriO {
        let counts = |file: &&mut ConfFile| runtime.kind != Kind::Unknown || file.network.is_ok();
        files.iter_mut().filter(counts).take(max_networks).for_each(|file| file.chosen = true);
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
