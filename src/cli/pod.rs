//! What a DaemonSet's pod needs, in an image that has no shell: the host's root.

use std::fs::File;
use std::os::fd::IntoRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// Makes `root` this process's root. Returns a path by which this program, and the native bundle
/// beside it, can still be read there.
pub fn enter(root: &Path, own_path: &Path) -> Result<PathBuf> {
    ensure!(
        root.join("proc/self/fd").is_dir(),
        "{} is not the root of a running node, as it has no /proc; mount the host's / there, with \
         all that is mounted below it",
        root.display()
    );
    let (home, name) =
        own_path.parent().zip(own_path.file_name()).context("cannot find cni-shim")?;
    let home = File::open(home).with_context(|| format!("cannot open {}", home.display()))?;
    std::os::unix::fs::chroot(root).and_then(|()| std::env::set_current_dir("/")).with_context(
        || format!("cannot enter {}, which takes root with CAP_SYS_CHROOT", root.display()),
    )?;
    Ok(Path::new("/proc/self/fd").join(home.into_raw_fd().to_string()).join(name))
}
