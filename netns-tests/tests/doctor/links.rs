//! Subnets and MTUs that do not fit the node's links.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::time::Duration;

use cni_shim_lab::Component::Native;
use cni_shim_lab::traffic::{NEIGHBOUR, NEIGHBOUR_V6, Server};
use cni_shim_lab::{Netns, Test, network, sh, wait_for};
use serde_json::json;

use crate::outage::{Outage, PORT, Site, assert_cut_off, assert_reaches, follow_remedy, outages};

pub fn all() -> Vec<Outage> {
    let overlaps = [
        Test::new(pods_cannot_reach_a_lan_in_their_own_subnet),
        Test::new(pods_cannot_reach_a_lan_in_flannels_network).needs([Native]),
        Test::new(a_part_of_the_lan_needs_proxy_arp),
        Test::new(a_part_of_an_ipv6_prefix_is_usual),
    ];
    let mtus = [
        Test::new(downloads_hang_behind_a_narrow_uplink),
        Test::new(a_tunnel_needs_room_too).needs([Native]),
        Test::new(jumbo_frames_may_be_meant_for_another_link),
        Test::new(macvlan_refuses_more_than_its_master_carries),
    ];
    let bridges = [
        Test::new(a_bridge_keeps_the_address_of_an_old_subnet),
        Test::new(a_bridge_takes_a_second_ipv6_subnet),
    ];
    let all = [
        outages("range-overlaps-lan", overlaps),
        outages("mtu-too-large", mtus),
        outages("bridge-address-stale", bridges),
    ];
    all.into_iter().flatten().collect()
}

fn flannel_site() -> Site {
    let mut site = Site::new();
    site.stable.run(["install", "--native", "--only=flannel"]);
    network::write_flannel_subnet();
    site.set_network(network::flannel_chain("1.0.0"));
    site
}

fn pods_cannot_reach_a_lan_in_their_own_subnet() {
    let mut site = Site::new();
    site.set_subnet("192.0.0.0/16");
    let says = ["192.0.0.0/16", "192.0.2.0/24 on lan0"];
    site.assert_finds("error range-overlaps-lan", &says);
    assert_cut_off(&site.pod("pod"), NEIGHBOUR);
    site.assert_finds("error range-overlaps-lan", &says);
}

