//! Calls that succeed, on the fast path and on the slow one.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

use cni_shim_lab::{Attachment, Caller, Run, Test};
use serde_json::json;

use crate::support::{Sandbox, script, truncate};

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(each_name_runs_its_own_build),
        Test::new(every_verb_and_version_passes),
        Test::new(only_the_entrys_own_location_counts),
        Test::new(the_directory_can_move),
    ];
    tests.extend(["fast", "slow"].map(|path| Test::case(the_plugin_answers_for_itself, path)));
    for damage in ["absent", "empty", "truncated", "not-executable"] {
        tests.push(Test::case(calls_are_served_without_cni_shim, damage));
    }
    tests
}

fn each_name_runs_its_own_build() {
    let longest = "n".repeat(128);
    let names = ["0", "Bridge", "bridge", "bridge-2", "flannel", "my_own.v2", &longest, "z"];
    let sandbox = Sandbox::new();
    for name in names {
        sandbox.source("source", name, &[name]);
    }
    sandbox.run(["install", &sandbox.at("source"), "--all"]);
    fs::remove_dir_all(sandbox.at("source")).unwrap();
    for name in names {
        assert_eq!(sandbox.tag(name, "ADD", "pod"), name);
    }
}

fn every_verb_and_version_passes() {
    let sandbox = Sandbox::with(&["bridge"]);
    let request = json!({"cniVersion": "7.0.0", "unheardOf": [1]});
    for verb in ["ADD", "CHECK", "DEL", "STATUS", "GC", "MIGRATE", "add"] {
        let answer = sandbox.call_command("bridge", verb, "pod").run_with(request.to_string());
        let answer = answer.ok().json();
        assert_eq!((&answer["verb"], &answer["request"]), (&verb.into(), &request));
    }
    let versions = sandbox.call("bridge", "VERSION", "").ok().json();
    assert_eq!(versions["supportedVersions"], json!(["0.3.1", "0.4.0", "1.0.0"]));
    let by_hand = Command::new(sandbox.entry("bridge")).run().ok().json();
    assert_eq!((&by_hand["name"], &by_hand["verb"]), (&"bridge".into(), &"".into()));
}

fn the_plugin_answers_for_itself(path: &str) {
    let sandbox = Sandbox::new();
    let body = r#"echo "got $*"; echo warning >&2; [ "$1" != die ] || kill -TERM $$; exit 42"#;
    sandbox.run(["install", &sandbox.program("bridge", script(&["1.0.0"], body))]);
    let call = |container, args: &[&str]| {
        if path == "slow" {
            sandbox.take_slow_path();
        }
        sandbox.call_command("bridge", "ADD", container).args(args).run()
    };
    let output = call("one", &["--serve-entry", "two words"]);
    assert_eq!(output.stdout, "got --serve-entry two words\n");
    assert_eq!((output.status.code(), output.stderr.as_str()), (Some(42), "warning\n"));
    assert_eq!(call("two", &["die"]).status.signal(), Some(15));
}

fn only_the_entrys_own_location_counts() {
    let (sandbox, other) = (Sandbox::with(&["bridge", "portmap"]), Sandbox::new());
    other.upgrade("2", &["bridge", "portmap"]);
    symlink(sandbox.entry("bridge"), other.at("alias")).unwrap();

    for (index, path) in ["./bridge", "../stable/bridge", &other.at("alias")].iter().enumerate() {
        let mut command = Command::new(path);
        command.arg0(other.entry("portmap")).current_dir(sandbox.path());
        command.env("CNI_PATH", other.path()).env("CNI_SHIM_DIR", other.path());
        command.env("CNI_COMMAND", "ADD").env("CNI_IFNAME", "eth0");
        sandbox.make_heal_due();
        for (speed, heals) in [("healing", true), ("fast", false)] {
            let answer =
                command.env("CNI_CONTAINERID", format!("{speed}{index}")).run().ok().json();
            assert_eq!((&answer["name"], &answer["tag"]), (&"bridge".into(), &"1".into()));
            assert_eq!((sandbox.has_healed(), other.has_healed()), (heals, false));
        }
    }
}

fn the_directory_can_move() {
    let sandbox = Sandbox::with(&["bridge"]);
    sandbox.take_slow_path();
    fs::rename(sandbox.path(), sandbox.at("moved here")).unwrap();
    symlink("moved here", sandbox.at("link")).unwrap();
    for (dir, container) in [("link", "one"), ("moved here", "two")] {
        let (caller, pod) = (Caller::new(sandbox.at(dir)), Attachment::new(container, ""));
        assert_eq!(caller.call("ADD", &json!({"type": "bridge"}), &pod).ok().json()["tag"], "1");
    }
    cni_shim_lab::StableDir::new(sandbox.at("link")).wait_for_heal();
}

fn calls_are_served_without_cni_shim(damage: &str) {
    let sandbox = Sandbox::with(&["bridge"]);
    sandbox.run(["trace", "on"]);
    sandbox.make_heal_due();
    let path = sandbox.entry("cni-shim");
    match damage {
        "absent" => fs::remove_file(&path).unwrap(),
        "empty" => truncate(&path, 0),
        "truncated" => truncate(&path, path.metadata().unwrap().len() / 2),
        _ => drop(Command::new("chmod").arg("-x").arg(&path).run().ok()),
    }
    for verb in ["ADD", "CHECK", "DEL"] {
        assert_eq!(sandbox.tag("bridge", verb, "pod"), "1");
    }
    assert!(!sandbox.has_healed());

    assert_eq!(sandbox.json(["install"])["upgraded_self"], true);
    Command::new(path).arg("-V").run().ok();
}
