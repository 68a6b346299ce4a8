//! A process's table of mounts.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

pub use procfs_core::process::{MountInfo, MountOptFields};

/// The mounts of the process whose directory in `/proc` is `process`.
pub fn of(process: &Path) -> io::Result<Vec<MountInfo>> {
    parse(&fs::read(process.join("mountinfo"))?)
}

/// Reads the content of a `mountinfo`.
pub fn parse(table: &[u8]) -> io::Result<Vec<MountInfo>> {
    let mount = |line: &[u8]| {
        let mount =
            MountInfo::from_line(&String::from_utf8_lossy(line)).map_err(io::Error::other)?;
        let point = line.split(|byte| *byte == b' ').nth(4).unwrap_or_default();
        Ok(MountInfo { mount_point: unescape(point), ..mount })
    };
    table.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()).map(mount).collect()
}

pub fn is_netns(mount: &MountInfo) -> bool {
    mount.root.starts_with("net:[")
}

/// procfs-core takes only UTF-8, and leaves the kernel's escapes in a mount point: `\` and three
/// octal digits for a space, a tab, a newline or a backslash.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte: u8, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_can_hold_a_space_and_a_backslash() {
        let mounts = parse(br"5 1 0:4 net:[4026532] /run/a\040b\134040 rw - nsfs nsfs rw").unwrap();
        assert_eq!(mounts[0].mount_point, Path::new(r"/run/a b\040"));
    }
}
