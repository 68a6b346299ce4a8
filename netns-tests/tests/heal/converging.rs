//! No fault makes every run fail without a remedy that works.

use std::process::{Command, Stdio};
use std::{fs, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use cni_shim_lab::Component::{Containerd2, Plugins19};
use cni_shim_lab::{Attachment, Containerd, Netns, PodSpec, Test, assert_nothing_left};
use cni_shim_lab::{cache, files, leases, leftovers, records, sh, wait_for};
use serde_json::json;

use crate::site::{
    BIN_DIR, LEASES, Maker, REFUSAL, Site, attachment, generated_id, on_node, outcomes, plant,
};

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(a_del_that_keeps_failing_has_a_remedy),
        Test::new(host_devices_ipam_gets_its_del),
        Test::case(multus_leads_to_a_delegates_ipam, "cached"),
        Test::case(multus_leads_to_a_delegates_ipam, "torn"),
        Test::new(an_orphan_with_host_locals_lock_is_ended),
        Test::new(a_clean_del_after_a_change_of_network_is_not_failing).needs([Containerd2]),
    ];
    for plugin in ["sbr", "uninstalled", "needs-a-namespace"] {
        tests.push(Test::case(a_plugin_that_cannot_serve_a_late_del_stops_nothing, plugin));
    }
    for maker in [Maker::Iptables, Maker::Legacy] {
        tests.push(Test::case(what_names_no_pod_is_freed, maker));
    }
    tests.into_iter().map(on_node).collect()
}

fn copy(plugin: &str) {
    files::copy_program(Plugins19.path().join(plugin), format!("{BIN_DIR}/{plugin}"));
}

