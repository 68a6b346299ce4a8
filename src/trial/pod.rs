//! A trial pod: what the runtime would pass for it, and what it has got.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use cni_shim_cni::caller::Pod;
use cni_shim_cni::{IpConfig, Outcome};
use cni_shim_kernel::nftables::Family;
use cni_shim_kernel::rtnl::Rtnl;
use ipnetwork::IpNetwork;
use serde_json::{Map, Value, json};

use super::expected::Expected;
use super::stand_in::PODS;
use super::traffic::Host;
use crate::catalog::Role;

pub const HOST_PORT: u16 = 8080;
const FIRST_POD_PORT: u16 = 9002;

pub struct TrialPod {
    pub label: String,
    pub host: Host,
    pub call: Pod,
    pub has_host_port: bool,
    pub has_limits: bool,
    /// Its veth on the node, if the trial connects it.
    pub veth: String,
    /// The result of its ADD, as the last plugin printed it and as it reads.
    pub result: Value,
    pub outcome: Outcome,
    /// The addresses of the result that its interface really has.
    ips: Vec<IpConfig>,
    /// Its links on the node, each with the first plugin that listed it.
    pub node_links: BTreeMap<String, String>,
}

impl TrialPod {
    /// The first pod has a hostPort and the last has bandwidth limits. So on a node that can do
    /// only one of the two, one pod still takes the trial.
    pub fn new(index: usize, count: usize, expected: &Expected) -> Result<Self> {
        let (id, has_host_port, has_limits) = (PODS[index], index == 0, index + 1 == count);
        let host = Host::create(&format!("pod{}", index + 1), FIRST_POD_PORT + index as u16)?;
        // The keys and the burst are containerd's.
        let mut capability_args = Map::new();
        if has_host_port {
            let mapping = json!({"HostPort": HOST_PORT, "ContainerPort": host.port, "Protocol": "tcp", "HostIP": ""});
            capability_args.insert("portMappings".into(), json!([mapping]));
        }
        if has_limits {
            let (rate, burst) = (100_000_000, u32::MAX);
            let limits = json!({"IngressRate": rate, "IngressBurst": burst, "EgressRate": rate, "EgressBurst": burst});
            capability_args.insert("bandwidth".into(), limits);
        }
        if let Some(offer) = &expected.offer {
            capability_args.insert(offer.capability.into(), offer.value.clone());
        }
        let args = [
            ("IgnoreUnknown", "1"),
            ("K8S_POD_NAMESPACE", "cni-shim"),
            ("K8S_POD_NAME", id),
            ("K8S_POD_INFRA_CONTAINER_ID", id),
        ];
        let call = Pod {
            container_id: id.into(),
            netns: host.path.clone(),
            ifname: if expected.role == Some(Role::Loopback) { "lo" } else { "eth0" }.into(),
            args: args.map(|(key, value)| (key.into(), value.into())).into(),
            capability_args,
        };
        let (label, veth) = (format!("pod {}", index + 1), format!("trial-pod{}", index + 1));
        Ok(Self {
            label,
            host,
            call,
            has_host_port,
            has_limits,
            veth,
            result: Value::Null,
            outcome: Outcome::default(),
            ips: Vec::new(),
            node_links: BTreeMap::new(),
        })
    }

    pub fn ip(&self, family: Family) -> Option<&IpConfig> {
        self.ips.iter().find(|ip| Family::of(ip.address.ip()) == family)
    }

    /// Fills `ips` in, and fails unless they have every family that is expected.
    pub fn find_addresses(&mut self, expected: &Expected) -> Result<()> {
        let (pod, ifname) = (self.host.netns.enter(Rtnl::open)?, &self.call.ifname);
        let link = pod.link_by_name(ifname)?.with_context(|| format!("the pod has no {ifname}"))?;
        let present = pod.addresses(&link)?;
        let is_present = |address: IpNetwork| present.iter().any(|it| it.cidr.ip() == address.ip());
        let claimed = Vec::from_iter(self.outcome.addresses_of(ifname));
        self.ips = self.outcome.ips.clone();
        self.ips.retain(|ip| claimed.contains(&ip.address) && is_present(ip.address));
        if let Some(address) = claimed.into_iter().find(|address| !is_present(*address)) {
            bail!("the result has {address}, and the pod's {ifname} has not");
        }
        for family in expected.families.iter().copied() {
            ensure!(self.ip(family).is_some(), "the result has no {} address", name_of(family));
        }
        Ok(())
    }

    /// A link of the pod that is still there, and for a link on the node the plugin that made it.
    pub fn link_left(&self) -> Result<Option<(&String, Option<&String>)>> {
        let (node, own) = (Rtnl::open()?, self.host.netns.enter(Rtnl::open)?);
        if own.link_by_name(&self.call.ifname)?.is_some() {
            return Ok(Some((&self.call.ifname, None)));
        }
        for (name, maker) in &self.node_links {
            // A bridge is shared by all pods, and stays.
            if node.link_by_name(name)?.is_some_and(|link| link.kind != "bridge") {
                return Ok(Some((name, Some(maker))));
            }
        }
        Ok(None)
    }
}

pub fn name_of(family: Family) -> &'static str {
    match family {
        Family::V4 => "IPv4",
        Family::V6 => "IPv6",
    }
}
