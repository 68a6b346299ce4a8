//! The netfilter rules that plugins have made for pods.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use anyhow::Result;
use cni_shim_kernel::iptables::LegacyTable;
use cni_shim_kernel::netlink;
use cni_shim_kernel::nftables::{
    Element, Family, Mapping, Ruleset, Summary, TABLE, TableFamily, from_octets,
};

use crate::catalog::RuleKind;

/// The chain that holds upstream's hostPorts under iptables.
const HOSTPORT_CHAIN: &str = "CNI-HOSTPORT-DNAT";
/// The chain of upstream's firewall plugin.
const FIREWALL_CHAIN: &str = "CNI-FORWARD";
/// Upstream cuts the comment of an nftables rule off at this length.
const COMMENT_MAX: usize = 128;
const NFTA_TABLE_NAME: u16 = 1;

/// Who writes a rule. In this order they get to see a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backend {
    IptablesLegacy,
    IptablesNft,
    /// Upstream's plugins with their nftables back end.
    Nftables,
    Native,
}

/// A port of the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port {
    pub number: u16,
    /// An `IPPROTO_*` number.
    pub protocol: u8,
    /// `None` for all of the host's addresses.
    pub address: Option<IpAddr>,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let protocol = match self.protocol.into() {
            libc::IPPROTO_TCP => "tcp",
            libc::IPPROTO_UDP => "udp",
            _ => "sctp",
        };
        write!(f, "{}/{protocol}", self.number)
    }
}

/// A hostPort or masquerade rule. These name the container that they were made for.
#[derive(Clone, Debug)]
pub struct Rule {
    pub kind: RuleKind,
    pub backend: Backend,
    pub family: Family,
    pub owner: Owner,
    /// The pod's address.
    pub address: Option<IpAddr>,
    pub port: Option<Port>,
    /// Packets get to it: the rules that all pods share are in place too.
    pub is_hooked: bool,
    /// Of two rules for one port, the one with the lower rank gets the traffic.
    pub rank: (Backend, usize),
}

/// What a rule's comment says. A part that it leaves out is empty, and one that was cut short has
/// a `~` where the cut is.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    pub network: String,
    pub container: String,
    pub interface: String,
}

impl Rule {
    /// The table that it is in, as an operator would ask for it.
    pub fn table(&self) -> String {
        let six = if self.family == Family::V6 { "6" } else { "" };
        match (self.backend, self.kind) {
            (Backend::IptablesLegacy, _) => format!("ip{six}tables-legacy -t nat"),
            (Backend::IptablesNft, _) => format!("ip{six}tables-nft -t nat"),
            (Backend::Nftables, RuleKind::HostPort) => format!("table ip{six} cni_hostport"),
            (Backend::Nftables, _) => "table inet cni_plugins_masquerade".into(),
            (Backend::Native, _) => format!("table inet {TABLE}"),
        }
    }
}

#[derive(Default)]
pub struct Rules {
    pub owned: Vec<Rule>,
    /// The addresses that the firewall plugin's rules let through. Those rules name no owner.
    pub forwarded: BTreeSet<IpAddr>,
    pub has_native_table: bool,
}

impl Rules {
    /// Fails unless all of them can be read.
    pub fn read() -> Result<Self> {
        let (ruleset, mut rules) = (Ruleset::open()?, Self::default());
        for (family, of_table) in [(Family::V4, TableFamily::Ip), (Family::V6, TableFamily::Ip6)] {
            let (nat, filter) =
                (LegacyTable::read(family, "nat")?, LegacyTable::read(family, "filter")?);
            rules.read_iptables(Backend::IptablesLegacy, family, |table, chain| {
                let table = if table == "nat" { &nat } else { &filter };
                Ok(table.as_ref().map(|table| table.summaries(chain)).unwrap_or_default())
            })?;
            let chain = |table: &str, chain: &str| Ok(ruleset.summaries(of_table, table, chain)?);
            rules.read_iptables(Backend::IptablesNft, family, chain)?;
            rules.read_nftables_hostports(family, |name| chain("cni_hostport", name))?;
            rules.read_native(&ruleset, family)?;
        }
        rules.read_nftables_masquerade(&ruleset)?;
        let tables = ruleset.dump(libc::NFT_MSG_GETTABLE, TableFamily::Inet, &[])?;
        let name = |table: &Vec<u8>| netlink::attribute(table, NFTA_TABLE_NAME).map(netlink::text);
        rules.has_native_table = tables.iter().filter_map(name).any(|name| name == TABLE);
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
        let mut seen = BTreeSet::new();
        for entry in &entries {
            // A pod has one entry for each protocol, and all lead to the same chain.
            let owner = quoted_owner(entry, "dnat name: \"");
            let Some(owner) = owner.filter(|owner| seen.insert(owner.clone())) else { continue };
            let mut mappings = pods_chain(entry)?;
            mappings.retain(|rule| rule.dnat_to.is_some());
            if mappings.is_empty() {
                self.push(
                    RuleKind::HostPort,
                    backend,
                    family,
                    owner.clone(),
                    &Summary::default(),
                    false,
                );
            }
            for mapping in &mappings {
                self.push(RuleKind::HostPort, backend, family, owner.clone(), mapping, is_hooked);
            }
        }
        for entry in chain("nat", "POSTROUTING")? {
            if let Some(owner) = quoted_owner(&entry, "name: \"") {
                let is_hooked = !pods_chain(&entry)?.is_empty();
                self.push(RuleKind::Masquerade, backend, family, owner, &entry, is_hooked);
            }
        }
        let accepts = chain("filter", FIREWALL_CHAIN)?;
        if !accepts.is_empty() && jumps("filter", "FORWARD", FIREWALL_CHAIN)? {
            self.forwarded.extend(accepts.iter().filter_map(|rule| rule.source));
        }
        Ok(())
    }

    fn read_nftables_hostports(
        &mut self,
        family: Family,
        chain: impl Fn(&str) -> Result<Vec<Summary>>,
    ) -> Result<()> {
        let is_hooked = !chain("prerouting")?.is_empty() && !chain("output")?.is_empty();
        for name in ["hostip_hostports", "hostports", "masquerading"] {
            for rule in chain(name)? {
                let Some(container) = rule.comment.clone() else { continue };
                let (owner, is_hooked) =
                    (Owner { container, ..Owner::default() }, is_hooked && rule.dnat_to.is_some());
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
        for (kind, set, chains) in [
            (RuleKind::HostPort, "hostports", hostport_chains),
            (RuleKind::HostPort, "displaced", hostport_chains),
            (RuleKind::Masquerade, "pod_subnets", &["pod_masquerade"]),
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
                let rule = native_summary(kind, family, element).unwrap_or_default();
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

fn native_summary(kind: RuleKind, family: Family, element: &Element) -> Option<Summary> {
    let length = family.address_len();
    if kind == RuleKind::Masquerade {
        return Some(Summary {
            source: from_octets(element.key.get(2 * length..)?),
            ..Summary::default()
        });
    }
    let Mapping { protocol, host, pod } = Mapping::from_element(element, family)?;
    Some(Summary {
        destination: Some(host.ip()).filter(|it| !it.is_unspecified()),
        protocol: Some(protocol as u8),
        port: Some(host.port()),
        dnat_to: Some(pod.ip()),
        ..Summary::default()
    })
}
