//! The few things that tell whose a rule is and where it leads, read from any program's rule.

use std::net::IpAddr;

use super::message::{self, from_octets};
use super::rule::NFTA_RULE_USERDATA;
use crate::netlink::{attribute, attributes, text};

pub(super) const NFTA_RULE_EXPRESSIONS: u16 = 4;

/// What a rule does not say, or says in a way that is not known here, is `None`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Summary {
    pub comment: Option<String>,
    pub source: Option<IpAddr>,
    pub destination: Option<IpAddr>,
    /// An `IPPROTO_*` number.
    pub protocol: Option<u8>,
    /// The destination port.
    pub port: Option<u16>,
    /// The chain that it jumps or goes to.
    pub jump: Option<String>,
    pub dnat_to: Option<IpAddr>,
    pub accepts: bool,
    /// It asks for the state of the packet's connection.
    pub matches_connection: bool,
    /// The bits that iptables' MARK sets.
    pub mark: Option<u32>,
}

/// The part of a packet that an expression has loaded for the comparison that follows.
#[derive(Clone, Copy)]
enum Loaded {
    Source,
    Destination,
    Protocol,
    Port,
}

impl Summary {
    /// Reads the attributes of an nftables rule, whether `nft` or `iptables-nft` made it.
    pub(super) fn of(rule: &[u8]) -> Self {
        let mut summary =
            Self { comment: message::comment(rule, NFTA_RULE_USERDATA), ..Self::default() };
        let (mut loaded, mut constant) = (None, None);
        for (_, expression) in
            attributes(attribute(rule, NFTA_RULE_EXPRESSIONS).unwrap_or_default())
        {
            let name = attribute(expression, 1).map(text).unwrap_or_default();
            // The attributes of each kind of expression are numbered as in linux/netfilter/nf_tables.h.
            let data = attribute(expression, 2).unwrap_or_default();
            let number = |kind| Some(i32::from_be_bytes(attribute(data, kind)?.try_into().ok()?));
            let previous = loaded.take();
            match name.as_str() {
                "meta" if number(2) == Some(libc::NFT_META_L4PROTO) => {
                    loaded = Some(Loaded::Protocol)
                }
                "payload" => loaded = field_at(number(2), number(3), number(4)),
                "cmp" if number(2) == Some(libc::NFT_CMP_EQ) => {
                    summary.note_comparison(previous, message::data(data, 3).unwrap_or_default());
                }
                "immediate" => {
                    constant = constant.or_else(|| from_octets(message::data(data, 2)?));
                    let verdict = attribute(data, 2).and_then(|value| attribute(value, 2));
                    summary.jump = verdict.and_then(|verdict| attribute(verdict, 2)).map(text);
                    let code = verdict.and_then(|verdict| attribute(verdict, 1));
                    summary.accepts = code == Some(&libc::NF_ACCEPT.to_be_bytes());
                }
                "ct" => summary.matches_connection = true,
                "nat" if number(1) == Some(libc::NFT_NAT_DNAT) => summary.dnat_to = constant,
                "match" | "target" => {
                    let name = attribute(data, 1).map(text).unwrap_or_default();
                    let info = attribute(data, 3).unwrap_or_default();
                    summary.note_extension(&name, number(2).unwrap_or(0) as u8, info);
                }
                _ => {}
            }
        }
        summary
    }

    fn note_comparison(&mut self, loaded: Option<Loaded>, value: &[u8]) {
        match loaded {
            Some(Loaded::Source) => self.source = from_octets(value),
            Some(Loaded::Destination) => self.destination = from_octets(value),
            Some(Loaded::Protocol) => self.protocol = value.first().copied(),
            Some(Loaded::Port) => self.port = value.try_into().ok().map(u16::from_be_bytes),
            None => {}
        }
    }

    /// Takes in a match or a target of iptables. `info` is its `struct` in the kernel's headers.
    pub(crate) fn note_extension(&mut self, name: &str, revision: u8, info: &[u8]) {
        let port = |at: usize| Some(u16::from_ne_bytes(*info.get(at..)?.first_chunk()?));
        match name {
            "comment" => self.comment = info.split(|byte| *byte == 0).next().map(text),
            "tcp" | "udp" => self.port = port(4),
            "conntrack" => self.matches_connection = true,
            "MARK" => self.mark = info.first_chunk().map(|mark| u32::from_ne_bytes(*mark)),
            "sctp" => self.port = port(0),
            "DNAT" if revision == 0 => self.dnat_to = info.get(8..12).and_then(from_octets),
            "DNAT" => {
                // One field serves both families. An IPv4 address leaves its end zero.
                let field = info.get(4..20).unwrap_or_default();
                self.dnat_to = from_octets(field.strip_suffix(&[0; 12]).unwrap_or(field));
            }
            _ => {}
        }
    }
}

/// By the offset and length in an IPv4, IPv6 or transport header.
fn field_at(header: Option<i32>, offset: Option<i32>, length: Option<i32>) -> Option<Loaded> {
    match (header?, offset?, length?) {
        (libc::NFT_PAYLOAD_NETWORK_HEADER, 12, 4) | (libc::NFT_PAYLOAD_NETWORK_HEADER, 8, 16) => {
            Some(Loaded::Source)
        }
        (libc::NFT_PAYLOAD_NETWORK_HEADER, 16, 4) | (libc::NFT_PAYLOAD_NETWORK_HEADER, 24, 16) => {
            Some(Loaded::Destination)
        }
        (libc::NFT_PAYLOAD_NETWORK_HEADER, 9, 1) => Some(Loaded::Protocol),
        (libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2) => Some(Loaded::Port),
        _ => None,
    }
}
