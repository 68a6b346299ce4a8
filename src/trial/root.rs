//! The files of the throwaway node: the machine's own, read-only, around some private places.
//!
//! A private place may not exist on the machine, where no mount point can be made for it. So the
//! root is a new tmpfs. The directories that lead to a private place are made there, and all else
//! is bound in from the machine.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, chroot, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};

use super::mounts;
use crate::os;

/// Where the new root is put together. Every machine has it, and the new root gets its own.
const WORKSHOP: &str = "/sys";

/// The places of daemons' sockets and of the plugins' state, and those that are mounted anew.
const ALWAYS_PRIVATE: [&str; 6] = ["/run", "/var/run", "/var/lib/cni", "/dev", "/proc", "/sys"];
const DEVICES: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

/// How the throwaway node's files differ from the machine's.
#[derive(Default)]
pub struct Root {
    /// Directories that start empty, and can be written to.
    pub private: BTreeSet<PathBuf>,
    /// Files with their content. They can be executed.
    pub files: BTreeMap<PathBuf, Vec<u8>>,
    /// Paths that show a file of the machine, wherever that is.
    pub bound: BTreeMap<PathBuf, PathBuf>,
}

impl Root {
    /// Makes this the root of the process, which must have mount and PID namespaces of its own.
    /// Plugins will run other programs from `program_dirs`.
    pub fn enter(&self, program_dirs: &[PathBuf]) -> Result<()> {
        let mut dirs = Vec::from(ALWAYS_PRIVATE.map(|dir| os::real_path(dir.as_ref())));
        // The machine's links count, except where they are hidden.
        let always = dirs.clone();
        let resolve = |path: &Path| match Path::new("/").join(path) {
            path if always.iter().any(|dir| path.starts_with(dir)) => path,
            path => os::real_path(&path),
        };
        dirs.extend(self.private.iter().map(|dir| resolve(dir)));
        let files: Vec<_> = self.files.keys().map(|path| resolve(path)).collect();

        let needed = self.bound.values().chain(program_dirs).map(PathBuf::as_path);
        mounts::make_read_only(&Vec::from_iter(needed))?;
        // The size bounds what a plugin can write.
        mount_new("tmpfs", Path::new(WORKSHOP), MsFlags::empty(), "size=16m,mode=755")?;
        mirror(Path::new("/"), &[&dirs[..], &files].concat())?;

        for dir in &dirs {
            // A plugin that cannot have its directory says so itself.
            let _ = fs::create_dir_all(inside(dir));
        }
        for (path, content) in files.iter().zip(self.files.values()) {
            let _ = write(&inside(path), content);
        }
        let devices = DEVICES.map(Path::new).map(|device| (device, device));
        let bound = self.bound.iter().map(|(path, source)| (path.as_path(), source.as_path()));
        for (path, source) in bound.chain(devices) {
            let path = inside(&resolve(path));
            // Likewise, a program that is gone fails the step that runs it.
            let _ = write(&path, b"").and_then(|()| bind(source, &path));
        }

        chroot(WORKSHOP).context("cannot change the root, which takes CAP_SYS_CHROOT")?;
        std::env::set_current_dir("/")?;
        mount_kernel_files()
    }
}

/// Where a path of the new root is before the process enters it.
fn inside(path: &Path) -> PathBuf {
    let mut inside = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => inside.push(name),
            Component::ParentDir => _ = inside.pop(),
            _ => {}
        }
    }
    Path::new(WORKSHOP).join(inside)
}

/// Shows all that `dir` holds in the new root, except the `private` paths.
fn mirror(dir: &Path, private: &[PathBuf]) -> Result<()> {
    for entry in dir.read_dir().with_context(|| format!("cannot read {}", dir.display()))? {
        let entry = entry?;
        let (path, kind) = (entry.path(), entry.file_type()?);
        let copy = inside(&path);
        if private.contains(&path) {
            continue;
        } else if kind.is_dir() {
            fs::create_dir(&copy)?;
        } else if kind.is_file() {
            File::create(&copy)?;
        } else if kind.is_symlink() {
            let _ = fs::read_link(&path).and_then(|target| symlink(target, &copy));
            continue;
        } else {
            continue;
        }
        if kind.is_dir() && private.iter().any(|it| it.starts_with(&path)) {
            mirror(&path, private)?;
        } else {
            // It may be gone by now, or be an automount point. No plugin needs either.
            let _ = bind(&path, &copy);
        }
    }
    Ok(())
}

/// Namespaces isolate the sysctls in `/proc/sys/net`, so only those can be written to.
fn mount_kernel_files() -> Result<()> {
    mount_new("sysfs", Path::new("/sys"), MsFlags::MS_RDONLY, "")?;
    mount_new("proc", Path::new("/proc"), MsFlags::empty(), "")?;
    bind(Path::new("/proc/sys/net"), Path::new("/proc/sys/net"))?;
    mounts::change("/proc", MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY)?;
    symlink("/proc/self/fd", "/dev/fd")?;
    for (number, name) in ["stdin", "stdout", "stderr"].into_iter().enumerate() {
        symlink(format!("fd/{number}"), Path::new("/dev").join(name))?;
    }
    Ok(())
}

fn write(path: &Path, content: &[u8]) -> Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mut file = File::options().write(true).create_new(true).mode(0o755).open(path)?;
    Ok(file.write_all(content)?)
}

fn bind(source: &Path, target: &Path) -> Result<()> {
    mount(Some(source), target, None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REC, None::<&str>)
        .with_context(|| format!("cannot bind {}", source.display()))
}

fn mount_new(kind: &str, target: &Path, flags: MsFlags, options: &str) -> Result<()> {
    mount(Some("trial"), target, Some(kind), flags, Some(options))
        .with_context(|| format!("cannot mount a {kind}"))
}
