//! The nat table of iptables-legacy.

use super::{AddressTest, Rule, Verdict};
use crate::iptables::{Entry, LegacyTable, extensions};
use crate::nftables::Family;

const VERDICT_ACCEPT: i32 = -libc::NF_ACCEPT - 1;
const VERDICT_RETURN: i32 = -libc::NF_REPEAT - 1;
const INVERTS_SOURCE: u8 = 0x08;
const INVERTS_DESTINATION: u8 = 0x10;

pub fn rules(table: &LegacyTable, family: Family, chain: &str) -> Vec<Rule> {
    table.rules(chain).iter().map(|entry| rule(table, family, entry).unwrap_or_default()).collect()
}

/// `struct ipt_ip` and `struct ip6t_ip6` start with the source, the destination and their masks.
fn rule(table: &LegacyTable, family: Family, entry: &Entry) -> Option<Rule> {
    let (flags_at, goto_flag) = if family == Family::V4 { (82, 2) } else { (131, 4) };
    let [flags, inverted] = *entry.header.get(flags_at..)?.first_chunk()?;
    let field = |index| entry.header.chunks(family.address_len()).nth(index);
    let test = |index, bit| AddressTest::new(field(index)?, field(index + 2)?, inverted & bit != 0);

    // The standard target has no name. It holds a verdict, or the offset to jump to.
    let (_, _, settings) = extensions(entry.target).find(|(name, ..)| name.is_empty())?;
    let verdict = match i32::from_ne_bytes(*settings.first_chunk()?) {
        VERDICT_ACCEPT => Verdict::Accept,
        VERDICT_RETURN => Verdict::Return,
        offset => {
            let target = table.chain_at(offset.try_into().ok()?)?.to_owned();
            if flags & goto_flag == 0 { Verdict::Jump(target) } else { Verdict::Goto(target) }
        }
    };
    Some(Rule {
        source: test(0, INVERTS_SOURCE),
        destination: test(1, INVERTS_DESTINATION),
        verdict,
    })
}
