//! Live pods get their rules back.

use std::net::Ipv4Addr;

use cni_shim_lab::Component::{self, Containerd2, Containerd16};
use cni_shim_lab::traffic::Protocol::{Tcp, Udp};
use cni_shim_lab::traffic::{NEIGHBOUR, NODE, Server, probe, reach};
use cni_shim_lab::{Containerd, Netns, PodSpec, Test, assert_nothing_left, files, leftovers, sh};

use crate::site::{BIN_DIR, Maker, POD_PORT, Site, on_node, outcomes};

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(the_build_that_made_a_rule_makes_it_again),
        Test::new(upstreams_masquerade_is_reported_as_beyond_repair),
        Test::new(a_pod_whose_del_has_begun_gets_nothing_back),
    ];
    for maker in [Maker::Iptables, Maker::Legacy, Maker::Nftables, Maker::Native] {
        tests.push(Test::case(a_partial_flush_doubles_no_rule, maker));
    }
    tests.push(Test::new(portmap_may_be_in_the_networks_own_directory).needs([Containerd2]));
    tests.push(Test::new(multus_may_keep_its_cache_elsewhere));
    for release in [Containerd16, Containerd2] {
        for maker in [Maker::Iptables, Maker::Nftables, Maker::Native] {
            let name = format!("restoring::a_flush_and_then_a_crash::{release}::{maker}");
            tests.push(
                Test::named(name, move || a_flush_and_then_a_crash(release, maker))
                    .needs([release]),
            );
        }
    }
    tests.into_iter().map(on_node).collect()
}

/// Each rule of a pod, as often as it stands.
fn rules() -> Vec<String> {
    let without_counters = |rule: &String| {
        Vec::from_iter(rule.split(' ').filter(|it| it.parse::<u64>().is_err())).join(" ")
    };
    let mut rules = Vec::from_iter(leftovers().iter().map(without_counters));
    rules.sort();
    rules
}

fn a_flush_and_then_a_crash(release: Component, maker: Maker) {
    let mut site = Site::new(maker).with_firewall().with_last_address(3);
    site.list["plugins"][0]["ipMasq"] = (maker == Maker::Native).into();
    let _neighbour = Server::start("neighbour", &site.lan, 80);
    let containerd = Containerd::start(release, BIN_DIR, &site.list);
    let spec = |name: &str, port| {
        let spec = PodSpec::new(name).host_port(Tcp, port, POD_PORT).host_port(Udp, port, POD_PORT);
        spec.bandwidth("100M", "100M")
    };
    let pods = [8001, 8002].map(|port| (port, containerd.run(&spec(&format!("web-{port}"), port))));
    let servers = pods.each_ref().map(|(_, pod)| Server::start(&pod.id, &pod.netns, POD_PORT));
    let before = rules();
    site.assert_idle();

    let flush = if (release, maker) == (Containerd16, Maker::Iptables) {
        "iptables -t nat -F; iptables -F"
    } else {
        "nft flush ruleset"
    };
    sh(format!("{flush}; iptables -P FORWARD DROP"));
    assert_eq!(probe(&site.lan, Tcp, (NODE, 8001)), None);
    assert_eq!(site.dir.try_run(["heal", "--dry-run", "--exit-code"]).status.code(), Some(3));
    assert_eq!(probe(&site.lan, Tcp, (NODE, 8001)), None);

    assert!(site.dir.run(["heal"]).says("done: restore the hostPort rules of default/web-8001"));
    for (_, pod) in &pods {
        let seen = reach(&pod.netns, Tcp, (NEIGHBOUR, 80)).client;
        assert_eq!(seen, if maker == Maker::Native { NODE.into() } else { pod.address });
    }
    // The firewall plugin lets only the pods' own connections through.
    sh("iptables -P FORWARD ACCEPT");
    for (port, pod) in &pods {
        for protocol in [Tcp, Udp] {
            assert_eq!(reach(&site.lan, protocol, (NODE, *port)).server, pod.id);
        }
    }
    assert_eq!(rules(), before);
    site.assert_idle();

    drop(servers);
    pods.iter().for_each(|(_, pod)| pod.netns.crash());
    let error = containerd.try_run(&PodSpec::new("refused")).unwrap_err();
    assert!(error.contains("no IP addresses available"), "{error}");
    let report = site.heal();
    assert_eq!(outcomes(&report, "dead-pod"), ["done", "done"], "{report:#}");
    assert_nothing_left();
    site.assert_idle();

    let next = containerd.run(&spec("next", 8001));
    containerd.run(&PodSpec::new("last"));
    let _server = Server::start("next", &next.netns, POD_PORT);
    site.assert_serves(8001, "next");
}

