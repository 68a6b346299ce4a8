//! What turns the lab's API server into a cluster that runs DaemonSets.

use std::net::Ipv4Addr;
use std::process::Command;

use cni_shim_lab::containerd::SOCKET;
use cni_shim_lab::{Component, Daemon, Kube, files, sh};
use serde_json::{Value, json};

pub const NEEDS: [Component; 3] = [KUBELET, CONTROLLERS, SCHEDULER];

const KUBELET: Component = Component::Program("kubelet");
const CONTROLLERS: Component = Component::Program("kube-controller-manager");
const SCHEDULER: Component = Component::Program("kube-scheduler");
const CONFIG: &str = "/var/lib/kubelet/config.yaml";

/// Starts this node's kubelet, with the kubeconfig at [`Kube::KUBECONFIG`].
pub fn start(address: Ipv4Addr) -> Daemon {
    // kubelet insists on these values, and the real ones are the whole machine's.
    for (name, value) in
        [("vm/overcommit_memory", 1), ("kernel/panic", 10), ("kernel/panic_on_oops", 1)]
    {
        let file = format!("/run/node/sysctl/{name}");
        files::write(&file, format!("{value}\n"));
        sh(format!("mount --bind {file} /proc/sys/{name}"));
    }
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": "127.0.0.1",
        "containerRuntimeEndpoint": format!("unix://{SOCKET}"),
        "cgroupsPerQOS": false,
        "enforceNodeAllocatable": [],
        "evictionHard": {"memory.available": "1Mi"},
        "failCgroupV1": false,
        "failSwapOn": false,
        "makeIPTablesUtilChains": false,
        "protectKernelDefaults": true,
        "resolvConf": "",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    });
    files::write(CONFIG, config.to_string());

    run(KUBELET, &["--config", CONFIG, &format!("--node-ip={address}")])
}

/// Starts the DaemonSet controller and the scheduler.
pub fn start_controllers() -> [Daemon; 2] {
    let alone = ["--leader-elect=false", "--secure-port=0"];
    [run(CONTROLLERS, &[&alone[..], &["--controllers=daemonset"]].concat()), run(SCHEDULER, &alone)]
}

fn run(program: Component, args: &[&str]) -> Daemon {
    Daemon::start(Command::new(program.path()).args(["--kubeconfig", Kube::KUBECONFIG]).args(args))
}

pub fn is_ready(object: &Value) -> bool {
    let conditions = object["status"]["conditions"].as_array();
    conditions.into_iter().flatten().any(|it| it["type"] == "Ready" && it["status"] == "True")
}
