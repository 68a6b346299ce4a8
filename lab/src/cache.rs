//! libcni's cache, for tests that need more pods than a real runtime starts in their time.

use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{Attachment, files, node};

/// The cache of containerd and CRI-O.
pub const RUNTIME: &str = "/var/lib/cni/results";
pub const MULTUS: &str = "/var/lib/cni/multus/results";

pub fn path(cache: &str, list: &Value, pod: &Attachment) -> PathBuf {
    let network = list["name"].as_str().unwrap();
    format!("{cache}/{network}-{}-{}", pod.container_id, pod.ifname).into()
}

/// Writes the file that libcni writes after a successful ADD.
pub fn write(cache: &str, list: &Value, pod: &Attachment, result: &Value) {
    node::assert_inside();
    let args = Vec::from_iter(pod.args.split(';').filter_map(|pair| pair.split_once('=')));
    let content = json!({
        "kind": "cniCacheV1",
        "containerId": pod.container_id,
        "config": BASE64_STANDARD.encode(list.to_string()),
        "ifName": pod.ifname,
        "networkName": list["name"],
        "netns": pod.netns,
        "cniArgs": args,
        "capabilityArgs": pod.capabilities,
        "result": result,
    });
    files::write(path(cache, list, pod), content.to_string());
}
