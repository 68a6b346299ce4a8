//! A trial leaves the node as it was, and reaches nothing on it.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use cni_shim_lab::Component::{Device, Plugins19, Program, Shim};
use cni_shim_lab::guest;
use cni_shim_lab::traffic::{self, NODE, Protocol::Tcp, Server, reach};
use cni_shim_lab::{Guest, Netns, Run, StableDir, Test, files, network, sh, try_sh, wait_for};
use nix::mount::{MsFlags, mount};
use serde_json::json;

use crate::configs;
use crate::support::*;

const FUSE: &str = "/dev/fuse";

pub fn tests() -> Vec<Test> {
    let tests = [
        Test::new(live_pods_and_the_node_stay_as_they_are),
        Test::new(a_kill_at_any_step_leaves_nothing),
        Test::new(a_plugin_cannot_write_to_the_node_or_outlive_the_trial),
        // Before Linux 5.12 the files are made read-only in another way.
        Test::new(a_plugin_cannot_write_to_the_node_or_outlive_the_trial).in_guest(Guest::new()),
        Test::new(daemons_and_the_api_receive_nothing),
        Test::new(a_mount_that_hangs_is_not_touched).needs([Device(FUSE), Program("strace")]),
        Test::new(a_mount_that_hangs_is_not_touched).in_guest(Guest::new()),
    ];
    tests.map(on_node).into()
}

