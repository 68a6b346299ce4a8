//! Which build a plugin gets when k3s, packages, installers and the operator all bring one.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use cni_shim_lab::Component::Shim;
use cni_shim_lab::{Run, Test, files, sh};
use serde_json::json;

use crate::support::{NAMES, Scene, shell, write_plugin};

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(a_build_that_was_rolled_back_stays_rejected),
        Test::new(a_plugin_that_must_match_its_daemon_comes_back_after_a_rollback),
        Test::new(every_version_of_an_add_on_is_saved),
        Test::new(an_installers_older_file_does_not_replace_a_patch),
        Test::new(a_patch_gives_way_once_k3s_has_caught_up),
        Test::case(a_build_that_stays_is_reported_as_outdated, "install"),
        Test::case(a_build_that_stays_is_reported_as_outdated, "apply"),
        Test::new(a_link_into_a_package_follows_its_upgrades),
        Test::new(an_emptied_state_brings_no_bad_release_back),
        Test::new(a_state_that_is_cut_short_loses_nothing),
        Test::case(a_later_cni_shim_stays, "install"),
        Test::case(a_later_cni_shim_stays, "apply"),
    ];
    for place in ["taken_over", "over_an_entry", "read_for_version"] {
        tests.push(Test::case(a_script_keeps_the_file_beside_it, place));
    }
    for source in ["taken_over", "directory", "archive"] {
        tests.push(Test::case(a_private_plugin_stays_private, source));
    }
    tests
}

fn a_build_that_was_rolled_back_stays_rejected() {
    let scene = Scene::with(&["core@1"]);
    write_plugin(scene.top("portmap"), "bad");
    scene.run(["sync"]);
    scene.run(["rollback"]);
    for (written, serving) in [("bad", "core@1"), ("good", "good"), ("bad", "good")] {
        write_plugin(scene.top("portmap"), written);
        scene.run(["sync"]);
        scene.assert_serving(&["portmap"], serving);
    }
    write_plugin(scene.top("portmap"), "bad");
    scene.run(["adopt", "portmap"]);
    scene.assert_serving(&["portmap"], "bad");
}

fn a_plugin_that_must_match_its_daemon_comes_back_after_a_rollback() {
    let scene = Scene::with(&["core@1"]);
    for version in ["cilium@1", "cilium@2"] {
        write_plugin(scene.top("cilium-cni"), version);
        scene.run(["sync"]);
    }
    scene.run(["rollback"]);
    scene.assert_serving(&["cilium-cni"], "cilium@1");
    write_plugin(scene.top("cilium-cni"), "cilium@2");
    scene.run(["sync"]);
    scene.assert_serving(&["cilium-cni"], "cilium@2");
}

fn every_version_of_an_add_on_is_saved() {
    let scene = Scene::bare_k3s();
    write_plugin(scene.top("multus"), "multus@1");
    scene.run(["install"]);
    write_plugin(scene.top("multus"), "multus@2");
    scene.upgrade_k3s("b");
    scene.assert_follows("k3s@b");
    write_plugin(scene.top("multus"), "multus@3");
    scene.run(["rollback"]);
    scene.assert_serving(&["multus"], "multus@2");
    scene.assert_serving(&NAMES, "k3s@b");
}

/// Upgrades k3s to a release whose portmap has this version, and follows it.
fn upgrade_to(scene: &Scene, version: &str) {
    let release = scene.release(version, &NAMES).with("portmap", scene.program(version));
    scene.k3s().upgrade(&release).unwrap();
    scene.run(["sync"]);
}

/// k3s has portmap 1.7.1, and the operator has installed another.
fn with_portmap(version: &str) -> Scene {
    let scene = Scene::with_k3s();
    upgrade_to(&scene, "v1.7.1-k3s1");
    write_plugin(scene.at("fix/portmap"), version);
    scene.install(scene.at("fix"), "fix@1");
    scene
}

fn an_installers_older_file_does_not_replace_a_patch() {
    let scene = with_portmap("v1.8.0");
    for (written, serving) in [("v1.1.0", "v1.8.0"), ("v1.10.0", "v1.10.0"), ("v1.1.0", "v1.1.0")] {
        write_plugin(scene.top("portmap"), written);
        scene.run(["sync"]);
        scene.assert_serving(&["portmap"], serving);
    }
}

fn a_patch_gives_way_once_k3s_has_caught_up() {
    let scene = with_portmap("v1.8.0");
    upgrade_to(&scene, "v1.7.2-k3s1");
    scene.assert_serving(&["portmap"], "v1.8.0");
    upgrade_to(&scene, "v1.8.0-k3s1");
    scene.assert_serving(&["portmap"], "v1.8.0-k3s1");
    scene.run(["rollback"]);
    scene.assert_serving(&["portmap"], "v1.8.0");
    upgrade_to(&scene, "v1.9.1-k3s1");
    scene.assert_serving(&["portmap"], "v1.9.1-k3s1");
}

