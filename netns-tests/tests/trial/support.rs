//! What several topics share.

use std::fmt;
use std::path::{Path, PathBuf};

use cni_shim_lab::Component::{Native, Plugins11, Plugins19, Shim};
use cni_shim_lab::{StableDir, Test, files, sh};
use serde_json::{Value, json};

pub const BIN_DIR: &str = "/opt/cni/bin";
pub const CONFLIST: &str = "/etc/cni/net.d/10-pods.conflist";
/// The plugins of [`cni_shim_lab::network::bridge_chain`], and loopback.
pub const CHAIN: &str = "bandwidth,bridge,host-local,loopback,portmap";

pub fn on_node(test: Test) -> Test {
    test.in_node().needs([Shim, Native, Plugins11, Plugins19])
}

/// A node whose containerd would use `network`, with the native plugins as plain files.
pub fn node(network: &Value) -> StableDir {
    files::write("/etc/containerd/config.toml", "version = 2\n");
    set_network(network);
    files::copy_program(Native.path(), "/opt/native/plugins");
    sh(format!(
        "mkdir -p {BIN_DIR}
         for name in flannel {}; do ln -s /opt/native/plugins {BIN_DIR}/$name; done",
        CHAIN.replace(',', " ")
    ));
    StableDir::new(BIN_DIR)
}

pub fn set_network(network: &Value) {
    files::write(CONFLIST, network.to_string());
}

/// Puts Go's build of each of `names` into the stable directory, as an installer would.
pub fn add_go_plugins(names: &[&str]) {
    for name in names {
        files::copy_program(Plugins19.path().join(name), Path::new(BIN_DIR).join(name));
    }
}

/// Writes a plugin that answers VERSION, and runs the shell commands `body` for any other call.
pub fn write_plugin(path: impl AsRef<Path>, body: &str) {
    let answer = json!({"cniVersion": "1.0.0", "supportedVersions": ["0.3.1", "0.4.0", "1.0.0"]});
    let script = format!(
        "#!/bin/sh\ncase $CNI_COMMAND in VERSION | '') echo '{answer}'; exit; esac\n{body}\n"
    );
    files::write_program(path, script);
}

/// One fault in a plugin that otherwise is Go's own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    AddFails,
    NoConnectivity,
    DelFails,
    KeepsLease,
    Hangs,
    KeepsLink,
    KeepsMapping,
    MapsNothing,
    LoopbackStaysDown,
    Floods,
    Crashes,
}

impl Fault {
    /// The faults that are tried through a change, and through a k3s upgrade.
    pub const OF_RELEASES: [Self; 5] =
        [Self::AddFails, Self::NoConnectivity, Self::DelFails, Self::KeepsLease, Self::Hangs];

    /// The plugin that has the fault, the step that finds it, and some words of the error.
    pub fn symptom(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::AddFails => ("bridge", "ADD pod 1", "out of cheese"),
            Self::NoConnectivity => {
                ("bridge", "pod 1 to gateway (IPv4)", "no connection to 10.42.0.1")
            }
            Self::DelFails => ("bridge", "DEL pod 1", "out of cheese"),
            Self::KeepsLease => {
                ("host-local", "no lease left", "/var/lib/cni/networks/cbr0/10.42.0.2")
            }
            Self::Hangs => ("portmap", "ADD pod 1", "it hangs"),
            Self::KeepsLink => ("bandwidth", "no link left", "is still there after DEL"),
            Self::KeepsMapping => ("portmap", "no mapping left", "still leads to the pod"),
            Self::MapsNothing => ("portmap", "LAN to hostPort (IPv4)", "no connection"),
            Self::LoopbackStaysDown => {
                ("loopback", "pod 1 to itself", "no connection to 127.0.0.1")
            }
            Self::Floods => ("bridge", "ADD pod 1", "over 1 MiB"),
            Self::Crashes => ("bridge", "ADD pod 1", "SIGSEGV"),
        }
    }

    /// Writes the faulty plugin into a directory of its own, and returns its path.
    pub fn write(self) -> PathBuf {
        let fail = r#"echo '{"code": 999, "msg": "out of cheese"}'; exit 1"#;
        let (verb, action) = match self {
            Self::AddFails => ("ADD", fail),
            Self::NoConnectivity => ("ADD", r#""$real" && ip link set cni0 down; exit"#),
            Self::DelFails => ("DEL", fail),
            Self::KeepsLease | Self::KeepsLink | Self::KeepsMapping => ("DEL", "exit"),
            Self::Hangs => ("ADD", "sleep 1000"),
            Self::MapsNothing => ("ADD", "exec jq .prevResult"),
            Self::LoopbackStaysDown => ("ADD", "echo {}; exit"),
            Self::Floods => ("ADD", "exec yes"),
            Self::Crashes => ("ADD", "kill -SEGV $$"),
        };
        let (plugin, ..) = self.symptom();
        let (path, real) = (format!("/opt/{self}/{plugin}"), Plugins19.path().join(plugin));
        let body = format!(
            "real={real:?}\nif [ $CNI_COMMAND = {verb} ]; then {action}; fi\nexec \"$real\""
        );
        write_plugin(&path, &body);
        path.into()
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// The trial of the network called `name`, in a trial's JSON.
#[track_caller]
pub fn tried<'a>(trial: &'a Value, name: &str) -> &'a Value {
    let mut networks = trial["networks"].as_array().into_iter().flatten();
    networks.find(|it| it["network"] == name).unwrap_or_else(|| panic!("no {name} in {trial:#}"))
}

/// The names of a network's steps, each of which must have passed.
#[track_caller]
pub fn passed_steps(tried: &Value) -> Vec<&str> {
    let steps = tried["steps"].as_array().unwrap();
    assert!(steps.iter().all(|step| step["result"] == "passed"), "{tried:#}");
    steps.iter().map(|step| step["step"].as_str().unwrap()).collect()
}
