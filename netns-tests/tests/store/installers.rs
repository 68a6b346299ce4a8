//! Other people's installers write into the stable directory, and take no lock.

use std::path::Path;
use std::process::{Command, Stdio};
use std::{fmt, fs};

use cni_shim_lab::{Run, Test, files, under_load};

use crate::support::{NAMES, Scene, read_line, shell, write_plugin};

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(an_unknown_file_is_left_alone_until_it_is_named),
        Test::new(a_known_plugin_is_adopted_whenever_it_arrives),
        Test::new(a_restarted_installer_makes_no_new_generation),
        Test::new(temporary_files_are_never_taken),
        Test::new(a_file_that_is_being_written_is_never_taken),
        Test::new(a_file_that_is_no_plugin_is_kept_aside),
        Test::new(deleting_every_visible_file_loses_nothing),
        Test::new(an_adopted_file_tears_down_the_pods_that_it_set_up),
        Test::new(a_file_that_its_installer_watches_is_left_to_it),
    ];
    for method in METHODS {
        tests.push(Test::case(works_at_once_and_can_be_rolled_back, method));
        tests.push(Test::case(harms_no_other_name_during_calls_and_changes, method));
    }
    tests
}

/// A name, and a script that installs `$1` as `multus` in the working directory.
#[derive(Clone, Copy)]
struct Method(&'static str, &'static str);

