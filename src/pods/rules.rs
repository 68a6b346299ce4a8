//! The netfilter rules that plugins have made for pods.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use cni_shim_kernel::iptables::LegacyTable;
use cni_shim_kernel::netlink;
use cni_shim_kernel::nftables::{
    Element, Family, Mapping, Ruleset, Summary, TABLE, TableFamily, from_octets,
};
use rustix::thread::CapabilitySet;

use super::pod::Pod;
use super::rule::{Backend, Owner, Port, Rule};
use crate::answer::Answer;
use crate::catalog::RuleKind;
use crate::os;

/// The chain that holds upstream's hostPorts under iptables.
const HOSTPORT_CHAIN: &str = "CNI-HOSTPORT-DNAT";
/// Marks the packets that the chain after it masquerades.
const MARK_CHAIN: &str = "CNI-HOSTPORT-SETMARK";
const MASQUERADE_CHAIN: &str = "CNI-HOSTPORT-MASQ";
/// The table of upstream's hostPorts under nftables, and its chains that hold the rules of pods.
pub const HOSTPORT_TABLE: &str = "cni_hostport";
pub const HOSTPORT_TABLE_CHAINS: [&str; 3] = ["hostip_hostports", "hostports", "masquerading"];
pub const FAMILIES: [(Family, TableFamily); 2] =
    [(Family::V4, TableFamily::Ip), (Family::V6, TableFamily::Ip6)];
/// The chain of upstream's firewall plugin.
const FIREWALL_CHAIN: &str = "CNI-FORWARD";
/// Upstream cuts the comment of an nftables rule off at this length.
const COMMENT_MAX: usize = 128;
const NFTA_TABLE_NAME: u16 = 1;

#[derive(Default)]
pub struct Rules {
    /// Those that name their container.
    pub owned: Vec<Rule>,
    pub accepts: Vec<Accept>,
    pub shared: SharedRules,
}

/// What belongs to no one pod.
#[derive(Default)]
pub struct SharedRules {
    pub has_native_table: bool,
    /// The native table keeps pods from the node's 127.0.0.1.
    pub has_loopback_guard: bool,
}

/// An address that the firewall plugin's chain lets through. Those rules name no owner.
pub struct Accept {
    pub address: IpAddr,
    pub backend: Backend,
    /// It has both of the plugin's rules: for what it sends, and for the replies.
    pub is_pair: bool,
    is_hooked: bool,
}

impl Accept {
    pub fn rule(&self) -> Rule {
        Rule {
            kind: RuleKind::Firewall,
            backend: self.backend,
            family: Family::of(self.address),
            owner: Owner::default(),
            address: Some(self.address),
            port: None,
            is_hooked: self.is_hooked && self.is_pair,
            rank: (self.backend, 0),
        }
    }
}

/// The back ends in which upstream's plugins have made their shared chain for rules of this kind. A
/// flush of iptables empties a chain, but leaves it.
pub fn backends_with_chains(kind: RuleKind) -> Result<BTreeSet<Backend>> {
    let (table, chain) = if kind == RuleKind::Firewall {
        ("filter", FIREWALL_CHAIN)
    } else {
        ("nat", HOSTPORT_CHAIN)
    };
    let (ruleset, mut backends) = (Ruleset::open()?, BTreeSet::new());
    for (family, of_table) in FAMILIES {
        let legacy = LegacyTable::read(family, table)?.is_some_and(|it| it.has_chain(chain));
        let nft = ruleset.has_chain(of_table, table, chain)?;
        let own = kind == RuleKind::HostPort
            && ruleset.has_chain(of_table, HOSTPORT_TABLE, "hostports")?;
        let found = [
            (Backend::IptablesLegacy, legacy),
            (Backend::IptablesNft, nft),
            (Backend::Nftables, own),
        ];
        backends.extend(found.into_iter().filter(|it| it.1).map(|it| it.0));
    }
    Ok(backends)
}

