//! What takes the place of the real world in a trial: the uplink, a host on the LAN, and the
//! plugins that would talk to a daemon or to the cluster.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::Result;
use cni_shim_cni::caller::{List, Pod};
use cni_shim_cni::{Interface, IpConfig, Outcome, Version};
use cni_shim_entry::sys;
use cni_shim_kernel::mac::Mac;
use cni_shim_kernel::netns::Netns;
use cni_shim_kernel::nftables::Family;
use cni_shim_kernel::rtnl::{Link, Route, Rtnl, VethPair};
use cni_shim_kernel::sysctl;
use ipnetwork::IpNetwork;
use serde_json::Value;

/// The trial's own directory on the throwaway node.
pub const HOME: &str = "/run/cni-shim-trial";
/// The name of the stand-in for an IPAM plugin.
pub const IPAM: &str = "cni-shim-stand-in";
/// The argument with which `cni-shim` is that stand-in.
pub const IPAM_FLAG: &str = "--stand-in-ipam";
/// The container IDs of the trial's pods.
pub const PODS: [&str; 2] = ["cni-shim-trial-1", "cni-shim-trial-2"];

/// What Calico replaces with the node's pod CIDRs before it calls host-local.
pub const POD_CIDR_IPV4: &str = "usePodCidr";
pub const POD_CIDR_IPV6: &str = "usePodCidrIPv6";

/// A made-up subnet, from the ranges that are reserved for benchmarks.
#[derive(Clone, Copy)]
pub enum Subnet {
    Lan = 254,
    Pods = 255,
}

impl Subnet {
    /// The address number `host` in the subnet, with the subnet's prefix length.
    pub fn address(self, family: Family, host: u8) -> IpNetwork {
        let (ip, prefix): (IpAddr, u8) = match family {
            Family::V4 => (Ipv4Addr::new(198, 19, self as u8, host).into(), 24),
            Family::V6 => {
                (Ipv6Addr::new(0x2001, 2, 0, self as u16, 0, 0, 0, host.into()).into(), 64)
            }
        };
        IpNetwork::new(ip, prefix).unwrap_or(ip.into())
    }
}

pub fn node_address(family: Family) -> IpNetwork {
    Subnet::Lan.address(family, 1)
}

pub fn lan_address(family: Family) -> IpNetwork {
    Subnet::Lan.address(family, 2)
}

/// A copy of an `ipam` section, with subnets where Calico would put the node's.
pub fn with_pod_cidrs(ipam: &Value) -> Value {
    let subnet = |family| Subnet::Pods.address(family, 0).to_string().into();
    match ipam {
        Value::String(text) if text == POD_CIDR_IPV4 => subnet(Family::V4),
        Value::String(text) if text == POD_CIDR_IPV6 => subnet(Family::V6),
        Value::Array(items) => items.iter().map(with_pod_cidrs).collect(),
        Value::Object(members) => {
            members.iter().map(|(key, member)| (key.clone(), with_pod_cidrs(member))).collect()
        }
        other => other.clone(),
    }
}

/// The stand-in for an IPAM plugin in `bin_dir`, and the result that it gives each pod. The first
/// process of the throwaway node is cni-shim, which serves as the interpreter.
pub fn ipam_files(
    bin_dir: &Path,
    list: &List,
    families: &BTreeSet<Family>,
) -> Vec<(PathBuf, Vec<u8>)> {
    let mut files = vec![(bin_dir.join(IPAM), format!("#!/proc/1/exe {IPAM_FLAG}\n").into())];
    for (pod, host) in PODS.into_iter().zip(2..) {
        let ips = families.iter().map(|family| IpConfig {
            interface: None,
            address: Subnet::Pods.address(*family, host),
            gateway: Some(Subnet::Pods.address(*family, 1).ip()),
        });
        let outcome = Outcome { ips: ips.collect(), ..Outcome::default() };
        let result = outcome.encode(list.version().unwrap_or(Version::LATEST)).unwrap_or_default();
        files.push((result_file(pod), result.to_string().into()));
    }
    files
}

fn result_file(container_id: &str) -> PathBuf {
    Path::new(HOME).join(format!("{container_id}.json"))
}

/// Serves a call as the stand-in for an IPAM plugin, and returns its exit status.
pub fn serve_ipam() -> i32 {
    if env::var("CNI_COMMAND").as_deref() != Ok("ADD") {
        return 0;
    }
    let result = fs::read(result_file(&env::var("CNI_CONTAINERID").unwrap_or_default()));
    result.map(|result| sys::print(&result)).map_or(1, |_| 0)
}

/// The name and the MTU of the throwaway node's one link to the world.
pub struct Uplink {
    name: String,
    mtu: Option<u32>,
}

