//! What `sync` puts right.

use std::fs;

use cni_shim_lab::{Test, files};

use crate::broken::{BUILD_DAMAGE, Damage};
use crate::support::{NAMES, Scene, shell, truncate};

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(a_build_that_was_altered_at_the_same_size),
        Test::new(a_build_that_only_an_old_pod_needs),
        Test::new(a_build_whose_source_has_changed_is_reported),
        Test::new(entries_that_were_deleted_or_damaged),
        Test::new(the_only_manifest),
        Test::new(a_state_that_lost_its_settings_keeps_the_rollback),
        Test::new(the_directory_of_records),
        Test::new(a_generation_beyond_repair_can_be_left),
    ];
    tests.extend(BUILD_DAMAGE.map(|damage| Test::case(a_build_from_its_source, damage)));
    tests
}

/// Runs `sync`, which must report a repair of `what`, and then have nothing more to do.
#[track_caller]
fn assert_repairs(scene: &Scene, what: &str) {
    let before = scene.tree();
    assert_eq!(scene.json(["sync", "--dry-run"])["changed"], true);
    assert_eq!(scene.tree(), before);
    let repaired = scene.json(["sync"])["repaired"].to_string();
    assert!(repaired.contains(what), "{repaired}");
    assert_eq!(scene.json(["sync"])["changed"], false);
}

fn a_build_from_its_source(damage: Damage) {
    let scene = Scene::with(&["core@1"]);
    let whole = scene.tree();
    shell(damage.1, &[&scene.which("bridge")]);
    assert_repairs(&scene, "bridge of core@1");
    scene.assert_serving(&NAMES, "core@1");
    assert_eq!(scene.tree(), whole);
}

fn a_build_that_was_altered_at_the_same_size() {
    let scene = Scene::with(&["core@1"]);
    shell(r#"sed -i --follow-symlinks s/core@1/core@7/ "$1""#, &[&scene.which("bridge")]);
    scene.assert_serving(&["bridge"], "core@7");
    assert_repairs(&scene, "was altered");
    scene.assert_serving(&NAMES, "core@1");
}

fn a_build_that_only_an_old_pod_needs() {
    let scene = Scene::with_k3s();
    let (pod, build) = (scene.attach("old"), scene.which("bridge"));
    scene.upgrade_k3s("b");
    scene.assert_follows("k3s@b");
    truncate(build);
    assert_repairs(&scene, "bridge of k3s@");
    for name in NAMES {
        assert_eq!(scene.served("DEL", name, &pod), "k3s@a");
    }
}

fn a_build_whose_source_has_changed_is_reported() {
    let scene = Scene::with(&["core@1", "core@2"]);
    truncate(scene.which("bridge"));
    files::copy_program(scene.program("other@1"), scene.at("sources/core@2/bridge"));
    fs::remove_file(scene.top("portmap")).unwrap();

    scene.try_run(["sync"]).fails_with("cannot repair bridge of core@2");
    scene.assert_serving(&["portmap"], "core@2");
    scene.run(["rollback"]);
    scene.try_run(["use", "core@2"]).fails_with("refused to activate bridge of core@2");
    scene.assert_serving(&NAMES, "core@1");
}

fn entries_that_were_deleted_or_damaged() {
    let scene = Scene::with(&["core@1"]);
    let whole = scene.tree();
    for (damage, state) in [
        ("rm ./*", "missing"),
        ("ln -sf nowhere bridge", "missing"),
        ("chmod -x bridge", "damaged"),
        ("ln -f portmap bridge", "damaged"),
        ("ln -sf portmap bridge", "damaged"),
        ("truncate -s 0 bridge", "overwritten"),
    ] {
        shell(&format!(r#"cd "$1"; {damage}"#), &[scene.path()]);
        assert_eq!(scene.status_of("plugins", "bridge")["entry"], state, "{damage}");
        assert_eq!(scene.json(["sync"])["changed"], true, "{damage}");
        scene.assert_serving(&NAMES, "core@1");
        assert_eq!(scene.tree(), whole, "{damage}");
    }
}

fn the_only_manifest() {
    let scene = Scene::with(&["core@1"]);
    fs::write(scene.store("generations/1/manifest.json"), "{").unwrap();
    assert_eq!(scene.served("ADD", "bridge", &scene.pod("a")), "core@1");
    scene.try_run(["status"]).fails_with("cni-shim sync");
    assert_repairs(&scene, "the manifest of generation 1");
    assert_eq!(scene.status_of("plugins", "portmap")["bundle"], "core@1");
}

fn a_state_that_lost_its_settings_keeps_the_rollback() {
    let scene = Scene::with(&["core@1", "core@2"]);
    scene.run(["rollback"]);
    shell(r#"truncate -s 140 "$1""#, &[&scene.store("state")]);
    assert_eq!(scene.served("ADD", "bridge", &scene.pod("a")), "core@1");
    assert_repairs(&scene, "the state file");
    scene.assert_serving(&NAMES, "core@1");
    scene.run(["rollback", "2"]);
    scene.assert_serving(&NAMES, "core@2");
}

fn the_directory_of_records() {
    let scene = Scene::with(&["core@1"]);
    fs::remove_dir(scene.store("attachments")).unwrap();
    scene.attach("unrecorded");
    assert!(scene.run(["status"]).says("calls run unrecorded"));
    assert_repairs(&scene, "attachment records");
    scene.attach("recorded");
    assert_eq!(scene.recorded(), ["recorded"]);
}

fn a_generation_beyond_repair_can_be_left() {
    let scene = Scene::with(&["core@1", "core@2"]);
    let pod = scene.attach("a");
    fs::remove_dir_all(scene.store("generations/2")).unwrap();
    assert_eq!(scene.served("DEL", "bridge", &pod), "core@1");

    scene.try_run(["sync"]).fails_with("cni-shim rollback");
    scene.run(["rollback", "1"]);
    assert_eq!(scene.served("ADD", "bridge", &scene.pod("b")), "core@1");
    scene.put("core@3", &NAMES);
    assert_eq!(scene.generations(), [1, 3], "a number is never given twice");
}
