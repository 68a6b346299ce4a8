//! The host's side: the bridge and its ports.

use std::fs;
use std::os::fd::AsFd;
use std::time::Duration;

use super::config::Config;
use crate::kernel::mac::Mac;
use crate::kernel::netlink::tolerate;
use crate::kernel::netns::Netns;
use crate::kernel::rtnl::{self, Link, PortSettings, Rtnl, VethPair};
use crate::kernel::{random, sysctl};
use crate::protocol::{Context, Error, Result};

const LINK_TIMEOUT: Duration = Duration::from_secs(5);
/// From linux/netdevice.h: the MAC was set, and not chosen by the kernel.
const NET_ADDR_SET: &str = "3";

/// The bridge, made and raised if need be. Other calls may be doing the same.
pub fn ensure_bridge(host: &Rtnl, config: &Config) -> Result<Link> {
    let name = config.bridge();
    let bridge = match host.link_by_name(name)? {
        Some(bridge) => bridge,
        None => {
            // Pods remember their gateway's MAC, so it must not follow the ports as they change.
            let mac = config.is_gateway().then(Mac::random);
            tolerate(host.add_bridge(name, config.mtu(), mac), &[libc::EEXIST])
                .cannot(format_args!("make the bridge {name:?}"))?;
            host.link(name)?
        }
    };
    if bridge.kind != "bridge" {
        return Err(Error::new(format!("the link {name:?} exists and is not a bridge")));
    }
    if config.is_gateway() {
        pin_mac(host, &bridge)?;
    }
    if config.promisc_mode && !bridge.is_promiscuous() {
        host.set_promiscuous(name)?;
    }
    ignore_router_advertisements(name);
    if !bridge.is_up() {
        if config.is_gateway() && !config.enable_dad {
            // Until its link-local address is confirmed, the bridge can forward to no pod.
            sysctl::try_set(&format!("ipv6/conf/{name}/accept_dad"), "0");
        }
        host.set_up(name, true)?;
    }
    Ok(bridge)
}

/// Stops the bridge from taking the lowest of its ports' MACs, as it does until one is set. This
/// comes before the pod's port joins, so no call can take a port's MAC for the bridge's own.
fn pin_mac(host: &Rtnl, bridge: &Link) -> Result<()> {
    // Setting the MAC empties the bridge's ARP cache, so it is not done twice. Only sysfs tells, and
    // that may show another namespace's link of this name.
    let says = |file: &str, value: &str| {
        let text = fs::read_to_string(format!("/sys/class/net/{}/{file}", bridge.name));
        text.is_ok_and(|text| text.trim_end() == value)
    };
    if says("addr_assign_type", NET_ADDR_SET) && says("address", &bridge.mac.to_string()) {
        return Ok(());
    }
    // A bridge that has lost all of its ports has no MAC.
    let present = Some(host.link(&bridge.name)?.mac).filter(|mac| *mac != Mac::default());
    Ok(host.set_mac(&bridge.name, present.unwrap_or_else(Mac::random))?)
}

/// Makes the veth pair in one step, so that a DEL finds it whenever this call is killed.
/// Returns the name of the host's end.
pub fn add_port(
    host: &Rtnl,
    config: &Config,
    bridge: &Link,
    (netns, peer_name, peer_mac): (&Netns, &str, Mac),
) -> Result<String> {
    loop {
        let name = format!("veth{:08x}", random() as u32);
        let added = host.add_veth_pair(&VethPair {
            name: &name,
            // udev would replace an address that the kernel chose, after it has been reported.
            mac: Mac::random(),
            bridge: bridge.index,
            peer_name,
            peer_mac,
            peer_netns: netns.as_fd(),
            mtu: config.mtu(),
        });
        match added {
            Ok(()) => return Ok(name),
            Err(error) if error.errno != libc::EEXIST => {
                return Err(error).cannot(format_args!("make a veth pair on {:?}", bridge.name));
            }
            Err(_) if host.link_by_name(&name)?.is_some() => {}
            Err(_) => {
                return Err(Error::new(format!("the container already has a link {peer_name:?}")));
            }
        }
    }
}

pub fn configure_port(host: &Rtnl, config: &Config, port: &str) -> Result<()> {
    ignore_router_advertisements(port);
    let settings = PortSettings { hairpin: config.hairpin_mode, isolated: config.port_isolation };
    if settings.hairpin || settings.isolated {
        host.set_bridge_port(port, &settings)?;
    }
    Ok(())
}

/// Waits until the kernel has acted on the carrier of the port and of the bridge, and returns both.
/// Either may have none: the container's end can be left down, and spanning tree takes its time.
pub fn await_forwarding(host: &Rtnl, bridge: &str, port: &str) -> Result<(Link, Link)> {
    let mut links = Default::default();
    let settled = rtnl::wait_until(LINK_TIMEOUT, || {
        // Since Linux 6.8 asking is what makes the kernel act, so the port is asked first.
        let (port, bridge) = (host.link(port)?, host.link(bridge)?);
        let settled = [&port, &bridge].iter().all(|link| link.is_running() || !link.has_carrier());
        links = (bridge, port);
        Ok(settled)
    })?;
    let stuck = || Error::new(format!("the port {port} of {bridge:?} did not start to forward"));
    settled.then_some(links).ok_or_else(stuck)
}

/// A pod must not be able to give the host routes.
fn ignore_router_advertisements(link: &str) {
    sysctl::try_set(&format!("ipv6/conf/{link}/accept_ra"), "0");
}
