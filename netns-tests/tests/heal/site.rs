//! A node with one pod network, and pods that are attached as a runtime would attach them.

use std::net::IpAddr;
use std::{fmt, fs};

use cni_shim_lab::Component::{Native, Plugins19, Shim};
use cni_shim_lab::traffic::{self, NODE, Protocol::Tcp, Server, reach};
use cni_shim_lab::{Attachment, Netns, StableDir, Test, cache, files, network, sh};
use serde_json::{Value, json};

pub const BIN_DIR: &str = "/opt/cni/bin";
pub const LEASES: &str = "/var/lib/cni/networks/cbr0";
pub const POD_PORT: u16 = 80;

pub fn on_node(test: Test) -> Test {
    test.in_node().needs([Shim, Native, Plugins19])
}

/// Who writes the pods' rules.
#[derive(Clone, Copy, PartialEq)]
pub enum Maker {
    Iptables,
    Legacy,
    Nftables,
    Native,
}

impl fmt::Display for Maker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Iptables => "iptables",
            Self::Legacy => "iptables-legacy",
            Self::Nftables => "nftables",
            Self::Native => "native",
        })
    }
}

pub struct Site {
    pub dir: StableDir,
    pub list: Value,
    pub lan: Netns,
}

/// A pod that answers on [`POD_PORT`].
pub struct Workload {
    pub netns: Netns,
    pub attachment: Attachment,
    pub result: Value,
    server: Server,
}

impl Site {
    /// Only the plugins that the tests run are installed, since hashing the rest takes time.
    pub fn new(maker: Maker) -> Self {
        let site = Self::unmanaged(maker);
        site.dir.run(["install"]);
        if maker == Maker::Native {
            site.dir.run(["install", "--native"]);
        }
        site
    }

    /// Upstream's plugins as plain files.
    pub fn unmanaged(maker: Maker) -> Self {
        for name in ["bandwidth", "bridge", "firewall", "host-local", "loopback", "portmap"] {
            files::copy_program(Plugins19.path().join(name), format!("{BIN_DIR}/{name}"));
        }
        let mut list = network::bridge_chain("1.0.0");
        match maker {
            Maker::Nftables => list["plugins"][1]["backend"] = "nftables".into(),
            Maker::Legacy => {
                drop(sh("for name in iptables iptables-save ip6tables ip6tables-save; do
                     ln -sf $(command -v xtables-legacy-multi) /etc/alternatives/$name
                 done"))
            }
            Maker::Iptables | Maker::Native => {}
        }
        Self { dir: StableDir::new(BIN_DIR), list, lan: traffic::lan() }
    }

    pub fn with_firewall(mut self) -> Self {
        self.list["plugins"].as_array_mut().unwrap().push(json!({"type": "firewall"}));
        self
    }

    /// Pods get the addresses from 10.42.0.2 up to this one.
    pub fn with_last_address(mut self, last: u8) -> Self {
        self.list["plugins"][0]["ipam"]["ranges"][0][0]["rangeEnd"] =
            format!("10.42.0.{last}").into();
        self
    }

    /// Runs `heal` with no grace, which must leave the node healthy.
    #[track_caller]
    pub fn heal(&self) -> Value {
        self.dir.json(["heal", "--grace", "0s"])
    }

    #[track_caller]
    pub fn assert_idle(&self) {
        assert_eq!(self.heal()["items"], json!([]));
    }

    /// Runs the ADD of a pod whose container ID is `name`, and caches it.
    pub fn start(&self, name: &str, host_port: Option<u16>) -> Workload {
        let netns = Netns::new(name);
        let attachment = attachment(&netns, host_port);
        let result = self.dir.caller().add(&self.list, &attachment).unwrap();
        cache::write(cache::RUNTIME, &self.list, &attachment, &result);
        Workload { server: Server::start(name, &netns, POD_PORT), netns, attachment, result }
    }

    pub fn delete(&self, pod: Workload) {
        self.dir.caller().del(&self.list, &pod.attachment, Some(&pod.result)).unwrap();
        let _ = fs::remove_file(cache::path(cache::RUNTIME, &self.list, &pod.attachment));
        pod.crash();
    }

    #[track_caller]
    pub fn assert_serves(&self, host_port: u16, name: &str) {
        assert_eq!(reach(&self.lan, Tcp, (NODE, host_port)).server, name);
    }

    /// The last column of `attachments`, for the pod `default/NAME`.
    #[track_caller]
    pub fn shown_as(&self, name: &str) -> String {
        let text = self.dir.run(["attachments"]).stdout;
        let row = text.lines().find(|line| line.starts_with(&format!("default/{name} ")));
        row.unwrap_or_else(|| panic!("no {name} in {text}")).rsplit(' ').next().unwrap().into()
    }

    /// The IDs of doctor's findings.
    pub fn findings(&self) -> Vec<String> {
        let report = self.dir.try_run(["doctor", "--json"]).json();
        let all = report["findings"].as_array().unwrap().iter();
        all.map(|finding| finding["id"].as_str().unwrap().into()).collect()
    }
}

impl Workload {
    pub fn address(&self) -> IpAddr {
        network::address(&self.result)
    }

    /// Returns what the runtime knew of it.
    pub fn crash(self) -> (Attachment, Value) {
        drop(self.server);
        self.netns.crash();
        (self.attachment, self.result)
    }
}

pub fn attachment(netns: &Netns, host_port: Option<u16>) -> Attachment {
    let args = format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME={}", netns.name());
    let mapping = |port| json!({"hostPort": port, "containerPort": POD_PORT, "protocol": "tcp"});
    let mappings = Value::from_iter(host_port.map(mapping));
    Attachment { args, ..netns.attachment() }.with_capability("portMappings", mappings)
}

/// What became of the items of one kind in heal's report.
#[track_caller]
pub fn outcomes<'a>(report: &'a Value, kind: &str) -> Vec<&'a str> {
    let items = report["items"].as_array().unwrap_or_else(|| panic!("{report}")).iter();
    items.filter(|it| it["kind"] == kind).map(|it| it["outcome"].as_str().unwrap()).collect()
}

/// Makes the plugins' files and the caches an hour old.
pub fn age_files() {
    sh("find /var/lib/cni -type f -exec touch -d '1 hour ago' {} +");
}
