//! Leaving is as safe as arriving.

use std::fs;

use cni_shim_lab::Component::{Containerd2, Plugins11, Plugins19};
use cni_shim_lab::k3s::{BUNDLED, DEFAULT_DATA_DIR, Release};
use cni_shim_lab::{
    Containerd, K3s, PodSpec, StableDir, Test, assert_nothing_left, files, network,
};

use crate::support::{assert_reachable, k3s_network, on_node, with_no_gap};

pub fn tests() -> Vec<Test> {
    let tests =
        [Test::new(k3s_gets_its_links_back), Test::new(waits_for_pods_that_need_another_build)];
    tests.map(|test| on_node(test).needs([Containerd2])).into()
}

fn k3s_gets_its_links_back() {
    let (old, new) = (Release::new("old", Plugins11), Release::new("new", Plugins19));
    let k3s = K3s::install(DEFAULT_DATA_DIR, &old);
    let dir = k3s.stable_dir();
    let containerd = Containerd::start_in(Containerd2, k3s.layout(), &k3s_network());
    dir.run(["install"]);
    let source = Plugins19.path();
    dir.run(["install", source.to_str().unwrap(), "--only", "portmap,tuning", "--as", "mine@1"]);
    let pod = containerd.run(&PodSpec::new("live"));

    with_no_gap(&dir, &["bridge", "portmap", "tuning"], || {
        let output = dir.run(["uninstall"]);
        assert!(output.says("portmap"), "k3s will not update the override: {output:?}");
    });

    assert_reachable(&pod);
    assert!(files::names(dir.path()).iter().all(|name| !name.contains("cni-shim")));
    for release in [&old, &new] {
        k3s.upgrade(release).unwrap();
        for plugin in BUNDLED.iter().filter(|plugin| **plugin != "portmap") {
            assert_eq!(
                fs::read_link(dir.path().join(plugin)).unwrap(),
                k3s.bin(release).join("cni")
            );
        }
        for plugin in ["portmap", "tuning"] {
            assert!(files::same_content(dir.path().join(plugin), source.join(plugin)));
        }
    }
    containerd.delete(&pod);
    containerd.delete(&containerd.run(&PodSpec::new("later")));
    assert_nothing_left();
}

fn waits_for_pods_that_need_another_build() {
    let dir = StableDir::new("/opt/cni/bin");
    dir.install_set(Plugins11);
    let containerd = Containerd::start(Containerd2, dir.path(), &network::bridge_chain("1.0.0"));
    let old = containerd.run(&PodSpec::new("old"));
    dir.install_set(Plugins19);
    let new = containerd.run(&PodSpec::new("new"));

    let refusal = dir.try_run(["uninstall"]).fails_with("default/old");
    assert!(!refusal.says("default/new"), "{refusal:?}");
    containerd.delete(&old);
    with_no_gap(&dir, &["bridge", "host-local"], || drop(dir.run(["uninstall"])));

    assert_eq!(files::names(dir.path()), files::names(Plugins19.path()));
    for plugin in files::names(dir.path()) {
        assert!(files::same_content(dir.path().join(&plugin), Plugins19.path().join(&plugin)));
    }
    assert_reachable(&new);
    containerd.delete(&new);
    assert_nothing_left();
}
