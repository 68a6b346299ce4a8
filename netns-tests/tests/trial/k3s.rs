//! The trial of a k3s upgrade that a call follows, and what `status` says of k3s's release.

use std::fs;
use std::os::unix::net::UnixDatagram;

use cni_shim_lab::Component::{Containerd2, Multicall, Plugins09, Plugins11, Plugins19, Shim};
use cni_shim_lab::k3s::{BUNDLED, DEFAULT_DATA_DIR, Release};
use cni_shim_lab::{Containerd, K3s, Netns, PodSpec, StableDir, Test};
use cni_shim_lab::{assert_nothing_left, files, network, sh, try_sh, wait_for};
use serde_json::{Value, json};

use crate::support::*;

pub fn tests() -> Vec<Test> {
    let faults =
        Fault::OF_RELEASES.map(|fault| Test::case(no_pod_fails_on_a_faulty_upgrade, fault));
    let mut tests = Vec::from_iter(faults.map(|test| test.needs([Containerd2])));
    tests.push(Test::new(a_refusal_is_reported_and_holds_until_a_sync_or_an_upgrade));
    tests.push(Test::new(status_says_what_holds_a_release_back));
    tests.into_iter().map(|test| on_node(test).needs([Multicall, Plugins09])).collect()
}

/// k3s's default network, at the newest cniVersion that the flannel of `Plugins09` speaks.
fn k3s_network() -> Value {
    network::write_flannel_subnet();
    network::flannel_chain("0.4.0")
}

fn managed_k3s() -> (K3s, StableDir) {
    let k3s = K3s::install(DEFAULT_DATA_DIR, &Release::new("old", Plugins11));
    files::write(k3s.layout().conflist, k3s_network().to_string());
    let dir = k3s.stable_dir();
    dir.run(["install"]);
    (k3s, dir)
}

fn faulty_release(fault: Fault) -> Release {
    Release::new("faulty", Plugins19).with(fault.symptom().0, fault.write())
}

const FOLLOWED: &str = "cni-shim tests the new plugins and switches to them by itself";

/// The line of `status` that has this label.
fn status_line(dir: &StableDir, label: &str) -> String {
    let status = dir.run(["status"]).stdout;
    let line = status.lines().find_map(|line| line.strip_prefix(label)?.strip_prefix(':'));
    line.unwrap_or_else(|| panic!("no {label} in {status}")).trim().into()
}

/// A release whose plugins give a version in their banner, as k3s's do and Debian's do not.
fn release_of(version: &str, flannel: &str) -> Release {
    BUNDLED.into_iter().fold(Release::empty(version), |release, name| {
        let (set, own) =
            if name == "flannel" { (Plugins09, flannel) } else { (Plugins11, version) };
        let (path, real) = (format!("/opt/{version}/{name}"), set.path().join(name));
        let banner = format!("echo CNI {name} plugin v{own} >&2");
        let script = format!("#!/bin/sh\n[ -z \"$CNI_COMMAND\" ] || exec {real:?}\n{banner}\n");
        files::write_program(&path, script);
        release.with(name, path.into())
    })
}

/// Makes a pod's first call, which may start `heal`, and waits for that to end.
fn call(dir: &StableDir) {
    let (lo, pod) =
        (json!({"cniVersion": "0.4.0", "name": "lo", "type": "loopback"}), Netns::new("passing"));
    dir.wait_for_heal();
    for verb in ["ADD", "DEL"] {
        dir.caller().call(verb, &lo, &pod.attachment()).ok();
    }
    pod.delete();
    dir.wait_for_heal();
}

fn no_pod_fails_on_a_faulty_upgrade(fault: Fault) {
    let (k3s, dir) = managed_k3s();
    let containerd = Containerd::start_in(Containerd2, k3s.layout(), &k3s_network());
    k3s.upgrade(&faulty_release(fault)).unwrap();

    let mut count = 0;
    let mut live_one_pod = || {
        count += 1;
        let pod = containerd.run(&PodSpec::new(&format!("pod{count}")));
        sh(format!("ping -c 1 -W 60 {}", pod.address));
        containerd.delete(&pod);
        assert_eq!(Vec::from_iter(k3s.served("ADD", &pod.id).into_keys()), ["old"]);
    };
    wait_for("the refusal", || {
        live_one_pod();
        status_line(&dir, "k3s upgrades").contains("were refused")
    });
    live_one_pod();

    let ((_, step, words), status) = (fault.symptom(), dir.run(["status"]));
    assert!(status.says(step) && status.says(words), "{status:?}");
    assert_nothing_left();
    k3s.assert_only_plugins_ran();
}

