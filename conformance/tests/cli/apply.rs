//! `apply`: a node follows a declaration, and what `history` says of it.

use std::fs;

use cni_shim_lab::k3s::Release;
use cni_shim_lab::{Component, K3s, Output, Run, Test, files, sh};
use serde_json::json;

use crate::support::{Sandbox, assert_has, plugin, truncate};

const FIX: &str = "[{source: fix, only: [portmap], as: fix@1}]";

pub fn tests() -> Vec<Test> {
    vec![
        Test::new(the_file_is_one_switch_and_a_later_item_wins),
        Test::new(a_dry_run_tells_whether_a_change_is_due),
        Test::new(a_fault_is_refused_with_its_line),
        Test::new(a_plugin_that_others_keep_up_to_date_is_refused),
        Test::new(a_file_as_windows_saves_it_is_the_same_declaration),
        Test::new(an_installers_file_is_kept_and_never_adopted),
        Test::new(a_name_that_leaves_goes_back),
        Test::new(a_name_that_leaves_gets_the_present_k3s).needs([Component::Multicall]),
        Test::new(a_command_on_the_node_holds_until_the_declaration_changes),
        Test::new(undoing_a_removal_holds_too),
        Test::new(the_nodes_networks_do_not_change_what_is_declared),
        Test::new(a_dropped_build_that_others_bring_back_is_no_hold),
        Test::new(a_name_that_leaves_gets_its_installers_file),
        Test::new(an_add_on_that_was_declared_and_rolled_back_settles),
        Test::new(it_restores_a_damaged_build),
        Test::new(an_empty_list_can_wait_for_plugins).needs([Component::Multicall]),
        Test::new(history_gives_the_digest_and_the_user_and_says_when_it_cuts),
    ]
}

/// bridge and portmap of `core@1`, and beside the declaration the sources `fix` and `more`.
fn node() -> Sandbox {
    let sandbox = Sandbox::with(&["bridge", "portmap"]);
    sandbox.source("fix", "fix", &["bridge", "portmap"]);
    sandbox.source("more", "more", &["portmap", "vlan"]);
    sandbox
}

fn declare(sandbox: &Sandbox, items: &str) -> String {
    sandbox.file("plugins.yaml", format!("plugins: {items}\n"))
}

#[track_caller]
fn apply(sandbox: &Sandbox, items: &str) -> Output {
    sandbox.run(["apply", &declare(sandbox, items)])
}

fn the_file_is_one_switch_and_a_later_item_wins() {
    let sandbox = node();
    let file = declare(&sandbox, "[{source: fix, as: fix@1}, {source: more, as: more@1}]");
    let switches = sandbox.json(["apply", &file])["switches"].clone();
    assert_eq!(switches.as_array().unwrap().len(), 1, "{switches}");
    assert_eq!(sandbox.table(), "bridge=fix@1 portmap=more@1 vlan=more@1");
    assert_eq!(sandbox.serves("portmap"), "more");
    assert!(sandbox.unchanged_by(|| sandbox.run(["apply", &file])).says("Nothing to do"));

    sandbox.run(["rollback"]);
    assert_eq!(sandbox.table(), "bridge=core@1 portmap=core@1");
}

fn a_dry_run_tells_whether_a_change_is_due() {
    let sandbox = node();
    let file = declare(&sandbox, FIX);
    let check = || sandbox.try_run(["apply", &file, "--dry-run", "--exit-code"]).status.code();
    assert_eq!(sandbox.unchanged_by(check), Some(3));
    sandbox.run(["apply", &file]);
    assert_eq!(check(), Some(0));
    files::write_program(sandbox.entry("portmap"), plugin("installer"));
    assert_eq!(sandbox.unchanged_by(check), Some(3));
    sandbox.run(["apply", &file]);
    sandbox.run(["rollback"]);
    assert_eq!(check(), Some(0));
}

