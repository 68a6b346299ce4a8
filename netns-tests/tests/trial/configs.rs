//! The network configurations that distributions and network providers write.

use cni_shim_lab::{files, network};
use serde_json::{Value, json};

pub const ALL: [&str; 8] =
    ["k3s", "k3s-ipv6", "k3s-dual", "cri-o", "podman", "kind", "canal", "cilium"];

/// Returns the configuration called `name`, and writes what its daemon would.
pub fn prepare(name: &str) -> Value {
    let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
    let list = |version, plugins| json!({"cniVersion": version, "name": name, "plugins": plugins});
    match name {
        "k3s" | "k3s-ipv6" | "k3s-dual" => {
            let ipv4 = "FLANNEL_NETWORK=10.42.0.0/16\nFLANNEL_SUBNET=10.42.0.1/24\n";
            let ipv6 = "FLANNEL_IPV6_NETWORK=fd00:42::/56\nFLANNEL_IPV6_SUBNET=fd00:42::1/64\n";
            let ipv4 = if name == "k3s-ipv6" { "" } else { ipv4 };
            let ipv6 = if name == "k3s" { "" } else { ipv6 };
            let text = format!("{ipv4}{ipv6}FLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n");
            files::write("/run/flannel/subnet.env", text);
            network::flannel_chain("1.0.0")
        }
        "cri-o" => list(
            "1.0.0",
            json!([{
                "type": "bridge", "bridge": "cni0", "isGateway": true, "ipMasq": true,
                "hairpinMode": true,
                "ipam": {
                    "type": "host-local",
                    "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
                    "ranges": [[{"subnet": "10.85.0.0/16"}], [{"subnet": "1100:200::/24"}]],
                },
            }]),
        ),
        "podman" => list(
            "0.4.0",
            json!([
                {
                    "type": "bridge", "bridge": "cni-podman0", "isGateway": true, "ipMasq": true,
                    "hairpinMode": true,
                    "ipam": {
                        "type": "host-local",
                        "routes": [{"dst": "0.0.0.0/0"}],
                        "ranges": [[{"subnet": "10.88.0.0/16", "gateway": "10.88.0.1"}]],
                    },
                },
                portmap,
                {"type": "firewall"},
                {"type": "tuning"},
            ]),
        ),
        "kind" => list(
            "0.3.1",
            json!([
                {
                    "type": "ptp", "ipMasq": false, "mtu": 1500,
                    "ipam": {
                        "type": "host-local",
                        "dataDir": "/run/cni-ipam-state",
                        "routes": [{"dst": "0.0.0.0/0"}],
                        "ranges": [[{"subnet": "10.244.0.0/24"}]],
                    },
                },
                portmap,
            ]),
        ),
        "canal" => list(
            "0.3.1",
            json!([
                {
                    "type": "calico", "datastore_type": "kubernetes", "nodename": "node", "mtu": 1450,
                    "ipam": {"type": "host-local", "ranges": [[{"subnet": "usePodCidr"}]]},
                    "policy": {"type": "k8s"},
                    "kubernetes": {"kubeconfig": "/etc/cni/net.d/calico-kubeconfig"},
                },
                {"type": "portmap", "snat": true, "capabilities": {"portMappings": true}},
                {"type": "bandwidth", "capabilities": {"bandwidth": true}},
            ]),
        ),
        "cilium" => list("0.3.1", json!([{"type": "cilium-cni", "enable-debug": false}, portmap])),
        _ => panic!("there is no configuration called {name}"),
    }
}
