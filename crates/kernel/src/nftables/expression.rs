//! The expressions of any program's rule, as the kernel lists them.

use super::message;
use crate::netlink::{attribute, attributes, text};

const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;

/// Each kind numbers its attributes from 1, in the order of `linux/netfilter/nf_tables.h`.
pub(crate) struct Expression<'a> {
    pub name: String,
    pub data: &'a [u8],
}

impl<'a> Expression<'a> {
    /// `rule` is the attributes of a rule.
    pub fn all_in(rule: &'a [u8]) -> impl Iterator<Item = Self> {
        let list = attribute(rule, NFTA_RULE_EXPRESSIONS).unwrap_or_default();
        attributes(list).map(|(_, expression)| Self {
            name: attribute(expression, NFTA_EXPR_NAME).map(text).unwrap_or_default(),
            data: attribute(expression, NFTA_EXPR_DATA).unwrap_or_default(),
        })
    }

    pub fn number(&self, kind: u16) -> Option<i32> {
        Some(i32::from_be_bytes(*attribute(self.data, kind)?.first_chunk()?))
    }

    /// A constant.
    pub fn value(&self, kind: u16) -> Option<&'a [u8]> {
        message::data(self.data, kind)
    }
}