/// Each flush breaks the way from the LAN, from the node, or from the node's 127.0.0.1.
fn a_partial_flush_doubles_no_rule(maker: Maker) {
    let site = Site::new(maker).with_ipv6();
    let _pod = site.start("web", Some(8080));
    let before = rules();
    site.assert_idle();
    let (command, parts) = match maker {
        Maker::Iptables | Maker::Legacy => {
            ("iptables -t nat -F", "PREROUTING POSTROUTING CNI-HOSTPORT-SETMARK CNI-HOSTPORT-MASQ")
        }
        Maker::Nftables => {
            ("nft flush chain ip cni_hostport", "prerouting hostports_all masquerading")
        }
        Maker::Native => ("nft flush chain inet cni_shim", "output hostport_snat loopback_guard"),
    };
    let mut flushes = Vec::from_iter(parts.split(' ').map(|part| format!("{command} {part}")));
    if maker == Maker::Native {
        flushes.extend(
            [
                "table inet cni_shim",
                "set inet cni_shim snat_sources4",
                "map inet cni_shim hostports4",
            ]
            .map(|it| format!("nft flush {it}")),
        );
    }
    for flush in flushes {
        sh(&flush);
        let report = site.heal();
        assert_eq!(outcomes(&report, "lost-rules"), ["done"], "{flush}: {report:#}");
        site.assert_serves(8080, "web");
        for address in [NODE, Ipv4Addr::LOCALHOST] {
            assert_eq!(reach(&Netns::host(), Tcp, (address, 8080)).server, "web");
        }
        assert_eq!(rules(), before, "{flush}");
    }
    site.assert_idle();
}

/// libcni runs such a plugin, but leaves it out of its cache.
fn portmap_may_be_in_the_networks_own_directory() {
    let mut site = Site::new(Maker::Iptables);
    let portmap = site.list["plugins"].as_array_mut().unwrap().remove(1);
    files::write("/etc/cni/net.d/cbr0/portmap.conf", portmap.to_string());
    let containerd = Containerd::start(Containerd2, BIN_DIR, &site.list);
    let pod = containerd.run(&PodSpec::new("web").host_port(Tcp, 8080, POD_PORT));
    let _server = Server::start("web", &pod.netns, POD_PORT);
    site.assert_serves(8080, "web");
    site.assert_idle();

    sh("nft flush ruleset");
    assert_eq!(outcomes(&site.heal(), "lost-rules"), ["done"]);
    site.assert_serves(8080, "web");
}

fn multus_may_keep_its_cache_elsewhere() {
    let site = Site::unmanaged(Maker::Iptables);
    let pod = site.start_under_multus("web", Some(8080), "/opt/multus");
    sh("nft flush ruleset");
    assert_eq!(outcomes(&site.heal(), "lost-rules"), ["done"]);
    site.assert_serves(8080, "web");

    pod.crash();
    site.heal();
    assert_nothing_left();
    assert_eq!(sh("find /opt/multus /var/lib/cni/results -type f"), "");
}

fn the_build_that_made_a_rule_makes_it_again() {
    let site = Site::new(Maker::Nftables);
    let go = site.start("go", Some(8001));
    site.dir.run(["install", "--native"]);
    sh("nft flush ruleset");
    site.heal();
    site.assert_serves(8001, "go");
    assert_eq!(sh("nft list tables | grep cni_"), "table ip cni_hostport");
    site.delete(go);
    assert_nothing_left();
}

fn upstreams_masquerade_is_reported_as_beyond_repair() {
    let mut site = Site::new(Maker::Iptables);
    site.list["plugins"][0]["ipMasq"] = true.into();
    let _pod = site.start("web", Some(8080));
    site.assert_idle();
    sh("nft flush ruleset");
    let heal = site
        .dir
        .try_run(["heal"])
        .fails_with("left alone: restore the masquerade rules of default/web");
    assert!(heal.says("recreate the pod"), "{heal:?}");
    site.assert_serves(8080, "web");
}

fn a_pod_whose_del_has_begun_gets_nothing_back() {
    let mut site = Site::new(Maker::Native);
    let pod = site.start("web", Some(8080));
    site.list["plugins"].as_array_mut().unwrap().remove(0);
    site.dir.caller().del(&site.list, &pod.attachment, Some(&pod.result)).unwrap();
    assert_eq!(outcomes(&site.heal(), "lost-rules"), [""; 0]);
    assert_eq!(probe(&site.lan, Tcp, (NODE, 8080)), None);
}
