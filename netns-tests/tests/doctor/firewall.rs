//! Doctor's reading of firewall rules, held against what the kernel does with a pod's connection.

use std::net::IpAddr;

use cni_shim_lab::traffic::{NEIGHBOUR, NEIGHBOUR_V6, NODE, Protocol::Tcp, Server, probe, reach};
use cni_shim_lab::{Netns, Test, sh};
use serde_json::json;

use crate::outage::{Outage, Site, assert_cut_off, assert_reaches, outages};

#[derive(Clone, Copy)]
enum Effect {
    /// Pods get through, and doctor is silent.
    Harmless,
    /// Pods cannot reach the LAN, though some other traffic may pass: a warning.
    Blocks,
    /// No connection of a pod can pass: an error.
    BlocksAll,
}

use Effect::{Blocks, BlocksAll, Harmless};

pub fn all() -> Vec<Outage> {
    let iptables = ["iptables-nft", "iptables-legacy"].map(|it| Test::case(iptables_rules, it));
    let others = [
        Test::new(nftables_rules),
        Test::new(ipv6_may_leave_by_another_link),
        Test::new(the_firewall_plugin_opens_a_closed_chain),
    ];
    let input = ["iptables-nft", "iptables-legacy", "nft"]
        .map(|it| Test::case(pods_need_the_api_server, it));
    let ipv6 = ["ip6tables-nft", "ip6tables-legacy", "nft"].map(|it| Test::case(ipv6_rules, it));
    outages("firewall-rejects", iptables.into_iter().chain(others).chain(input).chain(ipv6))
}

fn iptables_rules(iptables: &str) {
    const ANSWERS: &str = "-A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT";
    const DOCKER: &str = "-P FORWARD DROP; -N DOCKER-USER; -A DOCKER-USER -j RETURN; \
        -A FORWARD -j DOCKER-USER; -A FORWARD -i docker0 ! -o docker0 -j ACCEPT";
    const KUBE_PROXY: &str = "-N KUBE-FORWARD; -A FORWARD -m comment --comment k8s -j KUBE-FORWARD; \
        -A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP; \
        -A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT";
    const FLANNEL: &str = "-N FLANNEL-FWD; -A FORWARD -j FLANNEL-FWD; \
        -A FLANNEL-FWD -s 10.42.0.0/16 -j ACCEPT; -A FLANNEL-FWD -d 10.42.0.0/16 -j ACCEPT";
    const REJECT: &str = "-A FORWARD -j REJECT --reject-with icmp-host-prohibited";
    let cases: &[(Effect, &[&str])] = &[
        (BlocksAll, &[DOCKER]),
        (Harmless, &[DOCKER, FLANNEL]),
        (Blocks, &[KUBE_PROXY, REJECT, FLANNEL]),
        (Harmless, &[KUBE_PROXY, FLANNEL, REJECT]),
        (BlocksAll, &["-A FORWARD -p icmp -j ACCEPT; -A FORWARD; -A FORWARD -j LOG", REJECT]),
        (BlocksAll, &["-A FORWARD ! -s 10.0.0.0/8 -j ACCEPT", REJECT]),
        (Blocks, &["-A FORWARD -i cni+ -o lan0 -j REJECT"]),
        (Harmless, &["-A FORWARD -i cni+ -j ACCEPT", REJECT]),
        (Harmless, &["-A FORWARD -i cni -j REJECT; -A FORWARD -s 10.42.0.9 -j REJECT"]),
        (Harmless, &["-A FORWARD -p tcp --dport 80 -j ACCEPT", REJECT]),
        (
            Harmless,
            &["-A FORWARD -j MARK --set-mark 2; -A FORWARD -m mark --mark 2 -j ACCEPT", REJECT],
        ),
        (Harmless, &["-N empty; -A FORWARD -g empty", REJECT]),
        (Harmless, &["-N unused; -A unused -j DROP; -A INPUT -i cni0 -p tcp -j DROP"]),
    ];
    let site = Site::new();
    let pod = site.pod("pod");
    for (effect, rules) in cases {
        let rules = ["-F; -X; -P FORWARD ACCEPT", ANSWERS].iter().chain(*rules);
        let commands = rules.flat_map(|it| it.split(';')).map(|it| format!("{iptables} {it}\n"));
        assert_effect(&site, &pod, &String::from_iter(commands), *effect, "chain FORWARD");
    }
}