fn a_build_that_stays_is_reported_as_outdated(command: &str) {
    let version = if command == "apply" { "v1.8.0" } else { "v1.6.0" };
    let scene = with_portmap(version);
    if command == "apply" {
        apply(&scene, "[{source: fix, as: fix@1}]");
    }
    upgrade_to(&scene, "v1.9.1-k3s1");
    scene.assert_serving(&["portmap"], version);

    let outdated = || {
        let findings = scene.try_run(["doctor", "--json"]).json()["findings"].take();
        findings.as_array().unwrap().iter().find(|it| it["id"] == "build-outdated").cloned()
    };
    let finding = outdated().expect("doctor reports it");
    assert!(finding["cause"].as_str().unwrap().contains("hides portmap 1.9.1"), "{finding}");
    match finding["remedy"].as_str().unwrap().split('`').nth(1) {
        Some(remedy) => drop(scene.run(remedy.split(' ').skip(1))),
        None => apply(&scene, "[]"),
    }
    // The operator's own build lay beneath the declaration, and has given way meanwhile.
    scene.assert_serving(&["portmap"], "v1.9.1-k3s1");
    assert_eq!(outdated(), None);
}

fn apply(scene: &Scene, items: &str) {
    files::write(scene.at("plugins.yaml"), format!("plugins: {items}"));
    scene.command(["apply"]).arg(scene.at("plugins.yaml")).run().ok();
}

fn a_link_into_a_package_follows_its_upgrades() {
    let scene = Scene::new();
    let (current, link) = (scene.at("package/current"), scene.at("package/current/portmap"));
    write_plugin(scene.at("package/1/portmap"), "package@1");
    symlink("1", &current).unwrap();
    symlink(&link, scene.top("portmap")).unwrap();
    scene.run(["install"]);
    let old = scene.pod("old");
    scene.served("ADD", "portmap", &old);

    write_plugin(&link, "package@2");
    scene.run(["sync"]);
    scene.assert_serving(&["portmap"], "package@2");
    assert_eq!(scene.served("DEL", "portmap", &old), "package@1");
    scene.run(["rollback"]);
    assert_eq!(scene.json(["sync"])["changed"], false);

    write_plugin(scene.at("package/3/portmap"), "package@3");
    shell(r#"ln -sfn 3 "$1""#, &[&current]);
    scene.run(["install"]);
    scene.assert_serving(&["portmap"], "package@3");
    scene.run(["uninstall"]);
    assert_eq!(fs::read_link(scene.top("portmap")).unwrap(), link);
}

fn a_script_keeps_the_file_beside_it(place: &str) {
    let scene = if place == "taken_over" { Scene::new() } else { Scene::with(&["core@1"]) };
    write_plugin(scene.top("bridge"), "core@1");
    write_plugin(scene.top("portmap.real"), "wrapped");
    let version = format!(r#"[ "$CNI_COMMAND" != VERSION ] || exec {:?}"#, scene.program("any"));
    let version = if place == "read_for_version" { "" } else { &version };
    files::write_program(scene.top("portmap"), format!("#!/bin/sh\n{version}\nexec \"$0.real\"\n"));
    for command in ["install", "sync"] {
        scene.run([command]);
        assert_eq!(scene.served("ADD", "portmap", &scene.pod(command)), "wrapped");
    }
    assert_eq!(scene.status_of("plugins", "bridge")["entry"], "ok");
}

fn a_private_plugin_stays_private(source: &str) {
    let scene = Scene::new();
    let dir = if source == "taken_over" { scene.path().into() } else { scene.at("source") };
    write_plugin(dir.join("portmap"), "secret");
    sh(format!("cd {dir:?}; chmod 700 portmap; tar -cf ../source.tar portmap"));
    let source = match source {
        "directory" => Some(dir),
        "archive" => Some(scene.at("source.tar")),
        _ => None,
    };
    scene.command(["install"]).args(source).run().ok();
    let mode = || scene.top("portmap").metadata().unwrap().mode() & 0o777;
    assert_eq!(scene.which("portmap").metadata().unwrap().mode() & 0o777, 0o700);
    scene.assert_serving(&["portmap"], "secret");
    scene.run(["uninstall"]);
    assert_eq!(mode(), 0o700);
}

fn an_emptied_state_brings_no_bad_release_back() {
    let scene = Scene::with_k3s();
    scene.upgrade_k3s("bad");
    scene.assert_follows("k3s@bad");
    scene.run(["rollback"]);
    fs::write(scene.store("state"), "").unwrap();
    scene.run(["sync"]);
    scene.assert_follows("k3s@a");
}

fn a_state_that_is_cut_short_loses_nothing() {
    let scene = Scene::with_k3s();
    write_plugin(scene.at("fix/portmap"), "fix");
    apply(&scene, "[{source: fix, as: fix@1}]");
    scene.install_later("tuning@1", &["tuning"]);
    scene.upgrade_k3s("b");
    // The last byte but for the end of the line.
    shell(r#"truncate -s -2 "$1""#, &[&scene.store("state")]);

    scene.run(["sync"]);
    assert_eq!(scene.json(["status"])["declaration"]["pinned"], json!({"portmap": "fix@1"}));
    scene.assert_serving(&["bridge"], "k3s@b");
    scene.run(["use", "tuning@1"]);
}

fn a_later_cni_shim_stays(command: &str) {
    let scene = Scene::with(&["core@1"]);
    let later = format!(
        "#!/bin/sh\n[ \"$1\" != -V ] || exec echo cni-shim 99.0.0\nexec {:?} \"$@\"\n",
        Shim.path()
    );
    files::write_program(scene.top("cni-shim"), &later);
    match command {
        "apply" => apply(&scene, "[]"),
        _ => assert!(scene.run(["install"]).says("cni-shim 99.0.0")),
    }
    assert!(fs::read(scene.top("cni-shim")).unwrap() == later.as_bytes());
}
