//! Taking k3s's directory over, and handing it back.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};

use cni_shim_lab::Component::Program;
use cni_shim_lab::{StableDir, Test, files, under_load, wait_for};
use serde_json::json;

use crate::support::{NAMES, Scene, write_plugin};

pub fn tests() -> Vec<Test> {
    vec![
        Test::new(overrides_and_stranded_add_ons_come_under_the_table),
        Test::new(links_between_plugins_are_taken_over),
        Test::new(a_link_into_or_out_of_k3s_is_refused),
        Test::new(uninstall_gives_k3s_its_links_where_it_can),
        Test::new(uninstall_leaves_a_file_where_the_release_is_gone),
        Test::new(uninstall_leaves_a_file_for_a_name_that_k3s_dropped),
        Test::new(uninstall_links_a_name_that_only_the_newer_release_has),
        Test::new(uninstall_keeps_what_an_installer_wrote),
        Test::new(generation_one_is_what_the_links_lead_to),
        Test::new(a_call_that_has_started_an_entry_outlives_uninstall).needs([Program("strace")]),
        Test::new(soak_no_call_fails_through_installs_and_uninstalls),
        Test::new(install_rescues_an_add_on_on_a_managed_node),
    ]
}

fn overrides_and_stranded_add_ons_come_under_the_table() {
    let scene = Scene::bare_k3s();
    let (previous, current) = ("previous/bin", "current/bin");
    let release = scene.upgrade_k3s("b");
    let strand = |bin, name| write_plugin(scene.k3s().data().join(bin).join(name), bin);
    for name in ["multus", "whereabouts", "macvlan"] {
        strand(previous, name);
    }
    strand(current, "multus");
    strand(current, "unheard-of");
    write_plugin(scene.top("macvlan"), "stable");
    write_plugin(scene.top("portmap"), "override");
    write_plugin(scene.top("helper"), "helper");

    let output = scene.run(["install"]);
    assert!(output.says("whereabouts stranded") && output.says("Skipped helper"), "{output:?}");
    assert_eq!(scene.generations(), [1]);
    assert!(scene.status_of("plugins", "bridge")["bundle"] == format!("k3s@{:.7}", release.hash()));
    assert_eq!(fs::read_link(scene.top("cni")).unwrap(), scene.k3s().bin(&release).join("cni"));
    assert!(files::same_content(scene.top("helper"), scene.program("helper")));
    assert!(!scene.top("unheard-of").exists());

    scene.upgrade_k3s("c");
    for old in [scene.release("a", &NAMES), release] {
        fs::remove_dir_all(scene.k3s().bin(&old)).unwrap();
    }
    scene.assert_follows("k3s@c");
    for (name, label) in [
        ("multus", current),
        ("whereabouts", previous),
        ("macvlan", "stable"),
        ("portmap", "override"),
    ] {
        assert_eq!(scene.status_of("plugins", name)["entry"], "ok");
        scene.assert_serving(&[name], label);
    }
    scene.k3s().assert_only_plugins_ran();
}

fn links_between_plugins_are_taken_over() {
    let scene = Scene::new();
    write_plugin(scene.top("calico"), "calico@1");
    symlink("calico", scene.top("calico-ipam")).unwrap();
    symlink(scene.program("elsewhere"), scene.top("bridge")).unwrap();
    scene.run(["install"]);
    let origins =
        ["bridge", "calico-ipam"].map(|it| scene.status_of("plugins", it)["origin"].take());
    assert_eq!(origins, ["link", "installer"]);

    fs::remove_file(scene.program("elsewhere")).unwrap();
    scene.put("calico@2", &["calico"]);
    scene.assert_serving(&["bridge"], "elsewhere");
    scene.assert_serving(&["calico-ipam"], "calico@1");
}

fn uninstall_gives_k3s_its_links_where_it_can() {
    let scene = Scene::with_k3s();
    scene.put("mine@1", &["portmap", "multus"]);
    // Not yet followed, so `bridge` still stands for the release before.
    scene.upgrade_k3s("b");

    let outcome = scene.json(["uninstall"]);
    assert_eq!(outcome["links"], json!(["bridge"]));
    assert!(
        outcome["warnings"].to_string().contains("bridge will lead to an earlier"),
        "{outcome}"
    );
    assert_eq!(outcome["files"], json!(["multus", "portmap"]));
    assert_eq!(outcome["not_updated_by_k3s"], json!(["portmap"]));
    assert_eq!(files::names(scene.path()), ["bridge", "cni", "multus", "portmap"]);
    scene.assert_serving(&["bridge"], "k3s@a");
    assert_eq!(scene.json(["uninstall"])["changed"], false);

    scene.upgrade_k3s("c");
    scene.assert_serving(&["bridge"], "k3s@c");
    scene.assert_serving(&["portmap", "multus"], "mine@1");
}

