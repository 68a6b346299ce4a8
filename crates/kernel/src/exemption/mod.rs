//! Finds a rule in iptables' nat table that exempts traffic from the NAT of upstream's plugins.
//!
//! Those plugins append their rules to iptables' own chains, so a site's rule that ends such a chain
//! early keeps traffic from them. It cannot keep traffic from another table, such as `cni_shim`.
//!
//! Only a rule's addresses are judged. Any other condition may hold for some pod.

mod legacy;
mod nft;

use std::collections::BTreeSet;
use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::process::Command;

use ipnetwork::IpNetwork;

use crate::Result;
use crate::iptables::LegacyTable;
use crate::nftables::{Family, Ruleset, from_octets};
use crate::rtnl::Rtnl;

/// The chains of upstream's plugins and of kube-proxy. Their accepts are for a pod's own subnet and
/// for IPVS's Services, which the native rules spare too.
const KNOWN_CHAINS: [&str; 2] = ["CNI-", "KUBE-"];

/// A rule, by its place.
#[derive(Debug)]
pub struct Exemption {
    /// The program that shows it, such as `ip6tables-legacy`.
    program: String,
    chain: String,
    /// The first is 1.
    number: usize,
}

impl Exemption {
    /// The first rule that may close a hostPort to some clients.
    pub fn from_host_ports(ruleset: &Ruleset) -> Result<Option<Self>> {
        let local = Rtnl::open()?.local_routes()?.into_iter().map(|(range, _)| range);
        let traffic = Traffic {
            chains: &["PREROUTING", "OUTPUT", "CNI-HOSTPORT-DNAT"],
            sources: everywhere(),
            destinations: local.collect(),
            spared: Vec::new(),
        };
        traffic.exemption(ruleset)
    }

    /// The first rule that may keep some traffic of pods in these subnets from being masqueraded.
    /// With no subnets, pods may have any address.
    pub fn from_masquerade(ruleset: &Ruleset, subnets: &[IpNetwork]) -> Result<Option<Self>> {
        let multicast = ["224.0.0.0/4", "ff00::/8"].into_iter().flat_map(str::parse);
        let traffic = |sources, own_subnet: Option<IpNetwork>| Traffic {
            chains: &["POSTROUTING"],
            sources,
            destinations: everywhere(),
            spared: multicast.clone().chain(own_subnet).collect(),
        };
        if subnets.is_empty() {
            return traffic(everywhere(), None).exemption(ruleset);
        }
        let each = subnets.iter().map(|it| traffic(vec![*it], Some(*it)).exemption(ruleset));
        each.filter_map(Result::transpose).next().transpose()
    }

    /// The rule as iptables writes it, if the node has that program.
    fn text(&self) -> Option<String> {
        let chain = Some(&self.chain).filter(|chain| !chain.starts_with(['-', '!']))?;
        let mut listing = Command::new(&self.program);
        listing.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        let output = listing.args(["-t", "nat", "-S", chain, &self.number.to_string()]).output();
        let text = String::from_utf8(output.ok()?.stdout).ok()?;
        text.lines().find(|line| line.starts_with("-A ")).map(str::to_owned)
    }

    /// The rule's place, and its text if that can be had. This runs iptables.
    pub fn describe(&self) -> String {
        let quoted = self.text().map(|text| format!(", `{}`", text.escape_debug()));
        format!("{self}{}", quoted.unwrap_or_default())
    }
}

impl fmt::Display for Exemption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { program, chain, number } = self;
        write!(f, "rule {number} of {} in {program}'s nat table", chain.escape_debug())
    }
}

/// The connections that a plugin would rewrite.
struct Traffic {
    /// The chains to which upstream's plugin appends its rules.
    chains: &'static [&'static str],
    sources: Vec<IpNetwork>,
    destinations: Vec<IpNetwork>,
    /// The destinations that the plugin leaves alone in any case.
    spared: Vec<IpNetwork>,
}

