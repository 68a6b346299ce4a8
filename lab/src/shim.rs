//! Runs cni-shim's command line on a stable directory.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::{Caller, Component, Output, Run, wait_for};

#[derive(Clone, Debug)]
pub struct StableDir {
    path: PathBuf,
}

impl StableDir {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn caller(&self) -> Caller {
        Caller::new(&self.path)
    }

    /// `cni-shim --dir DIR ARGS...`, not yet started.
    pub fn command(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Command {
        let mut command = Command::new(Component::Shim.path());
        command.arg("--dir").arg(&self.path).args(args);
        command
    }

    pub fn try_run(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Output {
        self.command(args).run()
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn run(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Output {
        self.try_run(args).ok()
    }

    /// Runs a command that must succeed, with `--json`.
    #[track_caller]
    pub fn json(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Value {
        self.command(args).arg("--json").run().ok().json()
    }

    /// Waits until no `heal` that a call has started is running.
    pub fn wait_for_heal(&self) {
        drop(self.hold_heal_off());
    }

    /// Keeps calls from starting `heal`, for as long as the returned file is open.
    pub fn hold_heal_off(&self) -> File {
        let watch = File::open(self.path.join(".cni-shim/watch")).unwrap();
        wait_for("heal to end", || watch.try_lock().is_ok());
        watch
    }

    /// As if `heal` had not run for a minute.
    pub fn make_heal_due(&self) {
        // With no such file it is due already.
        if let Ok(watch) = File::options().write(true).open(self.path.join(".cni-shim/watch")) {
            watch.write_all_at(b"due", 0).unwrap();
        }
    }

    /// Installs `source` as the bundle `NAME@VERSION`.
    #[track_caller]
    pub fn install(&self, source: impl AsRef<Path>, bundle: &str) -> Output {
        self.command(["install", "--as", bundle]).arg(source.as_ref()).run().ok()
    }

    /// Installs Go plugins as `core@0.9.0`, `core@1.1.1` or `core@1.9.1`, or the native bundle.
    #[track_caller]
    pub fn install_set(&self, set: Component) -> Output {
        match set {
            Component::Plugins09 => self.install(set.path(), "core@0.9.0"),
            Component::Plugins11 => self.install(set.path(), "core@1.1.1"),
            Component::Plugins19 => self.install(set.path(), "core@1.9.1"),
            Component::Native => self.run(["install", "--native"]),
            other => panic!("{other} is not a set of plugins"),
        }
    }

    /// The build that serves `plugin` for one container.
    #[track_caller]
    pub fn which_for(&self, plugin: &str, container_id: &str) -> PathBuf {
        self.run(["which", plugin, "--container", container_id]).stdout.trim_end().into()
    }

    /// The build that serves `plugin` now.
    #[track_caller]
    pub fn which(&self, plugin: &str) -> PathBuf {
        self.run(["which", plugin]).stdout.trim_end().into()
    }
}
