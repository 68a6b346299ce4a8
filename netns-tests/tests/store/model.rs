//! Random commands and calls, against a model of the rules that knows nothing of files.

use std::collections::{BTreeMap, BTreeSet};

use cni_shim_lab::{Test, files};

use crate::support::records::EXPIRY;
use crate::support::{Scene, write_plugin};

const STEPS: usize = 200;
const NAMES: [&str; 4] = ["bridge", "portmap", "tuning", DAEMONS_PLUGIN];
const DAEMONS_PLUGIN: &str = "dhcp";
const BUNDLES: [(&str, &[&str]); 5] = [
    ("core@1", &["bridge", "portmap"]),
    ("core@2", &["bridge", "portmap", "tuning", "dhcp"]),
    ("core@3", &["bridge", "dhcp"]),
    ("mine@1", &["portmap", "tuning"]),
    ("mine@2", &["tuning"]),
];
/// With no network to try them on, builds would otherwise be untried, and keep more generations.
/// `prune` has no such flag, so it runs only while there is no file to adopt.
const NO_TRIAL: &str = "--no-trial";
const PODS: [&str; 4] = ["a", "b", "c", "d"];

pub fn tests() -> Vec<Test> {
    (1..=6).map(|seed| Test::case(agrees_with_the_seed, seed)).collect()
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Install(usize),
    Use(usize),
    Rollback(Option<u64>),
    Remove(&'static str),
    Prune(usize),
    Sync,
    Release,
    /// An installer writes over an entry.
    Overwrite(&'static str),
    Call {
        verb: &'static str,
        name: &'static str,
        pod: &'static str,
    },
    FiveMinutesPass,
}

/// Each name's label, and whether it is carried.
type Table = BTreeMap<&'static str, (String, bool)>;

#[derive(Clone, Default)]
struct Model {
    /// Each with its parent.
    generations: BTreeMap<u64, (Table, Option<u64>)>,
    /// The generations in the order in which they became active.
    history: Vec<u64>,
    /// Each pod's generation, and whether it has had a DEL.
    pods: BTreeMap<&'static str, (u64, bool)>,
    /// The entries that each pod's ADD went through.
    passed: BTreeMap<&'static str, BTreeSet<&'static str>>,
    foreign: BTreeMap<&'static str, String>,
    /// The names that an installer has written, which no rollback drops.
    add_ons: BTreeSet<&'static str>,
    entries: BTreeSet<&'static str>,
}

impl Model {
    fn active(&self) -> u64 {
        *self.history.last().unwrap()
    }

    fn table(&self) -> Table {
        self.generations[&self.active()].0.clone()
    }

    fn advance(&mut self, table: Table) {
        self.advance_from(Some(self.active()), table);
    }

    fn advance_from(&mut self, parent: Option<u64>, table: Table) {
        if table != self.table() {
            let number = self.history.iter().max().unwrap() + 1;
            self.generations.insert(number, (table, parent));
            self.history.push(number);
        }
    }

    /// The table after a rollback to `goal`.
    fn restored(&self, goal: u64) -> Option<Table> {
        let mut table = self.table();
        table.retain(|name, _| self.add_ons.contains(name));
        table.extend(self.generations.get(&goal)?.0.clone());
        Some(table)
    }

    /// The model after a changing command, or `None` if that is refused.
    fn after(mut self, step: Step) -> Option<Self> {
        let (retained, mut table) = (self.generations.clone(), self.table());
        let adopted = std::mem::take(&mut self.foreign);
        table.extend(adopted.iter().map(|(name, label)| (*name, (label.clone(), false))));
        self.advance(table.clone());
        self.add_ons.extend(adopted.keys());
        // A pod that an adopted file may have set up moves, if that changes no build which it ran.
        let active = self.active();
        for (pod, (number, _)) in &mut self.pods {
            let held = &self.generations[number].0;
            let label = |table: &Table, name: &str| table.get(name).map(|row| row.0.clone());
            let mut differing = BTreeSet::from_iter(held.keys().chain(adopted.keys()).copied());
            differing.retain(|name| label(held, name) != label(&table, name));
            let passed = self.passed.get_mut(pod).unwrap();
            if differing.iter().any(|name| adopted.contains_key(name))
                && differing.is_disjoint(passed)
            {
                *number = active;
                passed.extend(differing.iter().filter(|name| adopted.contains_key(*name)));
            }
        }

        match step {
            Step::Install(index) | Step::Use(index) => {
                let (bundle, names) = BUNDLES[index];
                let mut rows = retained.values().flat_map(|(table, _)| table.values());
                (matches!(step, Step::Install(_)) || rows.any(|row| row.0 == bundle))
                    .then_some(())?;
                for row in table.values_mut().filter(|row| row.0[..4] == bundle[..4]) {
                    row.1 = true;
                }
                table.extend(names.iter().map(|name| (*name, (bundle.into(), false))));
                self.advance(table);
            }
            Step::Rollback(target) => {
                let mut goal = target.or(self.generations[&active].1)?;
                while target.is_none() && self.restored(goal)? == table {
                    goal = self.generations[&goal].1?;
                }
                let (table, (own, parent)) = (self.restored(goal)?, retained.get(&goal)?);
                if table == *own {
                    self.history.push(goal);
                } else {
                    self.advance_from(*parent, table);
                }
            }
            Step::Remove(name) => {
                table.remove(name);
                self.add_ons.remove(name);
                self.advance(table);
            }
            Step::Sync => self.entries.extend(self.held_names()),
            _ => {}
        }
        self.prune(if let Step::Prune(keep) = step { keep } else { 3 });
        Some(self)
    }

    fn held_names(&self) -> BTreeSet<&'static str> {
        let tables = self.pods.values().map(|(number, _)| &self.generations[number].0);
        tables.flat_map(|table| table.keys().copied()).collect()
    }

    fn prune(&mut self, keep: usize) {
        let mut kept = BTreeSet::new();
        for number in self.history.iter().rev().filter(|it| self.generations.contains_key(it)) {
            if kept.len() <= keep {
                kept.insert(*number);
            }
        }
        kept.extend(self.pods.values().map(|(number, _)| *number).chain([1]));
        self.generations.retain(|number, _| kept.contains(number));
        self.entries = &self.entries & &self.held_names();
        self.entries.extend(self.table().into_keys());
    }

    /// The label that must serve a call. `None` for a call that no runtime would make.
    fn call(&mut self, verb: &str, name: &'static str, pod: &'static str) -> Option<String> {
        if let Some(label) = self.foreign.get(name) {
            return Some(label.clone());
        }
        self.entries.get(name)?;
        let record = match (verb, self.pods.get(pod).copied()) {
            ("ADD", None | Some((_, true))) => Some((self.active(), false)),
            ("DEL", Some((number, _))) => Some((number, true)),
            (_, record) => record,
        };
        let held = record.and_then(|(number, _)| self.generations[&number].0.get(name).cloned());
        let active = self.table().remove(name);
        let row = if name == DAEMONS_PLUGIN { active.or(held) } else { held.or(active) }?;
        if verb == "ADD" {
            let is_same_setup = matches!(self.pods.get(pod), Some((_, false)));
            let passed = self.passed.entry(pod).or_default();
            passed.retain(|_| is_same_setup);
            passed.insert(name);
        }
        self.pods.extend(record.map(|record| (pod, record)));
        Some(row.0)
    }
}

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % bound as u64) as usize
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }

    fn step(&mut self, model: &Model) -> Step {
        let (name, is_in_table) = (self.pick(&NAMES), |name| model.table().contains_key(name));
        match self.below(24) {
            0..3 => Step::Install(self.below(BUNDLES.len())),
            3..5 => Step::Use(self.below(BUNDLES.len())),
            5..7 => Step::Rollback(None),
            7 => Step::Rollback(Some(self.pick(&model.history))),
            8 if model.foreign.is_empty() => Step::Prune(self.below(3)),
            9 => Step::Sync,
            10 => self.pick(&[Step::Release, Step::FiveMinutesPass, Step::FiveMinutesPass]),
            11 if is_in_table(name) => Step::Remove(name),
            12 if is_in_table(name) => Step::Overwrite(name),
            _ => {
                let verb = self.pick(&["ADD", "ADD", "CHECK", "DEL"]);
                Step::Call { verb, name, pod: self.pick(&PODS) }
            }
        }
    }
}

