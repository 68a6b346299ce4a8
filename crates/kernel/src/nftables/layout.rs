//! One plugin's part of the table: its chains, sets and rules, and the subnets of its pods.
//!
//! Both portmap and masquerade ask whether a packet's other end is in a subnet that goes with the
//! pod. An interval set could answer, but the kernel copies one whole for each change. So a hash set
//! holds `first . last . pod`, and a rule for each prefix length in use computes that key.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnetwork::IpNetwork;

use super::{
    Chain, Column, Element, Family, Owner, Prefix, Rule, Set, Shape, Transaction, from_octets,
    octets,
};
use crate::netlink::Result;

/// The [`Peers`] of `ipMasq`: each pod, and its own subnet.
pub const POD_SUBNETS: Shape =
    Shape { name: "pod_subnets", key: &[Column::Address; 3], value: &[] };
/// The [`Peers`] of portmap: each pod, and the clients to masquerade.
pub const SNAT_SOURCES: Shape = Shape { name: "snat_sources", ..POD_SUBNETS };

/// A pod's address, and a subnet whose traffic with it is special.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Peers {
    pub pod: IpAddr,
    pub subnet: IpNetwork,
}

impl Peers {
    /// Reads an element of a set of peers.
    pub fn from_element(element: &Element, family: Family) -> Option<Self> {
        let address = |index| from_octets(element.key.chunks(family.address_len()).nth(index)?);
        let subnet = IpNetwork::new(address(0)?, prefix_in(&element.key, family).length).ok()?;
        Some(Self { pod: address(2)?, subnet })
    }

    fn prefix(self) -> Prefix {
        Prefix { family: Family::of(self.pod), length: self.subnet.prefix() }
    }

    fn element(self, owner: &Owner) -> Element {
        let first = octets(self.subnet.network());
        let last =
            first.iter().zip(self.prefix().masks().1).map(|(net, host)| net | host).collect();
        Element {
            key: [first, last, octets(self.pod)].concat(),
            value: vec![],
            owner: owner.clone(),
        }
    }
}

/// The prefix of the subnet in a key that [`Peers::element`] made.
fn prefix_in(key: &[u8], family: Family) -> Prefix {
    let bounds = key.iter().zip(key.iter().skip(family.address_len())).take(family.address_len());
    let length = bounds.map(|(first, last)| (first ^ last).count_zeros() as u8).sum();
    Prefix { family, length }
}

fn prefixes(peers: &[Peers]) -> BTreeSet<Prefix> {
    peers.iter().map(|peers| peers.prefix()).collect()
}

pub struct Layout {
    pub chains: &'static [Chain],
    pub maps: &'static [Shape],
    /// [`POD_SUBNETS`] or [`SNAT_SOURCES`].
    pub peers: Shape,
    pub fixed_rules: fn() -> Vec<Rule>,
    /// The rules for the peers in a set that have one prefix length. These follow the fixed rules.
    pub peers_rules: fn(Set, Prefix) -> Vec<Rule>,
}

impl Layout {
    /// Adds `peers`, and restores whatever is missing of the chains, the sets and the rules. It keeps
    /// the elements, so that other pods lose nothing.
    pub fn add(&self, transaction: &mut Transaction, owner: &Owner, peers: &[Peers]) -> Result<()> {
        self.repair(transaction, prefixes(peers))?;
        for peers in BTreeSet::from_iter(peers) {
            transaction.put(self.peers.of(Family::of(peers.pod)), &peers.element(owner))?;
        }
        Ok(())
    }

    pub fn owner_of(&self, transaction: &Transaction, peers: Peers) -> Result<Option<Owner>> {
        let key = peers.element(&Owner::default()).key;
        Ok(transaction.get(self.peers.of(Family::of(peers.pod)), &key)?.map(|held| held.owner))
    }

    /// Removes the peers of every owner that is `gone`.
    pub fn remove(
        &self,
        transaction: &mut Transaction,
        gone: impl Fn(&Owner) -> bool,
    ) -> Result<()> {
        let mut sets = Family::BOTH.into_iter().map(|family| self.peers.of(family));
        sets.try_for_each(|set| transaction.remove_owned(set, &gone))
    }

    fn repair(&self, transaction: &mut Transaction, mut prefixes: BTreeSet<Prefix>) -> Result<()> {
        if transaction.has_rules(&self.rules(&prefixes))? {
            return Ok(());
        }
        let mut sets = Vec::new();
        for family in Family::BOTH {
            let set = self.peers.of(family);
            prefixes.extend(transaction.list(set)?.iter().map(|held| prefix_in(&held.key, family)));
            sets.extend(self.maps.iter().map(|shape| shape.of(family)).chain([set]));
        }
        transaction.replace_rules(&sets, self.chains, &self.rules(&prefixes));
        Ok(())
    }

    fn rules(&self, prefixes: &BTreeSet<Prefix>) -> Vec<Rule> {
        let for_prefix =
            |prefix: &Prefix| (self.peers_rules)(self.peers.of(prefix.family), *prefix);
        (self.fixed_rules)().into_iter().chain(prefixes.iter().flat_map(for_prefix)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_gives_its_prefix_back() {
        for (pod, longest) in [("10.42.7.5", 32), ("fd00:42::5", 128)] {
            let pod: IpAddr = pod.parse().unwrap();
            for length in 0..=longest {
                let peers = Peers { pod, subnet: IpNetwork::new(pod, length).unwrap() };
                let key = peers.element(&Owner::default()).key;
                assert_eq!(prefix_in(&key, Family::of(pod)), peers.prefix());
            }
        }
    }
}
