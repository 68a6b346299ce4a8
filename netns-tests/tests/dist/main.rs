//! What is shipped, used as an operator uses it. Most of these tests take the files of `make dist`,
//! so `make dist-test` runs them and `make test` skips them.

use std::process::ExitCode;

mod daemonset;
mod deb;
mod kubelet;
mod metrics;
mod pod;
mod programs;
mod support;
mod systemd;

fn main() -> ExitCode {
    cni_shim_lab::run([
        programs::tests(),
        deb::tests(),
        systemd::tests(),
        pod::tests(),
        metrics::tests(),
        daemonset::tests(),
    ])
}
