//! Doctor's model of runtimes and plugins, held against the real ones.

use cni_shim_lab::Component::{Containerd2, Plugins19, Shim};
use cni_shim_lab::{Caller, Containerd, Netns, PodSpec, StableDir, Test, files, network, sh};
use serde_json::json;

use crate::fault::{CONFLIST, findings, healthy_node};

pub fn tests() -> Vec<Test> {
    vec![
        Test::new(ranges_are_judged_as_host_local_judges_them).in_node().needs([Shim, Plugins19]),
        Test::new(a_lease_that_containerd_lost_is_named).in_node().needs([
            Shim,
            Plugins19,
            Containerd2,
        ]),
    ]
}

fn ranges_are_judged_as_host_local_judges_them() {
    let stable = healthy_node();
    let (caller, pod) = (Caller::new(Plugins19.path()), Netns::new("pod").attachment());
    let mut verdicts = Vec::new();
    for mut ipam in [
        json!({"subnet": "10.1.0.0/30"}),
        json!({"subnet": "10.1.0.0/31"}),
        json!({"subnet": "10.1.0.0"}),
        json!({"subnet": "10.1.0.0/255.255.255.0"}),
        json!({"subnet": "10.01.0.0/24"}),
        json!({"subnet": " 10.1.0.0/24"}),
        json!({"SUBNET": "FD00::/126", "gateway": null}),
        json!({"subnet": "fd00::/127"}),
        json!({"subnet": "10.1.0.0/24", "gateway": "10.2.0.1", "rangeStart": ""}),
        json!({"subnet": "10.1.0.0/24", "gateway": "router"}),
        json!({"subnet": "10.1.0.0/24", "rangeStart": "10.1.0.9", "rangeEnd": "10.1.0.9"}),
        json!({"subnet": "10.1.0.0/24", "rangeStart": "10.1.0.9", "rangeEnd": "10.1.0.5"}),
        json!({"subnet": "10.1.0.0/24", "ranges": [[{"subnet": "10.1.0.0/25"}]]}),
        json!({"ranges": [{"subnet": "10.1.0.0/24"}]}),
        json!({"ranges": [[]]}),
        json!({"ranges": []}),
        json!({"ranges": [[{"subnet": "10.1.0.0/24", "rangeEnd": "10.1.0.9"},
                           {"subnet": "10.1.0.0/24", "rangeStart": "10.1.0.10"}]]}),
    ] {
        ipam["type"] = "host-local".into();
        let plugins = json!([{"type": "host-local", "ipam": ipam}]);
        let list = json!({"cniVersion": "1.0.0", "name": "n", "plugins": plugins});
        files::write(CONFLIST, list.to_string());
        let found = findings(&stable.try_run(["doctor", "--json"]));

        let works = caller.add(&list, &pod).is_ok();
        assert_eq!(found, Vec::from_iter((!works).then_some("error range-invalid")), "{ipam}");
        sh("rm -rf /var/lib/cni/networks");
        verdicts.push(works);
    }
    assert!(verdicts.contains(&true) && verdicts.contains(&false));
}

/// containerd sends DEL with the configuration of the moment, so a changed one strands the lease.
fn a_lease_that_containerd_lost_is_named() {
    let stable = StableDir::new("/opt/cni/bin");
    stable.install(Plugins19.path(), "core@1.9.1");
    stable.run(["sync", "--no-trial"]);
    let chain = network::bridge_chain("1.0.0");
    let mut containerd = Containerd::start(Containerd2, stable.path(), &chain);
    let (lost, _live) =
        (containerd.run(&PodSpec::new("lost")), containerd.run(&PodSpec::new("live")));

    let mut without_ipam = chain.clone();
    without_ipam["plugins"][0]["ipam"] = json!({});
    containerd.set_network(&without_ipam);
    containerd.delete(&lost);
    containerd.set_network(&chain);
    sh("touch -d '1 hour ago' /var/lib/cni/networks/cbr0/*");

    let output = stable.run(["doctor", "--json"]);
    assert_eq!(findings(&output), ["warning lease-orphaned"]);
    let cause = output.json()["findings"][0]["cause"].as_str().unwrap().to_owned();
    assert!(cause.ends_with(&format!("of {}", lost.address)), "{cause}");
}
