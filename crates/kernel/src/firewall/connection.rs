//! What is known of a connection, in the form in which firewall rules compare it.

use ipnetwork::IpNetwork;

use super::{Truth, number};
use crate::nftables::{Family, octets};
use crate::rtnl::Link;

/// The bit of a new connection in a conntrack state.
const STATE_NEW: u16 = 8;

/// The first packet of a TCP connection from any pod of a subnet.
pub struct Connection<'a> {
    pub source: IpNetwork,
    /// The link on which it enters the node.
    pub from: &'a Link,
    pub to: Destination<'a>,
}

#[derive(Clone, Copy)]
pub enum Destination<'a> {
    /// Any address and port behind this link. The packet has no mark, and is not for a Service.
    Behind(&'a Link),
    /// Anything that the node forwards to. The packet may have any mark, and be for a Service.
    Anywhere,
    /// This port of the node itself, directly or through a Service. The packet has no mark.
    Node(u16),
}

impl Connection<'_> {
    /// The `NF_INET_*` hook whose chains decide, and the name of its chain in iptables.
    pub(super) fn hook(&self) -> (libc::c_int, &'static str) {
        match self.to {
            Destination::Node(_) => (libc::NF_INET_LOCAL_IN, "INPUT"),
            _ => (libc::NF_INET_FORWARD, "FORWARD"),
        }
    }

    pub(super) fn outgoing_link(&self) -> Option<&Link> {
        if let Destination::Behind(link) = self.to { Some(link) } else { None }
    }

    fn port(&self) -> Option<u16> {
        if let Destination::Node(port) = self.to { Some(port) } else { None }
    }

    pub(super) fn tcp_header(&self, offset: usize, length: usize) -> Bits {
        let port = self.port().into_iter().flat_map(u16::to_be_bytes).map(Byte::exactly);
        Bits([Byte::UNKNOWN; 2].into_iter().chain(port).skip(offset).take(length).collect())
    }

    pub(super) fn family(&self) -> Family {
        Family::of(self.source.ip())
    }

    pub(super) fn ip_header(&self, offset: usize, length: usize) -> Bits {
        let (protocol_at, source_at) = if self.source.is_ipv4() { (9, 12) } else { (6, 8) };
        let mut header = vec![Byte::UNKNOWN; source_at];
        header[protocol_at] = Byte::exactly(libc::IPPROTO_TCP as u8);
        header.extend(self.source_address().0);
        Bits(header.into_iter().skip(offset).take(length).collect())
    }

    pub(super) fn source_address(&self) -> Bits {
        let source = octets(self.source.ip()).into_iter().zip(octets(self.source.mask()));
        Bits(source.map(|(value, known)| Byte { value, known }).collect())
    }

    pub(super) fn mark(&self) -> Bits {
        if matches!(self.to, Destination::Anywhere) {
            Bits::default()
        } else {
            Bits::exactly(&[0; 4])
        }
    }

    pub(super) fn conntrack_state(&self) -> Bits {
        Bits::exactly(&u32::from(STATE_NEW).to_ne_bytes())
    }

    pub(super) fn conntrack_status(&self) -> Bits {
        const DESTINATION_NAT: u32 = 1 << 5;
        let known = if self.outgoing_link().is_some() { DESTINATION_NAT } else { 0 };
        Bits(known.to_ne_bytes().map(|known| Byte { value: 0, known }).into())
    }

    /// Judges an iptables match by its name and its settings, which are a struct of the kernel's.
    pub(super) fn iptables_match(&self, name: &str, settings: &[u8]) -> Truth {
        let judged = match name {
            "comment" => Some(Truth::Yes),
            "conntrack" => conntrack_match(settings),
            "mark" => self.mark_match(settings),
            "tcp" => self.tcp_match(settings),
            _ => None,
        };
        judged.unwrap_or(Truth::Maybe)
    }

    /// `struct xt_tcp`: the ranges of the source port and of the destination port, three bytes of
    /// options and flags, and which of these to invert.
    fn tcp_match(&self, settings: &[u8]) -> Option<Truth> {
        let (first, last) = (number(settings, 4)?, number(settings, 6)?);
        let port = Truth::from((first..=last).contains(&self.port()?));
        let tests_only_port =
            settings.get(..4)? == [0, 0, 255, 255] && settings.get(8..12)? == [0; 4];
        let others = if tests_only_port { Truth::Yes } else { Truth::Maybe };
        Some(port.inverted_if(settings.get(11)? & 2 != 0).min(others))
    }

    /// `struct xt_mark_mtinfo1`: the mark, a mask, and whether to invert.
    fn mark_match(&self, settings: &[u8]) -> Option<Truth> {
        let (mark, mask, invert) = (settings.get(..4)?, settings.get(4..8)?, settings.get(8)?);
        Some(self.mark().and(mask).equals(mark).inverted_if(*invert != 0))
    }
}

