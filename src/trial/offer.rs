//! Addresses for a network that leaves them to the pod or to the runtime.
//!
//! The real ones are not known. But the network's routes show their families, and a route can be
//! added only if its gateway is in the pod's subnet.

use std::collections::BTreeSet;
use std::net::IpAddr;

use cni_shim_cni::parse_cidr;
use cni_shim_kernel::nftables::Family;
use ipnetwork::IpNetwork;
use serde_json::{Value, json};

use super::stand_in::Subnet;
use crate::netconf::Fields;

/// What the runtime passes to the IPAM plugin.
pub struct Offer {
    pub capability: &'static str,
    pub value: Value,
    pub families: BTreeSet<Family>,
}

impl Offer {
    /// An address in each subnet that `routes` need, or with `as_ranges` a range for two pods.
    pub fn new(routes: &[Value], as_ranges: bool) -> Self {
        let taken = Vec::from_iter(routes.iter().filter_map(gateway_of));
        let gateways = one_gateway_for_each_subnet(&taken, routes);
        let offer = |gateway: &IpNetwork| {
            let host = |number| with_last_byte(gateway.ip(), number);
            let is_free = |number| !taken.contains(&host(number));
            let first = (2..254).find(|it| is_free(*it) && is_free(it + 1)).unwrap_or(2);
            if as_ranges {
                json!([{
                    "subnet": format!("{}/{}", gateway.network(), gateway.prefix()),
                    "gateway": gateway.ip(),
                    "rangeStart": host(first),
                    "rangeEnd": host(first + 1),
                }])
            } else {
                json!(format!("{}/{}", host(first), gateway.prefix()))
            }
        };
        Self {
            capability: if as_ranges { "ipRanges" } else { "ips" },
            value: gateways.iter().map(offer).collect(),
            families: gateways.iter().map(|gateway| Family::of(gateway.ip())).collect(),
        }
    }
}

/// The route's gateway, unless a pod can reach it from any address.
fn gateway_of(route: &Value) -> Option<IpAddr> {
    let is_link_local = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    route.text("gw")?.parse().ok().filter(|ip| !is_link_local(ip) && !ip.is_unspecified())
}

/// Each has its subnet's prefix length. A family whose routes name no gateway gets a made-up one.
fn one_gateway_for_each_subnet(named: &[IpAddr], routes: &[Value]) -> Vec<IpNetwork> {
    let mut gateways: Vec<IpNetwork> = Vec::new();
    for ip in named.iter().copied() {
        if !gateways.iter().any(|known| known.contains(ip)) {
            gateways.extend(subnet_around(ip));
        }
    }
    let destinations = routes.iter().filter_map(|route| parse_cidr(route.text("dst")?));
    for family in destinations.map(|dst| Family::of(dst.ip())) {
        if !gateways.iter().any(|known| Family::of(known.ip()) == family) {
            gateways.push(Subnet::Pods.address(family, 1));
        }
    }
    if gateways.is_empty() {
        gateways.push(Subnet::Pods.address(Family::V4, 1));
    }
    gateways
}

/// A /24 or a /64, or a larger subnet if `ip` would be the first or the last address of that.
fn subnet_around(ip: IpAddr) -> Option<IpNetwork> {
    let longest = if ip.is_ipv4() { 24 } else { 64 };
    let mut subnets = (1..=longest).rev().filter_map(|prefix| IpNetwork::new(ip, prefix).ok());
    subnets.find(|subnet| ip != subnet.network() && ip != subnet.broadcast())
}

fn with_last_byte(ip: IpAddr, byte: u8) -> IpAddr {
    match ip {
        IpAddr::V4(ip) => (ip.to_bits() & !0xff | u32::from(byte)).to_be_bytes().into(),
        IpAddr::V6(ip) => (ip.to_bits() & !0xff | u128::from(byte)).to_be_bytes().into(),
    }
}
