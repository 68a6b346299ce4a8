//! Tracing calls, and serving them as a meta-plugin, with real plugins and real callers.

use std::process::ExitCode;

mod meta;
mod trace;

fn main() -> ExitCode {
    cni_shim_lab::run([meta::tests(), trace::tests()])
}
