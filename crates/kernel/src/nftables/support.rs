//! Finding out which parts of nftables the kernel has, by a batch that is never committed.

use netlink_packet_core::NLM_F_CREATE;

use super::message::{Attributes, Message};
use super::{Chain, Rule, in_table};
use crate::Error;
use crate::netlink::{self, Batch, Socket};

/// A part of the kernel that a distribution can leave out, or an administrator can block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    Tables,
    NatChains,
    Fib,
    Conntrack,
    ConntrackLabels,
    Dnat,
    Masquerade,
}

const CHAIN: Chain = Chain { name: "probe", hook: None };
const NAT_CHAIN: Chain = Chain::hooked("probe_nat", "nat", libc::NF_INET_POST_ROUTING, 0);

impl Feature {
    /// Its module, or its option if it has no module of its own.
    fn name(self) -> &'static str {
        match self {
            Self::Tables => "nf_tables",
            Self::NatChains => "nft_chain_nat",
            Self::Fib => "nft_fib_inet",
            Self::Conntrack => "nft_ct",
            Self::ConntrackLabels => "CONFIG_NF_CONNTRACK_LABELS",
            Self::Dnat => "nft_nat",
            Self::Masquerade => "nft_masq",
        }
    }

    fn is_part_of(self, other: Self) -> bool {
        other == Self::Tables || (self, other) == (Self::ConntrackLabels, Self::Conntrack)
    }

    /// A message that the kernel refuses if it lacks the feature.
    fn probe(self) -> Message {
        let rule = Rule::new(&CHAIN, "");
        match self {
            Self::Tables => CHAIN.declaration(),
            Self::NatChains => NAT_CHAIN.declaration(),
            Self::Fib => rule.foreign_destination().declaration(),
            Self::Conntrack => rule.redirected().declaration(),
            Self::ConntrackLabels => rule.labelled(0).declaration(),
            Self::Dnat => rule.dnat_to_itself().declaration(),
            Self::Masquerade => rule.masquerade().declaration(),
        }
    }
}

/// An error that names those of `features` that the kernel lacks. `None` if it has them all, or if
/// the caller may not ask. The kernel loads the modules that it needs, and nothing else changes.
///
/// A feature must come after those that it is part of.
pub fn lack_of(features: &[Feature]) -> Option<Error> {
    let (mut lacking, mut untried) = (Vec::new(), features.to_vec());
    while let Some(index) = first_lacking(&untried) {
        let feature = untried[index];
        lacking.push(feature);
        untried.drain(..=index);
        untried.retain(|other| !other.is_part_of(feature));
    }
    let names = Vec::from_iter(lacking.iter().map(|feature| feature.name()));
    let first = names.first()?;
    Some(Error::new(format!("the kernel lacks {}", names.join(", "))).details(format!(
        "`modprobe {first}` shows whether it, or a module that it needs, is missing or blocked; \
         upstream's plugins can do without nftables"
    )))
}

fn first_lacking(features: &[Feature]) -> Option<usize> {
    const MESSAGES_BEFORE_PROBES: usize = 3;
    features.first()?;
    let lack = [libc::ENOENT, libc::EOPNOTSUPP, libc::EAFNOSUPPORT, libc::EPROTONOSUPPORT];
    let error = try_out(features).err().filter(|error| lack.contains(&error.errno))?;
    // A failure before the probes is that of `Feature::Tables`, which comes first.
    let index = error.message.unwrap_or(0).saturating_sub(MESSAGES_BEFORE_PROBES);
    (index < features.len()).then_some(index)
}

/// The kernel checks a batch that has no end, and then discards it.
fn try_out(features: &[Feature]) -> netlink::Result<()> {
    let mut batch = Batch::of(&Message::bracket(libc::NFNL_MSG_BATCH_BEGIN, Attributes::new()), 0);
    let table = Message::nftables(libc::NFT_MSG_NEWTABLE, in_table());
    let probes = features.iter().map(|feature| feature.probe());
    for message in [table, CHAIN.declaration()].into_iter().chain(probes) {
        batch.push(&message, NLM_F_CREATE);
    }
    Socket::open(libc::NETLINK_NETFILTER)?.exchange(&batch, &mut |_| {})
}