/// The links, addresses, routes, rules, sysctls, mounts and files of the node.
fn snapshot() -> String {
    sh("ip -o link | sed 's/ qlen.*link/ link/'; ip -o address; ip route; ip -6 route; tc qdisc
        nft --stateless list ruleset 2>&1; cat /proc/self/mountinfo
        grep -rs . /proc/sys/net/ipv4/conf /proc/sys/net/ipv6/conf /proc/sys/net/ipv4/ip_forward || :
        find /opt /run /tmp /var/lib /var/log -xdev -printf '%p %y %m %s %T@\\n' | sort")
}

/// Processes in a PID namespace below the node's.
fn trial_processes() -> String {
    try_sh(r"grep -lsP '^NSpid:\t\d+\t\d+' /proc/[0-9]*/status").stdout
}

/// A node with a pod that has the address and the hostPort which a trial's first pod gets too.
fn node_with_a_pod() -> (StableDir, impl Fn()) {
    let config = configs::prepare("k3s");
    let dir = node(&config);
    add_go_plugins(&["bridge", "host-local", "portmap", "bandwidth"]);
    dir.run(["install"]);
    sh("sysctl -qw net.ipv6.conf.default.accept_dad=0");
    let (lan, pod) = (traffic::lan(), Netns::new("web"));
    let mapping = json!([{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]);
    dir.caller().add(&config, &pod.attachment().with_capability("portMappings", mapping)).unwrap();
    let server = Server::start("web", &pod, 80);
    let assert_serves = move || {
        let _ = &server;
        assert_eq!(reach(&lan, Tcp, (NODE, 8080)).server, "web");
    };
    assert_serves();
    // The kernel adds link-local addresses a moment after a link comes up.
    wait_for("link-local addresses", || {
        sh("ip -o -6 address show scope link -tentative").lines().count() == 3
    });
    (dir, assert_serves)
}

fn live_pods_and_the_node_stay_as_they_are() {
    let (dir, assert_serves) = node_with_a_pod();
    let before = snapshot();
    assert!(passed_steps(tried(&dir.json(["test"]), "cbr0")).contains(&"no mapping left"));
    assert_eq!(trial_processes(), "");
    assert_eq!(snapshot(), before);
    assert_serves();
}

fn a_kill_at_any_step_leaves_nothing() {
    let (dir, assert_serves) = node_with_a_pod();
    let real = Plugins19.path().join("portmap");
    for (verb, pod) in [("ADD", 1), ("ADD", 2), ("CHECK", 2), ("DEL", 1), ("DEL", 2)] {
        let call = format!("{verb} cni-shim-trial-{pod}");
        let stall = format!(
            r#"[ "$CNI_COMMAND $CNI_CONTAINERID" = "{call}" ] && exec setsid -w sleep 777"#
        );
        let body = format!("{stall}\nexec {real:?}");
        fs::remove_file(dir.path().join("portmap")).unwrap();
        write_plugin(dir.path().join("portmap"), &body);
        let before = snapshot();

        let mut trial = dir.command(["test"]).stdout(Stdio::null()).spawn().unwrap();
        wait_for(&call, || try_sh("grep -qsaP '^sleep.777' /proc/[0-9]*/cmdline").success());
        assert_ne!(trial_processes(), "");
        trial.kill().unwrap();
        trial.wait().unwrap();
        wait_for("the trial's processes to end", || trial_processes().is_empty());
        assert_eq!(snapshot(), before, "after a kill in {call}");
    }
    files::copy_program(real, dir.path().join("portmap"));
    assert_serves();
}

fn a_plugin_cannot_write_to_the_node_or_outlive_the_trial() {
    let mut config = network::bridge_chain("1.0.0");
    config["plugins"].as_array_mut().unwrap().truncate(1);
    config["plugins"][0]["ipam"]["dataDir"] = "/var/lib/absent/ipam".into();
    let dir = node(&config);
    sh("mkdir '/opt/a mount' && mount -t tmpfs none '/opt/a mount'");
    let real = Plugins19.path().join("host-local");
    let body = format!(
        "for dir in /etc /opt/cni/bin '/opt/a mount' /run /tmp /var/lib /var/lib/cni; do
             touch \"$dir/stray\" 2>/dev/null
         done
         [ -w /proc/sys/kernel/hostname ] && exit 1
         setsid sleep 777 >/dev/null 2>&1 </dev/null &
         exec {real:?}"
    );
    write_plugin(dir.path().join("host-local"), &body);

    let before = snapshot();
    dir.run(["test"]);
    assert_eq!(trial_processes(), "");
    assert_eq!(snapshot(), before);
}

fn daemons_and_the_api_receive_nothing() {
    let dir = node(&json!({}));
    let sockets = ["/run/daemon.sock", "/var/lib/daemon.sock"];
    let daemons = sockets.map(|path| UnixListener::bind(path).unwrap());
    let api = TcpListener::bind("127.0.0.1:6443").unwrap();
    let call = |address: &str| format!("curl -sm1 {address} http://127.0.0.1:6443/ >/dev/null\n");
    let [in_run, elsewhere] = sockets.map(|path| call(&format!("--unix-socket {path}")));
    let talker = format!("{}{in_run}{elsewhere}echo {{}}", call(""));
    for name in
        ["calico", "cilium-cni", "multus-shim", "dhcp", "whereabouts", "istio-cni", "unheard-of"]
    {
        write_plugin(dir.path().join(name), &talker);
    }
    // A plugin that does run finds no daemon in /run, and no API.
    let real = Plugins19.path().join("portmap");
    write_plugin(dir.path().join("portmap"), &format!("{}{in_run}exec {real:?}", call("")));

    let bridge = |ipam: &str| json!({"type": "bridge", "isGateway": true, "ipam": {"type": ipam}});
    let first =
        ["calico", "cilium-cni", "multus-shim", "unheard-of"].map(|name| json!({"type": name}));
    for first in first.into_iter().chain(["dhcp", "whereabouts", "unheard-of"].map(bridge)) {
        let plugins =
            json!([first, {"type": "portmap"}, {"type": "istio-cni"}, {"type": "unheard-of"}]);
        set_network(&json!({"cniVersion": "1.0.0", "name": "pods", "plugins": plugins}));
        let report = dir.json(["test"]);
        assert!(passed_steps(tried(&report, "pods")).contains(&"pod 1 to pod 2 (IPv4)"));
        assert_eq!(tried(&report, "pods")["not_tried"].as_array().unwrap().len(), 3);
    }
    api.set_nonblocking(true).unwrap();
    daemons.iter().for_each(|daemon| daemon.set_nonblocking(true).unwrap());
    let accepted = || {
        let errors = [api.accept().err(), daemons[0].accept().err(), daemons[1].accept().err()];
        errors.map(|error| error.is_none_or(|error| error.kind() != ErrorKind::WouldBlock))
    };
    assert_eq!(accepted(), [false; 3]);

    // Outside a trial the same plugin reaches all three.
    dir.caller().call("ADD", &json!({"type": "calico"}), &Default::default()).ok();
    assert_eq!(accepted(), [true; 3]);
}

/// Mounts a FUSE file system that serves nothing. The first request, which would hang on a dead
/// server, is reported and ends the connection, so that a test fails at once.
fn mount_dead_fuse(path: &str) -> Receiver<()> {
    let mut device = File::options().read(true).write(true).open(FUSE).unwrap();
    let options = format!("fd={},rootmode=40000,user_id=0,group_id=0", device.as_raw_fd());
    mount(Some("dead"), path, Some("fuse.dead"), MsFlags::empty(), Some(&*options)).unwrap();

    // The answer to INIT: its length, no error, the request's ID, protocol 7.22, and no options.
    let mut request = vec![0; 1 << 17];
    assert!(device.read(&mut request).unwrap() >= 16);
    let [length, major, minor] = [40, 7, 22].map(u32::to_ne_bytes);
    let answer = [&length[..], &[0; 4], &request[8..16], &major, &minor, &[0; 16]].concat();
    device.write_all(&answer).unwrap();
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || device.read(&mut request).map(|_| sender.send(())));
    receiver
}

fn a_mount_that_hangs_is_not_touched() {
    let mut config = network::bridge_chain("1.0.0");
    config["plugins"].as_array_mut().unwrap().truncate(1);
    let dir = node(&config);
    if guest::is_inside() {
        sh("modprobe fuse");
    }
    // The path of one mount leads through a dead one, and another's name is not UTF-8. Nor do the
    // flags of a mount that is hidden pass to the one on top of it.
    sh(r#"for dir in /opt/dead/below /opt/covered "$(printf '/opt/a \377')"; do
              mkdir -p "$dir"; mount -t tmpfs -o noexec none "$dir"
          done
          mkdir /var/lib/dead"#);
    let dead = ["/opt/dead", "/opt/dead", "/var/lib/dead", "/opt/covered"].map(mount_dead_fuse);
    mount(Some("none"), "/opt/covered", Some("tmpfs"), MsFlags::empty(), None::<&str>).unwrap();
    files::copy_program(Plugins19.path().join("host-local"), "/opt/covered/host-local");
    let body = r#"for dir in /opt /opt/covered /opt/a\ *; do touch "$dir/stray" && exit 1; done
                  exec /opt/covered/host-local"#;
    write_plugin(dir.path().join("host-local"), body);

    let mut commands = vec![dir.command(["test"])];
    if !guest::is_inside() {
        // Before Linux 5.12 there is no mount_setattr.
        let mut old = Command::new("strace");
        old.args(["-fo/tmp/trace", "--seccomp-bpf", "--trace=mount_setattr"]);
        old.arg("--inject=mount_setattr:error=ENOSYS").arg(Shim.path()).arg("test");
        commands.push(old);
    }
    for mut command in commands {
        let output = command.run();
        assert!(dead.iter().all(|requests| requests.try_recv().is_err()), "touched: {output:?}");
        assert!(output.ok().says("no lease left"));
    }
    assert!(guest::is_inside() || sh("cat /tmp/trace").contains("INJECTED"));

    // The node still has the mount, and a request to it is noticed.
    assert!(!try_sh("stat -f /opt/dead").success() && dead[1].try_recv().is_ok());
}
