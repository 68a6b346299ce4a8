//! CRI-O's configuration: `crio.conf`, then every file under `crio.conf.d`.

use std::path::{Path, PathBuf};

use super::input::{self, lookup, strings};
use super::{Kind, Runtime, Setting};

pub fn read(config: &Path, drop_ins: &Path) -> Runtime {
    let setting = |file: &Path| Setting {
        file: file.into(),
        table: "crio.network".into(),
        key: "plugin_dirs",
    };
    let mut runtime = Runtime {
        kind: Kind::CriO,
        internal_loopback: true,
        systemd_cgroup: true,
        setting: setting(&drop_ins.join("99-cni-shim.conf")),
        ..Runtime::new("CRI-O")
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
    if !is_in_files && runtime.unreadable.is_empty() {
        runtime.assume_bin_dirs("has no `plugin_dirs` in its files");
    }
    runtime
}