/// `struct xt_conntrack_mtinfo3`. Of all that it can test, only `--ctstate` is judged.
fn conntrack_match(settings: &[u8]) -> Option<Truth> {
    const TESTS_STATE: u16 = 1;
    const STATE_DNAT: u16 = 1 << 7;
    let field = |offset| number(settings, offset);
    let (tested, inverted, states) = (field(146)?, field(148)?, field(150)?);
    let state = match states {
        _ if tested & TESTS_STATE == 0 => return None,
        _ if states & STATE_NEW != 0 => Truth::Yes,
        _ if states & STATE_DNAT != 0 => Truth::Maybe,
        _ => Truth::No,
    };
    let others = if tested == TESTS_STATE { Truth::Yes } else { Truth::Maybe };
    Some(state.inverted_if(inverted & TESTS_STATE != 0).min(others))
}

#[derive(Clone, Copy)]
struct Byte {
    value: u8,
    /// The bits of `value` that are known.
    known: u8,
}

impl Byte {
    const UNKNOWN: Self = Self { value: 0, known: 0 };

    fn exactly(value: u8) -> Self {
        Self { value, known: u8::MAX }
    }
}

/// A value of which some bits are known. Nothing is known of the bytes past its end.
#[derive(Clone, Default)]
pub(super) struct Bits(Vec<Byte>);

impl Bits {
    pub fn exactly(bytes: &[u8]) -> Self {
        Self(bytes.iter().copied().map(Byte::exactly).collect())
    }

    pub fn name_of(link: Option<&Link>) -> Self {
        let padded = |link: &Link| {
            let mut name = link.name.clone().into_bytes();
            name.resize(libc::IFNAMSIZ, 0);
            Self::exactly(&name)
        };
        link.map(padded).unwrap_or_default()
    }

    pub fn index_of(link: Option<&Link>) -> Self {
        link.map(|link| Self::exactly(&link.index.to_ne_bytes())).unwrap_or_default()
    }

    pub fn is_known(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|byte| byte.known == u8::MAX)
    }

    pub fn and(&self, mask: &[u8]) -> Self {
        let and =
            |(byte, mask): (Byte, u8)| Byte { value: byte.value & mask, known: byte.known | !mask };
        Self(self.beside(mask).map(and).collect())
    }

    pub fn xor(&self, other: &[u8]) -> Self {
        let xor = |(byte, other): (Byte, u8)| Byte { value: byte.value ^ other, ..byte };
        Self(self.beside(other).map(xor).collect())
    }

    /// Compares as many bytes as `wanted` has.
    pub fn equals(&self, wanted: &[u8]) -> Truth {
        let compare = |(byte, wanted): (Byte, u8)| match byte.known {
            known if (byte.value ^ wanted) & known != 0 => Truth::No,
            u8::MAX => Truth::Yes,
            _ => Truth::Maybe,
        };
        self.beside(wanted).map(compare).min().unwrap_or(Truth::Yes)
    }

    fn beside(&self, other: &[u8]) -> impl Iterator<Item = (Byte, u8)> {
        let own = self.0.iter().copied().chain(std::iter::repeat(Byte::UNKNOWN));
        own.zip(other.iter().copied())
    }
}
