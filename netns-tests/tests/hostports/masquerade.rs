//! bridge's `ipMasq`.

use std::net::IpAddr;

use cni_shim_lab::traffic::Protocol::{Tcp, Udp};
use cni_shim_lab::traffic::{NEIGHBOUR, NEIGHBOUR_V6, NODE, NODE_V6, Server, reach};
use cni_shim_lab::{Attachment, Netns, Run, Test, assert_nothing_left, leftovers, sh, wait_for};
use serde_json::{Value, json};

use crate::site::{self, POD_PORT, Plugins, Pod, on_site, owners, udp_socket};

const PODS: &str = "set pod_subnets4";

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(del_goes_by_owner_when_the_namespace_is_gone),
        Test::new(check_restores_what_was_flushed),
        Test::new(gc_removes_stale_pods),
        Test::new(a_failure_to_masquerade_undoes_the_add),
        Test::new(the_iptables_back_end_is_refused),
    ];
    for plugins in Plugins::BOTH {
        tests.push(Test::case(only_traffic_that_leaves_the_subnet_is_masqueraded, plugins));
        tests.push(Test::case(an_administrators_snat_comes_first, plugins));
    }
    on_site(tests)
}

fn bridge() -> Value {
    let mut bridge = site::bridge();
    bridge["ipMasq"] = true.into();
    bridge
}

fn with(mut config: Value, key: &str, value: Value) -> Value {
    config[key] = value;
    config
}

fn only_traffic_that_leaves_the_subnet_is_masqueraded(plugins: Plugins) {
    let lan = site::lan();
    // Only then does traffic within the bridge meet the rules at all.
    sh("echo 1 | tee /proc/sys/net/bridge/bridge-nf-call-ip*tables");
    let _server = Server::start("neighbour", &lan, 80);
    let pod = Pod::attach("pod", plugins, &bridge());
    let plain = Pod::attach("plain", plugins, &site::bridge());

    for (neighbour, node) in
        [(NEIGHBOUR.into(), NODE.into()), (NEIGHBOUR_V6.into(), NODE_V6.into())]
    {
        let [neighbour, node]: [IpAddr; 2] = [neighbour, node];
        let (own, others) = (pod.address_like(node), plain.address_like(node));
        for protocol in [Tcp, Udp] {
            assert_eq!(reach(&pod.netns, protocol, (neighbour, 80)).client, node);
            assert_eq!(reach(&pod.netns, protocol, (others, POD_PORT)).client, own);
            assert_eq!(reach(&plain.netns, protocol, (neighbour, 80)).client, others);
            assert_eq!(reach(&lan, protocol, (own, POD_PORT)).client, neighbour);
        }
    }
    for (all_hosts, any) in [("224.0.0.1", "0.0.0.0"), ("ff02::1", "::")] {
        let group: IpAddr = all_hosts.parse().unwrap();
        let own = pod.address_like(group);
        let sender = udp_socket(&pod.netns, (own, 0));
        let receiver = udp_socket(&plain.netns, (any.parse::<IpAddr>().unwrap(), 5000));
        wait_for(all_hosts, || {
            sender.send_to(b"?", (group, 5000)).unwrap();
            receiver.recv_from(&mut [0]).is_ok_and(|(_, from)| from.ip() == own)
        });
    }

    let checked = with(bridge(), "prevResult", pod.result.clone());
    plugins.caller().call("CHECK", &checked, &pod.netns.attachment()).ok();
    plugins.caller().call("DEL", &checked, &pod.netns.attachment()).ok();
    plugins.caller().call("DEL", &site::bridge(), &plain.netns.attachment()).ok();
    assert_nothing_left();
}

fn an_administrators_snat_comes_first(plugins: Plugins) {
    let lan = site::lan();
    let _server = Server::start("neighbour", &lan, 80);
    sh("ip address add 192.0.2.9/24 dev lan0
        iptables -t nat -A POSTROUTING -o lan0 -j SNAT --to-source 192.0.2.9");
    let pod = Pod::attach("pod", plugins, &bridge());
    assert_eq!(reach(&pod.netns, Tcp, (NEIGHBOUR, 80)).client.to_string(), "192.0.2.9");
}

fn del_goes_by_owner_when_the_namespace_is_gone() {
    let native = Plugins::Native.caller();
    let config = with(bridge(), "runtimeConfig", json!({"ips": ["10.42.0.7/24"]}));
    let add = |name| {
        let netns = Netns::new(name);
        native.call("ADD", &config, &netns.attachment()).ok();
        netns.delete();
    };
    let del = |name| native.call("DEL", &config, &Attachment::new(name, "")).ok();

    add("old");
    // As k3s-killall.sh does.
    sh("rm -r /var/lib/cni");
    add("new");
    del("old");
    assert_eq!(owners(PODS), ["cbr0 new eth0"]);
    del("new");
    wait_for("the kernel to remove the links", || leftovers().is_empty());
}

fn check_restores_what_was_flushed() {
    let lan = site::lan();
    let _server = Server::start("neighbour", &lan, 80);
    let pod = Pod::attach("pod", Plugins::Native, &bridge());
    let checked = with(bridge(), "prevResult", pod.result.clone());
    let check = || Plugins::Native.caller().call("CHECK", &checked, &pod.netns.attachment());

    for part in ["table inet cni_shim", "ruleset"] {
        sh(format!("nft flush {part}"));
        check().ok();
        assert_eq!(reach(&pod.netns, Tcp, (NEIGHBOUR, 80)).client, NODE);
    }

    // Upstream's passes in any case, so a table that cannot be mended is only reported.
    sh("nft 'flush ruleset; add table inet cni_shim
        add set inet cni_shim pod_subnets6 { type ether_addr; }'");
    assert!(check().ok().stderr.contains("inet cni_shim"));
}

fn gc_removes_stale_pods() {
    let _pods = ["live", "stale"].map(|name| Pod::attach(name, Plugins::Native, &bridge()));
    let valid = json!([{"containerID": "live", "ifname": "eth0"}]);
    let config = with(bridge(), "cni.dev/valid-attachments", valid);
    Plugins::Native.caller().call("GC", &config, &Attachment::default()).ok();
    for set in [PODS, "set pod_subnets6"] {
        assert_eq!(owners(set), ["cbr0 live eth0"]);
    }
}

fn a_failure_to_masquerade_undoes_the_add() {
    sh("nft 'add table inet cni_shim; add set inet cni_shim pod_subnets6 { type ether_addr; }'");
    let before = sh("nft list ruleset");
    let pod = Netns::new("pod").attachment();
    Plugins::Native.caller().call("ADD", &bridge(), &pod).fails_with("inet cni_shim");
    assert_eq!(sh("nft list ruleset"), before);
    assert_nothing_left();
}

fn the_iptables_back_end_is_refused() {
    let (native, pod) = (Plugins::Native.caller(), Netns::new("pod").attachment());
    let preflight = |config: &Value| {
        native.command("bridge", "", &pod).arg("--check-config").run_with(config.to_string())
    };
    let iptables = with(bridge(), "ipMasqBackend", json!("iptables"));
    assert_eq!(native.call("ADD", &iptables, &pod).fails_with("ipMasqBackend").json()["code"], 2);
    preflight(&iptables).fails_with("ipMasqBackend");
    preflight(&with(iptables, "ipMasq", json!(false))).ok();
    preflight(&with(bridge(), "ipMasqBackend", json!("nftables"))).ok();
    assert_nothing_left();
}
