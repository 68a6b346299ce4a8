//! The lab's own checks must be able to fail, or the other tests prove nothing.

use std::env;
use std::process::Command;

use cni_shim_lab::Component::{Plugins19, Shim};
use cni_shim_lab::{Caller, Netns, Run, Test, assert_nothing_left, leftovers, network, sh, try_sh};
use serde_json::json;

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(a_node_cannot_change_the_machine).in_node(),
        Test::new(in_ci_only_an_expected_skip_passes),
        Test::new(the_shim_is_a_program).needs([Shim]),
    ];
    for backend in ["iptables", "nftables"] {
        tests.push(Test::case(all_that_a_pod_holds_is_seen, backend).in_node().needs([Plugins19]));
    }
    tests
}

fn a_node_cannot_change_the_machine() {
    assert_eq!(sh("ip route; ip -6 route"), "");
    for path in ["/proc/sys/kernel/panic", "/sys/fs/cgroup/cgroup.procs"] {
        assert!(!try_sh(format!("test -w {path}")).success(), "{path} is writable");
    }
    assert_eq!(sh("stat -fc %T /etc /opt /var/lib"), "overlayfs\ntmpfs\ntmpfs");
}

fn in_ci_only_an_expected_skip_passes() {
    let run = |test: &str, is_ci: bool| {
        let mut suite = Command::new(env::current_exe().unwrap());
        suite.args(["--exact", test]).env_remove("LAB_CI").env_remove("CNI_SHIM_UPSTREAM");
        suite
            .env("LAB_SUDO", "1")
            .env("LAB_SHIM", "/absent")
            .envs(is_ci.then_some(("LAB_CI", "1")));
        suite.run()
    };
    let lacks_shim = "lab::the_shim_is_a_program";
    assert!(run(lacks_shim, false).ok().says("1 ignored"));
    run(lacks_shim, true).fails_with("add its name to .ci/expected-skips");
    assert!(run("multus::thin", true).ok().says("1 ignored"));
}

fn the_shim_is_a_program() {
    assert!(Command::new(Shim.path()).arg("-V").run().ok().says("cni-shim"));
}

fn all_that_a_pod_holds_is_seen(backend: &str) {
    let caller = Caller::new(Plugins19.path());
    let mut chain = network::bridge_chain("1.0.0");
    chain["plugins"][1]["backend"] = backend.into();
    let ports = json!([{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]);
    let pod = Netns::new("pod").attachment().with_capability("portMappings", ports);

    let result = caller.add(&chain, &pod).unwrap();
    let held = leftovers().join("\n");
    for trace in ["link: veth", "lease: cbr0/10.42.0.2", "10.42.0.2:80"] {
        assert!(held.contains(trace), "no {trace} in {held}");
    }

    caller.del(&chain, &pod, Some(&result)).unwrap();
    assert_nothing_left();
}
