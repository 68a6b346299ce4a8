//! The trial of builds that come by themselves, and of those that could take none when they came.

use std::fs;
use std::path::Path;
use std::process::Command;

use cni_shim_lab::Component::{Multicall, Plugins09, Plugins11, Plugins19, Shim};
use cni_shim_lab::k3s::{DEFAULT_DATA_DIR, Release};
use cni_shim_lab::{Daemon, K3s, Netns, Output, Run, StableDir, Test, files, network};
use serde_json::Value;

use crate::support::*;

pub fn tests() -> Vec<Test> {
    let tests = [
        Test::new(an_installers_faulty_build_is_rejected_and_its_good_one_is_not),
        Test::new(a_build_installed_with_no_configuration_is_tried_later),
        Test::new(a_first_build_that_fails_stays_untried_and_says_why),
        Test::new(a_release_followed_without_privileges_is_tried_later),
        Test::case(a_refusal_outlasts_an_empty_configuration_directory, "trial"),
        Test::case(a_refusal_outlasts_an_empty_configuration_directory, "preflight"),
        Test::new(a_refusal_is_forgotten_once_k3s_is_downgraded),
    ];
    tests.map(|test| on_node(test).needs([Multicall, Plugins09])).into()
}

/// The findings with this ID.
fn findings(dir: &StableDir, id: &str) -> String {
    let mut all = dir.try_run(["doctor", "--json"]).json()["findings"].take();
    all.as_array_mut().unwrap().iter().filter(|it| it["id"] == id).map(Value::to_string).collect()
}

#[track_caller]
fn assert_a_pod_starts(dir: &StableDir) {
    let (pod, config) = (Netns::new("pod"), network::bridge_chain("1.0.0"));
    let added = dir.caller().add(&config, &pod.attachment()).unwrap();
    dir.caller().del(&config, &pod.attachment(), Some(&added)).unwrap();
}

fn an_installers_faulty_build_is_rejected_and_its_good_one_is_not() {
    let dir = node(&network::bridge_chain("1.0.0"));
    dir.run(["install"]);
    let before = dir.which("bridge");
    add_go_plugins(&["host-local"]);
    for said in ["out of cheese", "put the entry bridge back"] {
        files::write_compiled(dir.path().join("bridge"), Fault::AddFails.write());
        let healed = dir.run(["heal"]);
        assert_eq!(dir.which("bridge"), before);
        assert!(healed.says(said), "{healed:?}");
        assert!(findings(&dir, "build-rejected").contains("out of cheese"));
    }
    assert!(files::same_content(dir.which("host-local"), Plugins19.path().join("host-local")));
    assert_a_pod_starts(&dir);

    files::write_compiled(dir.path().join("bridge"), Fault::AddFails.write());
    dir.try_run(["adopt", "bridge"]).fails_with("out of cheese");
    add_go_plugins(&["bridge"]);
    dir.run(["heal"]);
    assert!(files::same_content(dir.which("bridge"), Plugins19.path().join("bridge")));
    assert_eq!(findings(&dir, "build-rejected"), "");
}

fn a_build_installed_with_no_configuration_is_tried_later() {
    let dir = node(&network::bridge_chain("1.0.0"));
    fs::remove_file(CONFLIST).unwrap();
    dir.install(Plugins19.path().join("portmap"), "good@1");
    dir.install(Fault::AddFails.write(), "bad@1");
    dir.run(["prune", "--keep", "0"]);
    assert!(findings(&dir, "build-untried").contains("bridge of bad@1"));

    // A network that lacks a plugin is no trial either.
    dir.run(["remove", "host-local"]);
    set_network(&network::bridge_chain("1.0.0"));
    dir.run(["heal"]);
    assert!(findings(&dir, "build-untried").contains("bridge of bad@1"));

    add_go_plugins(&["host-local"]);
    dir.run(["heal"]);
    assert_a_pod_starts(&dir);
    assert!(files::same_content(dir.which("portmap"), Plugins19.path().join("portmap")));
    assert_eq!(findings(&dir, "build-untried"), "");
    assert!(findings(&dir, "build-rejected").contains("out of cheese"));
    assert_eq!(dir.json(["sync"])["trial"], Value::Null);
}

