//! Real releases pass the trial on the configurations that real nodes have.

use cni_shim_lab::Component::{Native, Plugins11, Plugins19};
use cni_shim_lab::Test;

use crate::configs;
use crate::support::*;

pub fn tests() -> Vec<Test> {
    configs::ALL.map(|name| on_node(Test::case(every_release_passes, name))).into()
}

fn every_release_passes(name: &str) {
    let dir = node(&configs::prepare(name));
    for provider in ["calico", "cilium-cni"] {
        write_plugin(dir.path().join(provider), "exit 1");
    }
    for set in [Plugins11, Plugins19, Native] {
        dir.install_set(set);
        dir.run(["test"]);
    }
}
