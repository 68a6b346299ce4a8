//! The failures on record: one row for each pod, plugin and error.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Span;
use crate::names::{BundleId, Digest, PluginName, Time};

/// A row has at most 2 KiB, so with the trace's two files the record stays under 5 MiB.
const ROWS_MAX: usize = 256;
/// Seconds after which a failure that comes again is news.
const QUIET: u64 = 15 * 60;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Failure {
    /// `namespace/name`.
    pub pod: String,
    /// That of the latest time.
    pub container: String,
    #[serde(flatten)]
    pub cause: Cause,
    pub count: usize,
    pub first: Time,
    pub last: Time,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Cause {
    pub verb: String,
    /// Absent if the pod reached no entry.
    pub plugin: Option<PluginName>,
    /// Absent for a foreign file.
    pub bundle: Option<BundleId>,
    pub sha256: Option<Digest>,
    pub interface: String,
    /// Whether the call was traced. If not, `error` only says where the chain stopped.
    pub traced: bool,
    pub error: String,
    /// The same with no value from a configuration.
    pub public_error: String,
}

/// The failures of all pods with one plugin and error.
#[derive(Debug, Serialize)]
pub struct Group {
    /// The latest.
    #[serde(flatten)]
    pub cause: Cause,
    pub pods: Vec<String>,
    pub count: usize,
    pub first: Time,
    pub last: Time,
}

/// Oldest first, by their last time.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Failures(pub Vec<Failure>);

impl Cause {
    pub fn of(span: &Span) -> Self {
        let or_hung =
            |it: &Option<_>| it.clone().unwrap_or("it did not answer, and was killed".into());
        Self {
            verb: span.verb.clone(),
            plugin: Some(span.plugin.clone()),
            bundle: span.bundle.clone(),
            sha256: span.sha256.clone(),
            interface: span.interface.clone(),
            traced: true,
            error: or_hung(&span.error),
            public_error: or_hung(&span.public_error),
        }
    }

    /// Whether two failures of one pod may have the same words, whatever the builds.
    pub fn says_the_same(&self, other: &Self, pod: &str) -> bool {
        !self.traced || !other.traced || self.gist(pod) == other.gist(pod)
    }

    /// Errors name the pod, and its container, addresses and links, which differ each time.
    fn gist(&self, pod: &str) -> String {
        let (namespace, name) = pod.split_once('/').unwrap_or_default();
        let words = self.error.split(|c: char| !c.is_alphanumeric() && c != '-' && c != '.');
        words
            .filter(|it| ![namespace, name].contains(it) && !it.contains(char::is_numeric))
            .collect()
    }
}

/// "ADD of bridge (core@1.9.1): its words", for any reader.
impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.verb)?;
        self.plugin.iter().try_for_each(|plugin| write!(f, " of {plugin}"))?;
        self.bundle.iter().try_for_each(|bundle| write!(f, " ({bundle})"))?;
        write!(f, ": {}", self.public_error)
    }
}

impl Failure {
    fn kind(&self) -> impl PartialEq + use<> {
        let Cause { verb, plugin, sha256, .. } = &self.cause;
        (verb.clone(), plugin.clone(), sha256.clone(), self.cause.gist(&self.pod))
    }
}

impl Failures {
    /// Returns whether it is news: no pod has failed in this way of late.
    pub fn add(&mut self, pod: &str, container: &str, cause: Cause, now: Time) -> bool {
        let (pod, container) = (pod.into(), container.into());
        let mut new = Failure { pod, container, cause, count: 1, first: now, last: now };
        let kind = new.kind();
        let is_recent = |it: &&Failure| now.0.abs_diff(it.last.0) < QUIET;
        let is_news = !self.0.iter().rev().filter(is_recent).any(|it| it.kind() == kind);
        if let Some(at) = self.0.iter().position(|it| it.pod == new.pod && it.kind() == kind) {
            let earlier = self.0.remove(at);
            (new.count, new.first) = (earlier.count.saturating_add(1), earlier.first);
        }
        self.0.push(new);
        self.0.drain(..self.0.len().saturating_sub(ROWS_MAX));
        is_news
    }
}

/// The latest comes first.
pub fn group(failures: &[Failure]) -> Vec<Group> {
    let mut groups = Vec::<(_, Group)>::new();
    for failure in failures.iter().rev() {
        let (kind, Failure { pod, cause, count, first, last, .. }) =
            (failure.kind(), failure.clone());
        match groups.iter_mut().find(|(known, _)| *known == kind) {
            Some((_, group)) => {
                (group.count, group.first) =
                    (group.count.saturating_add(count), group.first.min(first));
                group.pods.push(pod);
            }
            None => groups.push((kind, Group { cause, pods: vec![pod], count, first, last })),
        }
    }
    groups.into_iter().map(|(_, group)| group).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cause(error: String) -> Cause {
        Cause { verb: "ADD".into(), public_error: error.clone(), error, ..Cause::default() }
    }

    #[test]
    fn retries_share_a_row_and_pods_share_a_group() {
        let mut failures = Failures::default();
        for (time, name) in [(1, "web"), (2, "web"), (3, "db")] {
            let error = cause(format!("[shop/{name}]: no veth{time}f for 10.42.0.{time}"));
            assert_eq!(failures.add(&format!("shop/{name}"), "c", error, Time(time)), time == 1);
        }
        let [group] = &group(&failures.0)[..] else { panic!("{failures:?}") };
        assert_eq!(
            (failures.0.len(), group.count, group.first, group.last),
            (2, 3, Time(1), Time(3))
        );
        assert_eq!(group.pods, ["shop/db", "shop/web"]);
    }

    #[test]
    fn ten_thousand_failures_take_under_half_a_mebibyte() {
        let mut failures = Failures::default();
        for number in 0..10_000 {
            let (pod, container) = (format!("shop/web-{number:050}"), format!("{number:064}"));
            failures.add(&pod, &container, cause("x".repeat(512)), Time(number));
        }
        assert!(serde_json::to_vec(&failures).unwrap().len() < 512 << 10);
    }
}
