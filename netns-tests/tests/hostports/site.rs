//! A dual-stack node with a LAN, whose pods get their hostPorts from either portmap.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::Duration;

use cni_shim_lab::Component::{Native, Plugins19, Program};
use cni_shim_lab::traffic::{self, Server};
use cni_shim_lab::{Attachment, Caller, Netns, Output, Test, guest, sh};
use serde_json::{Value, json};

pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 42, 0, 1);
pub const GATEWAY_V6: Ipv6Addr = Ipv6Addr::new(0xfd42, 0, 0, 0, 0, 0, 0, 1);
/// Where every pod's server listens.
pub const POD_PORT: u16 = 80;

pub fn on_site(tests: impl IntoIterator<Item = Test>) -> Vec<Test> {
    let needs = [Native, Plugins19, Program("nft"), Program("iptables")];
    tests.into_iter().map(|test| test.in_node().needs(needs)).collect()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Plugins {
    /// With its iptables back end.
    Go,
    Native,
}

impl fmt::Display for Plugins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", format!("{self:?}").to_lowercase())
    }
}

impl Plugins {
    pub const BOTH: [Self; 2] = [Self::Go, Self::Native];

    pub fn caller(self) -> Caller {
        let dir = Path::new("/opt/native");
        if std::fs::create_dir(dir).is_ok() {
            for name in ["bridge", "host-local", "portmap"] {
                symlink(Native.path(), dir.join(name)).unwrap();
            }
        }
        Caller::new(if self == Self::Go { Plugins19.path() } else { dir.into() })
    }
}

/// Prepares the node, and returns the other host on its LAN.
pub fn lan() -> Netns {
    sh("echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad");
    traffic::lan()
}

pub fn bridge() -> Value {
    json!({
        "cniVersion": "1.1.0",
        "name": "cbr0",
        "type": "bridge",
        "hairpinMode": true,
        "isDefaultGateway": true,
        "ipam": {
            "type": "host-local",
            "ranges": [[{"subnet": "10.42.0.0/24"}], [{"subnet": "fd42::/64"}]],
        },
    })
}

/// A pod with a server that answers with its name.
pub struct Pod {
    pub netns: Netns,
    pub result: Value,
    _server: Server,
}

impl Pod {
    /// Go's bridge attaches it, except in a guest, where that would take most of the test's time.
    pub fn new(name: &str) -> Self {
        Self::attach(
            name,
            if guest::is_inside() { Plugins::Native } else { Plugins::Go },
            &bridge(),
        )
    }

    pub fn attach(name: &str, plugins: Plugins, bridge: &Value) -> Self {
        Self::attach_by(name, &plugins.caller(), bridge)
    }

    pub fn attach_by(name: &str, caller: &Caller, bridge: &Value) -> Self {
        let netns = Netns::new(name);
        netns.sh("ip link set lo up");
        let result = caller.call("ADD", bridge, &netns.attachment()).ok().json();
        Self { _server: Server::start(name, &netns, POD_PORT), netns, result }
    }

    /// Its address in the family of `other`.
    pub fn address_like(&self, other: impl Into<IpAddr>) -> IpAddr {
        let cidr = self.result["ips"][usize::from(other.into().is_ipv6())]["address"].as_str();
        cidr.unwrap().split('/').next().unwrap().parse().unwrap()
    }

    pub fn ports(&self, mappings: impl IntoIterator<Item = Value>) -> Ports {
        Ports::new(self.netns.attachment(), &self.result, mappings)
    }
}

pub fn mapping(protocol: &str, host_ip: &str, port: u16) -> Value {
    json!({"hostPort": port, "containerPort": POD_PORT, "protocol": protocol, "hostIP": host_ip})
}

pub fn tcp(port: u16) -> Value {
    mapping("tcp", "", port)
}

/// One attachment's request to portmap.
#[derive(Clone)]
pub struct Ports {
    pub caller: Caller,
    pub attachment: Attachment,
    pub config: Value,
}

impl Ports {
    fn new(
        attachment: Attachment,
        result: &Value,
        mappings: impl IntoIterator<Item = Value>,
    ) -> Self {
        let config = json!({
            "cniVersion": "1.1.0",
            "name": "cbr0",
            "type": "portmap",
            "runtimeConfig": {"portMappings": Value::from_iter(mappings)},
            "prevResult": result,
        });
        Self { caller: Plugins::Native.caller(), attachment, config }
    }

    /// For a test of the table alone: a pod at 10.42.0.`host` that has no namespace.
    pub fn imaginary(id: &str, host: u8, mappings: impl IntoIterator<Item = Value>) -> Self {
        let result =
            json!({"cniVersion": "1.1.0", "ips": [{"address": format!("10.42.0.{host}/24")}]});
        Self::new(Attachment::new(id, "/run/netns/gone"), &result, mappings)
    }

    pub fn by(self, plugins: Plugins) -> Self {
        Self { caller: plugins.caller(), ..self }
    }

    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.config[key] = value.into();
        self
    }

    pub fn call(&self, verb: &str) -> Output {
        self.caller.call(verb, &self.config, &self.attachment)
    }

    #[track_caller]
    pub fn add(self) -> Self {
        self.call("ADD").ok();
        self
    }

    /// As late as a DEL can be: with no namespace and no previous result.
    #[track_caller]
    pub fn del(&self) {
        let attachment = Attachment { netns: String::new(), ..self.attachment.clone() };
        let config = self.clone().with("prevResult", Value::Null).config;
        self.caller.call("DEL", &config, &attachment).ok();
    }
}

/// A socket that waits half a second for a datagram.
pub fn udp_socket(netns: &Netns, address: impl Into<SocketAddr>) -> UdpSocket {
    let address = address.into();
    let socket = netns.enter(|| UdpSocket::bind(address).unwrap());
    socket.set_read_timeout(Some(Duration::from_millis(500))).unwrap();
    socket
}

/// The owner of each element of a set or map, as `nft` shows it, sorted.
pub fn owners(kind_and_name: &str) -> Vec<String> {
    let listing = sh(format!("nft list {}", kind_and_name.replace(' ', " inet cni_shim ")));
    let mut owners: Vec<_> = listing.split('"').skip(1).step_by(2).map(str::to_owned).collect();
    owners.sort();
    owners
}
