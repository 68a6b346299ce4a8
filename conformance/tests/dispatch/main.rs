//! How an entry serves a call. Every plugin here is a script and no test needs root, so the suite
//! also runs on a `cni-shim` for another architecture, named in `LAB_SHIM`.

use std::process::ExitCode;

mod calls;
mod errand;
mod errors;
mod records;
#[path = "../support/mod.rs"]
mod support;

fn main() -> ExitCode {
    cni_shim_lab::run([calls::tests(), errand::tests(), errors::tests(), records::tests()])
}