fn a_first_build_that_fails_stays_untried_and_says_why() {
    let dir = node(&network::bridge_chain("1.0.0"));
    for path in [Path::new(CONFLIST), &dir.path().join("bridge")] {
        fs::remove_file(path).unwrap();
    }
    dir.install(Fault::AddFails.write(), "bad@1");
    set_network(&network::bridge_chain("1.0.0"));
    dir.run(["heal"]);
    assert!(findings(&dir, "build-untried").contains("out of cheese"));
    dir.run(["sync", "--no-trial"]);
    assert_eq!(findings(&dir, "build-untried"), "");
}

/// A managed k3s that has just been upgraded to a release with this bridge.
fn k3s_upgraded_to(bridge: &Path) -> (K3s, StableDir) {
    let k3s = K3s::install(DEFAULT_DATA_DIR, &Release::new("old", Plugins11));
    files::write(k3s.layout().conflist, network::bridge_chain("1.0.0").to_string());
    let dir = k3s.stable_dir();
    dir.run(["install"]);
    k3s.upgrade(&Release::new("new", Plugins19).with("bridge", bridge.into())).unwrap();
    (k3s, dir)
}

fn unprivileged(args: &[&str]) -> Output {
    Command::new("setpriv").args(["--bounding-set", "-sys_admin"]).arg(Shim.path()).args(args).run()
}

fn a_release_followed_without_privileges_is_tried_later() {
    let (_, dir) = k3s_upgraded_to(&Fault::AddFails.write());
    let before = dir.which("bridge");
    unprivileged(&["sync"]).ok();
    assert_ne!(dir.which("bridge"), before);
    assert!(findings(&dir, "build-untried").contains("CAP_SYS_ADMIN"));
    assert_eq!(unprivileged(&["sync", "--json"]).ok().json()["changed"], false);

    dir.run(["heal"]);
    assert_eq!(dir.which("bridge"), before);
    assert_a_pod_starts(&dir);
    assert!(findings(&dir, "sync-refused").contains("out of cheese"));
}

fn a_refusal_outlasts_an_empty_configuration_directory(check: &str) {
    let (bridge, words) = match check {
        "trial" => (Fault::AddFails.write(), "out of cheese"),
        _ => (Plugins09.path().join("bridge"), "does not speak cniVersion 1.0.0"),
    };
    let (k3s, dir) = k3s_upgraded_to(&bridge);
    let before = dir.which("bridge");
    dir.try_run(["sync"]).fails_with(words);
    fs::remove_file(k3s.layout().conflist).unwrap();
    dir.try_run(["sync"]).fails_with(words);
    assert_eq!(dir.which("bridge"), before);

    // The remedy that doctor gives.
    files::write(k3s.layout().conflist, network::bridge_chain("1.0.0").to_string());
    dir.install(Plugins19.path().join("bridge"), "good@1");
    dir.run(["sync"]);
    assert_eq!(findings(&dir, "sync-refused"), "");
}

fn a_refusal_is_forgotten_once_k3s_is_downgraded() {
    let (k3s, dir) = k3s_upgraded_to(&Fault::AddFails.write());
    dir.try_run(["sync"]).fails_with("out of cheese");
    assert_ne!(findings(&dir, "sync-refused"), "");

    // The old release is still unpacked, so it starts without moving `current`.
    let program = k3s.bin(&Release::new("old", Plugins11)).join("k3s");
    files::copy_program("/bin/sleep", &program);
    let _running = Daemon::start(Command::new(program).arg("1000"));
    assert_eq!(findings(&dir, "sync-refused"), "");
    dir.run(["sync"]);
}
