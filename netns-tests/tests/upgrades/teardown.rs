//! A pod is torn down by the build that set it up.

use cni_shim_lab::Component::{self, Containerd2, Plugins11, Plugins19};
use cni_shim_lab::traffic::{self, NODE, Protocol::Tcp, Server, probe, reach};
use cni_shim_lab::{Containerd, PodSpec, StableDir, Test};
use cni_shim_lab::{assert_nothing_left, files, leases, leftovers, network};
use serde_json::{Value, json};

use crate::support::{Keeper, copy_plugins, is_newest, on_node, version};

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(del_succeeds_after_the_version_was_raised),
        Test::case(pods_older_than_cni_shim_keep_their_plugins, "bare-install"),
        Test::case(pods_older_than_cni_shim_keep_their_plugins, "straight-to-a-source"),
    ];
    for keeper in Keeper::BOTH {
        tests.push(Test::case(host_port_across_an_upgrade, keeper));
        tests.push(Test::case(host_port_across_a_downgrade, keeper));
        tests.push(Test::case(going_back_after_the_version_was_raised, keeper));
    }
    tests.into_iter().map(|test| on_node(test).needs([Containerd2])).collect()
}

/// portmap 1.9 uses nftables here, and 1.1 knows only iptables. Every pod gets the same address.
fn nftables_network() -> Value {
    let mut chain = network::bridge_chain("1.0.0");
    chain["plugins"][0]["ipam"]["ranges"] =
        json!([[{"subnet": "10.42.0.0/24", "rangeStart": "10.42.0.2", "rangeEnd": "10.42.0.2"}]]);
    chain["plugins"][1]["backend"] = "nftables".into();
    chain
}

fn host_port_across_an_upgrade(keeper: Keeper) {
    host_port_across(keeper, Plugins11, Plugins19);
}

fn host_port_across_a_downgrade(keeper: Keeper) {
    host_port_across(keeper, Plugins19, Plugins11);
}

fn host_port_across(keeper: Keeper, from: Component, to: Component) {
    let (dir, lan) = (StableDir::new("/opt/cni/bin"), traffic::lan());
    keeper.switch(&dir, from);
    let containerd = Containerd::start(Containerd2, dir.path(), &nftables_network());
    let public = containerd.run(&PodSpec::new("public").host_port(Tcp, 8080, 80));
    let server = Server::start("public", &public.netns, 80);
    assert_eq!(reach(&lan, Tcp, (NODE, 8080)).server, "public");
    drop(server);

    keeper.switch(&dir, to);
    assert_eq!(is_newest(&dir, "portmap"), to == Plugins19);
    containerd.delete(&public);

    let private = containerd.run(&PodSpec::new("private"));
    assert_eq!(private.address, public.address);
    let _server = Server::start("private", &private.netns, 80);
    match keeper {
        Keeper::CniShim => {
            assert_eq!(probe(&lan, Tcp, (NODE, 8080)), None);
            containerd.delete(&private);
            assert_nothing_left();
        }
        Keeper::Symlinks => assert_eq!(reach(&lan, Tcp, (NODE, 8080)).server, "private"),
    }
}

/// The exception: containerd sends DEL with today's configuration, which the pod's own build refuses.
fn del_succeeds_after_the_version_was_raised() {
    let dir = StableDir::new("/opt/cni/bin");
    dir.install_set(Plugins11);
    let mut containerd =
        Containerd::start(Containerd2, dir.path(), &network::bridge_chain("1.0.0"));
    let pod = containerd.run(&PodSpec::new("old").host_port(Tcp, 8080, 80).bandwidth("10M", "10M"));
    assert!(!version(&dir.caller(), "bridge").ok().says("1.1.0"));

    dir.install_set(Plugins19);
    containerd.set_network(&network::bridge_chain("1.1.0"));
    assert!(files::same_content(dir.which_for("bridge", &pod.id), Plugins11.path().join("bridge")));

    containerd.delete(&pod);
    assert_nothing_left();
}

fn going_back_after_the_version_was_raised(keeper: Keeper) {
    let dir = StableDir::new("/opt/cni/bin");
    keeper.switch(&dir, Plugins11);
    let mut containerd =
        Containerd::start(Containerd2, dir.path(), &network::bridge_chain("1.0.0"));
    keeper.switch(&dir, Plugins19);
    containerd.set_network(&network::bridge_chain("1.1.0"));
    let pod = containerd.run(&PodSpec::new("new").host_port(Tcp, 8080, 80));

    match keeper {
        Keeper::CniShim => {
            dir.try_run(["rollback"]).fails_with("1.1.0");
            dir.run(["rollback", "--force"]);
            assert!(!is_newest(&dir, "bridge"));
            containerd.delete(&pod);
            assert_nothing_left();
        }
        Keeper::Symlinks => {
            keeper.switch(&dir, Plugins11);
            let error = containerd.stop(&pod.id).unwrap_err();
            assert!(error.contains("incompatible CNI versions"), "{error}");
            assert_eq!(leases().len(), 1);
        }
    }
}

fn pods_older_than_cni_shim_keep_their_plugins(first_command: &str) {
    let dir = StableDir::new("/opt/cni/bin");
    copy_plugins(Plugins19, &dir);
    let containerd = Containerd::start(Containerd2, dir.path(), &nftables_network());
    let pod = containerd.run(&PodSpec::new("old").host_port(Tcp, 8080, 80));
    assert!(leftovers().iter().any(|rule| rule.starts_with("nft") && rule.contains("8080")));

    if first_command == "bare-install" {
        dir.run(["install"]);
    }
    dir.install_set(Plugins11);

    assert!(!is_newest(&dir, "portmap"));
    assert!(dir.json(["attachments"]).to_string().contains(&pod.id));
    containerd.delete(&pod);
    assert_nothing_left();
}
