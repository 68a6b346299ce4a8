//! Reads the tables of iptables-legacy, which netlink does not show.

use std::fs;
use std::os::fd::AsRawFd;

use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};

use crate::nftables::Family;

/// The rules of the table `name` in the kernel's own form, where comments are plain text. It is
/// `None` if the table is not loaded, or cannot be read, as without CAP_NET_RAW.
pub fn legacy_table(family: Family, name: &str) -> Option<Vec<u8>> {
    const GET_INFO: libc::c_int = 64;
    const GET_ENTRIES: libc::c_int = 65;
    /// `struct ipt_getinfo`: a name, twelve numbers, and the size of the rules.
    const INFO_LEN: usize = 84;
    const NAME_LEN: usize = 32;
    /// `struct ipt_get_entries`: a name and that size, padded to the alignment of a rule.
    const ENTRIES_OFFSET: usize = (NAME_LEN + 4).next_multiple_of(align_of::<u64>());

    let (domain, level, loaded) = match family {
        Family::V6 => (AddressFamily::Inet6, libc::SOL_IPV6, "/proc/net/ip6_tables_names"),
        Family::V4 => (AddressFamily::Inet, libc::SOL_IP, "/proc/net/ip_tables_names"),
    };
    // Asking for a table that is not there would create it.
    fs::read_to_string(loaded).ok()?.lines().find(|loaded| *loaded == name)?;
    let raw = socket(domain, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::Raw).ok()?;
    let ask = |option, length: usize, size: [u8; 4]| {
        let mut buffer = vec![0u8; length];
        buffer[..name.len()].copy_from_slice(name.as_bytes());
        buffer[NAME_LEN..][..4].copy_from_slice(&size);
        let (start, mut length) = (buffer.as_mut_ptr().cast(), length.try_into().ok()?);
        // SAFETY: the kernel reads and writes at most `length` bytes at `start`, which `buffer` has.
        let status =
            unsafe { libc::getsockopt(raw.as_raw_fd(), level, option, start, &mut length) };
        (status == 0).then_some(buffer)
    };
    let size = *ask(GET_INFO, INFO_LEN, [0; 4])?.last_chunk()?;
    let mut reply = ask(GET_ENTRIES, ENTRIES_OFFSET + u32::from_ne_bytes(size) as usize, size)?;
    Some(reply.split_off(ENTRIES_OFFSET))
}
