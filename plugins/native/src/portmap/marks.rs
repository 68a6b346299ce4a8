//! The mark on the first packet of a connection that will be masqueraded.
//!
//! The native rules do not need it. Upstream's portmap sets it, and firewalls accept by it, as
//! kube-proxy does where the policy of FORWARD is DROP.

use std::collections::BTreeSet;

use crate::kernel::iptables::LegacyTable;
use crate::kernel::netlink::Result;
use crate::nftables::End::Destination;
use crate::nftables::{
    Chain, Column, Element, Family, Field, Owner, Peers, Rule, Ruleset, Shape, TableFamily,
    Transaction, octets,
};

/// Upstream's default. Nearly every pod has it, and so needs no element.
pub const DEFAULT: u32 = 1 << 13;
/// kube-proxy's chain, and the mark that it sets unless it is told otherwise.
pub const KUBE_CHAIN: &str = "KUBE-MARK-MASQ";
pub const KUBE: u32 = 1 << 14;

pub const CHAIN: Chain = Chain { name: "hostport_mark", hook: None };
/// The address and the mark of each pod that has another.
const MARKS: Shape =
    Shape { name: "snat_marks", key: &[Column::Address, Column::Number], value: &[] };

/// Gives `mark` to the pods of `snat`, and restores whatever is missing of the chain.
pub fn add(transaction: &mut Transaction, owner: &Owner, snat: &[Peers], mark: u32) -> Result<()> {
    let pods = BTreeSet::from_iter(snat.iter().map(|peers| peers.pod).filter(|_| mark != DEFAULT));
    let mut marks = BTreeSet::from_iter(pods.iter().map(|pod| (Family::of(*pod), mark)));
    if !transaction.has_rules(&rules(&marks))? {
        for family in Family::BOTH {
            let held = transaction.list(MARKS.of(family))?;
            let held = held.iter().filter_map(|element| element.key.last_chunk());
            marks.extend(held.map(|mark| (family, u32::from_ne_bytes(*mark))));
        }
        let sets = Family::BOTH.map(|family| MARKS.of(family));
        transaction.replace_rules(&sets, &[CHAIN], &rules(&marks));
    }
    pods.into_iter().try_for_each(|pod| {
        let key = [octets(pod), mark.to_ne_bytes().into()].concat();
        let element = Element { key, value: vec![], owner: owner.clone() };
        transaction.put(MARKS.of(Family::of(pod)), &element)
    })
}

pub fn remove(transaction: &mut Transaction, gone: impl Fn(&Owner) -> bool) -> Result<()> {
    let mut sets = Family::BOTH.into_iter().map(|family| MARKS.of(family));
    sets.try_for_each(|set| transaction.remove_owned(set, &gone))
}

/// The mark that kube-proxy's chain sets on this node, if that can be read and is not [`KUBE`].
pub fn unusual_kube_mark() -> Option<u32> {
    let ruleset = Ruleset::open().ok()?;
    let mut rules = Vec::new();
    for (family, of_table) in [(Family::V4, TableFamily::Ip), (Family::V6, TableFamily::Ip6)] {
        rules.extend(ruleset.summaries(of_table, "nat", KUBE_CHAIN).unwrap_or_default());
        let legacy = LegacyTable::read(family, "nat").ok().flatten();
        rules.extend(legacy.iter().flat_map(|table| table.summaries(KUBE_CHAIN)));
    }
    rules.iter().filter_map(|rule| rule.mark).find(|mark| *mark != KUBE)
}

fn rules(marks: &BTreeSet<(Family, u32)>) -> Vec<Rule> {
    let special = |&(family, mark): &(Family, u32)| {
        let key = [Field::Address(Destination, family), Field::Mark(mark)];
        let rule = Rule::new(&CHAIN, format!("{family} pods with {mark:#x}")).family(family);
        rule.within(&key, MARKS.of(family)).mark(mark).accept()
    };
    marks.iter().map(special).chain([Rule::new(&CHAIN, "other pods").mark(DEFAULT)]).collect()
}
