//! The version in a build's banner, as far as it can order two builds.

use std::path::Path;

use crate::names::PluginName;
use crate::node::memo::Memo;
use crate::node::stamp::Stamp;
use crate::source::label;
use crate::store::{Build, Depth, Store};
use crate::verify;

#[derive(Clone, Debug, PartialEq)]
pub struct Version {
    /// What the banner says before the number, such as "CNI portmap plugin". The numbers of two
    /// projects say nothing about each other.
    project: String,
    number: semver::Version,
}

/// The banner of a build in the store. One that looks damaged is not run.
pub fn stored_banner(store: &Store, name: &PluginName, build: &Build) -> Option<String> {
    store.check_build(name, build, Depth::Size).ok()?;
    let path = store.build_path(name, build);
    let question = format!("{:?}", Stamp::of(&path)?);
    let memo = Memo { name: format!("banner-{}-{name}", build.digest), question };
    memo.recall().or_else(|| {
        let banner = verify::banner(&path);
        if banner.has_succeeded {
            memo.keep(&banner.text);
        }
        Some(banner.text)
    })
}

impl Version {
    /// Runs the verified plugin at `path`, and reads its banner.
    pub fn of(path: &Path) -> Option<Self> {
        Self::in_banner(&verify::banner(path).text)
    }

    /// The same for a build in the store.
    pub fn of_stored(store: &Store, name: &PluginName, build: &Build) -> Option<Self> {
        Self::in_banner(&stored_banner(store, name, build)?)
    }

    fn in_banner(banner: &str) -> Option<Self> {
        let word = label::version_in_banner(banner)?;
        let (project, _) = banner.lines().find_map(|line| line.rsplit_once(&word))?;
        let project = if banner.contains(label::NATIVE) { label::NATIVE } else { project.trim() };

        let word = word.trim_start_matches('v');
        let (numbers, suffix) = word.split_once(['-', '+', '~']).unwrap_or((word, ""));
        let mut numbers = numbers.split('.').chain(["0"; 2]).map(|number| number.parse().ok());
        let mut number = semver::Version::new(numbers.next()??, numbers.next()??, numbers.next()??);
        // Any other suffix is a vendor's, as in v1.9.1-k3s1, and is of the release itself.
        if ["alpha", "beta", "rc"].iter().any(|stage| suffix.starts_with(stage)) {
            number.pre = suffix.split(['-', '+', '~']).next()?.parse().ok()?;
        }
        Some(Self { project: project.into(), number })
    }

    /// `None` if the two are of different projects.
    pub fn compare(&self, other: &Self) -> Option<std::cmp::Ordering> {
        (self.project == other.project).then(|| self.number.cmp(&other.number))
    }
}

impl std::fmt::Display for Version {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.number.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use std::cmp::Ordering::{Equal, Greater, Less};

    use super::*;

    #[test]
    fn orders_the_builds_of_one_project() {
        let version = |rest: &str| Version::in_banner(&format!("CNI portmap plugin {rest}\n"));
        for (left, right, order) in [
            ("v1.10.0", "v1.9.1", Some(Greater)),
            ("v1.9.1-k3s1", "v1.9.1", Some(Equal)),
            ("v1.9", "1.9.0", Some(Equal)),
            ("v1.9.1-rc1-k3s1", "v1.9.1", Some(Less)),
            ("v1.9.1 (cni-shim native v0.2.0)", "v1.1.1", None),
            ("v1.9.1 (cni-shim native v0.2.0)", "v1.8.0 (cni-shim native v0.3.0)", Some(Less)),
            ("v0.1.0 (cni-shim native)", "v1.1.1", None),
            ("by Acme v7.0", "v1.1.1", None),
        ] {
            let (a, b) = (version(left).unwrap(), version(right).unwrap());
            assert_eq!(a.compare(&b), order, "{left} and {right}");
        }
        assert_eq!(version("version unknown"), None);
    }
}
