//! What could not be told is printed, and is never taken for health.

use std::fs;
use std::process::Command;

use cni_shim_lab::Component::Shim;
use cni_shim_lab::{Daemon, Output, Run, Test, assert_nothing_left, cache, files, leases, sh};
use serde_json::json;

use crate::site::{BIN_DIR, Maker, Site, on_node, outcomes, plant};

pub fn tests() -> Vec<Test> {
    let tests = [
        Test::new(a_cache_that_others_can_write_is_named_and_runs_nothing),
        Test::case(doctor_says_what_it_cannot_see, "mounts"),
        Test::case(doctor_says_what_it_cannot_see, "rules"),
        Test::case(doctor_says_what_it_cannot_see, "calls"),
        Test::new(a_namespace_that_cannot_be_entered_is_not_taken_for_whole),
        Test::new(crios_own_host_ports_are_not_checked),
        Test::new(a_multus_whose_cache_is_out_of_sight_is_named),
        Test::new(a_stopped_runtimes_directory_is_chosen_if_it_has_the_store),
    ];
    tests.map(on_node).into()
}

#[track_caller]
fn assert_unchecked(doctor: &Output, reason: &str) {
    let is_said =
        doctor.stdout.lines().any(|it| it.starts_with("Not checked") && it.contains(reason));
    assert!(is_said && !doctor.says("No findings"), "{doctor:?}");
}

fn a_cache_that_others_can_write_is_named_and_runs_nothing() {
    let site = Site::unmanaged(Maker::Iptables).with_plugin(json!({"type": "planted"}));
    plant("planted", "touch /run/ran");
    let (_live, dead) = (site.start("live", Some(8001)), site.start("dead", None));
    sh(format!("nft flush ruleset; chmod 775 {}", cache::RUNTIME));
    let heal = site.dir.try_run(["heal"]).fails_with("check the pods in /var/lib/cni/results");
    assert_unchecked(&site.dir.run(["doctor"]), "chmod");

    dead.crash();
    site.try_heal().fails_with("not trusted");
    assert_eq!((fs::exists("/run/ran").unwrap(), leases().len()), (false, 2));
    sh(heal.stdout.split('`').nth(1).unwrap());
    site.heal();
    site.assert_serves(8001, "live");
    assert_eq!((fs::exists("/run/ran").unwrap(), leases().len()), (true, 1));
}

fn doctor_says_what_it_cannot_see(hidden: &str) {
    let site = Site::new(Maker::Iptables);
    site.configure();
    let (live, dead) = (site.start("live", Some(8001)), site.start("dead", None));
    let (wrapper, reason) = match hidden {
        "mounts" => ("unshare --mount --pid --fork --mount-proc sh -c", "runtime's namespaces"),
        "rules" => ("setpriv --bounding-set=-net_admin sh -c", "CAP_NET_ADMIN"),
        _ => ("setpriv --bounding-set=-sys_ptrace,-sys_admin,-perfmon sh -c", "CAP_SYS_PTRACE"),
    };
    let run = |args: &str| {
        let hide = if hidden == "mounts" { "mount -t tmpfs none /run/netns;" } else { "" };
        cni_shim_lab::try_sh(format!(
            "{wrapper} '{hide} {:?} --dir {BIN_DIR} {args}; exit'",
            Shim.path()
        ))
    };
    assert_unchecked(&run("doctor"), reason);
    assert!(run("doctor --json").json()["unchecked"].to_string().contains(reason));

    dead.crash();
    let report = run("heal --grace 0s --json").fails_with(reason).json();
    assert!(outcomes(&report, "unchecked").contains(&"left"), "{report:#}");
    assert_eq!(leases().len(), 2);
    site.delete(live);
    site.heal();
    assert_nothing_left();
}

fn a_namespace_that_cannot_be_entered_is_not_taken_for_whole() {
    let site = Site::unmanaged(Maker::Iptables);
    let _pod = site.start("web", Some(8080));
    sh("iptables -t nat -F");
    let mut heal = Command::new("setpriv");
    heal.arg("--bounding-set=-sys_admin").arg(Shim.path()).args(["--dir", BIN_DIR, "heal"]);
    heal.run().fails_with("CAP_SYS_ADMIN");
}

/// A stand-in for CRI-O, which passes plugins no `portMappings`.
fn crios_own_host_ports_are_not_checked() {
    let site = Site::new(Maker::Iptables);
    site.configure();
    files::write_program("/opt/crio", "#!/bin/sh\ntouch /run/started; sleep 600; exit");
    let mut crio = Daemon::start(&mut Command::new("/opt/crio"));
    crio.wait_until(|| fs::exists("/run/started").unwrap());
    assert!(site.dir.run(["doctor"]).says("No findings"));

    let _pod = site.start("web", None);
    assert_unchecked(&site.dir.run(["doctor"]), "CRI-O");
    // Nothing could make this checkable, so it does not fail heal.
    assert_eq!(outcomes(&site.heal(), "unchecked"), ["left"]);
}

fn a_multus_whose_cache_is_out_of_sight_is_named() {
    let site = Site::unmanaged(Maker::Iptables).with_plugin(json!({"type": "multus-shim"}));
    plant("multus-shim", ":");
    let _pod = site.start("web", None);
    assert_unchecked(&site.dir.run(["doctor"]), "cniDir");
}

fn a_stopped_runtimes_directory_is_chosen_if_it_has_the_store() {
    let site = Site::new(Maker::Iptables);
    site.configure();
    files::write("/etc/crio/crio.conf", format!("[crio.network]\nplugin_dirs = [{BIN_DIR:?}]"));
    let containerd =
        "version = 2\n[plugins.\"io.containerd.grpc.v1.cri\".cni]\nbin_dir = \"/usr/lib/cni\"";
    files::write("/etc/containerd/config.toml", containerd);

    let report = Command::new(Shim.path()).args(["doctor", "--json"]).run().json();
    assert_eq!((&report["dir"], &report["runtime"]), (&json!(BIN_DIR), &json!("CRI-O")));
    assert_eq!(report["findings"], json!([]));
}
