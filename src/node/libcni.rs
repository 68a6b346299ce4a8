//! libcni's caches. A runtime writes one file after each successful ADD, and removes it after a
//! successful DEL. The file has all that is needed to repeat a call.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use cni_shim_cni::json::Fields;
use cni_shim_cni::{Outcome, caller};
use serde_json::Value;

use super::input;
use super::stamp::Stamp;

/// containerd's and CRI-O's cache, then cri-dockerd's.
const RUNTIME_CACHES: [&str; 2] = ["/var/lib/cni/results", "/var/lib/cni/cache/results"];
const MULTUS_CACHE: &str = "/var/lib/cni/multus/results";

/// One file of a cache. What a damaged file or an early libcni does not say is empty.
#[derive(Clone, Debug)]
pub struct Cached {
    /// Its name is `<network>-<container ID>-<interface>`, and any of those can hold a dash.
    pub path: PathBuf,
    stamp: Option<Stamp>,
    /// The file is not JSON. A power cut leaves such files.
    pub is_damaged: bool,
    /// multus made the call, as part of the runtime's call to multus.
    pub is_delegate: bool,
    pub network: String,
    /// The list or the single plugin that the ADD ran. Pods on one network share the value. It is
    /// null if users other than root can write the file, since it decides what runs as root.
    pub config: Arc<Value>,
    /// What the caller said about the pod.
    pub pod: caller::Pod,
    pub result: Option<Value>,
    /// The same result, decoded.
    pub outcome: Outcome,
}

impl Cached {
    /// Whether the file is still the one that was read.
    pub fn is_unchanged(&self) -> bool {
        Stamp::of(&self.path) == self.stamp
    }

    /// `namespace/name`, if the caller passed it.
    pub fn pod_name(&self) -> Option<String> {
        let arg = |wanted| self.pod.args.iter().find(|(key, _)| key == wanted).map(|it| &*it.1);
        let name = arg("K8S_POD_NAME").filter(|name| !name.is_empty())?;
        Some(format!("{}/{name}", arg("K8S_POD_NAMESPACE").unwrap_or_default()))
    }
}

/// Whether the file of a cache at `path` can be about `container`, to judge by its name.
pub fn is_named_after(path: &Path, container: &str) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.match_indices(container)
        .any(|(at, _)| name[..at].ends_with('-') && name[at + container.len()..].starts_with('-'))
}

/// The files of every cache, unread.
pub fn files() -> impl Iterator<Item = PathBuf> {
    RUNTIME_CACHES.into_iter().chain([MULTUS_CACHE]).flat_map(files_in)
}

/// Everything in the caches, the runtimes' first.
pub fn all() -> Vec<Cached> {
    read_all(files())
}

/// The networks that multus has attached pods to.
pub fn delegates() -> Vec<Cached> {
    read_all(files_in(MULTUS_CACHE).into_iter())
}

fn files_in(dir: &str) -> Vec<PathBuf> {
    input::matching(dir.as_ref(), "*")
}

fn read_all(files: impl Iterator<Item = PathBuf>) -> Vec<Cached> {
    let mut configs = HashMap::new();
    files.filter_map(|path| read(path, &mut configs)).collect()
}

fn read(path: PathBuf, configs: &mut HashMap<String, Arc<Value>>) -> Option<Cached> {
    let stamp = Stamp::of(&path);
    let content = serde_json::from_str::<Value>(&input::read(&path).ok()?);
    let is_damaged = content.is_err();
    let content = content.unwrap_or_default();
    let text = |key| content.text(key).unwrap_or_default().to_owned();

    let is_roots =
        |path: &Path| path.metadata().is_ok_and(|it| it.uid() == 0 && it.mode() & 0o022 == 0);
    let encoded =
        if path.ancestors().take(2).all(is_roots) { text("config") } else { String::new() };
    let config = configs.entry(encoded).or_insert_with_key(|encoded| {
        let bytes = BASE64_STANDARD.decode(encoded).unwrap_or_default();
        Arc::new(serde_json::from_slice(&bytes).unwrap_or_default())
    });
    let result = content.get("result").filter(|result| result.is_object()).cloned();
    let outcome = result.as_ref().and_then(|it| Outcome::of_result(it).ok()).unwrap_or_default();
    // containerd 1.6 names the namespace only in the result.
    let sandbox = outcome.interfaces.iter().map(|it| &*it.sandbox).find(|it| it.starts_with('/'));
    let pair = |pair: &Value| Some((pair[0].as_str()?.to_owned(), pair[1].as_str()?.to_owned()));
    let pod = caller::Pod {
        container_id: text("containerId"),
        netns: content.text("netns").or(sandbox).unwrap_or_default().into(),
        ifname: text("ifName"),
        args: content.list("cniArgs").iter().filter_map(pair).collect(),
        capability_args: content["capabilityArgs"].as_object().cloned().unwrap_or_default(),
    };
    Some(Cached {
        is_delegate: path.starts_with(MULTUS_CACHE),
        network: text("networkName"),
        config: Arc::clone(config),
        path,
        stamp,
        is_damaged,
        pod,
        result,
        outcome,
    })
}
