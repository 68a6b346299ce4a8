//! A rollback brings earlier builds back, for all plugins or for some, and drops no add-on.

use std::fs;

use cni_shim_lab::{Test, files};

use crate::support::{Sandbox, plugin, truncate};

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(each_bare_rollback_goes_one_step_back),
        Test::new(a_bare_rollback_passes_over_the_arrival_of_an_add_on),
        Test::new(an_intact_file_outlives_its_damaged_build),
        Test::new(pods_of_an_add_on_keep_their_build),
        Test::new(only_takes_one_plugin_back_step_by_step),
        Test::new(only_takes_plugins_from_a_named_generation),
        Test::new(a_script_that_was_left_is_not_the_latest_change_for_ever),
    ];
    let fates = ["upgraded", "overwritten", "broken", "deleted"];
    tests.extend(fates.map(|fate| Test::case(an_add_on_outlives_a_rollback_to_before_it, fate)));
    tests
}

fn each_bare_rollback_goes_one_step_back() {
    let sandbox = Sandbox::with(&["bridge"]);
    sandbox.upgrade("2", &["bridge"]);
    sandbox.upgrade("3", &["bridge"]);
    for tag in ["2", "1"] {
        sandbox.run(["rollback"]);
        assert_eq!(sandbox.serves("bridge"), tag);
    }
    sandbox.refuses(["rollback"], "nothing to roll back to");
    sandbox.run(["rollback", "3"]);
    assert_eq!(sandbox.serves("bridge"), "3");
}

fn a_bare_rollback_passes_over_the_arrival_of_an_add_on() {
    let sandbox = Sandbox::new();
    sandbox.source("stable", "1", &["bridge"]);
    sandbox.run(["install", "--all"]);
    sandbox.upgrade("2", &["bridge"]);
    sandbox.upgrade("3", &["bridge"]);
    sandbox.program("stable/multus", plugin("dropped"));
    sandbox.run(["adopt", "multus"]);
    for tag in ["2", "1"] {
        assert!(sandbox.run(["rollback"]).says("Kept multus"));
        assert_eq!(["bridge", "multus"].map(|name| sandbox.serves(name)), [tag, "dropped"]);
    }
    sandbox.refuses(["rollback"], "nothing to roll back to");

    // Once it is removed, the same name from a bundle is undone like any other.
    sandbox.run(["remove", "multus"]);
    sandbox.install(sandbox.source("own", "2", &["multus"]), "multus@2");
    sandbox.run(["rollback"]);
    assert!(!sandbox.entry("multus").exists());
}

/// Generation 1 has no multus, and generation 2 has adopted it.
fn with_adopted_multus() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.source("stable", "1", &["bridge"]);
    sandbox.run(["install", "--all"]);
    sandbox.program("stable/multus", plugin("dropped"));
    sandbox.run(["adopt", "multus"]);
    sandbox
}

fn an_add_on_outlives_a_rollback_to_before_it(fate: &str) {
    let sandbox = with_adopted_multus();
    sandbox.run(["prune", "--keep", "0"]);
    let mut expected = "dropped";
    match fate {
        "upgraded" => {
            sandbox.install(sandbox.source("own", "2", &["multus"]), "multus@2");
            expected = "2";
        }
        "overwritten" => {
            sandbox.program("stable/multus", plugin("installer"));
            expected = "installer";
        }
        "broken" => drop(sandbox.program("stable/multus", "half a download")),
        _ => fs::remove_file(sandbox.entry("multus")).unwrap(),
    }

    sandbox.run(["rollback", "1"]);
    assert_eq!(sandbox.serves("multus"), expected);
    assert_eq!(sandbox.json(["status"])["plugins"][1]["entry"], "ok");
    assert_eq!(files::names(sandbox.in_store("displaced")).len(), usize::from(fate == "broken"));
}

fn an_intact_file_outlives_its_damaged_build() {
    let sandbox = with_adopted_multus();
    truncate(sandbox.which("multus"), 10);
    sandbox.program("stable/multus", plugin("dropped"));
    sandbox.run(["rollback", "1"]);
    assert_eq!(fs::read_to_string(sandbox.which("multus")).unwrap(), plugin("dropped"));
}

fn pods_of_an_add_on_keep_their_build() {
    let sandbox = with_adopted_multus();
    sandbox.install(sandbox.source("own", "2", &["multus"]), "multus@2");
    assert_eq!(sandbox.tag("multus", "ADD", "pod"), "2");
    sandbox.run(["rollback"]);
    assert_eq!(sandbox.serves("multus"), "dropped");
    assert_eq!(sandbox.tag("multus", "DEL", "pod"), "2");
}

fn with_three_versions() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.source("stable", "1", &["bridge", "portmap"]);
    sandbox.run(["install", "--all"]);
    sandbox.upgrade("2", &["bridge", "portmap"]);
    sandbox.upgrade("3", &["bridge", "portmap"]);
    sandbox
}

fn only_takes_one_plugin_back_step_by_step() {
    let sandbox = with_three_versions();
    for tag in ["2", "1"] {
        sandbox.run(["rollback", "--only", "portmap"]);
        assert_eq!(["bridge", "portmap"].map(|name| sandbox.serves(name)), ["3", tag]);
    }
    sandbox.refuses(["rollback", "--only", "portmap"], "nothing to roll back to");
    sandbox.refuses(["rollback", "--only", "portmpa"], "there is no plugin portmpa");
}

fn only_takes_plugins_from_a_named_generation() {
    let sandbox = with_three_versions();
    sandbox.run(["rollback", "1", "--only", "bridge"]);
    assert_eq!(["bridge", "portmap"].map(|name| sandbox.serves(name)), ["1", "3"]);
    sandbox.unchanged_by(|| sandbox.run(["rollback", "1", "--only", "bridge"]));
    sandbox.run(["rollback"]);
    assert_eq!(sandbox.table(), "bridge=core@3 portmap=core@3");
}

fn a_script_that_was_left_is_not_the_latest_change_for_ever() {
    let sandbox = Sandbox::with(&["bridge", "portmap"]);
    sandbox.program("stable/portmap", plugin("script"));
    sandbox.upgrade("2", &["bridge"]);
    sandbox.run(["rollback"]);
    assert_eq!(["bridge", "portmap"].map(|name| sandbox.serves(name)), ["1", "script"]);

    sandbox.program("stable/portmap", plugin("newer script"));
    sandbox.run(["rollback"]);
    assert_eq!(sandbox.serves("portmap"), "1");
}
