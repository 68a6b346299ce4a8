//! Rules. Attributes are numbered as in `linux/netfilter/nf_tables.h`.

use std::net::Ipv6Addr;

use ipnetwork::IpNetwork;

use super::message::{self, Attributes, Message};
use super::{Chain, Family, Set, in_table, octets};
use crate::netlink;

pub(super) const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
pub(super) const NFTA_RULE_USERDATA: u16 = 7;
const NFTA_LIST_ELEM: u16 = 1;
const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_IMMEDIATE_DATA: u16 = 2;
const NFTA_DATA_VERDICT: u16 = 2;
const NFTA_VERDICT_CHAIN: u16 = 2;

/// The first of the four-byte registers. Every test starts anew from it.
const REGISTER: u32 = libc::NFT_REG32_00 as u32;
const LOOPBACK_INDEX: u32 = 1;
const NFTA_FIB_F_DADDR: u32 = 1 << 1;
const NFTA_FIB_F_IIF: u32 = 1 << 3;

/// The length of a subnet's prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefix {
    pub family: Family,
    pub length: u8,
}

impl Prefix {
    /// The netmask, and its complement.
    pub(super) fn masks(self) -> (Vec<u8>, Vec<u8>) {
        let host = u128::MAX.checked_shr(self.length.into()).unwrap_or(0);
        let cut = |mask: u128| mask.to_be_bytes()[..self.family.address_len()].to_vec();
        (cut(!host), cut(host))
    }
}

#[derive(Clone, Copy)]
pub enum End {
    Source,
    Destination,
}

/// Something in a packet.
#[derive(Clone, Copy)]
pub enum Field {
    Address(End, Family),
    /// The address with its host bits cleared.
    First(End, Prefix),
    /// The address with its host bits set.
    Last(End, Prefix),
    Protocol,
    DestinationPort,
    /// This very number. `nft` cannot show a constant in a key, so it is made from the packet's mark.
    Mark(u32),
}

/// A rule's chain and comment, by which it is recognised. An earlier release's CHECK looks for its
/// own names in a table that it shares with this one, so those must stay.
pub type RuleName = (String, String);

/// A rule, built from left to right as `nft` shows it.
#[derive(Clone)]
pub struct Rule {
    pub(super) name: RuleName,
    expressions: Attributes,
}

impl Rule {
    pub fn new(chain: &Chain, comment: impl Into<String>) -> Self {
        Self { name: (chain.name.to_owned(), comment.into()), expressions: Attributes::new() }
    }

    /// Must precede any test of an address.
    pub fn family(self, family: Family) -> Self {
        self.meta(libc::NFT_META_NFPROTO, REGISTER).compare(libc::NFT_CMP_EQ, &[family.number()])
    }

    pub fn arrived_on_loopback(self) -> Self {
        self.meta(libc::NFT_META_IIF, REGISTER)
            .compare(libc::NFT_CMP_EQ, &LOOPBACK_INDEX.to_ne_bytes())
    }

    /// `link` must need no quoting, since `nft` has no escapes.
    pub fn not_arrived_on(self, link: &str) -> Self {
        let mut name = link.as_bytes().to_vec();
        name.resize(libc::IFNAMSIZ, 0);
        self.meta(libc::NFT_META_IIFNAME, REGISTER).compare(libc::NFT_CMP_NEQ, &name)
    }

    pub fn destination_in(self, subnet: IpNetwork) -> Self {
        let family = Family::of(subnet.ip());
        self.family(family)
            .load(&[Field::First(End::Destination, Prefix { family, length: subnet.prefix() })])
            .compare(libc::NFT_CMP_EQ, &octets(subnet.network()))
    }

    /// Matches 127.0.0.0/8 or ::1.
    pub fn loopback(self, end: End, family: Family) -> Self {
        match family {
            Family::V4 => self.starts_with(end, family, &[127]),
            Family::V6 => self.starts_with(end, family, &Ipv6Addr::LOCALHOST.octets()),
        }
    }

    /// Matches a destination in 224.0.0.0/4 or ff00::/8.
    pub fn multicast(self, family: Family) -> Self {
        match family {
            Family::V4 => self
                .family(family)
                .load(&[Field::First(End::Destination, Prefix { family, length: 4 })])
                .compare(libc::NFT_CMP_EQ, &[224, 0, 0, 0]),
            Family::V6 => self.starts_with(End::Destination, family, &[0xff]),
        }
    }

    /// Matches a destination that is none of this host's addresses.
    pub fn foreign_destination(self) -> Self {
        self.destination_type(0, libc::NFT_CMP_NEQ)
    }

    /// Matches a destination that is an address of the link on which the packet arrived.
    pub fn destination_on_arrival_link(self) -> Self {
        self.destination_type(NFTA_FIB_F_IIF, libc::NFT_CMP_EQ)
    }

