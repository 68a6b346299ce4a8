//! The steps of a trial. All of this runs on the throwaway node.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cni_shim_cni::caller::{Caller, Cause, Command, Failure, Pod};
use cni_shim_cni::{IpConfig, Outcome, Version};
use cni_shim_kernel::nftables::Family;
use cni_shim_kernel::rtnl::Rtnl;
use ipnetwork::IpNetwork;
use serde_json::{Map, Value, json};

use super::expected::{Expected, Gateway};
use super::report::Step;
use super::script::{self, Script};
use super::stand_in::{self, PODS, Subnet, Uplink};
use super::traffic::{Host, Patience};
use crate::catalog::Role;

/// How long one call of a plugin may take.
const CALL_LIMIT: Duration = Duration::from_secs(15);
/// How long the kernel may take to bring a link up, to find a neighbour, or to remove a link.
const PATIENCE: Duration = Duration::from_secs(5);

const HOST_PORT: u16 = 8080;
const NODE_PORT: u16 = 9000;
const LAN_PORT: u16 = 9001;
const FIRST_POD_PORT: u16 = 9002;

/// Sets the throwaway node's network up, and takes the steps. An error means that no plugin has run.
pub fn take(script: &Script, uplink: &Uplink, env: &[(OsString, OsString)]) -> Result<Vec<Step>> {
    let expected = &script.expected;
    let (node, lan) = (Host::node(NODE_PORT)?, Host::create("lan", LAN_PORT)?);
    if expected.role != Some(Role::Loopback) {
        uplink.connect(&lan.netns, &expected.families)?;
    }
    let count = if expected.is_single { 1 } else { PODS.len() };
    let pods = (0..count).map(|index| TrialPod::new(index, count, expected));
    let mut pods = pods.collect::<Result<Vec<_>>>()?;
    let mut run = Run {
        script,
        env,
        node,
        lan,
        steps: Vec::new(),
        suspect: String::new(),
        calls: Cell::new(0),
        has_hung: false,
        patience: Patience(PATIENCE),
    };

    if script.list.takes(Command::Status) {
        let status = |run: &mut Run| run.call_each(Command::Status, &Pod::default(), None);
        run.step("STATUS".into(), &expected.connector, status);
    }
    // A step that fails rules out only those that depend on it, so that a fault which both tables
    // have hides as little as possible.
    pods.retain_mut(|pod| run.add(pod));
    run.send_traffic(&pods);
    // Plugins 1.1 fail the CHECK of a pod that has a hostPort or lacks bandwidth limits. That harms
    // only where the runtime sends CHECK, and CRI-O, which does, forwards hostPorts itself.
    let is_checked = |pod: &&TrialPod| script.is_checked_by_runtime || pod.has_limits;
    for pod in pods.iter().filter(is_checked).filter(|_| script.list.takes(Command::Check)) {
        let mut call = pod.call.clone();
        call.capability_args.remove("portMappings");
        let check = |run: &mut Run| run.call_each(Command::Check, &call, Some(&pod.result));
        run.step(format!("CHECK {}", pod.label), &expected.connector, check);
    }
    pods.retain(|pod| {
        run.step(format!("DEL {}", pod.label), &expected.connector, |run| run.del(pod))
    });
    run.look_for_leftovers(&pods);
    Ok(run.steps)
}

struct TrialPod {
    label: String,
    host: Host,
    call: Pod,
    has_host_port: bool,
    has_limits: bool,
    /// Its veth on the node, if the trial connects it.
    veth: String,
    /// The result of its ADD, as the last plugin printed it and as it reads.
    result: Value,
    outcome: Outcome,
    /// The addresses of the result that its interface really has.
    ips: Vec<IpConfig>,
    /// Its links on the node, each with the first plugin that listed it.
    node_links: BTreeMap<String, String>,
}

