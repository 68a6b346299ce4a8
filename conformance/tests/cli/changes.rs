//! What every changing command has in common: `--dry-run`, `--exit-code`, `--json`, and that
//! repeating it changes nothing.

use std::fs;

use cni_shim_lab::{Run, Test};

use crate::support::{Sandbox, assert_has};

/// Each has a change due in the directory that [`prepared`] gives.
const CHANGES: [&str; 13] = [
    "install next --as core@3",
    "install next --as core@3 --no-activate",
    "install next --only portmap",
    "install --no-follow",
    "use core@1",
    "rollback 1",
    "adopt vlan",
    "remove portmap",
    "remove core@2",
    "prune --keep 0",
    "sync --conf-dir next",
    "trace on",
    "uninstall",
];

pub fn tests() -> Vec<Test> {
    let mut tests = Vec::from(CHANGES.map(|it| Test::case(it_is_previewed_then_made_once, it)));
    tests.extend([
        Test::new(a_first_dry_run_makes_no_directory),
        Test::new(a_repair_is_a_change),
        Test::new(a_refusal_is_json_too),
    ]);
    tests
}

fn prepared() -> Sandbox {
    let sandbox = Sandbox::with(&["bridge", "portmap"]);
    sandbox.upgrade("2", &["bridge", "portmap"]);
    sandbox.source("next", "3", &["bridge", "portmap"]);
    sandbox.source("stable", "foreign", &["vlan"]);
    sandbox
}

fn it_is_previewed_then_made_once(change: &str) {
    let sandbox = prepared();
    let run = |options: &[&str]| {
        let mut command = sandbox.command(change.split(' '));
        let output = command.args(options).arg("--json").current_dir(sandbox.at("")).run();
        (output.status.code().unwrap(), output.json())
    };
    let (status, mut preview) = sandbox.unchanged_by(|| run(&["--dry-run"]));
    assert_eq!((status, &preview["changed"], &preview["dry_run"]), (0, &true.into(), &true.into()));
    assert_eq!(sandbox.unchanged_by(|| run(&["--dry-run", "--exit-code"])).0, 3);

    let (status, made) = run(&[]);
    assert_eq!((status, &made["changed"], &made["dry_run"]), (0, &true.into(), &false.into()));
    // A note may hold the time.
    for key in ["dry_run", "notes"] {
        if let Some(value) = preview.get_mut(key) {
            *value = made[key].clone();
        }
    }
    assert_eq!(preview, made);

    for options in [&[][..], &["--dry-run", "--exit-code"]] {
        let (status, repeat) = sandbox.unchanged_by(|| run(options));
        assert_eq!((status, &repeat["changed"]), (0, &false.into()), "{repeat:#}");
    }
}

fn a_first_dry_run_makes_no_directory() {
    let sandbox = Sandbox::new();
    let source = sandbox.source("v1", "1", &["bridge"]);
    let output = sandbox.run(["install", &source, "--dry-run"]);
    assert_has(&output.stdout, &["core@1: bridge", "Dry run"]);
    for command in ["install", "sync", "prune", "uninstall"] {
        assert_eq!(sandbox.json([command])["changed"], false);
    }
    assert!(!sandbox.path().exists());
}

fn a_repair_is_a_change() {
    let sandbox = Sandbox::with(&["bridge"]);
    let status = || sandbox.try_run(["sync", "--dry-run", "--exit-code"]).status.code();
    assert_eq!(status(), Some(0));
    fs::remove_file(sandbox.entry("bridge")).unwrap();
    assert_eq!(sandbox.unchanged_by(status), Some(3));
    assert_eq!(sandbox.json(["sync"])["changed"], true);
    assert_eq!((status(), sandbox.serves("bridge")), (Some(0), "1".into()));
}

fn a_refusal_is_json_too() {
    let sandbox = Sandbox::with(&["bridge"]);
    for options in [&[][..], &["--dry-run", "--exit-code"]] {
        let args = [&["use", "core@9", "--json"], options].concat();
        let report = sandbox.refuses(args, "not installed").json();
        assert_eq!(report["changed"], false);
        assert_has(report["error"].as_str().unwrap(), &["core@9 is not installed"]);
    }
}
