//! The order of a run, and its bounds.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::options::Options;
use super::plugins::{Plugins, Setting};
use super::repair::Repair;
use super::report::{Busy, Item, Outcome, Subject};
use super::turn::Turn;
use super::{free, leftovers, restore, table};
use crate::node::{RUN_DIR, Runtime};
use crate::pods::{Diagnosis, Pods, Survey};
use crate::store::disk;
use crate::{os, text};

/// No dead pod is begun once they have taken this long, and nor is another round.
const BUDGET: Duration = Duration::from_secs(30);
/// The same for each other step. It outlasts a few plugins that hang, since those go one by one.
const LONG_BUDGET: Duration = Duration::from_secs(120);
/// A run takes no more of the backlog once it has made this many repairs.
const MOST_REPAIRS: usize = 25_000;
/// How often a run goes back to the repairs that had to give way.
const RETRIES: usize = 3;
/// While dead pods are being freed, live ones are looked after this often.
const WATCH_PERIOD: Duration = Duration::from_secs(3);
/// How many pods are freed at once. Plugins spend most of their time waiting for the kernel.
const WORKERS: usize = 8;
const OUT_OF_TIME: &str = "this run has done its share; the next one goes on";

/// Adds what it does to `items`, and returns its last look at the pods.
pub fn repair_pods(
    options: &Options,
    runtime: Option<&Runtime>,
    setting: Setting,
    items: &mut Vec<Item>,
) -> Pods {
    let run = Run { options, setting, ledger: Mutex::default() };
    let (mut survey, start, mut retries) = (options.survey(), Instant::now(), 0);
    let diagnosis = loop {
        let diagnosis = run.round(&mut survey);
        let mut ledger = run.ledger();
        if options.dry_run || start.elapsed() > BUDGET {
            break diagnosis;
        } else if !ledger.put_off.is_empty() && retries < RETRIES {
            retries += 1;
            ledger.put_off.clear();
        } else if diagnosis.pods.backlog > 0 && ledger.repairs < MOST_REPAIRS {
            ledger.settle_put_off();
            survey.next_batch();
        } else {
            break diagnosis;
        }
    };

    let mut ledger = run.ledger();
    ledger.settle_put_off();
    items.append(&mut ledger.items);
    if let count @ 1.. = diagnosis.pods.backlog {
        let what = format!("remove {} of ended pods", text::count(count, "more cache file"));
        let item = Item::due(Subject::DeadPod, what, "their namespaces are gone");
        items.push(if options.dry_run { item } else { item.left(OUT_OF_TIME) });
    }
    items.extend(diagnosis.gaps(runtime).into_iter().map(Item::from));
    diagnosis.pods
}

/// The one repair that `uninstall` makes: it removes the native table if no pod needs it.
pub fn retire_native_table(options: &Options) -> Option<Item> {
    table::retire(options, &options.survey().look())
}

/// Two runs at once could both add a rule.
pub fn lock() -> Result<File> {
    disk::ensure_dir(RUN_DIR.as_ref(), disk::PRIVATE_DIR)?;
    let path = Path::new(RUN_DIR).join("heal.lock");
    let file = disk::open_or_create(&path, disk::PRIVATE_FILE)?;
    file.lock().with_context(|| format!("cannot lock {}", path.display()))?;
    Ok(file)
}

struct Run<'a> {
    options: &'a Options<'a>,
    setting: Setting,
    ledger: Mutex<Ledger>,
}

/// What a run has done so far.
#[derive(Default)]
struct Ledger {
    items: Vec<Item>,
    /// How many of them are done.
    repairs: usize,
    /// Those that have failed or were left alone. The run does not come back to them.
    settled: BTreeSet<(Subject, Option<String>, String)>,
    /// The repairs that had to give way in this round.
    put_off: Vec<Item>,
}

type Planner = for<'a> fn(&'a Options, &Plugins, &'a Diagnosis) -> Vec<Repair<'a>>;

impl Run<'_> {
    /// Takes each step once, and returns the last look at the node.
    fn round(&self, survey: &mut Survey) -> Diagnosis {
        // An orphaned call can hold a lock that the other repairs need. After it, live pods come first.
        let steps: [Planner; 4] =
            [leftovers::orphaned_calls, restore::plan, table::plan, leftovers::links_and_files];
        let mut diagnosis = survey.diagnose();
        for step in steps {
            if self.step(step, &diagnosis, 1) {
                drop(diagnosis);
                diagnosis = survey.diagnose();
            }
        }
        let (freeing, is_over) = mpsc::channel::<()>();
        let survey = &*survey;
        let watch = move || {
            while is_over.recv_timeout(WATCH_PERIOD) == Err(RecvTimeoutError::Timeout) {
                self.step(restore::plan, &survey.clone().diagnose(), 1);
            }
        };
        thread::scope(|scope| {
            if diagnosis.leaking().next().is_some() {
                let _ = thread::Builder::new().spawn_scoped(scope, watch);
            }
            self.step(free::plan, &diagnosis, WORKERS);
            drop(freeing);
        });
        diagnosis
    }

    /// Makes the repairs of one planner. Returns whether any of them may have changed the node.
    fn step(&self, plan: Planner, diagnosis: &Diagnosis, workers: usize) -> bool {
        let Options { store, needs, dry_run, .. } = *self.options;
        let plugins = Plugins::new(store, needs, &self.setting, &diagnosis.pods.all);
        let mut repairs = plan(self.options, &plugins, diagnosis);
        let ledger = self.ledger();
        repairs.retain(|repair| !ledger.settled.contains(&key(&repair.item)));
        drop(ledger);

        let start = Instant::now();
        let results = os::in_parallel(&repairs, workers, |Repair { item, pod, work }| {
            let mut item = item.clone();
            let Some(work) = work else { return Some((item, false)) };
            if start.elapsed() > if workers > 1 { BUDGET } else { LONG_BUDGET } {
                return Some((item.left(OUT_OF_TIME), false));
            }
            let result = match Turn::take(store, &plugins, diagnosis, *pod) {
                Ok(_) if dry_run => return Some((item, false)),
                turn => turn.and_then(|turn| work(&turn)),
            };
            let is_put_off = result.as_ref().is_err_and(|error| error.is::<Busy>());
            let result = result.map(|remark| item.why.extend(remark.map(|it| format!("; {it}"))));
            Some((item.tried(result), is_put_off))
        });
        let has_acted = results.iter().any(|(item, is_put_off)| {
            *is_put_off || matches!(item.outcome, Outcome::Done | Outcome::Failed)
        });
        let mut ledger = self.ledger();
        results.into_iter().for_each(|(item, is_put_off)| ledger.add(item, is_put_off));
        has_acted
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Ledger {
    fn add(&mut self, item: Item, is_put_off: bool) {
        self.put_off.retain(|earlier| key(earlier) != key(&item));
        if is_put_off {
            return self.put_off.push(item);
        }
        if item.outcome == Outcome::Done {
            self.repairs += 1;
        } else {
            self.settled.insert(key(&item));
        }
        self.items.push(item);
    }

    fn settle_put_off(&mut self) {
        std::mem::take(&mut self.put_off).into_iter().for_each(|item| self.add(item, false));
    }
}

/// What a dead pod holds shrinks as it is freed, so that is no part of its key.
fn key(item: &Item) -> (Subject, Option<String>, String) {
    let what = if item.kind == Subject::DeadPod { String::new() } else { item.what.clone() };
    (item.kind, item.container.clone(), what)
}
