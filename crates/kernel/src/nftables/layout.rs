//! One plugin's part of the table: its chains, sets and rules, and the subnets of its pods.
//!
//! Both portmap and masquerade ask whether a packet's other end is in a subnet that goes with the
//! pod. An interval set could answer, but the kernel copies one whole for each change. So a hash set
//! holds `first . last . pod`, and a rule for each prefix length in use computes that key.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnetwork::IpNetwork;

use super::{
    Chain, Column, Element, Family, Owner, Prefix, Rule, Set, Shape, TABLE, Transaction, octets,
};
use crate::netlink::Result;

/// A pod's address, and a subnet whose traffic with it is special.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Peers {
    pub pod: IpAddr,
    pub subnet: IpNetwork,
}

impl Peers {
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
    /// The name of the sets of [`Peers`].
    pub peers: &'static str,
    pub fixed_rules: fn() -> Vec<Rule>,
    /// The rule for the peers in a set that have one prefix length. These follow the fixed rules.
    pub peers_rule: fn(Set, Prefix) -> Rule,
}

impl Layout {
    /// Restores whatever is missing of the chains, the sets, and the rules that `peers` need. It
    /// keeps the elements, so that other pods lose nothing.
    ///
    /// `node_rules` follow the fixed rules. They change with the node, so an outdated one is removed.
    pub fn repair(
        &self,
        transaction: &mut Transaction,
        node_rules: &[Rule],
        peers: &[Peers],
    ) -> Result<()> {
        let mut prefixes = prefixes(peers);
        let rules = self.rules(node_rules, &prefixes);
        let wanted = BTreeSet::from_iter(rules.iter().map(|rule| &rule.name));
        let present = transaction.rule_names()?;
        let present = BTreeSet::from_iter(&present);
        let follows_node = |chain: &str| node_rules.iter().any(|rule| rule.name.0 == chain);
        if wanted.is_subset(&present)
            && !present.difference(&wanted).any(|(chain, _)| follows_node(chain))
        {
            return Ok(());
        }
        let mut sets = Vec::new();
        for family in Family::BOTH {
            let set = self.peers_set(family);
            prefixes.extend(transaction.list(set)?.iter().map(|held| prefix_in(&held.key, family)));
            sets.extend(self.maps.iter().map(|shape| shape.of(family)).chain([set]));
        }
        transaction.replace_rules(&sets, self.chains, &self.rules(node_rules, &prefixes));
        Ok(())
    }

    /// Adds `peers`, after [`Self::repair`].
    pub fn add(&self, transaction: &mut Transaction, owner: &Owner, peers: &[Peers]) -> Result<()> {
        for peers in BTreeSet::from_iter(peers) {
            let (set, element) = (self.peers_set(Family::of(peers.pod)), peers.element(owner));
            match transaction.get(set, &element.key)? {
                Some(present) if present == element => continue,
                // The address has been reused before its last holder's DEL.
                Some(_) => transaction.remove(set, &element.key),
                None => {}
            }
            transaction.insert(set, &element);
        }
        Ok(())
    }

    /// Says what is missing of `peers` and their rules. The node's rules do not count: a pod is not
    /// at fault if the node has changed, or if the last release has written the chains since.
    pub fn fault(
        &self,
        transaction: &Transaction,
        owner: &Owner,
        peers: &[Peers],
    ) -> Result<Option<String>> {
        if let Some(fault) = transaction.missing_rule(&self.rules(&[], &prefixes(peers)))? {
            return Ok(Some(fault));
        }
        for peers in peers {
            let (set, element) = (self.peers_set(Family::of(peers.pod)), peers.element(owner));
            if transaction.get(set, &element.key)? != Some(element) {
                let (set, pod) = (set.name(), peers.pod);
                return Ok(Some(format!(
                    "set {set} of table inet {TABLE} lacks {pod} for {owner}"
                )));
            }
        }
        Ok(None)
    }

    /// Removes the peers of every owner that is `gone`.
    pub fn remove(
        &self,
        transaction: &mut Transaction,
        gone: impl Fn(&Owner) -> bool,
    ) -> Result<()> {
        for set in Family::BOTH.map(|family| self.peers_set(family)) {
            for element in transaction.list(set)?.iter().filter(|element| gone(&element.owner)) {
                transaction.remove(set, &element.key);
            }
        }
        Ok(())
    }

    fn rules(&self, node_rules: &[Rule], prefixes: &BTreeSet<Prefix>) -> Vec<Rule> {
        let for_prefix =
            |prefix: &Prefix| (self.peers_rule)(self.peers_set(prefix.family), *prefix);
        let rules = (self.fixed_rules)().into_iter().chain(node_rules.iter().cloned());
        rules.chain(prefixes.iter().map(for_prefix)).collect()
    }

    fn peers_set(&self, family: Family) -> Set {
        Shape { name: self.peers, key: &[Column::Address; 3], value: &[] }.of(family)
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
