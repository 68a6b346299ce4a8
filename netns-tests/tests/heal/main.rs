//! The list of the node's pods, and `cni-shim heal`.

use std::process::ExitCode;

mod addresses;
mod by_itself;
mod converging;
mod freeing;
mod guest;
mod iptables;
mod listing;
mod overlap;
mod priority;
mod restoring;
mod safety;
mod site;
mod soak;
mod soak_faults;
mod teardown;
mod unchecked;

fn main() -> ExitCode {
    cni_shim_lab::run([
        listing::tests(),
        restoring::tests(),
        freeing::tests(),
        safety::tests(),
        addresses::tests(),
        overlap::tests(),
        iptables::tests(),
        priority::tests(),
        converging::tests(),
        unchecked::tests(),
        by_itself::tests(),
        teardown::tests(),
        soak::tests(),
        soak_faults::tests(),
        guest::tests(),
    ])
}