impl Uplink {
    /// It is like the real node's link called `master`, or else the one with the default route. If
    /// the real node has no such `master`, nor has the throwaway one, and the plugin says so.
    pub fn like_real(master: Option<&str>) -> Self {
        let real = || -> Option<Link> {
            let node = Rtnl::open().ok()?;
            let default = |family| Some(node.route_to(lan_address(family).ip()).ok()??.link);
            match master {
                Some(name) => node.link_by_name(name).ok()?,
                None => node.link_by_index(Family::BOTH.into_iter().find_map(default)?).ok()?,
            }
        };
        let real = real();
        let name = real.as_ref().and(master).unwrap_or("trial-uplink");
        Self { name: name.into(), mtu: real.map(|link| link.mtu) }
    }

    /// Connects the throwaway node to the host `lan`, which is also its default gateway.
    pub fn connect(&self, lan: &Netns, families: &BTreeSet<Family>) -> Result<()> {
        let (node, ours, peer, theirs) = connect(&self.name, lan, "eth0", self.mtu)?;
        // On a node without IPv6 the plugins say what is wrong, so these may fail.
        // macvlan looks for a default route even where pods get no address.
        for family in families.iter().copied().chain(families.is_empty().then_some(Family::V4)) {
            let gateway = lan_address(family);
            let _ = peer.add_address(&theirs, gateway, true);
            let _ = node.add_address(&ours, node_address(family), true);
            let _ = node.add_route(&ours, &Route::new(everywhere(family), Some(gateway.ip())));
        }
        Ok(())
    }
}

/// Gives the LAN host the address of a pod's gateway.
pub fn add_lan_gateway(lan: &Netns, gateway: IpNetwork) -> Result<()> {
    let host = lan.enter(Rtnl::open)?;
    Ok(host.add_address(&host.link("eth0")?, gateway, true)?)
}

/// Connects a pod as Calico and Cilium do: by a veth pair, and routes through the node. Returns the
/// result for the next plugin, which has the addresses of the IPAM plugin's `outcome`.
pub fn wire(pod: &Pod, netns: &Netns, name: &str, mut outcome: Outcome) -> Result<Outcome> {
    let (node, ours, peer, theirs) = connect(name, netns, &pod.ifname, None)?;
    let on_link =
        |ip: IpAddr| Route { scope: Some(libc::RT_SCOPE_LINK), ..Route::new(ip.into(), None) };
    for ip in &mut outcome.ips {
        let (address, family) = (ip.address.ip(), Family::of(ip.address.ip()));
        let gateway = *ip.gateway.get_or_insert(Subnet::Pods.address(family, 1).ip());
        (ip.interface, ip.address) = (Some(1), address.into());
        let forwarding =
            if address.is_ipv4() { "ipv4/ip_forward" } else { "ipv6/conf/all/forwarding" };
        sysctl::ensure(forwarding, "1")?;
        node.add_address(&ours, gateway.into(), true)?;
        node.add_route(&ours, &on_link(address))?;
        peer.add_address(&theirs, ip.address, true)?;
        peer.add_route(&theirs, &on_link(gateway))?;
        peer.add_route(&theirs, &Route::new(everywhere(family), Some(gateway)))?;
    }
    outcome.routes.clear();
    outcome.interfaces = vec![
        Interface::new(name, ours.mac, ""),
        Interface::new(&pod.ifname, theirs.mac, &pod.netns),
    ];
    Ok(outcome)
}

/// Makes a veth pair with both ends up. Returns each end, after a socket for its namespace.
fn connect(
    name: &str,
    netns: &Netns,
    peer_name: &str,
    mtu: Option<u32>,
) -> Result<(Rtnl, Link, Rtnl, Link)> {
    let (node, peer) = (Rtnl::open()?, netns.enter(Rtnl::open)?);
    node.add_veth_pair(&VethPair {
        name,
        mac: Mac::random(),
        bridge: 0,
        peer_name,
        peer_mac: Mac::random(),
        peer_netns: netns.as_fd(),
        mtu,
    })
    .map_err(std::io::Error::from)?;
    peer.set_up(peer_name, true)?;
    let (ours, theirs) = (node.link(name)?, peer.link(peer_name)?);
    Ok((node, ours, peer, theirs))
}

fn everywhere(family: Family) -> IpNetwork {
    let ip = match family {
        Family::V4 => IpAddr::from(Ipv4Addr::UNSPECIFIED),
        Family::V6 => IpAddr::from(Ipv6Addr::UNSPECIFIED),
    };
    IpNetwork::new(ip, 0).unwrap_or(ip.into())
}
