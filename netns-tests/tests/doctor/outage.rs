//! A node with real plugins, pods and a LAN, on which a test first shows what is broken.

use std::net::{IpAddr, SocketAddr};

use cni_shim_lab::Component::{Plugins19, Shim};
use cni_shim_lab::traffic::{self, Protocol::Tcp, Server};
use cni_shim_lab::{Netns, Output, Run, StableDir, Test, files, network};
use serde_json::{Value, json};

use crate::fault::{CONFLIST, findings, plant};

pub const PORT: u16 = 80;

/// A test, and the finding that it provokes.
pub struct Outage {
    pub id: &'static str,
    pub test: Test,
}

pub fn outages(id: &'static str, tests: impl IntoIterator<Item = Test>) -> Vec<Outage> {
    let outage = |test: Test| Outage { id, test: test.in_node().needs([Shim, Plugins19]) };
    tests.into_iter().map(outage).collect()
}

pub struct Site {
    pub stable: StableDir,
    pub network: Value,
    /// Another machine, which answers on [`PORT`].
    pub lan: Netns,
    _server: Server,
}

impl Site {
    /// A node whose network is [`network::bridge_chain`].
    pub fn new() -> Self {
        const PLUGINS: &str =
            "bandwidth,bridge,dhcp,firewall,host-local,loopback,macvlan,portmap,ptp";
        plant("put $CONTAINERD 'version = 3'");
        let (stable, lan) = (StableDir::new("/opt/cni/bin"), traffic::lan());
        let source = Plugins19.path();
        let mut install = stable.command(["install", "--as=core@1.9.1", "--no-trial", "--only"]);
        // Otherwise a pod's calls could have a fault repaired before doctor has seen it.
        install.arg(PLUGINS).arg(source).arg("--no-heal").run().ok();
        let server = Server::start("lan", &lan, PORT);
        let mut site = Self { stable, network: Value::Null, lan, _server: server };
        site.set_network(network::bridge_chain("1.0.0"));
        site
    }

    /// A node whose network has this one plugin.
    pub fn with_plugin(plugin: Value) -> Self {
        let mut site = Self::new();
        site.set_network(json!({"name": "cbr0", "cniVersion": "1.0.0", "plugins": [plugin]}));
        site
    }

    pub fn set_network(&mut self, network: Value) {
        files::write(CONFLIST, network.to_string());
        self.network = network;
    }

    /// Changes a key of the network's first plugin.
    pub fn configure(&mut self, key: &str, value: impl Into<Value>) {
        let mut network = self.network.clone();
        network["plugins"][0][key] = value.into();
        self.set_network(network);
    }

    pub fn set_subnet(&mut self, subnet: &str) {
        self.configure("ipam", json!({"type": "host-local", "subnet": subnet}));
    }

    pub fn subnet(&self) -> &str {
        let ipam = &self.network["plugins"][0]["ipam"];
        ipam["subnet"].as_str().or(ipam["ranges"][0][0]["subnet"].as_str()).unwrap()
    }

    pub fn try_pod(&self, name: &str) -> Result<(Netns, IpAddr), Output> {
        let netns = Netns::new(name);
        let result = self.stable.caller().add(&self.network, &netns.attachment())?;
        Ok((netns, network::address(&result)))
    }

    #[track_caller]
    pub fn pod(&self, name: &str) -> Netns {
        self.try_pod(name).unwrap().0
    }

    #[track_caller]
    pub fn assert_silent(&self) {
        assert_silent(&self.stable);
    }

    #[track_caller]
    pub fn assert_finds(&self, expected: &str, says: &[&str]) -> Value {
        assert_finds(&self.stable, expected, says)
    }
}

#[track_caller]
pub fn assert_silent(stable: &StableDir) {
    let output = stable.try_run(["doctor", "--json"]);
    assert_eq!(findings(&output), [""; 0], "{output:?}");
    assert!(output.success() && output.json()["unchecked"].is_null(), "{output:?}");
}

/// Doctor must have one finding, of this severity and ID, with each of `says` in it.
#[track_caller]
pub fn assert_finds(stable: &StableDir, expected: &str, says: &[&str]) -> Value {
    let output = stable.try_run(["doctor", "--json"]);
    assert_eq!(findings(&output), [expected], "{output:?}");
    assert_eq!(output.success(), expected.starts_with("warning"), "{output:?}");
    let finding = output.json()["findings"][0].take();
    let said = ["path", "cause", "remedy"].map(|key| finding[key].as_str().unwrap()).join(" ");
    for text in says {
        assert!(said.contains(text), "no {text:?} in: {said}");
    }
    finding
}

/// Runs the first command that a finding's remedy quotes.
#[track_caller]
pub fn follow_remedy(finding: &Value) {
    let command = finding["remedy"].as_str().unwrap().split('`').nth(1).unwrap();
    plant(&format!("PATH=$BIN:$PATH; {command}"));
}

#[track_caller]
pub fn assert_reaches(from: &Netns, to: impl Into<IpAddr>) {
    traffic::reach(from, Tcp, SocketAddr::new(to.into(), PORT));
}

#[track_caller]
pub fn assert_cut_off(from: &Netns, to: impl Into<IpAddr>) {
    assert_eq!(traffic::probe(from, Tcp, SocketAddr::new(to.into(), PORT)), None);
}