impl TrialPod {
    /// The first pod has a hostPort and the last has bandwidth limits. So on a node that can do
    /// only one of the two, one pod still takes the trial.
    fn new(index: usize, count: usize, expected: &Expected) -> Result<Self> {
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
        if let Some(capability) = expected.addresses_from {
            let address = |host| Subnet::Pods.address(Family::V4, host).to_string();
            let offer = if capability == "ips" {
                json!(address(2))
            } else {
                json!([{"subnet": address(0)}])
            };
            capability_args.insert(capability.into(), json!([offer]));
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

    fn ip(&self, family: Family) -> Option<&IpConfig> {
        self.ips.iter().find(|ip| Family::of(ip.address.ip()) == family)
    }

    /// Fills `ips` in, and fails unless they have every family that is expected.
    fn find_addresses(&mut self, expected: &Expected) -> Result<()> {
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
}

struct Run<'a> {
    script: &'a Script,
    env: &'a [(OsString, OsString)],
    node: Host,
    lan: Host,
    steps: Vec<Step>,
    /// The plugin whose work the present step tests.
    suspect: String,
    /// How many calls have succeeded in the present step.
    calls: Cell<usize>,
    /// A plugin has hung. No more steps are taken, as each could cost as much time.
    has_hung: bool,
    patience: Patience,
}

impl Run<'_> {
    /// Takes a step, and returns whether it passed. It tests the work of `plugin`, unless it fails
    /// in a call of another.
    fn step(
        &mut self,
        step: String,
        plugin: &str,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> bool {
        if self.has_hung {
            return false;
        }
        self.suspect = plugin.into();
        let start = Instant::now();
        let fault = work(self).err();
        let mut step = Step { calls: self.calls.take(), ..Step::new(step, start.elapsed()) };
        if let Some(fault) = &fault {
            let (plugin, error) = match fault.downcast_ref::<Failure>() {
                Some(Failure { plugin, cause: Cause::TimedOut, .. }) => {
                    self.has_hung = true;
                    (&**plugin, format!("it hangs: no answer within {} s", CALL_LIMIT.as_secs()))
                }
                Some(Failure { plugin, cause, .. }) => (&**plugin, cause.to_string()),
                None => (&*self.suspect, format!("{fault:#}")),
            };
            step.fail(plugin, &error);
        }
        self.steps.push(step);
        fault.is_none()
    }

    fn call(
        &self,
        command: Command,
        index: usize,
        pod: &Pod,
        previous: Option<&Value>,
    ) -> Result<Option<Value>> {
        let cni_path = vec![script::bin_dir(index)];
        let caller = Caller { cni_path, timeout: CALL_LIMIT, env: self.env.into() };
        let result = caller.one(command, &self.script.list, index, pod, previous)?;
        self.calls.set(self.calls.get() + 1);
        Ok(result)
    }

    /// Calls the plugins in order, and for DEL in reverse order.
    fn call_each(&self, command: Command, pod: &Pod, result: Option<&Value>) -> Result<()> {
        let mut order = Vec::from_iter(0..self.script.list.plugins.len());
        if command == Command::Del {
            order.reverse();
        }
        order.into_iter().try_for_each(|index| self.call(command, index, pod, result).map(drop))
    }

    /// Returns whether the ADD succeeded.
    fn add(&mut self, pod: &mut TrialPod) -> bool {
        let Script { list, expected, is_wired_by_trial, .. } = self.script;
        let is_added = self.step(format!("ADD {}", pod.label), &expected.connector, |run| {
            let mut result = None;
            for index in 0..list.plugins.len() {
                result = run.call(Command::Add, index, &pod.call, result.as_ref())?;
                if let Some(result) = result.as_mut().filter(|_| index == 0 && *is_wired_by_trial) {
                    let addresses = Outcome::of_result(result)?;
                    let wired = stand_in::wire(&pod.call, &pod.host.netns, &pod.veth, addresses)?;
                    *result = wired.encode(list.version().unwrap_or(Version::LATEST))?;
                }
                pod.result = result.clone().unwrap_or_default();
                pod.outcome = Outcome::of_result(&pod.result)?;
                let plugin = list.plugin_name(index).unwrap_or_default();
                for link in pod.outcome.interfaces.iter().filter(|it| it.sandbox.is_empty()) {
                    pod.node_links.entry(link.name.clone()).or_insert(plugin.into());
                }
            }
            Ok(())
        });
        if is_added && expected.role != Some(Role::Loopback) {
            let what = if expected.families.is_empty() { "interface" } else { "address" };
            let step = format!("{what} of {}", pod.label);
            self.step(step, &expected.connector, |_| pod.find_addresses(expected));
        }
        is_added
    }

    fn del(&self, pod: &TrialPod) -> Result<()> {
        self.call_each(Command::Del, &pod.call, Some(&pod.result))?;
        if self.script.is_wired_by_trial {
            let node = Rtnl::open()?;
            node.delete_link(&node.link(&pod.veth)?)?;
        }
        Ok(())
    }

    fn send_traffic(&mut self, pods: &[TrialPod]) {
        let expected = &self.script.expected;
        if let (Some(Role::Loopback), [pod]) = (expected.role, pods) {
            self.step("pod 1 to itself".into(), &expected.connector, |_| {
                // Unlike other links, `lo` works as soon as it is up.
                pod.host.connect(
                    Ipv4Addr::LOCALHOST.into(),
                    pod.host.port,
                    &mut Patience(Duration::ZERO),
                )
            });
        }
        for family in expected.families.iter().copied().filter(|_| !expected.reroutes) {
            let named = |path: String| format!("{path} ({})", name_of(family));
            let pods: Vec<_> = pods.iter().filter_map(|pod| Some((pod, pod.ip(family)?))).collect();
            for (pod, ip) in &pods {
                if let Some(gateway) = gateway_of(ip, expected) {
                    let step = named(format!("{} to gateway", pod.label));
                    self.step(step, &expected.connector, |run| run.reach_gateway(pod, gateway));
                }
            }
            if let ([(first, _), (second, ip)], false) = (&pods[..], expected.isolates) {
                self.step(named("pod 1 to pod 2".into()), &expected.connector, |run| {
                    first.host.connect(ip.address.ip(), second.host.port, &mut run.patience)
                });
            }
            let Some((pod, _)) = pods.first().filter(|_| reaches_lan(expected, family)) else {
                continue;
            };
            // The LAN host has no route to the pods, so it can answer only a masqueraded one.
            if expected.masquerades {
                self.step(named("pod to LAN".into()), &expected.connector, |run| {
                    pod.host.connect(
                        stand_in::lan_address(family).ip(),
                        LAN_PORT,
                        &mut run.patience,
                    )
                });
            }
            if let Some(mapper) = expected.port_mapper.as_ref().filter(|_| pod.has_host_port) {
                self.step(named("LAN to hostPort".into()), mapper, |run| {
                    run.reach_host_port(family)
                });
            }
        }
    }

    fn reach_gateway(&mut self, pod: &TrialPod, gateway: IpNetwork) -> Result<()> {
        let mut port = self.node.port;
        if self.script.expected.gateway == Gateway::Lan {
            stand_in::add_lan_gateway(&self.lan.netns, gateway)?;
            port = self.lan.port;
        }
        pod.host.connect(gateway.ip(), port, &mut self.patience)
    }

    fn reach_host_port(&mut self, family: Family) -> Result<()> {
        self.lan.connect(stand_in::node_address(family).ip(), HOST_PORT, &mut self.patience)
    }

    /// `pods` have had their DEL.
    fn look_for_leftovers(&mut self, pods: &[TrialPod]) {
        let Script { expected, root, .. } = self.script;
        if pods.is_empty() || expected.role == Some(Role::Loopback) {
            return;
        }
        if let Some(ipam) = &expected.ipam {
            self.step("no lease left".into(), ipam, |_| {
                let dirs =
                    root.private.iter().map(PathBuf::as_path).chain([Path::new("/var/lib/cni")]);
                dirs.into_iter().try_for_each(|dir| ensure_no_files(dir, pods))
            });
        }
        self.step("no link left".into(), &expected.connector, |run| {
            // The kernel removes a link a moment after it is asked to.
            run.patience.retry(|_| {
                for pod in pods {
                    if let Some((link, maker)) = link_left(pod)? {
                        run.suspect = maker.unwrap_or(&expected.connector).clone();
                        bail!("{link} is still there after DEL");
                    }
                }
                Ok(())
            })
        });
        let mut families =
            expected.families.iter().copied().filter(|it| reaches_lan(expected, *it));
        if let Some(mapper) = expected.port_mapper.as_ref().filter(|_| pods[0].has_host_port) {
            // Whatever made the mapping, the node gets the port's connections once it is gone.
            self.step("no mapping left".into(), mapper, |run| {
                run.node.listen(HOST_PORT)?;
                families
                    .try_for_each(|family| run.reach_host_port(family))
                    .context("the hostPort still leads to the pod")
            });
        }
    }
}

/// The gateway that a pod must be able to reach, with the prefix length of the pod's subnet.
fn gateway_of(ip: &IpConfig, expected: &Expected) -> Option<IpNetwork> {
    let is_reachable = |gateway: &IpAddr| match expected.gateway {
        Gateway::Unknown => false,
        Gateway::Node => true,
        Gateway::Lan => ip.address.contains(*gateway),
    };
    IpNetwork::new(ip.gateway.filter(is_reachable)?, ip.address.prefix()).ok()
}

fn reaches_lan(expected: &Expected, family: Family) -> bool {
    expected.gateway == Gateway::Node && expected.default_routes.contains(&family)
}

/// Plugins name a pod's files after its address or its container ID.
fn ensure_no_files(dir: &Path, pods: &[TrialPod]) -> Result<()> {
    for path in ["*", "*/*", "*/*/*"].iter().flat_map(|it| crate::node::input::matching(dir, it)) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_its = |pod: &TrialPod| {
            let is_its_address = |ip: &IpConfig| name.parse() == Ok(ip.address.ip());
            name == pod.call.container_id || pod.outcome.ips.iter().any(is_its_address)
        };
        ensure!(!pods.iter().any(is_its), "{} is still there after DEL", path.display());
    }
    Ok(())
}

/// A link of `pod` that is still there, and for a link on the node the plugin that made it.
fn link_left(pod: &TrialPod) -> Result<Option<(&String, Option<&String>)>> {
    let (node, own) = (Rtnl::open()?, pod.host.netns.enter(Rtnl::open)?);
    if own.link_by_name(&pod.call.ifname)?.is_some() {
        return Ok(Some((&pod.call.ifname, None)));
    }
    for (name, maker) in &pod.node_links {
        // A bridge is shared by all pods, and stays.
        if node.link_by_name(name)?.is_some_and(|link| link.kind != "bridge") {
            return Ok(Some((name, Some(maker))));
        }
    }
    Ok(None)
}

fn name_of(family: Family) -> &'static str {
    match family {
        Family::V4 => "IPv4",
        Family::V6 => "IPv6",
    }
}
