//! "Could not tell" is never "broken", and never "no objection".

use std::process::Command;

use cni_shim_lab::Component::{Native, Program};
use cni_shim_lab::{Output, Run, Test, files};
use serde_json::json;

use crate::support::{NAMES, Scene, write_plugin};

pub fn tests() -> Vec<Test> {
    let tests = [
        Test::new(a_file_stays_if_it_cannot_be_started),
        Test::new(a_file_stays_if_it_is_slow_once),
        Test::new(a_plugin_that_fails_once_is_adopted),
        Test::new(a_takeover_leaves_no_plugin_out_for_a_passing_fault),
        Test::new(an_option_that_cannot_be_checked_is_refused).needs([Native]),
        Test::new(an_old_problem_excuses_no_worse_one).needs([Native]),
    ];
    tests.map(|test| test.needs([Program("strace")])).into()
}

/// Runs a command whose first fork fails, as it does at the limit of processes.
fn with_one_failed_fork(scene: &Scene, args: &[&str]) -> Output {
    let (command, log) = (scene.command(args), scene.at("strace.log"));
    let forks = "clone,clone3,?fork,?vfork";
    let mut strace = Command::new("strace");
    strace.args([
        "-qq",
        &format!("--trace={forks}"),
        &format!("--inject={forks}:error=EAGAIN:when=1"),
    ]);
    let output =
        strace.arg("-o").arg(&log).arg(command.get_program()).args(command.get_args()).run();
    assert!(std::fs::read_to_string(log).unwrap().contains("INJECTED"), "{output:?}");
    output
}

fn a_file_stays_if_it_cannot_be_started() {
    let scene = Scene::with(&["core@1"]);
    write_plugin(scene.top("portmap"), "installer@1");
    // A file that has only just arrived gets a second look anyway.
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert!(with_one_failed_fork(&scene, &["sync"]).ok().says("could not be judged"));
    with_one_failed_fork(&scene, &["use", "core@1"]).fails_with("could not be judged");
    assert!(files::same_content(scene.top("portmap"), scene.program("installer@1")));

    scene.run(["sync"]);
    assert_eq!(scene.status_of("plugins", "portmap")["entry"], "ok");
    scene.assert_serving(&["portmap"], "installer@1");
}

/// Overwrites portmap with a working plugin that runs `mishap` the first time that it is verified.
fn overwrite_with_mishap(scene: &Scene, mishap: &str) {
    let (mark, plugin) = (scene.at("has-run"), scene.program("installer@1"));
    let first_time = format!(
        "[ \"$CNI_COMMAND\" != VERSION ] || [ -e {mark:?} ] || {{ : >{mark:?}; {mishap}; }}"
    );
    files::write_program(
        scene.top("portmap"),
        format!("#!/bin/sh\n{first_time}\nexec {plugin:?}\n"),
    );
    std::thread::sleep(std::time::Duration::from_secs(2));
}

fn a_file_stays_if_it_is_slow_once() {
    let scene = Scene::with(&["core@1"]);
    overwrite_with_mishap(&scene, "sleep 11");
    assert!(scene.run(["sync"]).says("could not be judged"));
    scene.assert_serving(&["portmap"], "installer@1");
}

fn a_plugin_that_fails_once_is_adopted() {
    let scene = Scene::with(&["core@1"]);
    overwrite_with_mishap(&scene, "echo 'failed to create new OS thread' >&2; exit 2");
    scene.run(["adopt", "portmap"]);
    assert_eq!(scene.status_of("plugins", "portmap")["entry"], "ok");
    scene.assert_serving(&["portmap"], "installer@1");
}

fn a_takeover_leaves_no_plugin_out_for_a_passing_fault() {
    let scene = Scene::new();
    NAMES.iter().for_each(|name| write_plugin(scene.top(name), "core@1"));
    with_one_failed_fork(&scene, &["install"]).fails_with("could not be judged");
    assert_eq!(scene.json(["install"])["entries"], json!(NAMES));
}

/// The native bundle waits, and the configuration has an option that its portmap refuses.
fn with_a_refused_option() -> Scene {
    let scene = Scene::new();
    scene.put("core@1", &["loopback", "portmap"]);
    scene.run(["install", "--native", "--as", "native@1", "--no-activate"]);
    let portmap = json!({"type": "portmap", "conditionsV4": ["-s", "10.0.0.0/8"]});
    let list = json!({"cniVersion": "1.0.0", "name": "n", "plugins": [portmap]});
    files::write(scene.at("net.d/10.conflist"), list.to_string());
    scene.command(["sync", "--conf-dir"]).arg(scene.at("net.d")).run().ok();
    scene
}

fn an_option_that_cannot_be_checked_is_refused() {
    let scene = with_a_refused_option();
    let args = ["use", "native@1", "--only", "portmap"];
    with_one_failed_fork(&scene, &args).fails_with("could not be asked");
    scene.try_run(args).fails_with("conditionsV4");
    scene.assert_serving(&["portmap"], "core@1");
}

fn an_old_problem_excuses_no_worse_one() {
    let scene = with_a_refused_option();
    scene.run(["use", "native@1", "--only", "portmap", "--force"]);
    scene.try_run(["remove", "portmap"]).fails_with("it runs portmap, which nothing");
    let unrelated = scene.install(scene.source("multus@1", &["multus"]), "multus@1");
    assert!(unrelated.says("warning") && unrelated.says("conditionsV4"), "{unrelated:?}");
}
