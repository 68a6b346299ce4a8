//! Finds the node's container runtimes, and where they look for plugins and configurations.

mod ask;
mod containerd;
mod crio;
pub mod input;
pub mod kubelet;
pub mod libcni;
pub mod memo;
mod process;
mod rancher;
mod runtime;
pub mod stamp;
#[cfg(test)]
pub mod tests;

use std::iter;
use std::path::{Path, PathBuf};

use cni_shim_entry::layout::STORE;
use containerd::Daemon;
pub use memo::RUN_DIR;
pub use process::Environment;
use process::Process;
use rancher::Settings;
pub use rancher::{k3s_stable_dirs, running_k3s_bin};
use runtime::{DEFAULT_BIN_DIR, GENERATED_CONFIG, Setting};
pub use runtime::{Kind, Runtime};

pub use crate::os::same_file;
use crate::text;

/// A variable that the plugins in `stable_dir` inherit from the running runtime.
pub fn runtime_variable(stable_dir: &Path, name: &str) -> Option<String> {
    runtimes(Some(stable_dir)).into_iter().next()?.environment?.remove(name)
}

/// Whether the process is one of the node's own daemons that call plugins.
pub fn is_runtime(pid: i32) -> bool {
    Process::read(format!("/proc/{pid}").into(), &cni_shim_entry::layout::RUNTIMES).is_some()
}

/// The directories in `/proc` of the runtimes' daemons and their supervisors.
pub fn daemon_dirs() -> Vec<PathBuf> {
    process::daemons().into_iter().map(|daemon| daemon.dir).collect()
}

/// The directory that the node's plugins are most likely managed in, or should be.
pub fn likely_stable_dir() -> PathBuf {
    let all = runtimes(None);
    let (runtime, others) = (all.first(), all.iter().skip(1));
    let dirs = || runtime.iter().flat_map(|runtime| &runtime.bin_dirs).cloned();
    if let Some(data_dir) = runtime.as_ref().and_then(|runtime| runtime.k3s.as_ref()) {
        let used = dirs().find(|dir| dir.ends_with("data/cni"));
        return used.unwrap_or_else(|| data_dir.join("data/cni"));
    }
    // k3s's directory may have been taken over before k3s was given another runtime.
    let of_k3s = iter::once_with(|| Settings::read("k3s", Path::new("/"), &process::daemons()))
        .filter_map(|settings| Some(settings.data_dir()?.join("data/cni")));
    let beside_release =
        || Some(runtime.as_ref()?.versioned_dir()?.ancestors().nth(2)?.join("cni"));
    // The runtime that pods use may be stopped, beside an idle one.
    let of_others = others.flat_map(|runtime| &runtime.bin_dirs).cloned();
    (dirs().chain(of_k3s).chain(of_others).find(|dir| dir.join(STORE).is_dir()))
        .or_else(beside_release)
        // What is under /usr belongs to the package manager.
        .or_else(|| dirs().find(|dir| !dir.starts_with("/usr")))
        .or_else(|| dirs().next())
        .unwrap_or_else(|| DEFAULT_BIN_DIR.into())
}

/// The node's runtimes, the most relevant first: one that uses `stable_dir`, then a
/// distribution's own, then one that is running.
pub fn runtimes(stable_dir: Option<&Path>) -> Vec<Runtime> {
    let daemons = process::daemons();
    let settings = Settings::read("k3s", Path::new("/"), &daemons);
    let uses = |runtime: &Runtime| stable_dir.is_some_and(|dir| runtime.uses(dir));
    let has_own = settings.external_runtime().is_none();

    if let Some(data_dir) = stable_dir.and_then(rancher::data_dir_holding).filter(|_| has_own) {
        // A k3s that has written no configuration may have been given another runtime, in a way
        // that its files do not show.
        let external = (!settings.dir_of_agent(&data_dir).join(GENERATED_CONFIG).exists())
            .then(|| besides_k3s(&daemons, has_own).into_iter().find(uses));
        return Vec::from_iter(external.flatten().or_else(|| k3s(&data_dir, &settings, &daemons)));
    }
    let data_dir = settings.data_dir().filter(|_| has_own);
    let mut found = Vec::from_iter(data_dir.and_then(|dir| k3s(&dir, &settings, &daemons)));
    found.extend(besides_k3s(&daemons, has_own));
    found.sort_by_key(|runtime| !uses(runtime));
    if found.is_empty() {
        found.extend(stable_dir.and_then(unknown));
    }
    found
}

/// The runtime that runs the plugins in `stable_dir`.
pub fn runtime_using(stable_dir: &Path) -> Option<Runtime> {
    runtimes(Some(stable_dir)).into_iter().find(|runtime| runtime.uses(stable_dir))
}

/// Whoever runs the plugins of a well-known bin dir, on a node where no runtime was found.
fn unknown(stable_dir: &Path) -> Option<Runtime> {
    let bin_dirs = [DEFAULT_BIN_DIR, "/usr/lib/cni", "/usr/libexec/cni"].map(PathBuf::from);
    let bin_dir = bin_dirs.into_iter().find(|dir| same_file(dir, stable_dir))?;
    // The second is Nomad's.
    let conf_dirs = ["/etc/cni/net.d", "/opt/cni/config"].map(PathBuf::from).into_iter();
    let has_any =
        |dir: &PathBuf| ["*.conf*", "*.json"].iter().any(|it| !input::matching(dir, it).is_empty());
    let conf_dirs = Vec::from_iter(conf_dirs.filter(has_any));
    let (conf_dir, others) = conf_dirs.split_first()?;
    let assumption = format!(
        "no container runtime was found, so each configuration in {} is assumed to be in use",
        text::list(conf_dirs.iter().map(|dir| dir.display()))
    );
    Some(Runtime {
        kind: Kind::Unknown,
        bin_dirs: vec![bin_dir],
        conf_dir: conf_dir.clone(),
        max_networks: usize::MAX,
        other_conf_dirs: others.iter().map(|dir| (dir.clone(), usize::MAX)).collect(),
        internal_loopback: true,
        assumption: Some(assumption),
        ..Runtime::new("the runtime")
    })
}

