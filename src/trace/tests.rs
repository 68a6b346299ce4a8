//! The rules of falling back, on a node that is only a model: pods overlap, and faults come and go.

use proptest::prelude::*;

use super::probation::{Alternative, Builds, Probation, Setback};
use crate::names::Generation;

const OLD: Generation = Generation(1);
const NEW: Generation = Generation(2);

struct Node {
    probation: Probation,
    active: Generation,
    is_proven: bool,
    rejections: usize,
    now: u64,
}

#[derive(Default)]
struct Pod {
    name: String,
    attempts: usize,
    /// The generation of the attempt that is under way, whether that was steered, and its start.
    trying: Option<(Generation, bool, u64)>,
    runs: bool,
}

fn builds(generation: Generation) -> Builds {
    [("bridge".parse().unwrap(), format!("{:064}", generation.0).parse().unwrap())].into()
}

fn pods(count: usize) -> Vec<Pod> {
    Vec::from_iter((0..count).map(|it| Pod { name: format!("pod{it}"), ..Pod::default() }))
}

impl Node {
    fn new() -> Self {
        Self {
            probation: Probation::default(),
            active: NEW,
            is_proven: false,
            rejections: 0,
            now: 0,
        }
    }

    /// Begins the pod's next attempt, or ends the one that is under way.
    fn step(&mut self, pod: &mut Pod, works: impl Fn(Generation) -> bool) {
        self.now += 1;
        let Some((generation, is_steered, began_us)) = pod.trying.take() else {
            let other = self.probation.steer(&pod.name, self.active).into_values().next();
            pod.trying =
                (!pod.runs).then_some((other.unwrap_or(self.active), other.is_some(), self.now));
            pod.attempts += usize::from(!pod.runs);
            return;
        };
        pod.runs = works(generation);
        if pod.runs {
            let unproven = if generation == NEW { builds(NEW) } else { Builds::new() };
            self.probation.started(&pod.name, is_steered, &unproven, self.now);
        } else {
            let (name, replaces) = builds(self.active).pop_first().unwrap();
            let is_second_chance = self.active == OLD;
            let other = if is_second_chance { NEW } else { OLD };
            let alternative =
                Alternative { generation: other, replaces, is_second_chance, has_run: true };
            let has_other = generation == self.active && !self.is_proven;
            self.probation.failed(Setback {
                pod: pod.name.clone(),
                active: self.active,
                began_us,
                was_steered: is_steered,
                is_late: pod.attempts > 1,
                culprit: None,
                words: None,
                alternatives: has_other.then_some((name, alternative)).into_iter().collect(),
            });
        }
        for verdict in std::mem::take(&mut self.probation.verdicts) {
            let is_new = builds(NEW).values().any(|it| *it == verdict.sha256);
            if is_new && verdict.standing.is_rejected() {
                (self.active, self.rejections) = (OLD, self.rejections + 1);
            } else if is_new {
                (self.active, self.is_proven) = (NEW, true);
            }
        }
    }

    fn run(&mut self, pod: &mut Pod, works: impl Fn(Generation) -> bool) {
        while !pod.runs {
            self.step(pod, &works);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(200))]

    /// As when the API server is down, a daemon restarts, or the range is full for a while.
    #[test]
    fn an_outage_that_ends_at_any_moment_rejects_no_good_build(
        count in 1..=50usize,
        order in prop::collection::vec(any::<usize>(), 0..400),
        end in 0..400usize,
    ) {
        let (mut node, mut pods) = (Node::new(), pods(count));
        for (step, pick) in order.iter().enumerate() {
            node.step(&mut pods[pick % count], |_| step >= end);
        }
        pods.iter_mut().for_each(|pod| node.run(pod, |_| true));
        prop_assert_eq!((node.active, node.rejections), (NEW, 0));
    }

    /// As when short jobs take and free the last address. Bad luck can look like a faulty build,
    /// but the next pod that fails on the old one and starts on the new brings that back.
    #[test]
    fn a_good_build_outlasts_a_fault_that_comes_and_goes(
        count in 1..=50usize,
        steps in prop::collection::vec(any::<(usize, bool)>(), 0..400),
    ) {
        let (mut node, mut pods) = (Node::new(), pods(count + 1));
        for (pick, works) in steps {
            node.step(&mut pods[pick % count], |_| works);
        }
        if node.active == OLD {
            (0..2).for_each(|_| node.step(&mut pods[count], |_| false));
        }
        node.run(&mut pods[count], |_| true);
        prop_assert_eq!(node.active, NEW);
    }

    #[test]
    fn every_pod_runs_by_its_third_attempt_and_a_faulty_build_goes(
        count in 3..=50usize,
        order in prop::collection::vec(any::<usize>(), 0..400),
    ) {
        let (mut node, mut pods) = (Node::new(), pods(count + 1));
        for pick in order {
            node.step(&mut pods[pick % count], |generation| generation == OLD);
        }
        for pod in &mut pods {
            node.run(pod, |generation| generation == OLD);
            prop_assert!(pod.attempts <= 3, "{} attempts", pod.attempts);
        }
        prop_assert_eq!(node.active, OLD);
    }
}

#[test]
fn a_good_build_that_bad_luck_has_undone_comes_back() {
    let (mut node, mut pods) = (Node::new(), pods(4));
    pods[..3].iter_mut().for_each(|pod| node.run(pod, |generation| generation == OLD));
    assert_eq!(node.active, OLD);
    node.run(&mut pods[3], |generation| generation == NEW);
    assert_eq!((node.active, pods[3].attempts), (NEW, 2));
}

#[test]
fn a_pod_that_is_at_fault_itself_keeps_no_faulty_build_active() {
    let (mut node, mut pods) = (Node::new(), pods(4));
    let (bad, others) = pods.split_first_mut().unwrap();
    for pod in others {
        (0..4).for_each(|_| node.step(bad, |_| false));
        node.run(pod, |generation| generation == OLD);
    }
    assert_eq!(node.active, OLD);
}

#[test]
fn a_full_range_that_frees_one_address_at_a_time_rejects_no_build() {
    let (mut node, mut pods) = (Node::new(), pods(4));
    for pod in &mut pods {
        (0..4).for_each(|_| node.step(pod, |_| false));
    }
    // Each address comes free just as a pod is on the old build.
    pods.iter_mut().for_each(|pod| node.run(pod, |generation| generation == OLD));
    assert_eq!(node.rejections, 0);
}
