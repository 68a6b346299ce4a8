//! Makes upstream's plugins reach the right rules.
//!
//! They run the first `iptables` in `PATH`. That is either iptables-legacy or iptables-nft, and
//! neither sees the rules of the other. A runtime's can differ from a shell's, as k3s's own does.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};
use cni_shim_kernel::process::{Program, STANDARD_PATH};

use crate::answer::Answer;
use crate::catalog::RuleKind;
use crate::k3s::K3s;
use crate::node::RUN_DIR;
use crate::pods::{Backend, Pods, rules};
use crate::store::disk;

pub struct Iptables {
    /// The runtime's `PATH` is known.
    is_runtimes: bool,
    /// That, or else the usual places and k3s's.
    path: Answer<OsString>,
    /// Where else to look for a program.
    other_dirs: Vec<PathBuf>,
    legacy: OnceLock<Answer<OsString>>,
    nft: OnceLock<Answer<OsString>>,
}

impl Iptables {
    pub fn new(runtimes_path: Option<OsString>, stable_dir: &Path) -> Self {
        let k3s =
            K3s::beside(stable_dir).and_then(|k3s| k3s.release()).map(|it| it.bin.join("aux"));
        let other_dirs = Vec::from_iter(env::split_paths(STANDARD_PATH).chain(k3s));
        let usual = env::join_paths(&other_dirs).unwrap_or_else(|_| STANDARD_PATH.into());
        let (is_runtimes, path) =
            (runtimes_path.is_some(), Answer::Known(runtimes_path.unwrap_or(usual)));
        Self { is_runtimes, path, other_dirs, legacy: OnceLock::new(), nft: OnceLock::new() }
    }

    /// A `PATH` under which plugins work on the rules of `backend`.
    pub fn path_to(&self, backend: Option<Backend>) -> &Answer<OsString> {
        let (known, mode) = match backend {
            Some(Backend::IptablesLegacy) => (&self.legacy, "legacy"),
            Some(Backend::IptablesNft) => (&self.nft, "nft"),
            _ => return &self.path,
        };
        known.get_or_init(|| {
            self.find(mode)
                .map_or_else(|error| Answer::unknown(format!("{error:#}")), Answer::Known)
        })
    }

    /// Where upstream's plugins must make a live pod's rules again, so that the runtime's DEL finds
    /// them. `None` stands for wherever the runtime's `PATH` leads.
    pub fn backend_for_new(&self, kind: RuleKind, pods: &Pods) -> Answer<Option<Backend>> {
        let choose = || -> Result<Option<Backend>> {
            let mut backends = rules::backends_with_chains(kind)?;
            if backends.len() > 1 {
                let live = || pods.not_dead().flat_map(|pod| &pod.rules);
                backends.retain(|backend| live().any(|rule| rule.backend == *backend));
            } else if backends.is_empty() && !rules::is_legacy_loaded(kind)? {
                // Without iptables-nft either, the plugin itself chooses nftables.
                let nft = Some(Backend::IptablesNft);
                return Ok(nft.filter(|_| matches!(self.path_to(nft), Answer::Known(_))));
            }
            backends.pop_first().filter(|_| backends.is_empty()).map(Some).context(
                "the runtime is not running, and nothing shows whether it uses iptables-legacy or \
                 iptables-nft; start the runtime, or a new pod that has such rules",
            )
        };
        match self.is_runtimes {
            true => Answer::Known(None),
            false => {
                choose().map_or_else(|error| Answer::unknown(format!("{error:#}")), Answer::Known)
            }
        }
    }

    /// `mode` is `legacy` or `nft`.
    fn find(&self, mode: &str) -> Result<OsString> {
        let path = self.path.required()?;
        let own = Vec::from_iter(env::split_paths(path).filter(|dir| dir.is_absolute()));
        let first = own.iter().map(|dir| dir.join("iptables")).find(|program| program.is_file());
        if first.is_some_and(|program| mode_of(&program, path) == Some(mode)) {
            return Ok(path.clone());
        }
        // Both are one program with many names, and go by the name that they are called by.
        let names = [format!("xtables-{mode}-multi"), format!("iptables-{mode}")];
        let dirs = own.iter().chain(&self.other_dirs);
        let program = dirs
            .flat_map(|dir| names.iter().map(move |name| dir.join(name)))
            .find(|it| it.is_file());
        let program = program
            .with_context(|| format!("those rules are in iptables-{mode}; install that program"))?;

        let dir = Path::new(RUN_DIR).join(format!("iptables-{mode}"));
        disk::remove(&dir)?;
        disk::ensure_dir(&dir, disk::PRIVATE_DIR)?;
        for name in ["iptables", "ip6tables"] {
            symlink(&program, dir.join(name))
                .with_context(|| format!("cannot write in {}", dir.display()))?;
        }
        Ok(env::join_paths([dir].into_iter().chain(own))?)
    }
}

/// Before release 1.8 there was only the legacy one, and its version does not say so.
fn mode_of(iptables: &Path, path: &OsStr) -> Option<&'static str> {
    let (env, timeout) = (&[("PATH".as_ref(), path)], Duration::from_secs(10));
    let output =
        Program { path: iptables, args: &["--version"], env, stdin: b"", timeout }.run().ok()?;
    let is_nft = String::from_utf8_lossy(&output.stdout).contains("nf_tables");
    output.status.success().then_some(if is_nft { "nft" } else { "legacy" })
}
