//! Stores that releases 0.1 and 0.2 wrote open whole, and go to format 2 with no call failing.
//!
//! `stores/release-0.2` is the `data` directory of a k3s in `/opt/scene`, with scripts for plugins,
//! and without the entries and `cni-shim`. It must never change. This is its history:
//!
//! | Generation | Change |
//! |---|---|
//! | 1 | `install`, under k3s's release `a`; the pod `first` starts |
//! | 2 | `adopt multus`; `tuning@1` is installed with `--no-activate` |
//! | 3 | `apply` declares portmap and vlan of `fix@1`; the pod `second` starts |
//! | 4 | multus's installer brings its second version |
//! | 5 | k3s's release `b` |
//! | 6 | `install` of `mine@1` holds vlan; the pod `third` starts; the release `c` is refused |
//!
//! `stores/release-0.1` is alike. There `fix@1` was installed, and k3s has no release `c`.

use std::fs;
use std::path::Path;
use std::process::Command;

use cni_shim_lab::Component::{Baseline, Program};
use cni_shim_lab::{Attachment, Run, StableDir, Test, files, under_load};
use serde_json::{Value, json};

use crate::support::{Scene, shell, walk, write_plugin};

const RELEASES: [&str; 2] = ["0.1", "0.2"];
const NAMES: [&str; 5] = ["bridge", "loopback", "multus", "portmap", "vlan"];
const ACTIVE: [&str; 5] = ["k3s@b", "k3s@b", "multus@2", "fix@1", "mine@1"];

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(the_declaration_the_hold_and_the_refusal_survive),
        Test::new(an_installers_last_file_is_the_one_that_serves),
        Test::new(soak_no_call_fails_beside_the_released_programs).needs([Baseline]),
    ];
    for release in RELEASES {
        tests.extend([
            Test::case(reading_and_dry_runs_leave_it_as_it_is, release),
            Test::case(every_build_keeps_its_role, release),
            Test::case(soak_no_call_fails, release),
        ]);
    }
    tests.push(Test::new(a_kill_at_any_step_loses_nothing).needs([Program("strace")]));
    tests
}

