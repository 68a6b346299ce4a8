//! GC frees what belongs to no valid attachment of the network, and nothing else.

use cni_shim_lab::{
    Attachment, Netns, Test, assert_nothing_left, files, leases, leftovers, sh, traffic, wait_for,
};
use serde_json::{Value, json};

use crate::support::*;

pub fn tests() -> Vec<Test> {
    vec![
        on_node(Test::new(stale_leases_devices_and_files_go)),
        on_node(Test::new(leases_are_judged_by_their_owner)),
        on_node(Test::new(flannel_reaches_leases_of_an_earlier_configuration)),
        on_node(Test::new(a_null_list_frees_the_dead_and_leaves_the_live)),
        on_node(Test::new(a_null_list_frees_nothing_beside_a_pod_that_it_cannot_name)),
        on_node(Test::new(a_null_list_spares_a_macvlan_pod_in_the_same_pool)),
        on_node(Test::new(a_null_list_frees_everything_after_a_reboot)),
    ]
}

fn collect(chain: &Value, valid: Value) {
    let chain = merged(chain.clone(), json!({"cni.dev/valid-attachments": valid}));
    native().chain("GC", &chain, &Attachment::default(), None).unwrap();
}

fn stale_leases_devices_and_files_go() {
    let chain = k3s_chain();
    let ipam = json!({"type": "host-local", "subnet": "10.7.0.0/24"});
    let shaper = json!({"type": "bandwidth", "capabilities": {"bandwidth": true}});
    let other_network = list([bridge(json!({"bridge": "other0", "ipam": ipam})), shaper]);
    let [kept, other, stale] = ["kept", "other", "stale"].map(|name| limited(&Netns::new(name)));
    native().add(&chain, &kept).unwrap();
    native().add(&other_network, &other).unwrap();
    let wanted = leftovers();
    native().add(&chain, &stale).unwrap();
    let all = leftovers();
    assert_eq!(all.len(), wanted.len() + 4, "a veth, an ifb, a lease and a file: {all:?}");

    native().chain("GC", &chain, &Attachment::default(), None).unwrap();
    assert_eq!(leftovers(), all, "no list is not an empty list");

    collect(&chain, json!([{"containerID": "kept", "ifname": "eth0"}]));
    assert_eq!(leftovers(), wanted);

    collect(&chain, json!([]));
    collect(&other_network, json!([]));
    assert_nothing_left();
}

fn leases_are_judged_by_their_owner() {
    let owners =
        ["a\r\neth0", "a", "a\r\nnet1", "ab\r\neth0", "reserved", "", "printer\r\ndo not use"];
    for (number, owner) in owners.iter().enumerate() {
        files::write(format!("/var/lib/cni/networks/net/10.42.0.{number}"), owner);
    }
    collect(&list([bridge(json!({}))]), json!([{"containerID": "a", "ifname": "eth0"}]));
    // Those that name no interface may have been written by hand.
    assert_eq!(leases(), [0, 1, 4, 5, 6].map(|number| format!("net/10.42.0.{number}")));
}

fn flannel_reaches_leases_of_an_earlier_configuration() {
    let mut earlier = merged(k3s_chain(), json!({"cniVersion": "1.0.0"}));
    earlier["plugins"][0]["ipam"] = json!({"dataDir": "/tmp/state"});
    native().add(&earlier, &Netns::new("pod").attachment()).unwrap();
    assert!(files::names("/tmp/state/cbr0").contains(&"10.42.0.2".into()));

    collect(&k3s_chain(), json!([]));
    assert_eq!(files::names("/tmp/state/cbr0"), ["last_reserved_ip.0", "lock"]);
    assert_nothing_left();
}

/// Takes the pod's namespace away without a DEL.
fn kill(pod: Netns) {
    pod.sh("ip link delete eth0");
    pod.delete();
}

/// CRI-O sends `null` for each network but the default one, whose pods multus attaches.
fn a_null_list_frees_the_dead_and_leaves_the_live() {
    let (chain, _lan) = (k3s_chain(), traffic::lan());
    let attach = |name, port: u16| {
        let mappings = json!([{"hostPort": port, "containerPort": 80, "protocol": "tcp"}]);
        let pod = Netns::new(name);
        let attachment = limited(&pod).with_capability("portMappings", mappings);
        let added = native().add(&chain, &attachment).unwrap();
        (pod, attachment, added)
    };
    let (live, attachment, added) = attach("live", 8080);
    let wanted = leftovers();
    kill(attach("dead", 8081).0);

    collect(&chain, Value::Null);
    assert_eq!(leftovers(), wanted);
    native().check(&chain, &attachment, &added).unwrap();
    sh("ping -c1 -W60 10.42.0.2");

    kill(live);
    collect(&chain, Value::Null);
    assert!(leases().is_empty() && files::names("/var/lib/cni/flannel").is_empty());
}

fn a_null_list_frees_nothing_beside_a_pod_that_it_cannot_name() {
    let macvlan = bridge(json!({"type": "macvlan", "master": "lan0"}));
    let host_local = bridge(json!({"type": "host-local"}));
    for (first, collector) in [(bridge(json!({})), bridge(json!({}))), (macvlan, host_local)] {
        on_fresh_host(1, |pods| {
            sh("ip link add lan0 up type veth peer lan1");
            go().add(&list([first]), &pods[0].attachment()).unwrap();
            collect(&list([collector]), Value::Null);
            assert_eq!(leases(), ["net/10.42.0.2"]);
        });
    }
}

fn a_null_list_frees_everything_after_a_reboot() {
    let (chain, pod) = (k3s_chain(), Netns::new("pod"));
    native().add(&chain, &limited(&pod)).unwrap();
    files::write("/var/lib/cni/networks/net/10.42.0.2", "other\r\nnet1");
    pod.delete();
    wait_for("the namespace to go", || sh("ip link show type veth").is_empty());

    collect(&chain, Value::Null);
    collect(&list([bridge(json!({"type": "host-local"}))]), Value::Null);
    assert_nothing_left();
}

/// The network's definition was changed from macvlan to bridge while it had pods.
fn a_null_list_spares_a_macvlan_pod_in_the_same_pool() {
    let (chain, _lan) = (list([bridge(json!({}))]), traffic::lan());
    let earlier = list([bridge(json!({"type": "macvlan", "master": "lan0"}))]);
    go().add(&earlier, &Netns::new("old").attachment()).unwrap();
    native().add(&chain, &Netns::new("new").attachment()).unwrap();
    collect(&chain, Value::Null);
    assert_eq!(leases(), ["net/10.42.0.2", "net/10.42.0.3"]);
}
