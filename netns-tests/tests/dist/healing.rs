//! `idle --heal-every`, with real plugins under containerd.

use std::fs;

use cni_shim_lab::Component::{Containerd2, Plugins11, Plugins19, Shim};
use cni_shim_lab::traffic::{self, Protocol::Tcp, Server};
use cni_shim_lab::{Containerd, PodSpec, StableDir, Test, files, leases, network, sh};

use crate::metrics::{page, serve};
use crate::support::{BIN_DIR, sample};

pub fn tests() -> Vec<Test> {
    let needs = [Shim, Containerd2, Plugins11, Plugins19];
    vec![Test::new(one_run_repairs_an_overwrite_a_flush_and_a_leak).in_node().needs(needs)]
}

fn one_run_repairs_an_overwrite_a_flush_and_a_leak() {
    let (lan, stable) = (traffic::lan(), StableDir::new(BIN_DIR));
    let items = format!("plugins: [{{source: {:?}}}]", Plugins19.path());
    files::write("/tmp/plugins.yaml", items);
    stable.run(["apply", "/tmp/plugins.yaml"]);
    let containerd = Containerd::start(Containerd2, BIN_DIR, &network::bridge_chain("1.0.0"));
    let pod = containerd.run(&PodSpec::new("web").host_port(Tcp, 8080, 80));
    let (_server, host_port) = (Server::start("web", &pod.netns, 80), (traffic::NODE, 8080));
    let entry = stable.path().join("portmap");
    let (sound_entry, live_leases) = (fs::read(&entry).unwrap(), leases());

    let mut idle = serve(&stable, &["--heal-every=1s"]);
    let runs = || sample(&page(), "heal_runs_total").unwrap();
    idle.wait_until(|| runs() > 0);
    files::copy_program(Plugins11.path().join("portmap"), &entry);
    sh("nft flush ruleset
        cd /var/lib/cni/networks/cbr0
        for n in 200 201; do printf \"%064d\\r\\neth0\" $n >10.42.0.$n; done
        touch --date=-1hour 10.42.0.20?");
    // A run may have been under way. The one after it has seen all.
    let enough = runs() + 2;
    idle.wait_until(|| runs() >= enough);

    let (page, log) = (page(), idle.log());
    assert!(fs::read(&entry).unwrap() == sound_entry, "{log}");
    assert!(files::same_content(stable.which("portmap"), Plugins19.path().join("portmap")));
    assert_eq!(leases(), live_leases, "{log}");
    assert_eq!(sample(&page, "heal_succeeded"), Some(1), "{log}");
    for (kind, least) in [("stable-directory", 1), ("lost-rules", 1), ("dead-pod", 2)] {
        let done = sample(&page, &format!(r#"heal_repairs_total{{kind="{kind}",outcome="done"}}"#));
        assert!(done >= Some(least) && log.contains(kind), "{kind}: {page}\n{log}");
    }
    assert_eq!(traffic::reach(&lan, Tcp, host_port).server, "web");
}
