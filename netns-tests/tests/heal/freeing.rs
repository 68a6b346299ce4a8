//! What dead pods hold is freed.

use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::Command;

use cni_shim_lab::Component::{Plugins09, Program, Shim};
use cni_shim_lab::traffic::{NODE, Protocol::Tcp, Server, probe};
use cni_shim_lab::{Netns, Run, Test, assert_nothing_left, cache, files, leases, network, sh};
use serde_json::json;

use crate::site::{BIN_DIR, LEASES, Maker, Site, age_files, attachment, on_node, outcomes};

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(a_dead_pod_is_left_to_the_runtime_during_the_grace),
        Test::new(a_directory_that_is_not_managed_is_healed_too),
        Test::case(native_mappings_go_with_k3s, "killall"),
        Test::case(native_mappings_go_with_k3s, "uninstall"),
        Test::new(empty_files_go_after_a_power_cut).needs([Plugins09]),
        Test::new(a_killed_run_is_finished_by_the_next).needs([Program("strace")]),
        Test::new(each_repair_is_logged),
        Test::new(the_stable_directory_is_repaired_first),
        Test::new(a_build_is_hashed_again_once_it_is_written).needs([Program("strace")]),
        Test::case(uninstall_removes_the_native_table, "unless-needed"),
        Test::case(uninstall_removes_the_native_table, "with-no-pod"),
    ];
    for maker in [Maker::Iptables, Maker::Legacy, Maker::Nftables, Maker::Native] {
        tests.push(Test::case(every_kind_of_rule_goes_with_or_without_a_cache, maker));
    }
    tests.into_iter().map(on_node).collect()
}

fn every_kind_of_rule_goes_with_or_without_a_cache(maker: Maker) {
    let mut site = Site::new(maker).with_firewall();
    site.list["plugins"][0]["ipMasq"] = true.into();
    if maker == Maker::Nftables {
        site.list["plugins"][0]["ipMasqBackend"] = "nftables".into();
    }
    let limits = json!({"egressRate": 8_000_000, "egressBurst": 800_000});
    site.list["plugins"][2] = json!({"type": "bandwidth", "runtimeConfig": {"bandwidth": limits}});
    let dead =
        [("cached", 8001), ("uncached", 8002)].map(|(name, port)| site.start(name, Some(port)));
    dead.into_iter().for_each(|pod| drop(pod.crash()));
    sh(format!("rm {}/*-uncached-*", cache::RUNTIME));
    let heir = site.start("heir", Some(8001));
    if maker != Maker::Native {
        assert_eq!(probe(&site.lan, Tcp, (NODE, 8001)), None, "the dead pod's rule comes first");
    }
    // The plugins that would get a DEL today cannot remove these rules.
    site.dir.run(if maker == Maker::Native {
        ["rollback", "--force"]
    } else {
        ["install", "--native"]
    });
    sh(format!("rm {BIN_DIR}/.cni-shim/attachments/uncached"));

    let report = site.heal();
    assert_eq!(outcomes(&report, "dead-pod"), ["done", "done"], "{report:#}");
    site.assert_serves(8001, "heir");
    site.assert_idle();
    heir.crash();
    site.heal();
    assert_nothing_left();
}

fn a_dead_pod_is_left_to_the_runtime_during_the_grace() {
    let site = Site::new(Maker::Native);
    site.start("web", Some(8080)).crash();
    assert!(site.dir.run(["heal"]).says("within the grace of 2m"));
    assert_eq!(leases().len(), 1);
    site.dir.try_run(["heal", "--grace", "soon"]).fails_with("--grace");

    let report = site.dir.json(["heal", "--grace", "0s", "--dry-run"]);
    assert_eq!(outcomes(&report, "dead-pod"), ["due"]);
    assert_eq!(leases().len(), 1);
    assert_eq!(site.heal()["items"][1]["pod"], "default/web");
    assert_nothing_left();
}

fn a_directory_that_is_not_managed_is_healed_too() {
    let site = Site::unmanaged(Maker::Iptables);
    let (dead, _live) = (site.start("dead", Some(8001)), site.start("live", Some(8002)));
    let names = files::names(BIN_DIR);
    dead.crash();
    age_files();
    sh("iptables -t nat -F");

    site.dir.run(["heal"]);
    assert_eq!(leases(), ["cbr0/10.42.0.3"]);
    site.assert_serves(8002, "live");
    assert_eq!(files::names(BIN_DIR), names);
}

/// Both scripts delete the namespaces and /var/lib/cni, and know only iptables' rules.
fn native_mappings_go_with_k3s(script: &str) {
    let site = Site::new(Maker::Native);
    site.start("svclb", Some(80)).crash();
    sh("rm -r /var/lib/cni");
    if script == "uninstall" {
        sh(format!("rm -r {BIN_DIR}"));
    }
    let _nginx = Server::start("nginx", &Netns::host(), 80);
    let route_localnet = || sh("cat /proc/sys/net/ipv4/conf/cni0/route_localnet");
    assert_eq!((probe(&site.lan, Tcp, (NODE, 80)), &*route_localnet()), (None, "1"));

    site.heal();
    site.assert_serves(80, "nginx");
    assert_eq!((&*sh("nft list tables"), &*route_localnet()), ("", "0"));
    site.assert_idle();
}

