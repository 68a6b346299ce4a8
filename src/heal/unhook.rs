//! Removes a dead pod's rules, in the back end that has them and with a build that can.
//!
//! Plugins remove rules by their owner or their address, so the rest of each request is made up. It
//! needs no cache file.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, Result};
use cni_shim_cni::caller::{self, Cause, Command, List};
use cni_shim_cni::{IpConfig, Outcome, Version};
use serde_json::{Value, json};

use super::address::NO_LEASES;
use super::plugins::Request;
use super::stand_in::StandIn;
use super::turn::Turn;
use crate::catalog::RuleKind;
use crate::pods::{Backend, Owner, Pod, Rule};

/// Every release since 0.7 speaks it.
const CNI_VERSION: Version = Version::V0_4_0;

/// A failure of one plugin does not keep the others from their work.
pub fn remove_rules(turn: &Turn, pod: &Pod) -> Result<()> {
    let mut groups = BTreeMap::<_, BTreeSet<IpAddr>>::new();
    for rule in &pod.rules {
        groups.entry((rule.kind, rule.backend, &rule.owner)).or_default().extend(rule.address);
    }
    let mut outcome = Ok(());
    for ((kind, backend, owner), addresses) in groups {
        let removed = remove(turn, pod, kind, backend, owner, &Vec::from_iter(addresses))?;
        let rules = pod.rules.iter().filter(|it| (it.kind, it.backend) == (kind, backend));
        outcome = outcome.and(removed.with_context(|| by_hand(rules)));
    }
    outcome
}

/// What to say of rules that a plugin has not removed.
pub fn by_hand<'a>(rules: impl Iterator<Item = &'a Rule>) -> String {
    let places = rules.map(|rule| format!("its {} rules in {}", rule.kind, rule.table()));
    let places = crate::text::list(BTreeSet::from_iter(places));
    format!("its address stays reserved until the plugin works, or you delete {places}")
}

fn remove(
    turn: &Turn,
    pod: &Pod,
    kind: RuleKind,
    backend: Backend,
    owner: &Owner,
    addresses: &[IpAddr],
) -> Result<Result<(), caller::Failure>> {
    // Upstream's nftables hostPorts name no network, and its iptables rules no interface.
    let or = |text: &str, default: &str| if text.is_empty() { default } else { text }.to_owned();
    let mut attachment = caller::Pod {
        container_id: or(&pod.id.container, "none"),
        ifname: or(&owner.interface, "eth0"),
        ..caller::Pod::default()
    };
    let (mut result, mut _stand_in) = (None, None);
    let config = match kind {
        RuleKind::HostPort => {
            let mapping = json!({"hostPort": 1, "containerPort": 1, "protocol": "tcp"});
            let mut config =
                json!({"type": "portmap", "runtimeConfig": {"portMappings": [mapping]}});
            if backend == Backend::Nftables {
                config["backend"] = "nftables".into();
            }
            config
        }
        RuleKind::Firewall => {
            if !addresses.iter().all(|address| pod.has_lease(*address)) {
                turn.alone()?;
            }
            result = Some(result_with(addresses)?);
            json!({"type": "firewall", "backend": "iptables"})
        }
        RuleKind::Masquerade => {
            if backend != Backend::Native {
                let stand_in = _stand_in.insert(StandIn::new(&attachment.ifname, addresses)?);
                attachment.netns.clone_from(&stand_in.path);
            }
            // Upstream's bridge goes on to the rules only after an IPAM plugin's DEL.
            let ipam =
                json!({"type": "host-local", "subnet": "192.0.2.0/24", "dataDir": NO_LEASES});
            json!({"type": "bridge", "ipMasq": true, "ipam": ipam})
        }
    };
    let (name, cni_version) = (or(&owner.network, "any"), CNI_VERSION.as_str().into());
    let list = &List { name, cni_version, plugins: vec![config], ..List::default() };
    let builds = turn.plugins.builds_for(pod, list.plugin_name(0).unwrap_or_default(), backend);
    let (attachment, result, backend) = (&attachment, result.as_ref(), Some(backend));
    let del = |build| {
        turn.call(&Request { command: Command::Del, pod, list, attachment, result, build, backend })
    };
    let first = del(builds.first().copied())?;
    match (&first, builds.get(1)) {
        (Err(failure), Some(other)) if !matches!(failure.cause, Cause::TimedOut) => {
            Ok(del(Some(other))?.or(first))
        }
        _ => Ok(first),
    }
}

fn result_with(addresses: &[IpAddr]) -> Result<Value> {
    let ip =
        |address: &IpAddr| IpConfig { interface: None, address: (*address).into(), gateway: None };
    Ok(Outcome { ips: addresses.iter().map(ip).collect(), ..Outcome::default() }
        .encode(CNI_VERSION)?)
}
