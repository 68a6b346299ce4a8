//! bridge's `ipMasq`: a pod's traffic to anywhere but its own subnet leaves with the host's address.

use cni_shim_cni::host_local::{RangeSet, configured_ranges};
use cni_shim_cni::json::Fields;
use ipnetwork::IpNetwork;
use serde_json::Value;

use crate::kernel::exemption::Exemption;
use crate::nftables::End::{Destination, Source};
use crate::nftables::Field::{Address, First, Last};
use crate::nftables::{
    Chain, Family, Feature, Layout, Netfilter, Owner, POD_SUBNETS, Peers, Prefix, Rule, Set,
};
use crate::protocol::{Attachment, Call, Outcome, Result, ValidAttachments};
use crate::{helper, support};

/// After iptables' 100, so that an administrator's own SNAT rule wins, as it does with upstream's.
const CHAIN: Chain = Chain::hooked("pod_masquerade", "nat", libc::NF_INET_POST_ROUTING, 101);

const LAYOUT: Layout =
    Layout { chains: &[CHAIN], maps: &[], peers: POD_SUBNETS, fixed_rules, peers_rules };

const FEATURES: &[Feature] = &[Feature::Tables, Feature::NatChains, Feature::Masquerade];

fn fixed_rules() -> Vec<Rule> {
    let exempt =
        |family| Rule::new(&CHAIN, format!("{family} multicast")).multicast(family).accept();
    Family::BOTH.map(exempt).into()
}

fn peers_rules(subnets: Set, prefix: Prefix) -> Vec<Rule> {
    let Prefix { family, length } = prefix;
    let pod_and_subnet_of = |end| [First(end, prefix), Last(end, prefix), Address(Source, family)];
    let rule = Rule::new(&CHAIN, format!("{family} pods that leave their /{length}"))
        .family(family)
        .within(&pod_and_subnet_of(Source), subnets)
        .outside(&pod_and_subnet_of(Destination), subnets);
    vec![rule.masquerade()]
}

pub fn refuse_node(config: &Value) -> Result<()> {
    if config.text("ipMasqBackend") != Some("nftables") {
        let subnets = subnets(config).unwrap_or_default();
        support::refuse_exemption("ipMasq", |rules| Exemption::from_masquerade(rules, &subnets))?;
    }
    support::require(FEATURES, "ipMasq")
}

/// The pods' subnets, if the configuration alone gives them.
fn subnets(config: &Value) -> Option<Vec<IpNetwork>> {
    let ipam = config.field("ipam");
    if ipam.text("type")? != "host-local" || config.field("capabilities").field("ipRanges") == true
    {
        return None;
    }
    let sets = RangeSet::all(&configured_ranges(ipam).ok()?).ok()?;
    Some(sets.iter().flat_map(RangeSet::ranges).map(|range| range.subnet).collect())
}

/// Masquerades all of the pod's addresses in `outcome`, or none. It can be repeated.
pub fn add(call: &Call, attachment: &Attachment, outcome: &Outcome) -> Result<()> {
    let (owner, peers) = (call.owner(attachment), peers(attachment, outcome));
    if peers.is_empty() {
        return Ok(());
    }
    support::transact(FEATURES, |transaction| LAYOUT.add(transaction, &owner, &peers)).map(drop)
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
