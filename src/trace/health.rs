//! From the latest outcomes to whether pods get through.

use super::attempt::{Ending, Outcome};
use super::failures::Cause;
use super::ledger::Ledger;
use crate::names::Time;

/// Seconds for which a failure counts. kubelet tries again far sooner.
pub const WINDOW: u64 = 10 * 60;
/// After this many starts in a row, failures that came and went are over.
const STEADY: usize = 5;

pub struct Trouble<'a> {
    /// From the first failure that counts to the latest outcome.
    pub outcomes: &'a [Outcome],
    /// The failures since a pod last started, on any build.
    pub stuck: &'a [Outcome],
    /// The latest with a plugin's words, or else the latest.
    pub cause: Option<&'a Cause>,
}

impl Ledger {
    /// What is wrong, unless pods start. One outage is over with the first pod that starts on the
    /// active builds. Failures that come and go are over only after a run of starts.
    pub fn trouble(&self, now: Time) -> Option<Trouble<'_>> {
        let outcomes = self.since_steady(now);
        let runs = outcomes.chunk_by(|a, b| a.has_failed() == b.has_failed());
        let (last, mut failures) = (outcomes.last()?, runs.filter(|run| run[0].has_failed()));
        let latest = failures.next_back()?;
        let is_cured = latest.iter().all(|it| it.generation != last.generation);
        if !last.has_failed() && is_cured || last.result == Ending::Started && failures.count() == 0
        {
            return None;
        }
        Some(self.trouble_in(outcomes))
    }

    /// The same from the first failure that `is_lasting`, whatever has started since. One that came
    /// soon after the builds had `changed` never expires: deleting its pod must not resume a rollout.
    pub fn lasting_trouble(
        &self,
        now: Time,
        changed: Option<Time>,
        is_lasting: impl Fn(&Outcome) -> bool,
    ) -> Option<Trouble<'_>> {
        let is_current = |it: &Outcome| changed.into_iter().chain([now]).any(|at| is_near(it, at));
        let first = self.outcomes.iter().position(|it| is_lasting(it) && is_current(it))?;
        Some(self.trouble_in(&self.outcomes[first..]))
    }

    fn trouble_in<'a>(&'a self, outcomes: &'a [Outcome]) -> Trouble<'a> {
        let causes = || {
            outcomes.iter().rev().filter(|it| it.has_failed()).filter_map(|it| self.cause_of(it))
        };
        let cause = causes().find(|it| it.traced).or_else(|| causes().next());
        let stuck = outcomes.rsplit(|it| !it.has_failed()).next().unwrap_or_default();
        Trouble { outcomes, stuck, cause }
    }

    /// Whether the next pod's calls must be traced: pods fail, or it is still unknown why one did.
    pub fn needs_tracing(&self, now: Time) -> bool {
        let mut failed = self.since_steady(now).iter().filter(|it| it.has_failed()).peekable();
        self.trouble(now).is_some()
            || failed.peek().is_some()
                && !failed.any(|it| self.cause_of(it).is_some_and(|it| it.traced))
    }

    /// The outcomes from the first recent failure that no run of starts has followed.
    fn since_steady(&self, now: Time) -> &[Outcome] {
        let recent = self.outcomes.rsplit(|it| !is_near(it, now)).next().unwrap_or_default();
        let is_steady = |run: &[Outcome]| run.iter().all(|it| it.result == Ending::Started);
        let since =
            &recent[recent.windows(STEADY).rposition(is_steady).map_or(0, |at| at + STEADY)..];
        &since[since.iter().position(Outcome::has_failed).unwrap_or(since.len())..]
    }
}

fn is_near(outcome: &Outcome, time: Time) -> bool {
    time.0.abs_diff(outcome.time().0) <= WINDOW
}
