//! Other network namespaces, by the IDs under which this one knows them.

use std::os::fd::{AsFd, AsRawFd};

use netlink_packet_route::RouteNetlinkMessage::{GetAddress, GetNsId};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::nsid::{NsidAttribute, NsidMessage};

use super::address::{Address, HEADER_LEN};
use super::{Rtnl, read_u32};
use crate::netlink::attribute;
use crate::netns::Netns;
use crate::{Context, Error, Result};

const NSID_HEADER_LEN: usize = 4;
const NETNSA_NSID: u16 = 1;
const IFA_TARGET_NETNSID: u16 = 10;

/// The kernel gives -1 for a namespace that has no ID, or is being taken down.
pub(super) fn read_id(value: &[u8]) -> Option<i32> {
    read_u32(value, 0).map(u32::cast_signed).filter(|id| *id >= 0)
}

impl Rtnl {
    /// The ID of `netns`. It has one once a link that leads to it has been listed.
    pub fn id_of(&self, netns: &Netns) -> Result<Option<i32>> {
        let mut message = NsidMessage::default();
        message.attributes.push(NsidAttribute::Fd(netns.as_fd().as_raw_fd().cast_unsigned()));
        let parse =
            |reply: &[u8]| attribute(reply.get(NSID_HEADER_LEN..)?, NETNSA_NSID).map(read_id);
        self.0.get(&GetNsId(message), parse).cannot("look up a namespace's ID")
    }

    /// The addresses in the namespace with this ID, or `None` if it no longer exists. This needs no
    /// path to the namespace, but CAP_NET_ADMIN and Linux 4.20.
    pub fn addresses_behind(&self, id: i32) -> Result<Option<Vec<Address>>> {
        let mut message = AddressMessage::default();
        message.attributes.push(AddressAttribute::TargetNetNsId(id));
        let parse = |reply: &[u8]| {
            let is_theirs = attribute(reply.get(HEADER_LEN..)?, IFA_TARGET_NETNSID).is_some();
            Some(Address::parse(reply).filter(|_| is_theirs))
        };
        match self.0.dump(&GetAddress(message), parse) {
            Err(error) if error.errno == libc::EINVAL => Ok(None),
            listed => {
                let listed = listed.cannot("list another namespace's addresses")?;
                // An older kernel ignores the ID, and lists this namespace's own.
                let all = listed.into_iter().collect::<Option<_>>();
                all.map(Some).ok_or_else(|| Error::new("this kernel lists only its own addresses"))
            }
        }
    }
}
