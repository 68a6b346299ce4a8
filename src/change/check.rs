//! Checks a target's new builds against the configurations and on trial pods. It writes nothing.
//!
//! The builds that came by themselves go first, and one that fails is rejected. What the operator
//! asked for comes on top of those, and if it fails, the whole change is refused.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Result, bail};

use super::inspect::Inventory;
use super::request::{Options, Request};
use super::rulings::Rulings;
use super::snapshot::{Configurations, Snapshot};
use super::target::{StoreFate, Target, digest_in};
use crate::names::{Digest, PluginName};
use crate::preflight::{self, Kind, View};
use crate::secrets::Secrets;
use crate::source::Stage;
use crate::store::{Build, Judge, Row, Standing, Table};
use crate::trial::{self, Builds, Scope, Trial};
use crate::{catalog, text};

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

pub struct Checker<'a> {
    pub options: &'a Options,
    pub request: &'a Request,
    pub stage: &'a Stage,
    pub snapshot: &'a Snapshot,
    pub target: &'a Target,
}

/// How one table fares beside another.
#[derive(Default)]
struct Comparison {
    failure: Option<Failure>,
    trial: Option<Trial>,
    warnings: Vec<String>,
}

struct Failure {
    /// `None` if the check did not end, which says nothing about the builds.
    judge: Option<Judge>,
    message: String,
}

type Named<'a> = (&'a PluginName, &'a Row);

