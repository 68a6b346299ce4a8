//! A site's own rules in iptables. The native plugins obey them as upstream's do, or are refused.

use cni_shim_lab::Component::{Plugins19, Shim};
use cni_shim_lab::traffic::Protocol::Tcp;
use cni_shim_lab::traffic::{NEIGHBOUR, NODE, Server, probe, reach};
use cni_shim_lab::{Netns, Output, Run, StableDir, Test, files, network, sh};
use serde_json::{Value, json};

use crate::site::{self, GATEWAY, Plugins, Pod, on_site, tcp};

const CONFIGS: &str = "/etc/cni/net.d";
const CLOSES_A_PORT: &str = "-A PREROUTING -p tcp -m tcp --dport 8080 -j ACCEPT";
const EXEMPTS_THE_LAN: &str = "-A POSTROUTING -d 192.0.2.0/24 -j ACCEPT";

pub fn tests() -> Vec<Test> {
    let mut tests = vec![Test::new(install_is_refused_with_the_rule).needs([Shim])];
    for kind in ["nft", "legacy"] {
        tests.push(Test::case(only_rules_that_matter_are_refused, kind));
    }
    for plugin in ["portmap", "bridge"] {
        tests.push(Test::case(doctor_names_a_rule_that_comes_later, plugin).needs([Shim]));
    }
    for plugins in Plugins::BOTH {
        tests.push(Test::case(each_network_has_its_own_mark, plugins));
        tests.push(Test::case(the_nftables_back_end_keeps_a_neighbours_address, plugins));
    }
    on_site(tests)
}

/// A node on upstream's plugins, whose network has hostPorts and `ipMasq`.
fn node() -> (StableDir, Value) {
    let (dir, mut chain) = (StableDir::new("/opt/stable"), network::bridge_chain("1.0.0"));
    chain["plugins"][0]["ipMasq"] = true.into();
    files::write(format!("{CONFIGS}/10-pods.conflist"), chain.to_string());
    let upstream = ["install", "--no-trial", "--as", "core@1.9.1", "--only"];
    let mut install = dir.command(upstream);
    install.arg("bandwidth,bridge,host-local,loopback,portmap").arg(Plugins19.path()).run().ok();
    (dir, chain)
}

fn install_native(dir: &StableDir) -> Output {
    dir.try_run(["install", "--native", "--no-trial", "--conf-dir", CONFIGS])
}

fn install_is_refused_with_the_rule() {
    let (lan, (dir, chain), netns) = (site::lan(), node(), Netns::new("pod"));
    let _servers = [
        Server::start("node", &Netns::host(), 8080),
        Server::start("neighbour", &lan, 80),
        Server::start("pod", &netns, 80),
    ];
    sh(format!("iptables -t nat {CLOSES_A_PORT}; iptables -t nat {EXEMPTS_THE_LAN}"));
    install_native(&dir).fails_with(CLOSES_A_PORT).fails_with(EXEMPTS_THE_LAN);

    let pod = netns.attachment().with_capability("portMappings", json!([tcp(8080), tcp(8081)]));
    let address = network::address(&dir.caller().add(&chain, &pod).unwrap());
    assert_eq!(reach(&lan, Tcp, (NODE, 8080)).server, "node");
    assert_eq!(reach(&lan, Tcp, (NODE, 8081)).server, "pod");
    assert_eq!(reach(&netns, Tcp, (NEIGHBOUR, 80)).client, address);

    // What is left are the rules of upstream's pod.
    sh("iptables -t nat -D PREROUTING 1; iptables -t nat -D POSTROUTING -d 192.0.2.0/24 -j ACCEPT");
    install_native(&dir).ok();
}

