//! Frees what dead pods hold.
//!
//! A pod that a cache lists gets the DEL that the runtime never sent. Whatever is left after that,
//! and all that a pod without a cache file holds, is then freed piece by piece.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use cni_shim_cni::caller::{self, Command, List};
use cni_shim_cni::json::Fields;
use cni_shim_cni::{Call, Outcome, Version, host_local};
use serde_json::{Value, json};

use super::plugins::Plugins;
use super::stand_in::StandIn;
use super::{Item, Options, RUN_DIR, Subject, holdings, table};
use crate::catalog::RuleKind;
use crate::node::libcni::Cached;
use crate::os;
use crate::pods::{Backend, Diagnosis, Lease, Owner, Pod, Pods, State};

/// How many pods are freed at once. Plugins spend most of their time waiting for the kernel.
const WORKERS: usize = 8;
/// The version of the requests that are made up here. Every release since 0.7 speaks it.
const CNI_VERSION: &str = "0.4.0";

pub fn dead_pods(options: &Options, diagnosis: &Diagnosis) -> Vec<Item> {
    let item = |pod: &Pod| {
        Item::due(Subject::DeadPod, format!("free {}", holdings(pod)), &pod.reason).about(&pod.id)
    };
    let (recent, due): (Vec<_>, Vec<_>) =
        diagnosis.leaking().partition(|pod| pod.is_recent(options.grace));
    let grace = humantime::format_duration(options.grace);
    let why = format!(
        "it is dead, but within the grace of {grace}, in which the runtime may send its DEL"
    );
    let mut items = Vec::from_iter(recent.into_iter().map(|pod| item(pod).left(&why)));
    if options.dry_run || due.is_empty() {
        items.extend(due.into_iter().map(item));
        return items;
    }

    let plugins = Plugins::new(options, &diagnosis.pods);
    let mut errors = in_parallel(&due, |pod| delete(&plugins, pod, &diagnosis.pods));
    let pods = options.read_pods();
    let rest = due.iter().filter_map(|pod| pods.get(&pod.id.container));
    let rest = Vec::from_iter(rest.filter(|pod| pod.state == State::Dead && pod.holds_anything()));
    for (container, error) in in_parallel(&rest, |pod| free_pieces(&plugins, pod, &pods)) {
        errors.entry(container).or_insert(error);
    }
    let mut pods = if rest.is_empty() { pods } else { options.read_pods() };
    // With no native plugin left, as after k3s-uninstall.sh, its rules can go only with the table.
    if due
        .iter()
        .filter_map(|pod| pods.get(&pod.id.container))
        .flat_map(|pod| &pod.rules)
        .any(|it| it.backend == Backend::Native)
        && let Some(retired) = table::retire(options, &pods)
    {
        items.push(retired);
        pods = options.read_pods();
    }

    // What counts is whether anything is left: a DEL can fail after it has done its work.
    items.extend(due.into_iter().map(|pod| {
        let left =
            pods.get(&pod.id.container).filter(|it| it.state == State::Dead && it.holds_anything());
        let error = |left: &Pod| {
            let silent = || anyhow!("the plugins left {} in place", holdings(left));
            errors.remove(&pod.id.container).unwrap_or_else(silent)
        };
        item(pod).tried(left.map(error).map_or(Ok(()), Err))
    }));
    items
}

/// Returns the errors, by container. A pod whose files have changed since it was judged is passed
/// over: the runtime has sent its DEL, and may be using its ID again.
fn in_parallel(
    pods: &[&Pod],
    work: impl Fn(&Pod) -> Result<()> + Sync,
) -> BTreeMap<String, anyhow::Error> {
    let error = |pod: &&Pod| match pod.has_changed() {
        true => None,
        false => Some((pod.id.container.clone(), work(pod).err()?)),
    };
    os::in_parallel(pods, WORKERS, error).into_iter().collect()
}

/// Sends the DEL of each cached attachment. multus's delegates get one only if multus sent none.
fn delete(plugins: &Plugins, pod: &Pod, pods: &Pods) -> Result<()> {
    let results = pod.cached.iter().filter(|it| it.is_unchanged()).map(|cached| {
        if let Ok(mut list) = List::parse(&cached.config) {
            list.plugins.retain(|plugin| has_work(plugin, &list.name, pod, pods));
            // The path of its namespace may be another pod's by now.
            let call = caller::Pod { netns: String::new(), ..cached.pod.clone() };
            for index in (0..list.plugins.len()).rev() {
                // The runtime has sent the DEL itself, and may be using the ID for a new pod.
                if !cached.is_unchanged() {
                    return Ok(());
                }
                let result = own_result(cached, pod, pods);
                plugins.as_runtime().one(Command::Del, &list, index, &call, result.as_ref())?;
            }
        }
        if cached.is_unchanged() { remove(&cached.path) } else { Ok(()) }
    });
    Vec::from_iter(results).into_iter().collect()
}

/// Starting a plugin costs more than all else here, so those that provably hold nothing are left out.
fn has_work(plugin: &Value, network: &str, pod: &Pod, pods: &Pods) -> bool {
    match plugin.text("type") {
        Some("portmap") => {
            pods.forwarded.is_none() || pod.rules.iter().any(|it| it.kind == RuleKind::HostPort)
        }
        Some("bandwidth") => has_shaping_link(network, pod, pods),
        _ => true,
    }
}

/// bandwidth names its link after the network and the container.
fn has_shaping_link(network: &str, pod: &Pod, pods: &Pods) -> bool {
    let call = Call::new(json!({"name": network, "cniVersion": CNI_VERSION}), Version::V0_4_0);
    let name = call.map(|call| format!("bwp{:.12}", call.container_hash(&pod.id.container)));
    name.is_ok_and(|name| pods.host_links.contains(&name))
}

