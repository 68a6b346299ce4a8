//! IP addresses of links.

use ipnetwork::IpNetwork;
use netlink_packet_route::RouteNetlinkMessage::{DelAddress, GetAddress, NewAddress};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};

use super::{CREATE_NEW, Link, Rtnl, family_of, read_ip, read_u32};
use crate::netlink::{attribute, tolerate};
use crate::{Context, Result};

pub(super) const HEADER_LEN: usize = 8;

#[derive(Debug)]
pub struct Address {
    /// The index of the link that has it.
    pub link: u32,
    pub cidr: IpNetwork,
    flags: AddressHeaderFlags,
}

impl Address {
    /// Whether it cannot be used yet, for want of duplicate address detection.
    pub fn is_tentative(&self) -> bool {
        self.flags.contains(AddressHeaderFlags::Tentative)
    }

    pub fn is_duplicate(&self) -> bool {
        self.flags.contains(AddressHeaderFlags::Dadfailed)
    }

    pub(super) fn parse(payload: &[u8]) -> Option<Self> {
        let link = read_u32(payload, 4)?;
        let ([_family, prefix, flags, ..], rest) = payload.split_first_chunk::<HEADER_LEN>()?;
        let ip = attribute(rest, libc::IFA_LOCAL).or_else(|| attribute(rest, libc::IFA_ADDRESS))?;
        let cidr = IpNetwork::new(read_ip(ip)?, *prefix).ok()?;
        Some(Self { link, cidr, flags: AddressHeaderFlags::from_bits_retain(*flags) })
    }
}

impl Rtnl {
    /// The link's addresses, IPv4 first.
    pub fn addresses(&self, link: &Link) -> Result<Vec<Address>> {
        let mut message = AddressMessage::default();
        message.header.index = link.index;
        let listed = self.0.dump_best_effort(&GetAddress(message), |reply| {
            Address::parse(reply).filter(|address| address.link == link.index)
        });
        listed.cannot(format_args!("list the addresses of {:?}", link.name))
    }

    /// The addresses of every link.
    pub fn all_addresses(&self) -> Result<Vec<Address>> {
        let request = GetAddress(AddressMessage::default());
        self.0.dump_best_effort(&request, Address::parse).cannot("list addresses")
    }

    /// Adds the address, unless the link has it. With `at_once`, IPv6 looks for no duplicate first.
    pub fn add_address(&self, link: &Link, cidr: IpNetwork, at_once: bool) -> Result<()> {
        let mut message = describe(link, cidr);
        match cidr {
            IpNetwork::V4(cidr) if cidr.prefix() < 31 => {
                message.attributes.push(AddressAttribute::Broadcast(cidr.broadcast()));
            }
            IpNetwork::V4(_) => {}
            IpNetwork::V6(_) => message.header.flags.set(AddressHeaderFlags::Nodad, at_once),
        }
        tolerate(self.0.change(&NewAddress(message), CREATE_NEW), &[libc::EEXIST])
            .cannot(format_args!("add {cidr} to {:?}", link.name))
    }

    /// Removes the address, if the link has it.
    pub fn delete_address(&self, link: &Link, cidr: IpNetwork) -> Result<()> {
        tolerate(self.0.change(&DelAddress(describe(link, cidr)), 0), &[libc::EADDRNOTAVAIL])
            .cannot(format_args!("remove {cidr} from {:?}", link.name))
    }
}

fn describe(link: &Link, cidr: IpNetwork) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = family_of(cidr.ip());
    message.header.prefix_len = cidr.prefix();
    message.header.index = link.index;
    message.attributes =
        vec![AddressAttribute::Local(cidr.ip()), AddressAttribute::Address(cidr.ip())];
    message
}
