//! A stable directory as the last release's own `cni-shim` wrote it.

use std::fs;
use std::process::Command;

use cni_shim_lab::Component::LastRelease;
use cni_shim_lab::{Attachment, Run, Test, files};

use crate::support::{NAMES, Scene, write_plugin};

pub fn tests() -> Vec<Test> {
    let tests = [
        Test::new(it_serves_rolls_back_and_uninstalls),
        Test::new(a_bare_rollback_does_not_guess_which_change_came_last),
        Test::new(old_and_new_entries_work_side_by_side),
    ];
    tests.map(|test| test.needs([LastRelease])).into()
}

fn run_old(scene: &Scene, args: &[&str]) -> String {
    let mut command = Command::new(LastRelease.path().join("cni-shim"));
    command.arg("--dir").arg(scene.path()).args(args).run().ok().stdout
}

/// It follows k3s, and has an override, an adopted file, a waiting bundle, and pods on two generations.
fn written_by_the_last_release() -> (Scene, [Attachment; 2]) {
    let scene = Scene::bare_k3s();
    let install = |bundle: &str, name: &str, flags: &[&str]| {
        let source = scene.source(bundle, &[name]).display().to_string();
        run_old(&scene, &[&["install", &source, "--as", bundle], flags].concat());
    };
    run_old(&scene, &["install"]);
    let first = scene.attach("first");
    install("mine@1", "portmap", &[]);
    write_plugin(scene.top("multus"), "multus@1");
    run_old(&scene, &["adopt", "multus"]);
    install("tuning@1", "tuning", &["--no-activate"]);
    scene.upgrade_k3s("b");
    scene.assert_follows("k3s@b");
    let second = scene.attach("second");
    assert!(files::same_content(scene.top("cni-shim"), LastRelease.path().join("cni-shim")));
    (scene, [first, second])
}

#[track_caller]
fn assert_pods_keep_their_builds(scene: &Scene, [first, second]: &[Attachment; 2]) {
    assert_eq!(NAMES.map(|name| scene.served("CHECK", name, first)), ["k3s@a", "k3s@a"]);
    assert_eq!(NAMES.map(|name| scene.served("CHECK", name, second)), ["k3s@b", "mine@1"]);
}

fn it_serves_rolls_back_and_uninstalls() {
    let (scene, pods) = written_by_the_last_release();
    assert_eq!(scene.json(["sync"])["changed"], false, "it needs no repair");
    let upgrade = scene.json(["install"]);
    assert!(upgrade["upgraded_self"] == true && upgrade["generation"] == 4, "{upgrade}");
    assert_pods_keep_their_builds(&scene, &pods);
    scene.assert_serving(&["multus"], "multus@1");

    scene.run(["rollback"]);
    scene.assert_serving(&["bridge"], "k3s@a");
    scene.run(["rollback"]);
    assert!(files::same_content(scene.top("multus"), scene.program("multus@1")));
    scene.run(["use", "tuning@1"]);
    scene.upgrade_k3s("c");
    scene.assert_follows("k3s@c");
    assert_pods_keep_their_builds(&scene, &pods);

    scene.try_run(["uninstall"]).fails_with("default/pod-first");
    scene.run(["attachments", "release", "--all"]);
    scene.run(["uninstall"]);
    assert_eq!(files::names(scene.path()), ["bridge", "cni", "multus", "portmap", "tuning"]);
    let served = ["bridge", "multus", "portmap", "tuning"].map(|name| scene.serving(name).unwrap());
    assert_eq!(served, ["k3s@c", "multus@1", "mine@1", "tuning@1"]);
}

fn old_and_new_entries_work_side_by_side() {
    let (scene, pods) = written_by_the_last_release();
    let old_entry = fs::read(scene.top("portmap")).unwrap();
    scene.run(["install"]);
    assert_ne!(fs::read(scene.top("portmap")).unwrap(), old_entry);
    files::write_program(scene.top("portmap"), old_entry);
    assert_pods_keep_their_builds(&scene, &pods);

    // Each kind of entry reads the other's record, and the state that this release writes.
    let (by_new, by_old) = (scene.attach("by-new"), scene.pod("by-old"));
    assert_eq!(scene.served("ADD", "portmap", &by_old), "mine@1");
    run_old(&scene, &["rollback", "1"]);
    let old_entry = fs::read(scene.top("portmap")).unwrap();
    scene.run(["trace", "on"]);
    files::write_program(scene.top("portmap"), old_entry);
    scene.assert_serving(&NAMES, "k3s@a");
    for pod in [by_new, by_old] {
        for verb in ["ADD", "DEL"] {
            assert_eq!(NAMES.map(|name| scene.served(verb, name, &pod)), ["k3s@b", "mine@1"]);
        }
    }
}

fn a_bare_rollback_does_not_guess_which_change_came_last() {
    let (scene, _) = written_by_the_last_release();
    write_plugin(scene.top("portmap"), "installer@1");
    scene.try_run(["rollback"]).fails_with("`cni-shim rollback 4` to undo only the file");
    scene.run(["rollback", "4"]);
    assert_eq!(NAMES.map(|name| scene.serving(name).unwrap()), ["k3s@b", "mine@1"]);
}