    /// Linux 5.10 and 6.1 refuse this test on a map.
    pub fn within(self, key: &[Field], set: Set) -> Self {
        self.load(key).with("lookup", lookup(set))
    }

    pub fn outside(self, key: &[Field], set: Set) -> Self {
        const NFTA_LOOKUP_FLAGS: u16 = 5;
        let inverted = lookup(set).number(NFTA_LOOKUP_FLAGS, libc::NFT_LOOKUP_F_INV as u32);
        self.load(key).with("lookup", inverted)
    }

    /// Matches a connection whose destination a NAT rule has changed.
    pub fn redirected(self) -> Self {
        const IPS_DST_NAT: u32 = 1 << 5;
        self.connection_status(IPS_DST_NAT)
    }

    /// Matches every packet of a connection but its first, which is the one that NAT rules see.
    pub fn confirmed(self) -> Self {
        const IPS_CONFIRMED: u32 = 1 << 3;
        self.connection_status(IPS_CONFIRMED)
    }

    /// Matches a connection that has this conntrack label.
    pub fn labelled(self, bit: u8) -> Self {
        self.with("ct", numbers(&[REGISTER, libc::NFT_CT_LABELS as u32]))
            .bitwise(REGISTER, &label(bit), &[0; 16])
            .compare(libc::NFT_CMP_NEQ, &[0; 16])
    }

    /// Sets one conntrack label, and leaves the others.
    pub fn label(self, bit: u8) -> Self {
        const NFTA_CT_KEY: u16 = 2;
        const NFTA_CT_SREG: u16 = 4;
        let key = Attributes::new().number(NFTA_CT_KEY, libc::NFT_CT_LABELS as u32);
        self.with("immediate", numbers(&[REGISTER]).data(2, &label(bit)))
            .with("ct", key.number(NFTA_CT_SREG, REGISTER))
    }

    /// Sets `bits` in the packet's mark, and leaves the others.
    pub fn mark(self, bits: u32) -> Self {
        const NFTA_META_KEY: u16 = 2;
        const NFTA_META_SREG: u16 = 3;
        let key = Attributes::new().number(NFTA_META_KEY, libc::NFT_META_MARK as u32);
        self.meta(libc::NFT_META_MARK, REGISTER)
            .bitwise(REGISTER, &(!bits).to_ne_bytes(), &bits.to_ne_bytes())
            .with("meta", key.number(NFTA_META_SREG, REGISTER))
    }

    /// Redirects to the address and port that `map` has for `key`.
    pub fn dnat(self, key: &[Field], map: Set, family: Family) -> Self {
        const NFTA_LOOKUP_DREG: u16 = 3;
        const NFTA_NAT_REG_PROTO_MIN: u16 = 5;
        let port = REGISTER + words(family.address_len());
        let to_address = numbers(&[libc::NFT_NAT_DNAT as u32, family.number().into(), REGISTER]);
        self.load(key)
            .with("lookup", lookup(map).number(NFTA_LOOKUP_DREG, REGISTER))
            .with("nat", to_address.number(NFTA_NAT_REG_PROTO_MIN, port))
    }

    /// A redirection that needs no map, to try the kernel with.
    pub(super) fn dnat_to_itself(self) -> Self {
        let nat = numbers(&[libc::NFT_NAT_DNAT as u32, Family::V4.number().into(), REGISTER]);
        self.load(&[Field::Address(End::Destination, Family::V4)]).with("nat", nat)
    }

    pub fn masquerade(self) -> Self {
        self.with("masq", Attributes::new())
    }

    pub fn accept(self) -> Self {
        self.verdict(numbers(&[libc::NF_ACCEPT as u32]))
    }

    pub fn drop(self) -> Self {
        self.verdict(numbers(&[libc::NF_DROP as u32]))
    }

    pub fn goto(self, chain: &Chain) -> Self {
        self.verdict(numbers(&[libc::NFT_GOTO as u32]).text(NFTA_VERDICT_CHAIN, chain.name))
    }

    pub(super) fn declaration(&self) -> Message {
        let attributes = in_table()
            .text(NFTA_RULE_CHAIN, &self.name.0)
            .nested(NFTA_RULE_EXPRESSIONS, self.expressions.clone())
            .comment(NFTA_RULE_USERDATA, &self.name.1);
        Message::nftables(libc::NFT_MSG_NEWRULE, attributes)
    }

    /// The name of the rule in a reply.
    pub(super) fn parse_name(payload: &[u8]) -> Option<RuleName> {
        let rule = message::body(payload);
        let chain = netlink::text(netlink::attribute(rule, NFTA_RULE_CHAIN)?);
        Some((chain, message::comment(rule, NFTA_RULE_USERDATA)?))
    }

