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
/// The names that a pod gets from other generations than the active one.
pub type Steering = BTreeMap<PluginName, Generation>;

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Probation {
    retries: Vec<Retry>,
    doubts: Vec<Doubt>,
    /// Those that no change has acted on yet.
    pub verdicts: Vec<Verdict>,
}

/// An attempt that has failed.
pub struct Setback {
    pub pod: String,
    pub active: Generation,
    /// When it began, in microseconds since 1970.
    pub began_us: u64,
    pub was_steered: bool,
    /// The pod had failed before.
    pub is_late: bool,
    /// The plugin whose call failed, and its words with no value from a configuration.
    pub culprit: Option<PluginName>,
    pub words: Option<String>,
    pub alternatives: BTreeMap<PluginName, Alternative>,
}

/// A build that a pod can get in place of an active one.
pub struct Alternative {
    /// The one that has it.
    pub generation: Generation,
    pub replaces: Digest,
    /// Real pods have rejected it.
    pub is_second_chance: bool,
    /// If not, the name only shares its file with one that did run.
    pub has_run: bool,
}

/// What a pod that has failed gets next.
#[derive(Debug, Deserialize, Serialize)]
struct Retry {
    pod: String,
    failed_on: Generation,
    steering: Steering,
    /// The builds that it counts against, if it now starts.
    suspects: Builds,
    began_us: u64,
    words: Option<String>,
    /// It has failed twice, so it must not be made to wait any longer.
    is_late: bool,
    /// It has once failed on every build that it could get, so its start says nothing about them.
    is_hopeless: bool,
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
    /// What a pod's next attempt gets in place of the `active` builds.
    pub fn steer(&self, pod: &str, active: Generation) -> Steering {
        let retry = self.retries.iter().find(|it| it.pod == pod && it.failed_on == active);
        let can_confirm = |retry: &Retry| {
            let mut doubts = self.doubts.iter().filter(|doubt| doubt.is_about(&retry.suspects));
            doubts.any(|doubt| !doubt.is_confirmed && retry.began_us < doubt.since_us)
        };
        let retry = retry.filter(|retry| retry.is_late || !can_confirm(retry));
        retry.map(|retry| retry.steering.clone()).unwrap_or_default()
    }

    /// Whether a pod is still to be steered, so that every new pod must be looked at.
    pub fn awaits_retry(&self, active: Generation) -> bool {
        self.retries.iter().any(|it| it.failed_on == active && !it.steering.is_empty())
    }

    /// Forgets the pods that have not tried again since then.
    pub fn forget_before(&mut self, time_us: u64) {
        self.retries.retain(|it| it.began_us >= time_us);
    }

    /// With each failure a pod gets more of the other builds, until it has tried them all.
    pub fn failed(&mut self, setback: Setback) {
        let Setback { pod, active, began_us, is_late, culprit, mut alternatives, .. } = setback;
        let earlier = self.take_retry(&pod).filter(|it| it.failed_on == active);
        let tried = earlier.as_ref().filter(|_| setback.was_steered);
        let mut steering = tried.map(|it| it.steering.clone()).unwrap_or_default();
        alternatives.retain(|name, it| {
            !steering.contains_key(name)
                && (it.is_second_chance || !self.is_proven(name, &it.replaces))
        });
        let likeliest = culprit.and_then(|it| alternatives.get(&it)).or_else(|| {
            // One file at a time tells which is at fault, while the pod has an attempt to spare.
            let mut new =
                alternatives.iter().filter(|it| steering.is_empty() && !it.1.is_second_chance);
            let doubted =
                new.clone().find(|(name, it)| self.doubt_about(name, &it.replaces).is_some());
            doubted.or(new.next().filter(|_| !is_late)).map(|(_, it)| it)
        });
        if let Some(file) = likeliest.map(|it| it.replaces.clone()) {
            alternatives.retain(|_, it| it.replaces == file);
        } else if alternatives.values().any(|it| !it.is_second_chance) {
            alternatives.retain(|_, it| !it.is_second_chance);
        }

        let mut is_hopeless = earlier.as_ref().is_some_and(|it| it.is_hopeless);
        if alternatives.is_empty() {
            // The fault is elsewhere, so the count starts again. But a pod that is at fault itself
            // does that only once, or it would keep a faulty build active.
            let Some(tried) = tried else { return };
            self.doubts.retain(|doubt| is_hopeless || !doubt.is_about(&tried.suspects));
            (steering, is_hopeless) = (Steering::new(), true);
        }
        steering.extend(alternatives.iter().map(|(name, it)| (name.clone(), it.generation)));
        let ran = alternatives.into_iter().filter(|(_, it)| it.has_run);
        self.retries.push(Retry {
            pod,
            failed_on: active,
            steering,
            suspects: ran.map(|(name, it)| (name, it.replaces)).collect(),
            began_us,
            words: setback.words.or(earlier.and_then(|it| it.words)),
            is_late,
            is_hopeless,
        });
        self.retries.drain(..self.retries.len().saturating_sub(RETRIES_MAX));
    }

    /// `unproven` are the builds that the pod ran, and that had started none before.
    pub fn started(&mut self, pod: &str, is_steered: bool, unproven: &Builds, now_us: u64) {
        let retry = self.take_retry(pod).filter(|it| is_steered && !it.is_hopeless);
        self.prove(unproven);
        let Some(retry) = retry else { return };
        for (plugin, sha256) in retry.suspects {
            let at = self.doubt_about(&plugin, &sha256);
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
        for retry in &mut self.retries {
            retry.suspects.retain(|name, digest| builds.get(name) != Some(digest));
            if retry.suspects.is_empty() {
                retry.steering.clear();
            }
        }
        for (plugin, sha256) in builds.clone() {
            self.decide(Verdict { plugin, sha256, standing: Standing::Proven });
        }
    }

    fn decide(&mut self, verdict: Verdict) {
        self.verdicts.retain(|it| (&it.plugin, &it.sha256) != (&verdict.plugin, &verdict.sha256));
        self.verdicts.push(verdict);
    }

    fn doubt_about(&self, name: &PluginName, digest: &Digest) -> Option<usize> {
        self.doubts.iter().position(|it| (&it.plugin, &it.sha256) == (name, digest))
    }

    /// Whether a pod has proved the build, and the store does not know yet.
    pub fn is_proven(&self, name: &PluginName, digest: &Digest) -> bool {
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
