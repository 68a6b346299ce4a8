//! The addresses that an IPAM plugin would hand out, by that plugin's own rules.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result, ensure};
use cni_shim_cni::host_local::{Range, RangeSet, configured_ranges};
use ipnetwork::IpNetwork;
use serde_json::Value;

use crate::netconf::Fields;

/// Consecutive addresses of one family, with both ends.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Span {
    pub first: IpAddr,
    pub last: IpAddr,
}

/// A pod gets one address from each pool.
pub struct Pool {
    /// The subnets, for messages.
    pub label: String,
    pub spans: Vec<Span>,
    /// The gateway of each of host-local's subnets, with that subnet's prefix.
    pub gateways: Vec<IpNetwork>,
    /// Ends of the range that the plugin passes over without a word.
    pub ignored: Vec<IpAddr>,
}

impl Span {
    fn of(subnet: IpNetwork) -> Self {
        Self { first: subnet.network(), last: subnet.broadcast() }
    }

    /// Without the network's own address, and in IPv4 without the broadcast.
    fn hosts(subnet: IpNetwork) -> Result<Self> {
        let Self { first, last } = Self::of(subnet);
        ensure!(number(last) - number(first) >= 3, "{subnet} is too small to allocate from");
        Ok(Self { first: offset(first, 1), last: offset(last, -i128::from(subnet.is_ipv4())) })
    }

    pub fn contains(self, address: IpAddr) -> bool {
        (self.first..=self.last).contains(&address)
    }

    pub fn shared_with(self, other: Self) -> Option<Self> {
        let (first, last) = (self.first.max(other.first), self.last.min(other.last));
        (first <= last).then_some(Self { first, last })
    }

    fn without(self, holes: &[Self]) -> Vec<Self> {
        let mut holes = Vec::from_iter(holes.iter().filter_map(|hole| hole.shared_with(self)));
        holes.sort();
        let (mut kept, mut first) = (Vec::new(), self.first);
        for hole in holes {
            if first < hole.first {
                kept.push(Self { first, last: offset(hole.first, -1) });
            }
            if hole.last == self.last {
                return kept;
            }
            first = first.max(offset(hole.last, 1));
        }
        kept.push(Self { first, last: self.last });
        kept
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}

impl Pool {
    pub fn size(&self) -> u128 {
        let sizes = self
            .spans
            .iter()
            .map(|span| (number(span.last) - number(span.first)).saturating_add(1));
        sizes.fold(0, u128::saturating_add)
    }
}

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

fn offset(address: IpAddr, by: i128) -> IpAddr {
    let moved = number(address).wrapping_add_signed(by);
    match address {
        IpAddr::V4(_) => Ipv4Addr::from_bits(moved as u32).into(),
        IpAddr::V6(_) => Ipv6Addr::from_bits(moved).into(),
    }
}

fn parse_cidr(text: &str) -> Result<IpNetwork> {
    cni_shim_cni::parse_cidr(text)
        .with_context(|| format!("{text:?} is not in the form 10.1.0.0/24 or fd00::/64"))
}

fn address(range: &Value, key: &str) -> Result<Option<IpAddr>> {
    let value = range.field(key);
    if value.is_null() || value == "" {
        return Ok(None);
    }
    let parsed = value.as_str().and_then(|text| text.parse().ok());
    parsed.map(Some).with_context(|| format!("{key} {value} is not an address"))
}

fn list<'a>(object: &'a Value, key: &str) -> Result<&'a [Value]> {
    ensure!(matches!(object.field(key), Value::Null | Value::Array(_)), "{key:?} is not a list");
    Ok(object.list(key))
}

/// `pod_cidrs` are the node's own subnets, if they are known.
pub fn host_local(ipam: &Value, pod_cidrs: &[IpNetwork]) -> Result<Vec<Pool>> {
    let mut sets = configured_ranges(ipam)?;
    // Calico replaces these words with the node's subnets before it runs host-local. A set whose
    // subnet is not known cannot be judged.
    sets.retain_mut(|set| {
        set.iter_mut().all(|range| {
            let is_ipv6 = match range.subnet.as_deref() {
                Some(word) if word.eq_ignore_ascii_case("usePodCidr") => false,
                Some(word) if word.eq_ignore_ascii_case("usePodCidrIPv6") => true,
                _ => return true,
            };
            range.subnet =
                pod_cidrs.iter().find(|it| it.is_ipv6() == is_ipv6).map(|it| it.to_string());
            range.subnet.is_some()
        })
    });
    let usable = |&Range { first, last, gateway, .. }: &Range| {
        Span { first, last }.without(&[Span { first: gateway, last: gateway }])
    };
    let pool = |set: &RangeSet| {
        let subnets = Vec::from_iter(set.ranges().iter().map(|range| range.subnet));
        let spans = set.ranges().iter().flat_map(usable).collect();
        let gateway = |range: &Range| IpNetwork::new(range.gateway, range.subnet.prefix()).ok();
        let gateways = set.ranges().iter().filter_map(gateway).collect();
        Pool { label: super::finding::some_of(&subnets), spans, gateways, ignored: Vec::new() }
    };
    Ok(RangeSet::all(&sets)?.iter().map(pool).collect())
}

