//! Sets and maps, and their elements.

use super::message::{self, Attributes, Message};
use super::{Family, Owner, in_table};
use crate::netlink;

const NFTA_SET_NAME: u16 = 2;
const NFTA_SET_FLAGS: u16 = 3;
const NFTA_SET_KEY_TYPE: u16 = 4;
const NFTA_SET_KEY_LEN: u16 = 5;
const NFTA_SET_DATA_TYPE: u16 = 6;
const NFTA_SET_DATA_LEN: u16 = 7;
const NFTA_SET_ID: u16 = 10;
const NFTA_SET_ELEM_LIST_SET: u16 = 2;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_LIST_ELEM: u16 = 1;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_DATA: u16 = 2;
const NFTA_SET_ELEM_USERDATA: u16 = 6;

/// One part of a key or value. Each is padded to a multiple of four bytes.
#[derive(Clone, Copy)]
pub enum Column {
    Address,
    Protocol,
    Port,
    /// A `u32` in host byte order.
    Number,
}

/// A pair of sets, one for each family. With a value, they are maps.
#[derive(Clone, Copy)]
pub struct Shape {
    pub name: &'static str,
    pub key: &'static [Column],
    pub value: &'static [Column],
}

impl Shape {
    pub fn of(self, family: Family) -> Set {
        Set { shape: self, family }
    }
}

#[derive(Clone, Copy)]
pub struct Set {
    shape: Shape,
    family: Family,
}

impl Set {
    pub fn name(self) -> String {
        format!("{}{}", self.shape.name, if self.family == Family::V4 { 4 } else { 6 })
    }

    pub(super) fn declaration(self) -> Message {
        let (key_type, key_len) = self.concatenation(self.shape.key);
        // The kernel insists on an ID, although every reference here is by name.
        let mut attributes = in_table()
            .text(NFTA_SET_NAME, &self.name())
            .number(NFTA_SET_ID, 0)
            .number(NFTA_SET_KEY_TYPE, key_type)
            .number(NFTA_SET_KEY_LEN, key_len);
        if !self.shape.value.is_empty() {
            let (value_type, value_len) = self.concatenation(self.shape.value);
            attributes = attributes
                .number(NFTA_SET_FLAGS, libc::NFT_SET_MAP as u32)
                .number(NFTA_SET_DATA_TYPE, value_type)
                .number(NFTA_SET_DATA_LEN, value_len);
        }
        Message::nftables(libc::NFT_MSG_NEWSET, attributes)
    }

    /// The type and length of `columns`. The type means something to `nft` alone, which prints by it.
    fn concatenation(self, columns: &[Column]) -> (u32, u32) {
        columns.iter().fold((0, 0), |(types, total), column| {
            let (kind, length) = match (column, self.family) {
                (Column::Address, Family::V4) => (7, 4),
                (Column::Address, Family::V6) => (8, 16),
                (Column::Protocol, _) => (12, 4),
                (Column::Port, _) => (13, 4),
                (Column::Number, _) => (19, 4),
            };
            (types << 6 | kind, total + length)
        })
    }

    pub(super) fn listing(self) -> Message {
        Message::nftables(libc::NFT_MSG_GETSETELEM, self.address())
    }

    pub(super) fn lookup(self, key: &[u8]) -> Message {
        self.about(libc::NFT_MSG_GETSETELEM, Attributes::new().data(NFTA_SET_ELEM_KEY, key))
    }

    pub(super) fn removal(self, key: &[u8]) -> Message {
        self.about(libc::NFT_MSG_DELSETELEM, Attributes::new().data(NFTA_SET_ELEM_KEY, key))
    }

    pub(super) fn insertion(self, element: &Element) -> Message {
        let mut attributes = Attributes::new()
            .data(NFTA_SET_ELEM_KEY, &element.key)
            .comment(NFTA_SET_ELEM_USERDATA, &element.owner.0);
        if !element.value.is_empty() {
            attributes = attributes.data(NFTA_SET_ELEM_DATA, &element.value);
        }
        self.about(libc::NFT_MSG_NEWSETELEM, attributes)
    }

    fn about(self, kind: libc::c_int, element: Attributes) -> Message {
        let list = Attributes::new().nested(NFTA_LIST_ELEM, element);
        Message::nftables(kind, self.address().nested(NFTA_SET_ELEM_LIST_ELEMENTS, list))
    }

    fn address(self) -> Attributes {
        in_table().text(NFTA_SET_ELEM_LIST_SET, &self.name())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Element {
    pub key: Vec<u8>,
    /// Empty in a set that is not a map.
    pub value: Vec<u8>,
    pub owner: Owner,
}

impl Element {
    /// The elements in one reply.
    pub(super) fn parse(payload: &[u8]) -> Vec<Self> {
        Self::all_in(message::body(payload))
    }

    pub(super) fn all_in(attributes: &[u8]) -> Vec<Self> {
        let list = netlink::attribute(attributes, NFTA_SET_ELEM_LIST_ELEMENTS);
        let parse = |(_, element)| {
            Some(Self {
                key: message::data(element, NFTA_SET_ELEM_KEY)?.to_vec(),
                value: message::data(element, NFTA_SET_ELEM_DATA).unwrap_or_default().to_vec(),
                owner: Owner(message::comment(element, NFTA_SET_ELEM_USERDATA).unwrap_or_default()),
            })
        };
        netlink::attributes(list.unwrap_or_default()).filter_map(parse).collect()
    }
}
