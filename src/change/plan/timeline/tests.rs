//! Seeded property tests: the design's rules hold after any sequence of requests.

use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;

const NAMES: [&str; 5] = ["bridge", "calico", "flannel", "multus", "portmap"];

#[derive(Clone, Debug)]
enum Request {
    Claim(Claim),
    Upgrade(Claim),
    Follow(Claim),
    Shelve(BundleId),
    Remove(PluginName),
    RemoveBundle(BundleId),
    Return(Index),
}

/// As in a store, a label always stands for the same builds.
fn claim() -> impl Strategy<Value = Claim> {
    (select(&["k3s", "core", "extra"][..]), 0..4u64, subsequence(&NAMES[..], 1..=5)).prop_map(
        |(name, version, names)| {
            let digest = format!("{:064x}", version * 10 + name.len() as u64).parse().unwrap();
            let build = Build { digest, size: version, answer: json!({}) };
            Claim {
                bundle: BundleId::new(name, &version.to_string()).unwrap(),
                builds: names.iter().map(|name| (name.parse().unwrap(), build.clone())).collect(),
            }
        },
    )
}

fn request() -> impl Strategy<Value = Request> {
    prop_oneof![
        claim().prop_map(Request::Claim),
        claim().prop_map(Request::Upgrade),
        claim().prop_map(Request::Follow),
        claim().prop_map(|claim| Request::Shelve(claim.bundle)),
        select(&NAMES[..]).prop_map(|name| Request::Remove(name.parse().unwrap())),
        claim().prop_map(|claim| Request::RemoveBundle(claim.bundle)),
        any::<Index>().prop_map(Request::Return),
    ]
}

#[derive(Clone, Default)]
struct World {
    state: State,
    table: Table,
    generations: BTreeMap<Generation, Manifest>,
}

impl World {
    fn after(requests: &[Request]) -> Self {
        requests.iter().fold(Self::default(), |world, request| world.commit(world.plan(request)))
    }

    fn plan(&self, request: &Request) -> Timeline {
        let mut plan = Timeline::new(self.state.clone(), self.table.clone(), Time(1), "root");
        let (command, no_names, no_bundles) = (String::new(), BTreeSet::new(), BTreeSet::new());
        match request.clone() {
            Request::Claim(claim) => plan.claim(command, &[claim]),
            Request::Upgrade(claim) => plan.upgrade(command, &claim),
            Request::Follow(claim) => plan.follow(command, &claim, BTreeMap::new()),
            Request::Shelve(bundle) => plan.shelve(command, &bundle),
            Request::Remove(name) => plan.remove(command, &[name].into(), &no_bundles),
            Request::RemoveBundle(bundle) => plan.remove(command, &no_names, &[bundle].into()),
            Request::Return(_) if self.generations.is_empty() => {}
            Request::Return(which) => plan.return_to(
                which.get(&Vec::from_iter(self.generations.values())).to_owned().clone(),
                &Table::new(),
            ),
        }
        plan
    }

    fn commit(&self, plan: Timeline) -> Self {
        let mut generations = self.generations.clone();
        generations
            .extend(plan.steps.into_iter().map(|step| (step.manifest.number, step.manifest)));
        Self { state: plan.state, table: plan.table, generations }
    }
}

fn world() -> impl Strategy<Value = Vec<Request>> {
    prop::collection::vec(request(), 0..12)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(0x91a4),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn repeating_a_request_changes_nothing(past in world(), request in request()) {
        let world = World::after(&[past, vec![request.clone()]].concat());
        let again = world.plan(&request);
        prop_assert!(again.steps.is_empty());
        prop_assert_eq!(again.state, world.state);
    }

    #[test]
    fn an_upgrade_claims_its_names_and_takes_nothing_away(past in world(), claim in claim()) {
        let world = World::after(&past);
        let plan = world.plan(&Request::Upgrade(claim.clone()));
        for (name, build) in &claim.builds {
            let row = &plan.table[name];
            prop_assert_eq!((&row.bundle, &row.build, row.carried), (&claim.bundle, build, false));
        }
        for (name, before) in world.table.iter().filter(|(name, _)| !claim.builds.contains_key(name)) {
            let carried = match before.bundle.name() == claim.bundle.name() {
                true => before.bundle != claim.bundle,
                false => before.carried,
            };
            prop_assert_eq!(&plan.table[name], &Row { carried, ..before.clone() });
        }
    }

    #[test]
    fn following_updates_own_and_new_names_and_spares_overrides(past in world(), claim in claim()) {
        let world = World::after(&past);
        let plan = world.plan(&Request::Follow(claim.clone()));
        for name in claim.builds.keys() {
            match world.table.get(name).filter(|row| row.bundle.name() != claim.bundle.name()) {
                Some(overriding) => prop_assert_eq!(&plan.table[name], overriding),
                None => prop_assert_eq!(&plan.table[name].bundle, &claim.bundle),
            }
        }
    }

    #[test]
    fn generations_never_change_and_a_parent_undoes_its_child(past in world(), request in request()) {
        let world = World::after(&past);
        let plan = world.plan(&request);
        prop_assert!(plan.steps.len() <= 1, "a request is one switch");
        for step in &plan.steps {
            let existing = world.generations.get(&step.manifest.number);
            prop_assert_eq!(existing, (!step.is_new).then_some(&step.manifest));
            prop_assert_eq!(&step.state, &plan.state);
            if step.is_new {
                let parent = step.manifest.parent.map(|parent| world.generations[&parent].table.clone());
                prop_assert_eq!(&parent.unwrap_or_default(), &world.table);
            }
        }
    }

    #[test]
    fn the_differences_tell_the_whole_change(past in world(), request in request()) {
        let world = World::after(&past);
        let plan = world.plan(&request);
        let owners = |table: &Table| -> BTreeMap<_, _> {
            table.iter().map(|(name, row)| (name.clone(), (row.bundle.clone(), row.carried))).collect()
        };
        let mut replayed = owners(&world.table);
        for change in plan.steps.iter().flat_map(|step| step.changes.clone()) {
            let before = match change.to {
                Some(to) => replayed.insert(change.plugin, (to, change.carried)),
                None => replayed.remove(&change.plugin),
            };
            prop_assert_eq!(before.map(|(bundle, _)| bundle), change.from);
        }
        prop_assert_eq!(replayed, owners(&plan.table));
        prop_assert!(plan.table.values().all(|row| !plan.state.waiting.contains(&row.bundle)));
    }
}
