//! Requests good and bad, and what a call costs the node.

use std::process::Command;

use cni_shim_lab::Component::Program;
use cni_shim_lab::{Run, Test, assert_nothing_left, sh};
use serde_json::{Value, json};

use crate::site::{self, Plugins, Pod, Ports, mapping, on_site, tcp};

pub fn tests() -> Vec<Test> {
    on_site([
        Test::new(results_and_error_codes_are_gos),
        Test::new(what_cannot_be_native_is_refused),
        Test::new(a_failed_add_leaves_nothing),
        Test::new(add_needs_no_route_to_the_pod),
        Test::new(a_call_is_one_batch_and_no_process).needs([Program("strace")]),
    ])
}

fn results_and_error_codes_are_gos() {
    let with_mapping = |mapping| Ports::imaginary("pod", 2, [mapping]);
    let with_key = |key, value| with_mapping(tcp(8080)).with(key, value);
    let in_version = |version: &str, mut result: Value| {
        result["cniVersion"] = version.into();
        with_key("cniVersion", json!(version)).with("prevResult", result)
    };
    let versioned = json!({"ips": [{"version": "4", "address": "10.42.0.2/24"}], "dns": {}});
    let good = [
        Ports::imaginary("pod", 2, []),
        with_mapping(json!({"HostPort": 1, "ContainerPort": 2, "Protocol": "udp", "HostIP": ""})),
        with_mapping(mapping("TCP", "::ffff:192.0.2.1", 65535)),
        with_mapping(mapping("6", "2001:db8::1", 1)),
        with_mapping(mapping("tcp", "localhost", 8080)),
        with_key("runtimeConfig", Value::Null),
        with_key("prevResult", json!({"cniVersion": "1.1.0"})),
        with_key("backend", json!("nftables")),
        with_key("markMasqBit", json!(31)),
        with_key("conditionsV4", json!([])),
        in_version("0.3.1", versioned.clone()),
        in_version("0.4.0", versioned),
        in_version("0.2.0", json!({"ip4": {"ip": "10.42.0.2/24"}, "dns": {}})),
    ];
    let bad = [
        with_mapping(tcp(0)),
        with_mapping(json!({"hostPort": 70000, "containerPort": 80, "protocol": "tcp"})),
        with_mapping(json!({"hostPort": 80, "containerPort": -1, "protocol": "tcp"})),
        with_mapping(json!({"hostPort": "80", "containerPort": 80, "protocol": "tcp"})),
        with_mapping(mapping("", "", 8080)),
        with_mapping(mapping("icmp", "", 8080)),
        with_key("prevResult", Value::Null),
        with_key("backend", json!("pf")),
        with_key("markMasqBit", json!(32)),
        with_key("markMasqBit", json!(13)).with("externalSetMarkChain", "KUBE-MARK-MASQ"),
        with_key("snat", json!("yes")),
    ];
    for (accepted, requests) in [(true, &good[..]), (false, &bad[..])] {
        for request in requests {
            let ours = request.call("ADD");
            assert_eq!(ours.success(), accepted, "{}: {}", request.config, ours.stdout);
            request.del();
            assert_nothing_left();

            let go = request.clone().by(Plugins::Go);
            let theirs = go.call("ADD").json();
            go.call("DEL");
            let part = |answer: Value| if accepted { answer } else { answer["code"].clone() };
            assert_eq!(part(ours.json()), part(theirs), "{}", request.config);
        }
    }
}

fn what_cannot_be_native_is_refused() {
    let options = [
        ("backend", json!("iptables")),
        ("externalSetMarkChain", json!("MY-MARK-MASQ")),
        ("conditionsV4", json!(["!", "-d", "192.0.2.0/24"])),
        ("conditionsV6", json!(["ip6", "daddr", "!=", "fc00::/7"])),
    ];
    let preflight = |ports: &Ports| {
        let mut command = ports.caller.command("portmap", "", &ports.attachment);
        command.arg("--check-config").run_with(ports.config.to_string())
    };
    let plain = Ports::imaginary("pod", 2, [tcp(8080)]);
    preflight(&plain).ok();
    for (option, value) in options {
        let ports = plain.clone().with(option, value);
        assert_eq!(ports.call("ADD").fails_with(option).json()["code"], 2);
        assert_eq!(preflight(&ports).fails_with(option).json()["code"], 2);
        // Such a pod is upstream's, and CHECK must give it no rules that ignore the option.
        ports.call("CHECK").ok();
        ports.del();
    }
    assert_eq!(sh("nft list ruleset"), "");
}

fn a_failed_add_leaves_nothing() {
    Ports::imaginary("pod", 2, [tcp(8080), tcp(0)]).call("ADD").fails_with("hostPort 0");
    let subnet = mapping("tcp", "192.0.2.0/24", 8081);
    let in_ipv6 = json!({"cniVersion": "1.1.0", "ips": [{"address": "fd42::2/64"}]});
    let ports = Ports::imaginary("pod", 2, [tcp(8080), subnet]).with("prevResult", in_ipv6);
    ports.call("ADD").fails_with("invalid hostIP");
    assert_eq!(sh("nft list ruleset"), "");

    site::lan();
    let pod = Pod::new("pod");
    sh("mount -o remount,bind,ro /proc/sys/net");
    pod.ports([tcp(8080)]).call("ADD").fails_with("route_localnet");
    assert!(!sh("nft list ruleset").contains("cbr0 pod"));
}

fn a_call_is_one_batch_and_no_process() {
    let trace = |verb, ports: &Ports| {
        let plugin = ports.caller.command("portmap", verb, &ports.attachment);
        let mut strace = Command::new("strace");
        strace.args(["-f", "-e", "trace=execve,socket,sendto"]).arg(plugin.get_program());
        strace.envs(plugin.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let trace = strace.run_with(ports.config.to_string()).ok().stderr;
        ["execve(", "BATCH_BEGIN", "socket("].map(|call| trace.matches(call).count())
    };
    for verb in ["ADD", "CHECK", "DEL"] {
        assert_eq!(trace(verb, &Ports::imaginary("pod", 2, [])), [1, 0, 0], "{verb}");
        let ports = Ports::imaginary("pod", 2, [tcp(8080), mapping("udp", "", 53)]);
        assert_eq!(trace(verb, &ports)[..2], [1, usize::from(verb != "CHECK")], "{verb}");
    }
}

fn add_needs_no_route_to_the_pod() {
    for kind in ["unreachable", "blackhole", "prohibit"] {
        sh(format!("ip route replace {kind} 10.42.0.0/24"));
        let ports = Ports::imaginary("pod", 2, [tcp(8080)]).add();
        ports.call("CHECK").ok();
        ports.del();
    }
}
