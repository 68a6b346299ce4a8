//! Living beside kube-proxy, iptables and an administrator with `nft`.

use cni_shim_lab::traffic::Protocol::Tcp;
use cni_shim_lab::traffic::{NODE, probe, reach};
use cni_shim_lab::{Netns, Test, sh};
use serde_json::json;

use crate::site::{self, GATEWAY, Plugins, Pod, Ports, on_site, owners, tcp};

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(iptables_sees_no_change),
        Test::new(a_saved_ruleset_names_owners_and_loads_again),
        Test::new(a_rebuild_keeps_the_rules_of_other_subnets),
    ];
    for chain in ["prerouting", "output"] {
        tests.push(Test::case(check_mends_a_chain_that_leads_nowhere, chain));
    }
    for order in ["services_first", "pods_first"] {
        tests.push(Test::case(a_service_keeps_its_port, order));
    }
    tests.extend(Plugins::BOTH.map(|plugins| Test::case(a_service_keeps_its_client, plugins)));
    for verb in ["ADD", "CHECK"] {
        tests.push(Test::case(a_call_restores_what_was_flushed, verb));
    }
    on_site(tests)
}

/// kube-proxy's rules for a Service with a cluster IP and a node port, both at `port`.
fn add_service(port: u16, endpoint: &Pod) {
    let endpoint = endpoint.address_like(NODE);
    sh(format!(
        "iptables-restore --noflush <<END
*nat
:KUBE-SERVICES -
:KUBE-NODEPORTS -
:KUBE-SVC -
:KUBE-POSTROUTING -
-A PREROUTING -j KUBE-SERVICES
-A OUTPUT -j KUBE-SERVICES
-A POSTROUTING -j KUBE-POSTROUTING
-A KUBE-SERVICES -d 10.43.0.10 -p tcp --dport {port} -j KUBE-SVC
-A KUBE-SERVICES -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS
-A KUBE-NODEPORTS -p tcp --dport {port} -j KUBE-SVC
-A KUBE-SVC ! -s 10.42.0.0/16 -j MARK --or-mark 0x4000
-A KUBE-SVC -p tcp -j DNAT --to-destination {endpoint}:80
-A KUBE-POSTROUTING -m mark ! --mark 0x4000/0x4000 -j RETURN
-A KUBE-POSTROUTING -j MASQUERADE --random-fully
COMMIT
END"
    ));
}

/// At equal priority the order of registration would decide.
fn a_service_keeps_its_port(order: &str) {
    let lan = site::lan();
    let (pod, endpoint) = (Pod::new("pod"), Pod::new("endpoint"));
    if order == "services_first" {
        add_service(30080, &endpoint);
    }
    pod.ports([tcp(30080), tcp(8080)]).add();
    if order == "pods_first" {
        add_service(30080, &endpoint);
    }
    for from in [&lan, &Netns::host(), &pod.netns] {
        assert_eq!(reach(from, Tcp, (NODE, 30080)).server, "endpoint");
        assert_eq!(reach(from, Tcp, (NODE, 8080)).server, "pod");
    }
    assert_eq!(reach(&Netns::host(), Tcp, ([127, 0, 0, 1], 8080)).client, GATEWAY);
}

/// After DNAT, a connection to the Service looks just like one to the hostPort.
fn a_service_keeps_its_client(plugins: Plugins) {
    site::lan();
    sh("echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables");
    let (pod, client) = (Pod::new("pod"), Pod::new("client"));
    add_service(8080, &pod);
    pod.ports([tcp(8080)]).by(plugins).with("masqAll", true).add();

    let own_address = client.address_like(NODE);
    assert_eq!(reach(&client.netns, Tcp, ([10, 43, 0, 10], 8080)).client, own_address);
    assert_eq!(reach(&client.netns, Tcp, (pod.address_like(NODE), 80)).client, own_address);
}