fn a_fault_is_refused_with_its_line() {
    let sandbox = node();
    sandbox.program("broken/vlan", "#!/bin/sh\nexit 1\n");
    sh(format!("cd {:?}; tar -czf fix.tgz fix", sandbox.at("")));
    let hash = "ab".repeat(32);
    for (item, said) in [
        ("source: fix\n  onyl: [a]", "line 4: unknown field `onyl`"),
        ("as: a@1\n  source: absent", "line 4: cannot read "),
        (&format!("source: fix.tgz\n  sha256: {hash}"), "line 4: checksum mismatch"),
        (&format!("source: fix/bridge\n  sha256: {hash}"), "line 4: checksum mismatch"),
        ("source: fix.tgz\n  sha256: abc", "line 4: "),
        ("source: fix.tgz\n  sha256: ''", "line 4: "),
        ("source: broken", "line 3: refused plugin vlan"),
        ("source: fix\n  only: [vlan]", "line 3: "),
        ("source: fix\n  as: core@1", "line 3: core@1 already names different content"),
    ] {
        let file = sandbox.file("plugins.yaml", format!("plugins:\n- source: more\n- {item}\n"));
        sandbox.refuses(["apply", &file], &format!("{file}, {said}"));
    }
    sandbox.refuses(["apply", &sandbox.file("plugins.yaml", "\n")], "write `plugins: []`");
    sandbox.refuses(["apply", &sandbox.at("absent.yaml")], "cannot read the declaration");
}

fn a_plugin_that_others_keep_up_to_date_is_refused() {
    let sandbox = node();
    sandbox.source("all", "all", &["bridge", "cilium-cni", "dhcp", "istio-cni"]);
    for (items, said) in [
        ("[{source: all/cilium-cni}]", "its daemon (cilium-agent)"),
        ("[{source: all/istio-cni}]", "its installer watches it"),
        ("[{source: all/dhcp}]", "dhcp cannot be declared"),
        ("[{source: all, only: [bridge, dhcp]}]", "dhcp cannot be declared"),
        ("[{source: all}]", "line 1: cilium-cni cannot be declared"),
    ] {
        sandbox.refuses(["apply", &declare(&sandbox, items)], said);
    }
    sandbox.source("reference", "2", &["bridge", "dhcp"]);
    assert!(apply(&sandbox, "[{source: reference, as: core@2}]").says("Skipped dhcp"));
    assert_eq!(sandbox.table(), "bridge=core@2 portmap=core@1");
}

fn a_file_as_windows_saves_it_is_the_same_declaration() {
    let sandbox = node();
    apply(&sandbox, FIX);
    let text =
        "\u{feff}# CVE\r\nplugins:\r\n- as: fix@1\r\n  source: ./fix/ \r\n  only: portmap\r\n";
    for bytes in [text.into(), Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))] {
        let file = sandbox.file("saved.yaml", bytes);
        assert_eq!(sandbox.json(["apply", &file])["changed"], false);
    }
    let mut piped = sandbox.command(["apply", "-"]);
    assert!(piped.current_dir(sandbox.at("")).run_with(text).ok().says("Nothing to do"));
}

fn an_installers_file_is_kept_and_never_adopted() {
    let sandbox = node();
    apply(&sandbox, FIX);
    let file = declare(&sandbox, FIX);
    for command in [&["install"][..], &["sync"], &["prune"], &["apply", &file]] {
        files::write_program(sandbox.entry("portmap"), plugin("old"));
        assert!(sandbox.run(["status"]).says("puts the entry back"));
        sandbox.refuses(["adopt", "portmap"], "portmap is declared");
        sandbox.run(command);
        assert_eq!(sandbox.serves("portmap"), "fix", "{command:?}");
        assert_eq!(sandbox.json(["status"])["generation"], 2);
    }
    sandbox.file("stable/portmap", "");
    sandbox.run(["prune", "--keep=0"]);
    assert_eq!(sandbox.serves("portmap"), "fix");

    let bundles = sandbox.json(["list"])["bundles"].as_array().unwrap().clone();
    let kept = bundles.iter().find(|bundle| bundle["name"] == "portmap").unwrap();
    sandbox.run(["use", kept["id"].as_str().unwrap()]);
    assert_eq!(sandbox.serves("portmap"), "old");
}

