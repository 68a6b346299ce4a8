//! The trial that a change takes.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use cni_shim_lab::Component::{Plugins11, Plugins19, Shim};
use cni_shim_lab::traffic::{Protocol::Tcp, Server, reach};
use cni_shim_lab::{Daemon, sh, try_sh, wait_for};
use cni_shim_lab::{Netns, Run, StableDir, Test, assert_nothing_left, files, network, under_load};
use serde_json::{Value, json};

use crate::support::*;

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(every_command_that_alters_a_build_takes_a_trial),
        Test::new(the_networks_of_multus_pods_take_the_trial),
        Test::new(a_trial_that_is_killed_refuses),
        Test::new(a_plugin_that_is_not_run_gets_a_warning),
        Test::new(force_and_no_trial_go_on),
        Test::new(a_step_that_both_tables_fail_is_a_warning),
        Test::new(a_plugin_that_fails_now_and_then_is_tried_several_times),
        Test::new(a_failed_check_does_not_refuse_under_containerd),
        Test::new(a_failed_check_refuses_where_the_runtime_may_send_it),
        Test::new(other_changes_and_repairs_take_no_trial),
        Test::new(without_privileges_a_change_says_so_and_goes_on),
    ];
    tests.extend(Fault::OF_RELEASES.map(|fault| Test::case(refuses_while_pods_start, fault)));
    tests.into_iter().map(on_node).collect()
}

fn managed_node() -> StableDir {
    let dir = node(&network::bridge_chain("1.0.0"));
    dir.run(["install"]);
    dir
}

fn install(dir: &StableDir, fault: Fault) -> Command {
    let mut command = dir.command(["install", "--as", "bad@1"]);
    command.arg(fault.write());
    command
}

fn refuses_while_pods_start(fault: Fault) {
    let (dir, config) = (managed_node(), network::bridge_chain("1.0.0"));
    let (plugin, step, words) = fault.symptom();
    let (before, pod) = (dir.which(plugin), Netns::new("pod"));
    let _server = Server::start("pod", &pod, 80);
    let start_a_pod = |_| {
        let added = dir.caller().add(&config, &pod.attachment()).unwrap();
        assert_eq!(reach(&Netns::host(), Tcp, (network::address(&added), 80)).server, "pod");
        dir.caller().del(&config, &pod.attachment(), Some(&added)).unwrap();
    };

    under_load(1, start_a_pod, || {
        let output = install(&dir, fault).arg("--json").run().fails_with(words);
        let place = format!("network cbr0 ({CONFLIST}), step \"{step}\": {plugin}: ");
        assert!(output.stderr.contains(&place) && output.status.code() == Some(1), "{output:?}");
        let report = output.json();
        let steps = tried(&report["trial"], "cbr0")["steps"].as_array().unwrap();
        assert!(
            steps.iter().any(|it| it["step"] == step && it["result"] == "regressed"),
            "{report:#}"
        );
        assert_eq!(report["changed"], false);
    });
    assert_eq!(dir.which(plugin), before);
    assert_nothing_left();
}

fn every_command_that_alters_a_build_takes_a_trial() {
    let dir = managed_node();
    let refuses = |args: &[&str]| {
        for dry_run in [&["--dry-run"][..], &[]] {
            dir.try_run([args, dry_run].concat()).fails_with("bridge: out of cheese");
        }
    };
    let faulty = Fault::AddFails.write();
    refuses(&["install", "--as", "bad@1", faulty.to_str().unwrap()]);
    install(&dir, Fault::AddFails).arg("--no-activate").run().ok();
    refuses(&["use", "bad@1"]);

    dir.run(["use", "bad@1", "--no-trial"]);
    let cure = dir.install(Plugins19.path().join("bridge"), "good@1");
    assert!(cure.says("Trial of cbr0: passed 14 steps"), "{cure:?}");
    refuses(&["rollback"]);

    // Without its entry, the name is served from the runtime's next directory.
    let dirs = format!("bin_dirs = [{BIN_DIR:?}, {:?}]", faulty.parent().unwrap());
    let config = format!("version = 3\n[plugins.'io.containerd.cri.v1.runtime'.cni]\n{dirs}\n");
    files::write("/etc/containerd/config.toml", config);
    let removal = dir.try_run(["remove", "bridge"]);
    assert!(!removal.success() && removal.says("refused"), "{removal:?}");
}

fn the_networks_of_multus_pods_take_the_trial() {
    let multus = json!({"type": "multus", "delegates": [network::bridge_chain("1.0.0")]});
    let dir = node(&json!({"cniVersion": "1.0.0", "name": "multus", "plugins": [multus]}));
    write_plugin(dir.path().join("multus"), "exit 1");
    add_go_plugins(&["macvlan"]);
    dir.run(["install"]);
    write_plugin("/opt/bad/macvlan", "exit 1");
    let install = ["install", "/opt/bad/macvlan", "--as", "bad@1", "--dry-run"];
    dir.run(install);

    let lan = json!({"cniVersion": "1.0.0", "name": "lan", "type": "macvlan"}).to_string();
    let cached = json!({"kind": "cniCacheV1", "config": BASE64_STANDARD.encode(lan)});
    files::write("/var/lib/cni/multus/results/lan-web-net1", cached.to_string());
    dir.try_run(install).fails_with("network lan (/var/lib/cni/multus/results/lan-web-net1)");
    dir.try_run(["remove", "macvlan"]).fails_with("refused");
}

