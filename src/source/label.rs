//! Derives a bundle's label: from the file name, else the banner, else the content.

use std::collections::BTreeMap;

use anyhow::Result;
use cni_shim_entry::layout::is_identifier;
use sha2::{Digest as _, Sha256};

use super::Stage;
use crate::names::{BundleId, Digest, PluginName};
use crate::store::{Build, Builds};
use crate::{catalog, verify};

/// This machine, as Go's release files name it.
pub const GO_ARCH: &str = if cfg!(target_arch = "x86_64") {
    "amd64"
} else if cfg!(target_arch = "aarch64") {
    "arm64"
} else {
    std::env::consts::ARCH
};

const PLATFORM_WORDS: [&str; 11] = [
    "linux", "amd64", "arm64", "arm", "armv7", "aarch64", "x86", "64", "ppc64le", "s390x",
    "riscv64",
];
/// Words that say nothing about which plugins a file holds.
const GENERIC_WORDS: [&str; 5] = ["cni", "plugin", "plugins", "containernetworking", "bin"];
/// What the banner of a native plugin says before its own version.
pub const NATIVE: &str = "cni-shim native";
/// A derived version leaves room for a hash.
const VERSION_MAX: usize = 64;

/// What is known of a label before any banner is read.
pub struct Hint {
    name: String,
    version: Option<String>,
}

impl Hint {
    pub fn named(name: &str, version: Option<String>) -> Self {
        Self { name: name.into(), version }
    }

    /// One file is its plugin's own bundle, so that it overrides that name and no other.
    pub fn of_plugin(file_name: &str, builds: &Builds) -> Self {
        Self { name: own_name(builds), version: split(file_name).1 }
    }

    pub fn of_set(file_name: &str, builds: &Builds) -> Self {
        let extensions = [".tar.gz", ".tgz", ".tar"];
        let file_name =
            extensions.iter().find_map(|it| file_name.strip_suffix(it)).unwrap_or(file_name);
        let (stem, version) = split(file_name);
        let words = stem.split(['-', '_']).filter(|word| !GENERIC_WORDS.contains(word));
        let stem = words.collect::<Vec<_>>().join("-");
        let stem = Some(stem).filter(|stem| is_identifier(stem.as_bytes()) && stem.len() <= 64);
        // A name with no version, such as `new` or `staging`, says less than what is inside.
        let name = match (&version, main_family(builds)) {
            (None, Some(family)) => Some(family.into()),
            (None, None) if builds.len() == 1 => None,
            (_, family) => stem.or(family.map(String::from)),
        };
        Self { name: name.unwrap_or_else(|| own_name(builds)), version }
    }

    pub fn complete(self, stage: &Stage, builds: &Builds) -> Result<BundleId> {
        let main = main_family(builds);
        let speaker = builds.iter().find(|(name, _)| family(name) == main || main.is_none());
        let from_banner = || speaker.and_then(|(name, build)| banner_version(stage, name, build));
        let version = self.version.or_else(from_banner);
        version
            .and_then(|version| BundleId::new(&self.name, &version).ok())
            .map_or_else(|| BundleId::new(&self.name, content_hash(builds).short()), Ok)
    }
}

/// Sorts loose files, each with its banner's version, into bundles: those that were released
/// together, and each other on its own.
pub fn group(
    files: impl Iterator<Item = (PluginName, Build, Option<String>)>,
) -> Result<Vec<(BundleId, Builds)>> {
    let mut groups = BTreeMap::<_, Builds>::new();
    for (name, build, version) in files {
        let key = (family(&name).unwrap_or(name.as_str()).to_owned(), version);
        groups.entry(key).or_default().insert(name, build);
    }
    let label = |((_, version), builds): ((_, Option<String>), Builds)| {
        let version = version.unwrap_or_else(|| content_hash(&builds).short().into());
        Ok((BundleId::new(&own_name(&builds), &version)?, builds))
    };
    groups.into_iter().map(label).collect()
}

/// One hash for a set of builds. For a single file it is that file's.
pub fn content_hash(builds: &Builds) -> Digest {
    let mut digests = builds.values().map(|build| &build.digest);
    match digests.next() {
        Some(first) if digests.all(|digest| digest == first) => first.clone(),
        _ => Digest::of(builds.iter().fold(Sha256::new(), |hasher, (name, build)| {
            hasher.chain_update(format!("{}  {name}\n", build.digest))
        })),
    }
}

/// The plugin in a file such as `flannel-amd64` or `bridge-v1.9.1`.
pub fn plugin_name(file_name: &str) -> String {
    Some(split(file_name).0).filter(|stem| !stem.is_empty()).unwrap_or_else(|| file_name.into())
}

fn family(name: &PluginName) -> Option<&str> {
    catalog::get(name.as_str()).map(|known| known.family.as_deref().unwrap_or(name.as_str()))
}

/// The family with the most members among `builds`.
fn main_family(builds: &Builds) -> Option<&str> {
    let mut counts = BTreeMap::new();
    for family in builds.keys().filter_map(family) {
        *counts.entry(family).or_insert(0) += 1;
    }
    counts.into_iter().rev().max_by_key(|(_, count)| *count).map(|(family, _)| family)
}

