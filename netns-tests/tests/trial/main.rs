//! The trial: `cni-shim test`, and the trial that every change takes.

mod arrivals;
mod changes;
mod command;
mod configs;
mod isolation;
mod k3s;
mod real_plugins;
mod support;

use std::process::ExitCode;

fn main() -> ExitCode {
    cni_shim_lab::run([
        command::tests(),
        changes::tests(),
        arrivals::tests(),
        k3s::tests(),
        isolation::tests(),
        real_plugins::tests(),
    ])
}
