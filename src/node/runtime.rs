//! What is known about one container runtime.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::process::{Environment, Process};
use super::{ask, input, same_file};
use crate::names::Time;
use crate::{catalog, text};

pub const DEFAULT_BIN_DIR: &str = "/opt/cni/bin";

/// Where k3s and RKE2 write containerd's configuration, in their data dir.
pub const GENERATED_CONFIG: &str = "agent/etc/containerd/config.toml";

#[derive(Clone, Debug)]
pub struct Runtime {
    /// For messages: "k3s's containerd", "CRI-O".
    pub name: String,
    pub kind: Kind,
    /// The major and minor version, if the runtime was asked.
    pub release: Option<ask::Release>,
    pub config: Option<PathBuf>,
    /// In the order in which they are searched.
    pub bin_dirs: Vec<PathBuf>,
    pub conf_dir: PathBuf,
    /// How many configurations each pod is attached to.
    pub max_networks: usize,
    /// More directories of configurations, each with its own `max_networks`. containerd can have
    /// one for each runtime handler.
    pub other_conf_dirs: Vec<(PathBuf, usize)>,
    /// What containerd fills `conf_dir` from if that is empty when the node gets its pod CIDR.
    pub conf_template: Option<PathBuf>,
    /// The network that pods get, where it is chosen by name.
    pub default_network: Option<String>,
    /// The runtime raises `lo` without the loopback plugin.
    pub internal_loopback: bool,
    pub systemd_cgroup: bool,
    /// Configuration files that could not be read, each with the reason.
    pub unreadable: Vec<(PathBuf, String)>,
    /// A sentence that says what was guessed, and why, if the directories are not known for sure.
    pub assumption: Option<String>,
    /// The data dir of the k3s that it belongs to.
    pub k3s: Option<PathBuf>,
    /// What its plugins inherit, if it is running and this process may see that.
    pub environment: Option<Environment>,
    /// When it started, if it is running.
    pub(super) started: Option<SystemTime>,
    pub(super) setting: Setting,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Containerd1,
    Containerd2,
    CriO,
    /// None was found. Nomad, podman, nerdctl and cnitool pick a configuration by its name.
    Unknown,
}

/// The place that decides a runtime's bin dirs.
#[derive(Clone, Debug, Default)]
pub(super) struct Setting {
    pub file: PathBuf,
    pub table: String,
    pub key: &'static str,
    /// The table has a `bin_dir`, which containerd would prefer to `key`, refuse or ignore.
    pub replaces_bin_dir: bool,
    /// The release is unknown, and may be one that ignores `key`.
    pub may_be_containerd_2_0: bool,
    /// A flag of the daemon that overrides the file.
    pub flag: Option<&'static str>,
}

