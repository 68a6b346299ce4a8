//! Finds the node's container runtimes, and where they look for plugins and configurations.

mod containerd;
mod crio;
pub mod input;
pub mod kubelet;
pub mod libcni;
mod process;
mod rancher;
#[cfg(test)]
pub mod tests;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use process::Process;
use rancher::Settings;

const DEFAULT_BIN_DIR: &str = "/opt/cni/bin";

/// Where k3s and RKE2 write containerd's configuration, in their data dir.
const GENERATED_CONFIG: &str = "agent/etc/containerd/config.toml";

#[derive(Clone, Debug)]
pub struct Runtime {
    /// For messages: "k3s's containerd", "CRI-O".
    pub name: String,
    pub kind: Kind,
    pub config: Option<PathBuf>,
    /// In the order in which they are searched.
    pub bin_dirs: Vec<PathBuf>,
    pub conf_dir: PathBuf,
    /// How many configurations each pod is attached to.
    pub max_networks: usize,
    /// The network that pods get, where it is chosen by name.
    pub default_network: Option<String>,
    /// The runtime raises `lo` without the loopback plugin.
    pub internal_loopback: bool,
    pub systemd_cgroup: bool,
    /// Configuration files that could not be read, each with the reason.
    pub unreadable: Vec<(PathBuf, String)>,
    /// The data dir of the k3s that it belongs to.
    pub k3s: Option<PathBuf>,
    setting: Setting,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Containerd1,
    Containerd2,
    CriO,
}

/// The place that decides a runtime's bin dirs.
#[derive(Clone, Debug, Default)]
struct Setting {
    file: PathBuf,
    table: String,
    key: &'static str,
}

impl Runtime {
    /// A runtime with containerd's defaults.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            kind: Kind::Containerd2,
            config: None,
            bin_dirs: vec![DEFAULT_BIN_DIR.into()],
            conf_dir: "/etc/cni/net.d".into(),
            max_networks: 1,
            default_network: None,
            internal_loopback: false,
            systemd_cgroup: false,
            unreadable: Vec::new(),
            k3s: None,
            setting: Setting::default(),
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

    /// What to do when the runtime does not use `stable_dir`.
    pub fn remedy(&self, stable_dir: &Path) -> String {
        let Setting { file, table, key } = &self.setting;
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
        let edit =
            format!("set `{key} = {value}` under [{table}] in {place} and restart {}", self.name);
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

    fn read_toml(&mut self, file: &Path) -> Option<toml::Table> {
        input::toml(file)
            .map_err(|error| self.unreadable.push((file.into(), error.to_string())))
            .ok()
    }
}

/// Whether two paths are equal or lead to one file.
pub fn same_file(a: &Path, b: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|meta| (meta.dev(), meta.ino()));
    a == b || identity(a).is_some_and(|a| Some(a) == identity(b))
}

/// A variable in the environment of the running runtime, which its plugins inherit.
pub fn runtime_variable(name: &str) -> Option<String> {
    let daemons = process::daemons();
    let runtimes = daemons.iter().filter(|daemon| ["containerd", "crio"].contains(&&*daemon.name));
    let mut pairs = runtimes.flat_map(Process::environment);
    pairs.find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
}

/// The data dir of this node's k3s, if it exists.
pub fn k3s_data_dir() -> Option<PathBuf> {
    Settings::read("k3s", Path::new("/"), &process::daemons()).data_dir()
}

