//! Sysctls that cut pods off.

use std::net::{IpAddr, Ipv4Addr};
use std::process::Command;

use cni_shim_lab::Component::Shim;
use cni_shim_lab::traffic::{NEIGHBOUR, NEIGHBOUR_V6, Server};
use cni_shim_lab::{Guest, Netns, Run, Test, sh};
use serde_json::json;

use crate::fault::findings;
use crate::outage::{Outage, PORT, Site, assert_cut_off, assert_reaches, follow_remedy, outages};

const SERVICE: Ipv4Addr = Ipv4Addr::new(10, 43, 0, 10);

pub fn all() -> Vec<Outage> {
    let keys = [
        "ipv4/ip_forward",
        "ipv4/conf/cni0/forwarding",
        "ipv4/conf/lan0/forwarding",
        "ipv6/conf/all/forwarding",
    ];
    let forwarding = keys.map(|key| Test::case(forwarding_is_turned_off, key)).into_iter().chain([
        Test::new(point_to_point_pods_need_forwarding_too),
        Test::new(forwarding_may_be_off_while_no_pod_needs_it),
        Test::new(a_network_within_the_node_needs_no_way_out),
        Test::new(from_a_pod_doctor_judges_only_what_it_can_see),
    ]);
    let proxies = ["iptables-nft", "iptables-legacy", "nftables"];
    let bridge = proxies.map(|mode| Test::case(services_need_bridge_netfilter, mode));
    let bridge =
        bridge.into_iter().chain([Test::new(services_need_the_module).in_guest(Guest::new())]);
    [outages("forwarding-off", forwarding), outages("bridge-netfilter-off", bridge)]
        .into_iter()
        .flatten()
        .collect()
}

fn forwarding_is_turned_off(key: &str) {
    let mut site = Site::new();
    let is_ipv6 = key.starts_with("ipv6");
    if is_ipv6 {
        site.set_subnet("fd42::/64");
    }
    let neighbour = if is_ipv6 { IpAddr::from(NEIGHBOUR_V6) } else { NEIGHBOUR.into() };
    let pod = site.pod("pod");
    assert_reaches(&pod, neighbour);
    site.assert_silent();

    let severity = if key.contains("lan0") { "warning" } else { "error" };
    sh(format!("echo 0 >/proc/sys/net/{key}"));
    assert_cut_off(&pod, neighbour);
    follow_remedy(&site.assert_finds(&format!("{severity} forwarding-off"), &[key]));
    assert_reaches(&pod, neighbour);
    site.assert_silent();
}

