//! Nothing is ever taken from a live pod.

use std::fs::File;
use std::process::Command;
use std::thread;

use cni_shim_lab::Component::{Containerd2, Plugins19, Shim};
use cni_shim_lab::traffic::{NEIGHBOUR, Protocol::Tcp, Server, reach};
use cni_shim_lab::{Attachment, Containerd, Daemon, Netns, PodSpec, Run, Test};
use cni_shim_lab::{cache, files, leases, leftovers, sh, wait_for};
use serde_json::{Value, json};

use crate::site::{
    BIN_DIR, LEASES, Maker, POD_PORT, Site, age_files, attachment, on_node, outcomes,
};

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(every_file_is_wiped_under_live_pods),
        Test::new(an_add_is_in_flight),
        Test::new(a_dead_pods_address_is_reused),
        Test::new(a_dead_pods_namespace_path_is_reused),
        Test::new(a_dead_pods_lease_guards_a_live_pods_address),
        Test::case(the_address_is_not_on_the_interface, "removed"),
        Test::case(the_address_is_not_on_the_interface, "replaced"),
        Test::new(the_clock_jumps),
        Test::new(a_lease_may_be_a_virtual_machines),
        Test::new(a_live_pods_address_is_given_again_after_a_wipe),
        Test::new(another_runtimes_pod_gets_no_rule_of_ours),
        Test::new(a_path_of_an_earlier_boot_leads_to_a_stranger),
        Test::new(a_port_stays_with_its_successor),
        Test::new(a_process_keeps_the_namespace_after_its_mount_has_gone),
        Test::new(a_caller_in_a_pod_sees_the_runtimes_mounts_through_proc).needs([Containerd2]),
    ];
    for isolation in ["mount", "pid", "net"] {
        tests.push(Test::case(the_caller_cannot_see_the_runtimes_mounts, isolation));
    }
    tests.into_iter().map(on_node).collect()
}

/// Runs heal with no grace, and asserts that it took nothing.
#[track_caller]
fn assert_takes_nothing(site: &Site) -> Value {
    let before = leftovers();
    let report = site.dir.try_run(["heal", "--grace", "0s", "--json"]).json();
    assert_eq!(report["changed"], false, "{report:#}");
    assert_eq!(leftovers(), before);
    report
}

/// Pods on macvlan have no link on the node.
fn macvlan() -> Value {
    files::copy_program(Plugins19.path().join("macvlan"), format!("{BIN_DIR}/macvlan"));
    let ipam = json!({"type": "host-local", "subnet": "192.0.2.0/24", "rangeStart": "192.0.2.100"});
    json!({"name": "lan", "cniVersion": "1.0.0", "plugins": [{"type": "macvlan", "master": "lan0", "ipam": ipam}]})
}

fn every_file_is_wiped_under_live_pods() {
    let mut site = Site::unmanaged(Maker::Iptables);
    let _iptables = site.start("iptables", Some(8001));
    site.list["plugins"][1]["backend"] = "nftables".into();
    let _nftables = site.start("nftables", Some(8002));
    site.list = macvlan();
    let _macvlan = site.start("macvlan", None);
    age_files();
    for wipe in ["rm -r results", "truncate -s 0 networks/*/1*", "rm -r networks"] {
        sh(format!("cd /var/lib/cni; {wipe}"));
        let report = assert_takes_nothing(&site);
        assert_eq!(report["items"].as_array().unwrap().len(), 1, "{wipe}: {report:#}");
        assert_eq!(outcomes(&report, "unchecked"), ["left"], "{wipe}: {report:#}");
    }
    site.assert_serves(8001, "iptables");
    site.assert_serves(8002, "nftables");
}

/// The ADD stops at its worst moment: the lease is written, and nothing else tells of the pod.
fn an_add_is_in_flight() {
    let site = Site::unmanaged(Maker::Iptables);
    let gate = File::create("/run/gate").unwrap();
    gate.lock().unwrap();
    sh(format!("mkdir /opt/real; mv {BIN_DIR}/host-local /opt/real"));
    files::write_program(
        format!("{BIN_DIR}/host-local"),
        "#!/bin/sh\n/opt/real/host-local && flock /run/gate true",
    );
    let netns = Netns::new("slow");
    thread::scope(|scope| {
        let add =
            scope.spawn(|| site.dir.caller().add(&site.list, &attachment(&netns, Some(8080))));
        wait_for("the lease", || {
            std::fs::read(format!("{LEASES}/10.42.0.2")).is_ok_and(|it| !it.is_empty())
        });
        age_files();
        assert_takes_nothing(&site);
        gate.unlock().unwrap();
        add.join().unwrap().unwrap();
    });
    let _server = Server::start("slow", &netns, POD_PORT);
    assert_takes_nothing(&site);
    site.assert_serves(8080, "slow");
}

