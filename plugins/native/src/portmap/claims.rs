//! Who gets a port: the newest attachment that asked for it and has not been deleted.
//!
//! The newest wins because an older claim usually belongs to a dead pod whose DEL is late. That
//! claim is displaced, not dropped, and returns if the newer pod leaves first.

use std::collections::BTreeMap;

use crate::kernel::netlink::Result;
use crate::nftables::{DISPLACED, Element, Family, HOSTPORTS, Mapping, Owner, Transaction};

pub fn claim(transaction: &mut Transaction, owner: &Owner, mappings: &[Mapping]) -> Result<()> {
    for family in Family::BOTH {
        let (hostports, displaced) = (HOSTPORTS.of(family), DISPLACED.of(family));
        let mut contests = Vec::new();
        for mapping in mappings.iter().filter(|mapping| mapping.family() == family) {
            let new = mapping.element(owner);
            match transaction.get(hostports, &new.key)? {
                None => transaction.insert(hostports, &new),
                Some(holder) if holder == new => {}
                Some(holder) => contests.push((new, holder)),
            }
        }
        if contests.is_empty() {
            continue;
        }
        let mut queues = queues(transaction, family)?;
        for (new, holder) in contests {
            // A claim to the same pod address is certainly dead: the address has been reused.
            let pod = |claim: &Element| claim.value.get(..family.address_len()).map(<[u8]>::to_vec);
            let superseded = |claim: &Element| claim.owner == *owner || pod(claim) == pod(&new);
            let queue = queues.remove(&new.key).unwrap_or_default();
            for waiting in queue.iter().filter(|waiting| superseded(&waiting.claim)) {
                transaction.remove(displaced, &waiting.element().key);
            }
            let rank = queue.last().map_or(0, |newest| newest.rank.saturating_add(1));
            // A pod's second network does not take the port from its first.
            if !superseded(&holder) && holder.owner.same_container(owner) {
                transaction.insert(displaced, &Waiting { claim: new, rank }.element());
                continue;
            }
            transaction.remove(hostports, &new.key);
            transaction.insert(hostports, &new);
            if !superseded(&holder) {
                transaction.insert(displaced, &Waiting { claim: holder, rank }.element());
            }
        }
    }
    Ok(())
}

/// Says which of `mappings` is not in force.
pub fn fault(
    transaction: &Transaction,
    owner: &Owner,
    mappings: &[Mapping],
) -> Result<Option<String>> {
    for mapping in mappings {
        let wanted = mapping.element(owner);
        let fault = match transaction.get(HOSTPORTS.of(mapping.family()), &wanted.key)? {
            Some(holder) if holder == wanted => continue,
            Some(holder) if holder.owner == *owner => "leads elsewhere".to_owned(),
            Some(holder) if holder.owner.same_container(owner) => continue,
            Some(holder) => format!("has been taken over by {}", holder.owner),
            None => "is missing".to_owned(),
        };
        return Ok(Some(format!("the mapping of {mapping} {fault}")));
    }
    Ok(None)
}

/// Removes the claims of every owner that is `gone`, and returns their mappings.
pub fn release(
    transaction: &mut Transaction,
    gone: impl Fn(&Owner) -> bool,
) -> Result<Vec<Mapping>> {
    let mut released = Vec::new();
    for family in Family::BOTH {
        let (hostports, displaced) = (HOSTPORTS.of(family), DISPLACED.of(family));
        let queues = queues(transaction, family)?;
        for waiting in queues.values().flatten().filter(|waiting| gone(&waiting.claim.owner)) {
            transaction.remove(displaced, &waiting.element().key);
            released.extend(Mapping::from_element(&waiting.claim, family));
        }
        for holder in transaction.list(hostports)?.iter().filter(|holder| gone(&holder.owner)) {
            transaction.remove(hostports, &holder.key);
            released.extend(Mapping::from_element(holder, family));
            let mut queue = queues.get(&holder.key).into_iter().flatten();
            if let Some(heir) = queue.rfind(|waiting| !gone(&waiting.claim.owner)) {
                transaction.remove(displaced, &heir.element().key);
                transaction.insert(hostports, &heir.claim);
            }
        }
    }
    Ok(released)
}

/// A displaced claim. Of those to one port, the highest rank is the next to get it.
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