fn own_name(builds: &Builds) -> String {
    let first = builds.keys().next().map_or("plugins", PluginName::as_str);
    main_family(builds).filter(|_| builds.len() > 1).unwrap_or(first).into()
}

pub fn banner_version(stage: &Stage, name: &PluginName, build: &Build) -> Option<String> {
    version_in_banner(&verify::banner(&stage.runnable(name, &build.digest).ok()?).text)
}

pub fn version_in_banner(banner: &str) -> Option<String> {
    // A native plugin gives upstream's version first, and then its own.
    let banner = banner.find(&format!("{NATIVE} v")).map_or(banner, |own| &banner[own..]);
    // The list of cniVersions, and a CNI error, also hold things that look like versions.
    let is_about_it = |line: &&str| !line.contains("protocol") && !line.contains("cniVersion");
    let words =
        banner.lines().filter(is_about_it).flat_map(|line| line.split(|c| " \t:(),=".contains(c)));
    words.map(|word| word.trim_end_matches('.')).find(|word| is_version(word)).map(String::from)
}

/// A file name as its stem and its version, without the words for the platform.
fn split(file_name: &str) -> (String, Option<String>) {
    let is_separator = |c| c == '-' || c == '_';
    let (mut stem, mut version) = (String::new(), String::new());
    for piece in file_name.split_inclusive(is_separator) {
        match piece.trim_end_matches(is_separator) {
            word if PLATFORM_WORDS.contains(&word) && !stem.is_empty() => {}
            word if is_version(word) || !version.is_empty() => version.push_str(piece),
            _ => stem.push_str(piece),
        }
    }
    let version = Some(version.trim_end_matches(is_separator)).filter(|it| it.len() <= VERSION_MAX);
    (
        stem.trim_end_matches(is_separator).into(),
        version.filter(|it| !it.is_empty()).map(String::from),
    )
}

/// `v2`, `1.9` or `v1.9.1-flannel1`, but not a bare number.
fn is_version(word: &str) -> bool {
    let number = word.strip_prefix('v').unwrap_or(word);
    let after_major = number.trim_start_matches(|c: char| c.is_ascii_digit());
    let has_minor =
        after_major.strip_prefix('.').is_some_and(|it| it.starts_with(char::is_numeric));
    after_major.len() < number.len()
        && (has_minor || after_major.is_empty() && number.len() < word.len())
        && word.len() <= VERSION_MAX
        && BundleId::new("any", word).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn builds(names: &[&str]) -> Builds {
        let build = Build { digest: Digest::of(Sha256::new()), size: 0, answer: ().into() };
        names.iter().map(|name| (name.parse().unwrap(), build.clone())).collect()
    }

    #[test]
    fn reads_the_names_of_release_files() {
        for (file_name, inside, name, version) in [
            ("cni-plugins-linux-amd64-v1.9.1.tgz", &["bridge", "vlan"][..], "core", Some("v1.9.1")),
            ("multus-cni_4.3.0_linux_amd64.tar.gz", &["multus"], "multus", Some("4.3.0")),
            (
                "cni-plugin-flannel-linux-arm64-v1.9.1-flannel1.tgz",
                &["flannel"],
                "flannel",
                Some("v1.9.1-flannel1"),
            ),
            ("acme-2.0", &["bridge"], "acme", Some("2.0")),
            ("v2", &["bridge", "flannel", "portmap"], "core", Some("v2")),
            ("staging", &["bridge"], "core", None),
            ("staging", &["mine"], "mine", None),
            ("ours", &["mine", "yours"], "ours", None),
        ] {
            let hint = Hint::of_set(file_name, &builds(inside));
            assert_eq!(
                (hint.name.as_str(), hint.version.as_deref()),
                (name, version),
                "{file_name}"
            );
        }
    }

    #[test]
    fn finds_the_plugin_in_a_file_name() {
        for (file_name, name) in [
            ("flannel-amd64", "flannel"),
            ("host-local-v1.9.1-linux-x86_64", "host-local"),
            ("ovn-k8s-cni-overlay", "ovn-k8s-cni-overlay"),
            ("my_plugin-2", "my_plugin-2"),
            ("v1.0", "v1.0"),
        ] {
            assert_eq!(plugin_name(file_name), name);
        }
    }

    #[test]
    fn tells_a_release_from_the_protocol_in_a_banner() {
        let protocol = "\nCNI protocol versions supported: 0.1.0, 1.0.0\n";
        for (banner, version) in [
            ("CNI bridge plugin v1.9.1", Some("v1.9.1")),
            ("CNI bridge plugin version unknown", None),
            ("CNI bridge plugin v1.9.1 (cni-shim native v0.2.0)", Some("v0.2.0")),
            ("CNI bridge plugin v0.1.0 (cni-shim native)", Some("v0.1.0")),
            ("meta-plugin that delegates: version:v4.3.0(clean), commit:1234", Some("v4.3.0")),
            ("Cilium CNI plugin 1.16.1 68579055 go version go1.22.5", Some("1.16.1")),
        ] {
            assert_eq!(version_in_banner(&format!("{banner}{protocol}")).as_deref(), version);
        }
    }
}
