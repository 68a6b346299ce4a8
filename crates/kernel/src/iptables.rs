//! Reads the tables of iptables-legacy, which netlink does not show.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::{fs, io, iter};

use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};

use crate::netlink::text;
use crate::nftables::{Family, Summary, from_octets};
use crate::{Context, Result};

const GET_INFO: libc::c_int = 64;
const GET_ENTRIES: libc::c_int = 65;
/// `struct ipt_getinfo`: a name, a bit for each hook in use, where each hook's chain starts, where
/// each ends, and the number and size of the rules.
const INFO_LEN: usize = 84;
const NAME_LEN: usize = 32;
/// `struct ipt_get_entries`: a name and that size, padded to the alignment of a rule.
const ENTRIES_OFFSET: usize = (NAME_LEN + 4).next_multiple_of(align_of::<u64>());
/// A match or a target starts with its length, its name and its revision.
const EXTENSION_HEADER_LEN: usize = 32;
const HOOKS: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
/// How often a table is asked for while its size keeps changing.
const ATTEMPTS: usize = 20;

/// One table, in the kernel's own form.
pub struct LegacyTable {
    family: Family,
    entries: Vec<u8>,
    /// Each chain, by the offset of its first rule.
    chains: BTreeMap<usize, String>,
}

/// A `struct ipt_entry` or `struct ip6t_entry`.
pub(crate) struct Entry<'a> {
    pub header: &'a [u8],
    pub matches: &'a [u8],
    pub target: &'a [u8],
}

impl LegacyTable {
    /// `None` if the table is not loaded. Reading one takes CAP_NET_RAW and CAP_NET_ADMIN.
    pub fn read(family: Family, name: &str) -> Result<Option<Self>> {
        let (domain, level, loaded) = match family {
            Family::V6 => (AddressFamily::Inet6, libc::SOL_IPV6, "/proc/net/ip6_tables_names"),
            Family::V4 => (AddressFamily::Inet, libc::SOL_IP, "/proc/net/ip_tables_names"),
        };
        // Asking for a table that is not there would create it.
        if !fs::read_to_string(loaded).unwrap_or_default().lines().any(|loaded| loaded == name) {
            return Ok(None);
        }
        let read = || -> io::Result<Self> {
            let raw = socket(domain, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::Raw)?;
            let info = ask(&raw, level, GET_INFO, name, INFO_LEN, 0)?;
            let number = |index: usize| u32_at(&info, NAME_LEN + 4 * index).unwrap_or(0);
            let length = ENTRIES_OFFSET + number(12) as usize;
            let mut entries = ask(&raw, level, GET_ENTRIES, name, length, number(12))?;
            entries.drain(..ENTRIES_OFFSET);
            let hooks = (0..HOOKS.len()).filter(|hook| number(0) >> hook & 1 == 1);
            let chains =
                hooks.map(|hook| (number(1 + hook) as usize, HOOKS[hook].into())).collect();
            Ok(Self { family, entries, chains }.with_user_chains())
        };
        let has_changed = |it: &io::Result<Self>| matches!(it, Err(error) if error.kind() == io::ErrorKind::WouldBlock);
        let settled = iter::repeat_with(read).take(ATTEMPTS).find(|table| !has_changed(table));
        let table = settled.unwrap_or_else(read);
        table.map(Some).cannot(format_args!("read iptables-legacy's table {name}"))
    }

    pub fn summaries(&self, chain: &str) -> Vec<Summary> {
        self.rules(chain).iter().map(|entry| self.summary(entry)).collect()
    }