fn nftables_rules() {
    const CLOSED: &str = "policy drop; ct state vmap { established : accept, invalid : drop };";
    // The shape of firewalld's rules.
    const ZONES: &str = r#"ct state { established, related } accept; ct status dnat accept;
        iifname "lo" accept; jump zones; reject with icmpx admin-prohibited; }
        chain trusted { accept; }
        chain public { meta l4proto { icmp, ipv6-icmp } accept; }
        chain zones {"#;
    let cases: &[(Effect, &[&str])] = &[
        (BlocksAll, &[CLOSED]),
        (Harmless, &[CLOSED, "ct state new accept;"]),
        (Harmless, &[CLOSED, "ip saddr { 10.42.0.0/16, 10.43.0.0/16, 10.9.0.1 } accept;"]),
        (Harmless, &[CLOSED, "ip daddr . tcp dport { 192.0.2.2 . 80, 192.0.2.3 . 22 } accept;"]),
        (Harmless, &[CLOSED, r#"iifname { "cni0", "docker0" } accept;"#]),
        (BlocksAll, &[CLOSED, r#"iifname { "virbr0", "docker0" } accept; iif lo accept;"#]),
        (BlocksAll, &[CLOSED, "ip6 saddr fd42::/64 accept; ip saddr 10.43.0.0/20 accept;"]),
        (Blocks, &[CLOSED, r#"oifname != "lan0" counter accept;"#]),
        (Blocks, &[ZONES, "goto public;"]),
        (Harmless, &[ZONES, "ip saddr 10.42.0.0/16 goto trusted; goto public;"]),
        (Harmless, &[ZONES, r#"iifname vmap { "cni0" : goto trusted, "lan0" : goto public };"#]),
        (Blocks, &[ZONES, r#"iifname vmap { "cni0" : goto public, "lan0" : goto trusted };"#]),
        (Harmless, &["tcp dport 25 reject; limit rate over 1000/second drop;"]),
        (Harmless, &["drop; } flags dormant; chain other {"]),
    ];
    let site = Site::new();
    let pod = site.pod("pod");
    for (effect, rules) in cases {
        let script = format!(
            "nft flush ruleset
             nft 'table inet wall {{\nchain forward {{ type filter hook forward priority 10; {} }}\n}}'",
            rules.concat().replace("} flags", "}\nflags")
        );
        assert_effect(&site, &pod, &script, *effect, "chain forward of table inet wall");
    }
}

fn ipv6_may_leave_by_another_link() {
    let mut site = Site::new();
    site.set_subnet("fd42::/64");
    let _pod = site.pod("pod");
    sh("ip link add six up type veth peer name far; ip link set far up
        ip -6 route add default dev six metric 1; ip6tables -P FORWARD DROP
        ip6tables -A FORWARD -o six -j ACCEPT");
    site.assert_silent();
    sh("ip6tables -R FORWARD 1 -o lan0 -j ACCEPT");
    site.assert_finds("warning firewall-rejects", &["through six"]);
}

/// Each case is one rule in a chain that is closed to all but answers.
fn ipv6_rules(tool: &str) {
    let cases = [
        (Harmless, "-s fd42::/48 -j ACCEPT", "ip6 saddr fd42::/48 accept"),
        (BlocksAll, "-s fd43::/48 -j ACCEPT", "ip6 saddr fd43::/48 accept"),
        (BlocksAll, "! -s fd00::/8 -j ACCEPT", "ip6 saddr != fd00::/8 accept"),
        (Harmless, "-i cni+ -p tcp -j ACCEPT", "meta nfproto ipv6 ip6 nexthdr tcp accept"),
        (BlocksAll, "-p udp -j ACCEPT", "meta nfproto ipv4 accept"),
        (Blocks, "! -o lan0 -j ACCEPT", "oifname != lan0 accept"),
    ];
    let mut site = Site::new();
    site.set_subnet("fd42::/64");
    let pod = site.pod("pod");
    for (effect, iptables, nft) in cases {
        let script = match tool {
            "nft" => format!(
                "nft flush ruleset
                 nft 'table inet wall {{ chain FORWARD {{ type filter hook forward priority 0; \
                 policy drop; ct state established accept; {nft}; }}; }}'"
            ),
            _ => format!(
                "{tool} -F; {tool} -P FORWARD DROP; {tool} -A FORWARD {iptables}
                 {tool} -A FORWARD -m conntrack --ctstate ESTABLISHED -j ACCEPT"
            ),
        };
        assert_effect(&site, &pod, &script, effect, "chain FORWARD");
    }
}

#[track_caller]
fn assert_effect(site: &Site, pod: &Netns, script: &str, effect: Effect, chain: &str) {
    eprintln!("{script}");
    sh(script);
    let subnet = site.subnet();
    let neighbour =
        if subnet.contains(':') { IpAddr::from(NEIGHBOUR_V6) } else { NEIGHBOUR.into() };
    let severity = match effect {
        Harmless => {
            assert_reaches(pod, neighbour);
            return site.assert_silent();
        }
        Blocks => "warning",
        BlocksAll => "error",
    };
    assert_cut_off(pod, neighbour);
    site.assert_finds(&format!("{severity} firewall-rejects"), &[chain, subnet]);
}

fn pods_need_the_api_server(tool: &str) {
    let site = Site::new();
    let pod = site.pod("pod");
    let allow = |port: u16| match tool {
        "nft" => sh(format!("nft add rule ip wall in tcp dport {{ 22, {port} }} accept")),
        _ => sh(format!("{tool} -A INPUT -p tcp --dport {port} -j ACCEPT")),
    };
    match tool {
        "nft" => sh(
            "nft 'table ip wall { chain in { type filter hook input priority 0; policy drop; }; }'",
        ),
        _ => sh(format!("{tool} -P INPUT DROP")),
    };
    allow(443);
    // On a worker node, pods do not call the node itself.
    site.assert_silent();

    let _server = Server::start("api", &Netns::host(), 6443);
    assert_eq!(probe(&pod, Tcp, (NODE, 6443)), None);
    site.assert_finds("warning firewall-rejects", &["API server", "6443"]);
    allow(6443);
    reach(&pod, Tcp, (NODE, 6443));
    site.assert_silent();
}

fn the_firewall_plugin_opens_a_closed_chain() {
    let mut site = Site::new();
    let mut network = site.network.clone();
    network["plugins"][2] = json!({"type": "firewall", "backend": "iptables"});
    site.set_network(network);
    sh("iptables -P FORWARD DROP");
    site.assert_silent();
    let pod = site.pod("pod");
    assert_reaches(&pod, NEIGHBOUR);
    site.assert_silent();

    // An accept ends only its own chain.
    let other =
        "nft 'table ip other { chain out { type filter hook forward priority 9; drop; }; }'";
    assert_effect(&site, &pod, other, BlocksAll, "chain out of table ip other");
}
