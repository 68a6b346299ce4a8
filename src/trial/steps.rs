//! The steps of a trial. All of this runs on the throwaway node.

use std::cell::Cell;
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
use serde_json::Value;

use super::expected::{Expected, Gateway};
use super::pod::{HOST_PORT, TrialPod, name_of};
use super::report::{Step, Verdict};
use super::script::{self, Script};
use super::stand_in::{self, PODS, Uplink};
use super::traffic::{Host, Patience};
use crate::catalog::Role;
use crate::node::Kind;

/// How long one call of a plugin may take.
const CALL_LIMIT: Duration = Duration::from_secs(15);
/// How long the kernel may take to bring a link up, to find a neighbour, or to remove a link.
const PATIENCE: Duration = Duration::from_secs(5);

const NODE_PORT: u16 = 9000;
const LAN_PORT: u16 = 9001;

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
    if script.list.takes(Command::Check) {
        pods.iter().for_each(|pod| run.check(pod));
    }
    pods.retain(|pod| {
        run.step(format!("DEL {}", pod.label), &expected.connector, |run| run.del(pod))
    });
    run.look_for_leftovers(&pods);
    Ok(run.steps)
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

    /// Under CRI-O and Nomad a failed CHECK costs the workload, and an unknown runtime may be Nomad.
    /// containerd sends none, so there a failure is only shown. It is not even tried on a pod with a
    /// hostPort or without bandwidth limits, which plugins 1.1 always fail.
    fn check(&mut self, pod: &TrialPod) {
        let Script { runtime, expected, .. } = self.script;
        let is_harmless = matches!(runtime, Kind::Containerd1 | Kind::Containerd2);
        if self.has_hung || is_harmless && !pod.has_limits {
            return;
        }
        let mut call = pod.call.clone();
        // CRI-O forwards hostPorts itself.
        if *runtime != Kind::Unknown {
            call.capability_args.remove("portMappings");
        }
        let check = |run: &mut Self| run.call_each(Command::Check, &call, Some(&pod.result));
        let has_passed = self.step(format!("CHECK {}", pod.label), &expected.connector, check);
        let Some(step) = self.steps.last_mut().filter(|_| !has_passed) else { return };
        if is_harmless {
            step.result = Verdict::Harmless;
            step.notes.push("containerd sends no CHECK".into());
            // DEL must still be tried.
            self.has_hung = false;
        } else if *runtime == Kind::Unknown {
            let note = "the runtime is unknown, and under Nomad a failed CHECK stops the workload";
            step.notes.push(note.into());
        }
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
                    if let Some((link, maker)) = pod.link_left()? {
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
