//! Images made from files, because no registry is in reach. The sandbox's is a static busybox.

use std::path::Path;

use serde_json::json;
use tempfile::NamedTempFile;

use crate::{Component, files, sh};

/// It also suits a container that needs `/busybox`.
pub const PAUSE_IMAGE: &str = "localhost/pause:lab";

/// A docker archive of [`PAUSE_IMAGE`].
pub(super) fn pause() -> NamedTempFile {
    let root = tempfile::tempdir().unwrap();
    files::copy_program(Component::Program("busybox").path(), root.path().join("busybox"));
    image_of(root.path(), PAUSE_IMAGE, &["/busybox", "sleep", "3600"])
}

/// A docker archive of the image `name`, which holds the files in `root`.
pub fn image_of(root: &Path, name: &str, entrypoint: &[&str]) -> NamedTempFile {
    let (dir, archive) = (tempfile::tempdir().unwrap(), NamedTempFile::new().unwrap());
    let dir = dir.path();
    let digest =
        sh(format!("cd {dir:?}; tar -C {root:?} -cf layer.tar .; sha256sum layer.tar | cut -c-64"));
    let config = json!({
        "architecture": sh("dpkg --print-architecture"),
        "os": "linux",
        "config": {"Entrypoint": entrypoint},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{digest}")]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]);
    files::write(dir.join("config.json"), config.to_string());
    files::write(dir.join("manifest.json"), manifest.to_string());
    sh(format!("tar -C {dir:?} -cf {:?} manifest.json config.json layer.tar", archive.path()));
    archive
}
