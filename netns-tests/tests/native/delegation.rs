//! When a delegate runs in the same process, and what flannel does when one fails.

use std::fs;
use std::process::Command;

use cni_shim_lab::{
    Attachment, Caller, Component, Netns, Run, Test, assert_nothing_left, files, leases, sh,
};
use serde_json::{Value, json};

use crate::support::*;

const SAVED: &str = "/var/lib/cni/flannel/pod";

pub fn tests() -> Vec<Test> {
    vec![
        on_node(Test::new(only_this_very_build_runs_in_the_same_process)).needs([STRACE]),
        on_node(Test::new(a_delegates_error_is_passed_on)),
        on_node(Test::new(a_plugin_that_delegates_to_itself_is_an_error)),
        on_node(Test::new(flannel_keeps_its_configuration_until_del_succeeds)),
        on_node(Test::new(flannel_frees_the_address_of_a_damaged_configuration)),
        on_node(Test::new(flannel_forgets_a_configuration_that_is_refused_outright)),
        on_node(Test::new(flannel_keeps_its_configuration_if_a_failed_add_cannot_be_undone)),
        on_node(Test::new(a_corrected_configuration_ends_the_del_of_a_failed_add)),
        on_node(Test::new(only_bridges_status_asks_its_delegate)),
    ]
}

fn flannel() -> Value {
    merged(k3s_chain()["plugins"][0].clone(), json!({"name": "cbr0", "cniVersion": "1.1.0"}))
}