fn a_name_that_leaves_goes_back() {
    let sandbox = node();
    sandbox.upgrade("2", &["bridge", "portmap"]);
    files::write_program(sandbox.entry("multus"), plugin("foreign"));
    sandbox.source("fix", "fix", &["multus"]);
    apply(&sandbox, "[{source: fix}]");
    apply(&sandbox, "[{source: fix}, {source: more}]");
    sandbox.run(["prune", "--keep=0"]);

    apply(&sandbox, "[]");
    let served = ["bridge", "multus", "portmap"].map(|name| sandbox.serves(name));
    assert_eq!(served, ["2", "foreign", "2"]);
    assert!(!sandbox.table().contains("vlan"));
    files::write_program(sandbox.entry("portmap"), plugin("installer"));
    sandbox.run(["sync"]);
    assert_eq!(sandbox.serves("portmap"), "installer", "it is no longer pinned");
}

fn a_name_that_leaves_gets_the_present_k3s() {
    let sandbox = node();
    let release = |name: &str| {
        let program = sandbox.program(&format!("programs/{name}"), plugin(name));
        Release::empty(name).with("portmap", program.into())
    };
    let k3s = K3s::install(sandbox.at("k3s"), &release("old"));
    let stable = k3s.stable_dir();
    let owner = || stable.json(["status"])["plugins"][0]["bundle"].as_str().unwrap().to_owned();
    // With this label, the name would follow k3s if it were not pinned.
    let file = declare(&sandbox, "[{source: fix/portmap, as: k3s@fixed}]");
    stable.run(["apply", &file]);

    let new = release("new");
    k3s.upgrade(&new).unwrap();
    stable.run(["apply", &file]);
    stable.run(["prune", "--keep=0"]);
    assert_eq!(owner(), "k3s@fixed");
    stable.run(["apply", &declare(&sandbox, "[]")]);
    assert_eq!(owner(), format!("k3s@{}", &new.hash()[..7]));
}

fn a_command_on_the_node_holds_until_the_declaration_changes() {
    let sandbox = node();
    let held = || sandbox.json(["status"])["declaration"]["held"].clone();
    for command in ["rollback", "use core@1"] {
        apply(&sandbox, FIX);
        sandbox.run(command.split(' '));
        sandbox.run(["prune", "--keep=0"]);
        assert!(apply(&sandbox, &format!("{FIX} # again")).says("this node is held"));
        assert_eq!((sandbox.serves("portmap"), held()), ("1".into(), json!(["portmap"])));
        assert_has(&sandbox.run(["status"]).stdout, &["held until", "portmap (declared: fix@1)"]);
        assert!(sandbox.try_run(["doctor", "--prometheus"]).says("\ncni_shim_held 1\n"));

        sandbox.run(["use", "fix@1"]);
        assert_eq!(held(), json!([]));
        sandbox.run(["use", "core@1"]);
        apply(&sandbox, "[{source: more}]");
        assert_eq!((sandbox.serves("portmap"), held()), ("more".into(), json!([])));
    }
    // The same file, with a new build in its source.
    sandbox.run(["use", "core@1"]);
    sandbox.source("more", "newer", &["portmap"]);
    apply(&sandbox, "[{source: more}]");
    assert_eq!(sandbox.serves("portmap"), "newer");
}

fn the_nodes_networks_do_not_change_what_is_declared() {
    let sandbox = node();
    sandbox.source("more", "more", &["mine"]);
    let file = declare(&sandbox, "[{source: more}]");
    assert!(sandbox.run(["apply", &file]).says("mine: it is not a known plugin"));
    sandbox.run(["rollback"]);

    let network = json!({"cniVersion": "1.0.0", "name": "own", "plugins": [{"type": "mine"}]});
    sandbox.file("net.d/10-own.conflist", network.to_string());
    let conf_dir = format!("--conf-dir={}", sandbox.at("net.d"));
    assert!(sandbox.run(["apply", &file, &conf_dir]).says("this node is held"));
    assert_eq!(sandbox.serves("portmap"), "1");
}

fn undoing_a_removal_holds_too() {
    let sandbox = node();
    apply(&sandbox, FIX);
    apply(&sandbox, "[]");
    sandbox.run(["rollback"]);
    assert!(apply(&sandbox, "[]").says("this node is held"));
    assert_eq!(sandbox.serves("portmap"), "fix");
    apply(&sandbox, "[{source: more, only: [vlan]}]");
    assert_eq!(sandbox.serves("portmap"), "1");
}

