//! Messages of netfilter's netlink protocol, whose numbers are big-endian.

use std::fmt;
use std::net::IpAddr;

use netlink_packet_core::{NLA_F_NESTED, NetlinkSerializable};

use crate::netlink;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn address_len(self) -> usize {
        match self {
            Self::V4 => 4,
            Self::V6 => 16,
        }
    }

    pub(crate) fn number(self) -> u8 {
        match self {
            Self::V4 => libc::NFPROTO_IPV4 as u8,
            Self::V6 => libc::NFPROTO_IPV6 as u8,
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::V4 { "IPv4" } else { "IPv6" })
    }
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

pub fn from_octets(octets: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from)).ok()
}

/// A list of attributes, already encoded.
#[derive(Clone, Default)]
pub struct Attributes(Vec<u8>);

impl Attributes {
    pub fn new() -> Self {
        Self::default()
    }

    /// No value here comes near the 64 KiB that an attribute can hold.
    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        self.0.extend((4 + value.len() as u16).to_ne_bytes());
        self.0.extend(kind.to_ne_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn number(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    pub fn nested(self, kind: u16, inner: Self) -> Self {
        self.bytes(kind | NLA_F_NESTED, &inner.0)
    }

    /// Adds a constant, in the wrapping that tells it from a verdict.
    pub fn data(self, kind: u16, value: &[u8]) -> Self {
        self.nested(kind, Self::new().bytes(NFTA_DATA_VALUE, value))
    }

    /// Adds user data that `nft` shows as a comment, which must be within its 128 bytes.
    pub fn comment(self, kind: u16, text: &str) -> Self {
        match u8::try_from(text.len() + 1) {
            Ok(length @ 2..) => {
                self.bytes(kind, &[&[COMMENT, length], text.as_bytes(), &[0]].concat())
            }
            _ => self,
        }
    }
}

const NFTA_DATA_VALUE: u16 = 1;
/// The type of a comment in the user data of both rules and elements.
const COMMENT: u8 = 0;

/// Reads what [`Attributes::data`] writes.
pub fn data(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    netlink::attribute(netlink::attribute(attributes, kind)?, NFTA_DATA_VALUE)
}

/// Reads what [`Attributes::comment`] writes.
pub fn comment(attributes: &[u8], kind: u16) -> Option<String> {
    let mut rest = netlink::attribute(attributes, kind)?;
    loop {
        let (&[kind, length], tail) = rest.split_first_chunk()?;
        let (value, tail) = tail.split_at_checked(length.into())?;
        if kind == COMMENT {
            return Some(netlink::text(value));
        }
        rest = tail;
    }
}

/// The family, version and resource that precede a message's attributes.
const HEADER_LEN: usize = 4;

/// The attributes of a reply.
pub fn body(payload: &[u8]) -> &[u8] {
    payload.get(HEADER_LEN..).unwrap_or_default()
}

pub struct Message {
    kind: u16,
    header: [u8; HEADER_LEN],
    attributes: Attributes,
}

impl Message {
    /// An `NFT_MSG_*` about the `inet` family.
    pub fn nftables(kind: libc::c_int, attributes: Attributes) -> Self {
        let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16;
        Self { kind, header: [libc::NFPROTO_INET as u8, 0, 0, 0], attributes }
    }

    /// The same message about another `NFPROTO_*` family.
    pub fn in_family(mut self, family: u8) -> Self {
        self.header[0] = family;
        self
    }

    /// The start or end of an nftables transaction.
    pub fn bracket(kind: libc::c_int, attributes: Attributes) -> Self {
        Self { kind: kind as u16, header: [0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8], attributes }
    }

    pub fn conntrack(kind: libc::c_int, family: Family, attributes: Attributes) -> Self {
        let kind = (libc::NFNL_SUBSYS_CTNETLINK << 8 | kind) as u16;
        Self { kind, header: [family.number(), 0, 0, 0], attributes }
    }
}

impl NetlinkSerializable for Message {
    fn message_type(&self) -> u16 {
        self.kind
    }

    fn buffer_len(&self) -> usize {
        HEADER_LEN + self.attributes.0.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        let (header, attributes) = buffer.split_at_mut(HEADER_LEN);
        header.copy_from_slice(&self.header);
        attributes.copy_from_slice(&self.attributes.0);
    }
}