    /// The rules of a chain, without its policy. One that does not exist is empty.
    pub(crate) fn rules(&self, chain: &str) -> Vec<Entry<'_>> {
        let mut starts = self.chains.iter().skip_while(|(_, name)| *name != chain);
        let Some((start, _)) = starts.next() else { return Vec::new() };
        let end = starts.next().map_or(self.entries.len(), |(next, _)| *next);
        let entries = self.entries_from(*start).take_while(|(next, _)| *next <= end);
        let rules = entries.filter(|(_, entry)| chain_named_by(entry).is_none());
        let mut rules: Vec<_> = rules.map(|(_, entry)| entry).collect();
        rules.pop();
        rules
    }

    pub fn has_chain(&self, chain: &str) -> bool {
        self.start_of(chain).is_some()
    }

    /// The offset of a chain's first rule.
    pub(crate) fn start_of(&self, chain: &str) -> Option<usize> {
        self.chains.iter().find_map(|(start, name)| (name == chain).then_some(*start))
    }

    /// The chain whose first rule is at `offset`.
    pub(crate) fn chain_at(&self, offset: usize) -> Option<&str> {
        self.chains.get(&offset).map(String::as_str)
    }

    fn with_user_chains(mut self) -> Self {
        let heads =
            self.entries_from(0).filter_map(|(next, it)| Some((next, chain_named_by(&it)?)));
        let heads = Vec::from_iter(heads);
        self.chains.extend(heads);
        self
    }

    /// Each entry from `offset` on, with the offset of the next.
    pub(crate) fn entries_from(
        &self,
        mut offset: usize,
    ) -> impl Iterator<Item = (usize, Entry<'_>)> {
        let (offsets_at, header_len) =
            if self.family == Family::V4 { (88, 112) } else { (140, 168) };
        iter::from_fn(move || {
            let rest = self.entries.get(offset..)?;
            let (target, next) = (u16_at(rest, offsets_at)?, u16_at(rest, offsets_at + 2)?);
            let (header, matches) = rest.get(..target)?.split_at_checked(header_len)?;
            offset += next;
            Some((offset, Entry { header, matches, target: rest.get(target..next)? }))
        })
    }

    fn summary(&self, entry: &Entry) -> Summary {
        let length = self.family.address_len();
        let field = |index: usize| entry.header.get(index * length..)?.get(..length);
        let address = |index: usize| {
            let is_single = field(index + 2)?.iter().all(|mask| *mask == u8::MAX);
            from_octets(field(index)?).filter(|_| is_single)
        };
        // Two addresses with their masks, and two interface names with theirs, precede the protocol.
        let protocol = u16_at(entry.header, 4 * length + 4 * libc::IFNAMSIZ);
        let mut summary = Summary {
            source: address(0),
            destination: address(1),
            protocol: protocol.and_then(|it| it.try_into().ok()).filter(|it| *it != 0),
            ..Summary::default()
        };
        for (name, revision, info) in extensions(entry.matches).chain(extensions(entry.target)) {
            match name.as_str() {
                // The standard target holds a verdict, or the offset to jump to.
                "" => {
                    summary.accepts = u32_at(info, 0) == Some(!libc::NF_ACCEPT.cast_unsigned());
                    summary.jump =
                        u32_at(info, 0).and_then(|to| self.chains.get(&(to as usize))).cloned()
                }
                _ => summary.note_extension(&name, revision, info),
            }
        }
        summary
    }
}

/// An `ERROR` target stands before each of the user's chains, and at the end of the table.
fn chain_named_by(entry: &Entry) -> Option<String> {
    let (_, _, info) = extensions(entry.target).find(|(name, ..)| name == "ERROR")?;
    Some(c_text(info))
}

/// The name, revision and data of each match or target in `bytes`.
pub(crate) fn extensions(mut bytes: &[u8]) -> impl Iterator<Item = (String, u8, &[u8])> {
    iter::from_fn(move || {
        let (extension, rest) = bytes.split_at_checked(u16_at(bytes, 0)?)?;
        let ([_, _, name @ .., revision], info) =
            extension.split_first_chunk::<EXTENSION_HEADER_LEN>()?;
        bytes = rest;
        Some((c_text(name), *revision, info))
    })
}

fn c_text(bytes: &[u8]) -> String {
    text(bytes.split(|byte| *byte == 0).next().unwrap_or_default())
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?).into())
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// Both requests start with the table's name, and that for the entries goes on with their size.
fn ask(
    raw: &OwnedFd,
    level: libc::c_int,
    option: libc::c_int,
    name: &str,
    length: usize,
    size: u32,
) -> io::Result<Vec<u8>> {
    let mut buffer = vec![0u8; length];
    buffer[..name.len()].copy_from_slice(name.as_bytes());
    buffer[NAME_LEN..][..4].copy_from_slice(&size.to_ne_bytes());
    let (start, mut length) =
        (buffer.as_mut_ptr().cast(), length.try_into().map_err(io::Error::other)?);
    // SAFETY: the kernel reads and writes at most `length` bytes at `start`, which `buffer` has.
    match unsafe { libc::getsockopt(raw.as_raw_fd(), level, option, start, &mut length) } {
        0 => Ok(buffer),
        _ => Err(io::Error::last_os_error()),
    }
}
