//! The native bundle, beside the Go plugins that it stands in for.

mod checks;
mod delegation;
mod differential;
mod faults;
mod front_door;
mod gateway;
mod gc;
mod helper;
mod nomad;
mod shim;
mod soak;
mod support;
mod traffic;

use std::process::ExitCode;

fn main() -> ExitCode {
    cni_shim_lab::run([
        differential::tests(),
        checks::tests(),
        delegation::tests(),
        faults::tests(),
        front_door::tests(),
        gateway::tests(),
        gc::tests(),
        helper::tests(),
        nomad::tests(),
        shim::tests(),
        soak::tests(),
        traffic::tests(),
    ])
}
