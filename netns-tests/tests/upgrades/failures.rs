//! Pods that fail under real containerd are on record, with no command given.

use std::fs;

use cni_shim_lab::Component::{Containerd2, Plugins19};
use cni_shim_lab::{Test, files, network, sh, wait_for};
use serde_json::{Value, json};

use crate::site::{
    Driver, REAL_POD, Site, assert_has, driven, faulty, faulty_bridge, finding, syslog,
};
use crate::support::on_node;

pub fn tests() -> Vec<Test> {
    let tests = [
        Test::new(an_outage_is_told_once_and_outlasts_the_trace),
        Test::new(a_crash_a_hang_and_a_failing_del_count),
        Test::new(one_workload_is_no_error_of_the_node),
        Test::new(a_pod_that_failed_before_a_change_does_not_speak_against_it),
        Test::new(a_failure_on_the_operators_new_build_outlasts_its_pod),
        Test::new(a_foreign_file_is_named),
        Test::new(a_cni_shim_that_cannot_start_fails_no_pod),
        Test::new(a_failed_trial_leaves_no_secret_in_public),
    ];
    let driven =
        [driven(one_add_in_three_is_a_warning_with_its_rate), driven(a_wrong_mtu_names_its_file)];
    let tests = tests.into_iter().chain(driven.into_iter().flatten());
    tests.map(|test| on_node(test).needs([Containerd2])).collect()
}

fn failures(site: &Site) -> Vec<Value> {
    site.dir.json(["trace", "show", "--failed"])["failures"].as_array().unwrap().clone()
}

fn with_token() -> Value {
    let mut network = network::bridge_chain("1.0.0");
    network["plugins"][0]["token"] = "hunter2".into();
    network
}

#[track_caller]
fn assert_private(site: &Site, syslog: &str) {
    let dir = site.dir.path();
    let public =
        sh(format!("find {dir:?} -type f -perm -004 -exec grep -l hunter2 {{}} + || true"));
    let doctor = site.dir.try_run(["doctor"]).stdout;
    assert!(public.is_empty() && !(doctor + syslog).contains("hunter2"), "{public} {syslog}");
}

fn an_outage_is_told_once_and_outlasts_the_trace() {
    let (log, site) = (syslog(), Site::start(&with_token()));
    let bridge = faulty_bridge("[ -e /run/down ]", "token $(jq -r .token) is refused");
    site.dir.install(bridge, "mine@1");
    let is_traced = |pod: &str| site.dir.try_run(["trace", "show", pod]).success();
    let quiet = (0..5).map(|it| format!("quiet{it}")).find(|pod| {
        site.run(pod);
        !is_traced(pod)
    });
    assert!(is_traced("quiet0") && quiet.is_some(), "tracing ends once a pod has started");

    files::write("/run/down", "");
    ["web", "web", "web", "db"].iter().for_each(|pod| drop(site.fail(pod)));
    let found = finding(&site.dir, "pods-failing").unwrap();
    assert_has(
        &found,
        &["error |", "default/db, default/web", "bridge (mine@1): token *** is refused"],
    );
    fs::remove_file("/run/down").unwrap();
    site.run("web");
    assert_eq!(finding(&site.dir, "pods-failing"), None);

    let [words, first] = &failures(&site)[..] else { panic!("{:#?}", failures(&site)) };
    assert_eq!(
        [&first["plugin"], &first["traced"], &first["count"]],
        [&json!("bridge"), &json!(false), &json!(1)]
    );
    assert_eq!(
        (&words["count"], &words["pods"]),
        (&json!(3), &json!(["default/db", "default/web"]))
    );
    let shown = site.dir.run(["trace", "show", "db"]).stdout;
    assert!(shown.contains("token hunter2 is refused") && !shown.contains("web"), "{shown}");
    fs::remove_file(site.dir.path().join(".cni-shim/trace")).unwrap();
    assert_has(
        &site.dir.run(["trace", "show", "web"]).stdout,
        &["ADD bridge", "mine@1", "hunter2"],
    );

    wait_for("the recovery", || log().contains("pods start again"));
    assert_eq!(log().matches("is refused").count(), 1, "{}", log());
    assert_private(&site, &log());
}

fn a_crash_a_hang_and_a_failing_del_count() {
    let site = Site::with_bridge();
    // A runtime's timeout kills its direct child, which is the parent of a traced plugin.
    let script = format!(
        r#"#!/bin/sh
case "$CNI_COMMAND $CNI_ARGS" in
ADD*NAME=crash*) kill -SEGV $$ ;;
ADD*NAME=hang*) until grep -q "\"pid\":$$," {:?}; do :; done; kill -KILL $PPID; exec sleep 600 ;;
DEL*NAME=stuck*) echo '{{"code": 999, "msg": "the link is busy"}}'; exit 1 ;;
esac
exec {:?}"#,
        site.dir.path().join(".cni-shim/trace"),
        Plugins19.path().join("bridge"),
    );
    files::write_program("/var/lib/odd/bridge", script);
    site.dir.install("/var/lib/odd/bridge", "odd@1");
    ["crash", "hang"].iter().for_each(|pod| drop(site.fail(pod)));
    let (pod, _) = site.run("stuck");
    wait_for("a traced DEL", || {
        site.containerd.stop(&pod.id).unwrap_err();
        failures(&site).len() == 3
    });
    let rows = failures(&site)
        .into_iter()
        .map(|it| format!("{} {} {}", it["verb"], it["plugin"], it["error"]));
    let expected = [
        r#""DEL" "bridge" "the link is busy""#,
        r#""ADD" "bridge" "it did not answer, and was killed""#,
        r#""ADD" "bridge" "killed by SIGSEGV""#,
    ];
    assert_eq!(Vec::from_iter(rows), expected);
}

