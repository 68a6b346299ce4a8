//! Taking a node over, upgrading its plugins and going back, under real containerd and traffic.

use std::process::ExitCode;

mod broken;
mod discovery;
mod disks;
mod failures;
mod falling_back;
mod hazards;
mod k3s;
mod k3s_race;
#[allow(dead_code)]
#[path = "../dist/kubelet.rs"]
mod kubelet;
mod lab;
mod multus;
mod preflight;
mod readme;
mod relocation;
mod runtimes;
mod site;
mod support;
mod switching;
mod teardown;
mod unattended;
mod uninstall;

fn main() -> ExitCode {
    cni_shim_lab::run([
        switching::tests(),
        k3s_race::tests(),
        broken::tests(),
        discovery::tests(),
        disks::tests(),
        failures::tests(),
        falling_back::tests(),
        hazards::tests(),
        k3s::tests(),
        lab::tests(),
        multus::tests(),
        preflight::tests(),
        readme::tests(),
        relocation::tests(),
        runtimes::tests(),
        teardown::tests(),
        uninstall::tests(),
        unattended::tests(),
    ])
}