fn a_dead_pods_address_is_reused() {
    let site = Site::new(Maker::Iptables).with_firewall().with_last_address(2);
    let _neighbour = Server::start("neighbour", &site.lan, 80);
    site.start("dead", Some(8001)).crash();
    sh(format!("rm {LEASES}/10.42.0.2"));
    let heir = site.start("heir", Some(8002));
    site.assert_serves(8001, "heir");
    let handles = || sh("nft --handle --stateless list chain ip filter CNI-FORWARD");
    let before = handles();

    let report = site.heal();
    assert_eq!(outcomes(&report, "dead-pod"), ["done"], "{report:#}");
    assert_eq!(handles(), before, "the firewall's rules were not even removed and restored");
    assert_eq!(leases(), ["cbr0/10.42.0.2"]);
    assert!(!sh("iptables-save").contains("8001"));
    site.assert_serves(8002, "heir");
    sh("iptables -P FORWARD DROP");
    reach(&heir.netns, Tcp, (NEIGHBOUR, 80));
}

fn a_dead_pods_namespace_path_is_reused() {
    let site = Site::new(Maker::Native);
    site.start("web", Some(8001)).crash();
    let netns = Netns::new("web");
    let heir = Attachment { container_id: "heir".into(), ..attachment(&netns, Some(8002)) };
    let result = site.dir.caller().add(&site.list, &heir).unwrap();
    cache::write(cache::RUNTIME, &site.list, &heir, &result);
    let _server = Server::start("heir", &netns, POD_PORT);

    assert_eq!(site.heal()["items"][0]["container"], "web");
    assert_eq!(leases(), ["cbr0/10.42.0.3"]);
    site.assert_serves(8002, "heir");
}

fn a_dead_pods_lease_guards_a_live_pods_address() {
    let site = Site::new(Maker::Native);
    let _live = site.start("live", None);
    files::write(format!("{LEASES}/10.42.0.2"), "stranger\r\neth0");
    let report = assert_takes_nothing(&site);
    assert_eq!(
        report["items"][0]["why"],
        "its lease is all that reserves 10.42.0.2 for default/live"
    );
}

/// gVisor moves the address into its own network stack.
fn the_address_is_not_on_the_interface(fate: &str) {
    let site = Site::unmanaged(Maker::Iptables);
    let pod = site.start("gvisor", Some(8080));
    pod.netns.sh("ip address flush dev eth0");
    if fate == "replaced" {
        pod.netns.sh("ip address add 198.51.100.1/24 dev eth0");
    }
    age_files();
    assert_eq!(assert_takes_nothing(&site)["items"], json!([]));
    sh("rm -r /var/lib/cni/results");
    assert_eq!(outcomes(&assert_takes_nothing(&site), "unsure-pod"), ["left"]);
    sh("rm -r /var/lib/cni/networks");
    assert_eq!(outcomes(&assert_takes_nothing(&site), "unsure-pod"), ["left"]);
}

/// After a jump, the files' times are as far from the clock's. `guest` sets a real clock.
fn the_clock_jumps() {
    let site = Site::unmanaged(Maker::Iptables);
    let (_cached, _uncached) =
        (site.start("cached", Some(8001)), site.start("uncached", Some(8002)));
    sh(format!("rm {}/*-uncached-*", cache::RUNTIME));
    for time in ["10 years ago", "10 years"] {
        site.start("dead", None).crash();
        sh(format!("find /var/lib/cni -type f -exec touch -d '{time}' {{}} +"));
        assert_eq!(outcomes(&site.dir.json(["heal"]), "dead-pod"), ["done"], "{time}");
        assert_eq!(leases(), ["cbr0/10.42.0.2", "cbr0/10.42.0.3"]);
    }
    site.assert_serves(8001, "cached");
    site.assert_serves(8002, "uncached");
}

fn a_process_keeps_the_namespace_after_its_mount_has_gone() {
    let mut site = Site::new(Maker::Native);
    // Only this pod's server socket holds its namespace, so no path leads there at all.
    let _on_bridge = site.start("veth", Some(8080));
    site.list = macvlan();
    site.dir.run(["adopt", "macvlan"]);
    let on_lan = site.start("macvlan", None);
    let _pause = on_lan.netns.enter(|| Daemon::start(Command::new("sleep").arg("600")));
    sh("ip netns delete macvlan");
    assert_eq!(assert_takes_nothing(&site)["items"], json!([]));
    sh("ip netns delete veth");
    assert_takes_nothing(&site);
    site.assert_serves(8080, "veth");
}

