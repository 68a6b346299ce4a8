//! Nodes with real containerd, real plugins and live pods, on which doctor has nothing to say.

use cni_shim_lab::Component::{
    self, Containerd2, Containerd16, Multicall, Plugins09, Plugins19, Shim,
};
use cni_shim_lab::k3s::{self, Release};
use cni_shim_lab::{Containerd, K3s, PodSpec, Run, StableDir, Test, network, sh};
use serde_json::json;

pub fn tests() -> Vec<Test> {
    let plain = [Containerd16, Containerd2].map(|release| {
        Test::case(silent_and_read_only, release).in_node().needs([Shim, Plugins19, release])
    });
    let k3s = Test::new(silent_on_k3s).in_node().needs([
        Shim,
        Multicall,
        Plugins09,
        Plugins19,
        Containerd2,
    ]);
    plain.into_iter().chain([k3s]).collect()
}

fn silent_and_read_only(release: Component) {
    let stable = StableDir::new("/opt/elsewhere/bin");
    stable.install(Plugins19.path(), "core@1.9.1");
    let containerd = Containerd::start(release, stable.path(), &network::bridge_chain("1.0.0"));
    // The plugins came before the network did.
    stable.run(["sync"]);
    containerd.run(&PodSpec::new("live"));
    containerd.delete(&containerd.run(&PodSpec::new("gone")));
    // Old enough that only the runtime's own record of the pod keeps it from being an orphan.
    sh("touch -d '1 hour ago' /var/lib/cni/networks/cbr0/*");

    let files = || sh("find /opt /etc/cni /etc/containerd /var/lib/cni -printf '%p %i %C@\n'");
    let before = files();
    let report = stable.json(["doctor"]);
    assert_eq!(report["findings"], json!([]));
    assert_eq!(report["configs"], json!([containerd.layout.conflist]));
    assert_eq!(files(), before);
}

fn silent_on_k3s() {
    let k3s = K3s::install(k3s::DEFAULT_DATA_DIR, &Release::new("a", Plugins19));
    network::write_flannel_subnet();
    let containerd =
        Containerd::start_in(Containerd2, k3s.layout(), &network::flannel_chain("0.4.0"));
    k3s.stable_dir().run(["install"]);
    containerd.run(&PodSpec::new("live"));

    let report =
        std::process::Command::new(Shim.path()).args(["doctor", "--json"]).run().ok().json();
    assert_eq!(report["findings"], json!([]));
    assert_eq!(report["runtime"], "k3s's containerd");
    assert_eq!(report["configs"], json!([containerd.layout.conflist]));
}
