//! Calls follow k3s's upgrades, and are served whatever state an upgrade is in.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixDatagram;
use std::process::Stdio;
use std::sync::Barrier;
use std::thread;

use cni_shim_lab::{Attachment, Test, files, sh};

use crate::support::{NAMES, Scene, read_line, shell, write_plugin};

pub fn tests() -> Vec<Test> {
    vec![
        Test::new(calls_are_served_at_each_step_of_an_upgrade),
        Test::new(a_command_waits_for_k3s_and_says_so),
        Test::new(fifty_calls_cause_one_sync),
        Test::new(a_failed_sync_is_retried_at_most_once_a_minute),
        Test::case(a_release_that_is_refused_blocks_no_repair, "sync"),
        Test::case(a_release_that_is_refused_blocks_no_repair, "install"),
        Test::new(a_killed_heal_is_not_started_again_at_once),
        Test::new(a_failed_sync_is_logged),
        Test::new(new_names_come_and_dropped_ones_stay),
        Test::case(a_choice_holds_until_the_next_upgrade, "rollback"),
        Test::case(a_choice_holds_until_the_next_upgrade, "use"),
        Test::new(a_rollback_holds_against_an_upgrade_not_yet_followed),
        Test::new(an_add_ons_rollback_does_not_swallow_an_upgrade),
        Test::new(rollbacks_undo_an_upgrade_and_then_the_installer_before_it),
        Test::new(a_rollback_undoes_an_upgrade_that_came_after_a_broken_file),
        Test::new(a_file_keeps_a_name_that_k3s_starts_to_bundle),
        Test::new(no_follow_leaves_it_to_sync),
        Test::new(no_follow_holds_against_heal),
        Test::new(the_remedy_for_a_link_of_a_new_name_works),
        Test::new(a_name_that_k3s_dropped_is_given_no_empty_remedy),
        Test::new(a_call_adopts_a_file_before_it_follows),
        Test::new(a_release_that_others_can_write_is_not_run_unasked),
    ]
}

#[track_caller]
fn assert_new_pods_get(scene: &Scene, label: &str) {
    assert_eq!(scene.pass_a_pod(), label);
    scene.assert_serving(&["bridge"], label);
}

/// How often the releases' `bridge` was verified, which each sync does once.
fn verifications(scene: &Scene) -> usize {
    scene.k3s().times_served("bridge", "VERSION")
}

fn calls_are_served_at_each_step_of_an_upgrade() {
    let scene = Scene::with_k3s();
    let (data, old) = (scene.k3s().data(), scene.attach("old"));
    let dir = data.join(scene.upgrade_k3s("b").hash());
    let (current, unpacked) = (data.join("current"), data.join("unpacked-tmp"));
    fs::rename(&dir, &unpacked).unwrap();
    fs::remove_file(&current).unwrap();
    let lock = File::open(data.join(".lock")).unwrap();
    lock.lock().unwrap();

    let assert_served = |step: &str| {
        assert_eq!(scene.served("ADD", "bridge", &scene.pod(step)), "k3s@a");
        assert_eq!(scene.served("STATUS", "bridge", &Attachment::default()), "k3s@a");
        assert_eq!(scene.served("DEL", "portmap", &old), "k3s@a");
        assert!(!scene.run(["status"]).says("failed"), "{step}");
    };
    assert_served("absent");
    symlink(&dir, &current).unwrap();
    assert_served("dangling");
    fs::rename(&unpacked, &dir).unwrap();
    assert_served("locked");

    lock.unlock().unwrap();
    scene.wait_for_heal();
    scene.assert_follows("k3s@b");
    assert_eq!(scene.served("DEL", "bridge", &scene.pod("locked")), "k3s@a");
    scene.k3s().assert_only_plugins_ran();
}

fn a_command_waits_for_k3s_and_says_so() {
    let scene = Scene::bare_k3s();
    let lock = File::open(scene.k3s().data().join(".lock")).unwrap();
    lock.lock().unwrap();
    let mut install = scene.command(["install"]);
    let mut child = install.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    assert!(read_line(child.stderr.as_mut().unwrap()).contains("waiting for k3s"));
    assert_eq!(files::names(scene.path()), ["bridge", "cni", "portmap"]);

    lock.unlock().unwrap();
    assert!(child.wait_with_output().unwrap().status.success());
    assert!(!scene.top("bridge").is_symlink());
}

fn fifty_calls_cause_one_sync() {
    let (scene, start) = (&Scene::with_k3s(), &Barrier::new(50));
    scene.upgrade_k3s("b");
    thread::scope(|scope| {
        for number in 0..50 {
            scope.spawn(move || {
                let pod = scene.pod(&format!("pod{number}"));
                start.wait();
                let first = scene.served("ADD", "bridge", &pod);
                assert_eq!(scene.served("ADD", "portmap", &pod), first);
                assert_eq!(scene.served("DEL", "bridge", &pod), first);
            });
        }
    });
    scene.wait_for_heal();
    scene.assert_serving(&NAMES, "k3s@b");
    assert_eq!((verifications(scene), scene.generations()), (2, vec![1, 2]));
}