fn a_trial_that_is_killed_refuses() {
    let dir = managed_node();
    write_plugin("/opt/slow/bridge", "exec sleep 777");
    let mut command = dir.command(["install", "/opt/slow/bridge", "--as", "slow@1"]);
    let mut install = Daemon::start(&mut command);
    install.wait_until(|| try_sh("grep -qsaP '^sleep.777' /proc/[0-9]*/cmdline").success());
    // The first process of the only PID namespace below this node's.
    sh(r"kill -KILL $(grep -lsP '^NSpid:\t\d+\t1$' /proc/[0-9]*/status | cut -d/ -f3)");
    wait_for("the change to end", || !install.is_running());
    assert!(install.log().contains("refused, since the trial did not end"), "{}", install.log());
}

fn a_plugin_that_is_not_run_gets_a_warning() {
    let dir = node(&json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "mine"}]}));
    write_plugin(dir.path().join("mine"), "exit 1");
    write_plugin("/opt/next/mine", "exit 2");
    let output = dir.install("/opt/next/mine", "mine@2");
    assert!(output.says("warning: no trial was made of mine in network pods"), "{output:?}");
}

fn force_and_no_trial_go_on() {
    let dir = managed_node();
    let forced = install(&dir, Fault::DelFails).args(["--force", "--json"]).run().ok().json();
    assert!(
        forced["warnings"][0].as_str().unwrap().starts_with("forced: network cbr0"),
        "{forced:#}"
    );
    assert_eq!(tried(&forced["trial"], "cbr0")["changed"], json!(["bridge"]));
    assert!(files::same_content(dir.which("bridge"), Fault::DelFails.write()));

    dir.run(["rollback"]);
    let skipped = dir.json(["use", "bad@1", "--no-trial"]);
    assert_eq!((&skipped["trial"], &skipped["changed"]), (&Value::Null, &json!(true)));
}

fn a_step_that_both_tables_fail_is_a_warning() {
    let dir = managed_node();
    let mut config = network::bridge_chain("1.0.0");
    config["plugins"][0]["mtu"] = "1450".into();
    set_network(&config);
    let output = dir.install(Plugins19.path().join("bridge"), "core@1.9.1");
    assert!(output.stderr.contains("warning: ") && output.says("NetConf.mtu"), "{output:?}");

    // It hides no other step: here only the pod with limits fails under both tables.
    set_network(&network::bridge_chain("1.0.0"));
    let no_limits = r#"config=$(cat); case $config in *IngressRate*) exit 1; esac; echo "$config" | jq .prevResult"#;
    write_plugin("/opt/limits/bandwidth", no_limits);
    dir.run(["install", "/opt/limits/bandwidth", "--as", "limits@1", "--force"]);
    install(&dir, Fault::DelFails).run().fails_with("step \"DEL pod 1\"");

    // Nor does it hide a failure earlier in the chain.
    write_plugin("/opt/limits/bandwidth", "exit 1");
    dir.run(["install", "/opt/limits/bandwidth", "--as", "limits@2", "--force"]);
    install(&dir, Fault::AddFails).run().fails_with("refused, since a trial pod fails");
}

/// Writes a bridge that fails the first ADD of a trial for each `x` in `fates`, and works for each
/// `.` and after the last. A trial can write to no file, so the fates wait in a FIFO.
fn write_flaky_bridge(dir: &str, fates: &str) -> File {
    let (real, fifo) = (Plugins19.path().join("bridge"), format!("{dir}.fates"));
    let body = format!(
        r#"if [ "$CNI_COMMAND $CNI_CONTAINERID" = "ADD cni-shim-trial-1" ]; then
               read fate <{fifo}
               [ $fate = . ] || {{ echo '{{"code": 999, "msg": "bad luck"}}'; exit 1; }}
           fi
           exec {real:?}"#
    );
    write_plugin(format!("{dir}/bridge"), &body);
    sh(format!("mkfifo {fifo}"));
    let mut fifo = File::options().read(true).write(true).open(fifo).unwrap();
    format!("{fates:.<40}").chars().for_each(|fate| writeln!(fifo, "{fate}").unwrap());
    fifo
}