fn only_rules_that_matter_are_refused(kind: &str) {
    site::lan();
    let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
    let mut bridge = site::bridge();
    bridge["ipMasq"] = true.into();
    let with = |config: &Value, key: &str, value: Value| {
        let mut config = config.clone();
        config[key] = value;
        config
    };
    let any_address = with(&bridge, "ipam", json!({"type": "dhcp"}));
    let own_portmap = with(&portmap, "backend", "nftables".into());
    let kubes = with(&portmap, "externalSetMarkChain", "KUBE-MARK-MASQ".into());
    let own_bridge = with(&bridge, "ipMasqBackend", "nftables".into());
    // A configuration, the rules, and what the refusal must name.
    let cases = [
        (&portmap, "v4 -A OUTPUT -d 127.0.0.1 -j RETURN", Some("1 of OUTPUT")),
        (&portmap, "v6 -A PREROUTING -s 2001:db8::2 -j ACCEPT", Some("1 of PREROUTING")),
        (&portmap, "v4 -A PREROUTING ! -d 192.0.2.1 -j ACCEPT", Some("1 of PREROUTING")),
        (&portmap, "v6 -N S; v6 -A OUTPUT; v6 -A OUTPUT -g S", Some("2 of OUTPUT")),
        (&portmap, "v4 -N S; v4 -A S -j ACCEPT; v4 -A PREROUTING -j S", Some("1 of S")),
        (&portmap, "v4 -N $DNAT; v4 -A $DNAT -i lan0 -j RETURN", Some("1 of CNI-HOSTPORT-DNAT")),
        (&portmap, "v4 -N S; v4 -A S -j RETURN; v4 -A PREROUTING -j S", None),
        (&portmap, "v4 -N S; v4 -A S -j ACCEPT", None),
        (&portmap, "v4 -N $KUBE; v4 -A $KUBE -j ACCEPT; v4 -A PREROUTING -j $KUBE", None),
        (&portmap, "v4 -A PREROUTING -d 198.51.100.0/22 -j ACCEPT", None),
        (&portmap, "v4 -A PREROUTING -p tcp -j REDIRECT; v4 -A POSTROUTING -j ACCEPT", None),
        (&own_portmap, "v4 -A PREROUTING -j ACCEPT", None),
        (&kubes, "v4 -N $MASQ; v4 -A $MASQ -j MARK --or-mark 0x4000", None),
        (&kubes, "v4 -N $MASQ; v4 -A $MASQ -j MARK --or-mark 0x20", Some("the mark 0x20")),
        (&bridge, "v4 -A POSTROUTING -s 10.42.0.0/15 -j RETURN", Some("1 of POSTROUTING")),
        (&bridge, "v4 -A POSTROUTING -s 10.42.0.7 -o lan0 -j ACCEPT", Some("1 of POSTROUTING")),
        (&bridge, "v6 -A POSTROUTING -d 2001:db8::/33 -j ACCEPT", Some("1 of POSTROUTING")),
        (&bridge, "v4 -A POSTROUTING ! -d 10.42.0.0/24 -j ACCEPT", Some("1 of POSTROUTING")),
        (&any_address, "v4 -A POSTROUTING -s 172.16.0.0/12 -j RETURN", Some("1 of POSTROUTING")),
        (&bridge, "v4 -A POSTROUTING -s 172.16.0.0/12 -j RETURN", None),
        (&bridge, "v6 -A POSTROUTING ! -s fd00::/8 -j ACCEPT", None),
        (&bridge, "v4 -A POSTROUTING -d 10.42.0.0/24 -j ACCEPT", None),
        (&bridge, "v4 -A POSTROUTING -d 224.0.0.0/24 -j RETURN; v4 -A OUTPUT -j ACCEPT", None),
        (&own_bridge, "v4 -A POSTROUTING -j ACCEPT", None),
    ];
    for (config, rules, place) in cases {
        sh(format!(
            "v4() {{ iptables-{kind} -t nat \"$@\"; }}; v6() {{ ip6tables-{kind} -t nat \"$@\"; }}
             DNAT=CNI-HOSTPORT-DNAT KUBE=KUBE-SERVICES MASQ=KUBE-MARK-MASQ
             v4 -F; v4 -X; v6 -F; v6 -X; {rules}"
        ));
        let plugin = config["type"].as_str().unwrap();
        let mut command = Plugins::Native.caller().command(plugin, "", &Default::default());
        let answer = command.arg("--check-config").run_with(config.to_string());
        assert_eq!(answer.success(), place.is_none(), "{rules}: {answer:?}");
        if let Some(place) = place {
            assert!(config == &kubes || answer.says(&format!("tables-{kind}")), "{answer:?}");
            assert_eq!(answer.fails_with(place).json()["code"], 2);
        }
    }
}