/// The cached result, without the addresses that have passed to other pods. The firewall plugin
/// removes rules by address, whoever has it.
fn own_result(cached: &Cached, pod: &Pod, pods: &Pods) -> Option<Value> {
    let mut outcome: Outcome = cached.outcome.clone();
    outcome.ips.retain(|ip| pods.is_only_user(pod, &cached.network, ip.address.ip()));
    match outcome == cached.outcome {
        true => cached.result.clone(),
        false => outcome.encode(Version::LATEST).ok(),
    }
}

/// The leases go last. While one stands, no new pod gets the address that a stale rule leads to.
fn free_pieces(plugins: &Plugins, pod: &Pod, pods: &Pods) -> Result<()> {
    let owners = BTreeSet::from_iter(pod.rules.iter().map(|it| (it.kind, it.backend, &it.owner)));
    let mut results = Vec::from_iter(
        owners
            .into_iter()
            .take_while(|_| !pod.has_changed())
            .map(|(kind, backend, owner)| remove_rules(plugins, pod, kind, backend, owner)),
    );
    if pod.has_changed() {
        return Ok(());
    }
    for lease in &pod.leases {
        // If these fail, nothing on the node will lead to them again. They only cost memory.
        let _ = remove_by_lease(plugins, pod, pods, lease);
    }
    // A DEL that failed is tried again, and flannel then needs its file.
    let saved = pod.saved.iter().filter(|it| pod.cached.is_empty() && !it.is_damaged);
    results.extend(saved.map(|it| remove(&it.path)));
    results.extend(pod.leases.iter().map(release));
    results.into_iter().collect()
}

/// Plugins remove rules by their owner, so the rest of the request can be made up.
fn remove_rules(
    plugins: &Plugins,
    pod: &Pod,
    kind: RuleKind,
    backend: Backend,
    owner: &Owner,
) -> Result<()> {
    // Upstream's nftables hostPorts name no network, and its iptables rules no interface.
    let or =
        |text: &str, default: &str| if text.is_empty() { default.into() } else { text.to_owned() };
    let (network, interface) = (or(&owner.network, "any"), or(&owner.interface, "eth0"));
    let mut call = call_for(pod, &interface);
    let mut _stand_in = None;
    let mut config = json!({"type": "portmap", "capabilities": {"portMappings": true}});
    if kind == RuleKind::HostPort {
        let mapping = json!({"hostPort": 1, "containerPort": 1, "protocol": "tcp"});
        call.capability_args.insert("portMappings".into(), json!([mapping]));
        if backend == Backend::Nftables {
            config["backend"] = "nftables".into();
        }
    } else {
        // Upstream's bridge goes on to the rules only after an IPAM plugin's DEL.
        let ipam = json!({"type": "host-local", "subnet": "192.0.2.0/24", "dataDir": RUN_DIR});
        config = json!({"type": "bridge", "ipMasq": true, "ipam": ipam});
        if backend != Backend::Native {
            let rules = pod.rules.iter().filter(|it| it.kind == kind && it.owner == *owner);
            let addresses = BTreeSet::from_iter(rules.filter_map(|it| it.address));
            let stand_in = StandIn::new(&interface, &Vec::from_iter(addresses))?;
            call.netns.clone_from(&stand_in.path);
            _stand_in = Some(stand_in);
        }
    }
    let list = list_of(&network, config);
    let builds = plugins.builds_for(pod, list.plugin_name(0).unwrap_or_default(), backend)?;
    Ok(plugins.straight_to(builds.first().copied()).del(&list, &call, None)?)
}

/// Removes what names no container, and can be found only from the lease: the firewall plugin's
/// rules for the address, and bandwidth's link.
fn remove_by_lease(plugins: &Plugins, pod: &Pod, pods: &Pods, lease: &Lease) -> Result<()> {
    let (network, call) =
        (lease.network(), call_for(pod, lease.interface.as_deref().unwrap_or("eth0")));
    let del = |config, result: Option<&Value>| {
        plugins.as_runtime().del(&list_of(&network, config), &call, result)
    };
    if pods.forwarded.as_ref().is_some_and(|all| all.contains(&lease.address))
        && pods.is_only_user(pod, &network, lease.address)
    {
        del(
            json!({"type": "firewall", "backend": "iptables"}),
            Some(&result_with(lease.address)?),
        )?;
    }
    if has_shaping_link(&network, pod, pods) {
        del(json!({"type": "bandwidth"}), None)?;
    }
    Ok(())
}

/// Removes a lease under host-local's lock, if it still names the same container.
pub fn release(lease: &Lease) -> Result<()> {
    let Some(store) = host_local::Store::open(lease.dir.clone())? else { return Ok(()) };
    if lease.is_unchanged() {
        store.release(lease.address)?;
    }
    Ok(())
}

fn call_for(pod: &Pod, interface: &str) -> caller::Pod {
    caller::Pod {
        container_id: pod.id.container.clone(),
        ifname: interface.into(),
        ..caller::Pod::default()
    }
}

fn list_of(network: &str, plugin: Value) -> List {
    List {
        name: network.into(),
        cni_version: CNI_VERSION.into(),
        plugins: vec![plugin],
        ..List::default()
    }
}

fn result_with(address: IpAddr) -> Result<Value> {
    let ip = cni_shim_cni::IpConfig { interface: None, address: address.into(), gateway: None };
    Ok(Outcome { ips: vec![ip], ..Outcome::default() }.encode(Version::V0_4_0)?)
}

fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    }
}
