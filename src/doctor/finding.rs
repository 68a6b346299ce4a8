//! What doctor reports.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

macro_rules! ids {
    ($($variant:ident = $id:literal,)*) => {
        /// The kind of a finding. Its text is a promise to scripts and alerts.
        ///
        /// A test here demands a row in `docs/findings.md` for each, and one in
        /// `netns-tests/tests/doctor` demands a planted fault for each row.
        #[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
        pub enum Id { $($variant,)* }

        impl Id {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $id,)* }
            }
        }
    };
}

ids! {
    NotInstalled = "not-installed",
    StoreDamaged = "store-damaged",
    BuildDamaged = "build-damaged",
    EntryMissing = "entry-missing",
    EntryDamaged = "entry-damaged",
    EntryOverwritten = "entry-overwritten",
    LinkDangling = "link-dangling",
    LinkAbsolute = "link-absolute",
    PluginBroken = "plugin-broken",
    PermissionsUnsafe = "permissions-unsafe",
    MountNoexec = "mount-noexec",
    MountReadOnly = "mount-read-only",
    DiskFull = "disk-full",
    SyncRefused = "sync-refused",
    BuildUntried = "build-untried",
    BuildRejected = "build-rejected",
    BuildOutdated = "build-outdated",
    RuntimeConfigUnreadable = "runtime-config-unreadable",
    RuntimeOtherDir = "runtime-other-dir",
    RuntimeVersionedDir = "runtime-versioned-dir",
    EntryHidden = "entry-hidden",
    AddOnStranded = "add-on-stranded",
    ConfigNone = "config-none",
    ConfigInvalid = "config-invalid",
    ConfigLeftover = "config-leftover",
    PluginMissing = "plugin-missing",
    VersionUnspoken = "version-unspoken",
    OptionUnsupported = "option-unsupported",
    FlannelSubnetFile = "flannel-subnet-file",
    WhereaboutsPaths = "whereabouts-paths",
    RangeInvalid = "range-invalid",
    RangeOverlap = "range-overlap",
    RangeUsedUp = "range-used-up",
    LeaseOrphaned = "lease-orphaned",
    HostportStale = "hostport-stale",
    PodLeftover = "pod-leftover",
    FileUnusable = "file-unusable",
    MultusAbsent = "multus-absent",
    FlexvolumeReadOnly = "flexvolume-read-only",
    CgroupDriverMismatch = "cgroup-driver-mismatch",
    MountNotShared = "mount-not-shared",
    ConfigSample = "config-sample",
    DaemonAbsent = "daemon-absent",
    KubeconfigMissing = "kubeconfig-missing",
    TokenExpired = "token-expired",
    ForwardingOff = "forwarding-off",
    FirewallRejects = "firewall-rejects",
    FirewallBypassed = "firewall-bypassed",
    BridgeNetfilterOff = "bridge-netfilter-off",
    BridgeAddressStale = "bridge-address-stale",
    RangeOverlapsLan = "range-overlaps-lan",
    MtuTooLarge = "mtu-too-large",
    RulesLost = "rules-lost",
    HostportShadowed = "hostport-shadowed",
    AddressShared = "address-shared",
    StateFileEmpty = "state-file-empty",
    DelFailing = "del-failing",
    PodsFailing = "pods-failing",
    ChainChanged = "chain-changed",
    SandboxLoop = "sandbox-loop",
    CallHanging = "call-hanging",
}

impl Serialize for Id {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// It stops pods.
    Error,
    Warning,
}

impl Severity {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Warning => "warning",
        }
    }
}

/// Where a fault is.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Place {
    pub path: String,
    /// The NetworkAttachmentDefinition in that file, as `namespace/name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub definition: Option<String>,
}

impl From<&Path> for Place {
    fn from(path: &Path) -> Self {
        Self { path: path.display().to_string(), definition: None }
    }
}

impl From<&PathBuf> for Place {
    fn from(path: &PathBuf) -> Self {
        path.as_path().into()
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.path)?;
        self.definition.iter().try_for_each(|name| write!(f, " ({name})"))
    }
}

/// Findings sort with the errors first.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub id: Id,
    #[serde(flatten)]
    pub place: Place,
    pub cause: String,
    pub remedy: String,
    /// The cause in a few words, where `cause` does not begin with it.
    #[serde(skip)]
    pub headline: Option<String>,
}

impl Finding {
    /// A warning.
    pub fn new(
        id: Id,
        place: impl Into<Place>,
        cause: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        let (place, cause, remedy) = (place.into(), cause.into(), remedy.into());
        Self { severity: Severity::Warning, id, place, cause, remedy, headline: None }
    }

    pub fn error(self) -> Self {
        self.error_if(true)
    }

    pub fn error_if(self, stops_pods: bool) -> Self {
        Self { severity: if stops_pods { Severity::Error } else { self.severity }, ..self }
    }
}

/// The first few of `items` and a count of the rest, so that a finding stays one readable line.
pub fn some_of<T: ToString>(items: &[T]) -> String {
    let (shown, rest) = items.split_at(items.len().min(8));
    let shown = shown.iter().map(T::to_string).collect::<Vec<_>>().join(", ");
    if rest.is_empty() { shown } else { format!("{shown} and {} more", rest.len()) }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_manual_lists_exactly_these_ids() {
        let page = include_str!("../../docs/findings.md");
        let (_, section) = page.split_once("\n## Findings\n").unwrap();
        let rows =
            section.lines().filter_map(|row| Some(row.strip_prefix("| `")?.split_once('`')?.0));
        assert_eq!(BTreeSet::from_iter(rows), Id::ALL.iter().map(|id| id.as_str()).collect());
    }
}
