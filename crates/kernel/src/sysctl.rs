//! Network sysctls of the current namespace.

use std::fs::File;
use std::io::{Read, Write};

use crate::{Context, Result};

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
    let mut current = [0; 32];
    match File::open(path(key)).and_then(|mut file| file.read(&mut current)) {
        Ok(length) if current[..length].trim_ascii_end() == value.as_bytes() => Ok(()),
        _ => set(key, value),
    }
}

fn path(key: &str) -> String {
    format!("/proc/sys/net/{key}")
}