/// k3s's containerd is not asked: its program is all of k3s, and k3s writes what counts in its file.
fn k3s(data_dir: &Path, settings: &Settings, daemons: &[Process]) -> Option<Runtime> {
    let agent = settings.dir_of_agent(data_dir);
    let config = agent.join(GENERATED_CONFIG);
    let is_k3s = |it: &&Process| ["k3s-server", "k3s-agent"].contains(&&*it.name);
    let is_its = |it: &&Process| {
        it.path_flag(&["config", "c"]).as_ref() == Some(&config)
            || daemons.iter().filter(is_k3s).any(|k3s| k3s.pid == it.parent)
    };
    let containerd = daemons.iter().filter(|it| it.name == "containerd").find(is_its);
    let mut runtime = Runtime::of("k3s's containerd", containerd);
    runtime.k3s = Some(data_dir.into());
    if runtime.environment.is_none() {
        runtime.environment = daemons.iter().filter(is_k3s).find_map(Process::inherited);
    }
    let daemon = Daemon { state: Some("/run/k3s/containerd".into()), program: None };
    let mut runtime = containerd::read(runtime, &config, daemon)?;
    runtime.unreadable.extend_from_slice(&settings.unreadable);
    let without_flannel = settings.without_flannel()
        && settings.data_dir().is_some_and(|dir| same_file(&dir, data_dir));
    if !config.exists() && !without_flannel {
        // What k3s will write when it starts.
        runtime.bin_dirs = vec![data_dir.join("data/cni")];
        runtime.conf_dir = agent.join("agent/etc/cni/net.d");
        if config.try_exists().is_ok() && !settings.has_docker() {
            runtime.assume_bin_dirs("has no configuration yet");
        }
    }
    Some(runtime)
}

/// `k3s_has_own` says that k3s, if it runs, has started a containerd.
fn besides_k3s(daemons: &[Process], k3s_has_own: bool) -> Vec<Runtime> {
    let named = |name| daemons.iter().filter(move |daemon| daemon.name == name);
    let containerd = |name, config: &Path, state, process: Option<&Process>| {
        let daemon = Daemon { state, program: process.and_then(ask::program_of) };
        containerd::read(Runtime::of(name, process), config, daemon)
    };
    let bundled = |name, config: PathBuf, state: &str| {
        let is_its = |it: &&Process| it.path_flag(&["config", "c"]).as_ref() == Some(&config);
        containerd(name, &config, Some(state.into()), named("containerd").find(is_its))
    };
    let mut found = Vec::new();

    let rke2 = Settings::read("rke2", Path::new("/"), daemons);
    if let Some(config) = rke2.data_dir().map(|dir| dir.join(GENERATED_CONFIG))
        && rke2.external_runtime().is_none()
        && (config.exists() || !rke2.unreadable.is_empty())
        && let Some(mut runtime) = bundled("RKE2's containerd", config, "/run/k3s/containerd")
    {
        runtime.unreadable.extend(rke2.unreadable);
        found.push(runtime);
    }
    let k0s = Some(PathBuf::from("/etc/k0s/containerd.toml")).filter(|file| file.exists());
    found.extend(k0s.and_then(|config| bundled("k0s's containerd", config, "/run/k0s/containerd")));

    let default = Path::new("/etc/containerd/config.toml");
    let k3s_runs_containerd = k3s_has_own && daemons.iter().any(|it| it.name.starts_with("k3s"));
    let mut running = false;
    for daemon in named("containerd") {
        let config = daemon.path_flag(&["config", "c"]);
        // k3s's containerd blanks its arguments too.
        if config.is_none() && k3s_runs_containerd {
            continue;
        }
        running = true;
        let config = config.unwrap_or_else(|| default.into());
        if !found.iter().any(|known| known.config.as_ref() == Some(&config)) {
            found.extend(containerd(
                "containerd",
                &config,
                daemon.path_flag(&["state"]),
                Some(daemon),
            ));
        }
    }

    let crio = named("crio").next();
    let crio_path = |flags: &[&str], default: &str| {
        crio.and_then(|daemon| daemon.path_flag(flags)).unwrap_or_else(|| default.into())
    };
    let config = crio_path(&["config", "c"], "/etc/crio/crio.conf");
    let drop_ins = crio_path(&["config-dir", "d"], "/etc/crio/crio.conf.d");
    let installed = crio.is_some() || config.exists() || drop_ins.exists();
    let mut configured = installed.then(|| crio::read(&config, &drop_ins, crio));
    if let Some(crio) = configured.take_if(|_| crio.is_some()) {
        // A containerd beside it is more likely Docker's, unless kubelet says otherwise.
        let is_first = !kubelet::read().runtime_endpoint.contains("containerd");
        found.insert(if is_first { 0 } else { found.len() }, crio);
    }

    if !running && default.exists() {
        found.extend(containerd("containerd", default, None, None));
    }
    found.extend(configured);
    found
}
