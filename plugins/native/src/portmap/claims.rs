//! Who gets a port: the oldest live pod that asked for it, or else the newest that did.
//!
//! A dead pod's DEL can be late, and its claim must not keep the port from a live one. A claim that
//! does not have the port waits for it, so a pod that was wrongly taken for dead loses nothing.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use crate::kernel::netlink::Result;
use crate::kernel::{self, rtnl::Rtnl};
use crate::nftables::{
    DISPLACED, Element, Family, HOSTPORTS, Mapping, Owner, Transaction, from_octets,
};

pub fn claim(transaction: &mut Transaction, owner: &Owner, mappings: &[Mapping]) -> Result<()> {
    for family in Family::BOTH {
        let (hostports, is_live) = (HOSTPORTS.of(family), liveness(family));
        let (mut asked, mut contests) = (BTreeSet::new(), Vec::new());
        for mapping in mappings.iter().filter(|mapping| mapping.family() == family) {
            let new = mapping.element(owner);
            asked.insert(new.key.clone());
            let holder = transaction.get(hostports, &new.key)?;
            if holder.as_ref() == Some(&new) {
                continue;
            }
            // A pod's second network does not take the port from its first.
            let prevails = |older: &Element| {
                !supersedes(&new, older, family)
                    && (older.owner.same_container(owner) || is_live(older))
            };
            // An older claim to the port on every address covers this address too.
            let wider = on_every_address(&new.key, family);
            let must_wait = holder.as_ref().is_some_and(prevails)
                || wider != new.key
                    && (asked.contains(&wider)
                        || transaction.get(hostports, &wider)?.as_ref().is_some_and(prevails));
            if holder.is_none() && !must_wait {
                transaction.insert(hostports, &new);
            } else {
                contests.push((new, holder.filter(|_| !must_wait)));
            }
        }
        if !contests.is_empty() {
            settle(transaction, family, contests)?;
        }
    }
    Ok(())
}

/// Each contest is a new claim, and the holder that it displaces. With no holder, the claim waits.
fn settle(
    transaction: &mut Transaction,
    family: Family,
    contests: Vec<(Element, Option<Element>)>,
) -> Result<()> {
    let (hostports, displaced) = (HOSTPORTS.of(family), DISPLACED.of(family));
    let mut queues = queues(transaction, family)?;
    for (new, holder) in contests {
        let queue = queues.remove(&new.key).unwrap_or_default();
        if holder.is_none() && queue.iter().any(|waiting| waiting.claim == new) {
            continue;
        }
        for waiting in queue.iter().filter(|waiting| supersedes(&new, &waiting.claim, family)) {
            transaction.remove(displaced, &waiting.element().key);
        }
        let loser = match holder {
            Some(holder) => {
                transaction.remove(hostports, &new.key);
                transaction.insert(hostports, &new);
                Some(holder).filter(|holder| !supersedes(&new, holder, family))
            }
            None => Some(new),
        };
        if let Some(claim) = loser {
            let rank = queue.last().map_or(0, |newest| newest.rank.saturating_add(1));
            transaction.insert(displaced, &Waiting { claim, rank }.element());
        }
    }
    Ok(())
}

/// Removes the claims of every owner that is `gone`, and returns their mappings.
pub fn release(
    transaction: &mut Transaction,
    gone: impl Fn(&Owner) -> bool,
) -> Result<Vec<Mapping>> {
    let mut released = Vec::new();
    for family in Family::BOTH {
        let (hostports, displaced) = (HOSTPORTS.of(family), DISPLACED.of(family));
        let (mut freed, mut kept) = (BTreeSet::new(), BTreeSet::new());
        for holder in transaction.list(hostports)? {
            if gone(&holder.owner) {
                transaction.remove(hostports, &holder.key);
                released.extend(Mapping::from_element(&holder, family));
                freed.insert(holder.key);
            } else {
                kept.insert(holder.key);
            }
        }
        let is_live = liveness(family);
        for (key, queue) in queues(transaction, family)? {
            let (leaving, staying): (Vec<_>, Vec<_>) =
                queue.into_iter().partition(|waiting| gone(&waiting.claim.owner));
            for waiting in leaving {
                transaction.remove(displaced, &waiting.element().key);
                released.extend(Mapping::from_element(&waiting.claim, family));
            }
            let has_come_free = freed.contains(&key)
                || freed.contains(&on_every_address(&key, family)) && !kept.contains(&key);
            let oldest_live = || staying.iter().find(|waiting| is_live(&waiting.claim));
            if has_come_free && let Some(heir) = oldest_live().or(staying.last()) {
                transaction.remove(displaced, &heir.element().key);
                transaction.insert(hostports, &heir.claim);
            }
        }
    }
    Ok(released)
}

