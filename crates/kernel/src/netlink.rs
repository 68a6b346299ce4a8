//! A small blocking netlink socket.
//!
//! The kernel carries a request out, and queues its replies, before `send` returns; each `recv` of
//! a dump queues the next part. So an empty queue means that all has been said, a change needs no
//! acknowledgement, and nothing here can wait forever.

use std::os::fd::{AsFd, BorrowedFd};
use std::{fmt, io};

use netlink_packet_core::{
    NLM_F_ACK_TLVS, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
    NetlinkBuffer, NetlinkSerializable, NlasIterator,
};
use nix::sys::socket::{setsockopt, sockopt};

const HEADER_LEN: usize = 16;
/// The most that the kernel puts in one part of a dump.
const RECEIVE_LEN: usize = 32 << 10;
const DUMP_ATTEMPTS: usize = 20;
const NLMSGERR_ATTR_MSG: u16 = 1;

pub type Result<T> = std::result::Result<T, Error>;

/// The kernel's refusal of a message, or a failure of the socket.
#[derive(Debug)]
pub struct Error {
    pub errno: i32,
    /// The position of the refused message in its [`Batch`].
    pub message: Option<usize>,
    /// The kernel's own words, where it has some.
    explanation: Option<String>,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", io::Error::from_raw_os_error(self.errno))?;
        self.explanation.iter().try_for_each(|text| write!(f, ": {text}"))
    }
}

impl std::error::Error for Error {}

impl Error {
    pub fn from_errno(errno: i32) -> Self {
        Self { errno, message: None, explanation: None }
    }
}

impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Self {
        Self::from_errno(cause.raw_os_error().unwrap_or(libc::EIO))
    }
}