/// Upgrades k3s to the release `b`, whose `portmap` is `script` until that is replaced.
fn upgrade_badly(scene: &Scene, script: &str) {
    files::write_program(scene.at("portmap"), format!("#!/bin/sh\n{script}\n"));
    let release = scene.release("b", &NAMES).with("portmap", scene.at("portmap"));
    scene.k3s().upgrade(&release).unwrap();
}

fn a_failed_sync_is_retried_at_most_once_a_minute() {
    let scene = Scene::with_k3s();
    upgrade_badly(&scene, "exit 1");
    for (is_minute_over, expected) in [(false, 2), (false, 2), (true, 3)] {
        if is_minute_over {
            scene.make_heal_due();
        }
        assert_new_pods_get(&scene, "k3s@a");
        assert_eq!(verifications(&scene), expected);
    }
    assert_new_pods_get(&scene, "k3s@a");
    assert_eq!(verifications(&scene), 3);
    assert!(scene.run(["status"]).says("refused plugin portmap"));

    write_plugin(scene.at("portmap"), "k3s@b");
    scene.make_heal_due();
    scene.assert_follows("k3s@b");
    assert!(!scene.run(["status"]).says("failed"));
}

fn a_release_that_is_refused_blocks_no_repair(command: &str) {
    let scene = Scene::with_k3s();
    upgrade_badly(&scene, "exit 1");
    fs::remove_file(scene.top("bridge")).unwrap();

    let output = scene.try_run([command, "--json"]);
    assert_eq!(output.status.code(), Some((command == "sync").into()));
    assert!(output.json()["unfollowed"].to_string().contains("refused plugin portmap"));
    assert!(scene.run(["status"]).says("refused plugin portmap"));
    scene.assert_serving(&NAMES, "k3s@a");
}

fn a_killed_heal_is_not_started_again_at_once() {
    let scene = Scene::with_k3s();
    upgrade_badly(&scene, "kill -9 $PPID");
    assert_new_pods_get(&scene, "k3s@a");
    let before = verifications(&scene);
    assert_new_pods_get(&scene, "k3s@a");
    assert_eq!(verifications(&scene), before);
}

fn a_failed_sync_is_logged() {
    let scene = Scene::with_k3s();
    upgrade_badly(&scene, "exit 1");
    // This node gets a /dev of its own, so that the machine's syslog is not involved.
    sh("mkdir /run/dev; touch /run/dev/null; mount --bind /dev/null /run/dev/null");
    sh("mount --make-rprivate /; mount --rbind /run/dev /dev");
    let syslog = UnixDatagram::bind("/dev/log").unwrap();
    assert_new_pods_get(&scene, "k3s@a");

    let mut record = [0; 2048];
    syslog.set_nonblocking(true).unwrap();
    let length = syslog.recv(&mut record).unwrap();
    let record = String::from_utf8_lossy(&record[..length]);
    assert!(record.contains("refused plugin portmap"), "{record}");
}

fn new_names_come_and_dropped_ones_stay() {
    let scene = Scene::with_k3s();
    scene.k3s().upgrade(&scene.release("b", &["bridge", "not-yet-invented"])).unwrap();
    scene.assert_follows("k3s@b");

    assert_eq!(scene.status_of("plugins", "not-yet-invented")["entry"], "ok");
    scene.assert_serving(&["not-yet-invented"], "k3s@b");
    assert_eq!(scene.status_of("plugins", "portmap")["carried"], true);
    scene.assert_serving(&["portmap"], "k3s@a");
    scene.k3s().assert_only_plugins_ran();
}

fn bundle_of(scene: &Scene, plugin: &str) -> String {
    scene.status_of("plugins", plugin)["bundle"].as_str().unwrap().into()
}

fn a_choice_holds_until_the_next_upgrade(command: &str) {
    let scene = Scene::with_k3s();
    let first = bundle_of(&scene, "bridge");
    scene.upgrade_k3s("b");
    scene.assert_follows("k3s@b");
    scene.run([command].into_iter().chain((command == "use").then_some(&*first)));
    scene.put("mine@1", &["portmap"]);

    // A restart of k3s, and what runs at a boot.
    scene.upgrade_k3s("b");
    for command in ["install", "sync"] {
        assert_eq!(scene.json([command])["changed"], false);
        assert_new_pods_get(&scene, "k3s@a");
    }
    scene.upgrade_k3s("c");
    scene.assert_follows("k3s@c");
    scene.assert_serving(&["portmap"], "mine@1");
}

fn a_rollback_holds_against_an_upgrade_not_yet_followed() {
    let scene = Scene::with_k3s();
    scene.put("mine@1", &["portmap"]);
    scene.upgrade_k3s("b");
    scene.assert_follows("k3s@b");
    let bin = scene.k3s().bin(&scene.upgrade_k3s("c")).display().to_string();

    assert!(scene.run(["rollback"]).says(&format!("cni-shim install {bin} --only bridge`")));
    assert_new_pods_get(&scene, "k3s@a");
    scene.run(["install", &bin, "--only", "bridge"]);
    assert_new_pods_get(&scene, "k3s@c");
    scene.upgrade_k3s("d");
    scene.assert_follows("k3s@d");
    scene.k3s().assert_only_plugins_ran();
}

