//! The filter table of iptables-legacy. A chain is known by the offset of its first rule.

use super::connection::Bits;
use super::{Action, Connection, Rule, Truth, Walk, iptables_target};
use crate::iptables::{LegacyTable, extensions};
use crate::nftables::Family;

const VERDICT_DROP: i32 = -libc::NF_DROP - 1;
const VERDICT_RETURN: i32 = -libc::NF_REPEAT - 1;

pub fn rejecting_chain(connection: &Connection) -> Option<String> {
    let table = LegacyTable::read(connection.family(), "filter").ok()??;
    let (_, name) = connection.hook();
    // A built-in chain's policy is its last rule. After an explicit RETURN it counts as accepting.
    let rejects =
        Walk::rejects(table.start_of(name)?, false, |start| chain(&table, *start, connection));
    let six = if connection.family() == Family::V6 { "6" } else { "" };
    rejects.then(|| format!("chain {name} of ip{six}tables-legacy"))
}

/// The rules from `start` up to the first that always decides. Every chain ends with such a rule.
fn chain(table: &LegacyTable, start: usize, connection: &Connection) -> Option<Vec<Rule<usize>>> {
    let mut rules = Vec::new();
    for (next, entry) in table.entries_from(start) {
        let (basic, is_goto) = basic_conditions(entry.header, connection);
        let matches = extensions(entry.matches)
            .map(|(name, _, settings)| connection.iptables_match(&name, settings));
        let applies = matches.fold(basic, Truth::min);
        let (target, _, settings) = extensions(entry.target).next()?;
        let action = match target.as_str() {
            "" => match i32::from_ne_bytes(*settings.first_chunk()?) {
                VERDICT_DROP => Some(Action::Reject),
                VERDICT_RETURN => Some(Action::Return),
                ..0 => Some(Action::Pass),
                // A rule with no target only counts packets, and leads to the next rule.
                offset if offset as usize == next => None,
                offset if is_goto => Some(Action::Goto(offset as usize)),
                offset => Some(Action::Jump(offset as usize)),
            },
            name => iptables_target(name),
        };
        let decides = applies == Truth::Yes && !matches!(action, None | Some(Action::Jump(_)));
        rules.extend(action.map(|action| Rule { applies, action }));
        if decides {
            return Some(rules);
        }
    }
    None
}

/// Judges what `-s`, `-d`, `-i`, `-o`, `-p` and `-f` ask for, and says whether the rule has `-g`.
///
/// `ip` starts with a `struct ipt_ip` or `struct ip6t_ip6`: two addresses, their masks, two names of
/// links, their masks, the protocol, in IPv6 a traffic class, the flags, and the bits that invert.
fn basic_conditions(ip: &[u8], connection: &Connection) -> (Truth, bool) {
    let masked = |bits: Bits, at: usize, length: usize| {
        let mask = &ip[at + 2 * length..][..length];
        let value = Vec::from_iter(ip[at..].iter().zip(mask).map(|(value, mask)| value & mask));
        bits.and(mask).equals(&value)
    };
    let (address, name) = (connection.family().address_len(), libc::IFNAMSIZ);
    let rest = &ip[4 * (address + name)..];
    let protocol = i32::from(u16::from_ne_bytes([rest[0], rest[1]]));
    let (only_fragments, is_goto, inverted) = match connection.family() {
        Family::V4 => (rest[2] & 1 != 0, rest[2] & 2 != 0, rest[3]),
        Family::V6 => (false, rest[3] & 4 != 0, rest[4]),
    };
    // Each condition comes with the bit that inverts it.
    let conditions = [
        (masked(Bits::name_of(Some(connection.from)), 4 * address, name), 0x01),
        (masked(Bits::name_of(connection.outgoing_link()), 4 * address + name, name), 0x02),
        (masked(connection.source_address(), 0, address), 0x08),
        (masked(Bits::default(), address, address), 0x10),
        (Truth::from(!only_fragments), 0x20),
        (Truth::from(protocol == 0 || protocol == libc::IPPROTO_TCP), 0x40),
    ];
    let conditions = conditions.map(|(truth, bit)| truth.inverted_if(inverted & bit != 0));
    (conditions.into_iter().fold(Truth::Yes, Truth::min), is_goto)
}
