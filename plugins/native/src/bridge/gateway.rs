//! The bridge as the containers' gateway.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnetwork::IpNetwork;

use super::config::Config;
use super::container;
use crate::kernel::rtnl::{Link, Rtnl};
use crate::kernel::sysctl;
use crate::protocol::host_local::first_host;
use crate::protocol::{Error, IpConfig, Outcome, Result, Route};

/// Gives each address a gateway and, if asked, each family a default route by way of its first.
pub fn complete(leased: &mut Outcome, default_route: bool) {
    for ip in &mut leased.ips {
        let gateway = *ip.gateway.get_or_insert(first_host(ip.address));
        let anywhere: IpAddr = match ip.address {
            IpNetwork::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpNetwork::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        if let Ok(dst) = IpNetwork::new(anywhere, 0)
            && default_route
            && !leased.routes.iter().any(|route| route.dst == dst && route.gw.is_some())
        {
            leased.routes.push(Route::new(dst, Some(gateway)));
        }
    }
}

/// Puts the gateways on the bridge, and makes the host forward their families.
pub fn serve(host: &Rtnl, config: &Config, bridge: &Link, ips: &[IpConfig]) -> Result<()> {
    let wanted = gateways(ips)?;
    let present: Vec<_> = host.addresses(bridge)?.iter().map(|address| address.cidr).collect();
    for &gateway in &wanted {
        if !present.contains(&gateway) {
            let others = present.iter().filter(|other| !wanted.contains(other));
            for &rival in others.filter(|other| are_rivals(gateway, **other)) {
                if !config.force_address {
                    let msg = format!("{:?} has the address {rival}, not {gateway}", bridge.name);
                    return Err(Error::new(msg).details("remove it, or set forceAddress"));
                }
                host.delete_address(bridge, rival)?;
            }
            host.add_address(bridge, gateway, !config.enable_dad)?;
        }
        let key = if gateway.is_ipv4() { "ipv4/ip_forward" } else { "ipv6/conf/all/forwarding" };
        sysctl::ensure(key, "1")?;
    }
    Ok(())
}

/// Waits until the gateways have passed duplicate address detection.
pub fn await_addresses(host: &Rtnl, bridge: &Link, ips: &[IpConfig]) -> Result<()> {
    let wanted = gateways(ips)?;
    container::await_ipv6(host, bridge, |address| wanted.contains(&address))
}

fn gateways(ips: &[IpConfig]) -> Result<Vec<IpNetwork>> {
    let with_prefix = |ip: &IpConfig| {
        let gateway = ip.gateway.filter(|gateway| gateway.is_ipv4() == ip.address.is_ipv4());
        let cidr = gateway.and_then(|gateway| IpNetwork::new(gateway, ip.address.prefix()).ok());
        cidr.ok_or_else(|| {
            Error::new(format!("the gateway of {} is of another family", ip.address))
        })
    };
    ips.iter().map(with_prefix).collect()
}

/// A bridge serves one network in IPv4, and any number that do not overlap in IPv6.
fn are_rivals(a: IpNetwork, b: IpNetwork) -> bool {
    a.is_ipv4() && b.is_ipv4() || a.contains(b.ip()) || b.contains(a.ip())
}
