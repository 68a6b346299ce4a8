//! bridge's `ipMasq`: a pod's traffic to anywhere but its own subnet leaves with the host's address.

use crate::nftables::End::{Destination, Source};
use crate::nftables::Field::{Address, First, Last};
use crate::nftables::{
    Chain, Family, Feature, Hook, Layout, Netfilter, Owner, Peers, Prefix, Rule, Set,
};
use crate::protocol::{Attachment, Call, Error, Outcome, Result, ValidAttachments};
use crate::{helper, support};

/// After iptables' 100, so that an administrator's own SNAT rule wins, as it does with upstream's.
const CHAIN: Chain = Chain {
    name: "pod_masquerade",
    hook: Some(Hook { kind: "nat", point: libc::NF_INET_POST_ROUTING, priority: 101 }),
};

const LAYOUT: Layout =
    Layout { chains: &[CHAIN], maps: &[], peers: "pod_subnets", fixed_rules, peers_rule };

const FEATURES: &[Feature] = &[Feature::Tables, Feature::NatChains, Feature::Masquerade];

fn fixed_rules() -> Vec<Rule> {
    let exempt =
        |family| Rule::new(&CHAIN, format!("{family} multicast")).multicast(family).accept();
    Family::BOTH.map(exempt).into()
}

fn peers_rule(subnets: Set, prefix: Prefix) -> Rule {
    let Prefix { family, length } = prefix;
    let pod_and_subnet_of = |end| [First(end, prefix), Last(end, prefix), Address(Source, family)];
    Rule::new(&CHAIN, format!("{family} pods that leave their /{length}"))
        .family(family)
        .within(&pod_and_subnet_of(Source), subnets)
        .outside(&pod_and_subnet_of(Destination), subnets)
        .masquerade()
}

pub fn refuse_node() -> Result<()> {
    support::require(FEATURES, "ipMasq")
}

/// Masquerades all of the pod's addresses in `outcome`, or none.
pub fn add(call: &Call, attachment: &Attachment, outcome: &Outcome) -> Result<()> {
    let (owner, peers) = (call.owner(attachment), peers(attachment, outcome));
    let added = support::transact(FEATURES, |transaction| {
        LAYOUT.repair(transaction, &[], &peers)?;
        LAYOUT.add(transaction, &owner, &peers)
    });
    added.map(drop)
}

pub fn check(call: &Call, attachment: &Attachment, outcome: &Outcome) -> Result<()> {
    let (owner, peers) = (call.owner(attachment), peers(attachment, outcome));
    if peers.is_empty() {
        return Ok(());
    }
    match Netfilter::open()?.transact(|transaction| LAYOUT.fault(transaction, &owner, &peers))? {
        Some(fault) => Err(Error::new(format!("the pod is not masqueraded: {fault}"))
            .details("something else changed the ruleset; recreate the pod")),
        None => Ok(()),
    }
}

/// Needs neither the namespace nor the addresses.
pub fn del(call: &Call, attachment: &Attachment) -> Result<()> {
    let leaving = call.owner(attachment);
    remove(|owner| *owner == leaving)
}

pub fn gc(call: &Call, valid: &ValidAttachments) -> Result<()> {
    remove(Owner::stale(&call.network, valid.iter()))
}

fn remove(gone: impl Fn(&Owner) -> bool) -> Result<()> {
    let Some(mut netfilter) = Netfilter::open_if_supported()? else { return Ok(()) };
    netfilter.transact(|transaction| LAYOUT.remove(transaction, &gone))?;
    helper::close(netfilter.into_sockets());
    Ok(())
}

fn peers(attachment: &Attachment, outcome: &Outcome) -> Vec<Peers> {
    let addresses = outcome.addresses_of(&attachment.ifname);
    addresses.map(|subnet| Peers { pod: subnet.ip(), subnet }).collect()
}
