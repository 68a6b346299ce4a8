//! The rules that a pod's plugins made at its ADD, to judge by its cached configuration.

use std::net::IpAddr;
use std::path::Path;

use cni_shim_cni::caller::List;
use cni_shim_cni::json::Fields;
use cni_shim_entry::layout::COMMAND;
use cni_shim_kernel::nftables::Family;
use serde_json::Value;

use super::{Pod, Pods, files};
use crate::catalog::{self, Delegates, RuleKind};
use crate::node::input;
use crate::node::libcni::Cached;

/// One plugin of one attachment that keeps rules for it.
pub struct Duty<'a> {
    pub kind: RuleKind,
    pub cached: &'a Cached,
    /// That plugin alone, under its real name.
    pub list: List,
    /// The bundle that the meta-plugin form named for it.
    pub bundle: Option<String>,
    /// The pod's addresses that it made rules for.
    addresses: Vec<IpAddr>,
}

impl Pod {
    pub fn duties(&self) -> Vec<Duty<'_>> {
        let mut duties = Vec::new();
        for cached in &self.cached {
            let Ok(list) = List::parse(&cached.config) else { continue };
            duties.extend(list.plugins.iter().filter_map(|it| Duty::of(cached, &list, it.clone())));
        }
        duties
    }
}

impl<'a> Duty<'a> {
    fn of(cached: &'a Cached, list: &List, mut config: Value) -> Option<Self> {
        let mut bundle = None;
        if config.text("type")? == COMMAND {
            bundle = config.text("bundle").map(String::from);
            config["type"] = config.text("plugin")?.into();
        }
        let name = config.text("type")?;
        if catalog::get(name)?.delegates == Delegates::Flannel {
            let saved = files::saving_dir(name, &config)?.join(&cached.pod.container_id);
            config = serde_json::from_str(&input::read(&saved).ok()?).ok()?;
        }
        let kind = catalog::get(config.text("type")?)?.rules?;
        let is_wanted = |address: &IpAddr| match kind {
            RuleKind::HostPort => has_mapping(cached, &config, Family::of(*address)),
            RuleKind::Masquerade => config.field("ipMasq") == true,
            RuleKind::Firewall => {
                config.text("backend").map_or(!has_firewalld(), |it| it == "iptables")
            }
        };
        let addresses = cached.outcome.addresses_of(&cached.pod.ifname).map(|it| it.ip());
        let addresses = Vec::from_iter(addresses.filter(is_wanted));
        let list = List { plugins: vec![config], ..list.clone() };
        (!addresses.is_empty()).then_some(Self { kind, cached, list, bundle, addresses })
    }

    pub fn plugin(&self) -> &str {
        self.list.plugin_name(0).unwrap_or_default()
    }

    /// Whether its rules are provably not in force.
    pub fn is_neglected(&self, pod: &Pod, pods: &Pods) -> bool {
        let Some(forwarded) = &pods.forwarded else { return false };
        let has_rule = |address: &IpAddr| {
            pod.rules.iter().any(|rule| {
                // portmap serves only the first address of each family.
                let is_for_it = rule.address.is_some_and(|it| self.addresses.contains(&it));
                rule.kind == self.kind
                    && rule.is_hooked
                    && rule.family == Family::of(*address)
                    && is_for_it
            })
        };
        match self.kind {
            RuleKind::Firewall => !self.addresses.iter().all(|it| forwarded.contains(it)),
            RuleKind::Masquerade => !self.addresses.iter().all(has_rule),
            RuleKind::HostPort => {
                !self.addresses.iter().all(has_rule) && !self.has_successor(pod, pods)
            }
        }
    }

    /// Whether another live pod serves one of its ports. Then its rules went by a DEL, even if no
    /// record says so.
    fn has_successor(&self, pod: &Pod, pods: &Pods) -> bool {
        let mappings =
            self.cached.pod.capability_args.get("portMappings").and_then(Value::as_array);
        let others = pods.all.iter().filter(|it| it.id != pod.id && it.state == super::State::Live);
        let mut served =
            others.flat_map(|it| &it.rules).filter(|it| it.is_hooked).filter_map(|it| it.port);
        served.any(|port| {
            mappings.into_iter().flatten().any(|it| {
                let host = it.text("hostIP").and_then(|it| it.parse::<IpAddr>().ok());
                let protocol = it.text("protocol").unwrap_or("tcp").to_lowercase();
                port.to_string() == format!("{}/{protocol}", it.field("hostPort"))
                    && port.address == host.filter(|it| !it.is_unspecified())
            })
        })
    }
}

fn has_mapping(cached: &Cached, config: &Value, family: Family) -> bool {
    let passed = cached.pod.capability_args.get("portMappings");
    let passed = passed.filter(|_| config.field("capabilities")["portMappings"] == true);
    let mappings = passed.and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    mappings.iter().any(|mapping| {
        let host = mapping.text("hostIP").and_then(|it| it.parse::<IpAddr>().ok());
        host.is_none_or(|host| Family::of(host.to_canonical()) == family)
    })
}

/// With no `backend`, the firewall plugin hands the pod to firewalld if that runs.
fn has_firewalld() -> bool {
    Path::new("/run/firewalld").exists()
}
