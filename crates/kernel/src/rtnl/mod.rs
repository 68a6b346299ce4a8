//! Links, addresses, routes and traffic control, over routing netlink.

mod address;
mod link;
mod peers;
mod removal;
mod route;
mod tc;

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::AddressFamily;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub use address::Address;
pub use link::{Link, PortSettings, VethPair};
pub use removal::Removals;
pub use route::NextHop;
pub use route::Route;
pub use tc::TokenBucket;

use super::netlink::{self, Socket};
use crate::{Context, Result};

const CREATE_NEW: u16 = NLM_F_CREATE | NLM_F_EXCL;

/// A routing socket. It acts on the namespace that it was opened in.
pub struct Rtnl(Socket);

impl Rtnl {
    pub fn open() -> Result<Self> {
        let socket = Socket::open(libc::NETLINK_ROUTE).cannot("open a netlink socket")?;
        socket.filter_dumps();
        Ok(Self(socket))
    }
}

impl AsFd for Rtnl {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Waits until `ready`, asking again whenever a link or an IPv6 address of the current namespace
/// changes. Returns whether it became so in time.
pub fn wait_until(timeout: Duration, mut ready: impl FnMut() -> Result<bool>) -> Result<bool> {
    if ready()? {
        return Ok(true);
    }
    let deadline = Instant::now() + timeout;
    let Rtnl(mut changes) = Rtnl::open()?;
    changes.subscribe(&[libc::RTNLGRP_LINK, libc::RTNLGRP_IPV6_IFADDR]).cannot("watch links")?;
    // Asking only once subscribed leaves no gap for a change to fall into.
    while !ready()? {
        let Some(left) = deadline.checked_duration_since(Instant::now()) else { return Ok(false) };
        let left = PollTimeout::try_from(left.as_millis() + 1).unwrap_or(PollTimeout::MAX);
        match poll(&mut [PollFd::new(changes.as_fd(), PollFlags::POLLIN)], left) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(cause) => return Err(cause).cannot("watch links"),
        }
        netlink::tolerate(changes.drain(&mut |_, _| {}), &[libc::ENOBUFS]).cannot("watch links")?;
    }
    Ok(true)
}

fn family_of(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn read_u32(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn read_ip(bytes: &[u8]) -> Option<IpAddr> {
    let ipv4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    ipv4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}
