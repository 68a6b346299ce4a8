//! The filter table of iptables-legacy. A chain is known by the offset of its first rule.

use super::connection::Bits;
use super::{Action, Connection, Rule, Truth, Walk, iptables_target};
use crate::iptables;
use crate::nftables::Family;

/// The length of `struct ipt_entry`, after which come a rule's matches and its target.
const ENTRY_LEN: usize = 112;
/// Where that struct has its flags, the start of its target, its length and the hooks that reach it.
const FLAGS_OFFSET: usize = 82;
const TARGET_OFFSET: usize = 88;
const LENGTH_OFFSET: usize = 90;
const HOOKS_OFFSET: usize = 92;
/// Each match or target starts with its length, its name and its revision.
const EXTENSION_HEADER_LEN: usize = 32;

const VERDICT_DROP: i32 = -libc::NF_DROP - 1;
const VERDICT_RETURN: i32 = -libc::NF_REPEAT - 1;

pub fn rejecting_chain(connection: &Connection) -> Option<String> {
    let table = iptables::legacy_table(Family::V4, "filter")?;
    let (hook, name) = connection.hook();
    // A built-in chain's policy is its last rule. After an explicit RETURN it counts as accepting.
    let rejects =
        Walk::rejects(base_chain(&table, hook)?, false, |start| chain(&table, *start, connection));
    rejects.then(|| format!("chain {name} of iptables-legacy"))
}

/// The kernel notes in each rule which hooks lead to it, and the built-in chains come first.
fn base_chain(table: &[u8], hook: libc::c_int) -> Option<usize> {
    let mut offset = 0;
    loop {
        let entry = table.get(offset..)?;
        let hooks = u32::from_ne_bytes(*entry.get(HOOKS_OFFSET..)?.first_chunk()?);
        if hooks & 1 << hook != 0 {
            return Some(offset);
        }
        offset += number(entry, LENGTH_OFFSET)?.max(ENTRY_LEN);
    }
}

/// The rules from `offset` up to the first that always decides. Every chain ends with such a rule.
fn chain(table: &[u8], mut offset: usize, connection: &Connection) -> Option<Vec<Rule<usize>>> {
    const GOTO: u8 = 2;
    let mut rules = Vec::new();
    loop {
        let entry = table.get(offset..)?;
        let (target_start, length) = (number(entry, TARGET_OFFSET)?, number(entry, LENGTH_OFFSET)?);
        let mut matches = entry.get(ENTRY_LEN..target_start)?;
        let (target, settings, _) = extension(entry.get(target_start..length)?)?;
        offset += length;

        let mut applies = basic_conditions(entry.first_chunk()?, connection);
        while !matches.is_empty() {
            let (name, settings, rest) = extension(matches)?;
            applies = applies.min(connection.iptables_match(name, settings));
            matches = rest;
        }
        let action = match target {
            "" => match i32::from_ne_bytes(*settings.first_chunk()?) {
                VERDICT_DROP => Some(Action::Reject),
                VERDICT_RETURN => Some(Action::Return),
                ..0 => Some(Action::Pass),
                // A rule with no target only counts packets, and leads to the next rule.
                next if next as usize == offset => None,
                start if entry[FLAGS_OFFSET] & GOTO != 0 => Some(Action::Goto(start as usize)),
                start => Some(Action::Jump(start as usize)),
            },
            name => iptables_target(name),
        };
        let decides = applies == Truth::Yes && !matches!(action, None | Some(Action::Jump(_)));
        rules.extend(action.map(|action| Rule { applies, action }));
        if decides {
            return Some(rules);
        }
    }
}

/// `struct ipt_ip`: what `-s`, `-d`, `-i`, `-o`, `-p` and `-f` ask for.
fn basic_conditions(ip: &[u8; 84], connection: &Connection) -> Truth {
    let masked = |bits: Bits, value: usize, mask: usize, length: usize| {
        let mask = &ip[mask..][..length];
        let value = Vec::from_iter(ip[value..].iter().zip(mask).map(|(value, mask)| value & mask));
        bits.and(mask).equals(&value)
    };
    let protocol = i32::from(u16::from_ne_bytes([ip[80], ip[81]]));
    let (only_fragments, inverted) = (ip[FLAGS_OFFSET] & 1 != 0, ip[FLAGS_OFFSET + 1]);
    // Each condition comes with the bit that inverts it.
    let conditions = [
        (masked(Bits::name_of(Some(connection.from)), 16, 48, 16), 0x01),
        (masked(Bits::name_of(connection.outgoing_link()), 32, 64, 16), 0x02),
        (masked(connection.ip_header(12, 4), 0, 8, 4), 0x08),
        (masked(connection.ip_header(16, 4), 4, 12, 4), 0x10),
        (Truth::from(!only_fragments), 0x20),
        (Truth::from(protocol == 0 || protocol == libc::IPPROTO_TCP), 0x40),
    ];
    let conditions = conditions.map(|(truth, bit)| truth.inverted_if(inverted & bit != 0));
    conditions.into_iter().fold(Truth::Yes, Truth::min)
}

/// The name and the settings of the match or target that `bytes` start with, and what follows it.
fn extension(bytes: &[u8]) -> Option<(&str, &[u8], &[u8])> {
    let (own, rest) = bytes.split_at_checked(number(bytes, 0)?)?;
    let (header, settings) = own.split_at_checked(EXTENSION_HEADER_LEN)?;
    let name = header[2..].split(|byte| *byte == 0).next()?;
    Some((str::from_utf8(name).ok()?, settings, rest))
}

fn number(bytes: &[u8], offset: usize) -> Option<usize> {
    super::number(bytes, offset).map(usize::from)
}