const METHODS: [Method; 9] = [
    // The kernel refuses to open a running program for writing, so the pod fails and restarts.
    Method("cp", r#"until cp "$1" multus; do sleep 0.01; done"#),
    Method("cp_force", r#"cp -f "$1" multus"#),
    Method("x_tmp", r#"cp "$1" multus.tmp; mv multus.tmp multus"#),
    Method("dot_x_new", r#"cp "$1" .multus.new; mv .multus.new multus"#),
    Method("x_temp123", r#"cp "$1" multus.temp123; mv multus.temp123 multus"#),
    Method("underscore_x123", r#"cp "$1" _multus123; mv _multus123 multus"#),
    Method("x_install", r#"cp "$1" multus.install; mv multus.install multus"#),
    Method("rename_then_chmod", r#"cat "$1" >multus.tmp; mv multus.tmp multus; chmod 755 multus"#),
    Method("delete_then_copy", r#"rm -f multus; cp -f "$1" multus"#),
];

impl Method {
    fn install(self, scene: &Scene, label: &str) {
        shell(&format!(r#"cd "$2"; {}"#, self.1), &[&scene.program(label), scene.path()]);
    }
}

impl fmt::Display for Method {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.0)
    }
}

fn with_multus() -> Scene {
    let scene = Scene::with_k3s();
    scene.put("multus@1", &["multus"]);
    scene
}

fn works_at_once_and_can_be_rolled_back(method: Method) {
    let scene = with_multus();
    method.install(&scene, "multus@2");
    scene.assert_serving(&["multus"], "multus@2");
    scene.assert_serving(&NAMES, "k3s@a");
    assert_eq!(scene.status_of("foreign", "multus")["hides"], "multus@1");
    assert_eq!(scene.which("multus"), scene.top("multus"));

    scene.run(["rollback"]);
    scene.assert_serving(&["multus"], "multus@1");
    assert_eq!(scene.json(["install"])["changed"], false);
    scene.run(["rollback", "3"]);
    scene.assert_serving(&["multus"], "multus@2");
    assert_eq!(scene.status_of("plugins", "multus")["entry"], "ok");
}

fn harms_no_other_name_during_calls_and_changes(method: Method) {
    let scene = with_multus();
    let step = |worker| match worker {
        0 => scene.assert_serving(&NAMES, "k3s@a"),
        // While its own file is half written a name may fail, as it would without cni-shim.
        1 => drop(scene.serving("multus")),
        _ => drop(scene.run(["prune"])),
    };
    under_load(3, step, || {
        for version in 2..=12 {
            let label = format!("multus@{version}");
            method.install(&scene, &label);
            // An adoption that was under way may have the file out of its place for an instant.
            cni_shim_lab::wait_for(&label, || scene.serving("multus").as_ref() == Some(&label));
        }
    });
    scene.run(["sync"]);
    assert_eq!(scene.status_of("plugins", "multus")["entry"], "ok");
    scene.assert_serving(&["multus"], "multus@12");
}

fn an_unknown_file_is_left_alone_until_it_is_named() {
    let scene = Scene::with_k3s();
    write_plugin(scene.top("own-plugin"), "own@1");
    scene.upgrade_k3s("b");
    for command in ["sync", "install", "prune", "rollback"] {
        scene.run([command]);
        assert!(files::same_content(scene.top("own-plugin"), scene.program("own@1")), "{command}");
    }
    assert_eq!(scene.status_of("foreign", "own-plugin")["unfinished"], false);

    scene.run(["adopt", "own-plugin"]);
    assert_eq!(scene.json(["adopt", "own-plugin"])["changed"], false);
    assert_eq!(scene.status_of("plugins", "own-plugin")["entry"], "ok");
    scene.assert_serving(&["own-plugin"], "own@1");
}

fn a_known_plugin_is_adopted_whenever_it_arrives() {
    let scene = Scene::with_k3s();
    write_plugin(scene.top("multus"), "multus@1");
    scene.run(["sync"]);
    assert_eq!(scene.status_of("plugins", "multus")["origin"], "installer");

    scene.put("multus@2", &["multus"]);
    scene.assert_serving(&["multus"], "multus@2");
    scene.run(["rollback"]);
    scene.assert_serving(&["multus"], "multus@1");
}

fn a_restarted_installer_makes_no_new_generation() {
    let scene = with_multus();
    files::copy_program(scene.at("sources/multus@1/multus"), scene.top("multus"));
    scene.run(["sync"]);
    assert_eq!(scene.generations(), [1, 2]);
    assert_eq!(scene.status_of("plugins", "multus")["entry"], "ok");
}

fn temporary_files_are_never_taken() {
    let temporary = ["multus.tmp", ".multus.new", "multus.temp123", "_multus123", "multus.install"];
    let scene = Scene::new();
    let (source, alarm) = (scene.source("core@1", &NAMES), scene.at("alarm"));
    write_plugin(scene.top("own-plugin"), "own@1");
    for path in temporary.iter().flat_map(|name| [scene.top(name), source.join(name)]) {
        files::write_program(path, format!("#!/bin/sh\ntouch {alarm:?}\n"));
    }

    scene.run(["install", "--all"]);
    scene.command(["install", "--all"]).arg(source).run().ok();
    for name in temporary {
        assert!(!scene.try_run(["adopt", name]).success(), "{name}");
        assert_eq!(scene.status_of("foreign", name)["unfinished"], true, "{name}");
    }
    assert_eq!(scene.json(["status"])["plugins"].as_array().unwrap().len(), 3);
    assert!(!alarm.exists(), "a temporary file was run");
}

/// Runs `action` while a writer that has copied all of `from` still has `to` open.
fn while_writing(from: &Path, to: &Path, action: impl FnOnce()) {
    let script = r#"exec 3>"$2"; chmod 755 "$2"; cat "$1" >&3; echo; read -r _ || true"#;
    let mut writer = Command::new("sh");
    writer.args(["-ec", script, "sh"]).args([from, to]).stdin(Stdio::piped());
    let mut writer = writer.stdout(Stdio::piped()).spawn().unwrap();
    read_line(writer.stdout.as_mut().unwrap());
    action();
    assert!(writer.wait().unwrap().success());
}

fn a_file_that_is_being_written_is_never_taken() {
    let scene = Scene::new();
    write_plugin(scene.top("bridge"), "core@1");
    while_writing(&scene.program("multus@1"), &scene.top("multus"), || {
        assert!(scene.run(["install", "--all"]).says("still being written"));
        scene.try_run(["adopt", "multus"]).fails_with("still being written");
    });
    let source = scene.source("core@3", &NAMES);
    while_writing(&scene.program("core@3"), &source.join("portmap"), || {
        for source in [source.join("portmap"), source.clone()] {
            scene.command(["install"]).arg(source).run().fails_with("still being written");
        }
    });
    while_writing(&scene.program("core@2"), &scene.top("bridge"), || {
        assert_eq!(scene.status_of("foreign", "bridge")["unfinished"], true);
        assert!(scene.run(["sync"]).says("still being written"));
        scene.try_run(["rollback"]).fails_with("still being written");
    });
    assert_eq!(scene.generations(), [1, 2], "multus was adopted once it was whole");
    scene.assert_serving(&["multus"], "multus@1");
    scene.assert_serving(&["bridge"], "core@2");
}

fn a_file_that_is_no_plugin_is_kept_aside() {
    let scene = with_multus();
    let half = &fs::read(scene.program("multus@2")).unwrap()[..100_000];
    files::write_program(scene.top("multus"), half);

    scene.try_run(["adopt", "multus"]).fails_with("cannot adopt");
    scene.run(["rollback"]);
    scene.assert_serving(&["multus"], "multus@1");
    assert_eq!(scene.generations(), [1, 2]);
    scene.run(["uninstall"]);
    let kept = scene.top(".cni-shim.displaced");
    assert!(fs::read(kept.join(&files::names(&kept)[0])).unwrap() == half);
}

/// As NixOS does at each start of the kubelet, before it links its own plugins.
fn deleting_every_visible_file_loses_nothing() {
    let scene = Scene::with(&["core@1"]);
    let pod = scene.attach("a");
    scene.put("multus@1", &["multus"]);
    let link = r#"cd "$2"; rm ./*; ln -s "$1" bridge"#;
    shell(link, &[&scene.program("nix"), scene.path()]);
    scene.assert_serving(&["bridge"], "nix");

    scene.run(["sync"]);
    scene.assert_serving(&["bridge"], "nix");
    scene.assert_serving(&["multus"], "multus@1");
    assert_eq!(scene.served("DEL", "bridge", &pod), "core@1");
    assert!(scene.top("cni-shim").is_file());
}

fn an_adopted_file_tears_down_the_pods_that_it_set_up() {
    let scene = Scene::with(&["core@1"]);
    let [earlier, later, last] = ["earlier", "later", "last"].map(|id| scene.pod(id));
    assert_eq!(NAMES.map(|name| scene.served("ADD", name, &earlier)), ["core@1", "core@1"]);
    write_plugin(scene.top("portmap"), "installer@1");
    assert_eq!(NAMES.map(|name| scene.served("ADD", name, &later)), ["core@1", "installer@1"]);
    // The installer's pod restarts, so the file is newer than both pods.
    write_plugin(scene.top("portmap"), "installer@1");

    scene.run(["sync"]);
    write_plugin(scene.top("portmap"), "installer@2");
    write_plugin(scene.top("tuning"), "dropped-in");
    assert_eq!(scene.served("ADD", "bridge", &last), "core@1");
    assert_eq!(scene.served("ADD", "tuning", &last), "dropped-in");

    scene.put("core@2", &["bridge", "portmap", "tuning"]);
    assert_eq!(scene.served("DEL", "tuning", &last), "dropped-in");
    assert_eq!(NAMES.map(|name| scene.served("DEL", name, &earlier)), ["core@1", "core@1"]);
    assert_eq!(NAMES.map(|name| scene.served("DEL", name, &later)), ["core@1", "installer@1"]);
}

fn a_file_that_its_installer_watches_is_left_to_it() {
    let scene = Scene::new();
    let restart_istio = || write_plugin(scene.top("istio-cni"), "istio@1");
    write_plugin(scene.top("bridge"), "core@1");
    restart_istio();
    assert_eq!(scene.json(["install"])["entries"], serde_json::json!(["bridge"]));
    scene.try_run(["adopt", "istio-cni"]).fails_with("its installer watches it");

    // The name can still be in the table, as where an earlier release took it over.
    fs::remove_file(scene.top("istio-cni")).unwrap();
    scene.put("istio@0", &["istio-cni"]);
    restart_istio();
    scene.run(["sync"]);
    assert!(files::same_content(scene.top("istio-cni"), scene.program("istio@1")));
    restart_istio();
    scene.run(["install", "--dry-run", "--exit-code"]);

    fs::remove_file(scene.top("istio-cni")).unwrap();
    scene.run(["rollback"]);
    scene.run(["sync"]);
    assert!(!scene.top("istio-cni").exists());
}
