//! What a source offers, and the sources that are plain files.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::label::plugin_name;
use super::stage::{Blob, Stage};
use crate::store::disk;
use crate::{catalog, k3s, node, os};

/// Something in a source that could be a plugin.
#[derive(Clone)]
pub struct Member {
    /// The name that it would have.
    pub name: String,
    pub content: Content,
    pub standing: Standing,
}

#[derive(Clone)]
pub enum Content {
    File(PathBuf),
    Staged(Blob),
    /// Why it cannot be run.
    Unusable(&'static str),
}

/// What it takes for a member to be chosen.
#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    /// The source itself says that it is a plugin.
    Given,
    /// A known name, `--only` or `--all`.
    Ordinary,
    /// A known name or `--only`: it is the file behind a multicall binary's links.
    Multicall,
    /// A known name and nothing else: it stands among programs that must never be run.
    Userland,
    /// Never, for this reason.
    Barred(&'static str),
}

pub const BEING_WRITTEN: &str = "it is still being written; try again when it is finished";
pub const NOT_EXECUTABLE: &str = "it is not executable; if it is a plugin, chmod +x it";

impl Member {
    pub fn given(name: &str, path: &Path) -> Self {
        Self { name: name.into(), ..Self::of_file(path, Standing::Given) }
    }

    pub fn of_file(path: &Path, standing: Standing) -> Self {
        let file_name = path.file_name().unwrap_or_default().to_string_lossy();
        let standing = if path.is_dir() { Standing::Barred("it is a directory") } else { standing };
        let writer = os::is_being_written(path).then_some(BEING_WRITTEN);
        let content = writer
            .or_else(|| obstacle(path))
            .map_or_else(|| Content::File(path.into()), Content::Unusable);
        Self { name: without_platform(&file_name), content, standing }
    }

    pub fn stage(&self, stage: &mut Stage) -> Result<Blob> {
        match &self.content {
            Content::File(path) => stage.add_file(path),
            Content::Staged(blob) => Ok(blob.clone()),
            Content::Unusable(reason) => bail!(*reason),
        }
    }
}

/// Why the file at `path` cannot be run, as far as its metadata tells.
pub fn obstacle(path: &Path) -> Option<&'static str> {
    match path.metadata() {
        Err(_) if path.is_symlink() => Some("it is a dangling link"),
        // Whoever reads it will say why.
        Err(_) => None,
        Ok(metadata) if !metadata.is_file() => Some("it is not a regular file"),
        Ok(metadata) if metadata.len() == 0 => Some("it is empty; download or copy it again"),
        Ok(metadata) => (metadata.mode() & 0o111 == 0).then_some(NOT_EXECUTABLE),
    }
}

/// flannel releases its plugin as `flannel-amd64`. Other names stay as they are.
pub fn without_platform(file_name: &str) -> String {
    let stem = ["-", "_", "-linux-"].iter().find_map(|separator| {
        let stem = file_name.strip_suffix(super::label::GO_ARCH)?.strip_suffix(separator)?;
        catalog::get(stem).map(|_| stem)
    });
    stem.unwrap_or(file_name).into()
}

pub fn in_directory(dir: &Path) -> Result<Vec<Member>> {
    let paths = paths_in(dir)?;
    let links = paths.iter().filter(|path| path.is_symlink());
    let targets: Vec<_> = links.filter_map(|link| link.canonicalize().ok()).collect();
    let member = |path: &PathBuf| {
        Member::of_file(
            path,
            if targets.contains(path) { Standing::Multicall } else { Standing::Ordinary },
        )
    };
    let mut members: Vec<_> = paths.iter().map(member).collect();
    // `flannel` is meant, and not the `flannel-amd64` beside it.
    members.dedup_by(|later, earlier| later.name == earlier.name);
    Ok(members)
}

pub fn in_k3s_bin(bin: &Path) -> Result<Vec<Member>> {
    let member = |path: &PathBuf| match k3s::is_bundled(path) {
        true => Member::of_file(path, Standing::Given),
        false if k3s::is_add_on(path) => Member::of_file(path, Standing::Userland),
        false => Member::of_file(path, Standing::Barred("it is part of k3s")),
    };
    Ok(paths_in(bin)?.iter().map(member).collect())
}

/// One plugin, or a multicall binary with the links beside it. A name that `is_meant` keeps a
/// suffix that looks like a version.
pub fn one_file(path: &Path, is_meant: &dyn Fn(&str) -> bool) -> Result<Vec<Member>> {
    let file_name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = if is_meant(&file_name) { file_name.into() } else { plugin_name(&file_name) };
    let is_link_to_it = |link: &PathBuf| link.is_symlink() && node::same_file(link, path);
    let siblings = path.parent().filter(|_| !path.is_symlink()).and_then(|dir| paths_in(dir).ok());
    let links = siblings.into_iter().flatten().filter(is_link_to_it);
    let mut members: Vec<_> =
        links.map(|link| Member::of_file(&link, Standing::Ordinary)).collect();

    members.retain(|link| link.name != name);
    let is_multicall = members.iter().any(|link| catalog::get(&link.name).is_some());
    let standing = if is_multicall { Standing::Multicall } else { Standing::Given };
    members.push(Member { name, ..Member::of_file(path, standing) });
    Ok(members)
}

fn paths_in(dir: &Path) -> Result<Vec<PathBuf>> {
    Ok(disk::list(dir)?.iter().map(|name| dir.join(name)).collect())
}
