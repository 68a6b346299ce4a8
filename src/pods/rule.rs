//! One netfilter rule of a pod.

use std::fmt;
use std::net::IpAddr;

use cni_shim_kernel::nftables::{Family, TABLE};

use crate::catalog::RuleKind;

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

/// A rule that a plugin made for one pod.
#[derive(Clone, Debug)]
pub struct Rule {
    pub kind: RuleKind,
    pub backend: Backend,
    pub family: Family,
    pub owner: Owner,
    /// The pod's address.
    pub address: Option<IpAddr>,
    /// A hostPort rule that has none masquerades the clients on the node and in the pod's subnet.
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

impl Owner {
    /// Whether the comment names this container, in full or cut short.
    pub fn is(&self, container: &str) -> bool {
        let is_cut_from = |(start, _)| container.starts_with::<&str>(start);
        !container.is_empty()
            && (self.container == container
                || self.container.split_once('~').is_some_and(is_cut_from))
    }
}

impl Rule {
    /// The table that it is in, as an operator would ask for it.
    pub fn table(&self) -> String {
        let six = if self.family == Family::V6 { "6" } else { "" };
        let table = if self.kind == RuleKind::Firewall { "filter" } else { "nat" };
        match (self.backend, self.kind) {
            (Backend::IptablesLegacy, _) => format!("ip{six}tables-legacy -t {table}"),
            (Backend::IptablesNft, _) => format!("ip{six}tables-nft -t {table}"),
            (Backend::Nftables, RuleKind::HostPort) => format!("table ip{six} cni_hostport"),
            (Backend::Nftables, _) => "table inet cni_plugins_masquerade".into(),
            (Backend::Native, _) => format!("table inet {TABLE}"),
        }
    }
}
