//! Tracked connections. NAT is decided by a flow's first packet, so a flow outlives its rule.

use std::net::SocketAddr;

use netlink_packet_core::NLA_F_NESTED;

use super::message::{self, Attributes, Message};
use super::{Family, Netfilter, from_octets};
use crate::netlink::{self, Result, attribute};

const IPCTNL_MSG_CT_GET: libc::c_int = 1;
const IPCTNL_MSG_CT_DELETE: libc::c_int = 2;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_ID: u16 = 12;
const CTA_ZONE: u16 = 18;
const CTA_FILTER: u16 = 25;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_IP_V4_SRC: u16 = 1;
const CTA_IP_V4_DST: u16 = 2;
const CTA_IP_V6_SRC: u16 = 3;
const CTA_IP_V6_DST: u16 = 4;
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;
const CTA_PROTO_DST_PORT: u16 = 3;
const CTA_FILTER_ORIG_FLAGS: u16 = 1;
const FILTER_BY_PROTOCOL: u32 = 1 << 3;
const FILTER_BY_DESTINATION_PORT: u32 = 1 << 5;

pub struct Flow {
    /// Where the client sent its first packet.
    pub asked: SocketAddr,
    /// Where that packet went, after any DNAT.
    pub reached: SocketAddr,
}

/// The flows of one IP protocol, and perhaps to one port.
pub struct Selection {
    pub family: Family,
    pub protocol: u8,
    pub port: Option<u16>,
}

impl Netfilter {
    /// Deletes the selected flows that are `stale`.
    pub fn forget_flows(
        &self,
        selection: &Selection,
        mut stale: impl FnMut(&Flow) -> bool,
    ) -> Result<()> {
        let deletions = self.requests.dump(&selection.listing(), |payload| {
            let entry = message::body(payload);
            stale(&selection.parse(entry)?).then(|| deletion(entry, selection.family))?
        })?;
        let delete =
            |deletion| netlink::tolerate(self.requests.change(deletion, 0), &[libc::ENOENT]);
        deletions.iter().try_for_each(delete)
    }
}

impl Selection {
    fn listing(&self) -> Message {
        let mut flags = FILTER_BY_PROTOCOL;
        let mut transport = Attributes::new().bytes(CTA_PROTO_NUM, &[self.protocol]);
        if let Some(port) = self.port {
            flags |= FILTER_BY_DESTINATION_PORT;
            transport = transport.bytes(CTA_PROTO_DST_PORT, &port.to_be_bytes());
        }
        let filter = Attributes::new()
            .nested(CTA_TUPLE_ORIG, Attributes::new().nested(CTA_TUPLE_PROTO, transport))
            .nested(
                CTA_FILTER,
                Attributes::new().bytes(CTA_FILTER_ORIG_FLAGS, &flags.to_ne_bytes()),
            );
        Message::conntrack(IPCTNL_MSG_CT_GET, self.family, filter)
    }

    /// The filter only saves work. Before Linux 5.8 it is ignored, so the protocol is tested here, and
    /// the port by the caller.
    fn parse(&self, entry: &[u8]) -> Option<Flow> {
        let (source, destination) = match self.family {
            Family::V4 => (CTA_IP_V4_SRC, CTA_IP_V4_DST),
            Family::V6 => (CTA_IP_V6_SRC, CTA_IP_V6_DST),
        };
        let end = |direction, address, port| {
            let tuple = attribute(entry, direction)?;
            let transport = attribute(tuple, CTA_TUPLE_PROTO)?;
            let address = from_octets(attribute(attribute(tuple, CTA_TUPLE_IP)?, address)?)?;
            let port = u16::from_be_bytes(attribute(transport, port)?.try_into().ok()?);
            (attribute(transport, CTA_PROTO_NUM)? == [self.protocol])
                .then_some(SocketAddr::new(address, port))
        };
        Some(Flow {
            asked: end(CTA_TUPLE_ORIG, destination, CTA_PROTO_DST_PORT)?,
            reached: end(CTA_TUPLE_REPLY, source, CTA_PROTO_SRC_PORT)?,
        })
    }
}

/// Names exactly this entry. A deletion with no tuple would empty the whole table.
fn deletion(entry: &[u8], family: Family) -> Option<Message> {
    let tuple = attribute(entry, CTA_TUPLE_ORIG)?;
    let mut identity = Attributes::new().bytes(CTA_TUPLE_ORIG | NLA_F_NESTED, tuple);
    for kind in [CTA_ID, CTA_ZONE] {
        if let Some(value) = attribute(entry, kind) {
            identity = identity.bytes(kind, value);
        }
    }
    Some(Message::conntrack(IPCTNL_MSG_CT_DELETE, family, identity))
}
