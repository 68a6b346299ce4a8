//! What needs a node of its own: syslog, other users and the default directory.

use std::io::ErrorKind;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, iter};

use cni_shim_lab::Component::Shim;
use cni_shim_lab::{Run, Test, files, node, sh};

use crate::support::{Sandbox, assert_has, cni_error, script};
use crate::usage::NOBODY;

const LOG: &str = "/dev/log";

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(changes_failures_and_traces_reach_syslog),
        Test::new(a_user_without_permission_is_told),
        Test::new(k3s_then_the_runtime_then_opt_name_the_directory),
    ];
    let states = ["missing", "stuck", "dead", "stream"];
    tests.extend(states.map(|state| Test::case(a_broken_syslog_changes_nothing, state)));
    tests.into_iter().map(|test| test.in_node().needs([Shim])).collect()
}

/// Gives the node a `/dev` of its own, with all of the machine's but the syslog socket.
fn take_over_dev() {
    node::assert_inside();
    sh("mkdir /run/dev; mount -n --rbind /dev /run/dev; mount -n --make-rprivate /run/dev
        mount -n -t tmpfs dev /dev; ln -s /run/dev/* /dev; rm -f /dev/log");
}

fn changes_failures_and_traces_reach_syslog() {
    take_over_dev();
    let syslog = UnixDatagram::bind(LOG).unwrap();
    syslog.set_nonblocking(true).unwrap();
    let records = || -> Vec<String> {
        let mut buffer = [0; 8192];
        let mut next = || syslog.recv(&mut buffer).map(|it| String::from_utf8(buffer[..it].into()));
        iter::from_fn(|| Some(next().ok()?.unwrap())).collect()
    };
    let one = |parts: &[&str]| {
        let [record] = &records()[..] else { panic!("not one record with {parts:?}") };
        assert_has(record, parts);
        assert!(!record.contains(char::is_control), "{record:?}");
    };

    let sandbox = Sandbox::with(&["bridge"]);
    let fail = r#"printf %s "$ANSWER"; exit 1"#;
    sandbox.install(sandbox.program("vlan", script(&["1.0.0"], fail)), "vlan@1");
    assert_has(
        &records().concat(),
        &["<30>", "cni-shim[", "install core@1: generation 1 is active"],
    );
    sandbox.tag("bridge", "ADD", "pod");
    sandbox.run(["rollback", "--dry-run"]);
    sandbox.run(["use", "core@1"]);
    assert_eq!(records(), [""; 0]);

    fs::remove_file(sandbox.which("bridge")).unwrap();
    sandbox.call("bridge", "ADD", "pod\n<30>forged");
    one(&["<27>", "ADD of container", "cannot run plugin bridge"]);

    sandbox.run(["sync"]);
    one(&["repaired bridge of core@1"]);
    sandbox.run(["trace", "on"]);
    one(&["tracing is on until"]);
    let mut call = sandbox.call_command("vlan", "ADD", "pod");
    call.env("CNI_ARGS", "K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web\n");
    call.env("ANSWER", r#"{"msg":"no hunter2\n\u001b[2J\" status=0"}"#);
    call.run_with(r#"{"token":"hunter2"}"#);
    let error = r#"status=1 error="no ***\n\u{1b}[2J\" status=0""#;
    one(&[r#"plugin=vlan verb="ADD" pod="shop/web""#, "bundle=vlan@1", "duration=", error]);
}

fn a_broken_syslog_changes_nothing(state: &str) {
    take_over_dev();
    let _stuck = (state == "stuck").then(|| UnixDatagram::bind(LOG).unwrap());
    let _stream = (state == "stream").then(|| UnixListener::bind(LOG).unwrap());
    drop((state == "dead").then(|| UnixDatagram::bind(LOG).unwrap()));
    if state == "stuck" {
        let send = || {
            let sender = UnixDatagram::unbound()?;
            sender.set_nonblocking(true)?;
            sender.send_to(b"filler", LOG)
        };
        assert_eq!(
            iter::repeat_with(send).find_map(Result::err).unwrap().kind(),
            ErrorKind::WouldBlock
        );
    }

    let sandbox = Sandbox::with(&["bridge"]);
    assert_eq!(sandbox.run(["trace", "on"]).stderr, "");
    assert_eq!(sandbox.call("bridge", "ADD", "pod").ok().stderr, "");
    fs::remove_file(sandbox.which("bridge")).unwrap();
    cni_error(&sandbox.call("bridge", "ADD", "pod"), 101);
}

fn a_user_without_permission_is_told() {
    let sandbox = Sandbox::with(&["bridge"]);
    let source = sandbox.source("v2", "2", &["bridge"]);
    let run = |args: &[&str]| {
        let mut command = Command::new(sandbox.entry("cni-shim"));
        sandbox.unchanged_by(|| command.uid(NOBODY).gid(NOBODY).args(args).run())
    };
    let elsewhere = ["install", &source, "--dir", "/opt/cni/bin"];
    for args in [&["install", &source][..], &["remove", "bridge"], &["trace", "on"], &elsewhere] {
        assert_eq!(run(args).fails_with("run cni-shim as root").status.code(), Some(1));
    }
    assert_has(&run(&["install", &source, "--dry-run"]).ok().stdout, &["core@1 -> core@2"]);
}

fn k3s_then_the_runtime_then_opt_name_the_directory() {
    let chosen = || Command::new(Shim.path()).args(["status", "--json"]).run().ok().json();
    assert_eq!(chosen()["dir"], "/opt/cni/bin");
    let cni = r#"[plugins."io.containerd.grpc.v1.cri".cni]"#;
    let config = format!("version = 2\n{cni}\nbin_dir = '/opt/mine'\nconf_dir = '/opt/net.d'\n");
    files::write("/etc/containerd/config.toml", config);
    assert_eq!([&chosen()["dir"], &chosen()["conf_dir"]], ["/opt/mine", "/opt/net.d"]);

    let data = "/var/lib/rancher/k3s/data";
    files::write_program(format!("{data}/abc/bin/cni"), "");
    sh(format!("cd {data}; mkdir cni; ln -s {data}/abc current"));
    assert_eq!(chosen()["dir"], format!("{data}/cni"));
}
