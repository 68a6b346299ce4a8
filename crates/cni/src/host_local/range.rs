//! Address ranges, and the order in which their addresses are handed out.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnetwork::IpNetwork;
use serde::Deserialize;

use crate::{Error, IpConfig, Result, parse_cidr};

/// A range as the configuration gives it.
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RangeKeys {
    pub subnet: Option<String>,
    pub range_start: Option<IpAddr>,
    pub range_end: Option<IpAddr>,
    pub gateway: Option<IpAddr>,
}

#[derive(Debug)]
pub struct Range {
    pub subnet: IpNetwork,
    pub first: IpAddr,
    pub last: IpAddr,
    /// It may be inside the range, and is never handed out.
    pub gateway: IpAddr,
}

impl Range {
    fn new(keys: &RangeKeys) -> Result<Self> {
        let text = keys.subnet.as_deref().ok_or_else(|| Error::new("a range has no subnet"))?;
        let subnet = parse_cidr(text)
            .ok_or_else(|| Error::new(format!("the subnet {text:?} is not in CIDR notation")))?;
        if subnet.ip() != subnet.ip().to_canonical() {
            return Err(Error::new(format!("the subnet {subnet} is IPv4 in IPv6's notation"))
                .details("write it as IPv4"));
        }
        let (base, top) = (number(subnet.network()), number(subnet.broadcast()));
        if top - base < 3 {
            return Err(Error::new(format!("the subnet {subnet} is too small to allocate from")));
        }
        if subnet.ip() != subnet.network() {
            return Err(Error::new(format!("the subnet {subnet} has host bits set"))
                .details(format!("write {}/{}", subnet.network(), subnet.prefix())));
        }
        let bound = |key, given: Option<IpAddr>, default| match given.map(|ip| ip.to_canonical()) {
            Some(ip) if subnet.contains(ip) => Ok(ip),
            Some(ip) => Err(Error::new(format!("{key} {ip} is outside the subnet {subnet}"))),
            None => Ok(address(subnet, default)),
        };
        let first = bound("rangeStart", keys.range_start, base + 1)?;
        let last = bound("rangeEnd", keys.range_end, top - u128::from(subnet.is_ipv4()))?;
        if first > last {
            return Err(Error::new(format!("the range {first}-{last} ends before it starts")));
        }
        let gateway = keys.gateway.map_or(first_host(subnet), |ip| ip.to_canonical());
        Ok(Self { subnet, first, last, gateway })
    }

    /// Every IPv4 address sorts before every IPv6 one, so the families never mix.
    fn contains(&self, ip: IpAddr) -> bool {
        (self.first..=self.last).contains(&ip)
    }

    fn lease(&self, ip: IpAddr) -> Option<IpConfig> {
        let address = IpNetwork::new(ip, self.subnet.prefix()).ok()?;
        Some(IpConfig { interface: None, address, gateway: Some(self.gateway) })
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}

/// Ranges of one family, which together give an attachment one address.
#[derive(Debug)]
pub struct RangeSet(Vec<Range>);

impl RangeSet {
    /// Checks each set, and that no address is in two ranges.
    pub fn all(sets: &[Vec<RangeKeys>]) -> Result<Vec<Self>> {
        let sets = sets.iter().map(|keys| Self::new(keys)).collect::<Result<Vec<_>>>()?;
        let mut ranges: Vec<_> = sets.iter().flat_map(|set| &set.0).collect();
        ranges.sort_by_key(|range| range.first);
        match ranges.windows(2).find(|pair| pair[1].first <= pair[0].last) {
            Some(pair) => {
                Err(Error::new(format!("the ranges {} and {} overlap", pair[0], pair[1])))
            }
            None => Ok(sets),
        }
    }

    fn new(keys: &[RangeKeys]) -> Result<Self> {
        let set = Self(keys.iter().map(Range::new).collect::<Result<_>>()?);
        if set.0.is_empty() {
            return Err(Error::new("a range set is empty"));
        }
        if set.0.iter().any(|range| range.subnet.is_ipv4() != set.is_ipv4()) {
            return Err(Error::new(format!("the range set {set} mixes IPv4 and IPv6"))
                .details("give each family a list of its own"));
        }
        Ok(set)
    }

    pub fn ranges(&self) -> &[Range] {
        &self.0
    }

    pub fn is_ipv4(&self) -> bool {
        self.0.first().is_some_and(|range| range.subnet.is_ipv4())
    }

    pub fn contains(&self, ip: IpAddr) -> bool {
        self.0.iter().any(|range| range.contains(ip))
    }

    /// `ip` with its prefix and gateway, unless it is outside the set or is that gateway.
    pub fn lease(&self, ip: IpAddr) -> Option<IpConfig> {
        self.0.iter().find(|range| range.contains(ip) && range.gateway != ip)?.lease(ip)
    }

    /// Each usable address once, starting after `previous` and wrapping round, so that a freed
    /// address rests for as long as it can.
    pub fn candidates(&self, previous: Option<IpAddr>) -> impl Iterator<Item = IpConfig> {
        let mut spans: Vec<_> =
            self.0.iter().map(|range| (range, number(range.first), number(range.last))).collect();
        if let Some(previous) = previous
            && let Some(index) = self.0.iter().position(|range| range.contains(previous))
        {
            spans.rotate_left(index);
            let ((range, first, last), previous) = (spans.remove(0), number(previous));
            if previous < last {
                spans.insert(0, (range, previous + 1, last));
            }
            spans.push((range, first, previous));
        }
        spans.into_iter().flat_map(|(range, first, last)| {
            let ips = (first..=last).map(|number| address(range.subnet, number));
            ips.filter(|ip| *ip != range.gateway).filter_map(|ip| range.lease(ip))
        })
    }
}

impl fmt::Display for RangeSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Range::to_string).collect::<Vec<_>>().join(","))
    }
}

/// The address after the network's own: the gateway, unless another is named.
pub fn first_host(subnet: IpNetwork) -> IpAddr {
    address(subnet, number(subnet.network()).wrapping_add(1))
}

fn number(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

/// The address of `subnet`'s family with this number.
fn address(subnet: IpNetwork, number: u128) -> IpAddr {
    match subnet {
        IpNetwork::V4(_) => Ipv4Addr::from_bits(number as u32).into(),
        IpNetwork::V6(_) => Ipv6Addr::from_bits(number).into(),
    }
}
