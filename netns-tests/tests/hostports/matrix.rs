//! Who reaches a hostPort, and as whom. Go's iptables back end and ours must fit the same table.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::thread;

use cni_shim_lab::traffic::{self, NEIGHBOUR, NEIGHBOUR_V6, NODE, NODE_V6, Protocol};
use cni_shim_lab::{Netns, Test, guest, sh};

use crate::sctp;
use crate::site::{self, GATEWAY, GATEWAY_V6, POD_PORT, Plugins, Pod, mapping, on_site};

/// Each has its own port. The last two are another host's.
const HOST_IPS: [&str; 9] = [
    "",
    "0.0.0.0",
    "::",
    "192.0.2.1",
    "2001:db8::1",
    "127.0.0.1",
    "::1",
    "192.0.2.2",
    "2001:db8::2",
];
const FIRST_PORT: u16 = 8000;
/// Few enough probes for the usual limit of 1,024 descriptors.
const AT_ONCE: usize = 256;
const PROTOCOLS: [&str; 3] = ["tcp", "udp", "sctp"];
const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
const LOCAL: [IpAddr; 4] =
    [IpAddr::V4(NODE), IpAddr::V6(NODE_V6), IpAddr::V4(GATEWAY), IpAddr::V6(GATEWAY_V6)];
const REMOTE: [IpAddr; 2] = [IpAddr::V4(NEIGHBOUR), IpAddr::V6(NEIGHBOUR_V6)];
const KUBE_PROXY_RULES: &str = "for iptables in iptables ip6tables; do
    $iptables -t nat -N KUBE-MARK-MASQ
    $iptables -t nat -A KUBE-MARK-MASQ -j MARK --or-mark 0x4000
    $iptables -t nat -A POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE
done";
/// The site forwards nothing, but for what kube-proxy accepts. Neighbour discovery crosses the bridge.
const SITE_FIREWALL: &str = "for iptables in iptables ip6tables; do
    $iptables -P FORWARD DROP
    $iptables -A FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT
    $iptables -A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
done
ip6tables -A FORWARD -p icmpv6 -j ACCEPT";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Setting {
    Default,
    MasqAll,
    NoSnat,
    NoBridgeNetfilter,
    KubeMarkMasq,
    /// `KubeMarkMasq` behind the site's firewall, which lets in only clients that are masqueraded.
    Firewall,
    /// The same with `masqAll`.
    FirewallMasqAll,
    /// The ruleset has been saved as text and loaded again.
    Reloaded,
}

impl Setting {
    fn has_firewall(self) -> bool {
        matches!(self, Self::Firewall | Self::FirewallMasqAll)
    }

