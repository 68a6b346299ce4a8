//! What `prune` keeps, what it removes, and what it says.

use std::fs::File;

use cni_shim_lab::{Attachment, Run, Test, files};
use serde_json::{Value, json};

use crate::support::records::EXPIRY;
use crate::support::{NAMES, Scene, write_plugin};

pub fn tests() -> Vec<Test> {
    vec![
        Test::new(says_what_it_keeps_and_why),
        Test::new(the_last_generations_are_those_last_active),
        Test::new(a_deleted_pod_holds_its_generation_until_it_expires),
        Test::new(a_call_in_flight_is_not_broken),
        Test::new(debris_goes),
        Test::new(a_held_build_outlives_its_bundle),
        Test::new(a_dry_run_lists_what_it_would_prune),
        Test::new(removing_a_bundle_that_only_its_mark_keeps_is_a_change),
        Test::new(remove_says_what_keeps_a_bundle),
    ]
}

fn reasons(outcome: &Value, list: &str) -> Value {
    let kept = outcome["pruning"][list].as_array().unwrap().iter();
    kept.map(|it| (it["id"].to_string().replace('"', ""), it["reason"].clone())).collect()
}

fn says_what_it_keeps_and_why() {
    let scene = Scene::new();
    write_plugin(scene.top("bridge"), "original");
    scene.install_later("multus@1", &["multus"]);
    for number in 2..=8 {
        scene.put(&format!("core@{number}"), &NAMES);
        if number == 3 {
            scene.attach("pod");
        }
    }
    assert_eq!(scene.generations(), [1, 3, 5, 6, 7, 8], "each change prunes");
    assert_eq!(scene.json(["prune"])["changed"], false);

    let (before, planned) = (scene.tree(), scene.json(["prune", "--keep", "1", "--dry-run"]));
    assert_eq!(scene.tree(), before);
    let outcome = scene.json(["prune", "--keep", "1"]);
    assert_eq!(outcome["pruning"], planned["pruning"]);
    assert_eq!(
        reasons(&outcome, "kept_generations"),
        json!({
            "1": "the plugins from before cni-shim",
            "3": "held by 1 pod",
            "7": "one of the last 1",
            "8": "active",
        })
    );
    assert_eq!(reasons(&outcome, "kept_bundles")["multus@1"], "installed and not yet activated");
    assert_eq!(outcome["pruning"]["removed_bundles"], json!(["core@5", "core@6"]));
    assert_eq!(outcome["pruning"]["removed_builds"].as_array().unwrap().len(), 4);
    assert_eq!(scene.generations(), [1, 3, 7, 8]);
    assert!(scene.run(["prune", "--keep", "1"]).says("held by 1 pod"));

    scene.try_run(["rollback", "5"]).fails_with("1, 3, 7, 8");
    scene.run(["rollback", "1"]);
    scene.run(["use", "multus@1"]);
    scene.assert_serving(&["bridge"], "original");
    scene.assert_serving(&["multus"], "multus@1");
}

fn the_last_generations_are_those_last_active() {
    let scene = Scene::with(&["core@1", "core@2", "core@3"]);
    scene.run(["rollback", "1"]);
    scene.put("core@4", &NAMES);
    scene.run(["prune", "--keep", "1"]);
    assert_eq!(scene.generations(), [1, 4]);
    scene.run(["rollback"]);
    scene.assert_serving(&NAMES, "core@1");
}

fn a_deleted_pod_holds_its_generation_until_it_expires() {
    let scene = Scene::with(&["core@1"]);
    let pod = scene.attach("a");
    scene.put("core@2", &NAMES);
    scene.served("DEL", "portmap", &pod);
    scene.run(["prune", "--keep", "0"]);
    assert_eq!(scene.served("DEL", "bridge", &pod), "core@1");

    scene.age("a", EXPIRY);
    scene.run(["prune", "--keep", "0"]);
    assert_eq!((scene.generations(), scene.recorded()), (vec![2], vec![]));
}

fn a_call_in_flight_is_not_broken() {
    let scene = Scene::with(&["core@1"]);
    let (unrecorded, _) = scene.begin_add("bridge", "portmap;", &Attachment::default());
    // What a call holds between its lookup and its execve.
    let table = File::open(scene.store("generations/1/table")).unwrap();
    table.lock_shared().unwrap();
    scene.put("core@2", &NAMES);

    let outcome = scene.json(["prune", "--keep", "0"]);
    assert_eq!(reasons(&outcome, "kept_generations")["1"], "a call is using it");
    assert_eq!(files::names(scene.store("builds")).len(), 4);

    table.unlock().unwrap();
    scene.run(["prune", "--keep", "0"]);
    assert_eq!(files::names(scene.store("builds")).len(), 2);
    assert!(unrecorded.wait_with_output().unwrap().status.success());
}

fn debris_goes() {
    let scene = Scene::with(&["core@1"]);
    let clean = scene.tree();
    let build = format!("builds/{}/_build", "0".repeat(64));
    for path in ["staging/incoming", "generations/2/table", "bundles/core@2/bin/bridge", &build] {
        files::write(scene.store(path), "half");
    }
    assert_eq!(scene.json(["prune"])["changed"], true);
    assert_eq!(scene.tree(), clean);
}

fn a_dry_run_lists_what_it_would_prune() {
    let scene = Scene::with(&["core@1", "core@2", "core@3", "core@4"]);
    let source = scene.source("core@5", &NAMES);
    let install = |flags: &[&str]| {
        scene.command(["install", "--as", "core@5"]).arg(&source).args(flags).run().ok()
    };
    assert!(install(&["--dry-run"]).says("Would prune generation 1, core@1, 2 builds"));
    let planned = install(&["--dry-run", "--json"]).json();
    assert_eq!(planned["pruning"], install(&["--json"]).json()["pruning"]);
}

fn removing_a_bundle_that_only_its_mark_keeps_is_a_change() {
    let scene = Scene::with(&["core@1", "core@2"]);
    files::write(scene.store("bundles/core@1/used"), "");
    scene.run(["prune", "--keep", "0"]);
    let status = || scene.try_run(["remove", "core@1", "--dry-run", "--exit-code"]).status.code();
    assert_eq!(status(), Some(3));
    assert_eq!(scene.json(["remove", "core@1"])["changed"], true);
    assert_eq!((files::names(scene.store("bundles")), status()), (vec!["core@2".into()], Some(0)));
}

fn remove_says_what_keeps_a_bundle() {
    let scene = Scene::with(&["core@1"]);
    scene.attach("pod");
    scene.put("core@2", &NAMES);
    let output = scene.run(["remove", "core@1"]);
    assert!(output.says("generation 1 keeps it") && !output.says("Nothing to do"), "{output:?}");

    let advice = output.stdout.split('`').skip(1).step_by(2);
    advice.for_each(|command| drop(scene.run(command.split(' ').skip(1))));
    assert_eq!(files::names(scene.store("bundles")), ["core@2"]);
}

fn a_held_build_outlives_its_bundle() {
    let scene = Scene::with(&["core@1"]);
    let pod = scene.attach("a");
    scene.put("core@2", &NAMES);
    std::fs::remove_dir_all(scene.store("bundles/core@1")).unwrap();
    scene.run(["prune"]);
    assert_eq!(scene.served("DEL", "bridge", &pod), "core@1");
}
