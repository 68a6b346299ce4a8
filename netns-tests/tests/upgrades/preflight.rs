//! A change that would break the configuration is refused, and pods go on.

use cni_shim_lab::Component::{Containerd2, Containerd16, Multicall, Plugins09, Plugins19, Shim};
use cni_shim_lab::k3s::{DEFAULT_DATA_DIR, Release};
use cni_shim_lab::{Component, Containerd, K3s, Pod, PodSpec, StableDir, Test};
use cni_shim_lab::{assert_nothing_left, network, wait_for};

pub fn tests() -> Vec<Test> {
    let mut tests =
        vec![Test::new(a_breaking_k3s_upgrade_is_not_followed).needs([Containerd2, Multicall])];
    for release in [Containerd16, Containerd2] {
        tests.push(Test::case(plugins_that_are_too_old_are_refused, release).needs([release]));
    }
    tests.into_iter().map(|test| test.in_node().needs([Shim, Plugins09, Plugins19])).collect()
}

fn assert_pods_go_on(containerd: &Containerd, running: Pod) {
    let new = containerd.run(&PodSpec::new("new"));
    new.netns.sh(format!("ping -c1 -W30 {}", running.address));
    containerd.delete(&new);
    containerd.delete(&running);
    assert_nothing_left();
}

fn plugins_that_are_too_old_are_refused(release: Component) {
    let dir = StableDir::new("/opt/stable");
    dir.install_set(Plugins19);
    let containerd = Containerd::start(release, dir.path(), &network::bridge_chain("1.0.0"));
    let running = containerd.run(&PodSpec::new("running"));

    // No --conf-dir: the configurations are found through containerd.
    let old = Plugins09.path().display().to_string();
    let refusal = dir.try_run(["install", &old, "--as", "core@0.9.0"]);
    assert_eq!(refusal.status.code(), Some(1));
    for plugin in ["bridge", "host-local", "portmap", "bandwidth"] {
        let file = containerd.layout.conflist.display();
        let problem = format!("{file}: {plugin} of core@0.9.0 does not speak cniVersion 1.0.0");
        assert!(refusal.says(&problem), "{refusal:?}");
    }
    assert_pods_go_on(&containerd, running);

    // The refusal was right.
    dir.run(["install", &old, "--as", "core@0.9.0", "--force"]);
    let error = containerd.try_run(&PodSpec::new("forced")).unwrap_err();
    assert!(error.contains("incompatible CNI versions"), "{error}");
}

fn a_breaking_k3s_upgrade_is_not_followed() {
    let (good, breaking) = (Release::new("good", Plugins19), Release::new("breaking", Plugins09));
    let k3s = K3s::install(DEFAULT_DATA_DIR, &good);
    let (dir, list) = (k3s.stable_dir(), network::bridge_chain("1.0.0"));
    let mut containerd = Containerd::start_in(Containerd2, k3s.layout(), &list);
    dir.run(["install"]);
    let running = containerd.run(&PodSpec::new("running"));

    k3s.upgrade(&breaking).unwrap();
    assert_pods_go_on(&containerd, running);
    wait_for("status to show the refusal", || {
        dir.run(["status"]).says("does not speak cniVersion 1.0.0")
    });
    dir.try_run(["sync"]).fails_with("10-flannel.conflist: bridge of k3s@");
    assert_eq!(dir.json(["status"])["generation"], 1);

    containerd.set_network(&network::bridge_chain("0.4.0"));
    dir.run(["sync"]);
    let pod = containerd.run(&PodSpec::new("after"));
    assert_eq!(Vec::from_iter(k3s.served("ADD", &pod.id).keys()), ["breaking"]);
    assert!(dir.json(["status"])["k3s"]["sync_failure"].is_null());
}