impl Checker<'_> {
    /// Returns false if it has ruled a build out, so that the change must be planned again.
    pub fn check(&self, inventory: &Inventory, rulings: &mut Rulings) -> Result<bool> {
        let (mut objections, mut warnings) = (self.target.objections.clone(), Vec::new());
        let is_uninstall = self.target.store == StoreFate::Removed;
        let lost = inventory.lost.iter().filter(|_| is_uninstall);
        objections.extend(lost.map(|(name, problem)| format!("{name} would be lost: {problem}")));
        let refusal = if is_uninstall { "refused to uninstall" } else { "refused" };
        if let Some(message) = self.refusal(refusal, objections, &mut warnings) {
            bail!(message);
        }
        if self.target.store == StoreFate::Sound {
            let Some(arrived) = self.check_arrivals(rulings) else { return Ok(false) };
            let table = self.target.layers.resolve();
            let comparison = self.compare(&arrived, &table, Scope::Changed);
            match comparison {
                Comparison {
                    failure: Some(Failure { judge: Some(_), message }),
                    trial: Some(trial),
                    ..
                } => bail!(FailedTrial { message, trial }),
                Comparison { failure: Some(failure), .. } => bail!(failure.message),
                passed => self.admit(&changed(&arrived, &table), passed, rulings),
            }
        }
        rulings.warnings.extend(warnings);
        Ok(true)
    }

    /// Checks the arrivals that are to serve, and the active builds that are still untried. Returns
    /// the baseline with those arrivals, unless one of them is ruled out.
    fn check_arrivals(&self, rulings: &mut Rulings) -> Option<Table> {
        let (Target { baseline, arrivals, .. }, stored) = (self.target, &self.snapshot.store);
        let (table, networks) =
            (self.target.layers.resolve(), &self.snapshot.configurations.networks);
        let serves = |(name, row): &(&PluginName, &Row)| {
            digest_in(&table, name) == Some(&row.build.digest)
                && !rulings.postponed.contains_key(&row.build.digest)
        };
        let earlier = |name, row: &Row| stored.state.standings.of(name, &row.build.digest);
        let is_due = |(name, row): &(_, &Row)| {
            self.request.is_thorough() && earlier(*name, row).is_untried()
        };
        let untried = Vec::from_iter(baseline.iter().filter(serves).filter(is_due));

        let (mut before, mut after) = (baseline.clone(), baseline.clone());
        after.extend(arrivals.iter().filter(serves).map(|(name, row)| (name.clone(), row.clone())));
        for (name, _) in &untried {
            let fallback = stored.fallback(&stored.state, name).and_then(|it| it.layers.top(name));
            before.extend(fallback.map(|wish| ((*name).clone(), wish.row.clone())));
        }
        let scope = if untried.is_empty() { Scope::Changed } else { Scope::All };
        let suspects = changed(&before, &after);
        if suspects.is_empty() && untried.is_empty() {
            return Some(after);
        }

        let comparison = self.compare(&before, &after, scope);
        if let Some(failure) = &comparison.failure {
            self.rule_out(&before, &suspects, failure, comparison.trial.as_ref(), rulings);
            rulings.trial = comparison.trial.or(rulings.trial.take());
            return suspects.is_empty().then_some(after);
        }
        // A refused k3s release is being retried. Only the check that refused it can take that back.
        let upheld = suspects.iter().find(|(name, row)| match earlier(name, row) {
            Standing::Rejected { by: Judge::Trial, .. } => {
                self.obstacle(name, &comparison).is_some()
            }
            Standing::Rejected { .. } => networks.is_empty() && !self.is_waived(),
            _ => false,
        });
        if let Some((name, row)) = upheld {
            rulings.standings.insert(key(name, row), earlier(name, row).clone());
            return None;
        }
        self.admit(&[suspects, untried].concat(), comparison, rulings);
        Some(after)
    }

    /// Finds which of several files is at fault, by trying each alone. If none fails alone, those
    /// that the trial ran fail together.
    fn rule_out(
        &self,
        before: &Table,
        suspects: &[Named],
        failure: &Failure,
        trial: Option<&Trial>,
        rulings: &mut Rulings,
    ) {
        let was_run = |name: &PluginName| trial.is_some_and(|trial| has_run(trial, name));
        let has_run_any = suspects.iter().any(|(name, _)| was_run(name));
        let mut files = BTreeMap::<&Digest, Table>::new();
        for (name, row) in suspects {
            files.entry(&row.build.digest).or_default().insert((*name).clone(), (*row).clone());
        }
        files.retain(|_, rows| !has_run_any || rows.keys().any(was_run));
        let alone = |rows: &Table| {
            let after = before.clone().into_iter().chain(rows.clone()).collect();
            self.compare(before, &after, Scope::Changed).failure
        };
        let mut failures = BTreeMap::new();
        if files.len() > 1 && failure.judge.is_some() {
            failures.extend(files.iter().filter_map(|(it, rows)| Some((*it, alone(rows)?))));
        }
        for (digest, rows) in files {
            match failures.get(digest).or(failures.is_empty().then_some(failure)) {
                Some(Failure { judge: Some(by), message }) => {
                    let rejected = Standing::Rejected { by: *by, reason: self.for_public(message) };
                    rulings
                        .standings
                        .extend(rows.iter().map(|it| (key(it.0, it.1), rejected.clone())));
                }
                Some(it) => drop(rulings.postponed.insert(digest.clone(), it.message.clone())),
                None => {}
            }
        }
        if failure.judge.is_none() {
            rulings
                .warnings
                .push(format!("new builds wait for a later change: {}", failure.message));
        }
    }

    /// Gives their standings to builds that did not fail.
    fn admit(&self, builds: &[Named], comparison: Comparison, rulings: &mut Rulings) {
        let stored = &self.snapshot.store;
        for (name, row) in builds.iter().filter(|(name, _)| catalog::can_be_tried(name.as_str())) {
            let was_untried = stored.state.standings.of(name, &row.build.digest).is_untried();
            let is_alone = stored.fallback(&stored.state, name).is_none() && !self.is_waived();
            let fault = comparison.trial.as_ref().and_then(|trial| fault_with(trial, name));
            let standing = match (self.obstacle(name, &comparison), fault) {
                (Some(reason), _) if !stored.has_served(name, &row.build.digest) => {
                    Standing::Untried { reason }
                }
                (None, Some(fault)) if was_untried && is_alone => {
                    let reason = format!("there is no earlier build to compare with, and {fault}");
                    Standing::Untried { reason: self.for_public(&reason) }
                }
                (None, _) if was_untried => Standing::Unproven,
                _ => continue,
            };
            rulings.standings.insert(key(name, row), standing);
        }
        let mut warnings = comparison.warnings;
        warnings.retain(|warning| !rulings.warnings.contains(warning));
        rulings.warnings.extend(warnings);
        if !rulings.standings.values().any(Standing::is_rejected) {
            rulings.trial = comparison.trial.or(rulings.trial.take());
        }
    }

    /// A standing's reason goes to syslog and into the state, which anybody can read.
    fn for_public(&self, reason: &str) -> String {
        Secrets::of(self.snapshot.configurations.needs.iter().map(|it| &*it.config)).hide(reason)
    }

    fn is_waived(&self) -> bool {
        self.options.force || self.options.no_trial
    }

    /// Why no trial of `name` could run, unless the operator wanted none.
    fn obstacle(&self, name: &PluginName, comparison: &Comparison) -> Option<String> {
        let Configurations { networks, needs, .. } = &self.snapshot.configurations;
        if self.is_waived() || networks.is_empty() {
            return (!self.is_waived()).then(|| "the node had no network configuration".into());
        }
        let trial = comparison.trial.as_ref()?;
        let is_needed = needs.iter().any(|need| need.wins && need.plugin == name.as_str());
        let unrun = trial.networks.iter().find(|tried| tried.plugins.is_empty());
        let unrun = unrun.filter(|_| is_needed && !has_run(trial, name));
        let unrun = unrun.map(|it| format!("the trial left out {}", text::list(&it.not_tried)));
        trial.unavailable.clone().or(unrun)
    }

    fn compare(&self, before: &Table, after: &Table, scope: Scope) -> Comparison {
        let (store, stage, Self { snapshot, target, .. }) = (&self.options.store, self.stage, self);
        let locate = &|name: &PluginName, build: &Build| {
            let staged = stage.file(&build.digest).map(|_| stage.runnable(name, &build.digest));
            staged.and_then(Result::ok).unwrap_or_else(|| store.build_path(name, build))
        };
        // A link of k3s's goes on serving its name under a table that lacks the name.
        let replaced = |table: &Table| {
            let is_gone = |it: &&_| table.contains_key(*it) || snapshot.occupant(it).is_foreign();
            BTreeSet::from_iter(target.files.keys().filter(is_gone).cloned())
        };
        let (bundles, replaced) = (&target.bundles, [replaced(before), replaced(after)]);
        let before = View { store, table: before, bundles, replaced: &replaced[0], locate };
        let after = View { table: after, replaced: &replaced[1], ..before };

        let mut comparison = Comparison::default();
        let (new, old) = preflight::compare(&before, &after, &snapshot.configurations.needs);
        comparison.warnings.extend(old.iter().map(ToString::to_string));
        let judge = new.iter().any(|it| it.kind != Kind::Unchecked).then_some(Judge::Preflight);
        let mut fail = |judge, refusal, reasons| {
            let message = self.refusal(refusal, reasons, &mut comparison.warnings)?;
            Some(Failure { judge, message })
        };
        let problems = new.iter().map(ToString::to_string).collect();
        let failure = fail(judge, "refused, since pods would fail", problems);

        let builds = |it: View| Builds::of(store, it.table, it.bundles, it.replaced, locate);
        let active = builds(View { bundles: &snapshot.store.bundles, ..before });
        let (candidate, networks) = (builds(after), &snapshot.configurations.networks);
        let is_same = candidate == active && scope == Scope::Changed;
        if failure.is_some() || self.options.no_trial || is_same || networks.is_empty() {
            return Comparison { failure, ..comparison };
        }
        let trial = trial::run(networks, &candidate, &active, scope);
        let aborted = Vec::from_iter(trial.aborted.clone());
        let failure = fail(None, "refused, since the trial did not end", aborted).or_else(|| {
            fail(Some(Judge::Trial), "refused, since a trial pod fails", trial.regressions())
        });
        comparison.warnings.extend(trial.warnings());
        Comparison {
            failure,
            trial: Some(trial).filter(|it| *it != Trial::default()),
            ..comparison
        }
    }

    /// The message that refuses for `reasons`, if there are any. `--force` makes them warnings.
    fn refusal(&self, head: &str, reasons: Vec<String>, out: &mut Vec<String>) -> Option<String> {
        if reasons.is_empty() || self.options.force {
            out.extend(reasons.iter().map(|reason| format!("forced: {reason}")));
            return None;
        }
        let reasons =
            String::from_iter(reasons.iter().map(|it| format!("\n  {}", text::visible(it))));
        Some(format!("{head} (--force overrides){reasons}"))
    }
}

/// The rows of `after` whose builds `before` does not have.
fn changed<'a>(before: &Table, after: &'a Table) -> Vec<Named<'a>> {
    after.iter().filter(|(name, row)| digest_in(before, name) != Some(&row.build.digest)).collect()
}

fn key(name: &PluginName, row: &Row) -> (PluginName, Digest) {
    (name.clone(), row.build.digest.clone())
}

fn has_run(trial: &Trial, name: &PluginName) -> bool {
    trial.networks.iter().any(|tried| tried.plugins.contains(name.as_str()))
}

/// The first failure in a network that runs `name`.
fn fault_with(trial: &Trial, name: &PluginName) -> Option<String> {
    let networks = trial.networks.iter().filter(|tried| tried.plugins.contains(name.as_str()));
    let step = networks.flat_map(|it| &it.steps).find(|step| step.has_failed())?;
    Some(format!("a trial pod fails at \"{}\": {}", step.step, step.fault()?))
}
