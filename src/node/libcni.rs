//! libcni's cache, which tells which attachments the runtime has.

use std::path::Path;

use cni_shim_cni::json::Fields;
use serde_json::Value;

use super::input;

/// The runtime's, and that of multus's delegates.
const CACHES: [&str; 2] = ["/var/lib/cni/results", "/var/lib/cni/multus/results"];

pub struct Cached {
    /// `<network>-<container ID>-<interface>`, and any of them can hold a dash.
    pub name: String,
    /// Null if the file cannot be read.
    pub content: Value,
}

pub fn has_cache() -> bool {
    Path::new(CACHES[0]).read_dir().is_ok()
}

pub fn all() -> impl Iterator<Item = Cached> {
    let files = CACHES.iter().flat_map(|dir| input::matching(dir.as_ref(), "*"));
    files.filter_map(|path| {
        let text = input::read(&path).unwrap_or_default();
        let name = path.file_name()?.to_string_lossy().into();
        Some(Cached { name, content: serde_json::from_str(&text).unwrap_or_default() })
    })
}

/// Without those that name their namespace, and have lost it.
pub fn live() -> impl Iterator<Item = Cached> {
    all().filter(|cached| !cached.content.text("netns").is_some_and(is_gone))
}

/// A path through /proc means nothing in another PID namespace.
fn is_gone(netns: &str) -> bool {
    !netns.starts_with("/proc/") && Path::new(netns).try_exists().is_ok_and(|exists| !exists)
}
