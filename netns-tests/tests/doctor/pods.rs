//! Pods that fail under real containerd, and what they leave behind.

use std::fs::{self, File};
use std::thread;

use cni_shim_lab::Component::{Containerd2, Containerd16, Native};
use cni_shim_lab::traffic::{NEIGHBOUR, NODE, Protocol::Tcp, Server, probe, reach};
use cni_shim_lab::{Containerd, Pod, PodSpec, Test, files, node, records, sh, wait_for};
use serde_json::{Value, json};

use crate::fault::findings;
use crate::outage::{Outage, PORT, Site, assert_cut_off, assert_reaches, follow_remedy, outages};

const LEASES: &str = "/var/lib/cni/networks/cbr0";
const HOST_PORT: u16 = 8080;

pub fn all() -> Vec<Outage> {
    let lost = [
        Test::new(a_reload_takes_host_ports),
        Test::new(a_reload_takes_the_firewall_plugins_rules),
        Test::new(a_reload_takes_masquerade_rules).needs([Native]),
    ];
    let all = [
        outages("rules-lost", lost),
        outages("hostport-shadowed", [Test::new(a_dead_pods_rule_takes_a_live_pods_port)]),
        outages("pod-leftover", [Test::new(the_firewall_plugin_leaves_the_chain)]),
        outages("address-shared", [Test::new(a_deleted_lease_gives_two_pods_one_address)]),
        outages("state-file-empty", [Test::new(an_empty_file_fails_a_del).needs([Containerd16])]),
        outages("del-failing", [Test::new(a_del_keeps_failing)]),
        outages("sandbox-loop", [Test::new(a_pod_keeps_getting_new_sandboxes)]),
        outages("call-hanging", [Test::new(a_call_waits_for_a_lock)]),
    ];
    let with_runtime = |it: Outage| Outage { test: it.test.needs([Containerd2]), ..it };
    all.into_iter().flatten().map(with_runtime).collect()
}

impl Site {
    fn containerd(&self) -> Containerd {
        Containerd::start(Containerd2, self.stable.path(), &self.network)
    }

    fn set_plugin(&mut self, index: usize, plugin: Value) {
        let mut network = self.network.clone();
        network["plugins"][index] = plugin;
        self.set_network(network);
    }

    fn age(&self, container: &str, seconds: i64) {
        records::age(&self.stable.path().join(".cni-shim/attachments").join(container), seconds);
    }

    /// Doctor's finding with this severity and ID, among others.
    #[track_caller]
    fn finding(&self, expected: &str) -> Value {
        let output = self.stable.try_run(["doctor", "--json"]);
        let index = findings(&output).iter().position(|found| found == expected);
        output.json()["findings"][index.unwrap_or_else(|| panic!("{output:?}"))].take()
    }
}

fn serving(containerd: &Containerd, name: &str) -> (Pod, Server) {
    let pod = containerd.run(&PodSpec::new(name).host_port(Tcp, HOST_PORT, PORT));
    let server = Server::start(name, &pod.netns, PORT);
    (pod, server)
}

fn a_reload_takes_host_ports() {
    let site = Site::new();
    let containerd = site.containerd();
    containerd.run(&PodSpec::new("plain"));
    // A pod with no hostPort has nothing to lose.
    sh("nft flush ruleset");
    site.assert_silent();

    let _web = serving(&containerd, "web");
    reach(&site.lan, Tcp, (NODE, HOST_PORT));
    site.assert_silent();

    sh("nft flush ruleset");
    assert_eq!(probe(&site.lan, Tcp, (NODE, HOST_PORT)), None);
    follow_remedy(&site.assert_finds("error rules-lost", &["hostPort", ": default/web"]));
    reach(&site.lan, Tcp, (NODE, HOST_PORT));
    site.assert_silent();
}

fn a_reload_takes_the_firewall_plugins_rules() {
    let mut site = Site::new();
    site.set_plugin(2, json!({"type": "firewall", "backend": "iptables"}));
    sh("iptables -P FORWARD DROP");
    let pod = site.containerd().run(&PodSpec::new("pod"));
    assert_reaches(&pod.netns, NEIGHBOUR);
    site.assert_silent();

    sh("iptables -F");
    assert_cut_off(&pod.netns, NEIGHBOUR);
    follow_remedy(&site.finding("warning rules-lost"));
    assert_reaches(&pod.netns, NEIGHBOUR);
    site.assert_silent();
}

