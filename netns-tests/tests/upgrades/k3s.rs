//! k3s upgrades, modelled step by step, under real containerd and live pods.

use std::fs;

use cni_shim_lab::Component::{Containerd2, Plugins09, Plugins11, Plugins19};
use cni_shim_lab::containerd::Layout;
use cni_shim_lab::k3s::{DEFAULT_DATA_DIR, Release};
use cni_shim_lab::{Containerd, K3s, Pod, PodSpec, Test, assert_nothing_left, files, sh};
use serde_json::{Value, json};

use crate::support::{CHAIN, assert_follows, assert_reachable, is_newest, k3s_network, on_node};

/// A plugin that k3s does not bundle, and whose work shows in the pod.
const ADD_ON: &str = "tuning";
const OVERRIDE: &str = "portmap";

pub fn tests() -> Vec<Test> {
    let tests = [
        Test::new(the_hashed_directory_loses_an_add_on),
        Test::new(on_symlinks_copying_over_one_name_replaces_them_all),
        Test::new(add_ons_and_overrides_survive_three_upgrades),
        Test::new(rollback_needs_no_old_release_and_holds_until_the_next),
    ];
    tests.map(|test| on_node(test).needs([Containerd2])).into()
}

fn network_with_add_on() -> Value {
    let mut network = k3s_network();
    network["plugins"].as_array_mut().unwrap().push(json!({"type": ADD_ON, "mtu": 1234}));
    network
}

fn the_hashed_directory_loses_an_add_on() {
    let (old, new) = (Release::new("old", Plugins11), Release::new("new", Plugins19));
    let k3s = K3s::install(DEFAULT_DATA_DIR, &old);
    let start = |release| {
        let layout = Layout { bin_dir: k3s.bin(release), ..k3s.layout() };
        Containerd::start_in(Containerd2, layout, &network_with_add_on())
    };
    files::copy_program(Plugins19.path().join(ADD_ON), k3s.data().join("current/bin").join(ADD_ON));
    let before = start(&old).run(&PodSpec::new("before"));

    k3s.upgrade(&new).unwrap();

    let containerd = start(&new);
    for error in [
        containerd.try_run(&PodSpec::new("after")).unwrap_err(),
        containerd.stop(&before.id).unwrap_err(),
    ] {
        assert!(error.contains(&format!("failed to find plugin {ADD_ON:?}")), "{error}");
    }
}

fn on_symlinks_copying_over_one_name_replaces_them_all() {
    let dir = K3s::install(DEFAULT_DATA_DIR, &Release::new("first", Plugins11)).stable_dir();
    let portmap = Plugins19.path().join("portmap");

    sh(format!("cp -f {portmap:?} {:?}", dir.path()));

    assert!(files::same_content(dir.path().join("bridge"), portmap));
}

fn add_ons_and_overrides_survive_three_upgrades() {
    let k3s = K3s::install(DEFAULT_DATA_DIR, &Release::new("first", Plugins09));
    let dir = k3s.stable_dir();
    for plugin in [ADD_ON, OVERRIDE] {
        files::copy_program(Plugins19.path().join(plugin), dir.path().join(plugin));
    }
    let mut containerd = Containerd::start_in(Containerd2, k3s.layout(), &network_with_add_on());
    let mut pods = vec![("first", containerd.run(&PodSpec::new("first")))];
    dir.run(["install"]);

    for (name, set) in [("second", Plugins11), ("third", Plugins19), ("fourth", Plugins11)] {
        // k3s restarts containerd as it upgrades, and pods live on.
        drop(containerd);
        let release = Release::new(name, set);
        k3s.upgrade(&release).unwrap();
        containerd = Containerd::start_in(Containerd2, k3s.layout(), &network_with_add_on());
        assert_follows(&k3s, &release, &containerd, containerd.run(&PodSpec::new("early")));

        let pod = containerd.run(&PodSpec::new(name));
        assert_served_by(&k3s, "ADD", &pod, name, Some(OVERRIDE));
        assert!(pod.netns.sh("ip link show eth0").contains("mtu 1234"));
        assert!(is_newest(&dir, OVERRIDE));
        pods.push((name, pod));
        pods.iter().for_each(|(_, pod)| assert_reachable(pod));
    }

    for plugin in [ADD_ON, OVERRIDE] {
        assert!(files::same_content(dir.which(plugin), Plugins19.path().join(plugin)));
    }
    for (release, pod) in pods {
        containerd.delete(&pod);
        assert_served_by(&k3s, "DEL", &pod, release, Some(OVERRIDE));
    }
    assert_nothing_left();
    k3s.assert_only_plugins_ran();
}

fn rollback_needs_no_old_release_and_holds_until_the_next() {
    let old = Release::new("old", Plugins11);
    let k3s = K3s::install(DEFAULT_DATA_DIR, &old);
    let dir = k3s.stable_dir();
    let containerd = Containerd::start_in(Containerd2, k3s.layout(), &k3s_network());
    let start_on = |pod_name, release| {
        let pod = containerd.run(&PodSpec::new(pod_name));
        assert_served_by(&k3s, "ADD", &pod, release, None);
        assert_reachable(&pod);
        (release, pod)
    };
    let upgrade = |name| {
        let release = Release::new(name, Plugins19);
        k3s.upgrade(&release).unwrap();
        assert_follows(&k3s, &release, &containerd, containerd.run(&PodSpec::new("early")));
    };
    dir.run(["install"]);
    let mut pods = vec![start_on("before", "old")];
    upgrade("new");
    pods.push(start_on("upgraded", "new"));

    fs::remove_dir_all(k3s.data().join(old.hash())).unwrap();
    dir.run(["rollback"]);
    pods.push(start_on("rolled-back", "old"));
    assert_eq!(dir.json(["install"])["changed"], false);
    pods.push(start_on("rebooted", "old"));

    upgrade("fixed");
    pods.push(start_on("fixed", "fixed"));
    for (release, pod) in pods {
        containerd.delete(&pod);
        assert_served_by(&k3s, "DEL", &pod, release, None);
    }
    assert_nothing_left();
    k3s.assert_only_plugins_ran();
}

/// Asserts that `release`, and no other, ran the pod's whole chain but for an override.
#[track_caller]
fn assert_served_by(k3s: &K3s, verb: &str, pod: &Pod, release: &str, except: Option<&str>) {
    let plugins = CHAIN.into_iter().filter(|plugin| Some(*plugin) != except).map(str::to_owned);
    assert_eq!(
        k3s.served(verb, &pod.id),
        [(release.to_owned(), plugins.collect())].into(),
        "{verb}"
    );
}