/// The names of the programs that one of flannel's ADDs executes, in order.
pub fn programs_run_by_flannel(caller: &Caller, pod: &Attachment) -> Vec<String> {
    let call = caller.command("flannel", "ADD", pod);
    Command::new(STRACE.path())
        .args(["-f", "-o", "/tmp/trace", "-e", "trace=execve"])
        .arg(call.get_program())
        .envs(call.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .run_with(flannel().to_string())
        .ok();
    caller.call("DEL", &flannel(), pod).ok();
    assert_nothing_left();
    let trace = fs::read_to_string("/tmp/trace").unwrap();
    let paths = trace.lines().filter_map(|line| line.split_once("execve(\"")?.1.split('"').next());
    paths.map(|path| path.rsplit('/').next().unwrap().to_owned()).collect()
}

/// The native bundle, behind a directory that has this script as host-local.
fn with_host_local(script: &str) -> Caller {
    files::write_program("/opt/first/host-local", format!("#!/bin/sh\n{script}\n"));
    Caller { path: [vec!["/opt/first".into()], native().path].concat() }
}

fn only_this_very_build_runs_in_the_same_process() {
    let pod = Netns::new("pod").attachment();
    assert_eq!(programs_run_by_flannel(&native(), &pod), ["flannel"]);

    let mut caller = native();
    caller
        .path
        .insert(0, linked("/opt/first", &Component::Plugins19.path().join("bridge"), &["bridge"]));
    assert_eq!(programs_run_by_flannel(&caller, &pod), ["flannel", "bridge", "host-local"]);

    fs::remove_file("/opt/first/bridge").unwrap();
    files::copy_program(Component::Native.path(), "/opt/first/host-local");
    assert_eq!(programs_run_by_flannel(&caller, &pod), ["flannel", "host-local"]);
}

fn a_delegates_error_is_passed_on() {
    let pod = Netns::new("pod").attachment();
    let error = json!({"code": 11, "msg": "busy", "details": "try later"});
    let caller =
        with_host_local(&format!("[ $CNI_COMMAND = DEL ] && exit; echo '{error}'; exit 1"));
    assert_eq!(caller.call("ADD", &flannel(), &pod).json(), error);

    for (script, complaint) in [
        ("exit 3", "exit status: 3"),
        ("echo words", "is not JSON"),
        ("echo {}", "returned no address"),
    ] {
        let caller = with_host_local(&format!("[ $CNI_COMMAND = DEL ] && exit; {script}"));
        caller.call("ADD", &flannel(), &pod).fails_with(complaint);
        assert_nothing_left();
    }
}

fn a_plugin_that_delegates_to_itself_is_an_error() {
    let chain = list([bridge(json!({"ipam": {"type": "bridge"}}))]);
    let pod = Netns::new("pod").attachment();
    native().del(&chain, &pod, None).unwrap_err().fails_with("its own delegate");
}

fn flannel_keeps_its_configuration_until_del_succeeds() {
    let pod = Netns::new("pod").attachment();
    native().call("ADD", &flannel(), &pod).ok();
    with_host_local("exit 1").call("DEL", &flannel(), &pod).fails_with("host-local");
    assert_eq!(leases(), ["cbr0/10.42.0.2"]);

    let config = flannel();
    sh("rm -r /run/flannel");
    native().call("DEL", &config, &pod).ok();
    assert_nothing_left();
}

fn flannel_frees_the_address_of_a_damaged_configuration() {
    let (pod, config) = (Netns::new("pod").attachment(), flannel());
    native().call("ADD", &config, &pod).ok();
    files::write(SAVED, "");
    sh("rm -r /run/flannel");
    let error = native().call("DEL", &config, &pod).fails_with("subnet.env").stdout.to_lowercase();
    assert!(!error.contains("no such file"), "containerd would take this for success: {error}");

    native().call("DEL", &flannel(), &pod).ok();
    assert_nothing_left();
}

fn flannel_forgets_a_configuration_that_is_refused_outright() {
    let pod = Netns::new("pod").attachment();
    let config = merged(flannel(), json!({"ipam": {"type": "absent"}}));
    native().call("ADD", &config, &pod).fails_with("absent");
    native().call("DEL", &config, &pod).ok();
    assert_nothing_left();
}

/// An IPAM plugin whose API goes away in the middle of an ADD says the same to the DEL.
fn flannel_keeps_its_configuration_if_a_failed_add_cannot_be_undone() {
    let pod = Netns::new("pod").attachment();
    let unreachable = with_host_local(
        r#"[ $CNI_COMMAND = DEL ] || /opt/native/host-local >/dev/null
        echo '{"code": 11, "msg": "the API is down"}'; exit 1"#,
    );
    unreachable.call("ADD", &flannel(), &pod).fails_with("the API is down");
    unreachable.call("DEL", &flannel(), &pod).fails_with("the API is down");
    assert_eq!(leases(), ["cbr0/10.42.0.2"]);

    native().call("DEL", &flannel(), &pod).ok();
    assert_nothing_left();
}

fn a_corrected_configuration_ends_the_del_of_a_failed_add() {
    let pod = Netns::new("pod").attachment();
    let mistaken = merged(flannel(), json!({"ipam": {"dataDir": 1}}));
    native().call("ADD", &mistaken, &pod).fails_with("expected");
    native().call("DEL", &mistaken, &pod).fails_with("expected");
    native().call("DEL", &flannel(), &pod).ok();
    assert_nothing_left();

    // After an ADD that succeeded, only the saved configuration says where the lease is.
    native().call("ADD", &merged(flannel(), json!({"ipam": {"dataDir": "/tmp/state"}})), &pod).ok();
    let unwell_there = with_host_local("! grep -q /tmp/state");
    unwell_there.call("DEL", &flannel(), &pod).fails_with("host-local");
    assert!(fs::exists(SAVED).unwrap());
}

/// A failed STATUS makes the node NotReady, and in the end that evicts its pods.
fn only_bridges_status_asks_its_delegate() {
    let (none, flannel) = (Attachment::default(), flannel());
    let unwell = with_host_local(r#"echo '{"code": 51, "msg": "unwell"}'; exit 1"#);
    let refusal = unwell.chain("STATUS", &list([bridge(json!({}))]), &none, None).unwrap_err();
    assert_eq!(refusal.json()["code"], 51);

    sh("rm -r /run/flannel");
    unwell.call("STATUS", &flannel, &none).ok();
}
