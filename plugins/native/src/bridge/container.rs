//! The container's side: addresses and routes on its end of the veth pair.

use std::time::Duration;

use ipnetwork::IpNetwork;

use crate::kernel::rtnl::{self, Link, Rtnl};
use crate::kernel::{self, sysctl};
use crate::protocol::{Error, Outcome, Result};

const DETECTION_TIMEOUT: Duration = Duration::from_secs(5);

/// Configures and raises `ifname`. It must run inside the container's namespace, and returns a socket
/// that stays there.
pub fn configure(ifname: &str, leased: &Outcome, detect_duplicates: bool) -> Result<Rtnl> {
    let ipv6_key = |key| format!("ipv6/conf/{ifname}/{key}");
    // The address may have been another pod's, so neighbours are told its new MAC.
    sysctl::try_set(&format!("ipv4/conf/{ifname}/arp_notify"), "1");
    sysctl::try_set(&ipv6_key("accept_dad"), if detect_duplicates { "1" } else { "0" });
    if detect_duplicates {
        // In hairpin mode the container hears its own probes.
        sysctl::try_set(&ipv6_key("enhanced_dad"), "1");
    }
    let has_ipv6 = leased.ips.iter().any(|ip| ip.address.is_ipv6());
    if has_ipv6 {
        sysctl::ensure("ipv6/conf/lo/disable_ipv6", "0")?;
        sysctl::ensure(&ipv6_key("disable_ipv6"), "0")?;
        sysctl::set(&ipv6_key("keep_addr_on_down"), "1")?;
    }

    let container = Rtnl::open()?;
    let link = container.link(ifname)?;
    leased.ips.iter().try_for_each(|ip| container.add_address(&link, ip.address, false))?;
    container.set_up(ifname, true)?;
    if has_ipv6 {
        await_ipv6(&container, &link, |_| true)?;
    }
    for route in &leased.routes {
        let mut gateways = leased.ips.iter().filter_map(|ip| ip.gateway);
        let gw = route.gw.or_else(|| gateways.find(|gw| gw.is_ipv4() == route.dst.is_ipv4()));
        container.add_route(&link, &route.via(gw))?;
    }
    Ok(container)
}

/// Waits until the addresses of `link` that `matter` can be used. `rtnl` is the current namespace's.
pub fn await_ipv6(rtnl: &Rtnl, link: &Link, matter: impl Fn(IpNetwork) -> bool) -> Result<()> {
    let name = &link.name;
    let mut is_running = false;
    let usable = rtnl::wait_until(DETECTION_TIMEOUT, || {
        // The link-local address does not even exist before the link runs.
        is_running = rtnl.link(name)?.is_running();
        let mut addresses = rtnl.addresses(link)?;
        addresses.retain(|address| matter(address.cidr));
        match addresses.iter().find(|address| address.is_duplicate()) {
            Some(address) => {
                Err(kernel::Error::new(format!("{} is in use on the network", address.cidr)))
            }
            None => Ok(is_running && !addresses.iter().any(|address| address.is_tentative())),
        }
    })?;
    // A link that spanning tree still holds back cannot detect anything, through no fault of its own.
    if usable || !is_running {
        return Ok(());
    }
    Err(Error::new(format!("duplicate address detection on {name:?} did not finish in time")))
}
