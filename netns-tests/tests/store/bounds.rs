//! Records and the store stay bounded with nobody watching.

use std::fs;
use std::os::unix::fs::MetadataExt;

use cni_shim_lab::{Attachment, Test, files};

use crate::support::records::EXPIRY;
use crate::support::{NAMES, Scene, walk};

/// The most containers that have records, and how many a sweep leaves.
const CAP: usize = 4096;
const AFTER_SWEEP: usize = 3584;

pub fn tests() -> Vec<Test> {
    vec![
        Test::new(ten_thousand_pods_leave_a_bounded_store),
        Test::new(fifty_upgrades_leave_only_what_the_rules_keep),
        Test::new(heal_sweeps_the_records_of_pods_that_are_long_gone),
        Test::new(a_clock_that_was_set_back_keeps_no_record_for_ever),
        Test::new(the_record_of_a_dead_pod_goes_though_it_had_no_del),
        Test::new(at_the_cap_deleted_records_go_first_and_then_the_oldest),
        Test::new(the_cap_holds_when_nothing_can_sweep),
    ]
}

fn ten_thousand_pods_leave_a_bounded_store() {
    let scene = Scene::with(&["core@1"]);
    let keeper = scene.attach("keeper");
    scene.put("core@2", &NAMES);
    let used = || walk(scene.path()).iter().map(|(_, it)| it.blocks() * 512).sum::<u64>();
    let (empty, block) = (used(), scene.store("state").metadata().unwrap().blksize());

    for number in 1..=10_000 {
        // With no netns to judge, and too little time to expire, only the cap bounds these.
        let pod = Attachment::new(&format!("pod{number}"), "");
        assert_eq!(scene.served("ADD", "bridge", &pod), "core@2");
        assert_eq!(scene.served("DEL", "bridge", &pod), "core@2");
        if number % 500 == 0 {
            assert!(scene.recorded().len() <= CAP, "after {number}");
            assert!(used() - empty <= CAP as u64 * block + (1 << 20), "after {number}");
        }
    }

    scene.wait_for_heal();
    scene.recorded().iter().for_each(|container| scene.age(container, EXPIRY));
    scene.make_heal_due();
    scene.attach("last");
    scene.wait_for_heal();
    assert_eq!(scene.recorded(), ["keeper", "last"]);
    assert_eq!(scene.served("DEL", "bridge", &keeper), "core@1");
}

fn fifty_upgrades_leave_only_what_the_rules_keep() {
    let scene = Scene::with_k3s();
    scene.install_later("multus@1", &["multus"]);
    for number in 2..=51 {
        let release = scene.upgrade_k3s(&number.to_string());
        scene.assert_follows(&format!("k3s@{number}"));
        fs::remove_dir_all(scene.k3s().bin(&release)).unwrap();
        if number == 20 {
            scene.attach("pod");
        }
    }
    assert_eq!(scene.generations(), [1, 20, 48, 49, 50, 51]);
    for dir in ["bundles", "builds"] {
        assert_eq!(files::names(scene.store(dir)).len(), 7, "six releases and multus in {dir}");
    }
    assert!(files::names(scene.store("staging")).is_empty());
    assert_eq!(scene.served("DEL", "bridge", &scene.pod("pod")), "k3s@20");
}

fn heal_sweeps_the_records_of_pods_that_are_long_gone() {
    let scene = Scene::with(&["core@1"]);
    let [expired, recent, _] = ["expired", "recent", "live"].map(|id| scene.attach(id));
    scene.served("DEL", "bridge", &expired);
    scene.served("DEL", "bridge", &recent);
    scene.age("expired", EXPIRY);
    scene.age("live", 1_000_000);

    scene.make_heal_due();
    scene.pass_a_pod();
    assert_eq!(scene.recorded(), ["live", "recent"]);
}

fn a_clock_that_was_set_back_keeps_no_record_for_ever() {
    let scene = Scene::with(&["core@1"]);
    scene.served("DEL", "bridge", &scene.attach("deleted"));
    scene.attach("live");
    scene.recorded().iter().for_each(|container| scene.age(container, -1_000_000));
    scene.make_heal_due();
    scene.pass_a_pod();
    assert_eq!(scene.recorded(), ["live"]);
}

fn the_record_of_a_dead_pod_goes_though_it_had_no_del() {
    let scene = Scene::with(&["core@1"]);
    scene.attach("live");
    fs::remove_file(scene.attach("gone").netns).unwrap();
    scene.run(["prune"]);
    assert_eq!(scene.recorded(), ["gone", "live"]);

    scene.make_heal_due();
    scene.pass_a_pod();
    assert_eq!(scene.recorded(), ["live"]);
}

/// `live0` is the youngest of the live pods.
fn filled_to_the_cap() -> Scene {
    let scene = Scene::with(&["core@1"]);
    scene.served("DEL", "bridge", &scene.attach("deleted"));
    (0..CAP - 1).for_each(|age| scene.plant_record(&format!("live{age}"), 1, 60 * age as i64));
    scene.set_tally(CAP as u64);
    scene
}

fn at_the_cap_deleted_records_go_first_and_then_the_oldest() {
    let scene = filled_to_the_cap();
    scene.make_heal_due();
    scene.pass_a_pod();
    scene.attach("new");
    let mut expected: Vec<_> = (0..AFTER_SWEEP).map(|age| format!("live{age}")).collect();
    expected.push("new".into());
    expected.sort();
    assert!(scene.recorded() == expected, "{} records", scene.recorded().len());
}

fn the_cap_holds_when_nothing_can_sweep() {
    let scene = filled_to_the_cap();
    fs::remove_file(scene.top("cni-shim")).unwrap();
    assert_eq!(scene.served("ADD", "bridge", &scene.pod("new")), "core@1");
    assert_eq!(scene.recorded().len(), CAP);
}