impl From<crate::Error> for Error {
    fn from(cause: crate::Error) -> Self {
        Self { errno: libc::EIO, message: None, explanation: Some(cause.msg) }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// Takes the given error numbers, which mean that there was nothing to do, for success.
pub fn tolerate(result: Result<()>, errnos: &[i32]) -> Result<()> {
    result.or_else(|error| if errnos.contains(&error.errno) { Ok(()) } else { Err(error) })
}

/// Messages that go to the kernel in one system call.
#[derive(Default)]
pub struct Batch {
    bytes: Vec<u8>,
    count: u32,
}

impl Batch {
    pub fn of(message: &impl NetlinkSerializable, flags: u16) -> Self {
        let mut batch = Self::default();
        batch.push(message, flags);
        batch
    }

    pub fn push(&mut self, message: &impl NetlinkSerializable, flags: u16) {
        let (start, length) = (self.bytes.len(), HEADER_LEN + message.buffer_len());
        self.bytes.resize(start + length.next_multiple_of(4), 0);
        let mut buffer = NetlinkBuffer::new(&mut self.bytes[start..start + length]);
        buffer.set_length(length as u32);
        buffer.set_message_type(message.message_type());
        buffer.set_flags(NLM_F_REQUEST | flags);
        buffer.set_sequence_number(self.count);
        message.serialize(buffer.payload_mut());
        self.count += 1;
    }

    /// Puts `message` in the place of the first one, which must be of the same length.
    pub fn replace_first(&mut self, message: &impl NetlinkSerializable) {
        let first = Self::of(message, 0).bytes;
        self.bytes[..first.len()].copy_from_slice(&first);
    }
}

pub struct Socket(netlink_sys::Socket);

impl Socket {
    /// Opens a socket of a `NETLINK_*` protocol in the current network namespace.
    pub fn open(protocol: libc::c_int) -> Result<Self> {
        let socket = netlink_sys::Socket::new(protocol as isize)?;
        // Errors come with an explanation, and without a copy of the request.
        socket.set_cap_ack(true)?;
        socket.set_ext_ack(true)?;
        Ok(Self(socket))
    }

    /// Asks the kernel to dump only what matches a request's header. Before 4.20 it dumps all.
    pub fn filter_dumps(&self) {
        let _ = self.0.set_netlink_get_strict_chk(true);
    }

    /// Sends a message that has no reply.
    pub fn change(&self, message: &impl NetlinkSerializable, flags: u16) -> Result<()> {
        self.exchange(&Batch::of(message, flags), &mut |_| {})
    }

    /// Asks for one object, and returns what `parse` makes of the reply's payload.
    pub fn get<T>(
        &self,
        message: &impl NetlinkSerializable,
        mut parse: impl FnMut(&[u8]) -> Option<T>,
    ) -> Result<T> {
        let mut object = None;
        self.exchange(&Batch::of(message, 0), &mut |payload| object = parse(payload))?;
        object.ok_or(Error::from_errno(libc::EBADMSG))
    }

    /// Lists the objects that `parse` keeps, starting again if they change meanwhile.
    pub fn dump<T>(
        &self,
        message: &impl NetlinkSerializable,
        parse: impl FnMut(&[u8]) -> Option<T>,
    ) -> Result<Vec<T>> {
        let (objects, outcome) = self.dump_attempts(message, parse);
        outcome.map(|()| objects)
    }

    /// Like [`Self::dump`], but if changes never stop it settles for a list that may have gaps.
    /// Any new link disturbs a dump of addresses, so that can happen while many pods start.
    pub fn dump_best_effort<T>(
        &self,
        message: &impl NetlinkSerializable,
        parse: impl FnMut(&[u8]) -> Option<T>,
    ) -> Result<Vec<T>> {
        let (objects, outcome) = self.dump_attempts(message, parse);
        tolerate(outcome, &[libc::EINTR]).map(|()| objects)
    }

    fn dump_attempts<T>(
        &self,
        message: &impl NetlinkSerializable,
        mut parse: impl FnMut(&[u8]) -> Option<T>,
    ) -> (Vec<T>, Result<()>) {
        let batch = Batch::of(message, NLM_F_DUMP);
        let mut attempt = 1;
        loop {
            let mut objects = Vec::new();
            match self.exchange(&batch, &mut |payload| objects.extend(parse(payload))) {
                Err(error) if error.errno == libc::EINTR && attempt < DUMP_ATTEMPTS => attempt += 1,
                outcome => return (objects, outcome),
            }
        }
    }

    /// Sends `batch` and hands each reply's payload on. The error is that of the first refusal.
    pub fn exchange(&self, batch: &Batch, on_reply: &mut dyn FnMut(&[u8])) -> Result<()> {
        if batch.bytes.len() > RECEIVE_LEN {
            // If this is not permitted, `send` says whether it mattered.
            let _ = setsockopt(&self.0, sockopt::SndBufForce, &batch.bytes.len());
        }
        self.0.send(&batch.bytes, 0)?;
        self.drain(&mut |_, payload| on_reply(payload))
    }

    /// Lets this many bytes of notifications wait, where that is permitted.
    pub fn set_queue_len(&self, bytes: usize) {
        let _ = setsockopt(&self.0, sockopt::RcvBufForce, &bytes);
    }

    /// Starts receiving the notifications of multicast groups.
    pub fn subscribe(&mut self, groups: &[u32]) -> Result<()> {
        self.0.bind_auto()?;
        Ok(groups.iter().try_for_each(|group| self.0.add_membership(*group))?)
    }

    /// Reads all that is queued, and hands each message's type and payload on.
    pub fn drain(&self, on_message: &mut dyn FnMut(u16, &[u8])) -> Result<()> {
        let mut datagram = Vec::with_capacity(RECEIVE_LEN);
        let mut first_error = None;
        loop {
            datagram.clear();
            match self.0.recv(&mut datagram, libc::MSG_DONTWAIT | libc::MSG_TRUNC) {
                Ok(length) if length > datagram.len() => {
                    first_error.get_or_insert(Error::from_errno(libc::EMSGSIZE));
                }
                Ok(_) => {}
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                    return first_error.map_or(Ok(()), Err);
                }
                // Replies were dropped. Those that were not must not be left for the next request.
                Err(cause) if cause.raw_os_error() == Some(libc::ENOBUFS) => {
                    first_error.get_or_insert(cause.into());
                }
                Err(cause) => return Err(cause.into()),
            }
            let mut rest = datagram.as_slice();
            while let Ok(reply) = NetlinkBuffer::new_checked(rest) {
                if reply.flags() & NLM_F_DUMP_INTR != 0 {
                    first_error.get_or_insert(Error::from_errno(libc::EINTR));
                }
                match reply.message_type() {
                    NLMSG_ERROR | NLMSG_DONE => first_error = first_error.or(refusal(&reply)),
                    kind => on_message(kind, reply.payload()),
                }
                rest = rest.get((reply.length() as usize).next_multiple_of(4)..).unwrap_or(&[]);
            }
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The error in a closing message, unless it reports success.
fn refusal(reply: &NetlinkBuffer<&[u8]>) -> Option<Error> {
    let (code, rest) = reply.payload().split_first_chunk()?;
    let errno = Some(i32::from_ne_bytes(*code).saturating_neg()).filter(|errno| *errno > 0)?;
    let echoed = if reply.message_type() == NLMSG_ERROR { HEADER_LEN } else { 0 };
    let extras = rest.get(echoed..).filter(|_| reply.flags() & NLM_F_ACK_TLVS != 0);
    let explanation = extras.and_then(|extras| attribute(extras, NLMSGERR_ATTR_MSG)).map(text);
    Some(Error { errno, message: Some(reply.sequence_number() as usize), explanation })
}

/// The type and value of each attribute in `bytes`.
///
/// Replies are read this way, and not into typed messages, so that an attribute which a later
/// kernel adds or extends cannot fail a call.
pub fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    NlasIterator::new(bytes).map_while(|nla| {
        let nla = nla.ok()?;
        let (kind, length) = (nla.kind(), usize::from(nla.length()));
        Some((kind, nla.into_inner().get(4..length)?))
    })
}

pub fn attribute(bytes: &[u8], kind: u16) -> Option<&[u8]> {
    attributes(bytes).find_map(|(other, value)| (other == kind).then_some(value))
}

/// The value of a string attribute.
pub fn text(value: &[u8]) -> String {
    String::from_utf8_lossy(value.strip_suffix(&[0]).unwrap_or(value)).into_owned()
}