fn a_dropped_build_that_others_bring_back_is_no_hold() {
    for command in ["sync", "install fix --only portmap"] {
        let sandbox = node();
        apply(&sandbox, FIX);
        apply(&sandbox, "[]");
        if command == "sync" {
            files::copy_program(sandbox.at("fix/portmap"), sandbox.entry("portmap"));
        }
        sandbox.command(command.split(' ')).current_dir(sandbox.at("")).run().ok();
        assert!(!apply(&sandbox, "[]").says("held"));
        apply(&sandbox, "[{source: more, only: [vlan]}]");
        assert_eq!(sandbox.serves("portmap"), "fix");
    }
}

fn a_name_that_leaves_gets_its_installers_file() {
    let sandbox = node();
    apply(&sandbox, "[{source: more}]");
    for tag in ["first", "second"] {
        files::write_program(sandbox.entry("vlan"), plugin(tag));
        files::write_program(sandbox.entry("portmap"), plugin(tag));
        sandbox.run(["sync"]);
    }
    apply(&sandbox, "[]");
    assert_eq!(["vlan", "portmap"].map(|name| sandbox.serves(name)), ["second"; 2]);
}

fn an_add_on_that_was_declared_and_rolled_back_settles() {
    let sandbox = node();
    sandbox.source("addon", "declared", &["multus"]);
    apply(&sandbox, "[{source: addon}]");
    sandbox.compiled("stable/multus", plugin("installer"));
    sandbox.run(["sync"]);
    sandbox.run(["rollback", "1"]);
    sandbox.compiled("stable/multus", plugin("installer"));
    apply(&sandbox, "[]");
    sandbox.run(["apply", &declare(&sandbox, "[]"), "--dry-run", "--exit-code"]);
    assert_eq!(sandbox.serves("multus"), "installer");
}

fn it_restores_a_damaged_build() {
    let sandbox = node();
    apply(&sandbox, FIX);
    truncate(sandbox.which("portmap"), 10);
    fs::rename(sandbox.at("fix"), sandbox.at("moved")).unwrap();
    assert!(apply(&sandbox, &FIX.replace("source: fix", "source: moved")).says("Repaired portmap"));
    assert_eq!(sandbox.serves("portmap"), "fix");
}

fn an_empty_list_can_wait_for_plugins() {
    let sandbox = Sandbox::new();
    let file = declare(&sandbox, "[]");
    assert_eq!(sandbox.json(["apply", &file])["changed"], false);
    sandbox.try_run(["apply", &file, "--require-plugins"]).fails_with("has no plugins yet");
    sandbox.compiled("stable/bridge", plugin("provider"));
    sandbox.run(["apply", &file, "--require-plugins"]);
    assert!(sandbox.table().starts_with("bridge="));
}

fn history_gives_the_digest_and_the_user_and_says_when_it_cuts() {
    let sandbox = node();
    let script = format!("cd {:?}; tar -czf fix.tgz fix; sha256sum fix.tgz", sandbox.at(""));
    let digest = &sh(script)[..64];
    let mut apply =
        sandbox.command(["apply", &declare(&sandbox, "[{source: fix.tgz, as: fix@1}]")]);
    apply.env("SUDO_USER", "ada").env_remove("KUBERNETES_SERVICE_HOST").run().ok();

    let changes = sandbox.json(["history"])["changes"].clone();
    assert_eq!(changes[1]["user"], "ada");
    assert_eq!(changes[1]["sources"], json!({"fix@1": digest}));
    let listed = sh(format!("cd {:?}; sha256sum * | sha256sum", sandbox.at("sources/1")));
    assert_eq!(changes[0]["sources"], json!({"core@1": listed[..64]}));
    let text = sandbox.run(["history"]);
    assert!(text.says("ada") && text.says(&digest[..7]) && !text.says("the last"), "{text:?}");

    for number in ["1", "2"].repeat(5) {
        sandbox.run(["rollback", number]);
    }
    assert!(sandbox.run(["history"]).says("These are the last 10 changes; --json shows 12\n"));
}
