//! Asks a running containerd's own program which release it is, and what it makes of its files.
//! kubelet is asked only for its release.
//!
//! Releases differ in how they read a file, and distributions change the defaults: Debian's 2.1
//! searches `/usr/lib/cni` first. Only the program knows.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use cni_shim_kernel::process::{Output, Program};
use serde::{Deserialize, Serialize};
use toml::Table;

use super::memo::Memo;
use super::process::Process;
use super::stamp::Stamp;
use crate::text;

const TIMEOUT: Duration = Duration::from_secs(10);

/// A major and a minor version.
pub type Release = (u32, u32);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub release: Release,
    pub config: Config,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Config {
    /// The whole configuration, with its imports and the program's defaults.
    Merged(Table),
    /// The program's reason for refusing the files.
    Refused(String),
    Untold,
}

/// The file that `daemon` runs, even if a package upgrade has replaced it since.
pub fn program_of(daemon: &Process) -> Option<PathBuf> {
    let is_its = |path: &PathBuf| {
        path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(daemon.name.as_bytes()))
    };
    match daemon.executable() {
        Some(executable) => is_its(&executable).then(|| daemon.executable_link()),
        // Reading that link takes CAP_SYS_PTRACE.
        None => daemon.args.first().map(PathBuf::from).filter(|it| it.is_absolute()).filter(is_its),
    }
}

/// `files` are `config` and its imports.
///
/// Starting containerd takes about 30 MiB, and one command looks for the runtime several times. So
/// the answer is kept for as long as the files and the program stay the same.
pub fn ask(program: &Path, config: &Path, files: &[(PathBuf, Table)]) -> Option<Answer> {
    static LAST: Mutex<Option<(String, Answer)>> = Mutex::new(None);
    // containerd may refuse a file that gives the same table as one that it takes.
    let stamps = Vec::from_iter(files.iter().map(|(path, _)| Stamp::of(path)));
    let question = format!("{:?} {config:?} {files:?} {stamps:?}", Stamp::of(program)?);
    let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, answer)) = last.as_ref().filter(|(asked, _)| *asked == question) {
        return Some(answer.clone());
    }
    let memo = Memo { name: "containerd".into(), question };
    if let Some(answer) = memo.recall() {
        return Some(answer);
    }

    let release = release_of(program)?;
    // 2.0 migrates an older file when it starts, but not when it prints its configuration.
    let told = if release == (2, 0) { Some(Config::Untold) } else { dump(program, config) };
    let config = match told {
        // The cause of a failure may pass, so a failure is not kept.
        None => return Some(Answer { release, config: Config::Untold }),
        Some(config @ Config::Refused(_)) => return Some(Answer { release, config }),
        Some(config) => config,
    };
    let answer = Answer { release, config };
    memo.keep(&answer);
    *last = Some((memo.question, answer.clone()));
    Some(answer)
}

/// The release of a kubelet. Its program is as costly to start as containerd's.
pub fn kubelet_release(program: &Path) -> Option<Release> {
    let memo = Memo { name: "kubelet".into(), question: format!("{:?}", Stamp::of(program)?) };
    memo.recall().or_else(|| release_of(program).inspect(|release| memo.keep(release)))
}

fn dump(program: &Path, config: &Path) -> Option<Config> {
    let output = run(program, &["--config", config.to_str()?, "config", "dump"])?;
    if output.status.success() {
        return String::from_utf8_lossy(&output.stdout).parse().ok().map(Config::Merged);
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    let reason = stderr.lines().rev().find_map(|line| line.strip_prefix("containerd: "))?;
    Some(Config::Refused(text::excerpt(reason, 300)))
}

fn run(path: &Path, args: &[&str]) -> Option<Output> {
    Program { path, args, env: &[], stdin: b"", timeout: TIMEOUT }.run().ok()
}

/// Reads a line such as `containerd github.com/containerd/containerd/v2 v2.1.4 75cb2b7`, or
/// `Kubernetes v1.34.1`.
fn release_of(program: &Path) -> Option<Release> {
    let banner = String::from_utf8(run(program, &["--version"])?.stdout).ok()?;
    let (["containerd", _, version, ..] | ["Kubernetes", version, ..]) =
        Vec::from_iter(banner.split_whitespace())[..]
    else {
        return None;
    };
    let mut numbers = version.trim_start_matches('v').split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}
