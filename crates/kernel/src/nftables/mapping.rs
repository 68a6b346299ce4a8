//! One port of the host, forwarded to one port of a pod.

use std::fmt;
use std::net::SocketAddr;

use super::Column::{self, Number, Port};
use super::{Element, Family, Owner, Shape, from_octets, octets};

/// Host address, protocol and port, to the pod's address and port. The zero address means any.
pub const HOSTPORTS: Shape = Shape {
    name: "hostports",
    key: &[Column::Address, Column::Protocol, Port],
    value: &[Column::Address, Port],
};

/// Mappings that wait for a port, each with its rank. No rule reads them.
pub const DISPLACED: Shape = Shape {
    name: "displaced",
    key: &[Column::Address, Column::Protocol, Port, Number],
    ..HOSTPORTS
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum Protocol {
    Tcp = libc::IPPROTO_TCP as u8,
    Udp = libc::IPPROTO_UDP as u8,
    Sctp = libc::IPPROTO_SCTP as u8,
}

impl Protocol {
    const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    /// Takes a name in any case, or a number.
    pub fn parse(text: &str) -> Option<Self> {
        let named = |known: &Self| text.eq_ignore_ascii_case(known.name());
        Self::ALL.into_iter().find(named).or_else(|| Self::numbered(text.parse().ok()?))
    }

    fn numbered(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|known| *known as u8 == number)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Sctp => "sctp",
        }
    }
}

/// Both addresses are of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub protocol: Protocol,
    /// The unspecified address stands for all of the host's.
    pub host: SocketAddr,
    pub pod: SocketAddr,
}

impl Mapping {
    pub fn family(&self) -> Family {
        Family::of(self.pod.ip())
    }

    pub fn element(&self, owner: &Owner) -> Element {
        let port = |end: SocketAddr| [end.port().to_be_bytes(), [0; 2]].concat();
        let protocol = vec![self.protocol as u8, 0, 0, 0];
        Element {
            key: [octets(self.host.ip()), protocol, port(self.host)].concat(),
            value: [octets(self.pod.ip()), port(self.pod)].concat(),
            owner: owner.clone(),
        }
    }

    /// Reads what [`Self::element`] makes, whatever follows the key.
    pub fn from_element(element: &Element, family: Family) -> Option<Self> {
        let end = |address, rest: &[u8]| {
            Some(SocketAddr::new(from_octets(address)?, u16::from_be_bytes(*rest.first_chunk()?)))
        };
        let (host, rest) = element.key.split_at_checked(family.address_len())?;
        let (pod, pod_port) = element.value.split_at_checked(family.address_len())?;
        Some(Self {
            protocol: Protocol::numbered(*rest.first()?)?,
            host: end(host, rest.get(4..)?)?,
            pod: end(pod, pod_port)?,
        })
    }
}

impl fmt::Display for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{} to {}", self.host, self.protocol.name(), self.pod)
    }
}
