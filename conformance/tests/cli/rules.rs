//! An upgrade takes nothing away; a name has one owner; nothing is replaced unkept; and only
//! plugins are executed.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use cni_shim_lab::Component::Multicall;
use cni_shim_lab::{Test, files, sh};

use crate::support::{Sandbox, assert_has, plugin, truncate};

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(a_name_that_an_upgrade_lacks_stays_until_it_is_removed),
        Test::new(the_last_bundle_to_claim_a_name_owns_it),
        Test::new(the_first_change_keeps_what_was_there),
        Test::new(a_file_that_is_no_plugin_is_set_aside),
        Test::new(a_bare_install_undoes_nothing),
        Test::new(removing_a_plugin_again_takes_no_bundle),
        Test::new(the_rest_of_a_source_joins_its_part),
        Test::new(uninstall_leaves_no_broken_name),
        Test::new(a_lost_bundle_manifest_is_made_anew),
        Test::new(a_bare_install_can_be_repeated_and_can_require_plugins),
        Test::new(a_name_that_is_asked_for_keeps_its_suffix),
    ];
    let sources = ["directory", "archive", "stable-directory"];
    tests.extend(
        sources.map(|source| Test::case(only_plugins_are_executed, source).needs([Multicall])),
    );
    tests
}

fn a_name_that_an_upgrade_lacks_stays_until_it_is_removed() {
    let sandbox = Sandbox::with(&["bridge", "flannel"]);
    sandbox.upgrade("2", &["bridge"]);
    sandbox.upgrade("3", &["bridge"]);
    sandbox.run(["prune", "--keep", "0"]);
    assert_eq!([sandbox.serves("bridge"), sandbox.serves("flannel")], ["3", "1"]);
    let plugins = &sandbox.json(["status"])["plugins"];
    assert_eq!([&plugins[0]["carried"], &plugins[1]["carried"]], [false, true]);

    sandbox.run(["remove", "flannel"]);
    assert_eq!(sandbox.table(), "bridge=core@3");
    assert!(!sandbox.entry("flannel").exists());
    sandbox.run(["rollback"]);
    assert_eq!(sandbox.serves("flannel"), "1");
}

fn the_last_bundle_to_claim_a_name_owns_it() {
    let sandbox = Sandbox::with(&["bridge", "portmap"]);
    sandbox.install(sandbox.source("patched", "p", &["bridge", "vlan"]), "patched@1");
    assert_eq!(sandbox.table(), "bridge=patched@1 portmap=core@1 vlan=patched@1");
    let next = sandbox.source("next", "2", &["bridge", "portmap"]);
    sandbox.run(["install", &next, "--as", "core@2", "--only", "portmap"]);
    sandbox.run(["sync"]);
    assert_eq!(sandbox.table(), "bridge=patched@1 portmap=core@2 vlan=patched@1");
    sandbox.run(["use", "core@1", "--only", "bridge"]);
    assert_eq!(sandbox.table(), "bridge=core@1 portmap=core@2 vlan=patched@1");
    sandbox.run(["remove", "patched"]);
    assert_eq!(sandbox.table(), "bridge=core@1 portmap=core@2");
}

fn the_first_change_keeps_what_was_there() {
    let sandbox = Sandbox::new();
    let names = ["bridge", "host-local", "loopback", "portmap", "ptp", "vlan"];
    sandbox.source("stable", "file", &["bridge", "unknown"]);
    let elsewhere = sandbox.source("elsewhere", "linked", &["host-local", "portmap"]);
    symlink(format!("{elsewhere}/host-local"), sandbox.entry("host-local")).unwrap();
    fs::hard_link(format!("{elsewhere}/portmap"), sandbox.entry("portmap")).unwrap();
    symlink("bridge", sandbox.entry("loopback")).unwrap();
    symlink("/gone", sandbox.entry("ptp")).unwrap();
    symlink("vlan", sandbox.entry("vlan")).unwrap();
    let inode = |name| sandbox.entry(name).metadata().unwrap().ino();
    let (inodes, linked) = (["", "unknown"].map(inode), sh(format!("cat {elsewhere}/*")));

    sandbox.upgrade("2", &names);
    assert_eq!(names.map(|name| sandbox.serves(name)), ["2"; 6]);
    assert!(names.iter().all(|name| !sandbox.entry(name).is_symlink()));
    assert_eq!((["", "unknown"].map(inode), sh(format!("cat {elsewhere}/*"))), (inodes, linked));

    fs::remove_dir_all(elsewhere).unwrap();
    assert_eq!(sandbox.json(["rollback"])["generation"], 1);
    let kept: Vec<_> = names[..4].iter().map(|name| sandbox.serves(name)).collect();
    assert_eq!(kept, ["file", "linked", "file", "linked"]);
}

fn a_file_that_is_no_plugin_is_set_aside() {
    let sandbox = Sandbox::new();
    sandbox.program("stable/bridge", "half a download");
    sandbox.upgrade("1", &["bridge"]);
    assert_eq!(sandbox.serves("bridge"), "1");
    assert_eq!(
        sh(format!("cat {}/bridge.*", sandbox.in_store("displaced").display())),
        "half a download"
    );

    sandbox.file("stable/vlan/notes", "mine");
    sandbox.refuses(["install", &sandbox.program("vlan", plugin("1"))], "is a directory");
}

fn a_bare_install_undoes_nothing() {
    let sandbox = Sandbox::with(&["bridge", "portmap"]);
    sandbox.install(sandbox.program("portmap", plugin("mine")), "mine@1");
    sandbox.upgrade("2", &["bridge"]);
    sandbox.run(["rollback"]);
    sandbox.source("stable", "foreign", &["vlan"]);
    assert_eq!(sandbox.json(["install"])["changed"], false);
    assert_eq!(sandbox.table(), "bridge=core@1 portmap=mine@1");
}

