//! `cni-shim test`.

use std::fs;
use std::path::Path;
use std::process::Command;

use cni_shim_lab::Component::{Native, Plugins19, Shim};
use cni_shim_lab::{Run, Test, files, network, sh, traffic};
use serde_json::{Value, json};

use crate::configs;
use crate::support::*;

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(takes_every_step_in_both_families),
        Test::new(tries_a_bundle_and_leaves_it_inactive),
        Test::new(a_bad_configuration_fails_in_the_plugins_words),
        Test::new(tries_definitions_with_stand_ins),
        Test::new(expects_only_what_the_configuration_promises),
        Test::new(a_pod_that_brings_its_address_can_reach_the_routes_gateways),
        Test::new(tries_the_delegates_of_multus),
        Test::new(follows_the_meta_plugin_form),
        Test::new(runs_before_flannel_has_a_subnet),
        Test::new(needs_no_program_but_the_plugins),
        Test::new(says_what_is_wrong_with_its_input),
    ];
    let faults = [
        Fault::KeepsLink,
        Fault::KeepsMapping,
        Fault::MapsNothing,
        Fault::LoopbackStaysDown,
        Fault::Floods,
        Fault::Crashes,
    ];
    tests.extend(faults.map(|fault| Test::case(finds, fault)));
    tests.into_iter().map(on_node).collect()
}

fn takes_every_step_in_both_families() {
    let mut config = configs::prepare("k3s-dual");
    config["cniVersion"] = "1.1.0".into();
    config["plugins"][0]["delegate"]["ipMasq"] = true.into();
    let dir = node(&config);

    let report = dir.json(["test"]);
    assert_eq!(
        passed_steps(tried(&report, "cni-loopback")),
        ["ADD pod 1", "pod 1 to itself", "DEL pod 1"]
    );
    let paths =
        ["pod 1 to gateway", "pod 2 to gateway", "pod 1 to pod 2", "pod to LAN", "LAN to hostPort"];
    let traffic =
        ["IPv4", "IPv6"].map(|family| paths.map(|path| format!("{path} ({family})")).join(", "));
    assert_eq!(
        passed_steps(tried(&report, "cbr0")).join(", "),
        format!(
            "STATUS, ADD pod 1, address of pod 1, ADD pod 2, address of pod 2, {}, \
             CHECK pod 2, DEL pod 1, DEL pod 2, no lease left, no link left, no mapping left",
            traffic.join(", ")
        )
    );
    let text = dir.run(["test"]).stdout;
    let line = text.lines().find(|line| line.contains("LAN to hostPort (IPv6)")).unwrap();
    assert!(line.trim().starts_with("ok") && line.ends_with(" ms"), "{text}");
    assert!(text.ends_with("Passed 24 steps\n"), "{text}");
}

fn tries_a_bundle_and_leaves_it_inactive() {
    let dir = node(&network::bridge_chain("1.0.0"));
    dir.command(["install", "--no-activate", "--as", "bad@1"])
        .arg(Fault::AddFails.write())
        .run()
        .ok();
    let active = dir.which("bridge");

    let output =
        dir.try_run(["test", "bad@1"]).fails_with("bridge: out of cheese (the active builds pass)");
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(dir.which("bridge"), active);
    assert_eq!(dir.json(["test"])["passed"], true);
}

fn finds(fault: Fault) {
    let dir = node(&network::bridge_chain("1.0.0"));
    let (plugin, step, words) = fault.symptom();
    files::copy_program(fault.write(), dir.path().join(plugin));

    let report = dir.try_run(["test", "--json"]).fails_with(words).json();
    let networks = report["networks"].as_array().unwrap().iter();
    let mut steps = networks.flat_map(|network| network["steps"].as_array().unwrap());
    let failed = steps.find(|step| step["result"] != "passed").unwrap();
    assert_eq!((&failed["step"], &failed["plugin"]), (&json!(step), &json!(plugin)), "{report:#}");
}

fn a_bad_configuration_fails_in_the_plugins_words() {
    let dir = node(&Value::Null);
    add_go_plugins(&["bridge", "macvlan"]);
    for (changes, words) in [
        (json!({"mtu": "1450"}), "cannot unmarshal string into Go struct field NetConf.mtu"),
        (json!({"bridge": "a-name-of-16-byte"}), "numerical result out of range"),
        (json!({"type": "macvlan", "master": "eth7"}), "Link not found"),
        (json!({"type": "brigde"}), "brigde: not installed"),
    ] {
        let mut config = network::bridge_chain("1.0.0");
        config["plugins"][0].as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        set_network(&config);
        assert_eq!(dir.try_run(["test"]).fails_with(words).status.code(), Some(1));
    }
}

