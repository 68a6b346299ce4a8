//! DEL leaves the kernel's slow part to a helper process, and keeps every promise of a DEL that waits.

use std::fs;
use std::process::Command;

use cni_shim_lab::{
    Attachment, Daemon, Netns, Test, assert_nothing_left, files, leases, sh, wait_for,
};
use serde_json::{Value, json};

use crate::support::*;

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        on_node(Test::new(the_names_and_the_address_are_free_when_del_returns)),
        on_node(Test::new(a_refused_removal_is_reported_and_keeps_the_lease)),
        on_node(Test::new(del_does_the_work_of_a_helper_that_dies)).needs([STRACE]),
        on_node(Test::new(there_is_a_helper_only_where_it_is_reaped)).needs([STRACE]),
    ];
    for plugin in ["bridge", "bandwidth"] {
        let test = Test::case(the_helper_outlives_del_and_holds_no_pipe_or_lock, plugin);
        tests.push(on_node(test).needs([STRACE]));
    }
    tests
}

fn chain() -> Value {
    list([bridge(json!({})), json!({"type": "bandwidth", "capabilities": {"bandwidth": true}})])
}

/// A shell command for the DEL of one plugin of [`chain`]. Only the plugin gets the CNI variables,
/// and `wrapper` if there is one.
fn del_command(plugin: &str, pod: &Attachment, wrapper: &str) -> String {
    let config = bridge(json!({"type": plugin, "name": "net", "cniVersion": "1.1.0"}));
    files::write("/tmp/config", config.to_string());
    let call = native().command(plugin, "DEL", pod);
    let variables = call.get_envs().map(|(name, value)| format!("{name:?}={:?}", value.unwrap()));
    let variables = Vec::from_iter(variables).join(" ");
    format!("env {variables} {wrapper} {:?} </tmp/config", call.get_program())
}

fn the_names_and_the_address_are_free_when_del_returns() {
    let (mut chain, pod) = (chain(), Netns::new("pod"));
    chain["plugins"][0]["ipam"]["subnet"] = "10.42.0.0/30".into();
    let caller = native();
    for _ in 0..20 {
        caller.add(&chain, &limited(&pod)).unwrap();
        caller.del(&chain, &limited(&pod), None).unwrap();
    }
    caller.add(&chain, &limited(&pod)).unwrap();
    sh("ping -c1 -W60 10.42.0.2");
    caller.del(&chain, &limited(&pod), None).unwrap();
    // Unlike netlink, this file does not wait for a removal that is under way.
    let links = fs::read_to_string("/proc/net/dev").unwrap();
    assert!(!links.contains("veth") && !links.contains("bwp"), "{links}");
    assert_nothing_left();
}

fn a_refused_removal_is_reported_and_keeps_the_lease() {
    let pod = Attachment { ifname: "lo".into(), ..Netns::new("pod").attachment() };
    files::write("/var/lib/cni/networks/net/10.42.0.2", "pod\r\nlo");
    let refusal = native().del(&chain(), &pod, None).unwrap_err();
    refusal.fails_with("cannot delete the link").fails_with("not supported");
    assert_eq!(leases(), ["net/10.42.0.2"]);
}

fn del_does_the_work_of_a_helper_that_dies() {
    let pod = Netns::new("pod").attachment();
    for (calls, fault) in
        [("clone", "error=EAGAIN"), ("close_range", "error=ENOSYS"), ("close_range", "signal=KILL")]
    {
        native().add(&chain(), &pod).unwrap();
        let del = del_command("bridge", &pod, "");
        sh(format!("strace -fo /tmp/trace -e inject={calls}:{fault} {del}"));
        sh("grep -e INJECTED -e 'killed by SIGKILL' /tmp/trace");
        assert_nothing_left();
    }
}

fn the_helper_outlives_del_and_holds_no_pipe_or_lock(plugin: &str) {
    let pod = limited(&Netns::new("pod"));
    native().add(&chain(), &pod).unwrap();
    let del = del_command(plugin, &pod, "");
    files::write(
        "/tmp/del",
        format!("exec 9>/tmp/lock; flock 9; {del} 2>&1 | cat; touch /tmp/ended"),
    );
    // strace holds the helper at the end of its work, for as long as strace lives.
    let hold = "-fo /tmp/trace -e inject=shutdown:delay_enter=600s sh /tmp/del";
    let strace = Daemon::start(Command::new(STRACE.path()).args(hold.split(' ')));
    wait_for("the end of DEL's output", || fs::exists("/tmp/ended").unwrap());
    sh("flock --wait 60 /tmp/lock true");

    let helpers = processes_named(plugin);
    assert_eq!(helpers.len(), 1, "{}", strace.log());
    assert_eq!(sh(format!("readlink /proc/{}/fd/* | cut -d: -f1", helpers[0])), "socket\nsocket");
    drop(strace);
    wait_for("the helper to be reaped", || processes_named(plugin).is_empty());
}

fn there_is_a_helper_only_where_it_is_reaped() {
    let pod = Netns::new("pod").attachment();
    // `timeout` stands for a program that waits for its own child and reaps no other.
    let (runtime, delegating_plugin) = ("timeout 600", "timeout 600");
    let container = "unshare --pid --fork --mount-proc";
    files::write_program("/tmp/init", "#!/bin/sh\n\"$@\"\nexit\n");
    let (_idle, idle_pid) = idle_container();
    for (ancestors, wrapper, is_reaped) in [
        (format!("{container} /tmp/init {runtime}"), "", true),
        (format!("{container} /tmp/init {runtime}"), delegating_plugin, true),
        (format!("{container} {runtime}"), "", false),
        (format!("{container} {runtime}"), delegating_plugin, false),
        // The runtime is PID 1, and sees the host's /proc.
        (format!("unshare --pid --fork {runtime}"), delegating_plugin, false),
        (format!("nsenter --target {idle_pid} --pid --mount {runtime}"), "", false),
    ] {
        native().add(&chain(), &pod).unwrap();
        let del = del_command("bridge", &pod, wrapper);
        sh(format!("strace -fo /tmp/trace -e trace=socketpair {ancestors} {del}"));
        let had_helper = fs::read_to_string("/tmp/trace").unwrap().contains("socketpair(");
        assert_eq!(had_helper, is_reaped, "{ancestors}, then {wrapper:?}");
        assert_nothing_left();
    }
}

/// A PID namespace whose first process only sleeps, and that process's ID on the node.
fn idle_container() -> (Daemon, String) {
    let arguments = "--pid --fork --kill-child --mount-proc sleep 600".split(' ');
    let mut daemon = Daemon::start(Command::new("unshare").args(arguments));
    daemon.wait_until(|| !processes_named("sleep").is_empty());
    (daemon, processes_named("sleep").remove(0))
}