fn iptables_sees_no_change() {
    site::lan();
    let pod = Pod::new("pod");
    add_service(30080, &pod);
    let save = || {
        let listing = "iptables-nft-save 2>&1; ip6tables-nft-save 2>&1; iptables-nft -t nat -S";
        sh(format!("({listing}) | sed -e '/^# [GC]/d' -e 's/\\[.*\\]//'"))
    };
    let before = save();
    assert!(before.contains("-A KUBE-SVC"), "{before}");
    pod.ports([tcp(8080)]).add();
    assert_eq!(save(), before);
    assert_eq!(sh("nft list tables"), "table ip nat\ntable inet cni_shim");
}

fn a_saved_ruleset_names_owners_and_loads_again() {
    let lan = site::lan();
    let pod = Pod::new("pod");
    let ports = pod.ports([tcp(8080)]).add();
    let mut odd = Ports::imaginary(&"x".repeat(300), 9, [tcp(9090)]).with("name", "n".repeat(200));
    odd.attachment.ifname = "a\";drop}é\\".into();
    let odd = odd.with("masqAll", true).with("markMasqBit", 31).add();

    let saved = sh("nft list ruleset | tee /tmp/saved");
    assert!(
        saved.contains("0.0.0.0 . tcp . 8080 comment \"cbr0 pod eth0\" : 10.42.0.2 . 80"),
        "{saved}"
    );
    sh("nft flush ruleset; nft -f /tmp/saved");
    assert!(sh("nft list chain inet cni_shim hostport_mark").contains("@snat_marks4"));
    assert_eq!(reach(&lan, Tcp, (NODE, 8080)).server, "pod");
    assert_eq!(reach(&pod.netns, Tcp, (NODE, 8080)).client, GATEWAY);
    ports.call("CHECK").ok();
    odd.call("CHECK").ok();
    odd.del();
    assert_eq!(owners("map hostports4"), ["cbr0 pod eth0"]);
    ports.del();
    assert_eq!(probe(&lan, Tcp, (NODE, 8080)), None);
}

fn a_call_restores_what_was_flushed(verb: &str) {
    site::lan();
    let pod = Pod::new("pod");
    let ports = pod.ports([tcp(8080)]).with("markMasqBit", 7).add();
    let listing = || sh("nft list ruleset | tr -d '{},' | sed 's/elements =//' | xargs -L1 | sort");
    let whole = listing();
    for part in [
        "ruleset",
        "table inet cni_shim",
        "chain inet cni_shim loopback_guard",
        "chain inet cni_shim hostport_snat",
        "chain inet cni_shim hostport_mark",
        "set inet cni_shim snat_sources4",
        "set inet cni_shim snat_marks4",
        "map inet cni_shim hostports4",
    ] {
        sh(format!("nft flush {part}"));
        ports.call(verb).ok();
        assert_eq!(listing(), whole, "{part}");
        assert_eq!(reach(&pod.netns, Tcp, (NODE, 8080)).client, GATEWAY);
    }
}

fn check_mends_a_chain_that_leads_nowhere(chain: &str) {
    let (lan, pod) = (site::lan(), Pod::new("pod"));
    let ports = pod.ports([tcp(8080)]).add();
    sh(format!(
        "nft --handle list chain inet cni_shim {chain} |
            sed -n 's/.*goto.*# handle/delete rule inet cni_shim {chain} handle/p' | nft -f -"
    ));
    ports.call("CHECK").ok();
    for from in [&lan, &Netns::host()] {
        assert_eq!(reach(from, Tcp, (NODE, 8080)).server, "pod");
    }
}

fn a_rebuild_keeps_the_rules_of_other_subnets() {
    site::lan();
    let pod = Pod::new("pod");
    let ports = pod.ports([tcp(8080)]).add();
    sh("nft flush table inet cni_shim");

    let elsewhere = json!({"cniVersion": "1.1.0", "ips": [{"address": "10.42.0.9/16"}]});
    Ports::imaginary("wide", 9, [tcp(9090)]).with("prevResult", elsewhere).add();

    assert_eq!(reach(&pod.netns, Tcp, (NODE, 8080)).client, GATEWAY);
    ports.call("CHECK").ok();
}
