//! Decides from real pods whether a build that came by itself stays. Nothing here touches the disk.
//!
//! A pod that has failed gets the other builds for its next attempt. If it starts on those, that
//! counts against the builds on which it failed.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::change::Verdict;
use crate::names::{Digest, Generation, PluginName};
use crate::store::{Judge, Standing};

/// How many pods must fail on a build, and start on the one before, for it to be rejected.
const PODS_TO_REJECT: usize = 3;
/// The most pods whose next attempt is remembered. kubelet's default limit is 110.
const RETRIES_MAX: usize = 256;
const DOUBTS_MAX: usize = 32;

pub type Builds = BTreeMap<PluginName, Digest>;

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Probation {
    retries: Vec<Retry>,
    doubts: Vec<Doubt>,
    /// Those that no change has acted on yet.
    pub verdicts: Vec<Verdict>,
}

/// A pod that has failed on the active builds, and can try others.
#[derive(Debug, Deserialize, Serialize)]
pub struct Retry {
    pub pod: String,
    pub failed_on: Generation,
    pub other: Generation,
    /// The builds that it ran, and that `other` replaces.
    pub suspects: Builds,
    /// When the attempt that failed began, in microseconds since 1970.
    pub began_us: u64,
    /// The failure, with no value from a configuration, if a plugin's words are known.
    pub words: Option<String>,
    /// It has failed before, so it must not be made to wait for a third attempt.
    pub is_late: bool,
}

/// What speaks against one build.
#[derive(Debug, Deserialize, Serialize)]
struct Doubt {
    plugin: PluginName,
    sha256: Digest,
    pods: BTreeSet<String>,
    /// When the first of them had started on the other builds.
    since_us: u64,
    /// A pod has failed on it since then. Without that, an outage that hit several pods and ended
    /// before their retries would look the same as a faulty build.
    is_confirmed: bool,
    words: Option<String>,
}

impl Probation {
    /// The generation for a pod's next attempt, if that is not the `active` one.
    pub fn steer(&self, pod: &str, active: Generation) -> Option<Generation> {
        let retry = self.retries.iter().find(|it| it.pod == pod && it.failed_on == active)?;
        let can_confirm = |doubt: &Doubt| {
            doubt.is_about(&retry.suspects)
                && !doubt.is_confirmed
                && retry.began_us < doubt.since_us
        };
        (retry.is_late || !self.doubts.iter().any(can_confirm)).then_some(retry.other)
    }

    pub fn failed_on_active(&mut self, mut retry: Retry) {
        let earlier = self.take_retry(&retry.pod);
        retry.words = retry.words.or(earlier.and_then(|it| it.words));
        retry.suspects.retain(|name, digest| !self.is_proven(name, digest));
        self.retries.extend((!retry.suspects.is_empty()).then_some(retry));
        self.retries.drain(..self.retries.len().saturating_sub(RETRIES_MAX));
    }

    /// Both builds fail, so the fault is elsewhere, and the count starts again.
    pub fn failed_on_other(&mut self, pod: &str) {
        if let Some(retry) = self.take_retry(pod) {
            self.doubts.retain(|doubt| !doubt.is_about(&retry.suspects));
        }
    }

    /// `unproven` are the builds that the pod ran, and that had started none before.
    pub fn started(&mut self, pod: &str, is_steered: bool, unproven: &Builds, now_us: u64) {
        let retry = self.take_retry(pod).filter(|_| is_steered);
        self.prove(unproven);
        let Some(retry) = retry else { return };
        for (plugin, sha256) in retry.suspects {
            let at =
                self.doubts.iter().position(|it| (&it.plugin, &it.sha256) == (&plugin, &sha256));
            let (pods, is_confirmed, words) = Default::default();
            let new = Doubt { plugin, sha256, pods, since_us: now_us, is_confirmed, words };
            let mut doubt = at.map_or(new, |at| self.doubts.remove(at));
            doubt.pods.extend((doubt.pods.len() < PODS_TO_REJECT).then(|| pod.to_owned()));
            doubt.is_confirmed |= retry.began_us >= doubt.since_us;
            doubt.words = retry.words.clone().or(doubt.words);
            if doubt.is_confirmed && doubt.pods.len() == PODS_TO_REJECT {
                self.decide(doubt.into_verdict());
            } else {
                self.doubts.push(doubt);
            }
        }
        self.doubts.drain(..self.doubts.len().saturating_sub(DOUBTS_MAX));
    }

    /// One pod that starts on a build ends all doubt about it.
    pub fn prove(&mut self, builds: &Builds) {
        self.doubts.retain(|doubt| !doubt.is_about(builds));
        self.retries.retain_mut(|retry| {
            retry.suspects.retain(|name, digest| builds.get(name) != Some(digest));
            !retry.suspects.is_empty()
        });
        for (plugin, sha256) in builds.clone() {
            self.decide(Verdict { plugin, sha256, standing: Standing::Proven });
        }
    }

    fn decide(&mut self, verdict: Verdict) {
        self.verdicts.retain(|it| (&it.plugin, &it.sha256) != (&verdict.plugin, &verdict.sha256));
        self.verdicts.push(verdict);
    }

    fn is_proven(&self, name: &PluginName, digest: &Digest) -> bool {
        let mut proven = self.verdicts.iter().filter(|it| it.standing == Standing::Proven);
        proven.any(|it| (&it.plugin, &it.sha256) == (name, digest))
    }

    fn take_retry(&mut self, pod: &str) -> Option<Retry> {
        Some(self.retries.remove(self.retries.iter().position(|it| it.pod == pod)?))
    }
}

impl Doubt {
    fn is_about(&self, builds: &Builds) -> bool {
        builds.get(&self.plugin) == Some(&self.sha256)
    }

    fn into_verdict(self) -> Verdict {
        let words = self.words.map(|words| format!(": {words}")).unwrap_or_default();
        let reason =
            format!("{PODS_TO_REJECT} pods failed on it and started on the build before{words}");
        let standing = Standing::Rejected { by: Judge::Pods, reason };
        Verdict { plugin: self.plugin, sha256: self.sha256, standing }
    }
}