fn empty_files_go_after_a_power_cut() {
    let mut site = Site::unmanaged(Maker::Iptables);
    files::copy_program(Plugins09.path().join("flannel"), format!("{BIN_DIR}/flannel"));
    network::write_flannel_subnet();
    site.list = network::flannel_chain("0.4.0");
    let [torn, whole] = ["torn", "whole"].map(|name| site.start(name, None));
    let live = site.start("live", None);
    let (torn, _) = torn.crash();
    whole.crash();
    sh(format!(
        "truncate -s 0 {LEASES}/10.42.0.[24] /var/lib/cni/flannel/torn {}/*torn*",
        cache::RUNTIME
    ));
    age_files();
    site.dir.caller().del(&site.list, &torn, None).unwrap_err();

    let report = site.dir.json(["heal"]);
    assert_eq!(outcomes(&report, "empty-lease"), ["done"], "{report:#}");
    assert_eq!(outcomes(&report, "empty-file"), ["done", "done"], "{report:#}");
    assert_eq!(leases(), [format!("cbr0/{}", live.address())]);
    assert_eq!(files::names("/var/lib/cni/flannel"), ["live"]);
    assert_eq!(files::names("/var/lib/cni/set-aside").len(), 2);
    site.dir.caller().del(&site.list, &torn, None).unwrap();
}

fn a_killed_run_is_finished_by_the_next() {
    let site = Site::new(Maker::Native);
    let live = site.start("live", Some(8000));
    let heal = site.dir.command(["heal", "--grace", "0s"]);
    // strace counts for each thread, and lets go of a plugin as it starts.
    for (round, (call, nth)) in
        [("wait4", 1), ("unlink", 1), ("unlinkat", 1)].into_iter().enumerate()
    {
        site.start(&format!("cached{round}"), Some(8001)).crash();
        site.start(&format!("uncached{round}"), Some(8002)).crash();
        sh(format!("rm {}/*-uncached*", cache::RUNTIME));
        let mut strace = std::process::Command::new("strace");
        strace.args([
            "-f",
            "-b",
            "execve",
            "-o",
            "/dev/null",
            "-e",
            &format!("inject={call}:signal=KILL:when={nth}"),
        ]);
        let killed = strace.arg(heal.get_program()).args(heal.get_args()).run();
        assert!(!killed.success() && !killed.says("Done"), "{killed:?}");

        cni_shim_lab::wait_for("the plugins that it left", || site.heal()["items"] == json!([]));
        assert_eq!(leases(), [format!("cbr0/{}", live.address())]);
        site.assert_serves(8000, "live");
    }
    site.delete(live);
    assert_nothing_left();
}

fn each_repair_is_logged() {
    let site = Site::new(Maker::Native);
    let netns = Netns::new("web");
    site.dir.caller().add(&site.list, &attachment(&netns, None)).unwrap();
    netns.crash();
    // The node shares the machine's /dev, so the log gets a place of its own first.
    sh(
        "mkdir /run/dev; mount -t tmpfs dev /run/dev; cp -a /dev/null /run/dev; mount --rbind /run/dev /dev",
    );
    assert!(!Path::new("/dev/log").exists());
    let log = UnixDatagram::bind("/dev/log").unwrap();
    log.set_nonblocking(true).unwrap();

    site.heal();
    let mut line = [0; 2000];
    let length = log.recv(&mut line).unwrap();
    let line = String::from_utf8_lossy(&line[..length]);
    assert!(line.contains("heal: done: free the address 10.42.0.2 of default/web"), "{line}");
}

fn the_stable_directory_is_repaired_first() {
    let site = Site::new(Maker::Native);
    site.start("web", Some(8080)).crash();
    sh(format!("rm {BIN_DIR}/bridge"));
    let report = site.heal();
    assert_eq!(outcomes(&report, "stable-directory"), ["done"], "{report:#}");
    assert_eq!(outcomes(&report, "dead-pod"), ["done"], "{report:#}");
    site.assert_idle();
}

fn a_build_is_hashed_again_once_it_is_written() {
    let site = Site::new(Maker::Native);
    let build = site.dir.run(["which", "firewall"]).stdout.trim().to_owned();
    let reads_build = |command: &str| {
        let mut strace = Command::new("strace");
        strace.args(["-f", "--trace=read", "--trace-path", &build]).arg(Shim.path());
        strace.args(["--dir", BIN_DIR, command]).run().stderr.contains("read(")
    };
    assert!(reads_build("heal"));
    // What was hashed is forgotten at each full hour of uptime, which can fall between two runs.
    assert!(!reads_build("heal") || !reads_build("heal"));
    assert!(!reads_build("doctor") || !reads_build("doctor"));
    assert!(reads_build("sync"));

    sh(format!("printf altered | dd of={build} bs=1 seek=9000 conv=notrunc"));
    assert!(site.dir.try_run(["doctor"]).says("was altered"));
    site.dir.try_run(["heal"]).fails_with("was altered");
}

fn uninstall_removes_the_native_table(case: &str) {
    let site = Site::new(Maker::Native);
    let pod = site.start("web", Some(8080));
    let state = || {
        sh(
            "nft list tables | grep -c cni_shim || :; cat /proc/sys/net/ipv4/conf/cni0/route_localnet",
        )
    };
    if case == "unless-needed" {
        assert_eq!(site.dir.json(["uninstall"])["removed_native_table"], false);
        assert_eq!(state(), "1\n1");
        site.assert_serves(8080, "web");
        site.delete(pod);
        site.heal();
    } else {
        site.delete(pod);
        assert!(site.dir.run(["uninstall", "--dry-run"]).says("nftables table"));
        assert_eq!(state(), "1\n1");
        assert_eq!(site.dir.json(["uninstall"])["removed_native_table"], true);
    }
    assert_eq!(state(), "0\n0");
}
