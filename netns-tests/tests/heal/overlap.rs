//! A repair never overlaps the runtime's own calls for a container, an address or a device.

use std::process::Command;
use std::{fs, thread};

use cni_shim_lab::{Daemon, Test, assert_nothing_left, cache, files, leases, sh};
use serde_json::json;

use crate::site::{
    BIN_DIR, LEASES, Maker, Site, WAIT_ONCE, gate, on_node, outcomes, plant, wait_for_the_gate,
};

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(a_live_pod_has_a_dead_multus_pods_address),
        Test::new(an_address_is_given_again_during_a_slow_del),
        Test::case(a_device_may_have_passed_to_a_live_pod, "taken"),
        Test::case(a_device_may_have_passed_to_a_live_pod, "free"),
        Test::new(a_call_that_passes_no_entry_has_the_right_of_way_too),
    ];
    for standing in ["managed", "unmanaged"] {
        tests.push(Test::case(an_id_is_used_again_during_the_del, standing));
        tests.push(Test::case(a_pod_is_deleted_while_its_rules_are_restored, standing));
    }
    tests.into_iter().map(on_node).collect()
}

/// The handles change if a rule is removed and made again.
fn accepts() -> String {
    sh("nft --handle --stateless list chain ip filter CNI-FORWARD")
}

fn take_over(site: &Site, standing: &str) {
    if standing == "managed" {
        site.take_over_with(&["portmap"]);
    }
}

fn a_live_pod_has_a_dead_multus_pods_address() {
    let site = Site::unmanaged(Maker::Iptables).with_firewall().with_last_address(2);
    site.start_under_multus("dead", None, "/var/lib/cni/multus").crash();
    sh(format!("rm {LEASES}/10.42.0.2"));
    let _heir = site.start("heir", None);
    let before = accepts();

    assert_eq!(outcomes(&site.heal(), "dead-pod"), ["done"]);
    assert_eq!(accepts(), before);
    assert_eq!(leases(), ["cbr0/10.42.0.2"]);
    // With what it saved, multus would repeat that DEL if the runtime sent its own late.
    assert_eq!(sh("find /var/lib/cni -name '*dead*'"), "");
}

fn an_address_is_given_again_during_a_slow_del() {
    let site = Site::unmanaged(Maker::Iptables).with_firewall().with_last_address(2);
    site.start("dead", None).crash();
    sh(format!("rm {LEASES}/10.42.0.2"));
    plant("firewall", WAIT_ONCE);
    let gate = gate();
    thread::scope(|scope| {
        let heal = scope.spawn(|| site.try_heal());
        wait_for_the_gate();
        let _heir = site.start("heir", None);
        let before = accepts();
        drop(gate);
        heal.join().unwrap().ok();
        assert_eq!(accepts(), before);
        assert!(before.contains("10.42.0.2"), "{before}");
    });
}

fn a_device_may_have_passed_to_a_live_pod(device: &str) {
    let mut site = Site::unmanaged(Maker::Iptables)
        .with_plugin(json!({"type": "ovs", "deviceID": "0000:03:02.0"}));
    plant("ovs", "echo $CNI_CONTAINERID >>/run/unplugged");
    site.start("dead", None).crash();
    if device == "free" {
        site.list["plugins"][3]["deviceID"] = "0000:03:02.1".into();
    }
    let live = site.start("live", None);

    assert_eq!(outcomes(&site.heal(), "dead-pod"), ["done"]);
    let unplugged = fs::read_to_string("/run/unplugged").unwrap_or_default();
    assert_eq!(unplugged, if device == "free" { "dead\n" } else { "" });
    assert_eq!(leases(), [format!("cbr0/{}", live.address())]);
}

/// Nomad and podman start a container again under its old ID.
fn an_id_is_used_again_during_the_del(standing: &str) {
    let site = Site::unmanaged(Maker::Iptables);
    plant("portmap", WAIT_ONCE);
    take_over(&site, standing);
    let (first, result) = site.start("web", Some(8080)).crash();
    let gate = gate();
    thread::scope(|scope| {
        let heal = scope.spawn(|| site.try_heal());
        wait_for_the_gate();
        site.dir.caller().del(&site.list, &first, Some(&result)).unwrap();
        let _second = site.start("web", Some(8080));
        let rules = || sh("nft --handle --stateless list table ip nat");
        let before = rules();
        drop(gate);
        heal.join().unwrap().ok();
        assert_eq!(leases(), ["cbr0/10.42.0.3"]);
        assert_eq!(files::names(cache::RUNTIME).len(), 1);
        assert_eq!(rules(), before);
        site.assert_serves(8080, "web");
    });
}

fn a_call_that_passes_no_entry_has_the_right_of_way_too() {
    let site = Site::new(Maker::Iptables).with_plugin(json!({"type": "vendor"}));
    plant("vendor", &format!("{WAIT_ONCE}; touch /run/deleted"));
    site.start("web", None).crash();
    let gate = gate();
    let report = thread::scope(|scope| {
        let heal = scope.spawn(|| site.try_heal());
        wait_for_the_gate();
        let mut add = Command::new("sleep");
        let _add = Daemon::start(
            add.arg("600").envs([("CNI_COMMAND", "ADD"), ("CNI_CONTAINERID", "web")]),
        );
        heal.join().unwrap()
    });
    drop(gate);
    assert!(report.success() && !fs::exists("/run/deleted").unwrap(), "{report:?}");
    assert_eq!(leases().len(), 1);
}

fn a_pod_is_deleted_while_its_rules_are_restored(standing: &str) {
    let site = Site::unmanaged(Maker::Iptables);
    let real = cni_shim_lab::Component::Plugins19.path().join("portmap");
    let slow = format!(
        "#!/bin/sh\nif [ -e /run/gate -a \"$CNI_COMMAND\" = ADD ]; then {WAIT_ONCE}; fi\nexec {real:?}"
    );
    files::write_program(format!("{BIN_DIR}/portmap"), slow);
    take_over(&site, standing);
    let pod = site.start("web", Some(8080));
    sh("nft flush ruleset");
    let gate = gate();
    thread::scope(|scope| {
        let heal = scope.spawn(|| site.try_heal());
        wait_for_the_gate();
        site.delete(pod);
        drop(gate);
        heal.join().unwrap().ok();
    });
    assert_eq!(sh("iptables-save | grep -c CNI- || :"), "0", "heal's ADD went on after the DEL");
    assert_nothing_left();
}
