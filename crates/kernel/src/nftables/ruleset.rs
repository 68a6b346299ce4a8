//! Reads single chains and sets of any table, including other programs' tables.
//!
//! A node need not have `nft`, its `iptables` may be of the other kind, and listing all of
//! kube-proxy's rules with either can take seconds.

use super::message::{self, Attributes, Message};
use super::{Element, Netfilter, Summary};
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

    pub fn summaries(&self, family: TableFamily, table: &str, chain: &str) -> Result<Vec<Summary>> {
        Ok(self.rules(family, table, chain)?.iter().map(|rule| Summary::of(rule)).collect())
    }

    pub fn elements(&self, family: TableFamily, table: &str, set: &str) -> Result<Vec<Element>> {
        let parts = self.dump(libc::NFT_MSG_GETSETELEM, family, &[(1, table), (2, set)])?;
        Ok(parts.iter().flat_map(|part| Element::all_in(part)).collect())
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
