//! The command line, as an operator or a script uses it.

use std::process::ExitCode;

mod apply;
mod bad_input;
mod changes;
mod checksums;
mod host;
mod limits;
mod preflight;
mod rollback;
mod rules;
mod snapshots;
mod sources;
#[path = "../support/mod.rs"]
mod support;
mod usage;

fn main() -> ExitCode {
    cni_shim_lab::run([
        // The first of these waits ten seconds, which the others can use.
        limits::tests(),
        apply::tests(),
        bad_input::tests(),
        changes::tests(),
        checksums::tests(),
        host::tests(),
        preflight::tests(),
        rollback::tests(),
        rules::tests(),
        snapshots::tests(),
        sources::tests(),
        usage::tests(),
    ])
}
