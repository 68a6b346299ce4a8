//! The outcome of a trial. Text and JSON both come from it.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::text;

/// The most characters that are kept of a plugin's error.
const ERROR_MAX: usize = 600;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Trial {
    pub networks: Vec<Tried>,
    /// Why no trial can run here, if so.
    pub unavailable: Option<String>,
    /// Why the trial did not run to its end, if so. Then nothing is proven.
    pub aborted: Option<String>,
}

/// The trial of one network.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Tried {
    pub network: String,
    pub file: PathBuf,
    /// The plugins that were run.
    pub plugins: BTreeSet<String>,
    /// The plugins whose build is not the active one.
    pub changed: BTreeSet<String>,
    /// The steps of the last run.
    pub steps: Vec<Step>,
    /// A step that failed in the first run, which no later run repeated.
    pub failed_once: Option<Step>,
    /// What was left out or had a stand-in, and why.
    pub not_tried: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// No two steps of a network have the same name.
    pub step: String,
    pub milliseconds: f64,
    pub result: Verdict,
    /// How many calls of plugins succeeded in it.
    pub calls: usize,
    /// For a failure: the plugin that failed, or whose work the step tests.
    pub plugin: Option<String>,
    pub error: Option<String>,
    /// What else helps to judge the failure.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Passed,
    /// The step fails, and the active builds do not pass it either.
    Failed,
    /// The step fails, and the active builds pass it.
    Regressed,
    /// The step fails, and this node's runtime never takes it.
    Harmless,
}

impl Step {
    pub(super) fn new(step: String, time: Duration) -> Self {
        let milliseconds = (time.as_micros() / 100) as f64 / 10.0;
        let (result, notes) = (Verdict::Passed, Vec::new());
        Self { step, milliseconds, result, calls: 0, plugin: None, error: None, notes }
    }

    pub(super) fn fail(&mut self, plugin: &str, error: &str) {
        self.result = Verdict::Failed;
        self.plugin = Some(plugin.into());
        self.error = Some(text::excerpt(error, ERROR_MAX));
    }

    /// Whether it shows a fault that real pods would meet.
    pub fn has_failed(&self) -> bool {
        matches!(self.result, Verdict::Failed | Verdict::Regressed)
    }

    /// Whether it failed, and in `control` passed or got further along the chain.
    pub(super) fn is_worse_than(&self, control: &[Self]) -> bool {
        let is_better = |it: &Self| it.result == Verdict::Passed || it.calls > self.calls;
        self.has_failed() && control.iter().any(|it| it.step == self.step && is_better(it))
    }

    /// "bridge: the plugin's own words", or nothing for a step that passed.
    pub fn fault(&self) -> Option<String> {
        let notes = String::from_iter(self.notes.iter().map(|note| format!("; {note}")));
        Some(format!("{}: {}{notes}", self.plugin.as_ref()?, self.error.as_ref()?))
    }
}

/// "passed 14 steps", "failed 1 of 14 steps", or "passed 13 of 14 steps" with the reason why that
/// is enough.
pub fn summary<'a>(steps: impl IntoIterator<Item = &'a Step>) -> String {
    let steps = Vec::from_iter(steps);
    let all = text::count(steps.len(), "step");
    let failed = steps.iter().filter(|step| step.has_failed()).count();
    let harmless = Vec::from_iter(steps.iter().filter(|step| step.result == Verdict::Harmless));
    match harmless.first() {
        _ if steps.is_empty() => "no steps taken".into(),
        _ if failed > 0 => format!("failed {failed} of {all}"),
        None => format!("passed {all}"),
        Some(Step { step, notes, .. }) => {
            let (passed, why) = (steps.len() - harmless.len(), notes.join("; "));
            format!("passed {passed} of {all}; \"{step}\" failed, but {why}")
        }
    }
}

impl Tried {
    pub fn summary(&self) -> String {
        let remark = if self.failed_once.is_some() { ", after it had failed once" } else { "" };
        format!("{}{remark}", summary(&self.steps))
    }

    fn describe(&self, step: &Step) -> Option<String> {
        let (network, file) = (&self.network, self.file.display());
        let (name, fault) = (&step.step, step.fault()?);
        // flannel and bridge pass a delegate's error on as their own, so name the suspects.
        let changed = text::list(&self.changed);
        Some(format!("network {network} ({file}), step \"{name}\": {fault} (changed: {changed})"))
    }
}

impl Trial {
    /// For each network that the candidate breaks, the first step that shows it.
    pub fn regressions(&self) -> Vec<String> {
        self.first_faults(Verdict::Regressed).collect()
    }

    /// What a change that goes on should still tell the operator.
    pub fn warnings(&self) -> Vec<String> {
        let failures = self.first_faults(Verdict::Failed);
        let failures = failures
            .map(|it| format!("a trial pod fails, and does no better on the active builds: {it}"));
        let once = self.networks.iter().filter_map(|it| it.describe(it.failed_once.as_ref()?));
        let once = once.map(|it| format!("a trial pod failed once, so real pods may too: {it}"));
        let unavailable = self.unavailable.iter().map(|why| format!("no trial was made: {why}"));
        let untried = self.networks.iter().filter_map(|tried| {
            let names = Some(&tried.changed - &tried.plugins).filter(|names| !names.is_empty())?;
            Some(format!("no trial was made of {} in network {}", text::list(names), tried.network))
        });
        failures.chain(once).chain(untried).chain(unavailable).collect()
    }

    fn first_faults(&self, verdict: Verdict) -> impl Iterator<Item = String> {
        self.networks.iter().filter_map(move |tried| {
            tried.describe(tried.steps.iter().find(|step| step.result == verdict)?)
        })
    }
}
