//! What else the native bundle is measured against: netavark, and the two parts of an ADD's floor.

use std::cell::Cell;
use std::os::fd::AsFd;
use std::os::unix::fs::symlink;
use std::process::Command;

use cni_shim_kernel::mac::Mac;
use cni_shim_kernel::netns::Netns;
use cni_shim_kernel::rtnl::{PortSettings, Route, Rtnl, VethPair};
use cni_shim_lab::{Attachment, Caller, Component, Run, StableDir, files, network, sh};
use serde_json::{Value, json};

use crate::chains::{Rival, STABLE_DIR};

/// The installed build, under a link for each name.
pub fn native_without_shim() -> Caller {
    let build = StableDir::new(STABLE_DIR).which("bridge");
    sh("mkdir /opt/direct");
    for name in ["bandwidth", "bridge", "flannel", "host-local", "loopback", "portmap"] {
        symlink(&build, format!("/opt/direct/{name}")).unwrap();
    }
    Caller::new("/opt/direct")
}

/// podman's network stack, called as podman calls it, with its nftables driver.
#[derive(Default)]
pub struct Netavark {
    pods: Cell<u8>,
}

impl Netavark {
    fn run(verb: &str, pod: &Attachment, request: &Value) {
        let dir = Component::Netavark.path();
        Command::new(dir.join("ld.so"))
            .arg("--library-path")
            .args([&dir, &dir.join("netavark")])
            .args(["--config", "/run/netavark", "--firewall-driver", "nftables", verb, &pod.netns])
            .run_with(request.to_string())
            .ok();
    }
}

impl Rival for Netavark {
    fn add(&self, pod: &Attachment) -> Value {
        let address = format!("10.88.0.{}", 2 + self.pods.replace(self.pods.get() + 1));
        let mapping = |asked: &Value| {
            json!({
                "host_ip": "", "host_port": asked["HostPort"], "range": 1,
                "container_port": asked["ContainerPort"], "protocol": asked["Protocol"],
            })
        };
        let mappings = pod.capabilities["portMappings"].as_array();
        let request = json!({
            "container_id": pod.container_id,
            "container_name": "pod",
            "port_mappings": mappings.map(|all| Vec::from_iter(all.iter().map(mapping))),
            "networks": {"podman": {"interface_name": pod.ifname, "static_ips": [address]}},
            "network_info": {"podman": {
                "name": "podman", "id": "f".repeat(64), "driver": "bridge",
                "network_interface": "podman0",
                "subnets": [{"subnet": "10.88.0.0/16", "gateway": "10.88.0.1"}],
                "dns_enabled": false, "internal": false, "ipv6_enabled": false,
            }},
        });
        Self::run("setup", pod, &request);
        request
    }

    fn del(&self, pod: &Attachment, added: &Value) {
        Self::run("teardown", pod, added);
    }
}

/// As many static C programs as a chain has calls. Each exits at once.
pub struct EmptyPrograms(usize);

impl EmptyPrograms {
    pub fn new(count: usize) -> Self {
        files::write("/opt/empty.c", "int main(void) { return 0; }\n");
        sh("cc -static -O2 -o /opt/empty /opt/empty.c");
        Self(count)
    }
}

impl Rival for EmptyPrograms {
    fn add(&self, pod: &Attachment) -> Value {
        for _ in 0..self.0 {
            Caller::new("/opt").call("ADD", &json!({"type": "empty"}), pod).ok();
        }
        Value::Null
    }

    fn del(&self, _pod: &Attachment, _added: &Value) {}
}

/// The netlink requests that any bridge plugin must make, from this process.
pub struct LinkWork;

impl LinkWork {
    const PORT: &str = "vethfloor";

    fn connect(pod: &Attachment) -> cni_shim_kernel::Result<()> {
        let (host, netns) = (Rtnl::open()?, Netns::open(&pod.netns)?);
        let inside = netns.enter(Rtnl::open)?;
        inside.set_up("lo", true)?;
        let pair = VethPair {
            name: Self::PORT,
            mac: Mac::random(),
            bridge: host.link("cni0")?.index,
            peer_name: &pod.ifname,
            peer_mac: Mac::random(),
            peer_netns: netns.as_fd(),
            mtu: Some(1450),
        };
        host.add_veth_pair(&pair).unwrap();
        host.set_bridge_port(Self::PORT, &PortSettings { hairpin: true, isolated: false })?;
        let end = inside.link(&pod.ifname)?;
        inside.add_address(&end, "10.42.0.254/24".parse().unwrap(), false)?;
        inside.set_up(&pod.ifname, true)?;
        inside.add_route(
            &end,
            &Route::new("0.0.0.0/0".parse().unwrap(), network::GATEWAY.parse().ok()),
        )?;
        // Asking for a link makes the kernel act on its carrier.
        host.link(Self::PORT).map(drop)
    }
}

impl Rival for LinkWork {
    fn add(&self, pod: &Attachment) -> Value {
        Self::connect(pod).unwrap();
        Value::Null
    }

    fn del(&self, _pod: &Attachment, _added: &Value) {
        let host = Rtnl::open().unwrap();
        host.delete_link(&host.link(Self::PORT).unwrap()).unwrap();
    }
}
