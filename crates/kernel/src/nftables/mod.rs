//! The table `inet cni_shim`, over netlink. `docs/hostports.md` lists its sets.
//!
//! Chains and rules are the same for every pod. All that belongs to an attachment is elements of
//! hash sets, each with its [`Owner`] as the comment.

mod chain;
pub mod conntrack;
mod expression;
mod layout;
mod mapping;
mod message;
mod netfilter;
pub mod node_addresses;
mod owner;
mod rule;
mod ruleset;
mod set;
mod summary;
mod support;
mod transaction;
mod turn;
mod watch;

pub use chain::Chain;
pub(crate) use expression::Expression;
pub use layout::{Layout, POD_SUBNETS, Peers, SNAT_SOURCES};
pub use mapping::{DISPLACED, HOSTPORTS, Mapping, Protocol};
pub use message::{Family, from_octets, octets};
pub use netfilter::Netfilter;
pub use owner::Owner;
pub use rule::{End, Field, Prefix, Rule};
pub use ruleset::{Ruleset, TableFamily};
pub use set::{Column, Element, Set, Shape};
pub use summary::Summary;
pub use support::{Feature, lack_of};
pub use transaction::Transaction;

use message::Attributes;

pub const TABLE: &str = "cni_shim";

/// The start of any message about the table or something in it: its name is always attribute 1.
fn in_table() -> Attributes {
    Attributes::new().text(1, TABLE)
}