pub fn whereabouts(ipam: &Value) -> Result<Vec<Pool>> {
    let own = (!ipam.field("range").is_null()).then_some(ipam);
    address(ipam, "gateway")?;
    own.into_iter().chain(list(ipam, "ipRanges")?).map(whereabouts_range).collect()
}

fn whereabouts_range(range: &Value) -> Result<Pool> {
    let text = range.text("range").context("a range has no \"range\" string")?;
    let mut ignored = Vec::new();
    let span = match text.split_once('-') {
        Some((first, rest)) => {
            let first =
                first.parse().ok().with_context(|| format!("{first:?} is not an address"))?;
            let last = parse_cidr(rest)?;
            ensure!(last.contains(first), "the range's end {first} is outside {last}");
            Span::hosts(last)?;
            let span = Span { first, last: last.ip() };
            ensure!(span.first <= span.last, "the range {span} ends before it starts");
            span
        }
        None => {
            let subnet = parse_cidr(text)?;
            let mut span = Span::hosts(subnet)?;
            let [first, last] = ["range_start", "range_end"].map(|key| address(range, key));
            let (first, last) = (first?, last?);
            span.first = first.filter(|it| span.contains(*it)).unwrap_or(span.first);
            span.last = last.filter(|it| span.contains(*it)).unwrap_or(span.last);
            ignored.extend(first.filter(|it| *it != span.first && *it != subnet.network()));
            ignored.extend(last.filter(|it| *it != span.last && *it != subnet.broadcast()));
            span
        }
    };
    let holes = list(range, "exclude")?.iter().map(|hole| {
        let text = hole.as_str().unwrap_or_default();
        let single = text.parse().map(|address| Span { first: address, last: address });
        single.or_else(|_| parse_cidr(text).map(Span::of)).context("in \"exclude\"")
    });
    let spans = span.without(&holes.collect::<Result<Vec<_>>>()?);
    ensure!(!spans.is_empty(), "\"exclude\" leaves no address of {text}");
    Ok(Pool { label: text.into(), spans, gateways: Vec::new(), ignored })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn sizes(pools: Result<Vec<Pool>>) -> Vec<u128> {
        pools.unwrap().iter().map(Pool::size).collect()
    }

    #[test]
    fn host_local_leaves_out_the_network_the_broadcast_and_the_gateway() {
        let ipam = json!({"Subnet": "10.1.0.0/24", "ranges": [
            [{"subnet": "fd00::/120"}, {"subnet": "fd01::/64", "rangeEnd": "fd01::9"}],
            [{"subnet": "10.2.0.0/24", "rangeStart": "10.2.0.250", "gateway": "10.2.0.254"}],
            [{"subnet": "usePodCidr"}],
        ]});
        assert_eq!(sizes(host_local(&ipam, &[])), [253, 254 + 8, 4]);
        let pod_cidrs = ["fd02::/64", "10.3.0.0/25"].map(|it| it.parse().unwrap());
        assert_eq!(sizes(host_local(&ipam, &pod_cidrs)), [253, 254 + 8, 4, 125]);
        assert_eq!(sizes(host_local(&json!({"subnet": "::/0"}), &[])), [u128::MAX - 1]);
    }

    #[test]
    fn whereabouts_leaves_out_what_is_excluded() {
        let ipam = json!({
            "range": "172.17.0.0/24",
            "exclude": ["172.17.0.0/25", "172.17.0.8/29", "172.17.0.200", "fd00::/8"],
            "ipRanges": [{"range": "fd00::10-fd00::1f/64"}],
        });
        assert_eq!(sizes(whereabouts(&ipam)), [126, 16]);
        assert!(whereabouts(&json!({"range": "10.1.0.0/24", "exclude": ["0.0.0.0/0"]})).is_err());
    }
}
