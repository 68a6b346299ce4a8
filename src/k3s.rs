//! k3s's `data` directory, where it is the parent of the stable directory.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

pub use cni_shim_entry::layout::K3S_MULTICALL as MULTICALL;
use cni_shim_entry::layout::{COMMAND, K3S_CURRENT, K3S_IMAGE_MULTICALL};
use cni_shim_entry::{hosted, k3s::image_release};

use crate::names::PluginName;

/// The name of k3s's bundles.
pub const BUNDLE: &str = "k3s";

#[derive(Clone, Debug)]
pub struct K3s {
    data: PathBuf,
    stable_dir: PathBuf,
}

/// An unpacked release.
#[derive(Clone, Debug)]
pub struct Release {
    /// What `current` says, as the entries read it. In k3s's image, what they read instead.
    pub target: String,
    pub bin: PathBuf,
}

impl Release {
    /// Whether k3s is seen to run another release. A downgrade to one that is still unpacked leaves
    /// `current` as it is.
    pub fn is_abandoned(&self) -> bool {
        crate::node::running_k3s_bin().is_some_and(|running| running != self.bin)
    }
}

impl K3s {
    /// In the middle of an upgrade `current` is absent or dangling, and the lock is what remains.
    pub fn beside(stable_dir: &Path) -> Option<Self> {
        let k3s = Self { data: stable_dir.parent()?.into(), stable_dir: stable_dir.into() };
        let is_upgrading = stable_dir.ends_with("data/cni") && k3s.lock_path().exists();
        (is_upgrading || k3s.release().is_some()).then_some(k3s)
    }

    /// The file that k3s locks while it unpacks a release and relinks the stable directory.
    pub fn lock_path(&self) -> PathBuf {
        self.data.join(".lock")
    }

    /// The release that `current` names, if it is all there, or else the one in k3s's image.
    pub fn release(&self) -> Option<Release> {
        let current = self.data.join(K3S_CURRENT);
        if current.symlink_metadata().is_err() {
            let release = image_release(&mut hosted::site_of(&self.stable_dir.join(COMMAND))?)?;
            let target = String::from_utf8_lossy(release.as_bytes()).into_owned();
            let bin = Path::new(K3S_IMAGE_MULTICALL).parent()?.canonicalize().ok()?;
            return Some(Release { target, bin });
        }
        let target = fs::read_link(&current).unwrap_or_default().to_string_lossy().into_owned();
        let bin = current.join("bin").canonicalize().ok()?;
        bin.join(MULTICALL).is_file().then_some(Release { target, bin })
    }

    /// Where installers put add-ons while containerd's bin dir was a release's own.
    pub fn release_bins(&self) -> [PathBuf; 2] {
        [K3S_CURRENT, "previous"].map(|link| self.data.join(link).join("bin"))
    }

    /// Whether `path` is one of the links that k3s makes in the stable directory.
    pub fn is_own_link(&self, path: &Path) -> bool {
        fs::read_link(path).is_ok_and(|target| target.ends_with(Path::new("bin").join(MULTICALL)))
    }
}

/// Whether `dir` is the `bin` of a k3s release: a whole userland with a few plugins in it.
pub fn is_bin(dir: &Path) -> bool {
    let has = |name| dir.join(name).symlink_metadata().is_ok();
    let is_in_data = dir.ends_with("bin") && has("../../current");
    dir.join(MULTICALL).symlink_metadata().is_ok_and(|metadata| metadata.is_file())
        && (is_in_data || ["k3s", "containerd", "runc", "busybox"].into_iter().any(has))
}

/// Whether `path`, in a release's `bin`, is one of its bundled plugins.
pub fn is_bundled(path: &Path) -> bool {
    fs::read_link(path).is_ok_and(|target| target == Path::new(MULTICALL))
}

/// Whether `path`, in a release's `bin`, may be an add-on: a file, or a link to a known plugin.
/// Any other link is one of a multicall program's names, such as busybox's.
pub fn is_add_on(path: &Path) -> bool {
    let is_known = |target: PathBuf| target.to_str().and_then(crate::catalog::get).is_some();
    fs::read_link(path).map_or(true, is_known)
}

/// The version of the release whose `bin` this is: the start of its directory's name. The `/bin`
/// of k3s's image has none.
pub fn short_hash(bin: &Path) -> Option<String> {
    if crate::node::same_file(&bin.join(MULTICALL), Path::new(K3S_IMAGE_MULTICALL)) {
        return None;
    }
    let name = bin.parent()?.file_name()?.to_str()?;
    let is_hash = name.bytes().all(|byte| byte.is_ascii_hexdigit());
    Some(name.chars().take(if is_hash { 7 } else { 32 }).collect())
}

/// The plugins that the release with this `bin` bundles.
pub fn bundled_plugins(bin: &Path) -> BTreeSet<PluginName> {
    names_in(bin, is_bundled)
}

/// The names in a release's `bin` that may be add-ons.
pub fn add_ons(bin: &Path) -> BTreeSet<PluginName> {
    names_in(bin, is_add_on)
}

/// The programs of a release that are no plugins. k3s puts the stable directory first in its PATH,
/// so an entry there would take one of them over.
pub fn programs(bin: &Path) -> BTreeMap<PluginName, PathBuf> {
    let in_dir = |dir: PathBuf| {
        let names = names_in(&dir, |path| !is_bundled(path) && path.exists());
        names.into_iter().map(move |name| (name.clone(), dir.join(name)))
    };
    [bin.join("aux"), bin.into()].into_iter().flat_map(in_dir).collect()
}

fn names_in(bin: &Path, is_wanted: fn(&Path) -> bool) -> BTreeSet<PluginName> {
    let paths = fs::read_dir(bin).into_iter().flatten().flatten().map(|file| file.path());
    let wanted = paths.filter(|path| is_wanted(path));
    wanted.filter_map(|path| path.file_name()?.to_str()?.parse().ok()).collect()
}

/// The `bin` of the release that one of k3s's links leads to, if it still has that plugin.
pub fn bin_behind(link: &Path) -> Option<PathBuf> {
    let bin = link.canonicalize().ok()?.parent()?.to_owned();
    is_bundled(&bin.join(link.file_name()?)).then_some(bin)
}
