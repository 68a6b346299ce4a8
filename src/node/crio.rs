//! CRI-O's configuration: `crio.conf`, then every file under `crio.conf.d`, then the daemon's
//! environment and flags.

use std::path::{Path, PathBuf};

use super::input::{self, lookup, strings};
use super::process::{self, Process};
use super::{Kind, Runtime, Setting};

pub fn read(config: &Path, drop_ins: &Path, daemon: Option<&Process>) -> Runtime {
    let setting = |file: &Path| Setting {
        file: file.into(),
        table: "crio.network".into(),
        key: "plugin_dirs",
        ..Setting::default()
    };
    let mut runtime = Runtime {
        kind: Kind::CriO,
        internal_loopback: true,
        systemd_cgroup: true,
        setting: setting(&drop_ins.join("99-cni-shim.conf")),
        ..Runtime::of("CRI-O", daemon)
    };
    let mut is_in_files = false;
    let files = [config.to_owned()].into_iter().chain(input::matching(drop_ins, "**/*"));
    for file in files.filter(|file| file.exists() && !file.is_dir()) {
        let Some(table) = runtime.read_toml(&file) else { continue };
        let text = |section, key| lookup(&table, &["crio", section, key])?.as_str();
        if let Some(dirs) = lookup(&table, &["crio", "network", "plugin_dirs"]) {
            runtime.bin_dirs = strings(Some(dirs)).map(PathBuf::from).collect();
            runtime.setting = setting(&file);
            is_in_files = true;
        }
        if let Some(dir) = text("network", "network_dir") {
            runtime.conf_dir = dir.into();
        }
        if let Some(name) = text("network", "cni_default_network") {
            runtime.default_network = (!name.is_empty()).then(|| name.into());
        }
        if let Some(manager) = text("runtime", "cgroup_manager") {
            runtime.systemd_cgroup = manager == "systemd";
        }
        runtime.config.get_or_insert(file);
    }
    if let Some(daemon) = daemon {
        apply_flags(daemon, &mut runtime);
    }
    if !is_in_files && runtime.setting.flag.is_none() && runtime.unreadable.is_empty() {
        runtime.assume_bin_dirs("has no `plugin_dirs` in its files");
    }
    runtime
}

fn apply_flags(daemon: &Process, runtime: &mut Runtime) {
    const PLUGIN_DIR: &str = "cni-plugin-dir";
    let environment = daemon.environment();
    let given = |flag: &str| {
        let variable = format!("CONTAINER_{}=", flag.to_uppercase().replace('-', "_"));
        let values = Vec::from_iter(process::flags(&daemon.args, &[flag]));
        let inherited = environment.iter().filter_map(|pair| pair.strip_prefix(&variable));
        if values.is_empty() { inherited.filter(|it| !it.is_empty()).collect() } else { values }
    };
    let dirs = given(PLUGIN_DIR).into_iter().flat_map(|list| list.split(',')).map(str::trim);
    let dirs = Vec::from_iter(dirs.filter(|dir| !dir.is_empty()).map(PathBuf::from));
    if !dirs.is_empty() {
        runtime.bin_dirs = dirs;
        runtime.setting.flag = Some(PLUGIN_DIR);
    }
    if let Some(dir) = given("cni-config-dir").pop().filter(|dir| !dir.is_empty()) {
        runtime.conf_dir = dir.into();
    }
    if let Some(name) = given("cni-default-network").pop() {
        runtime.default_network = (!name.is_empty()).then(|| name.into());
    }
}