fn only_plugins_are_executed(kind: &str) {
    let sandbox = Sandbox::new();
    let dir = if kind == "stable-directory" { "stable" } else { "source" };
    fs::create_dir(sandbox.at("ran")).unwrap();
    let telltale =
        plugin("1").replacen('\n', &format!("\n: >{}/${{0##*/}}\n", sandbox.at("ran")), 1);
    for name in ["bridge", "bridge.tmp", "configured", "reboot"] {
        sandbox.compiled(&format!("{dir}/{name}"), &telltale);
    }
    sandbox.file("net.d/10.conf", r#"{"cniVersion":"1.0.0","name":"n","type":"configured"}"#);
    sh(format!("cd {} && tar -cf source.tar {dir}", sandbox.at("")));
    let source = match kind {
        "directory" => Some(sandbox.at("source")),
        "archive" => Some(sandbox.at("source.tar")),
        _ => None,
    };
    let install = |options: &[&str]| {
        let args = ["install", "--dry-run", "--conf-dir", &sandbox.at("net.d")].map(String::from);
        let all =
            args.into_iter().chain(source.clone()).chain(options.iter().map(|it| it.to_string()));
        (sandbox.run(all).stdout, files::names(sandbox.at("ran")))
    };
    assert_eq!(install(&["--only", "bridge"]).1, ["bridge"]);
    let (said, ran) = install(&[]);
    assert_eq!(ran, ["bridge", "configured"]);
    assert_has(&said, &["reboot: it is not a known plugin"]);
    assert_eq!(install(&["--all"]).1, ["bridge", "configured", "reboot"]);
}

fn removing_a_plugin_again_takes_no_bundle() {
    let sandbox = Sandbox::new();
    sandbox.install(sandbox.source("one", "1", &["multus", "multus-shim"]), "multus@1");
    let next = sandbox.source("two", "2", &["multus"]);
    sandbox.run(["install", &next, "--as", "multus@2", "--no-activate"]);
    sandbox.run(["remove", "multus"]);
    sandbox.unchanged_by(|| sandbox.run(["remove", "multus"]));

    sandbox.upgrade("1", &["bridge"]);
    let again = sandbox.unchanged_by(|| sandbox.run(["remove", "multus"]));
    assert_has(&again.stdout, &["`cni-shim remove multus@2`"]);
    sandbox.run(["use", "multus@2"]);
    assert_eq!(sandbox.table(), "bridge=core@1 multus=multus@2 multus-shim=multus@1");
}

fn the_rest_of_a_source_joins_its_part() {
    let sandbox = Sandbox::with(&["bridge", "portmap"]);
    let next = sandbox.source("next", "2", &["bridge", "portmap"]);
    sandbox.run(["install", &next, "--as", "core@2", "--only", "bridge", "--no-activate"]);
    assert!(!sandbox.run(["use", "core@2"]).says("lacks"));
    sandbox.install(&next, "core@2");
    assert_eq!(sandbox.table(), "bridge=core@2 portmap=core@2");

    sandbox.source("next", "2", &["vlan"]);
    sandbox.refuses(["install", &next, "--as", "core@2"], "different content");
}

fn uninstall_leaves_no_broken_name() {
    let sandbox = Sandbox::with(&["bridge", "portmap"]);
    sandbox.program("stable/bridge", "half a download");
    sandbox.refuses(["uninstall"], "bridge would stay a broken file");
    sandbox.run(["sync"]);

    fs::remove_file(sandbox.entry("portmap")).unwrap();
    symlink("/gone", sandbox.entry("portmap")).unwrap();
    sandbox.run(["uninstall"]);
    assert_eq!([sandbox.serves("bridge"), sandbox.serves("portmap")], ["1", "1"]);
}

fn a_lost_bundle_manifest_is_made_anew() {
    let sandbox = Sandbox::with(&["bridge", "portmap"]);
    truncate(sandbox.in_store("bundles/core@1/manifest.json"), 0);
    assert!(sandbox.try_run(["doctor"]).says("the manifest of core@1 is damaged"));
    assert!(sandbox.run(["sync"]).says("Repaired the manifest of core@1"));

    sandbox.upgrade("2", &["bridge"]);
    sandbox.upgrade("3", &["bridge"]);
    assert!(sandbox.run(["prune", "--keep", "0"]).says("1 build"));
    assert_eq!(sandbox.serves("portmap"), "1");

    let waiting = sandbox.source("waiting", "4", &["bridge"]);
    sandbox.run(["install", &waiting, "--as", "core@4", "--no-activate"]);
    truncate(sandbox.in_store("bundles/core@4/manifest.json"), 0);
    sandbox.run(["remove", "core@4"]);
    assert!(!sandbox.try_run(["doctor"]).says("damaged"));
}

fn a_bare_install_can_be_repeated_and_can_require_plugins() {
    let sandbox = Sandbox::new();
    sandbox.refuses(["install", "--require-plugins"], "no plugins yet");
    sandbox.source("stable", "1", &["bridge", "mine"]);
    sandbox.run(["install", "--require-plugins", "--only", "bridge"]);
    for flag in ["--only=bridge", "--all", "--require-plugins"] {
        sandbox.unchanged_by(|| sandbox.run(["install", flag]));
    }
    sandbox.refuses(["install", "--only", "mine"], "cni-shim adopt");
}

fn a_name_that_is_asked_for_keeps_its_suffix() {
    let sandbox = Sandbox::new();
    let file = sandbox.program("acme-v2", plugin("1"));
    sandbox.run(["install", &file, "--as", "acme@2", "--only", "acme-v2"]);
    assert_eq!(sandbox.table(), "acme-v2=acme@2");
}
