//! Versions of the CNI specification.

use std::fmt;

use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    V0_1_0,
    V0_2_0,
    V0_3_0,
    V0_3_1,
    V0_4_0,
    V1_0_0,
    V1_1_0,
}

impl Version {
    pub const LATEST: Self = Self::V1_1_0;
    const ALL: [Self; 7] = {
        use Version::*;
        [V0_1_0, V0_2_0, V0_3_0, V0_3_1, V0_4_0, V1_0_0, V1_1_0]
    };

    /// A document with no version predates the key, and so is at the first one.
    pub fn parse(text: Option<&str>) -> Option<Self> {
        let Some(text) = text else { return Some(Self::V0_1_0) };
        Self::ALL.into_iter().find(|version| version.as_str() == text)
    }

    /// The version that libcni picks for a list that has `cniVersions`: the newest that it knows
    /// of those and `cniVersion`.
    pub fn newest_offered(list: &Value) -> Option<Self> {
        let offered = list["cniVersions"].as_array()?.iter().chain([&list["cniVersion"]]);
        offered.filter_map(|text| Self::parse(Some(text.as_str()?))).max()
    }

    /// The names of this version and all later ones.
    pub fn and_later(self) -> Vec<&'static str> {
        Self::ALL.into_iter().filter(|version| *version >= self).map(Self::as_str).collect()
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::V0_1_0 => "0.1.0",
            Self::V0_2_0 => "0.2.0",
            Self::V0_3_0 => "0.3.0",
            Self::V0_3_1 => "0.3.1",
            Self::V0_4_0 => "0.4.0",
            Self::V1_0_0 => "1.0.0",
            Self::V1_1_0 => "1.1.0",
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
