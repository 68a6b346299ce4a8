//! Whose an element is.

use std::collections::BTreeSet;
use std::fmt;

use sha2::{Digest, Sha256};

// With the spaces between them these stay within the 128 bytes that `nft` reads back.
const NETWORK_LEN: usize = 36;
const CONTAINER_LEN: usize = 64;
const IFNAME_LEN: usize = 24;
const HASH_LEN: usize = 16;

/// An attachment, as the comment on its elements names it: `NETWORK CONTAINER IFNAME`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner(pub(super) String);

impl Owner {
    pub fn new(network: &str, container_id: &str, ifname: &str) -> Self {
        let network = word(network, NETWORK_LEN);
        Self([network, word(container_id, CONTAINER_LEN), word(ifname, IFNAME_LEN)].join(" "))
    }

    /// The test that GC applies: an owner on `network` that is none of the `valid` container IDs
    /// and interface names.
    pub fn stale<'a>(
        network: &str,
        valid: impl Iterator<Item = (&'a str, &'a str)>,
    ) -> impl Fn(&Self) -> bool {
        let valid: BTreeSet<Self> =
            valid.map(|(id, ifname)| Self::new(network, id, ifname)).collect();
        let network = word(network, NETWORK_LEN);
        move |owner| owner.word(0) == Some(&network) && !valid.contains(owner)
    }

    pub fn same_network(&self, other: &Self) -> bool {
        self.word(0) == other.word(0)
    }

    pub fn same_container(&self, other: &Self) -> bool {
        self.word(1) == other.word(1)
    }

    /// The container's ID. A long or odd one is cut short, and ends in `~` and a hash.
    pub fn container(&self) -> Option<&str> {
        self.word(1)
    }

    /// The network, the container and the interface, each cut short as [`Self::container`] is.
    pub fn words(&self) -> Option<[&str; 3]> {
        Some([self.word(0)?, self.word(1)?, self.word(2)?])
    }

    fn word(&self, index: usize) -> Option<&str> {
        self.0.split(' ').nth(index)
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}

/// `name` itself if it is short and plain; otherwise its plain start, `~` and its hash.
///
/// `nft` has no escapes, so a quote in a comment would be syntax when a saved ruleset is loaded.
fn word(name: &str, limit: usize) -> String {
    let plain = |c: &char| c.is_ascii_alphanumeric() || "_.-".contains(*c);
    if name.len() <= limit && name.chars().all(|c| plain(&c)) {
        return name.to_owned();
    }
    let start: String = name.chars().take_while(plain).take(limit - HASH_LEN - 1).collect();
    format!("{start}~{:.HASH_LEN$}", format!("{:x}", Sha256::digest(name)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_pod_is_named_in_full() {
        let id = "0123456789abcdef".repeat(4);
        assert_eq!(Owner::new("cbr0", &id, "eth0").0, format!("cbr0 {id} eth0"));
    }

    proptest! {
        #[test]
        fn any_names_make_three_short_safe_words(names in [".{1,90}", "[a-z]{1,300}", ".{1,15}"]) {
            let Owner(comment) = Owner::new(&names[0], &names[1], &names[2]);
            prop_assert!(comment.len() < 128);
            prop_assert_eq!(comment.split(' ').count(), 3);
            prop_assert!(comment.chars().all(|c| c.is_ascii_alphanumeric() || "_.-~ ".contains(c)));
        }

        #[test]
        fn names_that_differ_only_at_the_end_stay_apart(start in "[a-z\"]{0,100}") {
            let (a, b) = (format!("{start}a"), format!("{start}b"));
            prop_assert_ne!(word(&a, IFNAME_LEN), word(&b, IFNAME_LEN));
        }
    }
}