fn pods_cannot_reach_a_lan_in_flannels_network() {
    let site = flannel_site();
    // flannel's own links have addresses in its network, and so may a bridge that nothing uses.
    sh("ip link add flannel.1 up mtu 1450 type vxlan id 1 dstport 8472
        ip address add 10.42.0.0/16 dev flannel.1
        ip link add docker0 up type bridge; ip address add 10.42.8.1/24 dev docker0");
    // As flannel's daemon does, masquerade what leaves the pods' network. The LAN has no route to it.
    sh("iptables -t nat -A POSTROUTING -s 10.42.0.0/16 ! -d 10.42.0.0/16 -j MASQUERADE");
    site.lan.sh("ip route del default");
    let pod = site.pod("pod");
    assert_reaches(&pod, NEIGHBOUR);
    site.assert_silent();

    sh("ip address add 10.42.7.1/24 dev lan0");
    site.lan.sh("ip address add 10.42.7.2/24 dev eth0");
    assert_reaches(&Netns::host(), [10, 42, 7, 2]);
    assert_cut_off(&pod, [10, 42, 7, 2]);
    site.assert_finds("warning range-overlaps-lan", &["10.42.0.0/16", "10.42.7.0/24"]);
}

fn a_part_of_the_lan_needs_proxy_arp() {
    let mut site = Site::new();
    site.set_subnet("192.0.2.128/25");
    let pod = site.pod("pod");
    assert_cut_off(&pod, NEIGHBOUR);
    site.assert_finds("warning range-overlaps-lan", &["192.0.2.128/25"]);

    sh("echo 1 >/proc/sys/net/ipv4/conf/lan0/proxy_arp");
    assert_reaches(&pod, NEIGHBOUR);
    site.assert_silent();

    // The pods' subnet must not take the router's address, whoever answers ARP.
    sh("ip route add default via 192.0.2.254 dev lan0");
    site.assert_finds("error range-overlaps-lan", &[]);
}

fn a_part_of_an_ipv6_prefix_is_usual() {
    let mut site = Site::new();
    site.set_subnet("2001:db8::1:0:0:0/80");
    site.lan.sh("ip route add 2001:db8::1:0:0:0/80 via 2001:db8::1");
    assert_reaches(&site.pod("pod"), NEIGHBOUR_V6);
    site.assert_silent();
}

/// Whether a few full packets get from `server`, which has `address`, to `client`.
fn downloads(client: &Netns, server: &Netns, address: impl Into<IpAddr>) -> bool {
    let listener = server.enter(|| TcpListener::bind("0.0.0.0:0").unwrap());
    let to = (address.into(), listener.local_addr().unwrap().port());
    let mut stream = client.enter(|| TcpStream::connect(to).unwrap());
    let mut sender = listener.accept().unwrap().0;
    stream.set_read_timeout(Some(Duration::from_millis(500))).unwrap();
    sender.write_all(&[0; 10_000]).unwrap();
    stream.read_exact(&mut [0; 10_000]).is_ok()
}

/// As in a cloud whose network drops large packets and says nothing.
fn narrow_the_uplink(site: &Site, mtu: u32) {
    sh(format!("ip link set lan0 mtu {mtu}"));
    // A veth passes a batch of segments whatever its MTU, so the sender must make none.
    site.lan.sh("ip link set eth0 gso_max_segs 1");
}

fn downloads_hang_behind_a_narrow_uplink() {
    let mut site = Site::new();
    narrow_the_uplink(&site, 1400);
    let pod = site.pod("pod");
    assert_reaches(&pod, NEIGHBOUR);
    assert!(!downloads(&pod, &site.lan, NEIGHBOUR));
    site.assert_finds("warning mtu-too-large", &["1500", "lan0", "\"mtu\": 1400"]);

    site.configure("mtu", 1400);
    let pod = site.pod("new");
    wait_for("a download", || downloads(&pod, &site.lan, NEIGHBOUR));
    site.assert_silent();
}

/// The other machine stands for a second node, with a pod's address on its end of the tunnel.
fn a_tunnel_needs_room_too() {
    let site = flannel_site();
    let tunnel = |netns: &Netns, remote: &str, address: &str| {
        netns.sh(format!(
            "ip link add flannel.1 up mtu 1450 gso_max_segs 1 type vxlan id 1 remote {remote} dstport 8472
             ip address add {address}/16 dev flannel.1"
        ))
    };
    tunnel(&Netns::host(), "192.0.2.2", "10.42.255.1");
    tunnel(&site.lan, "192.0.2.1", "10.42.1.2");
    site.lan.sh("ip route add 10.42.0.0/24 via 10.42.255.1");
    let pod = site.pod("pod");
    wait_for("a download", || downloads(&pod, &site.lan, [10, 42, 1, 2]));
    site.assert_silent();

    narrow_the_uplink(&site, 1450);
    assert!(!downloads(&pod, &site.lan, [10, 42, 1, 2]));
    site.assert_finds("warning mtu-too-large", &["flannel.1 adds 50", "\"mtu\": 1400"]);
}

fn jumbo_frames_may_be_meant_for_another_link() {
    let mut site = Site::new();
    site.configure("mtu", 9000);
    sh(format!("ip route add default via {NEIGHBOUR}"));
    site.assert_finds("warning mtu-too-large", &["9000"]);

    sh("ip link add storage0 up mtu 9000 type veth peer name storage0 netns lan
        ip -n lan link set storage0 up mtu 9000; ip address add 198.51.100.1/24 dev storage0");
    let pod = site.pod("pod");
    wait_for("a download", || downloads(&pod, &site.lan, NEIGHBOUR));
    site.assert_silent();
}

fn macvlan_refuses_more_than_its_master_carries() {
    let ipam = json!({"type": "host-local", "subnet": "192.0.2.0/24", "rangeStart": "192.0.2.100"});
    let mut site =
        Site::with_plugin(json!({"type": "macvlan", "master": "lan0", "mtu": 9000, "ipam": ipam}));
    site.try_pod("refused").unwrap_err().fails_with("invalid MTU");
    site.assert_finds("error mtu-too-large", &["9000", "lan0"]);

    site.configure("mtu", 1500);
    assert_reaches(&site.pod("pod"), NEIGHBOUR);
    site.assert_silent();
}

fn a_bridge_keeps_the_address_of_an_old_subnet() {
    let mut site = Site::new();
    site.pod("old");
    site.set_subnet("10.42.5.0/24");
    site.try_pod("refused").unwrap_err().fails_with("already has an IP address different");
    follow_remedy(
        &site.assert_finds("error bridge-address-stale", &["10.42.0.1/24", "10.42.5.1/24"]),
    );
    site.assert_silent();
    assert_reaches(&site.pod("new"), NEIGHBOUR);

    site.set_subnet("10.42.6.0/24");
    site.configure("forceAddress", true);
    site.assert_silent();
    assert_reaches(&site.pod("forced"), NEIGHBOUR);
}

fn a_bridge_takes_a_second_ipv6_subnet() {
    let mut site = Site::new();
    site.set_subnet("fd42::/64");
    site.pod("old");
    site.set_subnet("fd43::/64");
    site.assert_silent();
    let (pod, address) = site.try_pod("new").unwrap();
    let _server = Server::start("new", &pod, PORT);
    assert_reaches(&site.lan, address);

    site.set_subnet("fd42::/80");
    site.try_pod("refused").unwrap_err().fails_with("already has an IP address different");
    site.assert_finds("error bridge-address-stale", &["fd42::1/64"]);
}
