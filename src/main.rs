//! `cni-shim`: the command line, the entries' slow path and the meta-plugin.
//!
//! `docs/architecture.md` is the map of this crate.

// Rust's own `main` would ignore SIGPIPE and reopen closed descriptors, and a plugin that the slow
// path executes would inherit both.
#![cfg_attr(not(test), no_main)]

mod answer;
mod catalog;
mod change;
mod cli;
mod declaration;
mod doctor;
mod executable;
mod heal;
mod idle;
#[cfg(test)]
mod imports;
mod k3s;
mod logging;
mod metrics;
mod names;
mod netconf;
mod node;
mod os;
mod pods;
mod preflight;
mod relocation;
mod secrets;
mod serve;
mod source;
mod status;
mod store;
mod text;
mod timer;
mod trace;
mod trial;
mod verify;
mod version;
mod watch;

use std::ffi::{OsStr, OsString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cni_shim_entry::call::{Call, Verb};
use cni_shim_entry::layout::{NOTE_FLAG, SERVE_FLAG, TEAR_DOWN_FLAG};
use cni_shim_entry::sys::{self, Process};

// SAFETY: the crate is `no_main`, so this is the only `main`.
#[cfg_attr(not(test), unsafe(export_name = "main"))]
#[cfg_attr(test, allow(dead_code))]
extern "C" fn start(_argc: c_int, argv: *const *const c_char, envp: *const *const c_char) -> c_int {
    // SAFETY: libc passes the kernel's own arrays, and this program never sets a variable.
    let process = unsafe { Process::new(argv, envp) };
    logging::start();

    let args: Vec<&OsStr> = process.args().map(OsStr::from_bytes).collect();
    let own_path = || {
        let path = sys::as_path(process.path());
        path.canonicalize().or_else(|_| std::env::current_exe()).unwrap_or_else(|_| path.into())
    };
    match args[..] {
        [_, flag, entry, ..] if flag.as_bytes() == SERVE_FLAG.to_bytes() => {
            serve::serve(Path::new(entry), &process.skip_args(3))
        }
        [_, flag, entry, ..] if flag.as_bytes() == TEAR_DOWN_FLAG.to_bytes() => {
            os::open_standard_descriptors();
            serve::teardown::run(Path::new(entry), &Call::from_env(process.env()));
            0
        }
        [_, flag, entry, ..] if flag.as_bytes() == NOTE_FLAG.to_bytes() => {
            os::open_standard_descriptors();
            trace::note_call(Path::new(entry), &Call::from_env(process.env()));
            0
        }
        [_, flag, dir] if flag == trace::FOLLOW_FLAG => {
            trace::follow(Path::new(dir)).is_err().into()
        }
        [_, flag, _] if flag == trial::IPAM_FLAG => trial::serve_ipam(),
        [_] if Call::from_env(process.env()).verb() != Verb::None => {
            serve::meta::serve(&own_path(), &process)
        }
        _ => cli::run(args.into_iter().map(OsString::from).collect(), own_path()),
    }
}
