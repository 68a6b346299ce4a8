//! Network sysctls of the current namespace.

use std::fs::{self, File};
use std::io::{self, Write};

use crate::{Context, Result};

/// The value of `/proc/sys/net/{key}`.
pub fn get(key: &str) -> io::Result<String> {
    Ok(fs::read_to_string(path(key))?.trim_end().into())
}

/// Sets `/proc/sys/net/{key}`. Keys use `/`, since an interface name may hold a dot.
pub fn set(key: &str, value: &str) -> Result<()> {
    let file = File::options().write(true).open(path(key));
    file.and_then(|mut file| file.write_all(value.as_bytes()))
        .cannot(format_args!("set the sysctl net/{key} to {value}"))
}

/// Sets a key that an attachment can do without, such as IPv6's on a host that has none.
pub fn try_set(key: &str, value: &str) {
    let _ = set(key, value);
}

/// Sets a key unless it has the value already: some writes reset other keys or flush caches, and
/// none works where `/proc/sys` is read-only.
pub fn ensure(key: &str, value: &str) -> Result<()> {
    if get(key).is_ok_and(|current| current == value) { Ok(()) } else { set(key, value) }
}

fn path(key: &str) -> String {
    format!("/proc/sys/net/{key}")
}
