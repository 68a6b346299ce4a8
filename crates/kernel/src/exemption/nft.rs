//! The nat table of iptables-nft.

use super::{AddressTest, Rule, Verdict};
use crate::Result;
use crate::netlink::{attribute, text};
use crate::nftables::{Expression, Family, Ruleset, TableFamily};

pub fn rules(ruleset: &Ruleset, family: Family, chain: &str) -> Result<Vec<Rule>> {
    let of_table = if family == Family::V4 { TableFamily::Ip } else { TableFamily::Ip6 };
    Ok(ruleset.rules(of_table, "nat", chain)?.iter().map(|it| rule(it, family)).collect())
}

/// A test of an address loads its first bytes, may mask them, and compares them.
fn rule(attributes: &[u8], family: Family) -> Rule {
    let (source_at, destination_at) = if family == Family::V4 { (12, 16) } else { (8, 24) };
    let (mut rule, mut loaded) = (Rule::default(), None);
    for expression in Expression::all_in(attributes) {
        loaded = match (expression.name.as_str(), loaded) {
            ("payload", _) if expression.number(2) == Some(libc::NFT_PAYLOAD_NETWORK_HEADER) => {
                expression.number(3).map(|offset| (offset, None))
            }
            ("bitwise", Some((offset, None))) => expression.value(4).map(|it| (offset, Some(it))),
            ("cmp", Some((offset, mask))) => {
                if offset == source_at {
                    rule.source = address_test(&expression, mask, family);
                } else if offset == destination_at {
                    rule.destination = address_test(&expression, mask, family);
                }
                None
            }
            ("immediate", _) => {
                rule.verdict = verdict(&expression).unwrap_or_default();
                None
            }
            _ => None,
        };
    }
    rule
}

fn address_test(cmp: &Expression, mask: Option<&[u8]>, family: Family) -> Option<AddressTest> {
    let is_inverted = match cmp.number(2)? {
        libc::NFT_CMP_EQ => false,
        libc::NFT_CMP_NEQ => true,
        _ => return None,
    };
    let mut address = cmp.value(3)?.to_vec();
    let mut mask = mask.map_or_else(|| vec![u8::MAX; address.len()], <[u8]>::to_vec);
    address.resize(family.address_len(), 0);
    mask.resize(family.address_len(), 0);
    AddressTest::new(&address, &mask, is_inverted)
}

fn verdict(immediate: &Expression) -> Option<Verdict> {
    const NFTA_IMMEDIATE_DATA: u16 = 2;
    const NFTA_DATA_VERDICT: u16 = 2;
    let verdict = attribute(attribute(immediate.data, NFTA_IMMEDIATE_DATA)?, NFTA_DATA_VERDICT)?;
    let chain = || attribute(verdict, 2).map(text);
    match i32::from_be_bytes(*attribute(verdict, 1)?.first_chunk()?) {
        libc::NF_ACCEPT => Some(Verdict::Accept),
        libc::NFT_RETURN => Some(Verdict::Return),
        libc::NFT_JUMP => chain().map(Verdict::Jump),
        libc::NFT_GOTO => chain().map(Verdict::Goto),
        _ => None,
    }
}
