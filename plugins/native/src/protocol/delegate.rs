//! Calling another plugin: in this process if its name leads to this same build, else as a child.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs};

use cni_shim_entry::hosted;
use serde_json::Value;

use super::{
    Attachment, Call, Context, Error, Outcome, Plugin, Result, Verb, Version, find_plugin, json,
};

/// Real chains are two deep. A configuration that names its own plugin has no end.
const MAX_DEPTH: usize = 8;
static DEPTH: AtomicUsize = AtomicUsize::new(0);

pub enum Delegate {
    Native(&'static dyn Plugin),
    Program(PathBuf),
}

impl Delegate {
    /// Looks `name` up in `CNI_PATH`.
    pub fn find(name: &str) -> Result<Self> {
        if name.is_empty() || name.contains('/') {
            return Err(Error::new(format!("{name:?} is not a plugin's name")));
        }
        let search_path = env::var_os("CNI_PATH").unwrap_or_default();
        let path = find_plugin(name, &Vec::from_iter(env::split_paths(&search_path)));
        let path = path.ok_or_else(|| {
            Error::new(format!("there is no plugin {name:?} in {search_path:?}"))
                .details("install it, or correct the configuration's type")
        })?;
        Ok(match crate::plugin_named(name) {
            Some(plugin) if leads_here(&path) => Self::Native(plugin),
            _ => Self::Program(path),
        })
    }

    pub fn add(&self, attachment: &Attachment, config: &Value) -> Result<Outcome> {
        Ok(self.run(Verb::Add(attachment), config)?.unwrap_or_default())
    }

    /// Runs a verb that has no outcome.
    pub fn call(&self, verb: Verb, config: &Value) -> Result<()> {
        self.run(verb, config).map(drop)
    }

    fn run(&self, verb: Verb, config: &Value) -> Result<Option<Outcome>> {
        match self {
            Self::Native(plugin) => run_native(*plugin, verb, config),
            Self::Program(path) => run_program(path, verb, config),
        }
    }
}

/// Whether executing `path` would start the very file that this process runs, directly or by way
/// of a cni-shim entry.
fn leads_here(path: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let Some(own) = identity(Path::new("/proc/self/exe")) else { return false };
    let is_own = |path: &Path| identity(path) == Some(own);
    is_own(path) || hosted::build_behind(path).is_some_and(|build| is_own(&build))
}

fn run_native(plugin: &dyn Plugin, verb: Verb, config: &Value) -> Result<Option<Outcome>> {
    let call = Call::new(config.clone(), plugin.oldest_version())?;
    let outcome = if DEPTH.fetch_add(1, Ordering::Relaxed) < MAX_DEPTH {
        verb.run(plugin, &call)
    } else {
        Err(Error::new(format!("the configuration makes {} its own delegate", plugin.name())))
    };
    DEPTH.fetch_sub(1, Ordering::Relaxed);
    match outcome? {
        // The oldest results hold less, and the caller must act on no more than a child could say.
        Some(outcome) if call.version < Version::V0_3_0 => {
            Outcome::decode(&outcome.encode(call.version)?, call.version).map(Some)
        }
        outcome => Ok(outcome),
    }
}

fn run_program(path: &Path, verb: Verb, config: &Value) -> Result<Option<Outcome>> {
    let mut command = Command::new(path);
    command.env("CNI_COMMAND", verb.name()).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().cannot(format_args!("run {path:?}"))?;
    if let Some(mut stdin) = child.stdin.take() {
        // A plugin that stops reading has failed, and says why itself.
        let _ = stdin.write_all(config.to_string().as_bytes());
    }
    let output = child.wait_with_output().cannot(format_args!("wait for {path:?}"))?;
    let answer = serde_json::from_slice::<Value>(&output.stdout).ok();
    if !output.status.success() {
        let error = answer.and_then(|answer| json::decode(&answer).ok());
        let silent = || Error::new(format!("{path:?} gave no reason for its {}", output.status));
        return Err(error.unwrap_or_else(silent));
    }
    let Verb::Add(_) = verb else { return Ok(None) };
    let answer = answer.ok_or_else(|| Error::new(format!("the result of {path:?} is not JSON")))?;
    let stated = json::text(&answer, "cniVersion").or(json::text(config, "cniVersion"));
    let version = Version::parse(stated)
        .ok_or_else(|| Error::new(format!("the result of {path:?} has an unknown cniVersion")))?;
    Outcome::decode(&answer, version).map(Some)
}
