//! Names and numbers that are checked once, where they come in, and are safe in paths ever after.

use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Error, Result, ensure};
use cni_shim_entry::layout::{COMMAND, NAME_MAX, is_identifier};
use serde::{Deserialize, Serialize};

/// Gives a checked string its conversions. Reading one from JSON checks it like any other.
macro_rules! checked_string {
    ($name:ident) => {
        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.pad(&self.0)
            }
        }

        impl AsRef<Path> for $name {
            fn as_ref(&self) -> &Path {
                Path::new(&self.0)
            }
        }

        impl TryFrom<String> for $name {
            type Error = Error;

            fn try_from(text: String) -> Result<Self> {
                text.parse()
            }
        }
    };
}

/// The name of a plugin, and so of its entry.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct PluginName(String);
checked_string!(PluginName);

impl FromStr for PluginName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(!text.contains('/'), "{text:?} has a slash; give a plugin's name, not a path");
        ensure!(
            is_identifier(text.as_bytes()) && text.len() <= NAME_MAX,
            "{text:?} is no plugin name: use a letter or digit, then letters, digits, `_`, `.` \
             and `-`, {NAME_MAX} at most"
        );
        ensure!(text != COMMAND, "{COMMAND} is cni-shim itself, and cannot be a plugin's name");
        Ok(Self(text.into()))
    }
}

/// `NAME@VERSION`. A `v` before the version's first digit is dropped.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct BundleId(String);
checked_string!(BundleId);

impl BundleId {
    const VERSION_MAX: usize = 100;

    pub fn new(name: &str, version: &str) -> Result<Self> {
        let version = match version.strip_prefix(['v', 'V']) {
            Some(rest) if rest.starts_with(|first: char| first.is_ascii_digit()) => rest,
            _ => version,
        };
        ensure!(
            is_identifier(name.as_bytes()) && name.len() <= NAME_MAX,
            "{name:?} is no bundle name: use a letter or digit, then letters, digits, `_`, `.` \
             and `-`, {NAME_MAX} at most"
        );
        ensure!(
            is_identifier(version.replace(['+', '~'], ".").as_bytes())
                && version.len() <= Self::VERSION_MAX,
            "{version:?} is no version: use a letter or digit, then letters, digits, `_`, `.`, \
             `-`, `+` and `~`, {} at most",
            Self::VERSION_MAX
        );
        Ok(Self(format!("{name}@{version}")))
    }

    pub fn name(&self) -> &str {
        self.0.split_once('@').map_or("", |(name, _)| name)
    }

    pub fn version(&self) -> &str {
        self.0.split_once('@').map_or("", |(_, version)| version)
    }
}

impl FromStr for BundleId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, version) = text
            .split_once('@')
            .with_context(|| format!("{text:?} is not NAME@VERSION, such as core@1.9.1"))?;
        Self::new(name, version)
    }
}

/// A SHA-256, in lower-case hex.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);
checked_string!(Digest);

impl Digest {
    pub fn of(hasher: sha2::Sha256) -> Self {
        Self(format!("{:x}", sha2::Digest::finalize(hasher)))
    }

    /// Enough of it for people to tell builds apart.
    pub fn short(&self) -> &str {
        &self.0[..7]
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(
            text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit()),
            "{text:?} is not a SHA-256, which has 64 hex digits"
        );
        Ok(Self(text.to_ascii_lowercase()))
    }
}

/// A generation's number. They start at 1, and none is given twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Generation(pub u64);

impl Generation {
    pub fn after(last: Option<Self>) -> Self {
        Self(last.map_or(1, |last| last.0.saturating_add(1)))
    }
}

impl fmt::Display for Generation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl FromStr for Generation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let number = text.parse().ok().map(Self);
        number
            .with_context(|| format!("{text:?} is no generation; `cni-shim history` numbers them"))
    }
}

/// A moment, to the second. It is written as in RFC 3339, in UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Time(pub u64);

impl Time {
    pub const NEVER: Self = Self(cni_shim_entry::head::NEVER);

    pub fn now() -> Self {
        Self(cni_shim_entry::sys::now())
    }

    /// "until" this time.
    pub fn as_end(self) -> String {
        if self == Self::NEVER { "until `trace off`".into() } else { format!("until {self}") }
    }

    pub fn of(time: SystemTime) -> Self {
        Self(time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_secs()))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let time =
            SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(self.0.min(Self::NEVER.0)));
        humantime::format_rfc3339_seconds(time.unwrap_or(SystemTime::UNIX_EPOCH)).fmt(formatter)
    }
}

impl From<Time> for String {
    fn from(time: Time) -> Self {
        time.to_string()
    }
}

impl TryFrom<String> for Time {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        Ok(Self::of(humantime::parse_rfc3339(&text)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_leaves_its_directory() {
        for text in ["", ".", "..", "a/b", "../a", ".hidden", "-rf", "a b", "a\n", "a\0"] {
            assert!(text.parse::<PluginName>().is_err(), "{text:?}");
            assert!(BundleId::new(text, "1").is_err(), "{text:?}");
            assert!(BundleId::new("core", text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_leading_v_is_no_part_of_a_version() {
        let parse = |text: &str| text.parse::<BundleId>().unwrap();
        assert_eq!(parse("core@v1.9.1"), parse("core@1.9.1"));
        assert_eq!(parse("core@vendor").version(), "vendor");
    }
}
