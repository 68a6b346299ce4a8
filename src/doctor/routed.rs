//! The networks for whose pods the node is the gateway.

use cni_shim_kernel::rtnl::Link;
use ipnetwork::IpNetwork;

use super::network::Host;
use super::{Node, Place, addresses};
use crate::catalog::{self, LinkKind, Ranges};
use crate::netconf::{Fields, Need};

pub struct Routed<'a> {
    pub place: Place,
    pub need: &'a Need,
    /// The name of its bridge. A point-to-point network has none.
    pub bridge: Option<&'a str>,
    /// The node's address in each of the pods' subnets, as far as the configuration gives them.
    pub gateways: Vec<IpNetwork>,
}

impl<'a> Routed<'a> {
    pub fn all(node: &'a Node) -> impl Iterator<Item = Self> {
        node.needs_in_use().filter_map(|(place, need)| Self::of(place, need))
    }

    fn of(place: Place, need: &'a Need) -> Option<Self> {
        let config = &need.config;
        let is_gateway =
            ["isGateway", "isDefaultGateway"].iter().any(|key| config.field(key) == true);
        // On a VLAN the gateway is another link than the bridge.
        let has_vlan = config.field("vlan").as_u64().is_some_and(|vlan| vlan != 0);
        let bridge = match catalog::get(&need.plugin)?.link? {
            LinkKind::Bridge if is_gateway && !has_vlan => {
                Some(config.text("bridge").unwrap_or("cni0"))
            }
            LinkKind::PointToPoint => None,
            _ => return None,
        };
        let ranges = config.field("ipam").text("type").and_then(|ipam| catalog::get(ipam)?.ranges);
        let pools = ranges
            .filter(|ranges| *ranges == Ranges::HostLocal)
            .and_then(|ranges| addresses::read_pools(need, ranges).ok());
        let gateways = pools.into_iter().flatten().flat_map(|pool| pool.gateways).collect();
        Some(Self { place, need, bridge, gateways })
    }

    /// Whether it gives pods their default route. A pod's further networks seldom use the uplink.
    pub fn has_default_route(&self) -> bool {
        let config = &self.need.config;
        let mut routes = config.field("ipam").list("routes").iter();
        config.field("isDefaultGateway") == true
            || routes.any(|route| route.text("dst").is_some_and(|dst| dst.ends_with("/0")))
    }

    /// The link on which pods reach `gateway`, if it has any pods now.
    pub fn link_with_pods<'h>(&self, host: &'h Host, gateway: IpNetwork) -> Option<&'h Link> {
        let has = |link, cidr| host.addresses(link).any(|address| address == cidr);
        match self.bridge {
            Some(name) => host
                .link(name)
                .filter(|bridge| has(bridge, gateway) && host.ports(bridge).next().is_some()),
            None => {
                host.links.iter().find(|link| link.kind == "veth" && has(link, gateway.ip().into()))
            }
        }
    }
}
