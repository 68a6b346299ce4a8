//! The networks that multus attaches every pod to.

use std::iter;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cni_shim_cni::is_identifier;
use serde_json::{Value, json};

use super::budget::Budget;
use super::json::Fields;
use super::network::{Network, files_in, plugins_in};

/// Where the daemon's pod mounts the runtime's configuration directory.
const DAEMONS_CONF_DIR: &str = "/host/etc/cni/net.d";

/// The directory that multus searches before the runtime's.
pub fn bin_dir(config: &Value) -> &Path {
    Path::new(config.text("binDir").unwrap_or("/opt/cni/bin"))
}

/// Each network of the configuration in `file`, with the file that holds it.
pub fn networks<'a>(
    config: &'a Value,
    file: &'a Path,
    conf_dir: Option<&'a Path>,
) -> Box<dyn Iterator<Item = Result<(PathBuf, Network)>> + 'a> {
    let auxiliary =
        iter::once_with(move || auxiliary(config, file, conf_dir).transpose()).flatten();
    let Some(cluster_network) = config.text("clusterNetwork") else {
        return Box::new(
            config
                .list("delegates")
                .iter()
                .zip(1..)
                .map(|(delegate, position)| {
                    let network = Network::embedded(delegate);
                    Ok((file.into(), network.with_context(|| format!("in delegate {position}"))?))
                })
                .chain(auxiliary),
        );
    };
    let others = config.list("defaultNetworks").iter().filter_map(Value::as_str);
    let files = [cluster_network]
        .into_iter()
        .chain(others)
        .filter_map(move |name| find(name, config, conf_dir));
    Box::new(
        files
            .map(|path| {
                let network =
                    Network::read(&path, None).with_context(|| format!("in {}", path.display()))?;
                Ok((path, network))
            })
            .chain(auxiliary),
    )
}

/// The chain that `auxiliaryCNIChainName` adds to every pod: passthru, and then the plugins in the
/// directory of that name beside `clusterNetwork`. multus skips a chain that is empty or invalid.
fn auxiliary(
    config: &Value,
    file: &Path,
    conf_dir: Option<&Path>,
) -> Result<Option<(PathBuf, Network)>> {
    let Some(name) = config.text("auxiliaryCNIChainName") else { return Ok(None) };
    let cluster_network = config.text("clusterNetwork").filter(|it| it.contains('/'));
    let cluster_network = cluster_network
        .context("with \"auxiliaryCNIChainName\", \"clusterNetwork\" must be a path")?;
    let dir = on_node(Path::new(cluster_network), conf_dir).filter(|_| is_identifier(name));
    let plugins =
        dir.and_then(|it| plugins_in(&it.with_file_name(name), &Budget::of_network()).ok());
    let Some(mut plugins) = plugins.filter(|plugins| !plugins.is_empty()) else { return Ok(None) };
    plugins.insert(0, json!({ "type": "passthru" }));
    let version = config.text("cniVersion").unwrap_or_default();
    let list = json!({ "name": name, "cniVersion": version, "plugins": plugins });
    Ok(Some((file.into(), Network::embedded(&list)?)))
}

/// Finds a network by path or by name. One that is not on this node may be in the cluster's API,
/// or in the daemon's pod, so that is no error.
fn find(reference: &str, config: &Value, conf_dir: Option<&Path>) -> Option<PathBuf> {
    if !reference.contains('/') {
        let dir = Path::new(config.text("confDir").unwrap_or("/etc/cni/multus/net.d"));
        let mut files = files_in(dir, &["conf", "conflist", "json"]).ok()?.into_iter();
        return files
            .find(|path| Network::read(path, None).is_ok_and(|found| found.name == reference));
    }
    let path = on_node(Path::new(reference), conf_dir)?;
    if path.is_dir() {
        return files_in(&path, &["conf", "conflist", "json"]).ok()?.into_iter().next();
    }
    Some(path)
}

/// The daemon writes paths as its pod sees them, with the runtime's directory under /host.
fn on_node(path: &Path, conf_dir: Option<&Path>) -> Option<PathBuf> {
    let in_conf_dir = conf_dir.zip(path.file_name()).map(|(dir, name)| dir.join(name));
    let mut candidates = vec![path.to_owned()];
    if let Ok(on_host) = path.strip_prefix("/host") {
        candidates.extend(in_conf_dir.clone());
        candidates.push(Path::new("/").join(on_host));
    }
    // The runtime's own directory is on the node, so a file that is not there is really missing.
    let missing = in_conf_dir.filter(|_| path.parent() == Some(Path::new(DAEMONS_CONF_DIR)));
    candidates.into_iter().find(|path| path.exists()).or(missing)
}