/// Whether anything has used iptables-legacy's table for rules of this kind, since the boot.
pub fn is_legacy_loaded(kind: RuleKind) -> Result<bool> {
    let table = if kind == RuleKind::Firewall { "filter" } else { "nat" };
    Ok(LegacyTable::read(Family::V4, table)?.is_some()
        || LegacyTable::read(Family::V6, table)?.is_some())
}

impl Rules {
    pub fn read() -> Answer<Self> {
        match Self::read_all() {
            Ok(rules) => Answer::Known(rules),
            Err(_) if !os::has_capabilities(CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW) => {
                Answer::unknown("reading them takes CAP_NET_ADMIN and CAP_NET_RAW")
            }
            Err(error) => Answer::unknown(format!("{error:#}")),
        }
    }

    /// The rules of one pod: those that name it, and the firewall plugin's for its addresses.
    pub fn of(&self, pod: &Pod) -> Vec<Rule> {
        let owned = self.owned.iter().filter(|rule| rule.owner.is(&pod.id.container)).cloned();
        let addresses = pod.addresses();
        let accepts = self.accepts.iter().filter(|it| addresses.contains(&it.address));
        owned.chain(accepts.map(Accept::rule)).collect()
    }

    fn read_all() -> Result<Self> {
        let (ruleset, mut rules) = (Ruleset::open()?, Self::default());
        for (family, of_table) in FAMILIES {
            let (nat, filter) =
                (LegacyTable::read(family, "nat")?, LegacyTable::read(family, "filter")?);
            rules.read_iptables(Backend::IptablesLegacy, family, |table, chain| {
                let table = if table == "nat" { &nat } else { &filter };
                Ok(table.as_ref().map(|table| table.summaries(chain)).unwrap_or_default())
            })?;
            let chain = |table: &str, chain: &str| Ok(ruleset.summaries(of_table, table, chain)?);
            rules.read_iptables(Backend::IptablesNft, family, chain)?;
            rules.read_nftables_hostports(family, |name| chain(HOSTPORT_TABLE, name))?;
            rules.read_native(&ruleset, family)?;
        }
        rules.read_nftables_masquerade(&ruleset)?;
        let tables = ruleset.dump(libc::NFT_MSG_GETTABLE, TableFamily::Inet, &[])?;
        let name = |table: &Vec<u8>| netlink::attribute(table, NFTA_TABLE_NAME).map(netlink::text);
        rules.shared.has_native_table = tables.iter().filter_map(name).any(|name| name == TABLE);
        let guard = ruleset.rules(TableFamily::Inet, TABLE, "loopback_guard")?;
        rules.shared.has_loopback_guard = !guard.is_empty();
        Ok(rules)
    }

    fn push(
        &mut self,
        kind: RuleKind,
        backend: Backend,
        family: Family,
        owner: Owner,
        rule: &Summary,
        is_hooked: bool,
    ) {
        let address = if kind == RuleKind::HostPort { rule.dnat_to } else { rule.source };
        let port = rule.port.zip(rule.protocol);
        let port =
            port.map(|(number, protocol)| Port { number, protocol, address: rule.destination });
        let rank = (backend, self.owned.len());
        self.owned.push(Rule { kind, backend, family, owner, address, port, is_hooked, rank });
    }

