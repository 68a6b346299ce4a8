//! The native bundle's portmap and masquerade, with real traffic and beside Go's.

use std::process::ExitCode;

mod addresses;
mod contention;
mod differences;
mod exposure;
mod firewalls;
mod kernels;
mod masquerade;
mod matrix;
mod neighbours;
mod old_table;
mod ownership;
mod requests;
mod sctp;
mod site;
mod switching;
mod upgrade;

fn main() -> ExitCode {
    cni_shim_lab::run([
        matrix::tests(),
        exposure::tests(),
        firewalls::tests(),
        differences::tests(),
        neighbours::tests(),
        ownership::tests(),
        requests::tests(),
        masquerade::tests(),
        switching::tests(),
        addresses::tests(),
        contention::tests(),
        old_table::tests(),
        upgrade::tests(),
        kernels::tests(),
    ])
}
