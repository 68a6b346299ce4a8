//! What a run does depends on who started it. It always syncs the stable directory, sweeps its
//! records and leaves a note for the entries and for `status`.

use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Result, ensure};
use nix::unistd::{alarm, geteuid};

use super::directory;
use super::options::{Occasion, Options};
use super::plugins::Setting;
use super::report::{Item, Outcome, Report};
use super::run::{lock, repair_pods};
use super::totals::Totals;
use crate::names::Time;
use crate::pods::{Pod, Pods, State};
use crate::store::last_heal::{LastHeal, Repairs};
use crate::{node, trace, watch};

/// A `heal` that a call starts waits this long, so that the call and those like it go first.
const HEAD_START: Duration = Duration::from_millis(250);
/// It holds the lock that keeps calls from starting another, so it must end.
const LIFETIME_SECONDS: u32 = 600;

pub fn run(options: &Options, occasion: &Occasion) -> Result<Report> {
    let run = || run_uncounted(options, occasion);
    if options.dry_run { run() } else { Totals::count(options.store, run) }
}

fn run_uncounted(options: &Options, occasion: &Occasion) -> Result<Report> {
    let (store, is_root) = (options.store, geteuid().is_root());
    let is_runtimes = occasion.caller.is_some_and(node::is_runtime);
    let repairs_pods = match occasion.caller {
        None => {
            ensure!(is_root, "only root can see and repair what pods hold; run cni-shim as root");
            true
        }
        // A directory that only cnitool or a test uses says nothing about the node's pods.
        Some(_) => {
            is_root
                && (is_runtimes || occasion.runtime.is_some())
                && !store.state().is_ok_and(|it| it.no_heal)
        }
    };
    let _lock = (repairs_pods && !options.dry_run).then(lock).transpose()?;
    // The plugins must work before they can repair anything.
    let mut items = directory::sync(options, occasion);
    let pods = if repairs_pods {
        let path = env::var("PATH").ok().filter(|_| is_runtimes);
        let setting = Setting::learn(store, occasion.runtime, path);
        repair_pods(options, occasion.runtime, setting, &mut items)
    } else {
        options.survey().look()
    };

    if !options.dry_run {
        let left = items.iter().filter(|it| it.remains && it.outcome == Outcome::Left);
        left.for_each(|item| log::warn!("heal: {item}"));
    }
    if !options.dry_run && store.root().exists() {
        if let Err(error) = trace::conclude(store, occasion.own_path) {
            log::warn!("cannot act on what pods have shown: {error:#}");
        }
        sweep(options, &pods);
        let graces = pods.all.iter().filter(|pod| pod.state == State::Dead && pod.holds_anything());
        let next = graces.filter_map(|pod| pod.grace_left(options.grace)).min();
        watch::note(store, None, Some(next.unwrap_or(Duration::MAX)));
        note_for_status(options, &items);
    }
    Ok(Report::new(store.dir().into(), options.dry_run, items))
}

/// Keeps a `heal` that a call has started out of the caller's way, and returns whether it may run.
pub fn step_back() -> bool {
    // Thick multus calls plugins from its pod, whose memory limit has no room for heal.
    let is_in_pod = |path| fs::read_to_string(path).is_ok_and(|it| it.contains("kubepods"));
    if is_in_pod("/proc/self/cgroup") && !is_in_pod("/proc/1/cgroup") {
        return false;
    }
    alarm::set(LIFETIME_SECONDS);
    let _ = env::set_current_dir("/");
    // It has inherited the runtime's protection, and should be the first to go for want of memory.
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
    let _ = rustix::process::nice(10);
    thread::sleep(HEAD_START);
    true
}

/// Removes expired records. That of a pod that got no DEL goes once the pod is dead and holds nothing.
fn sweep(options: &Options, pods: &Pods) {
    let is_finished =
        |pod: &Pod| pod.state == State::Dead && !pod.holds_anything() && pod.deleted().is_none();
    let is_known = pods.rules.required().is_ok();
    let swept = options.store.sweep(Some(&|container, record| {
        let is_as_read = |pod: &&Pod| pod.records.iter().any(|it| it.added.0 == record.added);
        is_known
            && record.deleted.is_none()
            && pods.get(container).filter(is_as_read).is_some_and(is_finished)
    }));
    if let Err(error) = swept {
        log::warn!("cannot sweep attachment records: {error:#}");
    }
}

fn note_for_status(options: &Options, items: &[Item]) {
    let (time, done) = (Time::now(), || items.iter().filter(|it| it.outcome == Outcome::Done));
    let repairs =
        done().next().map(|it| Repairs { time, count: done().count(), first: it.what.clone() });
    let repairs = repairs.or_else(|| LastHeal::read(options.store)?.repairs);
    let faults = items.iter().filter(|it| it.remains).count();
    LastHeal { time, faults, repairs }.write(options.store);
}
