//! The settings of k3s and RKE2, which take them in the same ways.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::slice;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::process::{self, Process};
use super::{input, same_file};

#[derive(Default)]
pub struct Settings {
    /// `k3s` or `rke2`.
    program: &'static str,
    /// What the configuration files give, as flags, and then the command line.
    args: Vec<String>,
    /// As `NAME=value`.
    environment: Vec<String>,
    /// The data dir that the running program was unpacked into.
    running_from: Option<PathBuf>,
    /// The files that could not be read, each with the reason.
    pub unreadable: Vec<(PathBuf, String)>,
}

impl Settings {
    /// Reads the service files and configuration under `root`, and the running program's.
    pub fn read(program: &'static str, root: &Path, daemons: &[Process]) -> Self {
        let mut settings = Self { program, ..Self::default() };
        for pattern in [
            "etc/init.d/@*",
            "etc/rancher/@/@*.env",
            "etc/default/@*",
            "etc/sysconfig/@*",
            "etc/systemd/system/@*.service",
            "etc/systemd/system/@*.service.env",
            "etc/systemd/system/@*.service.d/*.conf",
        ] {
            for file in input::matching(root, &pattern.replace('@', program)) {
                settings.add_service_file(&input::read(&file).unwrap_or_default());
            }
        }
        for daemon in daemons.iter().filter(|daemon| daemon.name.starts_with(program)) {
            settings.args.extend_from_slice(&daemon.args);
            settings.environment.extend(daemon.environment());
            // k3s blanks its arguments, but it runs as <data-dir>/data/<hash>/bin/k3s.
            let executable = daemon.executable().unwrap_or_default();
            let data = executable.ancestors().nth(3).filter(|dir| dir.ends_with("data"));
            settings.running_from = data.and_then(Path::parent).map(PathBuf::from);
        }

        let default = format!("etc/rancher/{program}/config.yaml");
        let named = settings.variable("CONFIG_FILE").or_else(|| settings.flag(&["config", "c"]));
        let config = root.join(named.unwrap_or(&default));
        let configured = settings.read_files(config);
        settings.args.splice(..0, configured);
        settings
    }

    /// The flags that `config` and its drop-ins stand for. A later `key` replaces an earlier one,
    /// and `key+` adds to it.
    fn read_files(&mut self, config: PathBuf) -> Vec<String> {
        let mut drop_ins = input::matching(Path::new(&format!("{}.d", config.display())), "*");
        drop_ins.retain(|file| {
            let name = file.to_string_lossy().to_lowercase();
            name.ends_with(".yaml") || name.ends_with(".yml")
        });
        let mut flags = BTreeMap::<String, Vec<String>>::new();
        for file in [config].into_iter().chain(drop_ins).filter(|file| file.is_file()) {
            let document = read_yaml(&file).unwrap_or_else(|error| {
                self.unreadable.push((file, format!("{error:#}")));
                Value::Null
            });
            for (key, value) in document.as_object().into_iter().flatten() {
                let name = key.strip_suffix('+').unwrap_or(key);
                let of_key = flags.entry(name.into()).or_default();
                if name == key {
                    of_key.clear();
                }
                let items = value.as_array().map_or(slice::from_ref(value), Vec::as_slice);
                of_key.extend(items.iter().filter(|item| !item.is_null()).map(|item| {
                    format!("--{name}={}", item.as_str().map_or(item.to_string(), String::from))
                }));
            }
        }
        flags.into_values().flatten().collect()
    }

    /// Takes the arguments and variables from a systemd unit, an OpenRC script or an env file.
    fn add_service_file(&mut self, text: &str) {
        let words = |text: &str| shlex::split(text).unwrap_or_default();
        for line in text.replace("\r\n", "\n").replace("\\\n", " ").lines().map(str::trim) {
            match line.split_once('=') {
                Some(("ExecStart", command)) => self.args = words(command),
                Some(("command_args", quoted)) => {
                    self.args = words(quoted.trim_matches('"'));
                }
                Some(("Environment", variables)) => self.environment.extend(words(variables)),
                _ => self.environment.extend(words(line)),
            }
        }
    }

    fn variable(&self, name: &str) -> Option<&str> {
        let prefix = format!("{}_{name}=", self.program.to_uppercase());
        let value = self.environment.iter().rev().find_map(|pair| pair.strip_prefix(&prefix));
        value.filter(|value| !value.is_empty())
    }

    fn flag(&self, names: &[&str]) -> Option<&str> {
        process::flag(&self.args, names).filter(|value| !value.is_empty())
    }

    /// The data dir that the environment names. k3s unpacks itself there, whatever its flags say.
    fn dir_in_variable(&self) -> Option<PathBuf> {
        self.variable("DATA_DIR").map(|dir| Path::new("/").join(dir))
    }