    fn read_iptables(
        &mut self,
        backend: Backend,
        family: Family,
        chain: impl Fn(&str, &str) -> Result<Vec<Summary>>,
    ) -> Result<()> {
        let jumps = |table, from, to| -> Result<bool> {
            Ok(chain(table, from)?.iter().any(|rule| rule.jump.as_deref() == Some(to)))
        };
        let pods_chain =
            |rule: &Summary| rule.jump.as_ref().map_or(Ok(Vec::new()), |it| chain("nat", it));

        let entries = chain("nat", HOSTPORT_CHAIN)?;
        let is_hooked = !entries.is_empty()
            && jumps("nat", "PREROUTING", HOSTPORT_CHAIN)?
            && jumps("nat", "OUTPUT", HOSTPORT_CHAIN)?;
        let masquerades = is_hooked
            && !chain("nat", MARK_CHAIN)?.is_empty()
            && !chain("nat", MASQUERADE_CHAIN)?.is_empty()
            && jumps("nat", "POSTROUTING", MASQUERADE_CHAIN)?;
        let mut seen = BTreeSet::new();
        for entry in &entries {
            // A pod has one entry for each protocol, and all lead to the same chain.
            let owner = quoted_owner(entry, "dnat name: \"");
            let Some(owner) = owner.filter(|owner| seen.insert(owner.clone())) else { continue };
            let own_entries = entries.iter().filter(|it| it.jump == entry.jump);
            let protocols = Vec::from_iter(own_entries.map(|it| it.protocol));
            let (mappings, marks): (Vec<_>, Vec<_>) =
                pods_chain(entry)?.into_iter().partition(|rule| rule.dnat_to.is_some());
            let mut push = |rule: &Summary, is_hooked| {
                self.push(RuleKind::HostPort, backend, family, owner.clone(), rule, is_hooked);
            };
            for mapping in &mappings {
                push(mapping, is_hooked && protocols.contains(&mapping.protocol));
            }
            // With `externalSetMarkChain`, the rest of the way is kube-proxy's.
            let is_marked =
                |rule: &Summary| masquerades || rule.jump.as_deref() != Some(MARK_CHAIN);
            let dnat_to = mappings.first().and_then(|it| it.dnat_to);
            push(&Summary { dnat_to, ..Summary::default() }, marks.iter().any(is_marked));
        }
        for entry in chain("nat", "POSTROUTING")? {
            if let Some(owner) = quoted_owner(&entry, "name: \"") {
                let is_hooked = !pods_chain(&entry)?.is_empty();
                self.push(RuleKind::Masquerade, backend, family, owner, &entry, is_hooked);
            }
        }
        let mut accepts = chain("filter", FIREWALL_CHAIN)?;
        // Any other rule there is the operator's.
        accepts.retain(|it| it.accepts && it.protocol.is_none() && it.comment.is_none());
        accepts.retain(|it| it.source.is_some() != it.destination.is_some());
        accepts.retain(|it| it.matches_connection == it.destination.is_some());
        let is_hooked = !accepts.is_empty() && jumps("filter", "FORWARD", FIREWALL_CHAIN)?;
        let senders = BTreeSet::from_iter(accepts.iter().filter_map(|rule| rule.source));
        let receivers = BTreeSet::from_iter(accepts.iter().filter_map(|rule| rule.destination));
        self.accepts.extend(senders.union(&receivers).map(|address| {
            let is_pair = senders.contains(address) && receivers.contains(address);
            Accept { address: *address, backend, is_pair, is_hooked }
        }));
        Ok(())
    }

    fn read_nftables_hostports(
        &mut self,
        family: Family,
        chain: impl Fn(&str) -> Result<Vec<Summary>>,
    ) -> Result<()> {
        // From release 1.9 the hooks lead to the pods' chains through one more.
        let leads_on = |name| -> Result<bool> {
            match chain(name)?.into_iter().find_map(|rule| rule.jump) {
                Some(next) if next == "hostports_all" => Ok(!chain(&next)?.is_empty()),
                next => Ok(next.is_some()),
            }
        };
        let is_hooked = leads_on("prerouting")? && leads_on("output")?;
        for name in HOSTPORT_TABLE_CHAINS {
            for mut rule in chain(name)? {
                let Some(container) = rule.comment.clone() else { continue };
                rule.dnat_to = rule.dnat_to.or(rule.destination);
                let owner = Owner { container, ..Owner::default() };
                self.push(RuleKind::HostPort, Backend::Nftables, family, owner, &rule, is_hooked);
            }
        }
        Ok(())
    }

