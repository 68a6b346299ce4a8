//! Telling changes to this table from changes to the rest of the ruleset.
//!
//! The kernel can make a batch depend on the version of the whole ruleset, but not on that of one
//! table. Its notifications say which tables each new version has changed.

use super::TABLE;
use super::message::{self, Attributes, Message};
use crate::netlink::{self, Error, Result, Socket};

const NFTA_GEN_ID: u16 = 1;
/// Room for the notifications of some 20,000 rules. If more arrive, a call reads the table again.
const QUEUE_LEN: usize = 8 << 20;

/// The number that every commit in this network namespace increases.
pub type Version = [u8; 4];

pub fn current_version(socket: &Socket) -> Result<Version> {
    socket.get(&Message::nftables(libc::NFT_MSG_GETGEN, Attributes::new()), parse_version)
}

/// The start of a batch that the kernel refuses, with ERESTART, at any other version.
pub fn begin_if_still(version: Version) -> Message {
    let condition = Attributes::new().bytes(libc::NFNL_BATCH_GENID as u16, &version);
    Message::bracket(libc::NFNL_MSG_BATCH_BEGIN, condition)
}

fn parse_version(payload: &[u8]) -> Option<Version> {
    netlink::attribute(message::body(payload), NFTA_GEN_ID)?.try_into().ok()
}

pub fn subscribe(notifications: &mut Socket) -> Result<()> {
    notifications.set_queue_len(QUEUE_LEN);
    notifications.subscribe(&[libc::NFNLGRP_NFTABLES as u32])
}

pub struct Watch<'a> {
    notifications: &'a Socket,
    version: Version,
}

impl<'a> Watch<'a> {
    /// Watches the table from now on. `notifications` must have been given to [`subscribe`].
    pub fn start(requests: &Socket, notifications: &'a Socket) -> Result<Self> {
        netlink::tolerate(notifications.drain(&mut |_, _| {}), &[libc::ENOBUFS])?;
        Ok(Self { notifications, version: current_version(requests)? })
    }

    /// The latest version, if the table in it is as it was at the start. Otherwise ERESTART.
    pub fn unchanged_version(&mut self) -> Result<Version> {
        let mut changed = false;
        // A commit announces its version last, after all that it has changed.
        let drained = self.notifications.drain(&mut |kind, payload| {
            if i32::from(kind & 0xff) == libc::NFT_MSG_NEWGEN {
                self.version = parse_version(payload).unwrap_or(self.version);
            } else {
                changed |= payload.first() == Some(&(libc::NFPROTO_INET as u8))
                    && netlink::attribute(message::body(payload), 1).map(netlink::text).as_deref()
                        == Some(TABLE);
            }
        });
        match drained {
            Ok(()) if !changed => Ok(self.version),
            Err(error) if !matches!(error.errno, libc::ENOBUFS | libc::EMSGSIZE) => Err(error),
            _ => Err(Error::from_errno(libc::ERESTART)),
        }
    }
}
