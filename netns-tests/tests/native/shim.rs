//! The bundle behind cni-shim's entries.

use cni_shim_lab::{Component, Netns, StableDir, Test, files, life_cycle};
use serde_json::json;

use crate::delegation::programs_run_by_flannel;
use crate::support::*;

pub fn tests() -> Vec<Test> {
    let with_shim = |test| on_node(test).needs([Component::Shim]);
    let mut tests = vec![
        with_shim(Test::new(install_gives_every_name_to_one_build)),
        with_shim(Test::new(an_overridden_delegate_is_executed)).needs([STRACE]),
        with_shim(Test::new(preflight_refuses_an_unsupported_option)),
    ];
    for release in [Component::Containerd16, Component::Containerd2] {
        tests.push(
            with_shim(Test::case(containerd_switches_to_it_and_back, release)).needs([release]),
        );
    }
    tests.push(
        with_shim(Test::new(containerd_switches_from_it_and_back)).needs([Component::Containerd2]),
    );
    tests
}

fn install_gives_every_name_to_one_build() {
    let dir = StableDir::new("/opt/cni/bin");
    assert!(dir.run(["install"]).says("--native"));
    dir.install_set(Component::Native);
    assert!(dir.run(["list"]).says(concat!("native@", env!("CARGO_PKG_VERSION"))));
    for name in NAMES {
        assert!(files::same_content(dir.which(name), Component::Native.path()), "{name}");
    }
    assert_eq!(dir.json(["install", "--native"])["changed"], false);
}

fn an_overridden_delegate_is_executed() {
    let dir = StableDir::new("/opt/cni/bin");
    let programs = |pod| programs_run_by_flannel(&dir.caller(), &Netns::new(pod).attachment());
    dir.install_set(Component::Plugins19);
    dir.install_set(Component::Native);
    // Each name appears twice, for its entry and its build. The slow path may come in between.
    let plugins = |pod| Vec::from_iter(programs(pod).into_iter().filter(|name| name != "cni-shim"));
    assert_eq!(plugins("a"), ["flannel", "flannel"]);

    dir.run(["use", "core@1.9.1", "--only", "host-local"]);
    assert_eq!(plugins("b"), ["flannel", "flannel", "host-local", "host-local"]);
}

fn preflight_refuses_an_unsupported_option() {
    let dir = StableDir::new("/opt/cni/bin");
    let install = || dir.try_run(["install", "--native", "--conf-dir", "/etc/cni/net.d"]);
    let configure =
        |plugin| files::write("/etc/cni/net.d/10-net.conflist", list([plugin]).to_string());
    dir.install_set(Component::Plugins19);

    for plugin in [bridge(json!({"vlan": 7})), json!({"type": "flannel", "delegate": {"vlan": 7}})]
    {
        configure(plugin);
        install().fails_with("vlan");
        assert!(files::same_content(
            dir.which("bridge"),
            Component::Plugins19.path().join("bridge")
        ));
    }
    configure(bridge(json!({"groupFwdMask": 8})));
    install().fails_with("groupFwdMask");
    configure(json!({"type": "flannel", "delegate": {"hairpinMode": true}}));
    install().ok();
}

fn containerd_switches_to_it_and_back(release: Component) {
    life_cycle::run(release, &[Component::Plugins19, Component::Native]);
}

fn containerd_switches_from_it_and_back() {
    life_cycle::run(Component::Containerd2, &[Component::Native, Component::Plugins19]);
}