/// The node's runtimes, the most relevant first: one that uses `stable_dir`, then a
/// distribution's own, then one that is running.
pub fn runtimes(stable_dir: Option<&Path>) -> Vec<Runtime> {
    let daemons = process::daemons();
    let settings = Settings::read("k3s", Path::new("/"), &daemons);
    let uses = |runtime: &Runtime| stable_dir.is_some_and(|dir| runtime.uses(dir));

    if let Some(data_dir) = stable_dir.and_then(rancher::data_dir_holding) {
        // A k3s that has written no configuration may have been given another runtime.
        let external = (!data_dir.join(GENERATED_CONFIG).exists())
            .then(|| besides_k3s(&daemons).into_iter().find(uses));
        return Vec::from_iter(external.flatten().or_else(|| k3s(&data_dir, &settings)));
    }
    let mut found = Vec::from_iter(settings.data_dir().and_then(|dir| k3s(&dir, &settings)));
    found.extend(besides_k3s(&daemons));
    found.sort_by_key(|runtime| !uses(runtime));
    found
}

/// The runtime that runs the plugins in `stable_dir`.
pub fn runtime_using(stable_dir: &Path) -> Option<Runtime> {
    runtimes(Some(stable_dir)).into_iter().find(|runtime| runtime.uses(stable_dir))
}

fn k3s(data_dir: &Path, settings: &Settings) -> Option<Runtime> {
    let config = data_dir.join(GENERATED_CONFIG);
    let runtime = Runtime { k3s: Some(data_dir.into()), ..Runtime::new("k3s's containerd") };
    let mut runtime = containerd::read(runtime, &config, Some("/run/k3s/containerd".into()))?;
    let without_flannel = settings.without_flannel()
        && settings.data_dir().is_some_and(|dir| same_file(&dir, data_dir));
    if !config.exists() && !without_flannel {
        // What k3s will write when it starts.
        runtime.bin_dirs = vec![data_dir.join("data/cni")];
        runtime.conf_dir = data_dir.join("agent/etc/cni/net.d");
    }
    Some(runtime)
}

fn besides_k3s(daemons: &[Process]) -> Vec<Runtime> {
    let named = |name| daemons.iter().filter(move |daemon| daemon.name == name);
    let containerd =
        |name, config: &Path, state| containerd::read(Runtime::new(name), config, state);
    let mut found = Vec::new();

    let rke2 = Settings::read("rke2", Path::new("/"), daemons).data_dir();
    for (name, config, state) in [
        ("RKE2's containerd", rke2.map(|dir| dir.join(GENERATED_CONFIG)), "/run/k3s/containerd"),
        ("k0s's containerd", Some("/etc/k0s/containerd.toml".into()), "/run/k0s/containerd"),
    ] {
        let config = config.filter(|file| file.exists());
        found.extend(config.and_then(|file| containerd(name, &file, Some(state.into()))));
    }

    let default = Path::new("/etc/containerd/config.toml");
    let mut running = false;
    for daemon in named("containerd") {
        let config = daemon.path_flag(&["config", "c"]);
        // k3s's containerd blanks its arguments too.
        if config.is_none() && daemons.iter().any(|other| other.name.starts_with("k3s")) {
            continue;
        }
        running = true;
        let config = config.unwrap_or_else(|| default.into());
        if !found.iter().any(|known| known.config.as_ref() == Some(&config)) {
            found.extend(containerd("containerd", &config, daemon.path_flag(&["state"])));
        }
    }

    let crio = named("crio").next();
    let crio_path = |flags: &[&str], default: &str| {
        crio.and_then(|daemon| daemon.path_flag(flags)).unwrap_or_else(|| default.into())
    };
    let config = crio_path(&["config", "c"], "/etc/crio/crio.conf");
    let drop_ins = crio_path(&["config-dir", "d"], "/etc/crio/crio.conf.d");
    let installed = crio.is_some() || config.exists() || drop_ins.exists();
    let mut configured = installed.then(|| crio::read(&config, &drop_ins));
    if let Some(crio) = configured.take_if(|_| crio.is_some()) {
        // A containerd beside it is more likely Docker's, unless kubelet says otherwise.
        let is_first = !kubelet::read().runtime_endpoint.contains("containerd");
        found.insert(if is_first { 0 } else { found.len() }, crio);
    }

    if !running && default.exists() {
        found.extend(containerd("containerd", default, None));
    }
    found.extend(configured);
    found
}
