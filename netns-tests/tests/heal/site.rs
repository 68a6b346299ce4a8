//! A node with one pod network, and pods that are attached as a runtime would attach them.

use std::net::IpAddr;
use std::{fmt, fs};

use cni_shim_lab::Component::{Native, Plugins19, Shim};
use cni_shim_lab::traffic::{self, NODE, Protocol::Tcp, Server, reach};
use cni_shim_lab::{Attachment, Netns, Output, StableDir, Test, cache, files, network, sh};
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
        // Otherwise a pod's calls could have a fault repaired before the test's own heal.
        site.dir.run(["install", "--no-heal"]);
        if maker == Maker::Native {
            site.dir.run(["install", "--native", "--no-trial"]);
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

    pub fn with_firewall(self) -> Self {
        self.with_plugin(json!({"type": "firewall"}))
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

    /// The same, where a fault may remain.
    pub fn try_heal(&self) -> Output {
        self.dir.try_run(["heal", "--grace", "0s", "--json"])
    }

    #[track_caller]
    pub fn assert_idle(&self) {
        assert_eq!(self.heal()["items"], json!([]));
    }

    pub fn with_plugin(mut self, plugin: Value) -> Self {
        self.list["plugins"].as_array_mut().unwrap().push(plugin);
        self
    }

    pub fn with_ipv6(mut self) -> Self {
        let ranges = json!([[{"subnet": "10.42.0.0/24"}], [{"subnet": "fd42::/64"}]]);
        self.list["plugins"][0]["ipam"]["ranges"] = ranges;
        self
    }

    /// Takes the directory over, with the scripts that stand in the place of `plugins` as builds.
    pub fn take_over_with(&self, plugins: &[&str]) {
        for name in plugins {
            let path = format!("{BIN_DIR}/{name}");
            files::copy_program(&path, format!("/opt/planted/{name}"));
            files::copy_program(Plugins19.path().join(name), path);
        }
        self.dir.run(["install"]);
        self.dir.run(["install", "/opt/planted", "--as=planted@1", "--no-trial"]);
    }

    /// Makes the network the node's own.
    pub fn configure(&self) {
        files::write("/etc/cni/net.d/10-lab.conflist", self.list.to_string());
    }

    /// Starts a pod as multus does: the runtime's cache names multus, whose own cache in `cni_dir`
    /// names this network. A DEL of multus repeats that network's.
    pub fn start_under_multus(
        &self,
        name: &str,
        host_port: Option<u16>,
        cni_dir: &str,
    ) -> Workload {
        let pod = self.start(name, host_port);
        let (attachment, result) = (&pod.attachment, &pod.result);
        fs::remove_file(cache::path(cache::RUNTIME, &self.list, attachment)).unwrap();
        let multus = json!({"type": "multus", "cniDir": cni_dir, "delegates": [self.list]});
        let multus = json!({"name": "multus", "cniVersion": "1.0.0", "plugins": [multus]});
        cache::write(cache::RUNTIME, &multus, attachment, result);
        cache::write(&format!("{cni_dir}/results"), &self.list, attachment, result);
        let mut requests = self.list["plugins"].as_array().unwrap().clone();
        for request in &mut requests {
            (request["name"], request["cniVersion"]) = (self.list["name"].clone(), "1.0.0".into());
            request["prevResult"] = result.clone();
        }
        files::write(format!("{cni_dir}/{name}"), Value::from(requests).to_string());
        let replay = format!(
            r#"#!/bin/sh
            jq -c 'reverse[]' {cni_dir}/$CNI_CONTAINERID | while read -r request; do
                echo "$request" | {BIN_DIR}/$(echo "$request" | jq -r .type)
            done"#
        );
        files::write_program(format!("{BIN_DIR}/multus"), &replay);
        pod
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
        let text = self.dir.run(["attachments", "--all"]).stdout;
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

/// Puts a script in the place of the plugin `name`. It runs the shell code `before_del` ahead of a
/// DEL, and then upstream's plugin, or else passes the result on.
pub fn plant(name: &str, before_del: &str) {
    let real = Plugins19.path().join(name);
    let rest = if real.exists() { format!("{real:?}") } else { "jq '.prevResult // {}'".into() };
    let script =
        format!("#!/bin/sh\nif [ \"$CNI_COMMAND\" = DEL ]; then :; {before_del}\nfi\nexec {rest}");
    files::write_program(format!("{BIN_DIR}/{name}"), &script);
}

/// Shell code that fails a call.
pub const REFUSAL: &str = r#"echo '{"code": 11, "msg": "the daemon is away"}'; exit 1"#;
/// Shell code that makes the first call wait for as long as the [`gate`] is held.
pub const WAIT_ONCE: &str = "if mkdir /run/waiting 2>/dev/null; then flock /run/gate true; fi";

pub fn gate() -> fs::File {
    let gate = fs::File::create("/run/gate").unwrap();
    gate.lock().unwrap();
    gate
}

pub fn wait_for_the_gate() {
    cni_shim_lab::wait_for("a call to wait", || fs::exists("/run/waiting").unwrap());
}

/// An ID such as runtimes make, which ends in `number`.
pub fn generated_id(number: usize) -> String {
    format!("{number:064x}")
}
