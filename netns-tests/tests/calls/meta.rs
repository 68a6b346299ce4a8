//! The meta-plugin form under cnitool.

use std::fs;

use cni_shim_lab::Component::{Cnitool, Plugins11, Plugins19, Shim};
use cni_shim_lab::{Netns, Run, StableDir, Test, assert_nothing_left, cnitool, files, network};
use serde_json::{Value, json};

pub fn tests() -> Vec<Test> {
    let needs = [Shim, Cnitool, Plugins11, Plugins19];
    vec![Test::new(two_networks_use_two_versions_of_bridge).in_node().needs(needs)]
}

fn list(number: u8, bundle: &str) -> Value {
    let ipam = json!({"type": "spy", "subnet": format!("10.42.{number}.0/24")});
    let bridge = json!({
        "type": "cni-shim", "plugin": "bridge", "bundle": bundle,
        "bridge": format!("cni{number}"), "isGateway": true, "ipam": ipam,
    });
    json!({"cniVersion": "1.0.0", "name": format!("net{number}"), "plugins": [bridge]})
}

/// An IPAM plugin that notes which program called it, and which host-local that one would find.
const SPY: &str = r#"#!/bin/sh
PATH=$CNI_PATH:$PATH
ln -sf "$(readlink "/proc/$PPID/exe")" "/run/bridge-$CNI_COMMAND-$CNI_IFNAME"
ln -sf "$(command -v host-local)" "/run/host-local-$CNI_COMMAND-$CNI_IFNAME"
exec host-local
"#;

fn two_networks_use_two_versions_of_bridge() {
    let (dir, pod) = (StableDir::new("/opt/cni/bin"), Netns::new("pod"));
    dir.install_set(Plugins11);
    dir.command(["install", "--as", "core@1.9.1", "--no-activate"])
        .arg(Plugins19.path())
        .run()
        .ok();
    files::write_program(dir.path().join("spy"), SPY);
    let networks = [(0, "core@1.1.1", Plugins11), (1, "core@1.9.1", Plugins19)];

    for verb in ["add", "check", "del"] {
        for (number, bundle, set) in networks {
            let interface = format!("eth{number}");
            let output = cnitool(verb, dir.path(), &list(number, bundle), &pod, &interface).ok();
            for plugin in ["bridge", "host-local"] {
                let ran = format!("/run/{plugin}-{}-{interface}", verb.to_uppercase());
                assert!(
                    files::same_content(&ran, set.path().join(plugin)),
                    "{:?}",
                    fs::read_link(ran)
                );
            }
            if verb == "add" {
                assert_eq!(
                    network::address(&output.json()).to_string(),
                    format!("10.42.{number}.2")
                );
            }
        }
        if verb == "add" {
            pod.sh("ping -c1 -W30 10.42.0.1; ping -c1 -W30 10.42.1.1");
        }
    }
    assert!(files::same_content(dir.which("bridge"), Plugins11.path().join("bridge")));
    assert_nothing_left();
}