fn a_refusal_is_reported_and_holds_until_a_sync_or_an_upgrade() {
    let (k3s, dir) = managed_k3s();
    // This node gets a /dev of its own, so that the machine's syslog is not involved.
    sh("mkdir /run/dev; mount -n --rbind /dev /run/dev; mount -n --make-rprivate /
        mount -n -t tmpfs dev /dev; ln -s /run/dev/* /dev; rm -f /dev/log");
    let syslog = UnixDatagram::bind("/dev/log").unwrap();
    let (faulty, old_bridge) = (faulty_release(Fault::AddFails), dir.which("bridge"));
    k3s.upgrade(&faulty).unwrap();
    call(&dir);

    let mut record = [0; 2048];
    syslog.set_nonblocking(true).unwrap();
    let length = syslog.recv(&mut record).unwrap();
    let doctor = dir.try_run(["doctor"]).stdout;
    assert!(doctor.contains("sync-refused"), "{doctor}");
    let status = dir.run(["status"]).stdout;
    for text in [String::from_utf8_lossy(&record[..length]).into(), status, doctor] {
        assert!(text.contains("step \"ADD pod 1\": flannel: out of cheese"), "{text}");
    }

    // No later call, `heal` or `install` tries again.
    let probes = k3s.times_served("bridge", "VERSION");
    call(&dir);
    dir.run(["heal"]);
    dir.run(["install", "--no-trial"]);
    assert_eq!(k3s.times_served("bridge", "VERSION"), probes);

    let unprivileged = format!("setpriv --bounding-set -sys_admin {:?} sync", Shim.path());
    try_sh(unprivileged).fails_with("out of cheese");

    // A sync by hand does, and still repairs.
    fs::remove_file(dir.path().join("portmap")).unwrap();
    let sync = dir.try_run(["sync", "--json"]).fails_with("out of cheese").json();
    assert_eq!(tried(&sync["trial"], "cbr0")["steps"][0]["result"], "regressed");
    assert!(dir.path().join("portmap").exists());
    assert_eq!(dir.which("bridge"), old_bridge);

    dir.run(["sync", "--force"]);
    assert_eq!(status_line(&dir, "k3s upgrades"), FOLLOWED);
    dir.run(["rollback"]);
    k3s.upgrade(&Release::new("faulty too", Plugins19).with("bridge", Fault::DelFails.write()))
        .unwrap();
    call(&dir);
    assert!(dir.run(["status"]).says("DEL pod 1"));

    let mended = Release::new("mended", Plugins19);
    k3s.upgrade(&mended).unwrap();
    call(&dir);
    assert!(files::same_content(dir.which("bridge"), k3s.bin(&mended).join("cni")));
    assert_eq!(status_line(&dir, "k3s upgrades"), FOLLOWED);
    assert!(!dir.try_run(["doctor"]).says("sync-refused"));
}

fn status_says_what_holds_a_release_back() {
    let (k3s, dir) = managed_k3s();
    let (plugins, upgrades) =
        (|| status_line(&dir, "k3s plugins"), || status_line(&dir, "k3s upgrades"));
    let unversioned = format!("k3s@{}", &Release::empty("old").hash()[..7]);
    assert!(plugins().starts_with(&format!("new pods get {unversioned}")), "{}", plugins());

    k3s.upgrade(&release_of("1.7.1", "1.6.0")).unwrap();
    assert!(upgrades().starts_with("k3s was upgraded; cni-shim switches"), "{}", upgrades());
    dir.run(["sync", "--no-trial"]);
    assert_eq!(plugins(), "new pods get version 1.7.1, with flannel at 1.6.0");

    let portmap = Plugins11.path().join("portmap");
    dir.run(["install", portmap.to_str().unwrap(), "--as", "core@1.1.1", "--no-trial"]);
    k3s.upgrade(&release_of("1.8.0", "1.8.0")).unwrap();
    dir.run(["sync", "--no-trial"]);
    assert_eq!(plugins(), "new pods get version 1.8.0; core@1.1.1 replaces k3s's portmap");
    assert_eq!(upgrades(), FOLLOWED);

    dir.run(["rollback", "--no-trial"]);
    assert_eq!(
        upgrades(),
        "rolled back until the next k3s upgrade: bandwidth, bridge, firewall, host-local and \
         loopback stay at 1.7.1, and flannel stays at 1.6.0"
    );
    let k3s_status = &dir.json(["status"])["k3s"];
    assert_eq!(k3s_status["held_back"].as_array().unwrap().len(), 6);
    assert_eq!(k3s_status["hidden"], json!({"portmap": "core@1.1.1"}));
}
