//! The few settings of kubelet that can look like network faults.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::rancher::Settings;
use super::{ask, input, process};

/// The feature gate with which kubelet takes its cgroup driver from the runtime.
const DRIVER_FROM_RUNTIME: &str = "KubeletCgroupDriverFromCRI";
/// Where a kubelet that is not running may be. The second is Flatcar's.
const PROGRAMS: [&str; 3] = ["/usr/local/bin/kubelet", "/opt/bin/kubelet", "/usr/bin/kubelet"];

pub struct Kubelet {
    /// Its configuration file, if it has one. k3s's built-in kubelet has none.
    pub config: Option<PathBuf>,
    pub cgroup_driver: Option<String>,
    /// The runtime's socket, or nothing.
    pub runtime_endpoint: String,
    pub volume_plugin_dir: PathBuf,
    program: Option<PathBuf>,
    /// The value of [`DRIVER_FROM_RUNTIME`], where it is set.
    driver_from_runtime: Option<bool>,
}

impl Kubelet {
    /// Whether it prefers the runtime's cgroup driver to its own, as it does by default since 1.31.
    /// This may run its program. An unknown release is taken for a current one.
    pub fn asks_for_cgroup_driver(&self) -> bool {
        self.driver_from_runtime.unwrap_or_else(|| {
            self.program.as_deref().and_then(ask::kubelet_release).is_none_or(|it| it >= (1, 31))
        })
    }
}

/// Reads the running kubelet's settings or, since a crash-looping one is seldom there, kubeadm's.
pub fn read() -> Kubelet {
    let daemons = process::daemons();
    let running = daemons.iter().find(|daemon| daemon.name == "kubelet");
    let args = running.map(|kubelet| kubelet.args.clone()).unwrap_or_else(|| {
        let kubeadm =
            input::read(Path::new("/var/lib/kubelet/kubeadm-flags.env")).unwrap_or_default();
        let mut args = Settings::read("k3s", Path::new("/"), &daemons).kubelet_args();
        args.extend(kubeadm.split(['"', ' ', '\n']).map(String::from));
        args
    });
    let config = match running {
        Some(kubelet) => kubelet.path_flag(&["config"]),
        None => Some(PathBuf::from("/var/lib/kubelet/config.yaml")).filter(|file| file.exists()),
    };
    let drop_ins = process::flag(&args, &["config-dir"])
        .map(|dir| input::matching(Path::new(dir), "**/*.conf"));
    let files: Vec<Value> = (config.iter().chain(drop_ins.iter().flatten()))
        .flat_map(|file| input::yaml(&input::read(file).unwrap_or_default()).unwrap_or_default())
        .collect();
    let setting = |flag, key: &str| {
        process::flag(&args, &[flag])
            .or_else(|| files.iter().rev().find_map(|file| file[key].as_str()))
    };
    let gates = process::flags(&args, &["feature-gates"]).flat_map(|list| list.split(','));
    let gate = gates.filter_map(|gate| gate.split_once('='));
    let gate = gate.filter(|(name, _)| name.trim() == DRIVER_FROM_RUNTIME).last();
    let gate_in = |file: &Value| file["featureGates"][DRIVER_FROM_RUNTIME].as_bool();
    Kubelet {
        config,
        program: match running {
            Some(kubelet) => ask::program_of(kubelet),
            None => PROGRAMS.map(PathBuf::from).into_iter().find(|file| file.is_file()),
        },
        driver_from_runtime: (gate.map(|(_, value)| process::is_true(value.trim())))
            .or_else(|| files.iter().rev().find_map(gate_in)),
        cgroup_driver: setting("cgroup-driver", "cgroupDriver").map(String::from),
        runtime_endpoint: setting("container-runtime-endpoint", "containerRuntimeEndpoint")
            .unwrap_or_default()
            .into(),
        volume_plugin_dir: setting("volume-plugin-dir", "volumePluginDir")
            .unwrap_or("/usr/libexec/kubernetes/kubelet-plugins/volume/exec")
            .into(),
    }
}
