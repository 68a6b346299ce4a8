//! An address is freed last, and only when nothing leads to it any more.

use std::process::Command;

use cni_shim_lab::Component::{Plugins19, Shim};
use cni_shim_lab::traffic::{NODE, Protocol::Tcp, probe};
use cni_shim_lab::{Run, Test, assert_nothing_left, cache, files, leases, leftovers, sh};
use serde_json::json;

use crate::site::{
    BIN_DIR, LEASES, Maker, REFUSAL, Site, age_files, generated_id, on_node, outcomes, plant,
};

pub fn tests() -> Vec<Test> {
    let tests = [
        Test::case(a_lease_stays_while_its_rule_does, "failing"),
        Test::case(a_lease_stays_while_its_rule_does, "idle"),
        Test::case(a_lease_stays_while_its_rule_does, "unreadable"),
        Test::new(a_lease_stays_while_another_pods_rule_leads_to_it),
        Test::new(a_reservation_stays),
    ];
    tests.map(on_node).into()
}

fn a_lease_stays_while_its_rule_does(portmap: &str) {
    let site = Site::unmanaged(Maker::Iptables).with_last_address(2);
    site.start("dead", Some(8443)).crash();
    let heal = if portmap == "unreadable" {
        let mut setpriv = Command::new("setpriv");
        setpriv.arg("--bounding-set=-net_admin").arg(Shim.path());
        setpriv.args(["--dir", BIN_DIR, "heal", "--grace", "0s"]).run()
    } else {
        plant("portmap", if portmap == "idle" { "exit 0" } else { REFUSAL });
        site.dir.try_run(["heal", "--grace", "0s"])
    };
    assert_eq!(leases(), ["cbr0/10.42.0.2"], "{heal:?}");
    heal.fails_with(if portmap == "unreadable" { "CAP_NET_ADMIN" } else { "iptables-nft -t nat" });

    files::copy_program(Plugins19.path().join("portmap"), format!("{BIN_DIR}/portmap"));
    site.heal();
    assert_nothing_left();
    let _next = site.start("next", None);
    assert_eq!(probe(&site.lan, Tcp, (NODE, 8443)), None);
}

fn a_lease_stays_while_another_pods_rule_leads_to_it() {
    let site = Site::unmanaged(Maker::Iptables).with_last_address(2);
    site.start("first", Some(8443)).crash();
    sh(format!("rm {LEASES}/10.42.0.2"));
    site.start("second", None).crash();
    plant("portmap", REFUSAL);
    let heal = site.try_heal();
    assert_eq!(leases(), ["cbr0/10.42.0.2"], "{heal:?}");

    plant("portmap", "");
    assert_eq!(outcomes(&site.heal(), "dead-pod"), ["done", "done"]);
    assert_nothing_left();
}

fn a_reservation_stays() {
    let site = Site::new(Maker::Iptables);
    site.configure();
    let notes: [&[u8]; 4] =
        [b"reserved-for-printer\n", b"kube-router\r\neth0", b"r\xe9serv\xe9", b"\xff\xfeN\0A\0S\0"];
    for (note, last) in notes.into_iter().zip(100..) {
        files::write(format!("{LEASES}/10.42.0.{last}"), note);
    }
    sh(format!("mkdir {LEASES}/10.42.0.110"));
    // A daemon takes an address through the entry, with no namespace of its own.
    let mut request = site.list["plugins"][0].clone();
    (request["type"], request["name"], request["cniVersion"]) =
        (json!("host-local"), json!("cbr0"), json!("1.0.0"));
    let daemon = cni_shim_lab::Attachment::new("vip-daemon", "/run/no-namespace");
    site.dir.caller().call("ADD", &request, &daemon).ok();
    let reserved = leftovers();
    files::write(format!("{LEASES}/10.42.0.120"), format!("{}\r\neth0", generated_id(1)));
    files::write(format!("{LEASES}/10.42.0.121"), "5f1c07be-42d9-4a0b-8c1d-0e9a7b6c5d4e\r\neth0");
    age_files();

    assert_eq!(outcomes(&site.heal(), "dead-pod"), ["done", "done"]);
    assert_eq!(leftovers(), reserved);
    assert_eq!(site.findings(), [""; 0]);
    assert_eq!(files::names(cache::RUNTIME), [""; 0]);
}