impl Traffic {
    fn exemption(&self, ruleset: &Ruleset) -> Result<Option<Exemption>> {
        for (family, program) in [(Family::V4, "iptables"), (Family::V6, "ip6tables")] {
            let mut found =
                self.search(family, |chain| nft::rules(ruleset, family, chain))?.zip(Some("nft"));
            if let (None, Some(table)) = (&found, LegacyTable::read(family, "nat")?) {
                let rules = |chain: &str| Ok(legacy::rules(&table, family, chain));
                found = self.search(family, rules)?.zip(Some("legacy"));
            }
            if let Some(((chain, number), kind)) = found {
                return Ok(Some(Exemption { program: format!("{program}-{kind}"), chain, number }));
            }
        }
        Ok(None)
    }

    /// The chain and number of a rule that the traffic may meet, and that ends one of its chains.
    fn search(
        &self,
        family: Family,
        rules: impl Fn(&str) -> Result<Vec<Rule>>,
    ) -> Result<Option<(String, usize)>> {
        let mut pending = Vec::from_iter(self.chains.iter().rev().map(|name| name.to_string()));
        let mut seen = BTreeSet::from_iter(pending.clone());
        while let Some(chain) = pending.pop() {
            let is_top = self.chains.contains(&chain.as_str());
            let numbered = (1..).zip(rules(&chain)?);
            for (number, rule) in numbered.filter(|(_, rule)| self.may_meet(rule, family)) {
                match rule.verdict {
                    Verdict::Accept => return Ok(Some((chain, number))),
                    Verdict::Return | Verdict::Goto(_) if is_top => {
                        return Ok(Some((chain, number)));
                    }
                    Verdict::Jump(target) | Verdict::Goto(target) => {
                        let is_known = KNOWN_CHAINS.iter().any(|start| target.starts_with(start));
                        if !is_known && seen.insert(target.clone()) {
                            pending.push(target);
                        }
                    }
                    Verdict::Return | Verdict::Other => {}
                }
            }
        }
        Ok(None)
    }

    fn may_meet(&self, rule: &Rule, family: Family) -> bool {
        let may_hold = |test: Option<AddressTest>, ranges: &[IpNetwork]| {
            let mut ranges = ranges.iter().filter(|range| Family::of(range.ip()) == family);
            ranges.any(|range| test.is_none_or(|test| test.may_hold_in(*range)))
        };
        let is_spared = |test: AddressTest| {
            !test.is_inverted && self.spared.iter().any(|range| covers(*range, test.range))
        };
        may_hold(rule.source, &self.sources)
            && may_hold(rule.destination, &self.destinations)
            && !rule.destination.is_some_and(is_spared)
    }
}

/// As much of a rule as is judged.
#[derive(Default)]
struct Rule {
    source: Option<AddressTest>,
    destination: Option<AddressTest>,
    verdict: Verdict,
}

#[derive(Default)]
enum Verdict {
    Accept,
    Return,
    Jump(String),
    Goto(String),
    /// It goes on to the next rule, or it does NAT, which comes before the native rules too.
    #[default]
    Other,
}

/// What `-s` or `-d` asks for.
#[derive(Clone, Copy)]
struct AddressTest {
    range: IpNetwork,
    is_inverted: bool,
}

impl AddressTest {
    /// `None` for a mask that is no prefix.
    fn new(address: &[u8], mask: &[u8], is_inverted: bool) -> Option<Self> {
        let range = IpNetwork::with_netmask(from_octets(address)?, from_octets(mask)?).ok()?;
        Some(Self { range, is_inverted })
    }

    fn may_hold_in(self, range: IpNetwork) -> bool {
        if self.is_inverted {
            !covers(self.range, range)
        } else {
            covers(self.range, range) || covers(range, self.range)
        }
    }
}

fn covers(outer: IpNetwork, inner: IpNetwork) -> bool {
    outer.prefix() <= inner.prefix() && outer.contains(inner.ip())
}

fn everywhere() -> Vec<IpNetwork> {
    let any = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    any.into_iter().flat_map(|ip| IpNetwork::new(ip, 0)).collect()
}
