//! A broken plugin costs no addresses.

use std::fs::File;

use cni_shim_lab::Component::{Containerd2, Plugins09, Plugins19};
use cni_shim_lab::traffic::Protocol::Tcp;
use cni_shim_lab::{Containerd, PodSpec, StableDir, Test, assert_nothing_left, leases, sh};

use crate::support::{CHAIN, Keeper, k3s_network, on_node};

const RETRIES: usize = 20;

/// Those whose failure comes after an address was taken, and stops DEL before it is given back.
const LEAKY: [&str; 3] = ["loopback", "portmap", "bandwidth"];

pub fn tests() -> Vec<Test> {
    let mut tests = Vec::new();
    for plugin in CHAIN {
        tests.push(Test::case(retries_leak_nothing, plugin));
        tests.push(if LEAKY.contains(&plugin) {
            Test::case(on_symlinks_each_retry_leaks_an_address, plugin)
        } else {
            Test::case(on_symlinks_a_running_pod_keeps_its_address, plugin)
        });
    }
    tests.push(Test::new(a_retained_build_tears_a_running_pod_down));
    tests.into_iter().map(|test| on_node(test).needs([Containerd2])).collect()
}

/// A node with one build of each plugin, so that nothing can stand in for a broken one.
fn node(keeper: Keeper) -> (StableDir, Containerd) {
    let dir = StableDir::new("/opt/cni/bin");
    keeper.switch(&dir, Plugins19);
    let flannel = Plugins09.path().join("flannel");
    match keeper {
        Keeper::CniShim => drop(dir.install(flannel, "flannel@0.9.0")),
        Keeper::Symlinks => {
            drop(sh(format!("cp {flannel:?} /opt; ln -s /opt/flannel /opt/cni/bin")))
        }
    }
    let containerd = Containerd::start(Containerd2, dir.path(), &k3s_network());
    // Go's bridge fails once on a bridge that has lost its only port before it got an address.
    containerd.delete(&containerd.run(&PodSpec::new("first")));
    (dir, containerd)
}

/// Cuts the plugin short, as an interrupted copy does.
fn truncate(keeper: Keeper, dir: &StableDir, plugin: &str) {
    let path = if keeper == Keeper::CniShim { dir.which(plugin) } else { dir.path().join(plugin) };
    File::options().write(true).open(path).unwrap().set_len(100_000).unwrap();
}

fn spec(name: &str) -> PodSpec {
    PodSpec::new(name).host_port(Tcp, 8080, 80).bandwidth("10M", "10M")
}

/// Does as kubelet does with a pod that will not start, and returns each attempt's error.
fn retry(containerd: &Containerd) -> Vec<String> {
    let attempt = |number| {
        let error = containerd.try_run(&PodSpec::new(&format!("attempt{number}"))).unwrap_err();
        for id in containerd.sandboxes().iter().filter(|id| error.contains(*id)) {
            let _ = containerd.stop(id).and_then(|()| containerd.remove(id));
        }
        error
    };
    (0..RETRIES).map(attempt).collect()
}

fn retries_leak_nothing(plugin: &str) {
    let (dir, containerd) = node(Keeper::CniShim);
    // The first failure would start a heal, which restores the build.
    let _held_off = dir.hold_heal_off();
    truncate(Keeper::CniShim, &dir, plugin);

    for error in retry(&containerd) {
        assert!(error.contains(plugin) && error.contains("cni-shim"), "{error}");
        assert!(!error.contains("not found") && !error.contains("no such file"), "{error}");
    }
    assert!(containerd.sandboxes().is_empty());
    assert_nothing_left();

    dir.run(["sync"]);
    containerd.delete(&containerd.run(&spec("repaired")));
    assert_nothing_left();
}

fn on_symlinks_each_retry_leaks_an_address(plugin: &str) {
    let (dir, containerd) = node(Keeper::Symlinks);
    truncate(Keeper::Symlinks, &dir, plugin);

    retry(&containerd);

    assert_eq!(leases().len(), RETRIES);
}

/// These fail before an address is taken, so retries cost nothing. Their harm is to running pods.
fn on_symlinks_a_running_pod_keeps_its_address(plugin: &str) {
    let (dir, containerd) = node(Keeper::Symlinks);
    let pod = containerd.run(&spec("running"));
    truncate(Keeper::Symlinks, &dir, plugin);

    containerd.stop(&pod.id).unwrap_err();
    let _ = containerd.stop(&pod.id);

    assert_eq!(leases().len(), 1);
}

fn a_retained_build_tears_a_running_pod_down() {
    let dir = StableDir::new("/opt/cni/bin");
    dir.install_set(Plugins09);
    // No other release here has flannel, so its second build differs by one byte.
    sh(format!(
        "cp -r {:?} /tmp/next; cp {:?}/flannel /tmp/next; echo >>/tmp/next/flannel",
        Plugins19.path(),
        Plugins09.path()
    ));
    dir.install("/tmp/next", "core@1.9.1");
    let containerd = Containerd::start(Containerd2, dir.path(), &k3s_network());
    let _held_off = dir.hold_heal_off();
    let pods = CHAIN.map(|plugin| containerd.run(&spec(plugin)));

    for (plugin, pod) in CHAIN.iter().zip(pods) {
        truncate(Keeper::CniShim, &dir, plugin);
        containerd.delete(&pod);
    }

    assert_nothing_left();
}
