//! Tells what kind of source a path is, and reads its plugins.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::files::{self, Content, Member};
use super::select::{Selection, Skipped};
use super::stage::Stage;
use super::{archive, checksum, label};
use crate::names::{BundleId, Digest, PluginName};
use crate::store::disk::At;
use crate::store::{self, Builds};
use crate::{k3s, os, text};

/// The plugins of the native bundle, and the file beside `cni-shim` that is all of them.
const NATIVE_PLUGINS: [&str; 6] =
    ["bandwidth", "bridge", "flannel", "host-local", "loopback", "portmap"];
const NATIVE_FILE: &str = "cni-shim-plugins";

pub struct Source {
    /// Absolute, but with its last link unresolved: that is the name which the user chose.
    pub path: PathBuf,
    kind: Kind,
    /// Set if `path` is of a root that this process has left.
    elsewhere: Option<Elsewhere>,
}

/// The content of a source, by paths that lead out of this process's root.
enum Elsewhere {
    Archive(PathBuf),
    Files(Vec<Member>),
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Directory,
    K3sBin,
    File,
    Archive,
    Native,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let remedy = match path.to_string_lossy() {
            word if word.contains("://") => "download it first, and give the file",
            word if word.parse::<BundleId>().is_ok() => {
                "`cni-shim use` activates an installed bundle"
            }
            _ => "give a directory, a plugin or an archive",
        };
        let missing = || format!("cannot read {} ({remedy})", path.display());
        let real = path.canonicalize().with_context(missing)?;
        if real.is_dir() {
            let kind = if k3s::is_bin(&real) { Kind::K3sBin } else { Kind::Directory };
            return Ok(Self { path: real, kind, elsewhere: None });
        }
        let file = os::open_regular(path).at("read", path)?;
        let path = std::path::absolute(path)?;
        let kind = if archive::is_archive(&file, &path)? {
            Kind::Archive
        } else if path.ends_with(NATIVE_FILE) {
            Kind::Native
        } else {
            Kind::File
        };
        Ok(Self { path, kind, elsewhere: None })
    }

    /// The native bundle that came with the `cni-shim` at `own_path`.
    pub fn native(own_path: &Path) -> Result<Self> {
        let path = own_path.with_file_name(NATIVE_FILE);
        ensure!(
            path.is_file(),
            "{} is missing; it comes with cni-shim, so run the cni-shim that has it beside it",
            path.display()
        );
        Ok(Self { path, kind: Kind::Native, elsewhere: None })
    }

    /// Makes the source readable after a change of root, where `own_root` leads back to this one.
    ///
    /// Its files are listed and its links are resolved now. Later, an absolute link would lead into
    /// the other root.
    pub fn reached_through(self, own_root: &Path, only: &BTreeSet<PluginName>) -> Result<Self> {
        let reach = |path: &Path| -> Result<PathBuf> {
            Ok(own_root.join(path.canonicalize().at("read", path)?.strip_prefix("/")?))
        };
        if self.kind == Kind::Archive {
            return Ok(Self { elsewhere: Some(Elsewhere::Archive(reach(&self.path)?)), ..self });
        }
        let selection = Selection { only: only.clone(), ..Selection::default() };
        let mut members =
            self.files(&|name| selection.is_known(name) || selection.is_named(name))?;
        for member in &mut members {
            if let Content::File(path) = &mut member.content {
                *path = reach(path)?;
            }
        }
        Ok(Self { elsewhere: Some(Elsewhere::Files(members)), ..self })
    }

    /// The SHA-256 of the file, if the source is an archive.
    pub fn archive_digest(&self) -> Result<Option<Digest>> {
        let digest = || store::hash(self.archive()?, |_| {}).at("read", &self.path);
        (self.kind == Kind::Archive).then(digest).transpose()
    }

    /// The path at which a repair can look for it, and "" if that ends with this process.
    pub fn lasting_path(&self) -> Cow<'_, str> {
        let is_passing = self.elsewhere.is_some() || self.path.starts_with("/proc/self");
        if is_passing { "".into() } else { self.path.to_string_lossy() }
    }

    /// Stages and verifies the selected plugins, having checked `sha256` before any of them runs.
    pub fn import(
        &self,
        stage: &mut Stage,
        selection: &Selection,
        sha256: Option<&Digest>,
    ) -> Result<(Builds, Vec<Skipped>)> {
        let is_meant = |name: &str| selection.is_known(name) || selection.is_named(name);
        let members = self.members(stage, sha256, &is_meant)?;
        let (chosen, skipped) = selection.choose(members, &self.path)?;
        ensure!(
            !chosen.is_empty(),
            "{} has no known plugin (skipped: {}); name others with --only, or take all with --all",
            self.path.display(),
            text::list(skipped.iter().take(20).map(|skipped| &skipped.name))
        );
        let mut builds = Builds::new();
        for (name, member) in chosen {
            let refusal = || format!("refused plugin {name} from {}", self.path.display());
            let blob = member.stage(stage).with_context(refusal)?;
            if let (Some(expected), Kind::File | Kind::Native) = (sha256, self.kind) {
                checksum::compare(&self.path, &blob.digest, expected)?;
            }
            let build = stage.verify(&name, &blob)?.with_context(refusal)?;
            builds.insert(name, build);
        }
        Ok((builds, skipped))
    }

    /// Stages whatever the source now has as `name`, without running it.
    pub fn restage(&self, stage: &mut Stage, name: &PluginName) -> Result<()> {
        let members = self.members(stage, None, &|it| it == name.as_str())?.into_iter();
        members.filter(|it| it.name == name.as_str()).try_for_each(|it| it.stage(stage).map(drop))
    }

    /// The label of its builds where the user gives none.
    pub fn label(&self, stage: &Stage, builds: &Builds) -> Result<BundleId> {
        let file_name = self.path.file_name().unwrap_or_default().to_string_lossy();
        let hint = match self.kind {
            Kind::K3sBin => label::Hint::named(k3s::BUNDLE, k3s::short_hash(&self.path)),
            Kind::Native => label::Hint::named("native", None),
            Kind::File => label::Hint::of_plugin(&file_name, builds),
            Kind::Directory | Kind::Archive => label::Hint::of_set(&file_name, builds),
        };
        hint.complete(stage, builds)
    }

    fn members(
        &self,
        stage: &mut Stage,
        sha256: Option<&Digest>,
        is_meant: &dyn Fn(&str) -> bool,
    ) -> Result<Vec<Member>> {
        let path = &self.path;
        match self.kind {
            Kind::Directory | Kind::K3sBin if sha256.is_some() => {
                bail!("--sha256 checks one file or archive, and {} is a directory", path.display())
            }
            Kind::Archive => archive::unpack(self.archive()?, path, stage, sha256),
            _ => self.files(is_meant),
        }
    }

    fn archive(&self) -> Result<File> {
        match &self.elsewhere {
            Some(Elsewhere::Archive(path)) => os::open_regular(path),
            _ => os::open_regular(&self.path),
        }
        .at("read", &self.path)
    }

    /// The members of a source that is no archive.
    fn files(&self, is_meant: &dyn Fn(&str) -> bool) -> Result<Vec<Member>> {
        let path = &self.path;
        match (&self.elsewhere, self.kind) {
            (Some(Elsewhere::Files(members)), _) => Ok(members.clone()),
            (_, Kind::Directory) => files::in_directory(path),
            (_, Kind::K3sBin) => files::in_k3s_bin(path),
            (_, Kind::File | Kind::Archive) => files::one_file(path, is_meant),
            (_, Kind::Native) => Ok(NATIVE_PLUGINS.map(|name| Member::given(name, path)).into()),
        }
    }
}
