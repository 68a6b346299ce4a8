//! Recording never fails a call, whatever state the disk is in.

use std::fs::File;

use cni_shim_lab::{Test, files, sh};

use crate::support::{NAMES, Scene, write_plugin};

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(calls_do_not_wait_long_for_a_locked_record),
        Test::new(damaged_records_fail_no_call),
    ];
    for entry in ["intact", "overwritten", "deleted"] {
        tests.push(Test::case(prune_makes_room_on_a_full_disk, entry));
    }
    for change in ["install", "installer"] {
        tests.push(Test::case(rollback_works_on_a_full_disk, change));
    }
    for state in ["read-only", "full", "out-of-inodes"] {
        tests.push(Test::case(calls_run_unrecorded_and_status_says_so, state));
        tests.push(Test::case(a_k3s_upgrade_waits_for_the_disk, state));
    }
    tests
}

/// Moves the stable directory to a disk of its own.
fn on_own_disk(scene: Scene) -> Scene {
    let (dir, copy) = (scene.path(), scene.at("copy"));
    sh(format!("cp -a {dir:?} {copy:?}; mount -t tmpfs disk {dir:?}; cp -aT {copy:?} {dir:?}"));
    scene
}

fn set_disk(scene: &Scene, state: &str) {
    scene.wait_for_heal();
    let used = |column| sh(format!("df --output={column} {:?} | tail -1", scene.path()));
    let options = match state {
        "read-only" => "ro".into(),
        "full" => format!("size={}k", used("used")),
        "out-of-inodes" => format!("nr_inodes={}", used("iused")),
        _ => "rw,size=1g,nr_inodes=10000".into(),
    };
    sh(format!("mount -o remount,{options} {:?}", scene.path()));
}

fn calls_run_unrecorded_and_status_says_so(state: &str) {
    let scene = on_own_disk(Scene::with(&["core@1"]));
    let (old, new) = (scene.attach("old"), scene.pod("new"));
    scene.put("core@2", &NAMES);
    scene.make_heal_due();
    set_disk(&scene, state);

    for verb in ["ADD", "CHECK", "DEL"] {
        assert_eq!(scene.served(verb, "bridge", &new), "core@2");
        assert_eq!(scene.served(verb, "portmap", &old), "core@1");
    }
    let reason = if state == "read-only" { state } else { "full" };
    assert!(scene.run(["status"]).says(&format!("unrecorded, since the file system is {reason}")));

    set_disk(&scene, "well");
    let later = scene.attach("later");
    scene.run(["rollback"]);
    assert_eq!(scene.served("DEL", "bridge", &later), "core@2");
    assert!(!scene.run(["status"]).says("unrecorded"));
}

fn a_k3s_upgrade_waits_for_the_disk(state: &str) {
    let scene = on_own_disk(Scene::with_k3s());
    scene.upgrade_k3s("b");
    set_disk(&scene, state);
    assert_eq!(scene.served("ADD", "bridge", &scene.pod("a")), "k3s@a");
    scene.wait_for_heal();
    let status = scene.run(["status"]);
    assert!(
        status.says(if state == "read-only" { "upgraded" } else { "plugins failed" }),
        "{status:?}"
    );

    set_disk(&scene, "well");
    scene.run(["sync"]);
    scene.assert_serving(&NAMES, "k3s@b");
}

fn prune_makes_room_on_a_full_disk(entry: &str) {
    let scene = on_own_disk(Scene::with(&["core@0", "core@1", "core@2"]));
    match entry {
        "overwritten" => files::copy_program(scene.which("portmap"), scene.top("portmap")),
        "deleted" => std::fs::remove_file(scene.top("portmap")).unwrap(),
        _ => {}
    }
    set_disk(&scene, "full");
    set_disk(&scene, "out-of-inodes");
    scene.try_run(["use", "core@1"]).fails_with("cni-shim prune --keep 0");
    scene.run(["prune", "--keep", "0"]);
    scene.put("core@3", &["bridge"]);
    scene.assert_serving(&["bridge"], "core@3");
}

fn rollback_works_on_a_full_disk(change: &str) {
    let scene = Scene::new();
    NAMES.iter().for_each(|name| write_plugin(scene.top(name), "core@0"));
    scene.put("core@1", &NAMES);
    let scene = on_own_disk(scene);
    // With an add-on to keep, the rollback has a new generation to write.
    scene.put("core@2", &NAMES);
    write_plugin(scene.top("multus"), "multus@1");
    scene.run(["adopt", "multus"]);
    let mut expected = ["core@1", "core@0"];
    if change == "installer" {
        write_plugin(scene.top("portmap"), "installer@1");
        expected = ["core@2", "core@1"];
    }
    for label in expected {
        set_disk(&scene, "full");
        set_disk(&scene, "out-of-inodes");
        scene.run(["rollback"]);
        scene.assert_serving(&NAMES, label);
    }
}

fn calls_do_not_wait_long_for_a_locked_record() {
    let scene = Scene::with(&["core@1"]);
    let pod = scene.attach("a");
    let record = File::open(scene.store("attachments/a")).unwrap();
    record.lock().unwrap();
    assert_eq!(scene.served("DEL", "bridge", &pod), "core@1");
}

fn damaged_records_fail_no_call() {
    let scene = Scene::with(&["core@1", "core@2"]);
    files::write(scene.store("tally"), "junk");
    files::write(scene.store("attachments/directory/file"), "");
    for (id, content) in [("empty", vec![]), ("short", vec![b'x'; 100]), ("junk", vec![7; 2000])] {
        files::write(scene.store("attachments").join(id), content);
    }
    scene.plant_record("pruned", 99, 0);

    for id in ["empty", "short", "junk", "directory", "pruned"] {
        for verb in ["CHECK", "ADD", "DEL"] {
            assert_eq!(scene.served(verb, "bridge", &scene.pod(id)), "core@2", "{verb} {id}");
        }
    }
    scene.run(["prune", "--keep", "0"]);
    assert_eq!(scene.generations(), [2]);
}
