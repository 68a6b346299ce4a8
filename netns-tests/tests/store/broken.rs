//! A broken build, table or state costs no address.

use std::{fmt, fs};

use cni_shim_lab::{Attachment, Output, Test, files};

use crate::support::records::EXPIRY;
use crate::support::{NAMES, Scene, shell, truncate};

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(del_fails_with_no_build_unless_the_add_was_refused),
        Test::new(del_prefers_the_active_build_and_skips_altered_ones),
        Test::new(a_refused_add_can_be_retried_after_the_remedy),
        Test::new(an_entry_copes_alone_without_cni_shim),
        Test::new(a_removed_name_serves_del_while_an_attachment_needs_it),
    ];
    tests.extend(BUILD_DAMAGE.map(|it| Test::case(add_is_refused_and_del_uses_another_build, it)));
    tests.extend(STORE_DAMAGE.map(|it| Test::case(del_is_served_and_sync_repairs, it)));
    tests
}

/// A name, and a script that does the harm to `$1`.
#[derive(Clone, Copy)]
pub struct Damage(&'static str, pub &'static str);

impl fmt::Display for Damage {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.0)
    }
}

/// To a build, by the path that `which` prints.
pub const BUILD_DAMAGE: [Damage; 6] = [
    Damage("truncated", r#"truncate -s 1000 "$1""#),
    Damage("grown", r#"echo >>"$1""#),
    Damage("deleted", r#"rm -r "${1%/*}""#),
    Damage("unlinked", r#"rm "$1""#),
    Damage("not_executable", r#"chmod -x "$1""#),
    Damage("no_elf", r#"printf junk | dd of="$1" conv=notrunc"#),
];

/// To a store whose active generation is 2.
const STORE_DAMAGE: [Damage; 6] = [
    Damage("table_deleted", r#"rm "$1/generations/2/table""#),
    Damage("table_cut", r#"truncate -s 300 "$1/generations/2/table""#),
    Damage("table_altered", r#"sed -i s/plain/PLAIN/ "$1/generations/2/table""#),
    Damage("table_of_another", r#"cp "$1/generations/1/table" "$1/generations/2/table""#),
    Damage("state_deleted", r#"rm "$1/state""#),
    Damage("state_altered", r#"sed -i '1s/ 1 2 / 1 1 /' "$1/state""#),
];

/// Asserts a CNI error that names the plugin and a remedy, and that containerd takes for one.
#[track_caller]
fn assert_refused(output: Output, code: u64) {
    let error = output.json();
    assert!(!output.success() && error["code"] == code, "{output:?}");
    assert!(error["msg"].as_str().unwrap().contains("bridge"), "{output:?}");
    assert!(error["details"].as_str().unwrap().contains("`cni-shim "), "{output:?}");
    let text = output.stdout.to_lowercase();
    assert!(!text.contains("not found") && !text.contains("no such file"), "{output:?}");
}

fn add_is_refused_and_del_uses_another_build(damage: Damage) {
    let scene = Scene::with(&["core@1", "core@2"]);
    let (running, pending) = (scene.attach("running"), scene.pod("pending"));
    shell(damage.1, &[&scene.which("bridge")]);

    assert_refused(scene.call("ADD", "bridge", &pending), 101);
    assert_refused(scene.call("CHECK", "bridge", &running), 101);
    assert_refused(scene.call("STATUS", "bridge", &Attachment::default()), 50);
    for pod in [running, pending] {
        let output = scene.call("DEL", "bridge", &pod).ok();
        assert_eq!((&*output.stdout, &*output.stderr), ("core@1\n", crate::support::REQUEST));
        assert_eq!(scene.served("DEL", "portmap", &pod), "core@2");
    }
}

fn del_fails_with_no_build_unless_the_add_was_refused() {
    let scene = Scene::with(&["core@1"]);
    let (running, pending) = (scene.attach("running"), scene.pod("pending"));
    truncate(scene.which("bridge"));

    scene.served("ADD", "portmap", &pending);
    assert_refused(scene.call("ADD", "bridge", &pending), 101);
    for _ in 0..2 {
        assert_eq!(scene.served("DEL", "bridge", &pending), "");
        assert_eq!(scene.served("DEL", "portmap", &pending), "core@1");
        assert_refused(scene.call("DEL", "bridge", &running), 101);
    }
    assert_refused(scene.call("DEL", "bridge", &scene.pod("unknown")), 101);
}

fn del_prefers_the_active_build_and_skips_altered_ones() {
    let scene = Scene::with(&["core@1"]);
    let pod = scene.attach("a");
    let builds = ["core@2", "core@3", "core@4"].map(|bundle| {
        scene.put(bundle, &NAMES);
        scene.which("bridge")
    });
    scene.run(["rollback"]);

    truncate(scene.which_for("bridge", "a"));
    assert_eq!(scene.served("DEL", "bridge", &pod), "core@3");
    shell(r#"sed -i --follow-symlinks s/core@4/core@5/ "$1""#, &[&builds[2]]);
    truncate(&builds[1]);
    assert_eq!(scene.served("DEL", "bridge", &pod), "core@2");
}

fn a_refused_add_can_be_retried_after_the_remedy() {
    let scene = Scene::with(&["core@1", "core@2"]);
    let pod = scene.pod("a");
    truncate(scene.which("bridge"));
    assert_refused(scene.call("ADD", "bridge", &pod), 101);

    scene.run(["rollback"]);
    assert_eq!(scene.served("ADD", "bridge", &pod), "core@1");
    truncate(scene.which("bridge"));
    assert_refused(scene.call("DEL", "bridge", &pod), 101);
}

fn an_entry_copes_alone_without_cni_shim() {
    let scene = Scene::with(&["core@1"]);
    let old = scene.attach("old");
    scene.put("core@2", &NAMES);
    let builds = [scene.which_for("bridge", "old"), scene.which("bridge")];
    shell(r#"truncate -s 500000 "$1""#, &[&scene.top("cni-shim")]);

    scene.make_heal_due();
    assert_eq!(scene.served("ADD", "bridge", &scene.pod("new")), "core@2");
    truncate(&builds[0]);
    assert_eq!(scene.served("DEL", "bridge", &old), "core@2");
    truncate(&builds[1]);
    let pending = scene.pod("pending");
    assert_refused(scene.call("ADD", "bridge", &pending), 101);
    assert_refused(scene.call("STATUS", "bridge", &Attachment::default()), 50);
    assert_eq!(scene.served("DEL", "bridge", &pending), "");
}

fn a_removed_name_serves_del_while_an_attachment_needs_it() {
    let scene = Scene::with(&["core@1"]);
    let (old, new) = (scene.attach("old"), scene.pod("new"));
    scene.run(["remove", "bridge"]);
    scene.run(["prune", "--keep", "0"]);
    assert_eq!(scene.json(["status"])["retired"][0], "bridge");
    assert_refused(scene.call("ADD", "bridge", &new), 100);
    scene.served("DEL", "bridge", &new);

    fs::remove_file(scene.top("bridge")).unwrap();
    scene.run(["sync"]);
    assert_eq!(scene.served("DEL", "bridge", &old), "core@1");
    scene.age("old", EXPIRY);
    scene.run(["prune"]);
    assert_eq!(files::names(scene.path()), [".cni-shim", "cni-shim", "portmap"]);
}

fn del_is_served_and_sync_repairs(damage: Damage) {
    let scene = Scene::with(&["core@1"]);
    let old = scene.attach("old");
    scene.put("core@2", &NAMES);
    let new = scene.attach("new");
    shell(damage.1, &[&scene.store("")]);

    assert_refused(scene.call("ADD", "bridge", &scene.pod("pending")), 102);
    assert_refused(scene.call("STATUS", "bridge", &Attachment::default()), 50);
    for (pod, build) in [(old, "core@1"), (new, "core@2"), (scene.pod("pending"), "core@2")] {
        assert_eq!(scene.served("DEL", "bridge", &pod), build);
    }

    assert!(scene.run(["status"]).says("cni-shim sync"));
    assert!(scene.run(["sync"]).says("Repaired"));
    assert_eq!(scene.served("ADD", "bridge", &scene.pod("later")), "core@2");
    assert_eq!(scene.json(["sync"])["changed"], false);
}
