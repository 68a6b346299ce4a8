//! What only a distribution's own kernel can show: a cold start, and modules that are missing.

use cni_shim_lab::Component::{Plugins19, Shim};
use cni_shim_lab::traffic::Protocol::{Tcp, Udp};
use cni_shim_lab::traffic::{self, NEIGHBOUR, NODE, Server, probe, reach};
use cni_shim_lab::{
    Guest, Netns, Run, StableDir, Test, assert_nothing_left, files, network, sh, try_sh,
};
use serde_json::{Value, json};

use crate::site::{POD_PORT, Plugins, Ports, mapping, on_site, tcp};

const CONFIGS: &str = "/etc/cni/net.d";

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(the_first_pod_after_boot_works).in_guest(Guest::new()),
        Test::new(every_missing_module_is_named)
            .in_guest(Guest::new().block("nft_ct").block("nft_masq").block("nft_nat")),
    ];
    for module in ["nf_tables", "nft_fib"] {
        let test = Test::case(a_missing_module_is_refused, module);
        tests.push(test.in_guest(Guest::new().block(module)));
    }
    on_site(tests.into_iter().map(|test| test.needs([Shim])))
}

fn configure(chain: &Value) {
    files::write(format!("{CONFIGS}/10-pods.conflist"), chain.to_string());
}

fn masquerading_chain() -> Value {
    let mut chain = network::flannel_chain("1.0.0");
    chain["plugins"][0]["delegate"]["ipMasq"] = true.into();
    chain
}

/// No network module is loaded yet, so each must be loaded by its first use.
fn the_first_pod_after_boot_works() {
    let (dir, chain) = (StableDir::new("/opt/stable"), masquerading_chain());
    dir.run(["install", "--native", "--no-trial"]);
    assert_eq!(sh("grep -c '^nf' /proc/modules || true"), "0");
    network::write_flannel_subnet();
    let (lan, netns) = (traffic::lan(), Netns::new("pod"));
    let limits = json!({
        "ingressRate": 8_000_000, "ingressBurst": 800_000,
        "egressRate": 16_000_000, "egressBurst": 800_000,
    });
    let pod = netns
        .attachment()
        .with_capability("portMappings", json!([tcp(8080), mapping("udp", "", 8080)]))
        .with_capability("bandwidth", limits);
    let result = dir.caller().add(&chain, &pod).unwrap();

    let _servers = [Server::start("pod", &netns, POD_PORT), Server::start("neighbour", &lan, 80)];
    for protocol in [Tcp, Udp] {
        assert_eq!(reach(&lan, protocol, (NODE, 8080)).client, NEIGHBOUR);
        assert_eq!(reach(&Netns::host(), protocol, ([127, 0, 0, 1], 8080)).server, "pod");
        assert_eq!(reach(&netns, protocol, (NEIGHBOUR, 80)).client, NODE);
    }
    let queues = sh("tc qdisc show");
    assert!(queues.contains("rate 8Mbit") && queues.contains("rate 16Mbit"), "{queues}");
    dir.caller().check(&chain, &pod, &result).unwrap();

    dir.caller().del(&chain, &pod, Some(&result)).unwrap();
    assert_eq!(probe(&lan, Tcp, (NODE, 8080)), None);
    assert_nothing_left();
}

fn a_missing_module_is_refused(module: &str) {
    // Under emulation on a busy machine, loading these could outlast cni-shim's wait for an answer.
    try_sh("modprobe -a nft_chain_nat nft_ct nft_nat nft_masq");
    let dir = StableDir::new("/opt/stable");
    let install = || dir.try_run(["install", "--native", "--no-trial", "--conf-dir", CONFIGS]);
    // On a node where these two work today, the change would be a step back.
    dir.command(["install", "--only", "bridge,portmap"]).arg(Plugins19.path()).run().ok();
    configure(&network::bridge_chain("1.0.0"));
    install().fails_with(&format!("kernel lacks {module}"));

    // Only what the configuration can ask for counts. ipMasq has no use for nft_fib.
    let mut chain = network::bridge_chain("1.0.0");
    chain["plugins"][1]["capabilities"] = json!({});
    chain["plugins"][0]["ipMasq"] = true.into();
    if module == "nf_tables" {
        configure(&chain);
        install().fails_with("kernel lacks nf_tables");
        chain["plugins"][0]["ipMasq"] = false.into();
    }
    configure(&chain);
    install().ok();
    let pod = Netns::new("pod").attachment();
    let result = dir.caller().add(&chain, &pod).unwrap();
    dir.caller().del(&chain, &pod, Some(&result)).unwrap();
    let doctor = || dir.try_run(["doctor", "--conf-dir", CONFIGS]);
    assert!(!doctor().says("kernel lacks"));

    configure(&network::bridge_chain("1.0.0"));
    doctor().fails_with(&format!("kernel lacks {module}"));
    let ports = Ports::imaginary("pod", 2, [tcp(8080)]);
    ports.call("ADD").fails_with(&format!("kernel lacks {module}"));
    ports.del();
}

fn every_missing_module_is_named() {
    let objection = |plugin, config: Value| {
        let mut command = Plugins::Native.caller().command(plugin, "", &Default::default());
        let error = command.arg("--check-config").run_with(config.to_string()).json();
        assert_eq!(error["code"], 2);
        error["msg"].as_str().unwrap().split_once("kernel lacks ").unwrap().1.to_owned()
    };
    assert_eq!(objection("bridge", json!({"ipMasq": true})), "nft_masq");
    assert_eq!(
        objection("portmap", json!({"capabilities": {"portMappings": true}})),
        "nft_ct, nft_nat, nft_masq"
    );
    assert_eq!(sh("nft list ruleset"), "");
}
