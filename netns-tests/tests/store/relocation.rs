//! A k3s with `--data-dir` can come to run from the default data dir, and go back.

use std::process::Command;

use cni_shim_lab::Component::Shim;
use cni_shim_lab::k3s::DEFAULT_DATA_DIR;
use cni_shim_lab::{K3s, Output, Run, Test, files};

use crate::support::{NAMES, REQUEST, Scene, label, write_plugin};

const NAMED_DATA_DIR: &str = "/opt/k3s";

pub fn tests() -> Vec<Test> {
    let case = |named| Test::case(the_store_goes_with_k3s, named);
    ["no_directory", "the_old_directory"].map(case).into()
}

/// Does what k3s does when it starts from the data dir of `running`.
fn start(running: &K3s, named: &K3s) {
    let (bin_dir, conf_dir) =
        (running.layout().bin_dir, named.layout().conflist.with_file_name(""));
    let table = r#"[plugins."io.containerd.grpc.v1.cri".cni]"#;
    let config = format!("version = 2\n{table}\nbin_dir = {bin_dir:?}\nconf_dir = {conf_dir:?}\n");
    files::write(named.layout().config, config);
}

fn the_store_goes_with_k3s(given: &str) {
    let scene = Scene::new();
    files::write("/etc/rancher/k3s/config.yaml", format!("data-dir: {NAMED_DATA_DIR}\n"));
    let named = K3s::install(NAMED_DATA_DIR, &scene.release("a", &NAMES));
    let old = named.stable_dir();
    let run = |args: &[&str]| -> Output {
        match given {
            "no_directory" => Command::new(Shim.path()).args(args).run(),
            _ => old.try_run(args),
        }
    };
    let served = |k3s: &K3s, verb, name, pod: &str| {
        label(k3s.stable_dir().caller().command(name, verb, &scene.pod(pod)).run_with(REQUEST))
    };
    start(&named, &named);
    write_plugin(old.path().join("multus"), "multus@1");
    old.install(scene.source("fix@1", &["portmap"]), "fix@1");
    write_plugin(old.path().join("whereabouts"), "not yet adopted");
    assert_eq!(served(&named, "ADD", "bridge", "early"), "k3s@a");

    let default = K3s::install(DEFAULT_DATA_DIR, &scene.release("b", &NAMES));
    start(&default, &named);
    let doctor = run(&["doctor"]);
    assert!(doctor.says("k3s now runs from another data dir"), "{doctor:?}");
    assert!(doctor.says("`cni-shim heal`") && !doctor.says("not-installed"), "{doctor:?}");
    run(&["heal"]).ok();
    let names = ["bridge", "portmap", "multus", "whereabouts"];
    let labels = names.map(|name| served(&default, "ADD", name, "late"));
    assert_eq!(labels, ["k3s@b", "fix@1", "multus@1", "not yet adopted"]);
    assert_eq!(served(&default, "DEL", "bridge", "early"), "k3s@a");
    assert!(!run(&["doctor"]).says("another data dir"));

    // The next upgrade is unpacked where it belongs.
    default.stable_dir().install(scene.source("fix@2", &["portmap"]), "fix@2");
    named.upgrade(&scene.release("c", &NAMES)).unwrap();
    start(&named, &named);
    run(&["heal"]).ok();
    assert_eq!(NAMES.map(|name| served(&named, "ADD", name, "last")), ["k3s@c", "fix@2"]);
    assert_eq!(served(&named, "DEL", "bridge", "late"), "k3s@b");
}
