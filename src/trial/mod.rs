//! Tries the node's networks with a set of builds, on a throwaway node. See `docs/trial.md`.
//!
//! A [`Subject`] and some [`Builds`] give a [`Script`]. Its [`steps`] are taken in a [`sandbox`],
//! under a [`root`] of their own. Nothing here knows of changes, or writes to the real node.

mod expected;
mod report;
mod root;
mod sandbox;
mod script;
mod stand_in;
mod steps;
mod subject;
mod traffic;

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use cni_shim_kernel::process::STANDARD_PATH;

pub use self::report::{Step, Trial, Tried, Verdict};
use self::script::Script;
use self::stand_in::Uplink;
pub use self::stand_in::{IPAM_FLAG, serve_ipam};
pub use self::subject::{Builds, Subject, Subjects};
use crate::k3s::K3s;
use crate::{node, os, text};

/// Which networks take the trial.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    All,
    /// Those that would run another build, up to the first that regresses.
    Changed,
}

/// Tries `candidate`. Where it fails a step, `active` takes the same trial, to tell a regression
/// from what fails anyway.
pub fn run(subjects: &[Subject], candidate: &Builds, active: &Builds, scope: Scope) -> Trial {
    let mut trial = Trial::default();
    for subject in subjects {
        let (new, old) = (Script::new(subject, candidate), Script::new(subject, active));
        let mut tried = describe(subject, &new, &old);
        if scope == Scope::Changed && tried.changed.is_empty() {
            continue;
        }
        // Preflight has already told a change what is missing with or without it.
        let missing = find_plugins(&new, &old);
        tried
            .steps
            .extend(missing.filter(|it| scope == Scope::All || it.result == Verdict::Regressed));
        match compare(&new, &old, &candidate.stable_dir) {
            Ok(steps) => tried.steps.extend(steps),
            Err(error) => return Trial { unavailable: Some(format!("{error:#}")), ..trial },
        }
        if scope == Scope::All || !tried.steps.is_empty() {
            trial.networks.push(tried);
        }
        if scope == Scope::Changed && !trial.regressions().is_empty() {
            break;
        }
    }
    trial
}

fn describe(subject: &Subject, new: &Script, old: &Script) -> Tried {
    let programs =
        || new.programs.iter().enumerate().flat_map(|(at, all)| all.iter().map(move |it| (at, it)));
    let active = |at: usize, name: &str| old.programs.get(at)?.get(name);
    let changed = programs().filter(|(at, (name, path))| active(*at, name) != Some(path));
    Tried {
        network: subject.network.name.clone(),
        file: subject.file.clone(),
        plugins: programs().map(|(_, (name, _))| name.clone()).collect(),
        changed: changed
            .map(|(_, (name, _))| name.clone())
            .chain(&new.missing - &old.missing)
            .collect(),
        steps: Vec::new(),
        not_tried: new.not_tried.clone(),
    }
}

/// A step that fails, if the network needs a plugin that the candidate lacks.
fn find_plugins(new: &Script, old: &Script) -> Option<Step> {
    new.missing.first()?;
    let mut step = Step::new("find the plugins".into(), Duration::ZERO);
    step.fail(&text::list(&new.missing), "not installed");
    if old.missing.is_empty() {
        step.result = Verdict::Regressed;
    }
    Some(step)
}

fn compare(new: &Script, old: &Script, stable_dir: &Path) -> Result<Vec<Step>> {
    let mut steps = perform(new, stable_dir)?;
    let mut failed = steps.iter_mut().filter(|step| step.result == Verdict::Failed).peekable();
    if failed.peek().is_some() && new.programs != old.programs {
        let control = perform(old, stable_dir)?;
        for step in failed {
            if control.iter().any(|it| it.step == step.step && it.result == Verdict::Passed) {
                step.result = Verdict::Regressed;
            }
        }
    }
    Ok(steps)
}

fn perform(script: &Script, stable_dir: &Path) -> Result<Vec<Step>> {
    if !script.can_run() {
        return Ok(Vec::new());
    }
    let uplink = Uplink::like_real(script.expected.master.as_deref());
    let env = [("PATH".into(), program_path(stable_dir)), ("TMPDIR".into(), "/run".into())];
    sandbox::run(|| steps::take(script, &uplink, &env))
}

/// Where plugins find `iptables` and `nft`: in the runtime's `PATH`, in the usual places, or among
/// those that k3s brings. Links are resolved, as NixOS's lead through `/run`.
fn program_path(stable_dir: &Path) -> OsString {
    let runtimes = node::runtime_variable("PATH").unwrap_or_default();
    let k3s = K3s::beside(stable_dir).and_then(|k3s| k3s.release());
    let dirs = env::split_paths(&runtimes).chain(env::split_paths(STANDARD_PATH));
    let dirs = dirs.chain(k3s.map(|release| release.bin.join("aux")));
    let dirs: Vec<PathBuf> =
        dirs.filter(|dir| dir.is_absolute()).map(|dir| os::real_path(&dir)).collect();
    env::join_paths(dirs).unwrap_or_else(|_| STANDARD_PATH.into())
}
