//! Reads single chains and sets of any table, including other programs' tables.
//!
//! A node need not have `nft`, its `iptables` may be of the other kind, and listing all of
//! kube-proxy's rules with either can take seconds.

use std::collections::BTreeSet;

use super::message::{self, Attributes, Message};
use super::summary::NFTA_RULE_EXPRESSIONS;
use super::{Element, Netfilter, Summary};
use crate::netlink::{Batch, attribute, tolerate};
use crate::{Context, Result};

/// The family of a table, as in `table inet NAME`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableFamily {
    Inet = libc::NFPROTO_INET as isize,
    Ip = libc::NFPROTO_IPV4 as isize,
    Ip6 = libc::NFPROTO_IPV6 as isize,
}

/// A table, chain or set that does not exist is empty. Closing this can wait for other programs'
/// transactions, so one should serve all reads.
pub struct Ruleset(Option<Netfilter>);

impl Ruleset {
    /// Fails without CAP_NET_ADMIN. On a kernel without nftables, everything is empty.
    pub fn open() -> Result<Self> {
        Netfilter::open_if_supported().map(Self)
    }

    /// The attributes of each rule of a chain.
    pub fn rules(&self, family: TableFamily, table: &str, chain: &str) -> Result<Vec<Vec<u8>>> {
        self.dump(libc::NFT_MSG_GETRULE, family, &[(1, table), (2, chain)])
    }

    /// Whether the chain exists, even with no rule in it.
    pub fn has_chain(&self, family: TableFamily, table: &str, chain: &str) -> Result<bool> {
        const NFTA_CHAIN_NAME: u16 = 3;
        let Some(Netfilter { requests: socket, .. }) = &self.0 else { return Ok(false) };
        let names = Attributes::new().text(1, table).text(NFTA_CHAIN_NAME, chain);
        let request = Message::nftables(libc::NFT_MSG_GETCHAIN, names).in_family(family as u8);
        match socket.get(&request, |_| Some(true)) {
            Err(error) if error.errno == libc::ENOENT => Ok(false),
            found => found.cannot("read the nftables ruleset"),
        }
    }

    pub fn summaries(&self, family: TableFamily, table: &str, chain: &str) -> Result<Vec<Summary>> {
        Ok(self.rules(family, table, chain)?.iter().map(|rule| Summary::of(rule)).collect())
    }

    pub fn elements(&self, family: TableFamily, table: &str, set: &str) -> Result<Vec<Element>> {
        let parts = self.dump(libc::NFT_MSG_GETSETELEM, family, &[(1, table), (2, set)])?;
        Ok(parts.iter().flat_map(|part| Element::all_in(part)).collect())
    }

    /// Removes each rule with this comment that repeats an earlier one of its chain. That changes
    /// the way of no packet.
    pub fn remove_repeats(
        &self,
        family: TableFamily,
        table: &str,
        chain: &str,
        comment: &str,
    ) -> Result<()> {
        const NFTA_RULE_HANDLE: u16 = 3;
        let Some(Netfilter { requests: socket, .. }) = &self.0 else { return Ok(()) };
        let (rules, mut seen) = (self.rules(family, table, chain)?, BTreeSet::new());
        let own = rules.iter().filter(|it| Summary::of(it).comment.as_deref() == Some(comment));
        let repeats = own.filter(|rule| !seen.insert(attribute(rule, NFTA_RULE_EXPRESSIONS)));
        let bracket = |kind| Message::bracket(kind, Attributes::new());
        for handle in repeats.filter_map(|rule| attribute(rule, NFTA_RULE_HANDLE)) {
            let rule =
                Attributes::new().text(1, table).text(2, chain).bytes(NFTA_RULE_HANDLE, handle);
            let mut batch = Batch::of(&bracket(libc::NFNL_MSG_BATCH_BEGIN), 0);
            batch.push(&Message::nftables(libc::NFT_MSG_DELRULE, rule).in_family(family as u8), 0);
            batch.push(&bracket(libc::NFNL_MSG_BATCH_END), 0);
            tolerate(socket.exchange(&batch, &mut |_| {}), &[libc::ENOENT])
                .cannot(format_args!("remove a repeated rule from the table {table}"))?;
        }
        Ok(())
    }

    /// The attributes of each reply to an `NFT_MSG_GET*` request. `names` are the request's own
    /// attributes, each with its type.
    pub fn dump(
        &self,
        request: libc::c_int,
        family: TableFamily,
        names: &[(u16, &str)],
    ) -> Result<Vec<Vec<u8>>> {
        let Some(Netfilter { requests: socket, .. }) = &self.0 else { return Ok(Vec::new()) };
        let names = names.iter().fold(Attributes::new(), |all, (kind, name)| all.text(*kind, name));
        let request = Message::nftables(request, names).in_family(family as u8);
        match socket.dump(&request, |payload| Some(message::body(payload).to_vec())) {
            Err(error) if error.errno == libc::ENOENT => Ok(Vec::new()),
            replies => replies.cannot("read the nftables ruleset"),
        }
    }
}
