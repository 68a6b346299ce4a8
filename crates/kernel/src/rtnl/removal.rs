//! Learning that a link is gone, before the process that deletes it has its answer.

use std::os::fd::{AsFd, BorrowedFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{Link, Rtnl, read_u32};
use crate::netlink::Socket;
use crate::{Context, Result};

/// The kernel's announcements of removed links, in the namespace where it was opened.
pub struct Removals(Socket);

impl Removals {
    pub fn watch() -> Result<Self> {
        let Rtnl(mut socket) = Rtnl::open()?;
        socket.subscribe(&[libc::RTNLGRP_LINK]).cannot("watch links")?;
        Ok(Self(socket))
    }

    /// Waits until `link` is announced as removed, and returns whether it was. It gives up when
    /// `stop` becomes readable, or announcements have been lost.
    ///
    /// The kernel makes the announcement when it has closed the link and a veth's other end, and
    /// taken both out of its lists.
    pub fn wait_for(&self, link: &Link, stop: BorrowedFd) -> bool {
        loop {
            let mut sources = [self.0.as_fd(), stop].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let polled = poll(&mut sources, PollTimeout::NONE);
            let mut removed = false;
            let read = self.0.drain(&mut |kind, payload| {
                // A bridge announces the loss of a port with the same message, in its own family.
                let is_of_link = payload.first() == Some(&(libc::AF_UNSPEC as u8))
                    && read_u32(payload, 4) == Some(link.index);
                removed |= kind == libc::RTM_DELLINK && is_of_link;
            });
            if removed || polled.is_err() || read.is_err() || sources[1].any() != Some(false) {
                return removed;
            }
        }
    }
}
