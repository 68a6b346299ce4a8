//! When the runtime's DEL has returned, nothing of the pod is left, whatever has changed since its ADD.

use cni_shim_lab::Component::{self, Containerd2, Containerd16, Plugins19};
use cni_shim_lab::traffic::Protocol::Tcp;
use cni_shim_lab::{
    Containerd, PodSpec, Test, assert_nothing_left, cache, files, leases, records, sh,
};
use serde_json::json;

use crate::site::{BIN_DIR, Maker, POD_PORT, REFUSAL, Site, on_node, plant};

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(a_del_that_is_repeated_goes_to_the_pods_own_build_first),
        Test::new(a_plugin_that_fails_does_not_keep_the_others_from_their_del).needs([Containerd2]),
        Test::new(an_address_that_the_del_could_not_free_is_left_to_heal).needs([Containerd2]),
        Test::new(an_unchanged_chain_gets_one_del).needs([Containerd2]),
    ];
    for release in [Containerd16, Containerd2] {
        tests.push(Test::case(the_configuration_changes, release).needs([release]));
        tests.push(
            Test::case(an_installer_writes_over_the_native_portmap, release).needs([release]),
        );
    }
    tests.into_iter().map(on_node).collect()
}

fn spec(name: &str) -> PodSpec {
    PodSpec::new(name).host_port(Tcp, 8080, POD_PORT).bandwidth("100M", "100M")
}

fn the_configuration_changes(release: Component) {
    let site = Site::unmanaged(Maker::Iptables).with_firewall();
    let mut containerd = Containerd::start(release, BIN_DIR, &site.list);
    site.dir.run(["install"]);
    // So that it is the DEL which frees all, and not heal.
    let _held_off = site.dir.hold_heal_off();

    for change in ["portmap", "bandwidth", "firewall", "name"] {
        let pod = containerd.run(&spec(change));
        let mut list = site.list.clone();
        list["plugins"].as_array_mut().unwrap().retain(|plugin| plugin["type"] != change);
        if change == "name" {
            list["name"] = "renamed".into();
        }
        containerd.set_network(&list);
        containerd.delete(&pod);
        assert_nothing_left();
        assert_eq!(files::names(cache::RUNTIME), [""; 0], "{change}");
        containerd.set_network(&site.list);
    }
}

/// One pod is older than the file. The other is the file's, and the entry is back by its DEL.
fn an_installer_writes_over_the_native_portmap(release: Component) {
    let site = Site::unmanaged(Maker::Native);
    let containerd = Containerd::start(release, BIN_DIR, &site.list);
    files::write("/tmp/plugins.yaml", "plugins: [{native: true}]");
    site.dir.run(["apply", "/tmp/plugins.yaml"]);
    let held_off = site.dir.hold_heal_off();

    let before = containerd.run(&spec("before"));
    files::copy_program(Plugins19.path().join("portmap"), format!("{BIN_DIR}/portmap"));
    containerd.delete(&before);
    assert_nothing_left();

    let after = containerd.run(&spec("after"));
    site.dir.run(["sync"]);
    containerd.delete(&after);
    assert_nothing_left();
    drop(held_off);
}

fn a_plugin_that_fails_does_not_keep_the_others_from_their_del() {
    let site = Site::unmanaged(Maker::Iptables).with_plugin(json!({"type": "mesh"}));
    plant("mesh", REFUSAL);
    let mut containerd = Containerd::start(Containerd2, BIN_DIR, &site.list);
    site.dir.run(["install"]);
    let _held_off = site.dir.hold_heal_off();

    let pod = containerd.run(&spec("web"));
    let mut list = site.list.clone();
    list["plugins"].as_array_mut().unwrap().truncate(1);
    containerd.set_network(&list);
    containerd.delete(&pod);
    assert_nothing_left();
}

fn an_address_that_the_del_could_not_free_is_left_to_heal() {
    let site = Site::unmanaged(Maker::Iptables);
    let whereabouts = format!(
        r#"#!/bin/sh
        [ $CNI_COMMAND = DEL -a -e /run/down ] && {{ {REFUSAL}; }}
        [ $CNI_COMMAND = ADD ] || exec rm -f /run/pool/$CNI_CONTAINERID
        mkdir -p /run/pool; touch /run/pool/$CNI_CONTAINERID
        echo '{{"cniVersion": "1.0.0", "ips": [{{"address": "10.42.0.7/24"}}]}}'"#
    );
    files::write_program(format!("{BIN_DIR}/whereabouts"), whereabouts);
    let mut list = site.list.clone();
    list["plugins"][0]["ipam"] = json!({"type": "whereabouts"});
    let mut containerd = Containerd::start(Containerd2, BIN_DIR, &list);
    site.dir.run(["install"]);
    let pod = containerd.run(&PodSpec::new("web"));

    containerd.set_network(&site.list);
    files::write("/run/down", "");
    containerd.delete(&pod);
    assert_eq!(files::names("/run/pool"), [pod.id]);
    sh("rm /run/down");
    site.heal();
    assert_eq!([files::names("/run/pool"), files::names(cache::RUNTIME)], [[""; 0]; 2]);
    site.assert_idle();
}

fn an_unchanged_chain_gets_one_del() {
    let site = Site::unmanaged(Maker::Iptables);
    plant("portmap", "echo DEL >>/run/calls");
    site.take_over_with(&["portmap"]);
    let containerd = Containerd::start(Containerd2, BIN_DIR, &site.list);
    let pod = containerd.run(&spec("web"));
    // A provider renews its token beside the configuration.
    files::write("/etc/cni/net.d/provider-kubeconfig", "");
    containerd.stop(&pod.id).unwrap();
    assert_eq!(sh("cat /run/calls"), "DEL");
    site.dir.wait_for_heal();
}

fn a_del_that_is_repeated_goes_to_the_pods_own_build_first() {
    let mut site = Site::unmanaged(Maker::Iptables);
    site.list["plugins"] = json!([site.list["plugins"][0], site.list["plugins"][1]]);
    plant(
        "portmap",
        &format!(
            "echo $CNI_CONTAINERID >>/run/own; [ -e /run/cured/$CNI_CONTAINERID ] || {{ {REFUSAL}; }}"
        ),
    );
    site.take_over_with(&["portmap"]);
    let pods = ["cured", "incurable"].map(|name| site.start(name, None));
    for pod in &pods {
        site.dir.caller().del(&site.list, &pod.attachment, Some(&pod.result)).unwrap_err();
        records::age(
            format!("{BIN_DIR}/.cni-shim/attachments/{}", pod.attachment.container_id).as_ref(),
            600,
        );
    }
    site.dir.install(Plugins19.path().join("portmap"), "portmap@2");
    site.dir.run(["prune", "--keep", "0"]);
    files::write("/run/cured/cured", "");
    sh("rm /run/own");

    pods.into_iter().for_each(|pod| site.delete(pod));
    assert_eq!(sh("cat /run/own"), "cured\nincurable");
    assert_eq!(leases(), [""; 0]);
}
