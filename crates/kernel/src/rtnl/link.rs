//! Network interfaces.

use std::os::fd::{AsRawFd, BorrowedFd};

use netlink_packet_route::RouteNetlinkMessage::{DelLink, GetLink, NewLink, SetLink};
use netlink_packet_route::link::{
    InfoBridgePort, InfoData, InfoKind, InfoPortData, InfoPortKind, InfoVeth, LinkAttribute,
    LinkExtentMask, LinkFlags, LinkInfo, LinkMessage,
};

use super::{CREATE_NEW, Rtnl, read_u32};
use crate::mac::Mac;
use crate::netlink::{self, attribute, attributes, text, tolerate};
use crate::{Context, Error, Result};

const HEADER_LEN: usize = 16;
const MAX_ALIAS_LEN: usize = 255;

#[derive(Debug, Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// `veth`, `bridge` and so on; empty for hardware and `lo`.
    pub kind: String,
    pub alias: String,
    pub mac: Mac,
    pub mtu: u32,
    /// The bridge that this is a port of.
    pub master: Option<u32>,
    /// The other end of a veth, by its index in its own namespace.
    pub peer: Option<u32>,
    /// The ID by which this namespace knows the one that the link leads to, if that is another.
    pub peer_netns: Option<i32>,
    flags: LinkFlags,
}

impl Link {
    pub fn is_up(&self) -> bool {
        self.flags.contains(LinkFlags::Up)
    }

    pub fn is_promiscuous(&self) -> bool {
        self.flags.contains(LinkFlags::Promisc)
    }

    pub fn has_carrier(&self) -> bool {
        self.flags.contains(LinkFlags::LowerUp)
    }

    /// Whether it passes traffic, which the kernel allows a moment after the carrier appears.
    pub fn is_running(&self) -> bool {
        self.flags.contains(LinkFlags::Running)
    }

    fn parse(payload: &[u8]) -> Option<Self> {
        let flags = LinkFlags::from_bits_retain(read_u32(payload, 8)?);
        let mut link = Self { index: read_u32(payload, 4)?, flags, ..Self::default() };
        for (kind, value) in attributes(payload.get(HEADER_LEN..)?) {
            match kind {
                libc::IFLA_IFNAME => link.name = text(value),
                libc::IFLA_IFALIAS => link.alias = text(value),
                libc::IFLA_ADDRESS => link.mac = Mac(value.try_into().unwrap_or_default()),
                libc::IFLA_MTU => link.mtu = read_u32(value, 0)?,
                libc::IFLA_MASTER => link.master = read_u32(value, 0),
                libc::IFLA_LINK => link.peer = read_u32(value, 0),
                libc::IFLA_LINK_NETNSID => link.peer_netns = super::peers::read_id(value),
                libc::IFLA_LINKINFO => {
                    link.kind = attribute(value, libc::IFLA_INFO_KIND).map(text).unwrap_or_default()
                }
                _ => {}
            }
        }
        Some(link)
    }
}

/// A veth pair with one end up on a bridge, and the other down in another namespace.
pub struct VethPair<'a> {
    pub name: &'a str,
    pub mac: Mac,
    /// The bridge's index, or 0 for none.
    pub bridge: u32,
    pub peer_name: &'a str,
    pub peer_mac: Mac,
    pub peer_netns: BorrowedFd<'a>,
    pub mtu: Option<u32>,
}

pub struct PortSettings {
    pub hairpin: bool,
    pub isolated: bool,
}

impl Rtnl {
    /// The link called `name`, which must exist.
    pub fn link(&self, name: &str) -> Result<Link> {
        self.link_by_name(name)?.ok_or_else(|| Error::new(format!("there is no link {name:?}")))
    }

    pub fn link_by_name(&self, name: &str) -> Result<Option<Link>> {
        self.get_link(named(name, [])).cannot(format_args!("look up the link {name:?}"))
    }

    pub fn link_by_index(&self, index: u32) -> Result<Option<Link>> {
        self.get_link(indexed(index)).cannot(format_args!("look up link {index}"))
    }

    /// The other end of `end`, a veth in another namespace, which must be in this one.
    pub fn veth_peer(&self, end: &Link) -> Result<Link> {
        let peer = end.peer.filter(|_| end.kind == "veth").map(|index| self.link_by_index(index));
        let peer = peer.transpose()?.flatten().filter(|peer| peer.peer == Some(end.index));
        peer.ok_or_else(|| {
            Error::new(format!("{:?} is not a veth with a peer on the host", end.name))
        })
    }

    fn get_link(&self, mut message: LinkMessage) -> netlink::Result<Option<Link>> {
        message.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
        match self.0.get(&GetLink(message), Link::parse) {
            Err(error) if error.errno == libc::ENODEV => Ok(None),
            found => found.map(Some),
        }
    }

    pub fn links(&self) -> Result<Vec<Link>> {
        self.0.dump_best_effort(&GetLink(LinkMessage::default()), Link::parse).cannot("list links")
    }

