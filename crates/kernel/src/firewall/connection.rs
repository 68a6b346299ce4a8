//! What is known of a connection, in the form in which firewall rules compare it.

use ipnetwork::Ipv4Network;

use super::Truth;
use crate::rtnl::Link;

/// The bit of a new connection in a conntrack state.
const STATE_NEW: u16 = 8;

/// The first packet of a TCP connection from some pod, to an unknown address and port.
pub struct Connection<'a> {
    pub source: Ipv4Network,
    /// The link on which it enters the node.
    pub from: &'a Link,
    /// With a link, this is a plain connection that leaves by it. Without one, it may leave by any
    /// link, carry any mark, and be addressed to a Service.
    pub to: Option<&'a Link>,
}

impl Connection<'_> {
    pub(super) fn ip_header(&self, offset: usize, length: usize) -> Bits {
        let mut header = vec![Byte::UNKNOWN; 12];
        header[9] = Byte::exactly(libc::IPPROTO_TCP as u8);
        let source = self.source.ip().octets().into_iter().zip(self.source.mask().octets());
        header.extend(source.map(|(value, known)| Byte { value, known }));
        Bits(header.into_iter().skip(offset).take(length).collect())
    }

    pub(super) fn mark(&self) -> Bits {
        self.to.map(|_| Bits::exactly(&[0; 4])).unwrap_or_default()
    }

    pub(super) fn conntrack_state(&self) -> Bits {
        Bits::exactly(&u32::from(STATE_NEW).to_ne_bytes())
    }

    pub(super) fn conntrack_status(&self) -> Bits {
        const DESTINATION_NAT: u32 = 1 << 5;
        let known = if self.to.is_some() { DESTINATION_NAT } else { 0 };
        Bits(known.to_ne_bytes().map(|known| Byte { value: 0, known }).into())
    }

    /// Judges an iptables match by its name and its settings, which are a struct of the kernel's.
    pub(super) fn iptables_match(&self, name: &str, settings: &[u8]) -> Truth {
        let judged = match name {
            "comment" => Some(Truth::Yes),
            "conntrack" => conntrack_match(settings),
            "mark" => self.mark_match(settings),
            _ => None,
        };
        judged.unwrap_or(Truth::Maybe)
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
    let field = |offset: usize| Some(u16::from_ne_bytes(*settings.get(offset..)?.first_chunk()?));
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