fn a_plugin_that_fails_now_and_then_is_tried_several_times() {
    let dir = managed_node();
    let before = dir.which("bridge");
    let _fates = write_flaky_bridge("/opt/twice", "x...x");
    dir.try_run(["install", "/opt/twice", "--as", "twice@1"])
        .fails_with("refused, since a trial pod fails")
        .fails_with("bridge: bad luck; the trial failed 2 of 5 runs");
    assert_eq!(dir.which("bridge"), before);

    let _fates = write_flaky_bridge("/opt/once", "x");
    dir.run(["install", "/opt/once", "--as", "once@1", "--no-activate"]);
    let output = dir.run(["test", "once@1"]);
    assert!(output.says("failed 1 of 7 runs") && output.says("bad luck"), "{output:?}");

    // It fails once as the candidate, and then once as the active build.
    let _fates = write_flaky_bridge("/opt/again", "x......x");
    let change = dir.json(["install", "/opt/again", "--as", "again@1"]);
    let warning = change["warnings"][0].as_str().unwrap();
    assert!(warning.contains("failed 1 of 7 runs") && warning.contains("bad luck"), "{warning}");
    assert_eq!(tried(&change["trial"], "cbr0")["failed_once"]["step"], "ADD pod 1");
    assert!(files::same_content(dir.which("bridge"), "/opt/again/bridge"));

    // Bad luck with the active builds does not excuse a candidate that always fails.
    install(&dir, Fault::AddFails).run().fails_with("refused, since a trial pod fails");
}

/// A node on the native plugins, whose generation before has plugins 1.1.
fn node_after_plugins_11(network: &Value) -> StableDir {
    let (dir, source) = (node(network), Plugins11.path());
    dir.run(["install", source.to_str().unwrap(), "--only", CHAIN, "--as", "old@1", "--no-trial"]);
    dir.run(["install", "--native", "--only", CHAIN, "--no-trial"]);
    dir
}

fn a_failed_check_does_not_refuse_under_containerd() {
    // The bridge of plugins 1.1 fails the CHECK of a pod that has a route without a `gw`.
    let mut config = network::bridge_chain("1.0.0");
    config["plugins"][0]["ipam"]["routes"] = json!([{"dst": "10.42.0.0/16"}]);
    let dir = node_after_plugins_11(&config);

    let output = dir.run(["rollback"]);
    assert!(output.says("containerd sends no CHECK") && !output.says("warning"), "{output:?}");
    assert!(files::same_content(dir.which("bridge"), Plugins11.path().join("bridge")));
    let report = dir.json(["test"]);
    let steps = tried(&report, "cbr0")["steps"].as_array().unwrap();
    assert!(steps.iter().any(|it| it["result"] == "harmless"), "{report:#}");
}

fn a_failed_check_refuses_where_the_runtime_may_send_it() {
    let dir = node_after_plugins_11(&network::bridge_chain("1.0.0"));
    // Nomad may be the runtime. It passes hostPorts, on which that release's portmap fails CHECK.
    fs::remove_file("/etc/containerd/config.toml").unwrap();
    let refusal = dir.try_run(["rollback"]).fails_with("step \"CHECK pod 1\": portmap");
    assert!(refusal.says("refused") && refusal.says("the runtime is unknown"), "{refusal:?}");

    // CRI-O passes none, but that release's bandwidth fails the CHECK of a pod without limits.
    files::write("/etc/crio/crio.conf", "");
    dir.try_run(["rollback"]).fails_with("refused").fails_with("step \"CHECK pod 1\": bandwidth");
}

fn other_changes_and_repairs_take_no_trial() {
    let dir = node(&network::bridge_chain("1.0.0"));
    files::write_compiled(dir.path().join("bridge"), Fault::AddFails.write());
    let takes_none = |args: &[&str]| {
        let change = dir.json(args);
        assert_eq!(
            (&change["changed"], &change["trial"]),
            (&json!(true), &Value::Null),
            "{args:?}"
        );
    };
    takes_none(&["install"]);
    takes_none(&[
        "install",
        Plugins19.path().join("macvlan").to_str().unwrap(),
        "--as",
        "unused@1",
    ]);
    takes_none(&[
        "install",
        Plugins19.path().to_str().unwrap(),
        "--only",
        "bridge",
        "--no-activate",
        "--as",
        "next@1",
    ]);
    fs::remove_file(dir.path().join("bridge")).unwrap();
    takes_none(&["sync"]);
}

fn without_privileges_a_change_says_so_and_goes_on() {
    let dir = managed_node();
    let unprivileged = |args: &[&str]| {
        let mut command = Command::new("setpriv");
        command.args(["--bounding-set", "-sys_admin"]).arg(Shim.path()).args(args).run()
    };
    let reason = "it takes root with CAP_SYS_ADMIN";
    unprivileged(&["test"]).fails_with(reason);
    let output =
        unprivileged(&["install", Fault::AddFails.write().to_str().unwrap(), "--as", "bad@1"]).ok();
    assert!(output.says(&format!("warning: no trial was made: {reason}")), "{output:?}");
    assert!(files::same_content(dir.which("bridge"), Fault::AddFails.write()));
}