impl Runtime {
    /// A runtime with containerd's defaults.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            kind: Kind::Containerd2,
            release: None,
            config: None,
            bin_dirs: vec![DEFAULT_BIN_DIR.into()],
            conf_dir: "/etc/cni/net.d".into(),
            max_networks: 1,
            other_conf_dirs: Vec::new(),
            conf_template: None,
            default_network: None,
            internal_loopback: false,
            systemd_cgroup: false,
            unreadable: Vec::new(),
            assumption: None,
            k3s: None,
            environment: None,
            started: None,
            setting: Setting::default(),
        }
    }

    /// The same, for a runtime that runs as `process`, if it runs.
    pub(super) fn of(name: &str, process: Option<&Process>) -> Self {
        Self {
            environment: process.and_then(Process::inherited),
            started: process.and_then(Process::started),
            ..Self::new(name)
        }
    }

    pub fn uses(&self, stable_dir: &Path) -> bool {
        self.bin_dirs.iter().any(|dir| same_file(dir, stable_dir))
    }

    /// A bin dir that every k3s upgrade replaces: `data/<hash>/bin` or `data/current/bin`.
    pub fn versioned_dir(&self) -> Option<&Path> {
        let is_release = |name: &str| {
            matches!(name, "current" | "previous")
                || name.len() >= 7 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        self.bin_dirs.iter().map(PathBuf::as_path).find(|dir| {
            let names: Vec<_> = dir.iter().filter_map(|name| name.to_str()).collect();
            matches!(names[..], [.., "data", release, "bin"] if is_release(release))
        })
    }

    /// The reasons to think that pods will not run the entries in `stable_dir`, for an `install`.
    pub fn doubts(&self, stable_dir: &Path) -> Vec<String> {
        let (name, stable) = (&self.name, stable_dir.display());
        let mut doubts = Vec::from_iter(self.unreadable.iter().map(|(file, why)| {
            format!("{} cannot be read, so {name} may not use {stable}: {why}", file.display())
        }));
        if !self.uses(stable_dir) {
            let used = text::list(self.bin_dirs.iter().map(|dir| dir.display()));
            let remedy = self.remedy(stable_dir);
            doubts.push(format!("{name} runs plugins from {used}, not {stable}; {remedy}"));
            return doubts;
        }
        for dir in self.bin_dirs.iter().take_while(|dir| !same_file(dir, stable_dir)) {
            let files = input::matching(dir, "*");
            let names = files.iter().filter_map(|file| file.file_name()?.to_str());
            let hides = |it: &&str| {
                catalog::get(it).is_some() && !same_file(&dir.join(it), &stable_dir.join(it))
            };
            let hidden = Vec::from_iter(names.filter(hides));
            if !hidden.is_empty() {
                doubts.push(format!(
                    "{name} searches {} first, so pods never reach {stable} for {}; {}",
                    dir.display(),
                    text::list(hidden),
                    self.edit_to_use(stable_dir)
                ));
            }
        }
        doubts
    }

    /// What to do when the runtime does not use `stable_dir`.
    pub fn remedy(&self, stable_dir: &Path) -> String {
        let edit = self.edit_to_use(stable_dir);
        match (self.versioned_dir(), self.bin_dirs.first()) {
            (Some(_), _) if self.k3s.is_some() => format!(
                "restart k3s, which picks the directory that has host-local; if it stays, {edit}"
            ),
            (None, Some(used)) => {
                format!("run cni-shim with `--dir {}`, or {edit}", used.display())
            }
            _ => edit,
        }
    }

    fn edit_to_use(&self, stable_dir: &Path) -> String {
        let Setting { file, table, key, flag, .. } = &self.setting;
        if let Some(flag) = flag {
            return format!("restart {} with `--{flag} {}`", self.name, stable_dir.display());
        }
        let dir = toml::Value::from(stable_dir.to_string_lossy().as_ref());
        let value = if key.ends_with("dirs") { format!("[{dir}]") } else { dir.to_string() };
        let place = if file.ends_with(GENERATED_CONFIG) {
            let template = match self.kind {
                Kind::Containerd2 => "config-v3.toml.tmpl",
                _ => "config.toml.tmpl",
            };
            let template = file.with_file_name(template);
            format!("{} (start from a copy of config.toml beside it)", template.display())
        } else {
            file.display().to_string()
        };
        let mut edit = format!("set `{key} = {value}` under [{table}] in {place}");
        if self.setting.replaces_bin_dir {
            edit += ", remove `bin_dir` there,";
        }
        edit += &format!(" and restart {}", self.name);
        if self.setting.may_be_containerd_2_0 {
            edit += &format!(" (containerd 2.0 takes `bin_dir = {dir}` instead)");
        }
        edit
    }

    pub(super) fn assume_bin_dirs(&mut self, reason: &str) {
        let (name, dirs) = (&self.name, text::list(self.bin_dirs.iter().map(|dir| dir.display())));
        self.assume(format!("{name} {reason}, so it is assumed to run plugins from {dirs}"));
    }

    fn assume(&mut self, sentence: String) {
        let all = Vec::from_iter(self.assumption.take().into_iter().chain([sentence]));
        self.assumption = Some(all.join("; "));
    }

    /// A runtime reads its files only when it starts, so a later edit is noted as an assumption.
    pub(super) fn read_toml(&mut self, file: &Path) -> Option<toml::Table> {
        // Unlike the time of modification, this one also tells of a file that was moved here.
        let changed = file.metadata().ok().and_then(|it| it.ctime().try_into().ok()).map(Time);
        if self.started.zip(changed).is_some_and(|(start, change)| change > Time::of(start)) {
            let (name, file) = (&self.name, file.display());
            self.assume(format!(
                "{file} has changed since {name} started, so {name} may need a restart to use it"
            ));
        }
        input::toml(file)
            .map_err(|error| self.unreadable.push((file.into(), error.to_string())))
            .ok()
    }
}
