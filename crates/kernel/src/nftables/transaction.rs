//! Reading the table and changing it as one atomic step.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL};

use super::message::{self, Attributes, Message};
use super::rule::RuleName;
use super::{Element, Rule, Set, TABLE, in_table};
use crate::netlink::{self, Batch, Socket};
use crate::{Context, Error, Result};

const LOCK: &str = "/run/cni-shim-plugins.lock";
/// How long to go on starting again while other programs keep changing the ruleset.
const PATIENCE: Duration = Duration::from_secs(30);
const NFTA_GEN_ID: u16 = 1;
const REQUIREMENTS: &str = "this needs CAP_NET_ADMIN, and Linux 5.2 or later with nftables (inet, nat, \
    masq, fib, ct) and conntrack labels; upstream's plugins need less";

/// A connection to netfilter.
///
/// Closing it after a removal waits for an RCU grace period, some milliseconds from the commit. A
/// caller with other slow work does that work first.
pub struct Netfilter(pub(super) Socket);

impl Netfilter {
    pub fn open() -> Result<Self> {
        explain(Socket::open(libc::NETLINK_NETFILTER).map(Self))
    }

    /// `None` on a kernel without nftables, where there can be nothing to remove.
    pub fn open_if_supported() -> Result<Option<Self>> {
        let socket = Socket::open(libc::NETLINK_NETFILTER);
        match socket.and_then(|socket| ruleset_version(&socket).map(|_| socket)) {
            Ok(socket) => Ok(Some(Self(socket))),
            Err(error) => match error.errno {
                libc::EPROTONOSUPPORT | libc::EOPNOTSUPP | libc::EINVAL => Ok(None),
                _ => explain(Err(error)),
            },
        }
    }

    /// Runs `plan`, and commits what it staged provided that the ruleset is still the one that it
    /// read. If not, it runs again.
    pub fn transact<T>(&self, plan: impl Fn(&mut Transaction) -> netlink::Result<T>) -> Result<T> {
        let _turn = take_turn();
        let start = Instant::now();
        loop {
            match self.attempt(&plan) {
                Err(error) if matches!(error.errno, libc::ERESTART | libc::EINTR) => {}
                result => return explain(result),
            }
            if start.elapsed() > PATIENCE {
                return Err(Error::new("the nftables ruleset never stops changing")
                    .details("`nft monitor` shows which program changes it"));
            }
        }
    }

    fn attempt<T>(
        &self,
        plan: impl Fn(&mut Transaction) -> netlink::Result<T>,
    ) -> netlink::Result<T> {
        let unchanged =
            Attributes::new().bytes(libc::NFNL_BATCH_GENID as u16, &ruleset_version(&self.0)?);
        let batch = Batch::of(&Message::bracket(libc::NFNL_MSG_BATCH_BEGIN, unchanged), 0);
        let mut transaction = Transaction { socket: &self.0, batch };
        let planned = plan(&mut transaction)?;
        // An empty batch is sent too: it proves that what was read is of one version.
        transaction.batch.push(&Message::bracket(libc::NFNL_MSG_BATCH_END, Attributes::new()), 0);
        self.0.exchange(&transaction.batch, &mut |_| {})?;
        Ok(planned)
    }
}

fn explain<T>(result: netlink::Result<T>) -> Result<T> {
    result
        .cannot(format_args!("use the nftables table inet {TABLE}"))
        .map_err(|error| error.details(REQUIREMENTS))
}

/// The number that every commit in this network namespace increases.
fn ruleset_version(socket: &Socket) -> netlink::Result<[u8; 4]> {
    socket.get(&Message::nftables(libc::NFT_MSG_GETGEN, Attributes::new()), |payload| {
        netlink::attribute(message::body(payload), NFTA_GEN_ID)?.try_into().ok()
    })
}

/// Queues behind other calls, so that a burst of them does not keep restarting one another.
/// Only speed depends on it.
fn take_turn() -> Option<File> {
    let file = File::options().append(true).create(true).mode(0o600).open(LOCK).ok()?;
    file.lock().ok().map(|()| file)
}

/// Reads see the ruleset as it was, without the changes staged so far. What does not exist is empty.
pub struct Transaction<'a> {
    socket: &'a Socket,
    batch: Batch,
}

impl Transaction<'_> {
    pub fn get(&self, set: Set, key: &[u8]) -> netlink::Result<Option<Element>> {
        or_empty(self.socket.get(&set.lookup(key), |payload| Some(Element::parse(payload).pop())))
    }

    /// Every element, in the order of the keys. Unlike the rest, this grows with the set.
    pub fn list(&self, set: Set) -> netlink::Result<Vec<Element>> {
        let parts = self.socket.dump(&set.listing(), |payload| Some(Element::parse(payload)));
        let mut elements: Vec<Element> = or_empty(parts)?.into_iter().flatten().collect();
        elements.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        // The kernel resumes a listing by position, and resizes a hash table in the background
        // with no new version. If that made it skip an element, it also repeated one.
        if elements.windows(2).any(|pair| pair[0].key == pair[1].key) {
            return Err(netlink::Error::from_errno(libc::EINTR));
        }
        Ok(elements)
    }

    pub fn insert(&mut self, set: Set, element: &Element) {
        self.batch.push(&set.insertion(element), NLM_F_CREATE | NLM_F_EXCL);
    }

    pub fn remove(&mut self, set: Set, key: &[u8]) {
        self.batch.push(&set.removal(key), 0);
    }

    pub(super) fn rule_names(&self) -> netlink::Result<Vec<RuleName>> {
        let listing = Message::nftables(libc::NFT_MSG_GETRULE, in_table());
        or_empty(self.socket.dump(&listing, Rule::parse_name))
    }

    /// Stages the creation of a table, chain or set that may exist already.
    pub(super) fn declare(&mut self, declaration: &Message) {
        self.batch.push(declaration, NLM_F_CREATE);
    }

    pub(super) fn flush(&mut self, chain: &super::Chain) {
        self.batch.push(&chain.flush(), 0);
    }

    pub(super) fn append(&mut self, rule: Rule) {
        self.batch.push(&rule.declaration(), NLM_F_CREATE | NLM_F_APPEND);
    }
}

fn or_empty<T: Default>(result: netlink::Result<T>) -> netlink::Result<T> {
    result.or_else(|error| if error.errno == libc::ENOENT { Ok(T::default()) } else { Err(error) })
}
