//! The list of the node's pods, and `cni-shim heal`.

use std::process::ExitCode;

mod freeing;
mod guest;
mod listing;
mod restoring;
mod safety;
mod site;
mod soak;

fn main() -> ExitCode {
    cni_shim_lab::run([
        listing::tests(),
        restoring::tests(),
        freeing::tests(),
        safety::tests(),
        soak::tests(),
        guest::tests(),
    ])
}
