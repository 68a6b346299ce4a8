//! Seeded properties of every request, on a node in memory: after any history of commands, k3s
//! upgrades, installers and pods. `PROPTEST_CASES` sets how many histories each is tried on.

mod declaration;
mod node;

use std::collections::BTreeSet;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::json;

use self::node::{NAMES, Node, build, file, name, offer, plugin};
use super::diff::{self, Op};
use super::inspect::{self, Inventory};
use super::rulings::Rulings;
use super::snapshot::Occupant;
use super::target::DesiredFile;
use super::{Change, Chosen, Pruning, Removal, Request, Tracing, Trigger, plan, retention};
use crate::names::Generation;
use crate::source::foreign::Verdict;
use crate::source::{Import, Source};

/// A bundle's name and version, and whether only a part of it is taken.
type Item = (&'static str, u64, bool);

#[derive(Clone, Debug)]
enum Command {
    TakeOver,
    Install { bundle: &'static str, version: u64, is_part: bool, activate: bool },
    Apply(Vec<Item>),
    Use(&'static str, u64),
    Rollback(Option<u64>),
    RollbackOnly(Option<u64>, &'static str),
    Sync,
    FollowK3s,
    Adopt(&'static str),
    Remove(String),
    Prune(usize),
    Trace(Tracing),
    Release,
    Uninstall,
}

#[derive(Clone, Debug)]
enum Event {
    /// The command is killed after this many of its ops.
    Run(Command, usize),
    UpgradeK3s,
    Overwrite(&'static str, u64),
    Break(&'static str),
    Delete(&'static str),
    StartPod,
    StopPod,
}

impl Command {
    fn request(&self) -> Request {
        match self.clone() {
            Self::TakeOver => Request::TakeOver {
                heal: None,
                only: BTreeSet::new(),
                all: false,
                follow: None,
                require_plugins: false,
            },
            Self::Install { bundle, version, is_part, activate } => {
                let import = import((bundle, version, is_part));
                Request::Install { import, activate, follow: None, heal: None }
            }
            Self::Apply(items) => Request::Apply {
                heal: None,
                imports: items.into_iter().map(import).collect(),
                require_plugins: false,
            },
            Self::Use(bundle, version) => {
                Request::Use { bundle: offer(bundle, version).label, only: BTreeSet::new() }
            }
            Self::Rollback(number) => {
                Request::Rollback { generation: number.map(Generation), only: BTreeSet::new() }
            }
            Self::RollbackOnly(number, plugin) => Request::Rollback {
                generation: number.map(Generation),
                only: [name(plugin)].into(),
            },
            Self::Sync => Request::Sync(Trigger::Operator),
            Self::FollowK3s => Request::Sync(Trigger::Call),
            Self::Adopt(plugin) => Request::Adopt([name(plugin)].into()),
            Self::Remove(word) => Request::Remove(word.parse::<Removal>().unwrap()),
            Self::Prune(keep) => Request::Prune { keep },
            Self::Trace(tracing) => Request::Trace(tracing),
            Self::Release => Request::Release(Chosen::All),
            Self::Uninstall => Request::Uninstall,
        }
    }
}

fn import((bundle, version, is_part): Item) -> Import {
    let (source, label) =
        (Source::open(Path::new("/")).unwrap(), Some(offer(bundle, version).label));
    let only = BTreeSet::from_iter(is_part.then(|| name("bridge")));
    Import { source, label, only, all: false, sha256: None, lines: None }
}

fn items() -> impl Strategy<Value = Vec<Item>> {
    prop::collection::vec((select(&["core", "extra"][..]), 1..4u64, any::<bool>()), 0..3)
}

fn command() -> impl Strategy<Value = Command> {
    let (bundle, version) = (|| select(&["core", "extra"][..]), 1..4u64);
    let word = select(&["multus", "portmap", "core", "extra@1", "core@2"][..]);
    prop_oneof![
        2 => Just(Command::TakeOver),
        4 => (bundle(), version.clone(), prop::bool::weighted(0.2), prop::bool::weighted(0.8))
            .prop_map(|(bundle, version, is_part, activate)| Command::Install { bundle, version, is_part, activate }),
        2 => (select(&["core", "k3s"][..]), version).prop_map(|(bundle, version)| Command::Use(bundle, version)),
        5 => prop::option::of(1..4u64).prop_map(Command::Rollback),
        2 => (prop::option::of(1..4u64), select(&NAMES[..])).prop_map(|(number, plugin)| Command::RollbackOnly(number, plugin)),
        3 => items().prop_map(Command::Apply),
        2 => Just(Command::Sync),
        2 => Just(Command::FollowK3s),
        4 => select(&NAMES[..]).prop_map(Command::Adopt),
        2 => word.prop_map(|word| Command::Remove(word.into())),
        1 => (0..3usize).prop_map(Command::Prune),
        1 => select(&[Tracing::On(None), Tracing::Always, Tracing::Off][..]).prop_map(Command::Trace),
        1 => Just(Command::Release),
        1 => Just(Command::Uninstall),
    ]
}

fn history() -> impl Strategy<Value = (bool, Vec<Event>)> {
    let plugin = || select(&NAMES[..]);
    let event = prop_oneof![
        10 => command().prop_map(|command| Event::Run(command, usize::MAX)),
        2 => (command(), 0..12usize).prop_map(|(command, ops)| Event::Run(command, ops)),
        2 => Just(Event::UpgradeK3s),
        5 => (plugin(), 1..6u64).prop_map(|(name, number)| Event::Overwrite(name, number)),
        1 => plugin().prop_map(Event::Break),
        1 => plugin().prop_map(Event::Delete),
        2 => Just(Event::StartPod),
        1 => Just(Event::StopPod),
    ];
    (any::<bool>(), prop::collection::vec(event, 0..24))
}

fn after((has_k3s, events): (bool, Vec<Event>)) -> Node {
    let mut node = Node::new(has_k3s);
    for (index, event) in events.into_iter().enumerate() {
        match event {
            Event::Run(command, count) => {
                let ops =
                    dry_run(&node, &command).map(|change| all_ops(&change)).unwrap_or_default();
                ops.iter().take(count).for_each(|op| node.apply(op));
            }
            Event::UpgradeK3s => node.upgrade_k3s(),
            Event::Overwrite(at, number) => {
                drop(node.disk.occupants.insert(name(at), plugin(build(number))))
            }
            Event::Break(at) => {
                drop(node.disk.occupants.insert(name(at), file(Verdict::Broken(String::new()))))
            }
            Event::Delete(at) => drop(node.disk.occupants.remove(&name(at))),
            Event::StartPod => node.start_pod(format!("pod{index}")),
            Event::StopPod => drop(node.attachments().pop()),
        }
    }
    node
}

/// `None` if the command is refused.
fn dry_run(node: &Node, command: &Command) -> Option<Change> {
    let request = command.request();
    let snapshot = node.observe(&request);
    let target = plan::target(&snapshot, &request, &Rulings::default())
        .ok()
        .filter(|it| it.objections.is_empty())?;
    let pruning = target.keep.map(|keep| retention::pruning(&snapshot, &target, keep).unwrap());
    let is_new = |digest: &_| !snapshot.store.builds.contains_key(digest);
    let needed = inspect::needed(&request, &snapshot, &target, is_new).into_keys();
    let missing = needed.filter(|(digest, _)| is_new(digest));
    let staged =
        missing.map(|(digest, name)| ((digest.clone(), name.clone()), "is missing".into()));
    let inventory = Inventory { staged: staged.collect(), ..Inventory::default() };
    let (ops, pruning) = (diff::ops(&snapshot, &target, &inventory), pruning.unwrap_or_default());
    Some(Change {
        snapshot,
        target,
        inventory,
        rulings: Rulings::default(),
        ops,
        pruning,
        dry_run: true,
    })
}

fn all_ops(change: &Change) -> Vec<Op> {
    [change.ops.clone(), diff::removals(&change.pruning)].concat()
}

fn finished(mut node: Node, change: &Change) -> Node {
    all_ops(change).iter().for_each(|op| node.apply(op));
    node
}

/// A command that is refused changes nothing.
fn run(node: Node, command: Command) -> Node {
    match dry_run(&node, &command) {
        Some(change) => finished(node, &change),
        None => node,
    }
}

/// Each bare rollback goes one more step back, so it alone is not repeatable.
fn repeatable() -> impl Strategy<Value = Command> {
    command().prop_filter("a bare rollback", |it| {
        !matches!(it, Command::Rollback(None) | Command::RollbackOnly(None, _))
    })
}

fn config() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(0x5eed),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn after_every_op_each_name_in_use_serves(past in history(), command in command()) {
        let mut node = after(past);
        let Some(change) = dry_run(&node, &command) else { return Ok(()) };
        let (old, new) = (node.table(), finished(node.clone(), &change).table());
        let pods = node.attachments().clone();
        let tables = pods.iter().map(|pod| (pod.generation, &change.snapshot.store.manifest(pod.generation).unwrap().layers));
        let held = tables.flat_map(|(number, table)| table.names().map(move |name| (name, Some(number))));
        let held = Vec::from_iter(held.filter(|(name, number)| node.serves(name, *number).is_some()));

        for op in all_ops(&change) {
            node.apply(&op);
            for name in old.keys().filter(|name| new.contains_key(name)) {
                prop_assert!(node.serves(name, None).is_some(), "{name} after {op:?}");
            }
            if !matches!(command, Command::Release | Command::Uninstall) {
                for (name, number) in &held {
                    prop_assert!(node.serves(name, *number).is_some(), "a pod's {name} after {op:?}");
                }
            }
        }
    }

    #[test]
    fn planning_again_gives_no_ops(past in history(), command in repeatable()) {
        let node = after(past);
        let Some(change) = dry_run(&node, &command) else { return Ok(()) };
        let node = finished(node, &change);
        let Some(again) = dry_run(&node, &command) else { return Ok(()) };
        prop_assert!(all_ops(&again).is_empty(), "{:?}", all_ops(&again));
        prop_assert!(!again.outcome().changed);
    }

    #[test]
    fn a_killed_command_is_finished_by_running_it_again(past in history(), command in repeatable(), count in 0..24usize) {
        let mut node = after(past);
        let Some(change) = dry_run(&node, &command) else { return Ok(()) };
        let whole = finished(node.clone(), &change);
        all_ops(&change).iter().take(count).for_each(|op| node.apply(op));
        if let Some(again) = dry_run(&node, &command) {
            node = finished(node, &again);
        }
        prop_assert_eq!(node.table(), whole.table());
    }

    #[test]
    fn a_dry_run_reports_what_the_real_run_does(past in history(), command in command()) {
        let before = after(past);
        let Some(change) = dry_run(&before, &command) else { return Ok(()) };
        let (node, outcome) = (finished(before.clone(), &change), change.outcome());
        let (old, new) = (&before.disk.store, &node.disk.store);
        let is_same = format!("{:?}", before.disk) == format!("{:?}", node.disk);
        prop_assert!(is_same != outcome.changed || !outcome.pruning.is_empty());
        if matches!(command, Command::Uninstall) {
            prop_assert_eq!(node.table().into_iter().filter(|(name, _)| before.table().contains_key(name)).collect::<Vec<_>>(), Vec::from_iter(before.table()));
            prop_assert!(!node.disk.occupants.values().any(Occupant::is_own_entry));
            return Ok(());
        }

        prop_assert_eq!((outcome.previous_generation, outcome.generation), (old.state.active, new.state.active));
        let Pruning { removed_generations, removed_bundles, kept_generations, .. } = &outcome.pruning;
        let mut generations = BTreeSet::from_iter(old.generations.keys().copied());
        generations.extend(outcome.switches.iter().map(|switch| switch.generation));
        generations.retain(|number| !removed_generations.contains(number));
        prop_assert!(generations.iter().eq(new.generations.keys()));
        prop_assert!(kept_generations.iter().all(|kept| generations.contains(&kept.id)));
        let mut bundles = BTreeSet::from_iter(old.bundles.keys().chain(&outcome.installed));
        bundles.retain(|id| !removed_bundles.contains(id));
        prop_assert!(bundles.into_iter().eq(new.bundles.keys()));

        let owners = |stored: &super::snapshot::Stored| {
            json!(stored.table().unwrap().into_iter().map(|(name, row)| (name, row.bundle)).collect::<std::collections::BTreeMap<_, _>>())
        };
        let mut replayed = owners(old);
        for change in outcome.switches.iter().flat_map(|switch| &switch.changes) {
            replayed[change.plugin.as_str()] = json!(change.to);
        }
        replayed.as_object_mut().unwrap().retain(|_, bundle| !bundle.is_null());
        prop_assert_eq!(replayed, owners(new));
    }

    #[test]
    fn a_generations_table_never_changes(past in history(), command in command()) {
        let node = after(past);
        let Some(change) = dry_run(&node, &command) else { return Ok(()) };
        for old in node.disk.store.manifests() {
            let new = change.target.manifests.get(&old.number).unwrap_or(old);
            prop_assert_eq!(new.layers.resolve(), old.layers.resolve());
        }
    }

    #[test]
    fn what_a_rollback_undoes_stays_undone_when_its_installer_restarts(past in history(), at in select(&NAMES[..])) {
        // Its installer may bring back a plugin that must match its daemon.
        prop_assume!(at != "dhcp");
        let mut node = run(after(past), Command::TakeOver);
        let Some(before) = node.disk.store.table().unwrap().remove(&name(at)) else { return Ok(()) };
        for command in [Command::Rollback(None), Command::Sync, Command::TakeOver] {
            node.disk.occupants.insert(name(at), plugin(build(7)));
            node = run(node, command);
            prop_assert_eq!(node.serves(&name(at), None), Some(before.build.digest.clone()));
        }
    }

    #[test]
    fn a_rollback_of_one_name_leaves_the_others(past in history(), number in prop::option::of(1..4u64), at in select(&NAMES[..])) {
        let node = run(after(past), Command::TakeOver);
        let [mut old, mut new] = [node.table(), run(node, Command::RollbackOnly(number, at)).table()];
        old.remove(&name(at));
        new.remove(&name(at));
        prop_assert_eq!(old, new);
    }

    #[test]
    fn every_file_is_saved_before_it_is_replaced(past in history(), command in command()) {
        let mut node = after(past);
        let Some(change) = dry_run(&node, &command) else { return Ok(()) };
        let mut displaced = node.displaced;
        for op in &change.ops {
            if let Op::Place(name, _) = op && let Some(file) = node.disk.occupant(name).file() {
                match file.build() {
                    Some(build) => prop_assert!(node.disk.store.builds.contains_key(&build.digest)),
                    None => {
                        displaced += 1;
                        prop_assert_eq!(node.displaced, displaced);
                    }
                }
            }
            node.apply(op);
        }
    }
}

/// The properties above would prove little if the generators never reached these cases.
#[test]
fn the_generators_reach_adoption_following_and_uninstall() {
    use proptest::strategy::ValueTree;

    let (mut runner, mut seen) =
        (proptest::test_runner::TestRunner::deterministic(), BTreeSet::<String>::new());
    let cases = ["take", "adopt", "apply", "sync", "rollback", "relink", "set aside"];
    for _ in 0..2000 {
        if cases.iter().all(|case| seen.contains(*case)) {
            break;
        }
        let (past, command) = (history(), command()).new_tree(&mut runner).unwrap().current();
        let Some(change) = dry_run(&after(past), &command) else { continue };
        let verbs = change.target.switches.iter().filter_map(|step| step.command.split(' ').next());
        seen.extend(verbs.map(String::from));
        seen.extend(change.ops.iter().filter_map(|op| match op {
            Op::Place(_, DesiredFile::Link(_)) => Some("relink".into()),
            Op::SetAside(_) => Some("set aside".into()),
            _ => None,
        }));
    }
    for case in cases {
        assert!(seen.contains(case), "{case} is not among {seen:?}");
    }
}