fn doctor_names_a_rule_that_comes_later(plugin: &str) {
    let (_lan, (dir, chain)) = (site::lan(), node());
    let rule = if plugin == "portmap" { CLOSES_A_PORT } else { EXEMPTS_THE_LAN };
    let errors = || {
        let report = dir.try_run(["doctor", "--json", "--conf-dir", CONFIGS]).json();
        let names_it =
            |it: &&Value| it["severity"] == "error" && it["cause"].to_string().contains(rule);
        let found = report["findings"].as_array().unwrap().iter().filter(names_it);
        Vec::from_iter(found.map(|finding| finding["id"].as_str().unwrap().to_owned()))
    };
    install_native(&dir).ok();
    let pod = Netns::new("pod").attachment().with_capability("portMappings", json!([tcp(8080)]));
    let added = dir.caller().add(&chain, &pod).unwrap();

    sh(format!("iptables -t nat {rule}"));
    assert_eq!(errors(), ["option-unsupported", "firewall-bypassed"]);
    // New pods now obey the rule, and the running one still does not.
    dir.run(["use", "core@1.9.1", "--only", plugin, "--no-trial"]);
    assert_eq!(errors(), ["firewall-bypassed"]);
    dir.caller().del(&chain, &pod, Some(&added)).unwrap();
    assert_eq!(errors(), [""; 0]);
}

fn each_network_has_its_own_mark(plugins: Plugins) {
    let (lan, [usual, kube]) = (site::lan(), ["usual", "kube"].map(Pod::new));
    sh("ip6tables -t nat -N KUBE-MARK-MASQ; iptables -t nat -N KUBE-MARK-MASQ
        iptables -t nat -A KUBE-MARK-MASQ -j MARK --or-mark 0x4000
        iptables -t mangle -A PREROUTING -j MARK --or-mark 0x10000
        iptables -P FORWARD DROP");
    usual.ports([tcp(8013)]).by(plugins).with("masqAll", true).add();
    let ports = kube.ports([tcp(8014)]).by(plugins).with("masqAll", true);
    ports.with("externalSetMarkChain", "KUBE-MARK-MASQ").add();

    for (mark, open, closed) in [("0x12000", 8013, 8014), ("0x14000", 8014, 8013)] {
        sh(format!(
            "iptables -F FORWARD
             iptables -A FORWARD -m conntrack --ctstate ESTABLISHED -j ACCEPT
             iptables -A FORWARD -m mark --mark {mark} -j ACCEPT"
        ));
        reach(&lan, Tcp, (NODE, open));
        assert_eq!(probe(&lan, Tcp, (NODE, closed)), None);
    }
}

/// Network policy goes by that address.
fn the_nftables_back_end_keeps_a_neighbours_address(plugins: Plugins) {
    site::lan();
    sh("echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables
        iptables -A FORWARD -m mark ! --mark 0 -j DROP");
    let (pod, neighbour) = (Pod::new("pod"), Pod::new("neighbour"));
    pod.ports([tcp(8080)]).by(plugins).with("backend", "nftables").add();
    if plugins == Plugins::Native {
        sh(
            "nft list table inet cni_shim >/tmp/saved; nft delete table inet cni_shim; nft -f /tmp/saved",
        );
    }
    assert_eq!(reach(&neighbour.netns, Tcp, (NODE, 8080)).client, neighbour.address_like(NODE));
    assert_eq!(reach(&pod.netns, Tcp, (NODE, 8080)).client, GATEWAY);
}
