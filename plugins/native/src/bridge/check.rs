//! CHECK: whether the kernel still has what ADD reported.

use ipnetwork::IpNetwork;

use super::config::Config;
use crate::kernel::mac::Mac;
use crate::kernel::netns::Netns;
use crate::kernel::rtnl::{Link, Rtnl};
use crate::protocol::{Attachment, Error, Outcome, Result};

pub fn verify(config: &Config, attachment: &Attachment, reported: &Outcome) -> Result<()> {
    let host = Rtnl::open()?;
    let container = Netns::open(&attachment.netns)?.enter(Rtnl::open)?;

    let bridge = host.link(config.bridge())?;
    require(bridge.kind == "bridge", &bridge, "is not a bridge")?;
    require(bridge.is_promiscuous() == config.promisc_mode, &bridge, "differs in promiscMode")?;
    // Any other bridge takes its MAC from whichever ports it has.
    if config.is_gateway() && !reported.ips.is_empty() {
        position(reported, &bridge, "")?;
    }

    let end = container.link(&attachment.ifname)?;
    let end_position = position(reported, &end, &attachment.netns)?;
    let port = host.veth_peer(&end)?;
    position(reported, &port, "")?;
    require(port.master == Some(bridge.index), &port, "is not a port of the bridge")?;

    let present = container.addresses(&end)?;
    let own = reported.ips.iter().filter(|ip| ip.interface.is_none_or(|at| at == end_position));
    let mut routes: Vec<_> = reported.routes.iter().map(|route| (route.dst, route.gw)).collect();
    for address in own.map(|ip| ip.address) {
        let found = present.iter().any(|other| other.cidr == address);
        require(found, &end, &format!("lacks the address {address}"))?;
        routes.extend(IpNetwork::new(address.network(), address.prefix()).map(|dst| (dst, None)));
    }
    for (dst, gateway) in routes {
        // A pod may have moved its default route, as to a VPN.
        let gateway = gateway.filter(|_| dst.prefix() != 0);
        require(container.has_route(dst, gateway)?, &end, &format!("lacks its route to {dst}"))?;
    }
    Ok(())
}

/// Where the result lists `link`, provided that its MAC is still the one given there.
fn position(reported: &Outcome, link: &Link, sandbox: &str) -> Result<i64> {
    let mut interfaces = (0..).zip(&reported.interfaces);
    let (position, listed) = interfaces
        .find(|(_, listed)| listed.name == link.name && listed.sandbox == sandbox)
        .ok_or_else(|| Error::new(format!("prevResult does not list the link {:?}", link.name)))?;
    let same_mac = listed.mac.is_empty() || Mac::parse(&listed.mac) == Some(link.mac);
    require(same_mac, link, &format!("has the MAC {}, not {:?}", link.mac, listed.mac))?;
    Ok(position)
}

fn require(holds: bool, link: &Link, otherwise: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::new(format!("the link {:?} {otherwise}", link.name))) }
}
