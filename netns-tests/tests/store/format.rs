//! A stable directory that one release wrote opens in every later one.
//!
//! `stores/format-1` is the `.cni-shim` of such a directory, with scripts for plugins. It must never
//! change: a new format gets a store of its own beside it.

use std::path::Path;

use cni_shim_lab::{Test, files};
use serde_json::{Value, json};

use crate::support::{NAMES, Scene, shell};

pub fn tests() -> Vec<Test> {
    vec![Test::new(format_1_is_served), Test::new(format_1_is_listed_and_changed)]
}

/// Generation 1 was taken over, 2 is `core@2`, and 3 is `core@3`, which lacks `portmap`. The pod
/// `old` holds 2, and `multus@1` waits. The entries and `cni-shim` are this release's.
fn opened() -> Scene {
    let scene = Scene::with(&["discarded@1"]);
    let store = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/store/stores/format-1");
    shell(r#"rm -r "$2"; cp -RP "$1" "$2"; chmod -R go-w "$2""#, &[&store, &scene.store("")]);
    scene
}

fn column(list: &Value, key: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[key].clone()).collect()
}

fn format_1_is_served() {
    let scene = opened();
    let (old, new) = (scene.pod("old"), scene.pod("new"));
    assert_eq!(scene.served("ADD", "bridge", &new), "core@3");
    assert_eq!(scene.served("ADD", "portmap", &new), "core@2");
    assert_eq!(scene.served("DEL", "bridge", &old), "core@2");
    assert_eq!(scene.recorded(), ["new", "old"]);
}

fn format_1_is_listed_and_changed() {
    let scene = opened();
    let status = scene.json(["status"]);
    assert_eq!((&status["generation"], &status["warnings"]), (&json!(3), &json!([])));
    assert_eq!(column(&status["plugins"], "carried"), json!([false, true]));
    assert_eq!(
        column(&scene.json(["list"])["bundles"], "waiting"),
        json!([false, false, false, true])
    );
    assert_eq!(column(&scene.json(["history"])["generations"], "parent"), json!([null, 1, 2]));
    assert_eq!(column(&scene.json(["attachments"])["attachments"], "pod"), json!(["default/web"]));
    assert_eq!(scene.json(["install"])["repaired"], json!([]), "nothing is taken for damage");
    assert_eq!(scene.json(["install"])["changed"], false);

    scene.run(["rollback"]);
    scene.assert_serving(&NAMES, "core@2");
    scene.run(["use", "multus@1"]);
    scene.assert_serving(&["multus"], "multus@1");
    scene.run(["prune", "--keep", "0"]);
    assert_eq!(scene.generations(), [1, 2, 4]);
    scene.run(["rollback", "1"]);
    scene.assert_serving(&NAMES, "core@1");
    assert!(files::names(scene.store("staging")).is_empty());
}
