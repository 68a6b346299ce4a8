//! Tries the node's networks with a set of builds, on a throwaway node. See `docs/builds.md`.
//!
//! A [`Subject`] and some [`Builds`] give a [`Script`]. Its [`steps`] are taken in a [`sandbox`],
//! under a [`root`] of their own. Nothing here knows of changes, or writes to the real node.

mod expected;
mod mounts;
mod offer;
mod pod;
mod report;
mod root;
mod sandbox;
mod script;
mod stand_in;
mod steps;
mod subject;
mod traffic;

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cni_shim_kernel::process::STANDARD_PATH;

pub use self::report::{Step, Trial, Tried, Verdict, summary};
use self::sandbox::Stopped;
use self::script::Script;
use self::stand_in::Uplink;
pub use self::stand_in::{IPAM_FLAG, serve_ipam};
pub use self::subject::{Builds, Subject, Subjects};
use crate::k3s::K3s;
use crate::{node, os, text};

/// A candidate that fails once where the active builds pass must then pass this many runs in a row.
const RETRIES: usize = 6;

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
        if scope == Scope::All || !tried.changed.is_disjoint(&tried.plugins) {
            match compare(&new, &old, &candidate.stable_dir) {
                Ok((steps, failed_once)) => {
                    tried.steps.extend(steps);
                    tried.failed_once = failed_once;
                }
                Err(Stopped::Unavailable(why)) => return Trial { unavailable: Some(why), ..trial },
                Err(Stopped::Aborted(why)) => return Trial { aborted: Some(why), ..trial },
            }
        }
        trial.networks.push(tried);
        if scope == Scope::Changed && !trial.regressions().is_empty() {
            break;
        }
    }
    trial
}

fn describe(subject: &Subject, new: &Script, old: &Script) -> Tried {
    let plugins = new.programs.iter().flat_map(|programs| programs.keys().cloned());
    let changed = new.needed.difference(&old.needed).map(|(name, _)| name.clone());
    let mut not_tried = new.not_tried.clone();
    if !new.can_run() && !new.missing.is_empty() {
        not_tried.push(format!("this network, as it lacks {}", text::list(&new.missing)));
    }
    Tried {
        network: subject.network.name.clone(),
        file: subject.file.clone(),
        plugins: plugins.filter(|_| new.can_run()).collect(),
        changed: changed.chain(&new.missing - &old.missing).collect(),
        steps: Vec::new(),
        failed_once: None,
        not_tried,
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

/// Returns the steps of the candidate's last run, and a step that failed in its first run only.
fn compare(
    new: &Script,
    old: &Script,
    stable_dir: &Path,
) -> Result<(Vec<Step>, Option<Step>), Stopped> {
    let mut steps = perform(new, stable_dir)?;
    if !steps.iter().any(Step::has_failed) || new.programs == old.programs {
        return Ok((steps, None));
    }
    // The candidate has failed, so from here on a trial that cannot run does not let it through.
    let again = |script| perform(script, stable_dir).map_err(|it| Stopped::Aborted(it.reason()));
    let first_worse = |control: &[Step]| steps.iter().find(|it| it.is_worse_than(control)).cloned();
    // A moment of heavy load must neither excuse a release nor refuse one. So a failure has to show
    // twice, in the active builds as in the candidate.
    let mut control = again(old)?;
    if first_worse(&control).is_none() {
        control = again(old)?;
    }
    let Some(mut first) = first_worse(&control) else { return Ok((steps, None)) };
    for run in 2..=1 + RETRIES {
        steps = again(new)?;
        for step in steps.iter_mut().filter(|step| step.is_worse_than(&control)) {
            step.result = Verdict::Regressed;
            if run > 2 {
                step.notes.push(format!("the trial failed 2 of {run} runs"));
            }
        }
        if steps.iter().any(|step| step.result == Verdict::Regressed) {
            return Ok((steps, None));
        }
    }
    first.notes.push(format!("the trial failed 1 of {} runs", 1 + RETRIES));
    Ok((steps, Some(first)))
}

fn perform(script: &Script, stable_dir: &Path) -> Result<Vec<Step>, Stopped> {
    if !script.can_run() {
        return Ok(Vec::new());
    }
    let uplink = Uplink::like_real(script.expected.master.as_deref());
    let program_dirs = program_dirs(stable_dir);
    let path = env::join_paths(&program_dirs).unwrap_or_else(|_| STANDARD_PATH.into());
    let env = [("PATH".into(), path), ("TMPDIR".into(), "/run".into())];
    sandbox::run(|| {
        script.root.enter(&program_dirs)?;
        steps::take(script, &uplink, &env)
    })
}

/// Where plugins find `iptables` and `nft`: in the runtime's `PATH`, in the usual places, or among
/// those that k3s brings. Links are resolved, as NixOS's lead through `/run`.
fn program_dirs(stable_dir: &Path) -> Vec<PathBuf> {
    let runtimes = node::runtime_variable(stable_dir, "PATH").unwrap_or_default();
    let k3s = K3s::beside(stable_dir).and_then(|k3s| k3s.release());
    let dirs = env::split_paths(&runtimes).chain(env::split_paths(STANDARD_PATH));
    let dirs = dirs.chain(k3s.map(|release| release.bin.join("aux")));
    dirs.filter(|dir| dir.is_absolute()).map(|dir| os::real_path(&dir)).collect()
}
