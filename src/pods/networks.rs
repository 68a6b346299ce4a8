//! The networks that pods were attached to, as the caches have them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cni_shim_cni::json::Fields;

use crate::catalog::{self, Delegates};
use crate::netconf::{Caller, Need, Network};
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

/// What the cached configurations run, once for each configuration. A need's file is that of the
/// first pod that has it.
pub fn needs_of(cached: &[Cached], stable_dir: &Path, bin_dirs: &[PathBuf]) -> Vec<Need> {
    let (mut seen, mut needs) = (std::collections::BTreeSet::new(), Vec::new());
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
