//! A worker of a cluster: a k3s node with containerd and kubelet, inside the node that a test is on.
//!
//! The test's own node has the API server, and a bridge that stands for the LAN. Each worker is this
//! program again, on a node of its own.

use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

use cni_shim_lab::Component::{Containerd2, Multicall, Plugins09, Plugins11};
use cni_shim_lab::k3s::{DEFAULT_DATA_DIR, Release};
use cni_shim_lab::{
    Component, Containerd, Daemon, K3s, Kube, Output, Run, files, network, sh, traffic, try_sh,
    wait_for, workspace,
};
use serde_json::Value;

use crate::kubelet;

pub const NEEDS: [Component; 4] = [Containerd2, Multicall, Plugins09, Plugins11];
pub const STABLE_DIR: &str = "/var/lib/rancher/k3s/data/cni";

/// Gives a worker its number.
const NUMBER: &str = "LAB_WORKER";
/// Every worker sees this directory. Each file in its `images` is an archive to load.
const SHARED: &str = "/run/cluster";

pub struct Worker {
    pub name: String,
    pub address: Ipv4Addr,
    /// The worker's first process, in this node's numbering.
    pid: String,
    _node: Daemon,
}

/// Makes the LAN.
pub fn prepare() {
    let address = traffic::NODE;
    sh(format!("ip link add lan up type bridge; ip address add {address}/24 dev lan"));
    fs::create_dir_all(format!("{SHARED}/images")).unwrap();
}

/// Has every worker that starts later load the image `name`.
pub fn offer_image(name: &str, archive: &Path) {
    fs::copy(archive, format!("{SHARED}/images/{}", name.replace('/', " "))).unwrap();
}

fn identity(number: u8) -> (String, Ipv4Addr) {
    (format!("worker{number}"), Ipv4Addr::new(192, 0, 2, 10 + number))
}

impl Worker {
    pub fn start(number: u8) -> Self {
        let (name, address) = identity(number);
        let mut command = Command::new("unshare");
        // The kernel limits how many overlays lie on each other, so this node's /etc goes first.
        command.args(["--mount", "sh", "-ec", r#"umount --lazy /etc; exec "$@""#, "sh"]);
        command.arg(workspace::root().join("lab/node.sh"));
        let kubelet = kubelet::NEEDS[0].path();
        let (programs, checkout) = (workspace::profile_dir(), workspace::root());
        for path in [SHARED.as_ref(), checkout, &programs, kubelet.parent().unwrap()] {
            command.arg("--keep").arg(path);
        }
        command.arg(env::current_exe().unwrap()).env(NUMBER, number.to_string());
        let mut node = Daemon::start(&mut command);

        node.wait_until(|| Path::new(SHARED).join(&name).exists());
        let pid = sh(format!("cat /proc/{0}/task/{0}/children", node.id()));
        sh(format!("ip link add {name} up master lan type veth peer name eth0 netns {pid}"));
        Self { name, address, pid, _node: node }
    }

    pub fn try_sh(&self, script: &str) -> Output {
        let namespaces = ["--mount", "--net", "--pid", "--target", &self.pid];
        Command::new("nsenter").args(namespaces).args(["sh", "-ec", script]).run()
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).ok().stdout.trim().into()
    }

    /// Runs the `cni-shim` of its stable directory, as an operator who has logged in does.
    #[track_caller]
    pub fn cni_shim(&self, args: &str) -> Value {
        self.try_sh(&format!("{STABLE_DIR}/cni-shim {args} --json")).ok().json()
    }
}

/// In the process that is a worker, this never returns.
pub fn run_if_asked() {
    let Ok(number) = env::var(NUMBER) else { return };
    let (name, address) = identity(number.parse().unwrap());
    files::write(Path::new(SHARED).join(&name), "");
    wait_for("the link to the LAN", || try_sh("ip link set eth0 up").success());
    sh(format!(
        "hostname {name}; ip address add {address}/24 dev eth0; ip route add default via {}",
        traffic::NODE
    ));

    network::write_flannel_subnet();
    let k3s = K3s::install(DEFAULT_DATA_DIR, &Release::new("old", Plugins11));
    let mut containerd =
        Containerd::start_in(Containerd2, k3s.layout(), &network::flannel_chain("0.4.0"));
    let images = Path::new(SHARED).join("images");
    for file in files::names(&images) {
        containerd.import(&images.join(&file), &file.replace(' ', "/"));
    }
    files::write(Kube::KUBECONFIG, Kube::remote_kubeconfig());
    let _kubelet = kubelet::start(address);
    loop {
        thread::park();
    }
}
