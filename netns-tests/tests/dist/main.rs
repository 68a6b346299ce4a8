//! What is shipped, used as an operator uses it. Most of these tests take the files of `make dist`,
//! so `make dist-test` runs them and `make test` skips them.

use std::process::ExitCode;

mod chart;
mod daemonset;
mod deb;
mod fleet;
mod healing;
mod kubelet;
mod metrics;
mod monitoring;
mod pod;
mod programs;
mod prometheus;
#[allow(dead_code)]
#[path = "../upgrades/site.rs"]
mod site;
mod support;
mod systemd;
mod unattended;
mod worker;

fn main() -> ExitCode {
    worker::run_if_asked();
    cni_shim_lab::run([
        programs::tests(),
        deb::tests(),
        systemd::tests(),
        pod::tests(),
        metrics::tests(),
        monitoring::tests(),
        healing::tests(),
        chart::tests(),
        daemonset::tests(),
        fleet::tests(),
        unattended::tests(),
    ])
}
