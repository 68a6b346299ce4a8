//! Each command is killed, and given ENOSPC and EIO, at each system call that changes the disk.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::{fmt, thread};

use cni_shim_lab::Component::Program;
use cni_shim_lab::{Test, files};
use serde_json::json;

use crate::support::records::EXPIRY;
use crate::support::{NAMES, Scene, read_line, shell, write_plugin};

const FAULTS: [(&str, &str); 3] =
    [("kill", "signal=KILL"), ("enospc", "error=ENOSPC"), ("eio", "error=EIO")];

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(two_commands_queue_and_say_so),
        Test::new(pods_that_start_after_a_killed_takeover_keep_their_plugins),
    ];
    for change in CHANGES {
        tests.extend(FAULTS.map(|(name, fault)| {
            Test::named(format!("interruptions::{change}::{name}"), move || {
                everywhere(change, fault)
            })
        }));
    }
    tests.into_iter().map(|test| test.needs([Program("strace")])).collect()
}

/// A command, and a scene in which it has all of its kinds of work to do.
#[derive(Clone, Copy)]
pub struct Change {
    name: &'static str,
    prepare: fn() -> Scene,
    /// `SOURCE` stands for the source of `core@2`.
    args: &'static str,
    /// How many scenes are worked at once, for a command that mostly sleeps.
    workers: usize,
}

pub const CHANGES: [Change; 9] = [
    Change::new("install", "install SOURCE --as core@2", || {
        let scene = Scene::new();
        write_plugin(scene.top("bridge"), "core@1");
        scene.source("core@2", &NAMES);
        scene
    }),
    Change::new("takeover", "install", || {
        let scene = Scene::bare_k3s();
        write_plugin(scene.top("multus"), "multus@1");
        scene
    }),
    Change::new("use", "use core@1", || with_a_pod(Scene::with(&["core@1", "core@2"]))),
    Change::new("rollback", "rollback 1", || {
        let scene = with_a_pod(Scene::with(&["core@1", "core@2"]));
        write_plugin(scene.top("portmap"), "installer@1");
        scene
    }),
    Change::new("add_on", "rollback 1", || {
        let scene = Scene::with(&["core@1"]);
        write_plugin(scene.top("multus"), "multus@1");
        scene.run(["adopt", "multus"]);
        scene.put("next@2", &["bridge", "multus"]);
        scene
    }),
    Change::new("sync", "sync", || {
        let scene = with_a_pod(Scene::with_k3s());
        scene.k3s().upgrade(&scene.release("b", &["bridge", "portmap", "multus"])).unwrap();
        scene
    }),
    Change::new("adopt", "adopt multus", || {
        let scene = with_a_pod(Scene::with(&["core@1"]));
        write_plugin(scene.top("multus"), "multus@1");
        scene
    }),
    Change::new("prune", "prune --keep 0", || {
        let scene = with_a_pod(Scene::with(&["core@1"]));
        scene.put("core@2", &["portmap"]);
        scene.served("DEL", "bridge", &scene.attach("gone"));
        scene.put("core@3", &NAMES);
        scene.age("gone", EXPIRY);
        scene
    }),
    Change {
        workers: 8,
        ..Change::new("uninstall", "uninstall", || {
            let scene = Scene::with_k3s();
            scene.put("multus@1", &["multus"]);
            with_a_pod(scene)
        })
    },
];

impl Change {
    const fn new(name: &'static str, args: &'static str, prepare: fn() -> Scene) -> Self {
        Self { name, prepare, args, workers: 1 }
    }

    pub fn prepare(self) -> (Scene, Vec<String>) {
        let scene = (self.prepare)();
        let source = scene.at("sources/core@2").display().to_string();
        let args = self.args.split(' ').map(|arg| arg.replace("SOURCE", &source));
        // This spares each command the search for a runtime.
        let conf_dir = format!("--conf-dir={}", scene.at("net.d").display());
        (scene, args.chain([conf_dir]).collect())
    }
}

impl fmt::Display for Change {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name)
    }
}

