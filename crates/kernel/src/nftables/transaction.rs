//! What a call can read of the table, and the changes that it can stage.

use std::cell::OnceCell;

use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL};

use super::message::{self, Message};
use super::rule::RuleName;
use super::turn::Turn;
use super::watch::{Version, begin_if_still};
use super::{Chain, Element, Owner, Rule, Set, in_table};
use crate::netlink::{self, Batch, Socket};

/// Reads see the table as it was, without the changes staged so far. What does not exist is empty.
pub struct Transaction<'a> {
    socket: &'a Socket,
    turn: Option<&'a Turn>,
    rule_names: OnceCell<Vec<RuleName>>,
    pub(super) batch: Batch,
    pub(super) is_empty: bool,
}

impl<'a> Transaction<'a> {
    pub(super) fn new(socket: &'a Socket, turn: Option<&'a Turn>) -> Self {
        Self {
            socket,
            turn,
            rule_names: OnceCell::new(),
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

    /// Inserts `element`, in place of any with its key: an address can be reused before the DEL of
    /// its last holder.
    pub fn put(&mut self, set: Set, element: &Element) -> netlink::Result<()> {
        match self.get(set, &element.key)? {
            Some(present) if present == *element => return Ok(()),
            Some(_) => self.remove(set, &element.key),
            None => {}
        }
        self.insert(set, element);
        Ok(())
    }

    /// Removes the elements of every owner that is `gone`.
    pub fn remove_owned(&mut self, set: Set, gone: impl Fn(&Owner) -> bool) -> netlink::Result<()> {
        for element in self.list(set)?.iter().filter(|element| gone(&element.owner)) {
            self.remove(set, &element.key);
        }
        Ok(())
    }

    pub(super) fn rule_names(&self) -> netlink::Result<&[RuleName]> {
        if let Some(names) = self.rule_names.get() {
            return Ok(names);
        }
        let listing = Message::nftables(libc::NFT_MSG_GETRULE, in_table());
        let names = self.dump(&listing, Rule::parse_name)?;
        Ok(self.rule_names.get_or_init(|| names))
    }

    /// Rules vouch for the rest: the kernel keeps a chain or set for as long as a rule needs it.
    pub fn has_rules(&self, rules: &[Rule]) -> netlink::Result<bool> {
        let present = self.rule_names()?;
        Ok(rules.iter().all(|rule| present.contains(&rule.name)))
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
        gone: impl Fn(&Owner) -> bool,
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