fn arguments(scene: &Scene, step: Step) -> Vec<String> {
    let words = match step {
        Step::Install(index) => {
            let (bundle, names) = BUNDLES[index];
            let source = scene.source(bundle, names).display().to_string();
            return vec!["install".into(), source, format!("--as={bundle}"), NO_TRIAL.into()];
        }
        Step::Use(index) => format!("use {}", BUNDLES[index].0),
        Step::Rollback(None) => "rollback".into(),
        Step::Rollback(Some(number)) => format!("rollback {number}"),
        Step::Remove(name) => format!("remove {name}"),
        Step::Prune(keep) => return vec!["prune".into(), format!("--keep={keep}")],
        _ => "sync".into(),
    };
    words.split(' ').chain([NO_TRIAL]).map(String::from).collect()
}

fn agrees_with_the_seed(seed: u64) {
    let (scene, mut random, mut steps) = (Scene::new(), Random(seed), Vec::new());
    write_plugin(scene.top("bridge"), "core@0");
    scene.run(["install"]);
    // The model has an installer's file adopted by the next command, and not by a call.
    let _held_off = scene.hold_heal_off();
    let original = Table::from([("bridge", ("core@0".into(), false))]);
    let mut model = Model { history: vec![1], entries: ["bridge"].into(), ..Model::default() };
    model.add_ons.insert("bridge");
    model.generations.insert(1, (original, None));

    for index in 0..STEPS {
        let step = random.step(&model);
        steps.push(step);
        match step {
            Step::Call { verb, name, pod } => {
                if let Some(label) = model.call(verb, name, pod) {
                    assert_eq!(scene.served(verb, name, &scene.pod(pod)), label, "{steps:?}");
                }
                continue;
            }
            Step::Overwrite(name) => {
                let label = format!("installer{index}");
                write_plugin(scene.top(name), &label);
                model.foreign.insert(name, label);
            }
            Step::FiveMinutesPass => {
                scene.recorded().iter().for_each(|pod| scene.age(pod, EXPIRY));
                model.pods.retain(|_, (_, is_deleted)| !*is_deleted);
            }
            Step::Release => {
                scene.run(["attachments", "release", "--all"]);
                let active = model.active();
                model.pods.values_mut().for_each(|(number, _)| *number = active);
            }
            _ => {
                let (output, after) =
                    (scene.try_run(arguments(&scene, step)), model.clone().after(step));
                assert_eq!(output.success(), after.is_some(), "{output:?} after {steps:?}");
                model = after.unwrap_or(model);
            }
        }

        assert_eq!(
            scene.generations(),
            Vec::from_iter(model.generations.keys().copied()),
            "{steps:?}"
        );
        let mut names = files::names(scene.path());
        names.retain(|name| !name.ends_with("cni-shim"));
        assert_eq!(names, Vec::from_iter(model.entries.iter().copied()), "{steps:?}");
        for (name, (label, _)) in model.table() {
            let label = model.foreign.get(name).unwrap_or(&label);
            assert_eq!(scene.serving(name).as_ref(), Some(label), "{name} after {steps:?}");
        }
    }
}
