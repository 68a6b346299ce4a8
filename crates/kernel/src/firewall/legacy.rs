//! The filter table of iptables-legacy. A chain is known by the offset of its first rule.

use super::connection::Bits;
use super::{Action, Connection, Rule, Truth, Walk, iptables_target};
use crate::iptables::{LegacyTable, extensions};
use crate::nftables::Family;

/// Where `struct ipt_ip` has its flags. The bits that invert its conditions follow them.
const FLAGS_OFFSET: usize = 82;

const VERDICT_DROP: i32 = -libc::NF_DROP - 1;
const VERDICT_RETURN: i32 = -libc::NF_REPEAT - 1;

pub fn rejecting_chain(connection: &Connection) -> Option<String> {
    let table = LegacyTable::read(Family::V4, "filter").ok()??;
    let (_, name) = connection.hook();
    // A built-in chain's policy is its last rule. After an explicit RETURN it counts as accepting.
    let rejects =
        Walk::rejects(table.start_of(name)?, false, |start| chain(&table, *start, connection));
    rejects.then(|| format!("chain {name} of iptables-legacy"))
}

/// The rules from `start` up to the first that always decides. Every chain ends with such a rule.
fn chain(table: &LegacyTable, start: usize, connection: &Connection) -> Option<Vec<Rule<usize>>> {
    const GOTO: u8 = 2;
    let mut rules = Vec::new();
    for (next, entry) in table.entries_from(start) {
        let ip = entry.header.first_chunk()?;
        let matches = extensions(entry.matches)
            .map(|(name, _, settings)| connection.iptables_match(&name, settings));
        let applies = matches.fold(basic_conditions(ip, connection), Truth::min);
        let (target, _, settings) = extensions(entry.target).next()?;
        let action = match target.as_str() {
            "" => match i32::from_ne_bytes(*settings.first_chunk()?) {
                VERDICT_DROP => Some(Action::Reject),
                VERDICT_RETURN => Some(Action::Return),
                ..0 => Some(Action::Pass),
                // A rule with no target only counts packets, and leads to the next rule.
                offset if offset as usize == next => None,
                offset if ip[FLAGS_OFFSET] & GOTO != 0 => Some(Action::Goto(offset as usize)),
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
