//! portmap's keys, and what they ask of one attachment.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnetwork::IpNetwork;
use serde::Deserialize;
use serde_json::Value;

use super::marks;
use crate::nftables::{Family, Mapping, Peers, Protocol};
use crate::protocol::{Error, Outcome, Result, json, warn};

pub fn refuse_unsupported(config: &Value) -> Result<()> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Keys {
        backend: Option<String>,
        external_set_mark_chain: Option<String>,
        #[serde(default)]
        conditions_v4: Vec<String>,
        #[serde(default)]
        conditions_v6: Vec<String>,
    }
    let keys: Keys = json::decode(config)?;
    let refuse = |option| Err(Error::unsupported("portmap", option));
    match keys.backend.as_deref() {
        Some("iptables") => refuse("backend \"iptables\""),
        Some(other) if other != "nftables" => Err(Error::new(format!("unknown backend {other:?}"))
            .details("remove the key, or set it to \"nftables\"")),
        _ if keys.external_set_mark_chain.is_some_and(|chain| chain != marks::KUBE_CHAIN) => {
            refuse("externalSetMarkChain other than \"KUBE-MARK-MASQ\"")
        }
        _ if !keys.conditions_v4.is_empty() => refuse("conditionsV4"),
        _ if !keys.conditions_v6.is_empty() => refuse("conditionsV6"),
        _ => Ok(()),
    }
}

/// Whether upstream's portmap would put its rules into iptables' chains.
pub fn upstream_uses_iptables(config: &Value) -> bool {
    json::text(config, "backend") != Some("nftables")
}

/// Whether the runtime is asked to pass mappings.
pub fn takes_mappings(config: &Value) -> bool {
    let capability = json::at(config, &["capabilities", "portMappings"]);
    capability.is_some_and(|wanted| wanted == true) || has_mappings(config)
}