fn one_add_in_three_is_a_warning_with_its_rate(driver: Driver) {
    let site = Site::driven_by(driver);
    let third = "echo >>/run/adds && [ $(($(wc -l </run/adds) % 3)) = 1 ]";
    site.dir.install(faulty_bridge(third, "netlink is busy"), "mine@1");
    (0..6).for_each(|number| assert!(site.attempts(&format!("pod{number}")) <= 2));
    let found = finding(&site.dir, "pods-failing").unwrap();
    assert_has(&found, &["warning |", " attempts to start a pod (3", "netlink is busy"]);
}

fn a_wrong_mtu_names_its_file(driver: Driver) {
    let (mut site, mut network) = (Site::driven_by(driver), network::bridge_chain("1.0.0"));
    network["plugins"][0]["mtu"] = 7.into();
    site.containerd.set_network(&network);
    site.fail("web");
    let change = format!("{} was changed", site.containerd.layout.conflist.display());
    assert_has(
        &finding(&site.dir, "pods-failing").unwrap(),
        &["error |", "invalid argument", &change],
    );
}

fn a_pod_that_failed_before_a_change_does_not_speak_against_it() {
    let site = Site::with_bridge();
    let install = |label: &str| {
        let condition = format!("echo {label} $CNI_ARGS | grep -q NAME=bad");
        site.dir.install(faulty_bridge(&condition, "no such network"), label);
    };
    install("mine@1");
    site.run("good");
    (0..2).for_each(|_| drop(site.fail("bad")));
    install("mine@2");
    site.fail("bad");
    assert_has(&finding(&site.dir, "pods-failing").unwrap(), &["warning |", "no such network"]);
}

fn a_failure_on_the_operators_new_build_outlasts_its_pod() {
    let site = Site::with_bridge();
    site.dir.install(faulty_bridge("echo $CNI_ARGS | grep -q NAME=bad", "no veth"), "mine@1");
    site.fail("bad");
    site.dir.wait_for_heal();
    let edit = |file: &str, filter: &str| {
        let path = site.dir.path().join(".cni-shim").join(file);
        fs::write(&path, sh(format!("jq '{filter}' {path:?}"))).unwrap();
    };
    let set_change_back = |seconds: u32| {
        edit("generations/2/manifest.json", &format!(".created = (now - {seconds} | todate)"));
    };
    edit("pods", ".outcomes[].time_us -= 3600000000");

    set_change_back(86400);
    assert_eq!(finding(&site.dir, "pods-failing"), None, "it came long after the change");
    set_change_back(3660);
    assert_has(&finding(&site.dir, "pods-failing").unwrap(), &["error |", "--only bridge`"]);
    site.run("good");
    wait_for("the proof", || finding(&site.dir, "pods-failing").is_none());
}

fn one_workload_is_no_error_of_the_node() {
    let site = Site::with_bridge();
    site.dir
        .install(faulty_bridge("echo $CNI_ARGS | grep -q NAME=bad", "no such network"), "mine@1");
    site.run("good");
    for replica in ["bad-7d9f6c5b8-x2bcd", "bad-5c6b9d8f4-k8wzt", "bad-0", "bad-29876543-x2bcd"] {
        site.fail(replica);
    }
    assert_has(&finding(&site.dir, "pods-failing").unwrap(), &["warning |", "no such network"]);
}

fn a_foreign_file_is_named() {
    let site = Site::with_bridge();
    let script = faulty(&Plugins19.path().join("portmap"), "script", REAL_POD, "no");
    files::copy_program(script, site.dir.path().join("portmap"));
    ["web", "db"].iter().for_each(|pod| drop(site.fail(pod)));
    let said = "a foreign file, which cannot be traced, serves portmap";
    assert_has(&site.dir.run(["trace", "show", "web"]).stdout, &[said]);
    let found = finding(&site.dir, "pods-failing").unwrap();
    assert_has(&found, &["error |", said, "portmap was written by an installer"]);
}

/// `false` is a whole program that fails, as one does that lacks a library.
fn a_cni_shim_that_cannot_start_fails_no_pod() {
    let site = Site::with_bridge();
    site.dir.wait_for_heal();
    files::copy_program("/bin/false", site.dir.path().join("cni-shim"));
    let (pod, attempts) = site.run("web");
    assert_eq!(attempts, 1);
    site.containerd.delete(&pod);
}

fn a_failed_trial_leaves_no_secret_in_public() {
    let (log, site) = (syslog(), Site::start(&with_token()));
    let bridge = faulty(&Plugins19.path().join("bridge"), "bad", "true", "bad token hunter2");
    files::write_compiled(site.dir.path().join("bridge"), bridge);
    site.dir.try_run(["heal"]);
    assert_has(&finding(&site.dir, "build-rejected").unwrap(), &["bad token ***"]);
    wait_for("syslog", || log().contains("bad token"));
    assert_private(&site, &log());
}