fn with_a_pod(scene: Scene) -> Scene {
    scene.attach("pod");
    // A heal that the pod has started must not take part in what follows.
    scene.wait_for_heal();
    scene
}

/// What serves each name for a new pod.
fn table(scene: &Scene) -> BTreeMap<&'static str, Option<String>> {
    ["bridge", "portmap", "multus"].map(|name| (name, scene.serving(name))).into()
}

fn everywhere(change: Change, fault: &str) {
    thread::scope(|scope| {
        for worker in 0..change.workers {
            scope.spawn(move || at_a_share_of_the_calls(change, fault, worker));
        }
    });
}

fn at_a_share_of_the_calls(change: Change, fault: &str, worker: usize) {
    let (scene, args) = change.prepare();
    let (node, saved) = (scene.at("node"), scene.at("saved"));
    shell(r#"cp -a "$1" "$2""#, &[&node, &saved]);
    let restore = || shell(r#"rm -r "$1"; cp -a "$2" "$1""#, &[&node, &saved]);
    // A copy may list its files in another order, and a tree is removed in that order.
    restore();
    let has_pod = !scene.recorded().is_empty();
    let pods_build = || has_pod.then(|| scene.served("CHECK", "bridge", &scene.pod("pod")));

    let (old, pods_own) = (table(&scene), pods_build());
    let calls = scene.changes_of(&args);
    let (new, finished) = (table(&scene), scene.tree());
    assert!(calls.len() > 5, "{calls:?}");

    for call in calls.iter().skip(worker).step_by(change.workers) {
        restore();
        let output = scene.run_with_fault(&args, call, fault);
        let context = format!("{fault} at {}\n{output:?}", call.line);

        let now = table(&scene);
        assert!(now == new || now == old && !output.success(), "{now:?} after {context}");
        assert_eq!(pods_build(), pods_own, "{context}");
        let is_explained = output.status.code() == Some(1) && output.says("cni-shim: error: ");
        assert!(output.success() || is_explained || output.status.signal() == Some(9), "{context}");

        let again = scene.try_run(&args);
        assert!(again.success(), "{again:?} after {context}");
        assert_eq!((&table(&scene), &scene.tree()), (&new, &finished), "{context}");
    }
}

fn two_commands_queue_and_say_so() {
    let scene = Scene::with(&["core@1"]);
    let lock = File::open(scene.store("lock")).unwrap();
    lock.lock().unwrap();

    let waiting = ["multus", "whereabouts"].map(|name| {
        let mut install = scene.command(["install"]);
        install.arg(scene.source(name, &[name])).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut child = install.spawn().unwrap();
        let said = read_line(child.stderr.as_mut().unwrap());
        assert!(said.contains("waiting for another cni-shim"), "{said}");
        child
    });
    assert_eq!(scene.served("ADD", "bridge", &scene.pod("a")), "core@1", "calls do not queue");
    assert_eq!(scene.json(["status"])["generation"], 1, "nor does status");
    lock.unlock().unwrap();

    for child in waiting {
        assert!(child.wait_with_output().unwrap().status.success());
    }
    assert_eq!(scene.generations(), [1, 2, 3]);
    scene.assert_serving(&["multus"], "multus");
    scene.assert_serving(&["whereabouts"], "whereabouts");
}

fn pods_that_start_after_a_killed_takeover_keep_their_plugins() {
    let [install, ..] = CHANGES;
    let (rehearsal, args) = install.prepare();
    let calls = rehearsal.changes_of(&args);
    let first_exchange = calls.iter().find(|call| call.line.contains("RENAME_EXCHANGE")).unwrap();
    let (scene, args) = install.prepare();
    assert!(!scene.run_with_fault(&args, first_exchange, "signal=KILL").success());

    let pod = scene.attach("late");
    assert!(scene.recorded().is_empty(), "a plain file set it up");
    let cached = json!({"containerId": "late", "ifName": "eth0"});
    files::write("/var/lib/cni/results/net-late-eth0", cached.to_string());
    scene.run(&args);

    scene.assert_serving(&NAMES, "core@2");
    assert_eq!(scene.served("DEL", "bridge", &pod), "core@1");
}
