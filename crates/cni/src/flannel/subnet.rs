//! `subnet.env`, in which flannel's daemon describes this node's part of the network.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use ipnetwork::IpNetwork;

use crate::parse_cidr;

/// The daemon writes about 200 bytes.
const MAX_BYTES: u64 = 64 << 10;

#[derive(Debug, PartialEq)]
pub struct SubnetEnv {
    /// The whole cluster's, IPv4 first.
    pub networks: Vec<IpNetwork>,
    /// This node's, IPv4 first.
    pub subnets: Vec<IpNetwork>,
    pub mtu: u32,
    /// Whether the daemon masquerades.
    pub ip_masq: bool,
}

impl SubnetEnv {
    pub fn read(path: &Path) -> io::Result<Self> {
        let metadata = path.metadata()?;
        if !metadata.is_file() || metadata.len() > MAX_BYTES {
            return Err(io::Error::other("it is not a regular file of at most 64 KiB"));
        }
        let mut bytes = Vec::with_capacity(512);
        File::open(path)?.take(MAX_BYTES).read_to_end(&mut bytes)?;
        Self::parse(&String::from_utf8_lossy(&bytes)).map_err(io::Error::other)
    }

    /// The plugin is no shell: it takes quotes and spaces literally, and so does this.
    pub fn parse(text: &str) -> Result<Self, String> {
        let value = |key: &str| {
            text.lines().rev().find_map(|line| line.strip_prefix(key)?.strip_prefix('='))
        };
        let required = |key| value(key).ok_or_else(|| format!("it lacks {key}"));
        let networks_of = |keys: [&str; 2]| {
            let mut networks = Vec::new();
            let items = |key| value(key).into_iter().flat_map(|list| list.split(','));
            for (key, item) in keys.into_iter().flat_map(|key| items(key).map(move |it| (key, it)))
            {
                let network = network(item)
                    .ok_or_else(|| format!("its {key} has the bad network {item:?}"))?;
                if !networks.contains(&network) {
                    networks.push(network);
                }
            }
            let lacking = || format!("it lacks both {}", keys.join(" and "));
            Some(networks).filter(|networks| !networks.is_empty()).ok_or_else(lacking)
        };
        Ok(Self {
            networks: networks_of(["FLANNEL_NETWORK", "FLANNEL_IPV6_NETWORK"])?,
            subnets: networks_of(["FLANNEL_SUBNET", "FLANNEL_IPV6_SUBNET"])?,
            mtu: required("FLANNEL_MTU")?.parse().map_err(|_| "its FLANNEL_MTU is not a number")?,
            ip_masq: required("FLANNEL_IPMASQ")? == "true",
        })
    }
}

/// The daemon writes a subnet as its gateway's address, so host bits are dropped.
fn network(text: &str) -> Option<IpNetwork> {
    let cidr = parse_cidr(text)?;
    IpNetwork::new(cidr.network(), cidr.prefix()).ok()
}
