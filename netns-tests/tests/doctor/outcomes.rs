//! Real pods that fail, or that start without a plugin.

use cni_shim_lab::Component::Containerd2;
use cni_shim_lab::{Containerd, PodSpec, Test};

use crate::fault::CONFLIST;
use crate::outage::{Outage, Site, outages};

pub fn all() -> Vec<Outage> {
    let failing = Test::new(an_mtu_of_7_stops_every_pod).needs([Containerd2]);
    let changed = Test::new(a_provider_drops_a_chained_plugin).needs([Containerd2]);
    [outages("pods-failing", [failing]), outages("chain-changed", [changed])]
        .into_iter()
        .flatten()
        .collect()
}

fn an_mtu_of_7_stops_every_pod() {
    let mut site = Site::new();
    let mut containerd = Containerd::start(Containerd2, site.stable.path(), &site.network);
    containerd.delete(&containerd.run(&PodSpec::new("before")));
    site.assert_silent();

    site.configure("mtu", 7);
    containerd.set_network(&site.network);
    // So many sandboxes would be a `sandbox-loop`, which says less.
    for _ in 0..5 {
        containerd.try_run(&PodSpec::new("web")).unwrap_err();
    }
    let (words, change) = ("ADD of bridge (core@1.9.1): ", format!("{CONFLIST} was changed"));
    site.assert_finds("error pods-failing", &["default/web", words, "invalid argument", &change]);

    site.configure("mtu", 1400);
    containerd.set_network(&site.network);
    containerd.run(&PodSpec::new("web"));
    site.assert_silent();
}

fn a_provider_drops_a_chained_plugin() {
    let mut site = Site::new();
    let mut containerd = Containerd::start(Containerd2, site.stable.path(), &site.network);
    let pod = containerd.run(&PodSpec::new("web"));
    site.assert_silent();

    site.network["plugins"].as_array_mut().unwrap().pop();
    containerd.set_network(&site.network);
    containerd.run(&PodSpec::new("db"));
    site.assert_finds(
        "warning chain-changed",
        &["without bandwidth, which these have: default/web"],
    );
    containerd.delete(&pod);
    site.assert_silent();
}