    /// Like [`Self::links`], but it fails rather than give a list that may have gaps.
    pub fn every_link(&self) -> Result<Vec<Link>> {
        self.0.dump(&GetLink(LinkMessage::default()), Link::parse).cannot("list links")
    }

    /// Makes a bridge, which is down. Without a `mac` it goes by the lowest of its ports'.
    pub fn add_bridge(
        &self,
        name: &str,
        mtu: Option<u32>,
        mac: Option<Mac>,
    ) -> netlink::Result<()> {
        let kind = LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Bridge)]);
        let optional = mtu.map(LinkAttribute::Mtu).into_iter().chain(mac.map(hardware_address));
        self.0.change(&NewLink(named(name, optional.chain([kind]))), CREATE_NEW)
    }

    pub fn add_veth_pair(&self, pair: &VethPair) -> netlink::Result<()> {
        // Left to itself the kernel registers a queue per CPU, then waits to retire all but one.
        let end = |name, mac, place| {
            let queues = [LinkAttribute::NumTxQueues(1), LinkAttribute::NumRxQueues(1)];
            let mtu = pair.mtu.map(LinkAttribute::Mtu);
            named(name, [hardware_address(mac), place].into_iter().chain(queues).chain(mtu))
        };
        let netns = LinkAttribute::NetNsFd(pair.peer_netns.as_raw_fd());
        let peer = InfoVeth::Peer(end(pair.peer_name, pair.peer_mac, netns));
        let mut message = end(pair.name, pair.mac, LinkAttribute::Controller(pair.bridge));
        message.attributes.push(LinkAttribute::TxQueueLen(0));
        message.attributes.push(LinkAttribute::LinkInfo(vec![
            LinkInfo::Kind(InfoKind::Veth),
            LinkInfo::Data(InfoData::Veth(peer)),
        ]));
        self.0.change(&NewLink(with_flag(message, LinkFlags::Up, true)), CREATE_NEW)
    }

    /// Makes an ifb, which is down and holds no packets but those in its qdisc.
    pub fn add_ifb(&self, name: &str, mtu: u32, mac: Mac) -> Result<()> {
        let kind = LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Ifb)]);
        let settings =
            [LinkAttribute::Mtu(mtu), hardware_address(mac), LinkAttribute::TxQueueLen(0), kind];
        let added = self.0.change(&NewLink(named(name, settings)), CREATE_NEW);
        added.cannot(format_args!("make the ifb {name}"))
    }

    pub fn set_up(&self, name: &str, up: bool) -> Result<()> {
        let message = with_flag(named(name, []), LinkFlags::Up, up);
        let state = if up { "up" } else { "down" };
        self.0.change(&SetLink(message), 0).cannot(format_args!("set {name:?} {state}"))
    }

    pub fn set_promiscuous(&self, name: &str) -> Result<()> {
        let message = with_flag(named(name, []), LinkFlags::Promisc, true);
        self.0.change(&SetLink(message), 0).cannot(format_args!("make {name:?} promiscuous"))
    }

    pub fn set_mac(&self, name: &str, mac: Mac) -> Result<()> {
        let message = named(name, [hardware_address(mac)]);
        self.0.change(&SetLink(message), 0).cannot(format_args!("set the MAC of {name:?}"))
    }

    /// Sets the link's description, unless it is longer than the kernel keeps.
    pub fn set_alias(&self, name: &str, alias: String) -> Result<()> {
        if alias.len() >= MAX_ALIAS_LEN {
            return Ok(());
        }
        let message = named(name, [LinkAttribute::IfAlias(alias)]);
        self.0.change(&SetLink(message), 0).cannot(format_args!("set the alias of {name:?}"))
    }

    pub fn set_bridge_port(&self, name: &str, settings: &PortSettings) -> Result<()> {
        let info = LinkAttribute::LinkInfo(vec![
            LinkInfo::PortKind(InfoPortKind::Bridge),
            LinkInfo::PortData(InfoPortData::BridgePort(vec![
                InfoBridgePort::HairpinMode(settings.hairpin),
                InfoBridgePort::Isolated(settings.isolated),
            ])),
        ]);
        let changed = self.0.change(&NewLink(named(name, [info])), 0);
        changed.cannot(format_args!("configure the bridge port {name}"))
    }

    /// Deletes the link if it is still there, and never a later one of the same name.
    pub fn delete_link(&self, link: &Link) -> Result<()> {
        let deleted = self.0.change(&DelLink(indexed(link.index)), 0);
        tolerate(deleted, &[libc::ENODEV]).cannot(format_args!("delete the link {:?}", link.name))
    }
}

fn named(name: &str, attributes: impl IntoIterator<Item = LinkAttribute>) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.attributes.push(LinkAttribute::IfName(name.to_owned()));
    message.attributes.extend(attributes);
    message
}

fn indexed(index: u32) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message
}

fn with_flag(mut message: LinkMessage, flag: LinkFlags, on: bool) -> LinkMessage {
    message.header.flags.set(flag, on);
    message.header.change_mask = flag;
    message
}

fn hardware_address(mac: Mac) -> LinkAttribute {
    LinkAttribute::Address(mac.0.to_vec())
}
