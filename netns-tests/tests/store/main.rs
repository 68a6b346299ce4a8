//! What the store promises when things go wrong or happen at once, shown with recording plugins.

mod attachments;
mod bounds;
mod broken;
mod disks;
mod durability;
mod following;
mod format;
mod installers;
mod interruptions;
mod judging;
mod layers;
mod load;
mod migration;
mod model;
mod prune;
mod relocation;
mod repair;
mod support;
mod takeover;
mod trust;

use std::process::ExitCode;

use cni_shim_lab::Component::{Multicall, Shim};
use cni_shim_lab::Test;
use nix::sys::stat::{Mode, umask};

fn main() -> ExitCode {
    // cni-shim does not follow a k3s whose files a group can write.
    umask(Mode::from_bits_truncate(0o022));
    let topics = [
        load::tests(),
        interruptions::tests(),
        bounds::tests(),
        model::tests(),
        attachments::tests(),
        broken::tests(),
        disks::tests(),
        durability::tests(),
        following::tests(),
        format::tests(),
        installers::tests(),
        judging::tests(),
        layers::tests(),
        migration::tests(),
        prune::tests(),
        relocation::tests(),
        repair::tests(),
        takeover::tests(),
        trust::tests(),
    ];
    // On a node, because cni-shim keeps what it learns under /run, and heal looks at every pod.
    let needy = |test: Test| test.in_node().needs([Shim, Multicall]);
    cni_shim_lab::run(topics.map(|tests| tests.into_iter().map(needy).collect()))
}
