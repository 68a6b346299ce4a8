//! Chains.

use super::in_table;
use super::message::{Attributes, Message};
use super::rule::NFTA_RULE_CHAIN;

const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_TYPE: u16 = 7;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_HOOK_PRIORITY: u16 = 2;

pub struct Chain {
    pub name: &'static str,
    /// `None` for a chain that is only jumped to.
    pub hook: Option<Hook>,
}

pub struct Hook {
    /// `nat` or `filter`.
    pub kind: &'static str,
    /// One of `NF_INET_*`.
    pub point: libc::c_int,
    pub priority: i32,
}

impl Chain {
    pub const fn hooked(name: &'static str, kind: &'static str, point: i32, priority: i32) -> Self {
        Self { name, hook: Some(Hook { kind, point, priority }) }
    }

    pub(super) fn declaration(&self) -> Message {
        let mut attributes = in_table().text(NFTA_CHAIN_NAME, self.name);
        if let Some(hook) = &self.hook {
            let place = Attributes::new()
                .number(NFTA_HOOK_HOOKNUM, hook.point as u32)
                .number(NFTA_HOOK_PRIORITY, hook.priority as u32);
            attributes = attributes.nested(NFTA_CHAIN_HOOK, place).text(NFTA_CHAIN_TYPE, hook.kind);
        }
        Message::nftables(libc::NFT_MSG_NEWCHAIN, attributes)
    }

    pub(super) fn flush(&self) -> Message {
        Message::nftables(libc::NFT_MSG_DELRULE, in_table().text(NFTA_RULE_CHAIN, self.name))
    }
}