    /// The data dirs of the command line, the files and the environment, in that order.
    fn named_dirs(&self) -> impl Iterator<Item = PathBuf> {
        let given = Vec::from_iter(process::flags(&self.args, &["data-dir", "d"]));
        let given = given.into_iter().rev().filter(|dir| !dir.is_empty());
        given.map(|dir| Path::new("/").join(dir)).chain(self.dir_in_variable())
    }

    fn default_dir(&self) -> PathBuf {
        Path::new("/var/lib/rancher").join(self.program)
    }

    /// The first that exists of the directories that the settings name. Else the default, unless
    /// that is only a leftover. A file that cannot be read shows that the program is in use.
    pub fn data_dir(&self) -> Option<PathBuf> {
        let default = self.default_dir();
        let is_in_use = ["agent", "data", "server"].iter().any(|dir| default.join(dir).is_dir());
        let unpacked = [self.running_from.clone(), self.dir_in_variable()];
        let mut dirs = unpacked.into_iter().flatten().chain(self.named_dirs());
        let is_in_use = is_in_use || !self.unreadable.is_empty();
        dirs.find(|dir| dir.is_dir()).or(is_in_use.then_some(default))
    }

    /// The data dir that has `agent/etc`, for a k3s that runs from `data_dir`.
    ///
    /// k3s runs from the default data dir whenever its release is unpacked there, as after a
    /// `sudo k3s kubectl`, or else from the one in its environment. It still writes its
    /// configurations in the one that it was given.
    pub fn dir_of_agent(&self, data_dir: &Path) -> PathBuf {
        let named = self.named_dirs().find(|dir| dir.join("agent/etc").is_dir());
        let mut overriding = self.dir_in_variable().into_iter().chain([self.default_dir()]);
        let named = named.filter(|_| overriding.any(|dir| same_file(data_dir, &dir)));
        named.unwrap_or_else(|| data_dir.into())
    }

    /// The flags for the built-in kubelet.
    pub fn kubelet_args(&self) -> Vec<String> {
        let args = process::flags(&self.args, &["kubelet-arg"]).map(|arg| format!("--{arg}"));
        let endpoint =
            self.external_runtime().map(|it| format!("--container-runtime-endpoint={it}"));
        endpoint.into_iter().chain(args).collect()
    }

    pub fn without_flannel(&self) -> bool {
        self.flag(&["flannel-backend"]) == Some("none")
    }

    /// The socket of the runtime that replaces the built-in one. Docker does not count, since it
    /// gets the built-in one's directories.
    pub fn external_runtime(&self) -> Option<&str> {
        self.flag(&["container-runtime-endpoint"]).filter(|_| !self.has_docker())
    }

    pub fn has_docker(&self) -> bool {
        let value = |arg: &String| match arg.as_str() {
            "--docker" => Some(true),
            _ => arg.strip_prefix("--docker=").map(process::is_true),
        };
        self.args.iter().rev().find_map(value) == Some(true)
    }
}

fn read_yaml(file: &Path) -> Result<Value> {
    let document = input::yaml(&input::read(file)?)?.into_iter().next().unwrap_or_default();
    ensure!(document.is_object() || document.is_null(), "it is not made of `key: value` lines");
    ensure!(
        document.get("data-dir").is_none_or(|dir| dir.is_string() || dir.is_null()),
        "`data-dir` is not a path"
    );
    Ok(document)
}

/// The `data/cni` of k3s's default data dir, and of each that its settings name, where it exists.
pub fn k3s_stable_dirs() -> BTreeSet<PathBuf> {
    let settings = Settings::read("k3s", Path::new("/"), &process::daemons());
    let data_dirs = settings.named_dirs().chain([settings.default_dir()]);
    data_dirs.filter_map(|dir| dir.join("data/cni").canonicalize().ok()).collect()
}

/// The `bin` of the release that k3s is running. After a downgrade, `data/current` names another.
pub fn running_k3s_bin() -> Option<PathBuf> {
    let daemons = process::daemons().into_iter().filter(|daemon| daemon.name.starts_with("k3s"));
    let mut bins = daemons.filter_map(|daemon| Some(daemon.executable()?.parent()?.to_owned()));
    bins.find(|bin| bin.ancestors().nth(2).is_some_and(|dir| dir.ends_with("data")))
}

/// The k3s data dir that `dir` is the `data/cni` of.
pub fn data_dir_holding(dir: &Path) -> Option<PathBuf> {
    let dir = dir.canonicalize().unwrap_or_else(|_| dir.into());
    let data = dir.parent().filter(|_| dir.ends_with("data/cni"))?;
    // `current` is absent for a moment during an upgrade.
    let is_k3s = ["current", "previous"].iter().any(|link| data.join(link).is_symlink());
    let data_dir = data.parent()?;
    (is_k3s || data_dir.join("agent/etc").is_dir()).then(|| data_dir.into())
}
