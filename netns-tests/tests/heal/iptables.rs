//! Rules are freed and restored in the kind of iptables that the runtime uses.

use std::env;
use std::process::Command;

use cni_shim_lab::Component::{Containerd2, Plugins19};
use cni_shim_lab::k3s::{DEFAULT_DATA_DIR, Release};
use cni_shim_lab::traffic::{NODE, Protocol::Tcp, Server, reach};
use cni_shim_lab::{Containerd, Daemon, K3s, PodSpec, Test, files, leases, network, sh, traffic};

use crate::site::{BIN_DIR, Maker, POD_PORT, Site, on_node, outcomes};

pub fn tests() -> Vec<Test> {
    let mut tests =
        Vec::from(["stopped", "beside-dockers"].map(|it| Test::case(the_runtime_uses_legacy, it)));
    tests.push(Test::new(k3s_has_its_own_iptables));
    tests.push(Test::case(no_chain_shows_the_kind, "never-seen"));
    tests.push(Test::case(no_chain_shows_the_kind, "seen-before"));
    tests.into_iter().map(|test| on_node(test).needs([Containerd2])).collect()
}

/// Runs `start` with a `PATH` in which `dir` comes first, and has the iptables of this `kind`.
pub fn with_kind<T>(kind: &str, dir: &str, start: impl FnOnce() -> T) -> T {
    sh(format!(
        "mkdir -p {dir}; for name in iptables ip6tables; do ln -sf $(command -v xtables-{kind}-multi) {dir}/$name; done"
    ));
    let path = env::var("PATH").unwrap();
    // SAFETY: the test has this process to itself, and none of its threads reads a variable now.
    let set = |path: &str| unsafe { env::set_var("PATH", path) };
    set(&format!("{dir}:{path}"));
    let started = start();
    set(&path);
    started
}

fn count(program: &str, text: &str) -> usize {
    sh(format!("{program}-save")).matches(text).count()
}

fn serve(containerd: &Containerd, name: &str, port: u16) -> (cni_shim_lab::Pod, Server) {
    let pod = containerd.run(&PodSpec::new(name).host_port(Tcp, port, POD_PORT));
    let server = Server::start(name, &pod.netns, POD_PORT);
    (pod, server)
}

fn the_runtime_uses_legacy(runtime: &str) {
    let site = Site::new(Maker::Iptables).with_firewall();
    files::write_program("/opt/docker/containerd", "#!/bin/sh\nsleep 600; exit");
    files::write("/opt/docker/config.toml", r#"disabled_plugins = ["cri"]"#);
    let _dockers = (runtime == "beside-dockers").then(|| {
        Daemon::start(
            Command::new("/opt/docker/containerd").args(["--config", "/opt/docker/config.toml"]),
        )
    });
    let containerd =
        with_kind("legacy", "/opt/legacy", || Containerd::start(Containerd2, BIN_DIR, &site.list));
    let (live, _server) = serve(&containerd, "live", 8001);
    containerd.run(&PodSpec::new("dead").host_port(Tcp, 8002, POD_PORT)).netns.crash();
    let _running = (runtime != "stopped").then_some(containerd);

    assert_eq!(outcomes(&site.heal(), "dead-pod"), ["done"]);
    assert_eq!((count("iptables-legacy", "8002"), count("iptables-legacy", "10.42.0.3")), (0, 0));
    assert_eq!(leases(), [format!("cbr0/{}", live.address)]);

    sh("iptables-legacy -t nat -F; iptables-legacy -F");
    assert_eq!(outcomes(&site.heal(), "lost-rules"), ["done", "done"]);
    assert_eq!(count("iptables-nft", "CNI-"), 0);
    site.assert_serves(8001, "live");
}

/// Nothing but k3s's own directory has a program for its rules.
fn k3s_has_its_own_iptables() {
    let release = Release::new("one", Plugins19);
    let k3s = K3s::install(DEFAULT_DATA_DIR, &release);
    let (dir, lan, aux) = (k3s.stable_dir(), traffic::lan(), k3s.bin(&release).join("aux"));
    dir.run(["install"]);
    let start = || Containerd::start_in(Containerd2, k3s.layout(), &network::bridge_chain("1.0.0"));
    let containerd = with_kind("legacy", aux.to_str().unwrap(), start);
    let _live = serve(&containerd, "live", 8001);
    containerd.run(&PodSpec::new("dead").host_port(Tcp, 8002, POD_PORT)).netns.crash();
    drop(containerd);
    sh(format!(
        "iptables-legacy -t nat -F PREROUTING
         real=$(command -v xtables-legacy-multi); cp $real {aux:?}; mount --bind /dev/null $real
         for name in iptables ip6tables iptables-save; do ln -sf xtables-legacy-multi {aux:?}/$name; done"
    ));

    dir.run(["heal", "--grace", "0s"]);
    assert_eq!(count(&format!("{}/iptables", aux.display()), "8002"), 0);
    assert_eq!(count("iptables-nft", "CNI-"), 0);
    assert_eq!(reach(&lan, Tcp, (NODE, 8001)).server, "live");
}

fn no_chain_shows_the_kind(runtime: &str) {
    let site = Site::new(Maker::Iptables);
    let start = || {
        with_kind("legacy", "/opt/legacy", || Containerd::start(Containerd2, BIN_DIR, &site.list))
    };
    let mut containerd = start();
    let _live = serve(&containerd, "live", 8001);
    if runtime == "seen-before" {
        site.assert_idle();
    }
    drop(containerd);
    sh("iptables-legacy -t nat -F; iptables-legacy -t nat -X");

    if runtime == "never-seen" {
        site.try_heal().fails_with("start the runtime");
        assert_eq!(count("iptables-legacy", "CNI-") + count("iptables-nft", "CNI-"), 0);
        containerd = start();
        site.heal();
        drop(containerd);
    }
    site.heal();
    assert_eq!(count("iptables-nft", "CNI-"), 0);
    site.assert_serves(8001, "live");
}