fn a_plugin_that_cannot_serve_a_late_del_stops_nothing(plugin: &str) {
    let site = Site::unmanaged(Maker::Iptables).with_plugin(json!({"type": plugin}));
    plant(plugin, r#"[ -e "$CNI_NETNS" ] || exit 1"#);
    if plugin == "sbr" {
        copy(plugin);
    }
    site.start("web", Some(8080)).crash();
    if plugin == "uninstalled" {
        sh(format!("rm {BIN_DIR}/{plugin}"));
    }

    let heal = site.dir.run(["heal", "--grace", "0s"]);
    assert_nothing_left();
    site.assert_idle();
    let kept = usize::from(plugin == "uninstalled");
    assert_eq!(files::names("/var/lib/cni/set-aside").len(), kept);
    assert_eq!(heal.says("is not installed"), kept == 1, "{heal:?}");
}

fn a_del_that_keeps_failing_has_a_remedy() {
    let site = Site::unmanaged(Maker::Iptables).with_plugin(json!({"type": "mesh"}));
    plant("mesh", REFUSAL);
    site.start(&generated_id(1), Some(8080)).crash();

    let heal = site
        .dir
        .try_run(["heal", "--grace", "0s"])
        .fails_with("DEL of mesh failed: the daemon is away");
    // The plugin may have rules of its own that lead to the address.
    assert_eq!(leftovers(), ["lease: cbr0/10.42.0.2"]);
    sh(heal.stdout.split('`').nth(1).unwrap());
    site.heal();
    assert_nothing_left();
}

/// With no namespace, host-device returns before it has called its IPAM plugin.
fn host_devices_ipam_gets_its_del() {
    let mut site = Site::unmanaged(Maker::Iptables);
    copy("host-device");
    let whereabouts = r#"#!/bin/sh
        [ $CNI_COMMAND = ADD ] || exec rm -f /run/pool/$CNI_CONTAINERID
        mkdir -p /run/pool; touch /run/pool/$CNI_CONTAINERID
        echo '{"cniVersion": "1.0.0", "ips": [{"address": "198.51.100.7/24"}]}'"#;
    files::write_program(format!("{BIN_DIR}/whereabouts"), whereabouts);
    sh("ip link add nic type veth peer name wire");
    site.list["plugins"] =
        json!([{"type": "host-device", "device": "nic", "ipam": {"type": "whereabouts"}}]);
    site.start("web", None).crash();
    assert_eq!(files::names("/run/pool"), ["web"]);

    assert_eq!(outcomes(&site.heal(), "dead-pod"), ["done"]);
    assert_eq!(files::names("/run/pool"), [""; 0]);
    site.assert_idle();
}

/// The IPAM plugin is only in multus's own directory, and a power cut may have emptied its file.
fn multus_leads_to_a_delegates_ipam(file: &str) {
    let site = Site::unmanaged(Maker::Iptables);
    files::write_program(
        "/opt/multus/whereabouts",
        "#!/bin/sh\necho $CNI_COMMAND $CNI_IFNAME >>/run/calls",
    );
    let multus =
        json!({"name": "multus", "cniVersion": "1.0.0", "type": "multus", "binDir": "/opt/multus"});
    let lan = json!({"name": "lan", "cniVersion": "1.0.0", "type": "macvlan", "ipam": {"type": "whereabouts"}});
    let pod = Attachment::new(&generated_id(1), "/run/netns/gone");
    let (second, result) =
        (Attachment { ifname: "net1".into(), ..pod.clone() }, json!({"cniVersion": "1.0.0"}));
    cache::write(cache::RUNTIME, &multus, &pod, &result);
    cache::write(cache::MULTUS, &site.list, &pod, &result);
    cache::write(cache::MULTUS, &lan, &second, &result);
    let saved =
        [&site.list, &lan].map(|it| json!({"Bytes": BASE64_STANDARD.encode(it.to_string())}));
    files::write(format!("/var/lib/cni/multus/{}", pod.container_id), json!(saved).to_string());
    if file == "torn" {
        files::write(cache::path(cache::MULTUS, &lan, &second), "");
    }

    assert_eq!(outcomes(&site.heal(), "dead-pod"), ["done"]);
    assert_eq!(sh("cat /run/calls"), "DEL net1");
    site.assert_idle();
}

/// Both plugins left the chain before the pod's DEL.
fn what_names_no_pod_is_freed(maker: Maker) {
    let mut site = Site::new(maker).with_firewall();
    site.configure();
    let limits = json!({"egressRate": 8_000_000, "egressBurst": 800_000});
    site.list["plugins"][2] = json!({"type": "bandwidth", "runtimeConfig": {"bandwidth": limits}});
    let _live = site.start("live", None);
    // Not even a live pod that no file tells of loses anything, and nor does the operator.
    sh(format!("rm {}/*", cache::RUNTIME));
    for rule in ["-s 203.0.113.9 -j ACCEPT", "-s 203.0.113.8 -j DROP", "-d 203.0.113.8 -j DROP"] {
        sh(format!("iptables -A CNI-FORWARD {rule}"));
    }
    let without_counts =
        || Vec::from_iter(leftovers().into_iter().filter(|it| !it.starts_with("nft")));
    let before = without_counts();
    let gone = site.start("gone", None);
    site.list["plugins"].as_array_mut().unwrap().truncate(1);
    site.delete(gone);

    let doctor = site.dir.run(["doctor"]);
    assert!(
        doctor.says("the link bwp") && doctor.says("firewall rules for 10.42.0.3"),
        "{doctor:?}"
    );
    assert_eq!(site.findings(), ["pod-leftover"]);
    assert_eq!(outcomes(&site.dir.json(["heal"]), "leftover"), ["done", "done"]);
    assert_eq!(without_counts(), before);
    assert_eq!(site.findings(), [""; 0]);
}

/// The runtime gave up on an ADD and killed its own child, but not that child's.
fn an_orphan_with_host_locals_lock_is_ended() {
    let site = Site::new(Maker::Iptables);
    site.configure();
    let first = site.start("first", None);
    let mut orphan = Command::new("flock");
    orphan.args([&format!("{LEASES}/lock"), "sleep", "600"]).stdout(Stdio::piped());
    let mut orphan =
        orphan.envs([("CNI_COMMAND", "ADD"), ("CNI_CONTAINERID", "abandoned")]).spawn().unwrap();
    let locks = || fs::read_to_string("/proc/locks").unwrap();
    wait_for("the lock", || sh(format!("flock -n {LEASES}/lock true || echo held")) == "held");

    thread::scope(|scope| {
        let del = scope.spawn(|| site.delete(first));
        wait_for("the DEL to wait", || locks().contains("->"));
        cni_shim_lab::node::let_time_pass(300);
        // While its caller listens, it is only named.
        site.heal();
        assert!(orphan.try_wait().unwrap().is_none());
        drop(orphan.stdout.take());

        let doctor = site.dir.run(["doctor"]);
        let is_named = doctor.says("ADD of sandbox abandoned") && !doctor.says("default/first");
        let report = site.try_heal();
        if outcomes(&report.json(), "orphaned-call").is_empty() {
            sh(format!("kill -KILL $(cat /proc/{0}/task/{0}/children) {0}", orphan.id()));
        }
        assert!(is_named && doctor.says("cni-shim heal"), "{doctor:?}");
        assert_eq!(outcomes(&report.ok().json(), "orphaned-call"), ["done"]);
        del.join().unwrap();
    });
    assert!(!orphan.wait().unwrap().success());
    assert_eq!(leases(), [""; 0]);
    site.dir.caller().add(&site.list, &attachment(&Netns::new("next"), None)).unwrap();
}

/// The runtime removes only the cache file of the network that it has now.
fn a_clean_del_after_a_change_of_network_is_not_failing() {
    let site = Site::new(Maker::Iptables);
    let mut containerd = Containerd::start(Containerd2, BIN_DIR, &site.list);
    let pod = containerd.run(&PodSpec::new("web"));
    files::write_program(format!("{BIN_DIR}/multus"), "#!/bin/sh\ncat >/dev/null");
    let multus = json!({"type": "multus", "binDir": BIN_DIR, "delegates": [site.list]});
    containerd.set_network(&json!({"name": "multus", "cniVersion": "1.0.0", "plugins": [multus]}));
    containerd.delete(&pod);
    // multus would have passed the DEL on.
    let attachment = Attachment::new(&pod.id, "");
    site.dir.caller().del(&site.list, &attachment, None).unwrap();
    records::age(format!("{BIN_DIR}/.cni-shim/attachments/{}", pod.id).as_ref(), 100);

    assert_eq!(files::names(cache::RUNTIME).len(), 1);
    assert!(!site.findings().contains(&"del-failing".into()));
    assert_eq!(outcomes(&site.heal(), "dead-pod"), ["done"]);
}
