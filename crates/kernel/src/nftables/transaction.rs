//! What a call can read of the table, and the changes that it can stage.

use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL};

use super::message::{self, Message};
use super::rule::{NFTA_RULE_CHAIN, RuleName};
use super::turn::Turn;
use super::watch::{Version, begin_if_still};
use super::{Chain, Element, Rule, Set, TABLE, in_table};
use crate::netlink::{self, Batch, Socket};

/// Reads see the table as it was, without the changes staged so far. What does not exist is empty.
pub struct Transaction<'a> {
    socket: &'a Socket,
    turn: Option<&'a Turn>,
    pub(super) batch: Batch,
    pub(super) is_empty: bool,
}

impl<'a> Transaction<'a> {
    pub(super) fn new(socket: &'a Socket, turn: Option<&'a Turn>) -> Self {
        Self {
            socket,
            turn,
            batch: Batch::of(&begin_if_still(Version::default()), 0),
            is_empty: true,
        }
    }

    pub fn get(&self, set: Set, key: &[u8]) -> netlink::Result<Option<Element>> {
        self.show_progress();
        match self.socket.get(&set.lookup(key), |payload| Some(Element::parse(payload).pop())) {
            Err(error) if error.errno == libc::ENOENT => Ok(None),
            found => found,
        }
    }

    /// Every element, in the order of the keys. Unlike the rest, this grows with the set.
    pub fn list(&self, set: Set) -> netlink::Result<Vec<Element>> {
        let mut elements = self.dump(&set.listing(), Element::parse)?;
        elements.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        // The kernel resumes a listing by position, and resizes a hash table in the background
        // with no new version. If that made it skip an element, it also repeated one.
        if elements.windows(2).any(|pair| pair[0].key == pair[1].key) {
            return Err(netlink::Error::from_errno(libc::ERESTART));
        }
        Ok(elements)
    }

    pub fn insert(&mut self, set: Set, element: &Element) {
        self.stage(&set.insertion(element), NLM_F_CREATE | NLM_F_EXCL);
    }

    pub fn remove(&mut self, set: Set, key: &[u8]) {
        self.stage(&set.removal(key), 0);
    }

    pub fn rule_names(&self) -> netlink::Result<Vec<RuleName>> {
        self.dump(&Message::nftables(libc::NFT_MSG_GETRULE, in_table()), Rule::parse_name)
    }

    /// Says which of `rules` is missing. Rules vouch for the rest: the kernel keeps a chain or set
    /// for as long as a rule needs it.
    pub fn missing_rule(&self, rules: &[Rule]) -> netlink::Result<Option<String>> {
        let present = self.rule_names()?;
        Ok(rules.iter().find(|rule| !present.contains(&rule.name)).map(|rule| {
            let (chain, comment) = &rule.name;
            format!("chain {chain} of table inet {TABLE} lacks the rule {comment:?}")
        }))
    }

    /// Whether any rule of the chain `from` jumps or goes to the chain `to`.
    pub fn leads_to(&self, from: &Chain, to: &Chain) -> netlink::Result<bool> {
        let chain = in_table().text(NFTA_RULE_CHAIN, from.name);
        let listing = Message::nftables(libc::NFT_MSG_GETRULE, chain);
        Ok(self.dump(&listing, Rule::parse_target)?.iter().any(|target| target == to.name))
    }

    /// Creates whichever of the table, `sets` and `chains` is missing, and makes `rules` the only
    /// rules of those chains. Elements stay. Declaring what exists costs a grace period.
    pub fn replace_rules(&mut self, sets: &[Set], chains: &[Chain], rules: &[Rule]) {
        self.stage(&Message::nftables(libc::NFT_MSG_NEWTABLE, in_table()), NLM_F_CREATE);
        for set in sets {
            self.stage(&set.declaration(), NLM_F_CREATE);
        }
        for chain in chains {
            self.stage(&chain.declaration(), NLM_F_CREATE);
            self.stage(&chain.flush(), 0);
        }
        for rule in rules {
            self.stage(&rule.declaration(), NLM_F_CREATE | NLM_F_APPEND);
        }
    }

    /// Stages the deletion of the table, if it exists and every owner of an element in it is
    /// `gone`, and returns whether it did. That takes the loopback guard too, so turn
    /// `route_localnet` off first.
    pub fn delete_table_if_unused(
        &mut self,
        gone: impl Fn(&super::Owner) -> bool,
    ) -> netlink::Result<bool> {
        const NFTA_NAME: u16 = 2;
        let table = |kind| Message::nftables(kind, in_table());
        let name =
            |set: &[u8]| netlink::attribute(message::body(set), NFTA_NAME).map(netlink::text);
        for set in self.dump(&table(libc::NFT_MSG_GETSET), name)? {
            let listing = in_table().text(NFTA_NAME, &set);
            let listing = Message::nftables(libc::NFT_MSG_GETSETELEM, listing);
            if !self.dump(&listing, Element::parse)?.iter().all(|element| gone(&element.owner)) {
                return Ok(false);
            }
        }
        match self.socket.get(&table(libc::NFT_MSG_GETTABLE), |_| Some(())) {
            Err(error) if error.errno == libc::ENOENT => return Ok(false),
            found => found?,
        }
        self.stage(&table(libc::NFT_MSG_DELTABLE), 0);
        Ok(true)
    }

    fn show_progress(&self) {
        self.turn.into_iter().for_each(Turn::show_progress);
    }

    fn stage(&mut self, message: &Message, flags: u16) {
        self.show_progress();
        self.batch.push(message, flags);
        self.is_empty = false;
    }

    /// The kernel calls a listing interrupted after a commit to any table. That is ignored, since
    /// the watch knows whether it was this one.
    fn dump<I: IntoIterator>(
        &self,
        listing: &Message,
        parse: impl Fn(&[u8]) -> I,
    ) -> netlink::Result<Vec<I::Item>> {
        let mut objects = Vec::new();
        let request = Batch::of(listing, NLM_F_DUMP);
        let listed = self.socket.exchange(&request, &mut |payload| {
            self.show_progress();
            objects.extend(parse(payload));
        });
        netlink::tolerate(listed, &[libc::EINTR, libc::ENOENT]).map(|()| objects)
    }
}