fn point_to_point_pods_need_forwarding_too() {
    let ipam =
        json!({"type": "host-local", "subnet": "10.42.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]});
    let site = Site::with_plugin(json!({"type": "ptp", "ipam": ipam}));
    let pod = site.pod("pod");
    assert_reaches(&pod, NEIGHBOUR);
    site.assert_silent();

    sh("echo 0 >/proc/sys/net/ipv4/ip_forward");
    assert_cut_off(&pod, NEIGHBOUR);
    site.assert_finds("error forwarding-off", &["10.42.0.0/24"]);
}

fn forwarding_may_be_off_while_no_pod_needs_it() {
    let mut site = Site::new();
    let first = site.pod("first");
    site.stable.caller().del(&site.network, &first.attachment(), None).unwrap();
    sh("echo 0 >/proc/sys/net/ipv4/ip_forward");
    site.assert_silent();
    // The next pod turns it on.
    assert_reaches(&site.pod("second"), NEIGHBOUR);

    // Pods on the LAN itself do without it, and their range is meant to be the LAN's.
    site.configure("type", "macvlan");
    site.configure("master", "lan0");
    site.configure(
        "ipam",
        json!({"type": "host-local", "subnet": "192.0.2.0/24", "rangeStart": "192.0.2.100"}),
    );
    let pod = site.pod("third");
    sh("echo 0 >/proc/sys/net/ipv4/ip_forward");
    assert_reaches(&pod, NEIGHBOUR);
    site.assert_silent();
}

fn a_network_within_the_node_needs_no_way_out() {
    let ipam = json!({"type": "host-local", "subnet": "10.42.0.0/24"});
    let site = Site::with_plugin(json!({"type": "bridge", "isGateway": true, "ipam": ipam}));
    let (client, (backend, address)) = (site.pod("client"), site.try_pod("backend").unwrap());
    let _server = Server::start("backend", &backend, PORT);
    sh("echo 0 >/proc/sys/net/ipv4/ip_forward; ip link set lan0 mtu 1400
        iptables -A FORWARD -o lan0 -j REJECT");
    assert_reaches(&client, address);
    site.assert_silent();
}

/// As in a DaemonSet: a PID namespace of its own, the node's root under /host, and few capabilities.
fn from_a_pod_doctor_judges_only_what_it_can_see() {
    let site = Site::new();
    let pod = site.pod("pod");
    let doctor = |netns: &Netns| {
        let script = format!(
            "mkdir -p /run/host; mount --rbind / /run/host; mount -t proc proc /proc
             setpriv --bounding-set=-all,+sys_chroot,+dac_override {:?} doctor --json --root /run/host",
            Shim.path()
        );
        let mut unshare = Command::new("unshare");
        unshare.args(["--mount", "--pid", "--fork", "sh", "-ec", &script]);
        netns.enter(|| unshare.run())
    };
    // A pod's own namespace forwards nothing, and its link has an address in the pods' range.
    pod.sh("echo 0 >/proc/sys/net/ipv4/ip_forward; ip link set eth0 mtu 1300");
    let output = doctor(&pod).ok();
    assert_eq!(findings(&output), [""; 0]);
    assert!(
        output.json()["unchecked"].to_string().contains("another network namespace"),
        "{output:?}"
    );

    sh("echo 0 >/proc/sys/net/ipv4/ip_forward");
    let output = doctor(&Netns::host());
    assert_eq!(findings(&output), ["error forwarding-off"]);
    assert!(output.json()["unchecked"].to_string().contains("CAP_NET_ADMIN"), "{output:?}");
}

fn services_need_bridge_netfilter(mode: &str) {
    let site = Site::new();
    let (client, (backend, address)) = (site.pod("client"), site.try_pod("backend").unwrap());
    let _server = Server::start("backend", &backend, PORT);
    sh("echo 0 >/proc/sys/net/bridge/bridge-nf-call-iptables");
    // Without kube-proxy nothing needs it.
    assert_reaches(&client, address);
    site.assert_silent();

    add_service(mode, address);
    assert_cut_off(&client, SERVICE);
    let finding = site.assert_finds("warning bridge-netfilter-off", &["cni0"]);

    // A bridge has a setting of its own, which does as well.
    sh("ip link set cni0 type bridge nf_call_iptables 1");
    assert_reaches(&client, SERVICE);
    site.assert_silent();
    sh("ip link set cni0 type bridge nf_call_iptables 0");

    follow_remedy(&finding);
    assert_reaches(&client, SERVICE);
    site.assert_silent();
}

/// A distribution's kernel has the sysctl only once the module is loaded.
fn services_need_the_module() {
    let site = Site::new();
    let (client, (backend, address)) = (site.pod("client"), site.try_pod("backend").unwrap());
    let _server = Server::start("backend", &backend, PORT);
    add_service("iptables-nft", address);
    assert_cut_off(&client, SERVICE);
    site.assert_finds("warning bridge-netfilter-off", &["load the module br_netfilter"]);

    sh("modprobe br_netfilter");
    assert_reaches(&client, SERVICE);
    site.assert_silent();
}

/// Leads [`SERVICE`] to `address`, in the chain that kube-proxy has in this mode.
fn add_service(mode: &str, address: IpAddr) {
    sh(match mode {
        "nftables" => format!(
            "nft 'table ip kube-proxy {{
                chain services {{ ip daddr {SERVICE} dnat to {address}; }}
                chain nat-prerouting {{ type nat hook prerouting priority dstnat; jump services; }}
             }}'"
        ),
        iptables => format!(
            "{iptables} -t nat -N KUBE-SERVICES; {iptables} -t nat -A PREROUTING -j KUBE-SERVICES
             {iptables} -t nat -A KUBE-SERVICES -d {SERVICE} -j DNAT --to {address}"
        ),
    });
}
