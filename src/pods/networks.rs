//! The networks that pods were attached to, as the caches have them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cni_shim_cni::is_identifier;
use cni_shim_cni::json::Fields;
use serde_json::Value;

use crate::catalog::{self, Delegates};
use crate::netconf::{Caller, Need, Network, plugin_of, plugins_beside};
use crate::node::libcni::Cached;

/// The plugins that multus runs for networks that no file on the node names.
///
/// A NetworkAttachmentDefinition is in the cluster's API, so the pods that use it are the only
/// sign of it here. `cached` are multus's attachments, and `configured` the needs of the node's own
/// configurations.
pub fn delegated_needs(
    mut cached: Vec<Cached>,
    configured: &[Need],
    stable_dir: &Path,
    bin_dirs: &[PathBuf],
) -> Vec<Need> {
    let is_configured =
        |name: &str| configured.iter().any(|it| it.config.text("name") == Some(name));
    // The directory of namespaces may be hidden from this process, and then its pods all count.
    let is_gone = |netns: &Path| netns.parent().is_some_and(Path::is_dir) && !netns.exists();
    cached.retain(|it| !is_configured(&it.network) && !is_gone(it.pod.netns.as_ref()));

    let is_multus = |need: &&Need| {
        need.wins && catalog::get(&need.plugin).is_some_and(|it| it.delegates == Delegates::Multus)
    };
    let own_dir =
        configured.iter().find(is_multus).map(|it| crate::netconf::multus::bin_dir(&it.config));
    let search =
        Vec::from_iter(own_dir.map(PathBuf::from).into_iter().chain(bin_dirs.iter().cloned()));
    needs_of(&cached, stable_dir, &search)
}

/// Adds to each cached list the plugins that libcni took from the directory beside its file.
/// `configured` are the needs of the node's configurations, which tell where that is.
pub fn add_siblings(cached: &mut [Cached], configured: &[Need]) {
    let in_use = configured.iter().filter(|it| it.wins);
    let mut files =
        BTreeMap::from_iter(in_use.filter_map(|it| Some((it.config.text("name")?, &it.file))));
    files.retain(|network, file| is_identifier(network) && file.with_file_name(network).is_dir());
    for cached in
        cached.iter_mut().filter(|it| it.config.is_object() && it.config.text("type").is_none())
    {
        let Some(file) = files.get(&*cached.network).copied() else { continue };
        let inlined = cached.config.list("plugins");
        // containerd 1 ignores that directory, and then no need comes from it.
        let is_run = |plugin: &Value| {
            let is_it = |need: &Need| {
                need.file == *file
                    && Some(&*need.plugin) == plugin_of(plugin).ok().map(|it| it.plugin)
            };
            configured.iter().any(is_it) && !inlined.contains(plugin)
        };
        let siblings =
            plugins_beside(file, &cached.network, cached.written).into_iter().filter(is_run);
        let plugins = Value::from_iter(inlined.iter().cloned().chain(siblings));
        Arc::make_mut(&mut cached.config)["plugins"] = plugins;
    }
}

/// What the cached configurations run, once for each configuration. A need's file is that of the
/// first pod that has it.
pub fn needs_of(cached: &[Cached], stable_dir: &Path, bin_dirs: &[PathBuf]) -> Vec<Need> {
    let (mut seen, mut needs) = (BTreeSet::new(), Vec::new());
    for cached in cached.iter().filter(|it| seen.insert(Arc::as_ptr(&it.config))) {
        let Ok(network) = Network::embedded(&cached.config) else { continue };
        let mut found = Vec::new();
        // A delegate that cannot be followed leaves those that were found before it.
        let _ = Caller::new(&cached.path, true, stable_dir, bin_dirs, None)
            .network(&network, &mut found);
        needs.append(&mut found);
    }
    needs
}
