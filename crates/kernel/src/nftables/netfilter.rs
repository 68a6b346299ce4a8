//! Reading the table and changing it as one atomic step.

use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{iter, mem};

use super::message::{Attributes, Message};
use super::turn::{LOCK, Turn};
use super::watch::{Watch, begin_if_still, current_version, subscribe};
use super::{TABLE, Transaction};
use crate::netlink::{self, Socket};
use crate::{Context, Error, Result};

/// A call gives up on a table that keeps changing once it has tried both this long and this often.
/// It may have been stopped for a while, or may lose once to each of a node's other pods.
const PATIENCE: Duration = Duration::from_secs(30);
const ATTEMPTS: usize = 500;

/// A connection to netfilter.
///
/// Closing it after a removal waits for an RCU grace period, some milliseconds from the commit.
pub struct Netfilter {
    pub(super) requests: Socket,
    notifications: Socket,
    is_subscribed: bool,
}

impl Netfilter {
    pub fn open() -> Result<Self> {
        explain(Self::connect())
    }

    /// `None` on a kernel without nftables, where there can be nothing to remove.
    pub fn open_if_supported() -> Result<Option<Self>> {
        match Self::connect().and_then(|open| current_version(&open.requests).map(|_| open)) {
            Ok(netfilter) => Ok(Some(netfilter)),
            Err(error) => match error.errno {
                libc::EPROTONOSUPPORT | libc::EOPNOTSUPP | libc::EINVAL => Ok(None),
                _ => explain(Err(error)),
            },
        }
    }

    fn connect() -> netlink::Result<Self> {
        let open = || Socket::open(libc::NETLINK_NETFILTER);
        Ok(Self { requests: open()?, notifications: open()?, is_subscribed: false })
    }

    /// Whether any call has used the table since boot. It is a hint that loads no module.
    pub fn has_been_used() -> bool {
        Path::new(LOCK).exists()
    }

    /// For a caller that has another process close them.
    pub fn into_sockets(self) -> [impl AsFd; 2] {
        [self.requests, self.notifications]
    }

    /// Runs `plan`, and commits what it staged provided that the table is still the one that it
    /// read. If not, it runs again.
    pub fn transact<T>(
        &mut self,
        plan: impl Fn(&mut Transaction) -> netlink::Result<T>,
    ) -> Result<T> {
        let turn = Turn::take();
        if !mem::replace(&mut self.is_subscribed, true) {
            explain(subscribe(&mut self.notifications))?;
        }
        let (start, mut attempts) = (Instant::now(), 0);
        let mut is_patient = || {
            attempts += 1;
            attempts < ATTEMPTS || start.elapsed() < PATIENCE
        };
        while is_patient() {
            match self.attempt(turn.as_ref(), &plan, &mut is_patient) {
                Err(error) if error.errno == libc::ERESTART => {}
                result => return explain(result),
            }
        }
        Err(Error::new("the nftables ruleset never stops changing")
            .details("`nft monitor` shows which program changes it"))
    }

    /// Like [`Self::transact`], for a `plan` that nearly always stages nothing. It then waits for
    /// no other call.
    pub fn transact_if_needed(
        &mut self,
        plan: impl Fn(&mut Transaction) -> netlink::Result<()>,
    ) -> Result<()> {
        if self.would_change(&plan)? { self.transact(plan) } else { Ok(()) }
    }

    /// Whether `plan` stages anything. Nothing is committed.
    pub fn would_change(
        &self,
        plan: impl Fn(&mut Transaction) -> netlink::Result<()>,
    ) -> Result<bool> {
        self.read(|preview| plan(preview).map(|()| !preview.is_empty))
    }

    /// Runs `plan`, waits for no other call, and drops what it staged. The table can change between
    /// two of its reads.
    pub fn read<T>(&self, plan: impl Fn(&mut Transaction) -> netlink::Result<T>) -> Result<T> {
        let attempt = || plan(&mut Transaction::new(&self.requests, None));
        let is_settled = |read: &netlink::Result<T>| {
            !read.as_ref().is_err_and(|error| error.errno == libc::ERESTART)
        };
        explain(iter::repeat_with(attempt).take(ATTEMPTS).find(is_settled).unwrap_or_else(attempt))
    }

    fn attempt<T>(
        &self,
        turn: Option<&Turn>,
        plan: impl Fn(&mut Transaction) -> netlink::Result<T>,
        mut is_patient: impl FnMut() -> bool,
    ) -> netlink::Result<T> {
        let mut watch = Watch::start(&self.requests, &self.notifications)?;
        let mut transaction = Transaction::new(&self.requests, turn);
        let planned = plan(&mut transaction)?;
        // An empty batch is sent too: it proves that what was read is of one version.
        let mut batch = transaction.batch;
        batch.push(&Message::bracket(libc::NFNL_MSG_BATCH_END, Attributes::new()), 0);
        loop {
            batch.replace_first(&begin_if_still(watch.unchanged_version()?));
            match self.requests.exchange(&batch, &mut |_| {}) {
                // Someone has just committed. The watch will tell whether that matters.
                Err(error) if error.errno == libc::ERESTART && is_patient() => {}
                result => return result.map(|()| planned),
            }
        }
    }
}

fn explain<T>(result: netlink::Result<T>) -> Result<T> {
    let remedy = match &result {
        Err(error) if error.errno == libc::EPERM => "this needs CAP_NET_ADMIN".into(),
        _ => format!("`nft list table inet {TABLE}` shows whether another program has changed it"),
    };
    result
        .cannot(format_args!("use the nftables table inet {TABLE}"))
        .map_err(|error| error.details(remedy))
}
