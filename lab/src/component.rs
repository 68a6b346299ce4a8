//! What a test can need, and where to find it.

use std::path::PathBuf;
use std::{env, fmt};

use crate::{guest, workspace};

/// Names a `cni-shim` that was built some other way, or for another architecture.
const SHIM: &str = "LAB_SHIM";
/// Likewise, a `cni-shim-plugins`.
const NATIVE: &str = "LAB_NATIVE";
const BASELINE: &str = "LAB_BASELINE";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Component {
    /// The directory of Go plugins 0.9, which has flannel and speaks cniVersion up to 0.4.0.
    Plugins09,
    /// The directory of Go plugins 1.1.1: cniVersion up to 1.0.0.
    Plugins11,
    /// The directory of Go plugins 1.9.1 or later: cniVersion up to 1.1.0.
    Plugins19,
    /// The directory of containerd 1.6, with `ctr` and `runc`.
    Containerd16,
    /// The directory of containerd 2.x, likewise.
    Containerd2,
    /// The directory of netavark, with the loader `ld.so` and the libraries that it needs.
    Netavark,
    /// The program `cnitool`.
    Cnitool,
    /// The `cni-shim` of an earlier release, at the absolute path in `LAB_BASELINE`.
    Baseline,
    /// The workspace's `cni-shim`, or the one at the absolute path in `LAB_SHIM`.
    Shim,
    /// The workspace's `cni-shim-plugins`, or the one at the absolute path in `LAB_NATIVE`.
    Native,
    /// The directory of the kernel that `LAB_KERNEL` names, for a [`crate::Guest`].
    Kernel,
    /// The binary from which [`crate::K3s`] makes each release's `bin/cni`.
    Multicall,
    /// The directory that `make dist` writes, if `LAB_DIST` names it.
    Dist,
    /// A program in the directory that `CNI_SHIM_UPSTREAM` names.
    Upstream(&'static str),
    /// A program on `PATH`.
    Program(&'static str),
    /// A device of the machine, by its path.
    Device(&'static str),
}

impl Component {
    /// Where it is. The workspace's binaries are built first.
    pub fn path(self) -> PathBuf {
        match self.package() {
            Some(package) => workspace::build(package).join(self.to_string()),
            None => self.find().unwrap_or_else(|| panic!("{}", self.remedy())),
        }
    }

    /// Why a test cannot have it, if so.
    pub fn missing(self) -> Option<String> {
        let available = self.package().is_some() || self.find().is_some();
        (!available).then(|| self.remedy())
    }

    fn package(self) -> Option<&'static str> {
        match self {
            Self::Shim if env::var_os(SHIM).is_none() => Some("cni-shim"),
            Self::Native if env::var_os(NATIVE).is_none() => Some("cni-shim-plugins"),
            Self::Multicall => Some("cni-shim-lab"),
            _ => None,
        }
    }

    fn find(self) -> Option<PathBuf> {
        let cached = || workspace::root().join("target/lab").join(self.to_string());
        let path = match self {
            Self::Upstream(name) => PathBuf::from(env::var_os("CNI_SHIM_UPSTREAM")?).join(name),
            // Left unresolved: a link's name may choose what the program does.
            Self::Program(name) => {
                return env::split_paths(&env::var_os("PATH")?)
                    .chain(["/usr/sbin".into()])
                    .map(|dir| dir.join(name))
                    .find(|path| path.is_file());
            }
            Self::Device(path) => path.into(),
            Self::Shim => env::var_os(SHIM)?.into(),
            Self::Native => env::var_os(NATIVE)?.into(),
            Self::Baseline => env::var_os(BASELINE)?.into(),
            Self::Kernel => {
                cached().with_file_name(format!("linux-{}", env::var(guest::KERNEL).ok()?))
            }
            Self::Dist => env::var_os("LAB_DIST")?.into(),
            Self::Cnitool => cached().join("cnitool"),
            _ => cached(),
        };
        path.canonicalize().ok()
    }

    fn remedy(self) -> String {
        match self {
            Self::Upstream(_) => format!("needs {self} in the directory CNI_SHIM_UPSTREAM"),
            Self::Program(_) => format!("needs {self} on PATH"),
            Self::Device(_) => format!("needs the device {self}"),
            Self::Shim => format!("{SHIM} names no file"),
            Self::Native => format!("{NATIVE} names no file"),
            Self::Baseline => format!("needs {self}: name it in {BASELINE}"),
            Self::Kernel => format!("needs {self}: run `make kernel-test`"),
            Self::Dist => format!("needs {self}: run `make dist-test`"),
            _ => format!("needs {self}: run scripts/setup-lab.sh"),
        }
    }
}

impl fmt::Display for Component {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Plugins09 => "plugins-0.9",
            Self::Plugins11 => "plugins-1.1",
            Self::Plugins19 => "plugins-1.9",
            Self::Netavark => "netavark",
            Self::Containerd16 => "containerd-1.6",
            Self::Containerd2 => "containerd-2",
            Self::Cnitool => "cnitool",
            Self::Baseline => "an earlier release's cni-shim",
            Self::Shim => "cni-shim",
            Self::Native => "cni-shim-plugins",
            Self::Multicall => "lab-multicall",
            Self::Kernel => "a virtual machine",
            Self::Dist => "dist/",
            Self::Upstream(name) | Self::Program(name) | Self::Device(name) => name,
        })
    }
}
