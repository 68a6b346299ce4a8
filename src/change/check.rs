//! Refuses a target on which pods would fail, unless `--force` is given.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Result, bail};

use super::plan::{StoreFate, Target};
use super::snapshot::Snapshot;
use super::workspace::Workspace;
use super::{Options, Request};
use crate::names::PluginName;
use crate::preflight::{self, View};
use crate::store::Build;
use crate::text;
use crate::trial::{self, Builds, Scope, Trial};

/// The error of a change that its trial refused.
#[derive(Debug)]
pub struct FailedTrial {
    message: String,
    pub trial: Trial,
}

impl fmt::Display for FailedTrial {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for FailedTrial {}

pub fn check(
    options: &Options,
    request: &Request,
    workspace: &Workspace,
    snapshot: &Snapshot,
    target: &mut Target,
) -> Result<()> {
    let refusal =
        if matches!(request, Request::Uninstall) { "refused to uninstall" } else { "refused" };
    let objections = target.objections.clone();
    refuse(options, target, refusal, objections)?;
    if target.store != StoreFate::Sound {
        return Ok(());
    }

    let (store, stage) = (&options.store, &workspace.stage);
    let locate = &|name: &PluginName, build: &Build| {
        let staged =
            stage.file(&build.digest).and_then(|_| stage.runnable(name, &build.digest).ok());
        staged.unwrap_or_else(|| store.build_path(name, build))
    };
    let (served, replaced) = (target.served(), BTreeSet::from_iter(target.top.keys().cloned()));
    let after =
        View { store, table: &served, bundles: &target.bundles, replaced: &replaced, locate };
    // The files that are replaced are in the baseline, unless they are no plugins.
    let mut in_baseline = replaced.clone();
    in_baseline
        .retain(|it| target.baseline.contains_key(it) || snapshot.occupant(it).file().is_some());
    let before = View { table: &target.baseline, replaced: &in_baseline, ..after };

    let builds = |view: &View| Builds::of(store, view.table, view.bundles, view.replaced, locate);
    let active = builds(&View { bundles: &snapshot.store.bundles, ..before });
    let candidate = builds(&after);

    let (new, old) = preflight::compare(&before, &after, &snapshot.configurations.needs);
    let new = new.iter().map(ToString::to_string).collect();
    refuse(options, target, "refused, since pods would fail", new)?;
    target.remarks.warnings.extend(old.iter().map(ToString::to_string));

    take_trial(options, request, snapshot, &candidate, &active, target)
}

/// Tries the networks that `candidate` gives another build. A repair gives none.
fn take_trial(
    options: &Options,
    request: &Request,
    snapshot: &Snapshot,
    candidate: &Builds,
    active: &Builds,
    target: &mut Target,
) -> Result<()> {
    if options.no_trial || candidate == active {
        return Ok(());
    }
    let networks = &snapshot.configurations.networks;
    if request.is_on_call() && !networks.is_empty() {
        // This tells the calls that wait for this sync to go on without it.
        options.store.note_trial_start();
    }
    let trial = trial::run(networks, candidate, active, Scope::Changed);
    refuse(
        options,
        target,
        "refused, since the trial did not end",
        Vec::from_iter(trial.aborted.clone()),
    )?;
    // Only a trial that runs can lift the refusal of a k3s release.
    let upgrading = snapshot.k3s.as_ref().filter(|k3s| matches!(k3s.upgrade, Some(Ok(_))));
    if let Some(message) = upgrading.and_then(|k3s| k3s.earlier_refusal.clone())
        && trial.unavailable.is_some()
        && !options.force
    {
        bail!(FailedTrial { message, trial });
    }
    if let Err(refusal) =
        refuse(options, target, "refused, since a trial pod fails", trial.regressions())
    {
        bail!(FailedTrial { message: refusal.to_string(), trial });
    }
    target.remarks.warnings.extend(trial.warnings());
    target.remarks.trial = Some(trial).filter(|trial| *trial != Trial::default());
    Ok(())
}

/// Fails with `reasons`, if there are any. Under `--force` they are only warnings.
fn refuse(
    options: &Options,
    target: &mut Target,
    refusal: &str,
    reasons: Vec<String>,
) -> Result<()> {
    if !reasons.is_empty() && !options.force {
        let reasons: String =
            reasons.iter().map(|it| format!("\n  {}", text::visible(it))).collect();
        bail!("{refusal} (--force overrides){reasons}");
    }
    target.remarks.warnings.extend(reasons.iter().map(|reason| format!("forced: {reason}")));
    Ok(())
}
