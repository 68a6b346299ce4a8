//! Changes while pods come and go.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, thread};

use cni_shim_lab::{Attachment, Component, Run, Test, files, under_load};

use crate::support::{REQUEST, Scene, label};

const CHAIN: [&str; 5] = ["loopback", "flannel", "bridge", "host-local", "portmap"];

pub fn tests() -> Vec<Test> {
    vec![
        Test::new(no_chain_mixes_generations_through_a_thousand_switches),
        Test::new(cni_shim_itself_is_upgraded_under_load),
        Test::new(entries_and_cni_shim_of_two_releases_work_together),
    ]
}

/// Runs a pod's whole life as containerd does, and asserts that one bundle served all of it.
fn live(scene: &Scene, number: usize) {
    let pod = Attachment::new(&format!("pod{number}"), "");
    let lo = Attachment { ifname: "lo".into(), ..pod.clone() };
    let flannel = |verb| {
        let mut command = scene.caller().command("flannel", verb, &pod);
        label(command.env("DELEGATES", "bridge;host-local;").run_with(REQUEST))
    };
    let mut served = thread::scope(|scope| {
        let loopback = scope.spawn(|| scene.served("ADD", "loopback", &lo));
        vec![flannel("ADD"), scene.served("ADD", "portmap", &pod), loopback.join().unwrap()]
    });
    served.push(scene.served("DEL", "loopback", &lo));
    served.extend([scene.served("DEL", "portmap", &pod), flannel("DEL")]);

    let labels: Vec<_> = served.iter().flat_map(|labels| labels.lines()).collect();
    assert_eq!((labels.len(), BTreeSet::from_iter(&labels).len()), (10, 1), "{labels:?}");
    // As a sweep would five minutes later. Until then `prune` could remove nothing.
    fs::remove_file(scene.store("attachments").join(pod.container_id)).unwrap();
}

fn no_chain_mixes_generations_through_a_thousand_switches() {
    let (scene, lives) = (Scene::new(), AtomicUsize::new(0));
    // A pod keeps each of two bundles for `use`. The third's builds are pruned again and again.
    for number in 0..2 {
        scene.put(&format!("core@{number}"), &CHAIN);
        scene.attach(&format!("keeper{number}"));
    }
    let step = |_| live(&scene, lives.fetch_add(1, Ordering::Relaxed));
    let pruned = AtomicUsize::new(0);
    let prune = || {
        let outcome = scene.json(["prune", "--keep", "0"]);
        let builds = outcome["pruning"]["removed_builds"].as_array().unwrap().len();
        pruned.fetch_add(builds, Ordering::Relaxed);
    };
    under_load(2, step, || {
        for number in 0..1000 {
            match number % 20 {
                10 => scene.put("core@2", &CHAIN),
                _ => drop(scene.run(["use", &format!("core@{}", number % 2)])),
            }
            if number % 4 == 3 {
                prune();
            }
        }
    });
    assert_eq!(scene.json(["status"])["generation"], 1002);
    assert!(lives.into_inner() > 100 && pruned.into_inner() > 0);
}

/// Makes another release of cni-shim, whose entry differs in a byte that ELF leaves unused.
fn other_release(scene: &Scene) -> Command {
    const PADDING: usize = 15;
    let path = scene.at("other/cni-shim");
    if !path.exists() {
        let entry = fs::read(scene.top("bridge")).unwrap();
        let mut program = fs::read(Component::Shim.path()).unwrap();
        let start = program.windows(entry.len()).position(|it| it[0] == entry[0] && it == entry);
        program[start.expect("cni-shim embeds its entry") + PADDING] ^= 1;
        files::write_program(&path, program);
    }
    let mut command = Command::new(path);
    command.arg("--dir").arg(scene.path());
    command
}

fn cni_shim_itself_is_upgraded_under_load() {
    let (scene, lives) = (Scene::new(), AtomicUsize::new(0));
    scene.put("core@1", &CHAIN);
    let step = |_| {
        // A sweep that is due sends the next ADD through `cni-shim`.
        scene.make_heal_due();
        live(&scene, lives.fetch_add(1, Ordering::Relaxed));
    };
    let mut releases = [other_release(&scene), scene.command([""; 0])];
    for release in &mut releases {
        release.args(["install", "--json"]);
    }
    under_load(2, step, || {
        for number in 0..30 {
            let release = &mut releases[number % 2];
            let outcome = release.run().ok().json();
            assert_eq!(outcome["entries"].as_array().unwrap().len(), CHAIN.len());
            assert!(files::same_content(scene.top("cni-shim"), release.get_program()));
        }
    });
    assert_eq!(scene.generations(), [1]);
}

fn entries_and_cni_shim_of_two_releases_work_together() {
    let scene = Scene::new();
    scene.put("core@1", &CHAIN);
    let (old, entry) = (scene.attach("old"), fs::read(scene.top("bridge")).unwrap());
    scene.put("core@2", &CHAIN);
    other_release(&scene).arg("install").run().ok();
    // As an upgrade that was killed half-way leaves it.
    files::write_program(scene.top("bridge"), &entry);

    scene.make_heal_due();
    live(&scene, 0);
    assert_eq!(scene.served("DEL", "portmap", &old), "core@1");
    assert_eq!(scene.status_of("plugins", "portmap")["entry"], "ok");
    assert_eq!(scene.json(["sync"])["changed"], false, "only install brings another release");
    other_release(&scene).arg("sync").run().ok();
    assert!(files::same_content(scene.top("bridge"), scene.top("portmap")));
}