fn a_reload_takes_masquerade_rules() {
    let mut site = Site::new();
    site.stable.run(["install", "--native", "--only=bridge"]);
    site.configure("ipMasq", true);
    site.lan.sh("ip route del default");
    let pod = site.containerd().run(&PodSpec::new("pod"));
    assert_reaches(&pod.netns, NEIGHBOUR);
    site.assert_silent();

    sh("nft flush ruleset");
    assert_cut_off(&pod.netns, NEIGHBOUR);
    follow_remedy(&site.assert_finds("warning rules-lost", &["masquerade", "default/pod"]));
    assert_reaches(&pod.netns, NEIGHBOUR);
    site.assert_silent();
}

/// Deletes the pod while `cni-shim` cannot be run to tear it down as it was set up.
fn delete_unaided(site: &Site, containerd: &Containerd, pod: &Pod) {
    let program = site.stable.path().join("cni-shim");
    sh(format!("chmod -x {program:?}"));
    containerd.delete(pod);
    sh(format!("chmod +x {program:?}"));
}

fn a_dead_pods_rule_takes_a_live_pods_port() {
    let site = Site::new();
    let _held_off = site.stable.hold_heal_off();
    let mut containerd = site.containerd();
    // containerd sends DEL with the configuration of the moment, which here has no portmap.
    let (old, server) = serving(&containerd, "old");
    let mut without_portmap = site.network.clone();
    without_portmap["plugins"].as_array_mut().unwrap().remove(1);
    containerd.set_network(&without_portmap);
    drop(server);
    delete_unaided(&site, &containerd, &old);
    site.age(&old.id, 200);
    containerd.set_network(&site.network);
    // With no live pod on that port, the rule is only stale.
    containerd.run(&PodSpec::new("other").host_port(Tcp, HOST_PORT + 1, PORT));
    site.assert_finds("warning hostport-stale", &[]);

    let _new = serving(&containerd, "new");
    assert_eq!(probe(&site.lan, Tcp, (NODE, HOST_PORT)), None);
    let finding = site.finding("error hostport-shadowed");
    assert!(finding["cause"].as_str().unwrap().contains("8080/tcp of default/new"), "{finding}");
    follow_remedy(&finding);
    assert_eq!(reach(&site.lan, Tcp, (NODE, HOST_PORT)).server, "new");
    site.assert_silent();
}

fn the_firewall_plugin_leaves_the_chain() {
    let mut site = Site::new();
    let _held_off = site.stable.hold_heal_off();
    let without_firewall = site.network.clone();
    site.set_plugin(2, json!({"type": "firewall", "backend": "iptables"}));
    let mut containerd = site.containerd();
    let pod = containerd.run(&PodSpec::new("pod"));
    containerd.set_network(&without_firewall);
    site.assert_finds("warning chain-changed", &["without firewall"]);

    delete_unaided(&site, &containerd, &pod);
    follow_remedy(&site.assert_finds("warning pod-leftover", &["firewall rules for 10.42.0.2"]));
    assert!(!sh("iptables-save").contains("10.42.0.2"));
    site.assert_silent();
}

fn a_deleted_lease_gives_two_pods_one_address() {
    let site = Site::new();
    let containerd = site.containerd();
    // An address that passes from a deleted pod to a new one is no fault.
    let gone = containerd.run(&PodSpec::new("gone"));
    containerd.delete(&gone);
    sh(format!("rm {LEASES}/last_reserved_ip.0"));
    let first = containerd.run(&PodSpec::new("first"));
    assert_eq!(first.address, gone.address);
    site.assert_silent();

    sh(format!("rm {LEASES}/10.* {LEASES}/last_reserved_ip.0"));
    let second = containerd.run(&PodSpec::new("second"));
    assert_eq!(second.address, first.address);
    let says = ["default/first", "10.42.0.2", "except default/second"];
    site.assert_finds("error address-shared", &says);

    containerd.delete(&first);
    site.assert_silent();
}