fn an_add_ons_rollback_does_not_swallow_an_upgrade() {
    let scene = Scene::with_k3s();
    scene.put("multus@1", &["multus"]);
    scene.put("multus@2", &["multus"]);
    scene.upgrade_k3s("b");
    scene.run(["rollback"]);
    scene.assert_follows("k3s@b");
    scene.assert_serving(&["multus"], "multus@1");
}

fn rollbacks_undo_an_upgrade_and_then_the_installer_before_it() {
    let scene = Scene::with_k3s();
    scene.put("multus@1", &["multus"]);
    write_plugin(scene.top("multus"), "multus@2");
    scene.upgrade_k3s("b");
    scene.assert_follows("k3s@b");
    // This changes the file's times, as a configuration manager or a relabelling would.
    shell(r#"chmod 755 "$1"; touch "$1""#, &[&scene.top("multus")]);

    for multus in ["multus@2", "multus@1"] {
        scene.run(["rollback"]);
        scene.assert_serving(&["multus"], multus);
        scene.assert_serving(&NAMES, "k3s@a");
    }
}

fn a_rollback_undoes_an_upgrade_that_came_after_a_broken_file() {
    let scene = Scene::with_k3s();
    files::write_program(scene.top("portmap"), "half a download");
    scene.upgrade_k3s("b");
    scene.assert_follows("k3s@b");
    scene.run(["rollback"]);
    scene.assert_serving(&["bridge"], "k3s@a");
}

fn a_file_keeps_a_name_that_k3s_starts_to_bundle() {
    let scene = Scene::with_k3s();
    write_plugin(scene.top("tuning"), "mine");
    scene.k3s().upgrade(&scene.release("b", &["bridge", "portmap", "tuning"])).unwrap();
    scene.assert_follows("k3s@b");
    scene.run(["rollback", "1"]);
    scene.assert_serving(&["tuning"], "mine");
}

fn no_follow_leaves_it_to_sync() {
    let scene = Scene::bare_k3s();
    scene.run(["install", "--no-follow"]);
    for (release, running) in [("b", "k3s@a"), ("c", "k3s@b")] {
        scene.upgrade_k3s(release);
        assert_eq!(scene.json(["install"])["changed"], false);
        assert_new_pods_get(&scene, running);
        assert!(scene.run(["status"]).says("k3s was upgraded; run `cni-shim sync`"));
        scene.run(["sync"]);
    }
    scene.run(["install", "--follow"]);
    scene.upgrade_k3s("d");
    scene.assert_follows("k3s@d");
}

fn no_follow_holds_against_heal() {
    let scene = Scene::bare_k3s();
    scene.run(["install", "--no-follow"]);
    scene.upgrade_k3s("b");
    scene.run(["heal"]);
    assert_new_pods_get(&scene, "k3s@a");
}

fn the_remedy_for_a_link_of_a_new_name_works() {
    let scene = Scene::bare_k3s();
    scene.run(["install", "--no-follow"]);
    scene.k3s().upgrade(&scene.release("b", &["bridge", "portmap", "tuning"])).unwrap();
    assert!(scene.try_run(["doctor"]).says("`cni-shim adopt tuning`"));
    scene.run(["adopt", "tuning"]);
    assert!(!scene.try_run(["doctor"]).says("link-absolute"));
    scene.assert_serving(&["tuning"], "k3s@b");
    scene.assert_serving(&NAMES, "k3s@a");
}

fn a_name_that_k3s_dropped_is_given_no_empty_remedy() {
    let scene = Scene::bare_k3s();
    scene.k3s().upgrade(&scene.release("b", &["bridge"])).unwrap();
    let output = scene.run(["install"]);
    assert!(output.says("the earlier release") && !output.says("--only"), "{output:?}");
    scene.assert_serving(&["portmap"], "k3s@a");
}

fn a_call_adopts_a_file_before_it_follows() {
    let scene = Scene::with_k3s();
    write_plugin(scene.top("portmap"), "installer@1");
    scene.upgrade_k3s("b");
    scene.assert_follows("k3s@b");
    assert_eq!(scene.generations(), [1, 2, 3]);

    scene.upgrade_k3s("c");
    scene.assert_follows("k3s@c");
    assert_eq!(scene.status_of("plugins", "portmap")["entry"], "ok");
    scene.assert_serving(&["portmap"], "installer@1");
}

fn a_release_that_others_can_write_is_not_run_unasked() {
    let scene = Scene::with_k3s();
    shell(r#"chmod o+w "$1""#, &[&scene.k3s().bin(&scene.upgrade_k3s("b"))]);
    assert_new_pods_get(&scene, "k3s@a");
    assert_eq!(verifications(&scene), 1);
    assert!(scene.run(["status"]).says("can be written by users other than root"));
    scene.run(["sync"]);
    scene.assert_serving(&NAMES, "k3s@b");
}
