//! What every plugin of the bundle does before it touches the network.

use std::process::Command;

use cni_shim_lab::{Attachment, Caller, Component, Netns, Run, Test, assert_nothing_left, sh};
use serde_json::json;

use crate::support::*;

pub fn tests() -> Vec<Test> {
    vec![
        on_node(Test::new(versions_are_those_of_go)),
        on_node(Test::new(loopback_answers_in_the_shape_of_the_version_asked)),
        on_node(Test::new(protocol_errors_have_the_codes_of_go)),
        on_node(Test::new(the_hosts_own_namespace_is_refused_before_any_work)),
        on_node(Test::new(unsupported_options_are_refused_by_name)),
        Test::new(the_binary_explains_itself).needs([Component::Native]),
    ]
}

fn versions_are_those_of_go() {
    let ask = |caller: Caller, name| {
        caller.command(name, "VERSION", &Attachment::default()).run().ok().json()
    };
    for name in NAMES.into_iter().filter(|name| *name != "flannel") {
        let expected = merged(ask(go(), name), json!({"cni-shim.checksConfig": true}));
        assert_eq!(ask(native(), name), expected);

        let banner = native().command(name, "", &Attachment::default()).run().ok().stderr;
        // Nomad takes the first word that is a version for upstream's.
        assert!(banner.starts_with(&format!("CNI {name} plugin v1.9.1 ")), "{banner}");
    }
}

fn loopback_answers_in_the_shape_of_the_version_asked() {
    let pod = Netns::new("pod").attachment();
    let add = |version| {
        let config = json!({"type": "loopback", "name": "lo", "cniVersion": version});
        native().call("ADD", &config, &pod).ok().json()
    };
    assert_eq!(add("0.2.0")["ip4"], json!({"ip": "127.0.0.1/8"}));
    assert_eq!(
        add("0.3.1")["ips"][1],
        json!({"version": "6", "interface": 0, "address": "::1/128"})
    );
}

fn protocol_errors_have_the_codes_of_go() {
    let pod = Netns::new("pod").attachment();
    let old = r#"{"name": "net", "cniVersion": "1.0.0"}"#;
    let new = r#"{"name": "net", "cniVersion": "1.1.0"}"#;
    for (verb, variable, value, config, code) in [
        ("FETCH", "CNI_ARGS", "", new, 4),
        ("ADD", "CNI_CONTAINERID", "", new, 4),
        ("ADD", "CNI_CONTAINERID", "../pod", new, 4),
        ("ADD", "CNI_NETNS", "", new, 4),
        ("CHECK", "CNI_NETNS", "", new, 4),
        ("STATUS", "CNI_PATH", "", new, 4),
        ("ADD", "CNI_ARGS", "", "", 6),
        ("ADD", "CNI_ARGS", "", "[]", 6),
        ("DEL", "CNI_ARGS", "", r#"{"name": 1}"#, 6),
        ("DEL", "CNI_ARGS", "", "{}", 7),
        ("GC", "CNI_ARGS", "", old, 1),
        ("STATUS", "CNI_ARGS", "", old, 1),
        ("DEL", "CNI_NETNS", "/proc/self/ns/net", new, 8),
    ] {
        for caller in [go(), native()] {
            let output =
                caller.command("loopback", verb, &pod).env(variable, value).run_with(config);
            assert!(!output.success() && output.json()["code"] == code, "{config}: {output:?}");
        }
    }
}

fn the_hosts_own_namespace_is_refused_before_any_work() {
    let host = Attachment::new("pod", Netns::host().path());
    let config = json!({"type": "loopback", "name": "net", "cniVersion": "1.1.0"});
    let lo_is_up = || sh("ip link show lo").contains(",UP");
    native().call("DEL", &config, &host).fails_with("own namespace");
    assert!(lo_is_up());

    let mut overridden = native().command("loopback", "DEL", &host);
    overridden.env("CNI_NETNS_OVERRIDE", "true").run_with(config.to_string()).ok();
    assert!(!lo_is_up());
}

fn unsupported_options_are_refused_by_name() {
    let pod = Netns::new("pod").attachment();
    let check_config = |name, config: String| {
        native().command(name, "", &Attachment::default()).arg("--check-config").run_with(config)
    };
    let options = json!({"vlan": 7, "vlanTrunk": [{"id": 7}], "macspoofchk": true});
    for (option, value) in options.as_object().unwrap() {
        let config = bridge(json!({option.to_uppercase(): value}));
        let refusal =
            native().add(&list([config.clone()]), &pod).unwrap_err().fails_with(option).json();
        assert_eq!(refusal["code"], 2);
        assert_eq!(check_config("bridge", config.to_string()).fails_with(option).json(), refusal);
    }
    for name in NAMES {
        assert_eq!(check_config(name, json!({"type": name}).to_string()).ok().stdout, "");
    }
    assert_eq!(sh("ip -brief link show type bridge"), "");
    assert_nothing_left();
}

fn the_binary_explains_itself() {
    let program = || Command::new(Component::Native.path());
    let usage = program().run().ok();
    assert!(NAMES.iter().all(|name| usage.says(name)) && usage.says("ln -s"), "{usage:?}");
    program().env("CNI_COMMAND", "VERSION").run().fails_with("one of these names");
}