/// The owners of the claims that lead to any of `addresses`.
pub fn leading_to(transaction: &Transaction, addresses: &[IpAddr]) -> Result<BTreeSet<Owner>> {
    let mut owners = BTreeSet::new();
    for family in BTreeSet::from_iter(addresses.iter().copied().map(Family::of)) {
        for shape in [HOSTPORTS, DISPLACED] {
            let leads_there =
                |it: &Element| pod(it, family).is_some_and(|it| addresses.contains(&it));
            let claims = transaction.list(shape.of(family))?.into_iter();
            owners.extend(claims.filter(leads_there).map(|claim| claim.owner));
        }
    }
    Ok(owners)
}

/// An older claim to the same pod address is certainly dead: the address has been reused.
fn supersedes(new: &Element, older: &Element, family: Family) -> bool {
    older.owner == new.owner || pod(older, family) == pod(new, family)
}

fn pod(claim: &Element, family: Family) -> Option<IpAddr> {
    from_octets(claim.value.get(..family.address_len())?)
}

fn on_every_address(key: &[u8], family: Family) -> Vec<u8> {
    let mut key = key.to_vec();
    key.iter_mut().take(family.address_len()).for_each(|byte| *byte = 0);
    key
}

/// The test of whether a claim's pod still has its address. The first use looks into every pod, and
/// if that fails, all count as live.
fn liveness(family: Family) -> impl Fn(&Element) -> bool {
    let in_use = LazyCell::new(addresses_in_pods);
    move |claim| match &*in_use {
        Ok(in_use) => pod(claim, family).is_some_and(|address| in_use.contains(&address)),
        Err(_) => true,
    }
}

fn addresses_in_pods() -> kernel::Result<BTreeSet<IpAddr>> {
    let (host, mut in_use) = (Rtnl::open()?, BTreeSet::new());
    for netns in BTreeSet::from_iter(host.every_link()?.iter().filter_map(|link| link.peer_netns)) {
        in_use.extend(host.addresses_behind(netns)?.iter().flatten().map(|it| it.cidr.ip()));
    }
    Ok(in_use)
}

/// A claim that waits. Of those to one port, the lowest rank has waited longest.
struct Waiting {
    claim: Element,
    rank: u32,
}

impl Waiting {
    fn element(&self) -> Element {
        let key = [self.claim.key.as_slice(), &self.rank.to_ne_bytes()].concat();
        Element { key, ..self.claim.clone() }
    }
}

/// The displaced claims to each port, by rising rank. Nearly always there are none.
fn queues(transaction: &Transaction, family: Family) -> Result<BTreeMap<Vec<u8>, Vec<Waiting>>> {
    let mut queues = BTreeMap::<_, Vec<_>>::new();
    for element in transaction.list(DISPLACED.of(family))? {
        let Some((key, rank)) = element.key.split_last_chunk() else { continue };
        let (key, rank) = (key.to_vec(), u32::from_ne_bytes(*rank));
        let claim = Element { key: key.clone(), ..element };
        queues.entry(key).or_default().push(Waiting { claim, rank });
    }
    queues.values_mut().for_each(|queue| queue.sort_by_key(|waiting| waiting.rank));
    Ok(queues)
}