/// The entries and `cni-shim` are this release's, with a byte more, so that they are replaced too.
fn written_by(release: &str) -> Scene {
    let scene = Scene::with(&["discarded@1"]);
    let store = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/store/stores");
    let script = r#"
        mkdir "$2/node/k3s"; cp -RP "$1" "$2/node/k3s/data"; cd "$2/node/k3s/data"
        chmod -R go-w .; grep -rl /opt/scene . | xargs sed -i "s|/opt/scene|$2|"
        for name in bridge loopback multus portmap vlan; do cp "$3/bridge" cni/$name; done
        cp "$3/cni-shim" cni; rm -r "$3"
        for file in cni/*; do echo >>"$file"; done"#;
    let root = scene.at("").components().collect::<std::path::PathBuf>();
    shell(script, &[&store.join(format!("release-{release}")), &root, scene.path()]);
    let dir = StableDir::new(scene.at("node/k3s/data/cni"));
    scene.moved_to(dir)
}

fn served(scene: &Scene, verb: &str, name: &str, container: &str) -> String {
    let answer = scene.call(verb, name, &Attachment::new(container, "")).ok().json();
    answer["dns"]["domain"].as_str().unwrap().into()
}

/// Asserts that new pods get the active builds, and that `verb` of each old pod goes to its own.
#[track_caller]
fn assert_same_builds(scene: &Scene, verb: &str) {
    assert_eq!(NAMES.map(|name| served(scene, "CHECK", name, "")), ACTIVE);
    let of =
        |pod, names: &[&str]| Vec::from_iter(names.iter().map(|it| served(scene, verb, it, pod)));
    assert_eq!(of("first", &["bridge", "portmap"]), ["k3s@a", "k3s@a"]);
    assert_eq!(of("second", &NAMES), ["k3s@a", "k3s@a", "multus@1", "fix@1", "fix@1"]);
    assert_eq!(of("third", &NAMES), ACTIVE);
}

/// What a user can see of the store.
fn description(scene: &Scene) -> [Value; 3] {
    ["status", "list", "history"].map(|command| scene.json([command]))
}

fn format(scene: &Scene) -> String {
    fs::read_to_string(scene.store("format")).unwrap()
}

fn reading_and_dry_runs_leave_it_as_it_is(release: &str) {
    let scene = written_by(release);
    let contents =
        || Vec::from_iter(walk(scene.path()).into_iter().map(|(it, _)| (fs::read(&it).ok(), it)));
    let before = contents();
    assert_eq!(description(&scene)[0]["warnings"], json!([]));
    for command in ["which multus", "attachments", "install --dry-run", "rollback --dry-run"] {
        scene.run(command.split(' '));
    }
    assert!(!scene.try_run(["doctor"]).says("damaged"));
    assert!(scene.run(["prune", "--dry-run"]).says("The store goes to format 2"));
    assert!(contents() == before);
    assert_same_builds(&scene, "DEL");
}

fn every_build_keeps_its_role(release: &str) {
    let scene = written_by(release);
    let before = description(&scene);
    let outcome = scene.json(["trace", "off"]);
    assert_eq!((&outcome["upgraded_self"], &outcome["repaired"]), (&json!(true), &json!([])));
    assert_eq!(format(&scene), "2\n");
    assert_eq!(description(&scene), before);
    assert_eq!(scene.json(["install"])["changed"], false);
    assert_same_builds(&scene, "DEL");

    let origins = NAMES.map(|name| scene.status_of("plugins", name)["origin"].take());
    let fix = if release == "0.2" { "declaration" } else { "operator" };
    assert_eq!(origins, ["k3s", "k3s", "installer", fix, "operator"]);
    scene.run(["rollback", "--only", "multus"]);
    assert_eq!(served(&scene, "CHECK", "multus", ""), "multus@1");
    scene.run(["use", "tuning@1"]);
    scene.run(["rollback", "1"]);
    let names = ["bridge", "multus", "portmap"];
    assert_eq!(names.map(|name| served(&scene, "CHECK", name, "")), ["k3s@a", "multus@1", "k3s@a"]);
}

/// As after a chart was upgraded and rolled back: the bundle that serves has the earlier date.
fn an_installers_last_file_is_the_one_that_serves() {
    let scene = written_by("0.2");
    let unused = scene.store("bundles/multus@c5daa02/manifest.json");
    shell(r#"sed -i s/23:48:26/23:59:59/ "$1""#, &[&unused]);
    scene.run(["trace", "off"]);
    let state = fs::read_to_string(scene.store("state")).unwrap();
    let state: Value = state.split_once('\n').unwrap().1.parse().unwrap();
    assert_eq!(state["offered"]["files"]["multus"]["bundle"], "multus@8e08d44");
}

fn the_declaration_the_hold_and_the_refusal_survive() {
    let scene = written_by("0.2");
    // The declaration is as it was, with its sources in another place.
    for name in ["portmap", "vlan"] {
        files::copy_program(
            scene.store("bundles/fix@1/bin").join(name),
            scene.at("fix").join(name),
        );
    }
    let apply = |items: &str| {
        files::write(scene.at("plugins.yaml"), format!("plugins: {items}"));
        scene.command(["apply"]).arg(scene.at("plugins.yaml")).run().ok()
    };
    assert!(apply("[{source: fix, as: fix@1}]").says("a command here changed vlan"));
    assert!(scene.try_run(["doctor"]).says("sync-refused"));
    scene.try_run(["sync"]).fails_with("out of cheese");
    write_plugin(scene.top("portmap"), "installer");
    scene.run(["install"]);
    assert_same_builds(&scene, "CHECK");

    scene.run([
        "remove",
        scene.json(["history"])["changes"][7]["command"]
            .as_str()
            .unwrap()
            .split(' ')
            .nth(1)
            .unwrap(),
    ]);
    apply("[]");
    assert_eq!(served(&scene, "CHECK", "portmap", ""), "k3s@b");
}

/// Each ADD may start a `heal` of its own.
fn migrate_under_load(scene: &Scene) {
    let step = |worker| match worker {
        0 => assert_same_builds(scene, "CHECK"),
        _ => {
            scene.make_heal_due();
            for verb in ["ADD", "DEL"] {
                assert_eq!(served(scene, verb, "bridge", &format!("pod{worker}")), "k3s@b");
            }
        }
    };
    under_load(3, step, || drop(scene.run(["install"])));
    assert_eq!(format(scene), "2\n");
    assert_same_builds(scene, "DEL");
}

fn rounds() -> usize {
    if std::env::var_os("LAB_SOAK").is_some() { 50 } else { 1 }
}

fn soak_no_call_fails(release: &str) {
    (0..rounds()).for_each(|_| migrate_under_load(&written_by(release)));
}

fn soak_no_call_fails_beside_the_released_programs() {
    for _ in 0..rounds() {
        let scene = written_by("0.2");
        let released = |args: &[&str]| {
            Command::new(Baseline.path()).arg("--dir").arg(scene.path()).args(args).run()
        };
        released(&["install"]).ok();
        // Tracing sends every call through `cni-shim`.
        released(&["trace", "on"]).ok();
        migrate_under_load(&scene);
        for command in ["install", "sync", "status"] {
            released(&[command]).fails_with("has format 2, which is newer");
        }
    }
}

fn a_kill_at_any_step_loses_nothing() {
    let scene = written_by("0.2");
    let (node, saved, args) = (scene.at("node"), scene.at("saved"), ["install".to_owned()]);
    shell(r#"cp -a "$1" "$2""#, &[&node, &saved]);
    let restore = || shell(r#"rm -r "$1"; cp -a "$2" "$1""#, &[&node, &saved]);
    let stored = || {
        let files = walk(&scene.store("generations")).into_iter().map(|(path, _)| path);
        Vec::from_iter(files.chain([scene.store("state")]).map(|path| fs::read(path).ok()))
    };
    restore();
    let status = scene.json(["status"]);
    let mut calls = scene.changes_of(&args);
    let (tree, migrated) = (scene.tree(), stored());
    // What is written in the staging area counts only once it has been renamed.
    calls.retain(|call| call.paths.iter().any(|path| !path.iter().any(|part| part == "staging")));
    assert!(calls.len() > 20, "{calls:?}");

    for call in &calls {
        restore();
        scene.run_with_fault(&args, call, "signal=KILL");
        assert_same_builds(&scene, "CHECK");
        assert_eq!(scene.json(["status"]), status, "after a kill at {}", call.line);
        scene.run(&args);
        assert!(scene.tree() == tree && stored() == migrated, "after a kill at {}", call.line);
        assert_same_builds(&scene, "DEL");
    }
}