fn definition(name: &str, config: Value) -> String {
    format!(
        "---\napiVersion: k8s.cni.cncf.io/v1\nkind: NetworkAttachmentDefinition\n\
         metadata: {{name: {name}}}\nspec:\n  config: '{config}'\n"
    )
}

fn tries_definitions_with_stand_ins() {
    let dir = node(&network::bridge_chain("1.0.0"));
    traffic::lan();
    add_go_plugins(&["macvlan"]);
    write_plugin(dir.path().join("whereabouts"), "exit 1");
    let lan = |mtu: u32| {
        let ipam = json!({"type": "whereabouts", "range": "2001:db8::10-2001:db8::20/64"});
        let config = json!({"cniVersion": "0.4.0", "type": "macvlan", "master": "lan0", "mtu": mtu, "ipam": ipam});
        definition("lan", config)
    };

    let report = dir.command(["test", "-", "--json"]).run_with(lan(1500)).ok().json();
    let lan_report = tried(&report, "lan");
    let steps = passed_steps(lan_report);
    assert!(
        steps.contains(&"pod 1 to gateway (IPv6)") && steps.contains(&"pod 1 to pod 2 (IPv6)"),
        "{steps:?}"
    );
    assert_eq!(lan_report["plugins"], json!(["macvlan"]));
    assert!(lan_report["not_tried"][0].as_str().unwrap().starts_with("whereabouts"));

    // The stand-in for the master has the real one's MTU.
    files::write("/tmp/jumbo.yaml", lan(9000));
    dir.try_run(["test", "/tmp/jumbo.yaml"]).fails_with("invalid MTU 9000");
    sh("ip link set lan0 mtu 9000");
    dir.run(["test", "/tmp/jumbo.yaml"]);
}

fn expects_only_what_the_configuration_promises() {
    let dir = node(&network::bridge_chain("1.0.0"));
    add_go_plugins(&["bridge", "macvlan", "static", "sbr", "firewall"]);
    let pool = json!({"type": "host-local", "subnet": "10.9.0.0/24"});
    let one = json!({"type": "host-local", "subnet": "10.9.0.0/24", "rangeStart": "10.9.0.7", "rangeEnd": "10.9.0.7"});
    let fixed =
        json!({"type": "static", "addresses": [{"address": "10.9.0.7/24", "gateway": "10.9.0.1"}]});
    let routed = json!({"type": "bridge", "isDefaultGateway": true, "ipam": pool});
    let marking = json!({"type": "portmap", "capabilities": {"portMappings": true}, "externalSetMarkChain": "KUBE-MARK-MASQ"});
    let networks = [
        ("layer-2", json!([{"type": "bridge"}])),
        ("no-gateway", json!([{"type": "bridge", "ipam": pool}])),
        (
            "isolated",
            json!([{"type": "bridge", "isGateway": true, "portIsolation": true, "ipam": pool}]),
        ),
        ("private", json!([{"type": "macvlan", "mode": "private", "ipam": pool}])),
        ("one-address", json!([{"type": "macvlan", "ipam": one}])),
        ("static", json!([{"type": "macvlan", "ipam": fixed}])),
        (
            "ips",
            json!([{"type": "macvlan", "capabilities": {"ips": true}, "ipam": {"type": "static"}}]),
        ),
        (
            "ranges",
            json!([{"type": "bridge", "capabilities": {"ipRanges": true}, "ipam": {"type": "host-local"}}]),
        ),
        ("source-routed", json!([{"type": "macvlan", "ipam": pool}, {"type": "sbr"}])),
        ("node-rules", json!([routed, marking, {"type": "firewall", "backend": "firewalld"}])),
    ];
    let list = |plugins: &Value| json!({"cniVersion": "0.3.1", "plugins": plugins});
    let definitions: String =
        networks.iter().map(|(name, it)| definition(name, list(it))).collect();

    let report = dir.command(["test", "-", "--json"]).run_with(definitions).ok().json();
    for (name, _) in networks {
        assert!(passed_steps(tried(&report, name)).contains(&"no link left"), "{name}");
    }
    assert_eq!(tried(&report, "node-rules")["not_tried"].as_array().unwrap().len(), 2);
}

