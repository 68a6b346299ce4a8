//! The node's links and addresses.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, ensure};
use cni_shim_kernel::nftables::Ruleset;
use cni_shim_kernel::rtnl::{Address, Link, NextHop, Rtnl};
use ipnetwork::IpNetwork;

use crate::catalog;

/// Addresses that are reserved for documentation, so that only a default route leads to them.
/// They are looked up in the routing tables. Nothing is sent.
const FAR_AWAY: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1)),
    IpAddr::V6(Ipv6Addr::new(0x3fff, 0, 0, 0, 0, 0, 0, 1)),
];

pub struct Host {
    pub links: Vec<Link>,
    addresses: Vec<Address>,
    /// IPv4's and IPv6's.
    default_routes: [Option<NextHop>; 2],
    /// Reading the firewall's rules takes CAP_NET_ADMIN.
    pub ruleset: cni_shim_kernel::Result<Ruleset>,
}

impl Host {
    pub fn read() -> Result<Self> {
        // Each namespace has its own files in /proc/net. Unlike /proc/1/ns, anyone may look there.
        let namespace = |pid| fs::metadata(format!("/proc/{pid}/net/dev")).map(|file| file.ino());
        ensure!(namespace("1")? == namespace("self")?, "doctor is in another network namespace");
        let rtnl = Rtnl::open()?;
        Ok(Self {
            default_routes: FAR_AWAY.map(|ip| rtnl.route_to(ip).ok().flatten()),
            links: rtnl.links()?,
            addresses: rtnl.all_addresses()?,
            ruleset: Ruleset::open(),
        })
    }

    pub fn link(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    pub fn addresses(&self, link: &Link) -> impl Iterator<Item = IpNetwork> {
        let own = self.addresses.iter().filter(|address| address.link == link.index);
        own.map(|address| address.cidr)
    }

    pub fn ports(&self, bridge: &Link) -> impl Iterator<Item = &Link> {
        self.links.iter().filter(|link| link.master == Some(bridge.index))
    }

    pub fn routers(&self) -> impl Iterator<Item = IpAddr> {
        self.default_routes.iter().flatten().filter_map(|route| route.router)
    }

    /// The link of the default route.
    pub fn default_link(&self) -> Option<&Link> {
        self.link_of(self.default_routes.iter().flatten().next()?)
    }

    fn link_of(&self, route: &NextHop) -> Option<&Link> {
        self.links.iter().find(|link| link.index == route.link)
    }

    /// The links to other machines, each with the node's address there. This leaves out a
    /// provider's tunnels, and bridges that join only containers, such as `docker0`.
    pub fn lans(&self) -> impl Iterator<Item = (&Link, IpNetwork)> {
        let joins_only_containers =
            |link: &Link| link.kind == "bridge" && self.ports(link).all(|port| port.kind == "veth");
        let links = self.links.iter().filter(move |link| {
            link.has_carrier() && !catalog::is_tunnel(&link.name) && !joins_only_containers(link)
        });
        let addresses = links.flat_map(|link| self.addresses(link).map(move |cidr| (link, cidr)));
        addresses.filter(|(_, cidr)| match cidr {
            IpNetwork::V4(cidr) => cidr.prefix() < 32 && !cidr.ip().is_loopback(),
            IpNetwork::V6(cidr) => cidr.prefix() < 128 && !cidr.ip().is_unicast_link_local(),
        })
    }

    /// The link by which the pods' traffic leaves the node.
    pub fn uplink(&self) -> Option<&Link> {
        self.default_link()
            .or_else(|| self.lans().map(|(link, _)| link).max_by_key(|link| link.mtu))
    }

    /// The same for the pods of one subnet, whose family may have a way out of its own.
    pub fn uplink_of(&self, pods: IpNetwork) -> Option<&Link> {
        let route = self.default_routes[usize::from(pods.is_ipv6())].as_ref();
        route.and_then(|route| self.link_of(route)).or_else(|| self.uplink())
    }
}

/// `10.42.0.0/24`, for `10.42.0.1/24`.
pub fn subnet_of(address: IpNetwork) -> IpNetwork {
    IpNetwork::new(address.network(), address.prefix()).unwrap_or(address)
}