    /// The comments have the form `HASH, net: NETWORK, if: INTERFACE, id: CONTAINER`.
    fn read_nftables_masquerade(&mut self, ruleset: &Ruleset) -> Result<()> {
        let chain = |name| ruleset.summaries(TableFamily::Inet, "cni_plugins_masquerade", name);
        let owner = |comment: &str| {
            let (network, rest) = comment.split_once(", net: ")?.1.split_once(", if: ")?;
            let (interface, container) = rest.split_once(", id: ")?;
            let cut = if comment.len() < COMMENT_MAX { "" } else { "~" };
            Some(Owner {
                network: network.into(),
                container: format!("{container}{cut}"),
                interface: interface.into(),
            })
        };
        let is_hooked = !chain("postrouting")?.is_empty();
        for rule in chain("masq_checks")? {
            if let Some((owner, source)) = rule.comment.as_deref().and_then(owner).zip(rule.source)
            {
                self.push(
                    RuleKind::Masquerade,
                    Backend::Nftables,
                    Family::of(source),
                    owner,
                    &rule,
                    is_hooked,
                );
            }
        }
        Ok(())
    }

    /// `docs/hostports.md` describes the sets.
    fn read_native(&mut self, ruleset: &Ruleset, family: Family) -> Result<()> {
        let hostport_chains = &["prerouting", "output", "hostport_dnat"][..];
        for (kind, set, chains, summary) in [
            (RuleKind::HostPort, "hostports", hostport_chains, native_mapping as Summarise),
            (RuleKind::HostPort, "displaced", hostport_chains, native_mapping),
            (
                RuleKind::HostPort,
                "snat_sources",
                &["hostport_snat", "loopback_guard"],
                native_peers,
            ),
            (RuleKind::Masquerade, "pod_subnets", &["pod_masquerade"], native_peers),
        ] {
            let set = format!("{set}{}", if family == Family::V4 { 4 } else { 6 });
            let elements = ruleset.elements(TableFamily::Inet, TABLE, &set)?;
            let mut is_hooked = !elements.is_empty();
            for chain in chains {
                is_hooked =
                    is_hooked && !ruleset.rules(TableFamily::Inet, TABLE, chain)?.is_empty();
            }
            for element in &elements {
                let Some([network, container, interface]) = element.owner.words() else { continue };
                let owner = Owner {
                    network: network.into(),
                    container: container.into(),
                    interface: interface.into(),
                };
                let rule = summary(family, element).unwrap_or_default();
                self.push(kind, Backend::Native, family, owner, &rule, is_hooked);
            }
        }
        Ok(())
    }
}

/// Reads an iptables comment of the form `START` `NETWORK" id: "CONTAINER"`.
fn quoted_owner(rule: &Summary, start: &str) -> Option<Owner> {
    let names = rule.comment.as_ref()?.strip_prefix(start)?.strip_suffix('"')?;
    let (network, container) = names.rsplit_once("\" id: \"")?;
    Some(Owner { network: network.into(), container: container.into(), interface: String::new() })
}

type Summarise = fn(Family, &Element) -> Option<Summary>;

/// Reads an element whose key is the two ends of a subnet, and then the pod's address.
fn native_peers(family: Family, element: &Element) -> Option<Summary> {
    let pod = from_octets(element.key.get(2 * family.address_len()..)?);
    Some(Summary { source: pod, dnat_to: pod, ..Summary::default() })
}

fn native_mapping(family: Family, element: &Element) -> Option<Summary> {
    let Mapping { protocol, host, pod } = Mapping::from_element(element, family)?;
    Some(Summary {
        destination: Some(host.ip()).filter(|it| !it.is_unspecified()),
        protocol: Some(protocol as u8),
        port: Some(host.port()),
        dnat_to: Some(pod.ip()),
        ..Summary::default()
    })
}
