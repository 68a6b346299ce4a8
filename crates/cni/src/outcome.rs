//! The result of an ADD, and its shape at each version of the specification.

use std::net::IpAddr;

use cni_shim_kernel::rtnl;
use ipnetwork::IpNetwork;
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::{Value, json};

use super::{Error, Result, Version, json};

/// What the specification calls a result, in its latest shape.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub interfaces: Vec<Interface>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ips: Vec<IpConfig>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub routes: Vec<Route>,
    #[serde(skip_serializing_if = "is_default")]
    pub dns: Dns,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Interface {
    pub name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub mac: String,
    #[serde(skip_serializing_if = "is_default")]
    pub mtu: u32,
    /// The namespace's path; empty for an interface of the host.
    #[serde(skip_serializing_if = "is_default")]
    pub sandbox: String,
    #[serde(skip_serializing_if = "is_default")]
    pub socket_path: String,
    #[serde(rename = "pciID", skip_serializing_if = "is_default")]
    pub pci_id: String,
}

impl Interface {
    pub fn new(name: &str, mac: impl ToString, sandbox: &str) -> Self {
        Self { name: name.into(), mac: mac.to_string(), sandbox: sandbox.into(), ..Self::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IpConfig {
    /// An index into `interfaces`. It comes from other plugins, so it may be out of range.
    #[serde(skip_serializing_if = "is_default")]
    pub interface: Option<i64>,
    #[serde(deserialize_with = "cidr")]
    pub address: IpNetwork,
    #[serde(skip_serializing_if = "is_default")]
    pub gateway: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Route {
    #[serde(deserialize_with = "cidr")]
    pub dst: IpNetwork,
    #[serde(skip_serializing_if = "is_default")]
    pub gw: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mtu: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub advmss: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub table: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub scope: Option<u8>,
}

impl Route {
    pub fn new(dst: IpNetwork, gw: Option<IpAddr>) -> Self {
        Self { dst, gw, mtu: 0, advmss: 0, priority: 0, table: None, scope: None }
    }

    /// This route as the kernel takes it, by way of the gateway `gw`.
    pub fn via(&self, gw: Option<IpAddr>) -> rtnl::Route {
        let Self { dst, mtu, advmss, priority, table, scope, .. } = *self;
        rtnl::Route { dst, gw, mtu, advmss, priority, table, scope }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Dns {
    #[serde(skip_serializing_if = "is_default")]
    pub nameservers: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub domain: String,
    #[serde(skip_serializing_if = "is_default")]
    pub search: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub options: Vec<String>,
}

/// `ip4` or `ip6`: all that a result said about one family before 0.3.0.
#[derive(Serialize, Deserialize)]
struct Family {
    #[serde(deserialize_with = "cidr")]
    ip: IpNetwork,
    #[serde(skip_serializing_if = "is_default")]
    gateway: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "is_default")]
    routes: Vec<Route>,
}

impl Outcome {
    /// The addresses that are not known to be on another interface than the container's `ifname`.
    pub fn addresses_of(&self, ifname: &str) -> impl Iterator<Item = IpNetwork> {
        let own = move |ip: &&IpConfig| {
            let listed = ip.interface.and_then(|at| self.interfaces.get(usize::try_from(at).ok()?));
            listed.is_none_or(|listed| listed.name == ifname && !listed.sandbox.is_empty())
        };
        self.ips.iter().filter(own).map(|ip| ip.address)
    }

    /// Decodes a result at the version that it states.
    pub fn of_result(document: &Value) -> Result<Self> {
        let version = Version::parse(json::text(document, "cniVersion"));
        Self::decode(document, version.ok_or_else(|| Error::new("its cniVersion is unknown"))?)
    }

    pub fn decode(document: &Value, version: Version) -> Result<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct ByFamily {
            ip4: Option<Family>,
            ip6: Option<Family>,
            dns: Dns,
        }
        if version >= Version::V0_3_0 {
            return json::decode(document);
        }
        let ByFamily { ip4, ip6, dns } = json::decode(document)?;
        let mut outcome = Self { dns, ..Self::default() };
        for Family { ip, gateway, routes } in ip4.into_iter().chain(ip6) {
            outcome.ips.push(IpConfig { interface: None, address: ip, gateway });
            outcome.routes.extend(routes);
        }
        Ok(outcome)
    }

    /// Fails if `version` has no way to say this.
    pub fn fits(&self, version: Version) -> Result<()> {
        if version < Version::V0_3_0 && self.ips.is_empty() {
            return Err(Error::new(format!("a result at cniVersion {version} needs an address"))
                .details("use cniVersion 0.3.0 or later"));
        }
        Ok(())
    }

    pub fn encode(&self, version: Version) -> Result<Value> {
        self.fits(version)?;
        let mut document = match version {
            Version::V0_1_0 | Version::V0_2_0 => self.encode_by_family(),
            Version::V0_3_0 | Version::V0_3_1 | Version::V0_4_0 => self.encode_before_1_0(),
            Version::V1_0_0 | Version::V1_1_0 => json!(self),
        };
        document["cniVersion"] = version.as_str().into();
        Ok(document)
    }

    fn encode_before_1_0(&self) -> Value {
        let mut older = self.clone();
        for interface in &mut older.interfaces {
            let Interface { name, mac, sandbox, .. } = std::mem::take(interface);
            *interface = Interface { name, mac, sandbox, ..Interface::default() };
        }
        let mut document = json!(older);
        for (index, ip) in self.ips.iter().enumerate() {
            document["ips"][index]["version"] = if ip.address.is_ipv4() { "4" } else { "6" }.into();
        }
        document["dns"] = json!(self.dns);
        document
    }

    fn encode_by_family(&self) -> Value {
        let mut document = json!({ "dns": self.dns });
        for (key, is_ipv4) in [("ip4", true), ("ip6", false)] {
            let Some(ip) = self.ips.iter().find(|ip| ip.address.is_ipv4() == is_ipv4) else {
                continue;
            };
            let routes = self.routes.iter().filter(|route| route.dst.is_ipv4() == is_ipv4);
            let routes = routes.map(|route| Route::new(route.dst, route.gw)).collect();
            document[key] = json!(Family { ip: ip.address, gateway: ip.gateway, routes });
        }
        document
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Parses `address/length` and nothing else: `IpNetwork` alone also takes bare addresses and masks.
pub fn parse_cidr(text: &str) -> Option<IpNetwork> {
    let (address, length) = text.split_once('/')?;
    let length = length.parse().ok().filter(|_| !length.starts_with('+'))?;
    IpNetwork::new(address.parse().ok()?, length).ok()
}

fn cidr<'a, D: Deserializer<'a>>(deserializer: D) -> std::result::Result<IpNetwork, D::Error> {
    let text = String::deserialize(deserializer)?;
    parse_cidr(&text).ok_or_else(|| de::Error::custom(format!("{text:?} is not in CIDR notation")))
}
