//! The stable directory is self-contained, as a pod that mounts it needs it to be.

use std::process::Command;

use cni_shim_lab::Component::{Plugins19, Program};
use cni_shim_lab::{Attachment, Caller, Output, Run, StableDir, Test, files, network, sh};
use serde_json::json;

use crate::support::on_node;

/// Debian's plugins all need libc, so a root that is really empty takes a static one.
const STATIC_PLUGIN: &str = r#"
#include <stdio.h>
int main(int argc, char **argv) {
    printf("{\"cniVersion\":\"1.0.0\",\"supportedVersions\":[\"1.0.0\"],\"argv0\":\"%s\"}", argv[0]);
}
"#;

pub fn tests() -> Vec<Test> {
    vec![on_node(Test::new(works_read_only_elsewhere_in_an_empty_root)).needs([Program("gcc")])]
}

fn works_read_only_elsewhere_in_an_empty_root() {
    let dir = StableDir::new("/opt/cni/bin");
    files::copy_program(Plugins19.path().join("host-local"), "/tmp/source/host-local");
    let compile = ["-static", "-xc", "-", "-o", "/tmp/source/standalone"];
    Command::new("gcc").args(compile).run_with(STATIC_PLUGIN).ok();
    dir.run(["install", "/tmp/source", "--all", "--as", "core@1.9.1"]);
    sh("rm -r /tmp/source
        mkdir -p /tmp/root/elsewhere
        mount --bind -o ro /opt/cni/bin /tmp/root/elsewhere");
    assert_eq!(files::names("/tmp/root"), ["elsewhere"]);

    for verb in ["VERSION", "ADD", "CHECK", "DEL"] {
        assert_eq!(call_in_root("standalone", verb).json()["argv0"], "/elsewhere/standalone");
    }

    let host_local = dir.which("host-local");
    sh(format!("cp --parents $(ldd {host_local:?} | grep -o '/[^ ]*') /tmp/root"));
    let address = network::address(&call_in_root("host-local", "ADD").json());
    let leases = || files::names("/tmp/root/var/lib/cni/networks/net");
    assert!(leases().contains(&address.to_string()));
    call_in_root("host-local", "DEL");
    assert!(!leases().contains(&address.to_string()));
}

fn call_in_root(plugin: &str, verb: &str) -> Output {
    let pod = Attachment::new("pod", "/run/netns/pod");
    let call = Caller::new("/elsewhere").command(plugin, verb, &pod);
    let config = json!({"cniVersion": "1.0.0", "name": "net", "ipam": {"subnet": "10.42.0.0/24"}});
    Command::new("chroot")
        .args(["/tmp/root".as_ref(), call.get_program()])
        .envs(call.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .run_with(config.to_string())
        .ok()
}