/// Runs heal in namespaces of its own, where the runtime's mounts are missing.
fn heal_isolated(options: &[&str]) -> Value {
    let script = format!(
        "for dir in /run/netns /run/containerd; do mount -t tmpfs none $dir || :; done
         {:?} --dir {BIN_DIR} heal --grace 0s --json || :",
        Shim.path()
    );
    Command::new("unshare")
        .arg("--mount")
        .args(options)
        .args(["sh", "-c", &script])
        .run()
        .ok()
        .json()
}

fn the_caller_cannot_see_the_runtimes_mounts(isolation: &str) {
    let mut site = Site::new(Maker::Native);
    let gvisor = site.start("gvisor", None);
    gvisor.netns.sh("ip address flush dev eth0");
    let (_web, dead) = (site.start("web", Some(8080)), site.start("dead", None));
    site.list = macvlan();
    let _macvlan = site.start("macvlan", None);
    dead.crash();
    let before = leftovers();

    let report = match isolation {
        "mount" => heal_isolated(&[]),
        "pid" => heal_isolated(&["--pid", "--fork", "--mount-proc"]),
        _ => heal_isolated(&["--net"]),
    };
    // With only other mounts, it still reads those of the node's first process.
    let freed = Vec::from_iter(before.into_iter().filter(|it| !leftovers().contains(it)));
    let expected = if isolation == "mount" { &["lease: cbr0/10.42.0.4"][..] } else { &[] };
    assert_eq!(freed, expected, "{report:#}");
    assert_eq!(report["healthy"], isolation == "mount", "{report:#}");
    site.assert_serves(8080, "web");
}

fn a_caller_in_a_pod_sees_the_runtimes_mounts_through_proc() {
    let site = Site::new(Maker::Native);
    let containerd = Containerd::start(Containerd2, BIN_DIR, &site.list);
    let live = containerd.run(&PodSpec::new("live").host_port(Tcp, 8080, POD_PORT));
    containerd.run(&PodSpec::new("dead")).netns.crash();
    let _server = Server::start("live", &live.netns, POD_PORT);
    sh("nft flush ruleset");

    let report = heal_isolated(&[]);
    assert_eq!(report["healthy"], true, "{report:#}");
    assert_eq!(leases(), [format!("cbr0/{}", live.address)]);
    site.assert_serves(8080, "live");
}

fn a_lease_may_be_a_virtual_machines() {
    let site = Site::unmanaged(Maker::Iptables);
    files::write("/var/lib/cni/networks/vms/10.9.0.2", "vm-1\r\ntap0");
    age_files();
    assert_eq!(outcomes(&assert_takes_nothing(&site), "unsure-pod"), ["left"]);
}

fn a_live_pods_address_is_given_again_after_a_wipe() {
    let site = Site::unmanaged(Maker::Iptables);
    let first = site.start("first", Some(8080));
    sh("rm -r /var/lib/cni");
    let second = site.start("second", None);
    assert_eq!(first.address(), second.address());
    assert_takes_nothing(&site);
}

fn another_runtimes_pod_gets_no_rule_of_ours() {
    let mut site = Site::new(Maker::Native);
    let own = std::mem::replace(&mut site.dir, cni_shim_lab::StableDir::new(Plugins19.path()));
    let _pod = site.start("podman", Some(8080));
    sh("nft flush ruleset");
    own.try_run(["heal"]).fails_with("other plugins may have set it up");
    assert_eq!(sh("nft list tables"), "");
}

fn a_path_of_an_earlier_boot_leads_to_a_stranger() {
    let site = Site::unmanaged(Maker::Iptables);
    site.start("web", None).crash();
    Netns::new("web");
    assert_takes_nothing(&site);
    sh("find /var/lib/cni -type f -exec touch -d 2001-01-01 {} +");
    assert_eq!(outcomes(&site.heal(), "dead-pod"), ["done"]);
}

/// The first pod's DEL got past portmap and then failed, and no record says so.
fn a_port_stays_with_its_successor() {
    let site = Site::unmanaged(Maker::Iptables);
    let first = site.start("first", Some(8080));
    let mut tail = site.list.clone();
    tail["plugins"].as_array_mut().unwrap().remove(0);
    site.dir.caller().del(&tail, &first.attachment, Some(&first.result)).unwrap();
    let _second = site.start("second", Some(8080));
    assert_takes_nothing(&site);
}