/// Whether the runtime passed any mappings, valid or not: a DEL must not fail on what its ADD did.
pub fn has_mappings(config: &Value) -> bool {
    let mappings = json::at(config, &["runtimeConfig", "portMappings"]);
    mappings.is_some_and(|mappings| mappings.as_array().is_none_or(|list| !list.is_empty()))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Config {
    backend: Option<String>,
    snat: Option<bool>,
    #[serde(default)]
    masq_all: bool,
    mark_masq_bit: Option<i64>,
    external_set_mark_chain: Option<String>,
    #[serde(default)]
    runtime_config: RuntimeConfig,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct RuntimeConfig {
    port_mappings: Vec<PortMapping>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct PortMapping {
    host_port: i64,
    container_port: i64,
    protocol: String,
    #[serde(rename = "hostIP")]
    host_ip: Option<String>,
}

/// All that one attachment has in the table.
#[derive(Default)]
pub struct Plan {
    /// No two have the same protocol and host end.
    pub mappings: Vec<Mapping>,
    /// The clients to masquerade, because the pod's replies to them would bypass the host.
    pub snat: Vec<Peers>,
    /// The packet mark of those clients.
    pub mark: u32,
}

impl Config {
    pub fn plan(&self, previous: &Outcome, ifname: &str) -> Result<Plan> {
        let pods = Family::BOTH
            .map(|family| previous.addresses_of(ifname).find(|pod| Family::of(pod.ip()) == family));
        let mut plan = Plan { mark: self.mark()?, ..Plan::default() };
        let mut taken = BTreeSet::new();
        for asked in &self.runtime_config.port_mappings {
            let pods = Vec::from_iter(pods.iter().flatten().map(IpNetwork::ip));
            let mappings = asked.mappings(&pods)?.into_iter();
            plan.mappings.extend(mappings.filter(|new| taken.insert((new.protocol, new.host))));
        }
        for pod in pods.into_iter().flatten() {
            if plan.mappings.iter().any(|mapping| mapping.pod.ip() == pod.ip()) {
                let peers = |subnet| Peers { pod: pod.ip(), subnet };
                plan.snat.extend(self.masqueraded_clients(pod).into_iter().map(peers));
            }
        }
        Ok(plan)
    }

    pub fn has_snat(&self) -> bool {
        self.snat != Some(false)
    }

    fn mark(&self) -> Result<u32> {
        match (self.mark_masq_bit, &self.external_set_mark_chain) {
            (None | Some(0..32), None) if self.is_nftables() => Ok(0),
            (None, None) => Ok(marks::DEFAULT),
            (None, Some(_)) => Ok(marks::KUBE),
            (Some(bit @ 0..32), None) => Ok(1 << bit),
            (Some(bit), None) => {
                Err(Error::new(format!("invalid markMasqBit {bit}")).details("use 0 to 31"))
            }
            _ => Err(Error::new("markMasqBit and externalSetMarkChain exclude each other")
                .details("remove one of them")),
        }
    }

    fn masqueraded_clients(&self, pod: IpNetwork) -> Vec<IpNetwork> {
        if !self.has_snat() {
            vec![]
        } else if self.masq_all {
            IpNetwork::new(pod.ip(), 0).into_iter().collect()
        } else {
            let neighbours = if self.is_nftables() { pod.ip().into() } else { pod };
            let localhost = pod.is_ipv4().then_some(IpAddr::from(Ipv4Addr::LOCALHOST).into());
            [neighbours].into_iter().chain(localhost).collect()
        }
    }

    /// Upstream's nftables back end sets no mark, and of the pod's subnet masquerades only the pod.
    fn is_nftables(&self) -> bool {
        self.backend.as_deref() == Some("nftables")
    }
}

impl PortMapping {
    /// One mapping for each of the pod's addresses that `hostIP` can reach.
    fn mappings(&self, pods: &[IpAddr]) -> Result<Vec<Mapping>> {
        let invalid = |key, value: &dyn std::fmt::Debug, remedy| {
            Error::new(format!("invalid {key} {value:?} in portMappings")).details(remedy)
        };
        let port = |key, value: i64| {
            let port = u16::try_from(value).ok().filter(|port| *port != 0);
            port.ok_or_else(|| invalid(key, &value, "use 1 to 65535"))
        };
        let host_port = port("hostPort", self.host_port)?;
        let pod_port = port("containerPort", self.container_port)?;
        let protocol = Protocol::parse(&self.protocol)
            .ok_or_else(|| invalid("protocol", &self.protocol, "use tcp, udp or sctp"))?;
        let parse = |text: &String| {
            let address = text.parse::<IpAddr>().map(|address| address.to_canonical());
            address.map_err(|_| invalid("hostIP", text, "use one IP address, or none"))
        };
        let host_ip = match self.host_ip.as_ref().map(parse).transpose() {
            // Kubernetes lets any text through. Upstream takes it for IPv6, and the pod starts.
            Err(error) if pods.iter().all(IpAddr::is_ipv4) => {
                warn(Err(error));
                return Ok(Vec::new());
            }
            parsed => parsed?,
        };
        let mapping = |&pod: &IpAddr| {
            let any: IpAddr = if pod.is_ipv4() {
                Ipv4Addr::UNSPECIFIED.into()
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            };
            let host = SocketAddr::new(host_ip.unwrap_or(any), host_port);
            let pod = SocketAddr::new(pod, pod_port);
            (host.is_ipv4() == pod.is_ipv4()).then_some(Mapping { protocol, host, pod })
        };
        Ok(pods.iter().filter_map(mapping).collect())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::nftables::Owner;
    use crate::protocol::Version;

    fn plan(mappings: Value) -> Result<Plan> {
        let previous = json!({
            "interfaces": [{"name": "eth0"}, {"name": "eth0", "sandbox": "/pod"}],
            "ips": [
                {"address": "10.0.0.1/24", "interface": 0},
                {"address": "10.0.0.2/24", "interface": 1},
                {"address": "10.0.0.3/24", "interface": 1},
                {"address": "fd00::2/64"},
            ],
        });
        let config = json!({"runtimeConfig": {"portMappings": mappings}});
        json::decode::<Config>(&config)?.plan(&Outcome::decode(&previous, Version::LATEST)?, "eth0")
    }

    #[test]
    fn each_family_gets_its_first_pod_address_and_the_first_mapping_of_a_port() {
        let plan = plan(json!([
            {"HostPort": 1, "ContainerPort": 80, "Protocol": "TCP", "HostIP": ""},
            {"hostPort": 1, "containerPort": 81, "protocol": "tcp", "hostIP": "0.0.0.0"},
            {"hostPort": 2, "containerPort": 80, "protocol": "17", "hostIP": "::"},
            {"hostPort": 3, "containerPort": 80, "protocol": "sctp", "hostIP": "::ffff:192.0.2.1"},
        ]));
        let mappings: Vec<_> = plan.unwrap().mappings.iter().map(Mapping::to_string).collect();
        let expected = [
            "0.0.0.0:1/tcp to 10.0.0.2:80",
            "[::]:1/tcp to [fd00::2]:80",
            "[::]:2/udp to [fd00::2]:80",
            "192.0.2.1:3/sctp to 10.0.0.2:80",
        ];
        assert_eq!(mappings, expected);
    }

    proptest! {
        #[test]
        fn a_mapping_is_refused_or_survives_the_table(
            ports in [-2..70_000i64, -2..70_000i64],
            protocol in "tcp|UDP|sctp|.{0,4}",
            host_ip in "|::|::1|127\\.0\\.0\\.1|.{0,9}",
        ) {
            let [host, pod] = ports;
            let asked = json!({"hostPort": host, "containerPort": pod, "protocol": protocol, "hostIP": host_ip});
            for mapping in plan(json!([asked])).unwrap_or_default().mappings {
                prop_assert_eq!([mapping.host, mapping.pod].map(|end| i64::from(end.port())), ports);
                let element = mapping.element(&Owner::default());
                prop_assert_eq!(Mapping::from_element(&element, mapping.family()), Some(mapping));
            }
        }
    }
}