fn an_empty_file_fails_a_del() {
    let site = Site::new();
    let containerd = Containerd::start(Containerd16, site.stable.path(), &site.network);
    let pod = containerd.run(&PodSpec::new("pod"));
    let cached = format!("/var/lib/cni/results/cbr0-{}-eth0", pod.id);
    // For a moment, the runtime's new file is empty too.
    files::write(&cached, "");
    site.assert_silent();

    // A power cut ends the pod, and leaves its newest files so.
    pod.netns.crash();
    site.age(&pod.id, 3600);
    sh("find /var/lib/cni -type f -exec touch -d '1 hour ago' {} +");
    let error = containerd.stop(&pod.id).unwrap_err();
    assert!(error.contains("unexpected end of JSON input"), "{error}");
    let finding = site.finding("warning state-file-empty");
    assert_eq!(finding["path"], cached);

    // The DEL of loopback went through just now, so heal would leave the lease to the runtime.
    site.age(&pod.id, 200);
    follow_remedy(&finding);
    containerd.delete(&pod);
    site.assert_silent();
}

fn a_del_keeps_failing() {
    let site = Site::new();
    let containerd = site.containerd();
    let (stuck, gone) =
        (containerd.run(&PodSpec::new("stuck")), containerd.run(&PodSpec::new("gone")));
    containerd.delete(&gone);
    site.age(&gone.id, 100);

    // host-local cannot take its lock.
    sh(format!("rm {LEASES}/lock; ln -s lock {LEASES}/lock"));
    containerd.stop(&stuck.id).unwrap_err();
    // One failure may pass.
    site.assert_silent();

    site.age(&stuck.id, 3600);
    containerd.stop(&stuck.id).unwrap_err();
    site.assert_finds("warning del-failing", &["default/stuck"]);

    sh(format!("rm {LEASES}/lock"));
    containerd.delete(&stuck);
    site.assert_silent();
}

fn a_pod_keeps_getting_new_sandboxes() {
    let site = Site::new();
    let containerd = site.containerd();
    // Short jobs come and go, and a pod may be restarted.
    for name in ["job-1", "job-2", "job-3", "web", "web"] {
        containerd.delete(&containerd.run(&PodSpec::new(name)));
    }
    site.assert_silent();

    for attempt in 0..5 {
        containerd.delete(&containerd.run(&PodSpec::with_uid("looping", &attempt.to_string())));
    }
    site.assert_finds("warning sandbox-loop", &["default/looping has had 5 sandboxes"]);

    // A loop that has stopped is no longer a fault.
    for container in files::names(site.stable.path().join(".cni-shim/attachments")) {
        site.age(&container, 100);
    }
    site.assert_silent();
}

fn a_call_waits_for_a_lock() {
    let site = Site::new();
    let containerd = site.containerd();
    let first = containerd.run(&PodSpec::new("first"));
    // A daemon that a plugin left running has the variables of the ADD that started it.
    let mut daemon = std::process::Command::new("sleep");
    daemon.arg("600").envs([("CNI_COMMAND", "ADD"), ("CNI_CONTAINERID", first.id.as_str())]);
    let _daemon = cni_shim_lab::Daemon::start(&mut daemon);
    node::let_time_pass(300);
    site.assert_silent();
    sh("umount /proc/uptime");

    let lock = File::open(format!("{LEASES}/lock")).unwrap();
    lock.lock().unwrap();
    thread::scope(|scope| {
        let lock = lock;
        let add = scope.spawn(|| containerd.run(&PodSpec::new("waiting")));
        wait_for("host-local to wait", || {
            fs::read_to_string("/proc/locks").unwrap().contains("->")
        });
        node::let_time_pass(300);
        assert!(!add.is_finished());
        let holder = format!("`kill -KILL {}`", std::process::id());
        site.assert_finds(
            "warning call-hanging",
            &["host-local", "ADD of default/waiting", &holder],
        );
        drop(lock);
        add.join().unwrap();
    });
    site.assert_silent();
}
