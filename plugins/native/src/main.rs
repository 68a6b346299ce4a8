//! The native bundle: CNI plugins in one binary, chosen by the name it is run under.

// Rust's own start-up reads /proc/self/maps to guard the stack: a tenth of a short call's time.
#![cfg_attr(not(test), no_main)]

mod bandwidth;
mod bridge;
mod flannel;
mod helper;
mod host_local;
mod live;
mod loopback;
mod masquerade;
mod owner;
mod portmap;
#[cfg(test)]
#[path = "../../../crates/cni/src/properties.rs"]
mod properties;
mod protocol;
mod support;

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cni_shim_kernel::{self as kernel, nftables};
use protocol::Plugin;
#[cfg(test)]
use protocol::{Call, Version};

const PLUGINS: &[&dyn Plugin] = &[
    &loopback::Loopback,
    &host_local::HostLocal,
    &bridge::Bridge,
    &flannel::Flannel,
    &bandwidth::Bandwidth,
    &portmap::Portmap,
];

fn plugin_named(name: &str) -> Option<&'static dyn Plugin> {
    PLUGINS.iter().copied().find(|plugin| plugin.name() == name)
}

#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, allow(dead_code))]
extern "C" fn main(argc: c_int, argv: *const *const c_char) -> c_int {
    // A delegate that does not read its input must give an error, not end this process.
    // SAFETY: ignoring a signal installs no code.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    let mut args = (0..usize::try_from(argc).unwrap_or(0)).map(|index| {
        // SAFETY: the C runtime passes `argc` strings, which last as long as the process.
        OsStr::from_bytes(unsafe { CStr::from_ptr(*argv.add(index)) }.to_bytes())
    });
    let program = Path::new(args.next().unwrap_or_default());
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    let option = args.next().unwrap_or_default();
    let succeeded = match plugin_named(&name) {
        Some(plugin) => protocol::serve(plugin, option),
        None => protocol::explain(&name, option, PLUGINS),
    };
    if succeeded { libc::EXIT_SUCCESS } else { libc::EXIT_FAILURE }
}
