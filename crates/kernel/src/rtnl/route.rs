//! Routes.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use netlink_packet_core::NLM_F_CREATE;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{GetRoute, NewRoute};
use netlink_packet_route::route::{
    RouteAttribute, RouteHeader, RouteMessage, RouteMetric, RouteProtocol, RouteType,
};

use super::{Link, Rtnl, family_of, read_ip, read_u32};
use crate::netlink::attribute;
use crate::{Context, Result};

const HEADER_LEN: usize = 12;

/// A route to add. A zero or `None` leaves that setting to the kernel.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub dst: IpNetwork,
    pub gw: Option<IpAddr>,
    pub mtu: u32,
    pub advmss: u32,
    pub priority: u32,
    pub table: Option<u32>,
    pub scope: Option<u8>,
}

impl Route {
    pub fn new(dst: IpNetwork, gw: Option<IpAddr>) -> Self {
        Self { dst, gw, mtu: 0, advmss: 0, priority: 0, table: None, scope: None }
    }
}

/// Where the node sends a packet.
#[derive(Clone, Copy, Debug)]
pub struct NextHop {
    /// The index of the link that it leaves by.
    pub link: u32,
    pub router: Option<IpAddr>,
}

impl Rtnl {
    /// Adds a route through `link`, beside any other to the same destination. In IPv4 the newest wins.
    pub fn add_route(&self, link: &Link, route: &Route) -> Result<()> {
        let mut message = towards(route.dst);
        message.header.table = RouteHeader::RT_TABLE_MAIN;
        message.header.protocol = RouteProtocol::Boot;
        message.header.kind = RouteType::Unicast;
        message.header.scope = route.scope.unwrap_or_default().into();

        let given = |number: u32| Some(number).filter(|number| *number != 0);
        let metrics =
            [given(route.mtu).map(RouteMetric::Mtu), given(route.advmss).map(RouteMetric::Advmss)];
        let attributes = [
            Some(RouteAttribute::Oif(link.index)),
            route.gw.map(|gateway| RouteAttribute::Gateway(gateway.into())),
            given(route.priority).map(RouteAttribute::Priority),
            route.table.and_then(given).map(RouteAttribute::Table),
            Some(RouteAttribute::Metrics(metrics.into_iter().flatten().collect())),
        ];
        message.attributes.extend(attributes.into_iter().flatten());
        let added = self.0.change(&NewRoute(message), NLM_F_CREATE);
        added.cannot(format_args!("add a route to {} on {:?}", route.dst, link.name))
    }

    /// Whether any table has a route to exactly `dst`, by way of `gateway` if one is given.
    pub fn has_route(&self, dst: IpNetwork, gateway: Option<IpAddr>) -> Result<bool> {
        let mut message = RouteMessage::default();
        message.header.address_family = family_of(dst.ip());
        let matching = self.0.dump_best_effort(&GetRoute(message), |reply| {
            let ([_family, prefix, ..], rest) = reply.split_first_chunk::<HEADER_LEN>()?;
            let address = |kind| attribute(rest, kind).and_then(read_ip);
            let same_dst = address(libc::RTA_DST).is_none_or(|ip| ip == dst.network());
            // IPv6 merges routes to one destination into one with several gateways.
            let merged = attribute(rest, libc::RTA_MULTIPATH).is_some();
            let same_gateway = gateway.is_none() || merged || gateway == address(libc::RTA_GATEWAY);
            (*prefix == dst.prefix() && same_dst && same_gateway).then_some(())
        });
        Ok(!matching.cannot("list routes")?.is_empty())
    }

    /// Where traffic to `ip` goes, if there is a route.
    pub fn route_to(&self, ip: IpAddr) -> Result<Option<NextHop>> {
        let next_hop = |reply: &[u8]| {
            let route = reply.get(HEADER_LEN..)?;
            let router = attribute(route, libc::RTA_GATEWAY).and_then(read_ip);
            Some(NextHop { link: read_u32(attribute(route, libc::RTA_OIF)?, 0)?, router })
        };
        // No route, and routes of the types unreachable, blackhole and prohibit.
        let nowhere = [libc::ENETUNREACH, libc::EHOSTUNREACH, libc::EINVAL, libc::EACCES];
        match self.0.get(&GetRoute(towards(ip.into())), next_hop) {
            Err(error) if nowhere.contains(&error.errno) => Ok(None),
            found => found.map(Some).cannot(format_args!("look up the route to {ip}")),
        }
    }

    /// Each range of addresses that is delivered to this host, with the index of its link.
    pub fn local_routes(&self) -> Result<Vec<(IpNetwork, u32)>> {
        let parse = |reply: &[u8]| {
            let ([_family, prefix, .., kind, _, _, _, _], rest) =
                reply.split_first_chunk::<HEADER_LEN>()?;
            let dst = IpNetwork::new(read_ip(attribute(rest, libc::RTA_DST)?)?, *prefix).ok()?;
            let link = read_u32(attribute(rest, libc::RTA_OIF)?, 0)?;
            (*kind == libc::RTN_LOCAL).then_some((dst, link))
        };
        let mut routes = Vec::new();
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut message = RouteMessage::default();
            message.header.address_family = family;
            message.header.table = libc::RT_TABLE_LOCAL;
            message.header.kind = RouteType::Local;
            match self.0.dump_best_effort(&GetRoute(message), parse) {
                // The table appears with its first route.
                Err(error) if error.errno == libc::ENOENT => {}
                listed => routes.extend(listed.cannot("list local routes")?),
            }
        }
        Ok(routes)
    }

    /// Whether traffic to `ip` is delivered to this host.
    pub fn is_local(&self, ip: IpAddr) -> bool {
        const RTM_TYPE_OFFSET: usize = 7;
        let kind =
            self.0.get(&GetRoute(towards(ip.into())), |reply| reply.get(RTM_TYPE_OFFSET).copied());
        kind.is_ok_and(|kind| kind == libc::RTN_LOCAL)
    }
}

fn towards(dst: IpNetwork) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = family_of(dst.ip());
    message.header.destination_prefix_length = dst.prefix();
    message.attributes.push(RouteAttribute::Destination(dst.ip().into()));
    message
}