    fn connection_status(self, bit: u32) -> Self {
        self.with("ct", numbers(&[REGISTER, libc::NFT_CT_STATUS as u32]))
            .bitwise(REGISTER, &bit.to_ne_bytes(), &[0; 4])
            .compare(libc::NFT_CMP_NEQ, &[0; 4])
    }

    fn destination_type(self, flags: u32, operator: libc::c_int) -> Self {
        const NFT_FIB_RESULT_ADDRTYPE: u32 = 3;
        self.with("fib", numbers(&[REGISTER, NFT_FIB_RESULT_ADDRTYPE, NFTA_FIB_F_DADDR | flags]))
            .compare(operator, &u32::from(libc::RTN_LOCAL).to_ne_bytes())
    }

    fn starts_with(self, end: End, family: Family, start: &[u8]) -> Self {
        self.family(family)
            .address(end, family, start.len(), REGISTER)
            .compare(libc::NFT_CMP_EQ, start)
    }

    /// Loads `fields` into consecutive registers.
    fn load(mut self, fields: &[Field]) -> Self {
        let mut register = REGISTER;
        for &field in fields {
            let length = match field {
                Field::Address(_, family) => family.address_len(),
                Field::First(_, prefix) | Field::Last(_, prefix) => prefix.family.address_len(),
                Field::Protocol => 1,
                Field::DestinationPort => 2,
                Field::Mark(_) => 4,
            };
            self = match field {
                Field::Address(end, family) => self.address(end, family, length, register),
                Field::First(end, prefix) | Field::Last(end, prefix) => {
                    let loaded = self.address(end, prefix.family, length, register);
                    match (field, prefix.masks()) {
                        _ if usize::from(prefix.length) == 8 * length => loaded,
                        (Field::Last(..), (net, host)) => loaded.bitwise(register, &net, &host),
                        (_, (net, _)) => loaded.bitwise(register, &net, &vec![0; length]),
                    }
                }
                Field::Mark(mark) => {
                    let loaded = self.meta(libc::NFT_META_MARK, register);
                    loaded.bitwise(register, &[0; 4], &mark.to_ne_bytes())
                }
                Field::Protocol => self.meta(libc::NFT_META_L4PROTO, register),
                Field::DestinationPort => {
                    self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, length, register)
                }
            };
            register += words(length);
        }
        self
    }

    fn address(self, end: End, family: Family, length: usize, register: u32) -> Self {
        let offset = match (family, end) {
            (Family::V4, End::Source) => 12,
            (Family::V4, End::Destination) => 16,
            (Family::V6, End::Source) => 8,
            (Family::V6, End::Destination) => 24,
        };
        self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, length, register)
    }

    fn payload(self, header: libc::c_int, offset: u32, length: usize, register: u32) -> Self {
        self.with("payload", numbers(&[register, header as u32, offset, length as u32]))
    }

    fn meta(self, key: libc::c_int, register: u32) -> Self {
        self.with("meta", numbers(&[register, key as u32]))
    }

    fn bitwise(self, register: u32, and: &[u8], xor: &[u8]) -> Self {
        let in_place = numbers(&[register, register, and.len() as u32]);
        self.with("bitwise", in_place.data(4, and).data(5, xor))
    }

    fn compare(self, operator: libc::c_int, value: &[u8]) -> Self {
        self.with("cmp", numbers(&[REGISTER, operator as u32]).data(3, value))
    }

    fn verdict(self, verdict: Attributes) -> Self {
        let data = Attributes::new().nested(NFTA_DATA_VERDICT, verdict);
        self.with(
            "immediate",
            numbers(&[libc::NFT_REG_VERDICT as u32]).nested(NFTA_IMMEDIATE_DATA, data),
        )
    }

    fn with(self, name: &str, data: Attributes) -> Self {
        let expression = Attributes::new().text(NFTA_EXPR_NAME, name).nested(NFTA_EXPR_DATA, data);
        Self { expressions: self.expressions.nested(NFTA_LIST_ELEM, expression), ..self }
    }
}

/// Attributes 1, 2, 3 and so on, which is how most expressions start.
fn numbers(values: &[u32]) -> Attributes {
    (1..).zip(values).fold(Attributes::new(), |list, (kind, value)| list.number(kind, *value))
}

fn lookup(set: Set) -> Attributes {
    const NFTA_LOOKUP_SET: u16 = 1;
    const NFTA_LOOKUP_SREG: u16 = 2;
    Attributes::new().text(NFTA_LOOKUP_SET, &set.name()).number(NFTA_LOOKUP_SREG, REGISTER)
}

fn label(bit: u8) -> [u8; 16] {
    (1u128 << bit).to_ne_bytes()
}

fn words(bytes: usize) -> u32 {
    bytes.div_ceil(4) as u32
}
