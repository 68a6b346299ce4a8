//! Predicts whether the node's firewall rejects the connections that pods open.
//!
//! The rules are followed for a [`Connection`], of which only some facts are
//! known. A condition on any other fact may or may not hold, and both ways are followed. A chain
//! counts as rejecting only if every way ends in a drop or a reject. No packet is sent.

mod connection;
mod legacy;
mod nft;

use std::collections::HashMap;
use std::hash::Hash;

pub use connection::{Connection, Destination};

use crate::nftables::Ruleset;

/// The first base chain that rejects every such connection. Rules that cannot be read reject
/// nothing.
pub fn rejecting_chain(ruleset: &Ruleset, connection: &Connection) -> Option<String> {
    nft::rejecting_chain(ruleset, connection).or_else(|| legacy::rejecting_chain(connection))
}

/// Whether a condition holds. Of several conditions together, the least value counts.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Truth {
    No,
    Maybe,
    Yes,
}

impl From<bool> for Truth {
    fn from(holds: bool) -> Self {
        if holds { Self::Yes } else { Self::No }
    }
}

impl Truth {
    fn inverted_if(self, invert: bool) -> Self {
        match self {
            Self::No if invert => Self::Yes,
            Self::Yes if invert => Self::No,
            same => same,
        }
    }
}

/// What a rule does. `Chain` identifies a chain within its table.
enum Action<Chain> {
    Reject,
    /// It accepts the packet, or does something whose effect is not known, such as setting a mark.
    Pass,
    Return,
    Jump(Chain),
    Goto(Chain),
}

/// A rule as it applies to one connection.
struct Rule<Chain> {
    applies: Truth,
    action: Action<Chain>,
}

/// The best that can happen to the connection in a chain.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Fate {
    Rejected,
    MayReturn,
    MayPass,
}

/// Follows the chains of one table. `rules` is asked only for those that the connection can reach.
struct Walk<Chain, Rules> {
    rules: Rules,
    fates: HashMap<Chain, Fate>,
}

impl<Chain, Rules> Walk<Chain, Rules>
where
    Chain: Clone + Eq + Hash,
    Rules: Fn(&Chain) -> Option<Vec<Rule<Chain>>>,
{
    fn rejects(base: Chain, drops_by_default: bool, rules: Rules) -> bool {
        match (Self { rules, fates: HashMap::new() }).fate(base) {
            Fate::Rejected => true,
            Fate::MayReturn => drops_by_default,
            Fate::MayPass => false,
        }
    }

    fn fate(&mut self, chain: Chain) -> Fate {
        if let Some(fate) = self.fates.get(&chain) {
            return *fate;
        }
        // Rules that change while they are read can form a loop, which this entry ends.
        self.fates.insert(chain.clone(), Fate::MayPass);
        let fate = (self.rules)(&chain).map_or(Fate::MayPass, |rules| self.follow(rules));
        self.fates.insert(chain, fate);
        fate
    }

    fn follow(&mut self, rules: Vec<Rule<Chain>>) -> Fate {
        let mut best = Fate::Rejected;
        for rule in rules.into_iter().filter(|rule| rule.applies != Truth::No) {
            best = best.max(match rule.action {
                Action::Reject => Fate::Rejected,
                Action::Pass => Fate::MayPass,
                Action::Return => Fate::MayReturn,
                Action::Goto(chain) => self.fate(chain),
                Action::Jump(chain) => match self.fate(chain) {
                    Fate::MayReturn => continue,
                    fate => fate,
                },
            });
            if rule.applies == Truth::Yes || best == Fate::MayPass {
                return best;
            }
        }
        Fate::MayReturn
    }
}

/// A 16-bit field of one of iptables' structs.
fn number(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// The action of an iptables target that is not a plain verdict, if it has an effect.
fn iptables_target<Chain>(name: &str) -> Option<Action<Chain>> {
    match name {
        "REJECT" => Some(Action::Reject),
        "LOG" | "NFLOG" | "TCPMSS" => None,
        _ => Some(Action::Pass),
    }
}