fn uninstall_leaves_a_file_where_the_release_is_gone() {
    let scene = Scene::with_k3s();
    scene.upgrade_k3s("b");
    scene.assert_follows("k3s@b");
    scene.run(["rollback"]);
    fs::remove_dir_all(scene.k3s().bin(&scene.release("a", &NAMES))).unwrap();

    assert_eq!(scene.json(["uninstall"])["not_updated_by_k3s"], json!(NAMES));
    scene.assert_serving(&NAMES, "k3s@a");
}

fn uninstall_keeps_what_an_installer_wrote() {
    let scene = Scene::with(&["core@1"]);
    write_plugin(scene.top("bridge"), "installer@1");
    fs::remove_file(scene.top("portmap")).unwrap();
    scene.run(["uninstall"]);
    scene.assert_serving(&["bridge"], "installer@1");
    scene.assert_serving(&["portmap"], "core@1");
}

fn a_link_into_or_out_of_k3s_is_refused() {
    let scene = Scene::bare_k3s();
    symlink(scene.k3s().data().join("current/bin"), scene.at("link")).unwrap();
    StableDir::new(scene.at("link")).try_run(["install"]).fails_with("one release of k3s");

    fs::rename(scene.path(), scene.at("moved")).unwrap();
    symlink(scene.at("moved"), scene.path()).unwrap();
    scene.try_run(["install"]).fails_with("cannot be followed from there");
    assert_eq!(files::names(scene.path()), ["bridge", "cni", "portmap"]);
}

fn uninstall_leaves_a_file_for_a_name_that_k3s_dropped() {
    let scene = Scene::with_k3s();
    scene.k3s().upgrade(&scene.release("b", &["bridge"])).unwrap();
    scene.assert_follows("k3s@b");
    assert_eq!(scene.json(["uninstall"])["files"], json!(["portmap"]));
    scene.assert_serving(&["portmap"], "k3s@a");
}

fn uninstall_links_a_name_that_only_the_newer_release_has() {
    let scene = Scene::with_k3s();
    let older = scene.status_of("plugins", "bridge")["bundle"].as_str().unwrap().to_owned();
    scene.k3s().upgrade(&scene.release("b", &["bridge", "portmap", "tuning"])).unwrap();
    scene.assert_follows("k3s@b");
    scene.run(["use", &older]);
    assert_eq!(scene.json(["uninstall"])["links"], json!(["bridge", "portmap", "tuning"]));
}

fn generation_one_is_what_the_links_lead_to() {
    let scene = Scene::with_k3s();
    scene.upgrade_k3s("b");
    scene.assert_follows("k3s@b");
    scene.run(["rollback"]);
    scene.run(["uninstall"]);

    assert!(scene.run(["install"]).says("lead to the earlier release"));
    scene.assert_follows("k3s@a");
    scene.upgrade_k3s("c");
    scene.assert_follows("k3s@c");
    scene.run(["rollback", "1"]);
    scene.assert_serving(&NAMES, "k3s@a");
}

fn a_call_that_has_started_an_entry_outlives_uninstall() {
    let scene = Scene::with_k3s();
    scene.put("mine@1", &["portmap"]);
    // Each entry is stopped as soon as it has started. One name becomes a link, and one a file.
    let calls = NAMES.map(|name| {
        let (log, mut strace) = (scene.at(format!("{name}.log")), Command::new("strace"));
        strace
            .args(["-qq", "--trace=execve", "--inject=execve:signal=STOP:when=1", "-P"])
            .arg(scene.top(name));
        strace.arg("-o").arg(&log).arg("env").arg(scene.top(name)).env("CNI_COMMAND", "CHECK");
        let child = strace.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
        wait_for("the entry", || {
            fs::read_to_string(&log).is_ok_and(|it| it.contains("stopped by"))
        });
        child
    });
    scene.run(["uninstall"]);
    let served = calls.map(|strace| {
        cni_shim_lab::sh(format!("kill -CONT $(cat /proc/{0}/task/{0}/children)", strace.id()));
        String::from_utf8(strace.wait_with_output().unwrap().stdout).unwrap()
    });
    assert_eq!(served, ["k3s@a\n", "mine@1\n"]);
}

fn soak_no_call_fails_through_installs_and_uninstalls() {
    let scene = Scene::bare_k3s();
    let rounds = if std::env::var_os("LAB_SOAK").is_some() { 100 } else { 3 };
    under_load(
        4,
        |_| scene.assert_serving(&NAMES, "k3s@a"),
        || {
            for _ in 0..rounds {
                scene.run(["install"]);
                scene.run(["uninstall"]);
            }
        },
    );
}

fn install_rescues_an_add_on_on_a_managed_node() {
    let scene = Scene::with_k3s();
    write_plugin(scene.k3s().data().join("current/bin/multus"), "multus@1");
    assert!(scene.run(["install"]).says("multus stranded in"));
    scene.assert_serving(&["multus"], "multus@1");

    scene.run(["remove", scene.status_of("plugins", "multus")["bundle"].as_str().unwrap()]);
    scene.run(["prune", "--keep", "0"]);
    assert_eq!(scene.json(["install"])["changed"], false);
    scene.k3s().assert_only_plugins_ran();
}
