//! Measures chains of plugin calls side by side: Go called directly, and the native bundle through
//! the shim. Figures are printed as Markdown tables.

use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, thread};

pub use cni_shim_lab::measure::{Samples, heading};
use cni_shim_lab::{
    Attachment, Caller, Component, Netns, Run, files, network, node, sh, workspace,
};
use serde_json::{Value, json};

const FLANNEL: Component = Component::Upstream("flannel");
pub const FULL_NODE: usize = 110;
pub const AT_A_TIME: usize = 16;
pub const GO_DIR: &str = "/opt/go";
pub const STABLE_DIR: &str = "/opt/cni/bin";

/// For `main`: takes the static programs of `make build`, moves to a node and installs the bundle.
pub fn enter(also_needs: &[Component]) {
    if env::var_os("LAB_SHIM").is_none() {
        Command::new("make").arg("build").current_dir(workspace::root()).run().ok();
        // SAFETY: there is no other thread yet. `install --native` takes the bundle from beside it.
        unsafe { env::set_var("LAB_SHIM", workspace::profile_dir().join("cni-shim")) };
    }
    let mut needs = vec![Component::Shim, Component::Plugins19, Component::Program("time")];
    needs.extend(also_needs);
    needs.extend(FLANNEL.missing().is_none().then_some(FLANNEL));
    node::enter(&needs);
    // SAFETY: there is no other thread yet. cargo's library path would slow dynamic programs down.
    unsafe { env::remove_var("LD_LIBRARY_PATH") };

    // Both sets run from the same file system, and each from one directory.
    sh(format!("cp -r {:?} {GO_DIR}", Component::Plugins19.path()));
    if FLANNEL.missing().is_none() {
        files::copy_program(FLANNEL.path(), format!("{GO_DIR}/flannel"));
    }
    Command::new(Component::Shim.path())
        .args(["install", "--native", "--dir", STABLE_DIR])
        .run()
        .ok();
}

/// k3s's default chain, and the names of the plugins that make its link. flannel is left out if the
/// lab lacks it.
pub fn k3s_default() -> (Value, &'static str) {
    network::write_flannel_subnet();
    match FLANNEL.missing() {
        None => (network::flannel_chain("1.0.0"), "flannel, bridge"),
        Some(_) => (network::bridge_chain("1.0.0"), "bridge"),
    }
}

/// Anything that can be timed as it sets a pod up and tears it down.
pub trait Rival {
    fn add(&self, pod: &Attachment) -> Value;
    fn del(&self, pod: &Attachment, added: &Value);
}

/// A set of plugins with the network configuration list that it is measured on.
#[derive(Clone)]
pub struct Contender {
    pub caller: Caller,
    pub list: Value,
    /// Whether loopback is called first, as containerd calls it.
    pub loopback: bool,
}

impl Rival for Contender {
    fn add(&self, pod: &Attachment) -> Value {
        self.call_loopback("ADD", pod);
        self.caller.add(&self.list, pod).unwrap()
    }

    fn del(&self, pod: &Attachment, added: &Value) {
        self.call_loopback("DEL", pod);
        self.caller.del(&self.list, pod, Some(added)).unwrap();
    }
}

impl Contender {
    pub fn go(list: &Value) -> Self {
        Self { caller: Caller::new(GO_DIR), list: list.clone(), loopback: true }
    }

    pub fn native(list: &Value) -> Self {
        Self { caller: Caller::new(STABLE_DIR), ..Self::go(list) }
    }

    /// Adds all of `pods`, several at a time, and then deletes them: one sample of each.
    pub fn burst(&self, pods: &[Attachment], [start, stop]: &mut [Samples; 2]) {
        let added =
            start.take_with_orphans(|| in_parallel(pods, |pod| (pod.clone(), self.add(pod))));
        stop.take_with_orphans(|| {
            in_parallel(&added, |(pod, added): &(Attachment, _)| self.del(pod, added))
        });
    }

    fn call_loopback(&self, verb: &str, pod: &Attachment) {
        if self.loopback {
            let config = json!({"type": "loopback", "name": "cni-loopback", "cniVersion": "0.3.1"});
            self.caller
                .call(verb, &config, &Attachment { ifname: "lo".into(), ..pod.clone() })
                .ok();
        }
    }

    /// The largest resident set, in MiB, of any process of one ADD and one DEL.
    pub fn peak_memory(&self, pod: &Attachment) -> f64 {
        // A child's own figure would start from this program's, so the small `time` starts each.
        let dir = self.caller.path[0].display();
        for name in files::names(&self.caller.path[0]) {
            let script =
                format!("#!/bin/sh\nCNI_PATH={dir} exec time -ao /tmp/peaks -f %M {dir}/{name}\n");
            files::write_program(format!("/opt/timed/{name}"), script);
        }
        files::write("/tmp/peaks", "");
        let timed = Self { caller: Caller::new("/opt/timed"), ..self.clone() };
        timed.del(pod, &timed.add(pod));
        let peaks = fs::read_to_string("/tmp/peaks").unwrap();
        peaks.lines().map(|kib| kib.parse::<f64>().unwrap() / 1024.0).fold(0.0, f64::max)
    }
}

fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let queue = Mutex::new(items.iter());
    let worker = || Vec::from_iter(std::iter::from_fn(|| queue.lock().unwrap().next()).map(&work));
    thread::scope(|scope| {
        let workers = [(); AT_A_TIME].map(|()| scope.spawn(worker));
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    })
}

/// The capability that asks for one hostPort, as containerd writes it.
pub fn host_port(protocol: &str, port: usize) -> Value {
    json!({"portMappings": [{"HostPort": port, "ContainerPort": 80, "Protocol": protocol, "HostIP": ""}]})
}

/// New namespaces, with container IDs as long as containerd's.
pub fn pods(count: usize, capabilities: &Value) -> Vec<Attachment> {
    let first = files::names("/run/netns").len();
    let pod = |number| Attachment {
        container_id: format!("{number:064x}"),
        capabilities: capabilities.clone(),
        ..Netns::new(&format!("pod{number}")).attachment()
    };
    (first..first + count).map(pod).collect()
}

/// Each contender adds and deletes `rounds` pods, one at a time, taking turns in rotating order.
/// Returns the samples of ADD and of DEL for each.
pub fn interleave<const N: usize>(
    contenders: [&dyn Rival; N],
    rounds: usize,
    capabilities: &Value,
) -> [[Samples; 2]; N] {
    let mut samples = [(); N].map(|()| <[Samples; 2]>::default());
    for (turn, pod) in pods(N * (rounds + 1), capabilities).iter().enumerate() {
        let index = (turn + turn / N) % N;
        // The first round warms the caches.
        let [add, del] = if turn < N { &mut Default::default() } else { &mut samples[index] };
        let added = add.take_with_orphans(|| contenders[index].add(pod));
        del.take_with_orphans(|| contenders[index].del(pod, &added));
    }
    samples
}