fn a_pod_that_brings_its_address_can_reach_the_routes_gateways() {
    let dir = node(&network::bridge_chain("1.0.0"));
    add_go_plugins(&["macvlan", "static"]);
    let via = |dst: &str, gw: &str| json!({"dst": dst, "gw": gw});
    let (ipv4, ipv6) = (via("0.0.0.0/0", "192.168.1.1"), via("::/0", "2001:db8:1::1"));
    let crowded = [via("10.1.0.0/16", "192.168.1.2"), via("10.2.0.0/16", "192.168.1.4")];
    let networks = [
        ("ipv4", "static", json!([ipv4])),
        ("ipv6", "static", json!([ipv6])),
        ("link-local", "static", json!([via("::/0", "fe80::1")])),
        ("crowded", "static", json!(crowded)),
        ("two-subnets", "static", json!([ipv4, via("10.1.0.0/16", "172.16.0.255")])),
        ("ranges", "host-local", json!([crowded[0], crowded[1], ipv6])),
    ];
    let definitions = networks.iter().map(|(name, ipam, routes)| {
        let capabilities = json!({"ips": *ipam == "static", "ipRanges": *ipam != "static"});
        let ipam = json!({"type": ipam, "routes": routes});
        let config = json!({"cniVersion": "0.3.1", "type": "macvlan", "capabilities": capabilities, "ipam": ipam});
        definition(name, config)
    });

    let output = dir.command(["test", "-", "--json"]).run_with(String::from_iter(definitions));
    let report = output.ok().json();
    for (name, ..) in networks {
        assert!(passed_steps(tried(&report, name)).contains(&"address of pod 1"), "{name}");
    }
    assert!(passed_steps(tried(&report, "ranges")).contains(&"pod 1 to pod 2 (IPv6)"));
}

fn tries_the_delegates_of_multus() {
    let delegates = [configs::prepare("k3s")];
    let multus = json!({"type": "multus", "binDir": "/opt/multus", "delegates": delegates});
    let dir = node(&json!({"cniVersion": "1.0.0", "name": "multus", "plugins": [multus]}));
    write_plugin(dir.path().join("multus"), "exit 1");

    let report = dir.json(["test"]);
    assert!(passed_steps(tried(&report, "cbr0")).contains(&"LAN to hostPort (IPv4)"));
    assert!(tried(&report, "multus")["not_tried"][0].as_str().unwrap().starts_with("multus"));

    // multus looks in its own directory first.
    files::copy_program(Fault::AddFails.write(), "/opt/multus/bridge");
    dir.try_run(["test"]).fails_with("out of cheese");
}

fn follows_the_meta_plugin_form() {
    let mut config = network::bridge_chain("1.0.0");
    let dir = node(&config);
    let install = |source: &Path, id| {
        dir.command(["install", "--no-activate", "--as", id]).arg(source).run().ok()
    };
    let (bridge, faulty) = (Plugins19.path().join("bridge"), Fault::KeepsLease.write());
    files::copy_program(&bridge, faulty.with_file_name("bridge"));
    install(faulty.parent().unwrap(), "bad@1");
    install(&bridge, "good@1");
    config["plugins"][0]["type"] = "cni-shim".into();
    config["plugins"][0]["plugin"] = "bridge".into();

    config["plugins"][0]["bundle"] = "good@1".into();
    set_network(&config);
    dir.run(["test"]);
    // The delegate comes from the bundle too.
    config["plugins"][0]["bundle"] = "bad@1".into();
    set_network(&config);
    dir.try_run(["test"]).fails_with("10.42.0.2 is still there after DEL");
}

fn runs_before_flannel_has_a_subnet() {
    let report = node(&network::flannel_chain("1.0.0")).json(["test"]);
    let cbr0 = tried(&report, "cbr0");
    assert!(passed_steps(cbr0).contains(&"LAN to hostPort (IPv4)"));
    assert!(cbr0["not_tried"][0].as_str().unwrap().contains("/run/flannel/subnet.env"));
    assert!(!fs::exists("/run/flannel").unwrap());
}

fn needs_no_program_but_the_plugins() {
    let dir = node(&configs::prepare("k3s"));
    assert!(files::same_content(dir.path().join("bridge"), Native.path()));
    let hide = r#"mount -t tmpfs none /usr/sbin && mount -t tmpfs none /usr/bin && exec "$0" test"#;
    let mut command = Command::new("unshare");
    let output = command.args(["--mount", "sh", "-c", hide]).arg(Shim.path()).run().ok();
    assert!(output.says("LAN to hostPort"), "{output:?}");
}

fn says_what_is_wrong_with_its_input() {
    let dir = node(&network::bridge_chain("1.0.0"));
    dir.try_run(["test", "core@9"]).fails_with("core@9 is not installed");
    dir.try_run(["test", "core"])
        .fails_with("core is neither a bundle, as NAME@VERSION, nor a file");
    dir.command(["test", "-"])
        .run_with(definition("typo", json!({})))
        .fails_with("(typo): in spec.config");
    files::write(CONFLIST, "{");
    dir.try_run(["test"]).fails_with("10-pods.conflist: invalid JSON");
    fs::remove_file(CONFLIST).unwrap();
    dir.try_run(["test"]).fails_with("there is no network configuration to try in /etc/cni/net.d");
}
