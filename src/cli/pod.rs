//! What a DaemonSet's pod needs, in an image that has no shell: the host's root, and a copy.

use std::fs::File;
use std::os::fd::IntoRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::node;
use crate::source::Source;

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
    let home = keep_open(home)?;
    std::os::unix::fs::chroot(root).and_then(|()| std::env::set_current_dir("/")).with_context(
        || format!("cannot enter {}, which takes root with CAP_SYS_CHROOT", root.display()),
    )?;
    Ok(home.join(name))
}

/// A path that leads to the directory `dir` for as long as this process lives, in any root.
pub fn keep_open(dir: &Path) -> Result<PathBuf> {
    let dir = File::open(dir).with_context(|| format!("cannot open {}", dir.display()))?;
    Ok(Path::new("/proc/self/fd").join(dir.into_raw_fd().to_string()))
}

/// `cni-shim copy-programs`: puts this program and the native bundle where another container can
/// run them. So an image of plugins need not hold a cni-shim.
pub fn copy_programs(own_path: &Path, dir: &Path) -> Result<()> {
    for from in [own_path, &Source::native(own_path)?.path] {
        let to = dir.join(from.file_name().unwrap_or_default());
        ensure!(!node::same_file(from, &to), "{} is already there", to.display());
        std::fs::copy(from, &to).with_context(|| format!("cannot write {}", to.display()))?;
    }
    Ok(())
}