    fn masquerades_all(self) -> bool {
        matches!(self, Self::MasqAll | Self::FirewallMasqAll)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Source {
    Outside,
    Host,
    OtherPod,
    SamePod,
}

#[derive(Clone, Copy, Debug)]
struct Cell {
    source: Source,
    protocol: &'static str,
    host_ip: &'static str,
    to: SocketAddr,
}

pub fn tests() -> Vec<Test> {
    let settings = [
        Setting::Default,
        Setting::MasqAll,
        Setting::NoSnat,
        Setting::NoBridgeNetfilter,
        Setting::KubeMarkMasq,
        Setting::Firewall,
        Setting::FirewallMasqAll,
    ];
    let cases = settings.into_iter().flat_map(|setting| Plugins::BOTH.map(|by| (setting, by)));
    on_site(cases.chain([(Setting::Reloaded, Plugins::Native)]).map(|(setting, plugins)| {
        Test::named(format!("matrix::{setting:?}::{plugins}"), move || check(setting, plugins))
    }))
}

/// The client that the pod sees, or `None` if the pod must not be reached.
fn expected(cell: &Cell, setting: Setting, other: &Pod) -> Option<IpAddr> {
    let to = cell.to.ip();
    let pick = |v4: Ipv4Addr, v6: Ipv6Addr| if to.is_ipv4() { v4.into() } else { IpAddr::V6(v6) };
    let mapped = match cell.host_ip.parse::<IpAddr>() {
        Ok(any) if any.is_unspecified() => any.is_ipv4() == to.is_ipv4(),
        Ok(one) => one == to,
        Err(_) => true,
    };
    if !mapped || REMOTE.contains(&to) || to == Ipv6Addr::LOCALHOST {
        return None;
    }
    let needs_snat = to.is_loopback() || cell.source == Source::SamePod;
    match (setting, cell.source) {
        (Setting::NoSnat, _) if needs_snat => None,
        (Setting::NoSnat, Source::OtherPod) => Some(other.address_like(to)),
        _ if setting.masquerades_all() => Some(pick(GATEWAY, GATEWAY_V6)),
        (Setting::Firewall, Source::Outside) => None,
        (_, Source::Outside) => Some(pick(NEIGHBOUR, NEIGHBOUR_V6)),
        (_, Source::Host) if !needs_snat => Some(to),
        _ => Some(pick(GATEWAY, GATEWAY_V6)),
    }
}

fn check(setting: Setting, plugins: Plugins) {
    let lan = site::lan();
    let filtered = u8::from(setting != Setting::NoBridgeNetfilter);
    sh(format!("echo {filtered} | tee /proc/sys/net/bridge/bridge-nf-call-ip*tables"));
    let (pod, other) = (Pod::new("pod"), Pod::new("other"));
    sctp::serve("pod", &pod.netns, POD_PORT);
    let mappings = (FIRST_PORT..)
        .zip(HOST_IPS)
        .flat_map(|(port, host_ip)| PROTOCOLS.map(|protocol| mapping(protocol, host_ip, port)));
    let ports = pod.ports(mappings).by(plugins).with("snat", setting != Setting::NoSnat);
    let mut ports = ports.with("masqAll", setting.masquerades_all());
    if setting.has_firewall() {
        sh(SITE_FIREWALL);
    }
    if setting == Setting::KubeMarkMasq || setting.has_firewall() {
        sh(KUBE_PROXY_RULES);
        ports = ports.with("externalSetMarkChain", "KUBE-MARK-MASQ");
    }
    let ports = ports.add();
    if setting == Setting::Reloaded {
        sh("nft list ruleset >/tmp/saved; nft flush ruleset; nft -f /tmp/saved");
    }

    let host = Netns::host();
    let observe = |cell: &Cell| {
        let from = match cell.source {
            Source::Outside => &lan,
            Source::Host => &host,
            Source::OtherPod => &other.netns,
            Source::SamePod => &pod.netns,
        };
        let answer = match cell.protocol {
            "tcp" => traffic::probe(from, Protocol::Tcp, cell.to),
            "udp" => traffic::probe(from, Protocol::Udp, cell.to),
            _ => sctp::probe(from, cell.to),
        };
        answer.map(|answer| answer.client)
    };
    let (open, closed): (Vec<_>, Vec<_>) =
        cells().into_iter().partition(|cell| expected(cell, setting, &other).is_some());
    // Open cells go first and may try again, so that the paths are known to work before any silence
    // counts as a pass.
    // An emulated processor cannot answer many probes in time, so a guest sends fewer at once.
    let (few, many) = if guest::is_inside() { (2, 48) } else { (AT_ONCE, AT_ONCE) };
    assert_all(
        &open,
        few,
        |cell| (0..20).find_map(|_| observe(cell)),
        |cell| expected(cell, setting, &other),
    );
    assert_all(&closed, many, observe, |_| None);
    ports.del();
    assert_all(&open, many, observe, |_| None);
}

fn cells() -> Vec<Cell> {
    let mut cells = Vec::new();
    for source in [Source::Outside, Source::Host, Source::OtherPod, Source::SamePod] {
        let loopback = LOOPBACK.iter().filter(|_| source == Source::Host);
        let remote = REMOTE.iter().filter(|_| source != Source::Outside);
        for &address in LOCAL.iter().chain(loopback).chain(remote) {
            for (port, host_ip) in (FIRST_PORT..).zip(HOST_IPS) {
                let to = SocketAddr::new(address, port);
                cells.extend(PROTOCOLS.map(|protocol| Cell { source, protocol, host_ip, to }));
            }
        }
    }
    cells
}

#[track_caller]
fn assert_all(
    cells: &[Cell],
    at_once: usize,
    observe: impl Fn(&Cell) -> Option<IpAddr> + Sync,
    expect: impl Fn(&Cell) -> Option<IpAddr>,
) {
    assert!(!cells.is_empty());
    let mut wrong = Vec::new();
    for cells in cells.chunks(at_once) {
        thread::scope(|scope| {
            let probes: Vec<_> = cells.iter().map(|cell| scope.spawn(|| observe(cell))).collect();
            for (cell, probe) in cells.iter().zip(probes) {
                let (seen, expected) = (probe.join().unwrap(), expect(cell));
                if seen != expected {
                    wrong.push(format!("{cell:?}: the pod saw {seen:?}, not {expected:?}"));
                }
            }
        });
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
