//! containerd's configuration: versions 1 to 4, with imports.

use std::collections::{BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::ask::{self, Config, Release};
use super::input::{self, lookup, strings};
use super::{Kind, Runtime, Setting};

/// The plugin whose table holds the CNI settings, in each version of the configuration.
fn cri_plugin(version: i64) -> &'static str {
    match version {
        ..=1 => "cri",
        2 => "io.containerd.grpc.v1.cri",
        _ => "io.containerd.cri.v1.runtime",
    }
}

/// containerd 2 makes this in its state directory, whatever the version of its configuration.
const MADE_BY_RELEASE_2: &str = "io.containerd.sandbox.controller.v1.shim";

/// What is known of one containerd besides its configuration.
#[derive(Default)]
pub struct Daemon {
    /// Its state directory, unless the configuration decides that.
    pub state: Option<PathBuf>,
    /// Its program, if it is running and can be asked.
    pub program: Option<PathBuf>,
}

/// Applies `config` and its imports. Returns nothing if they turn CRI off, as Docker's does.
pub fn read(mut runtime: Runtime, config: &Path, daemon: Daemon) -> Option<Runtime> {
    let files = with_imports(config, &mut runtime);
    let mut disabled = files.iter().flat_map(|(_, table)| strings(table.get("disabled_plugins")));
    if disabled.any(|id| (1..=3).any(|version| id == cri_plugin(version))) {
        return None;
    }
    let answer = daemon.program.and_then(|program| ask::ask(&program, config, &files));
    runtime.release = answer.as_ref().map(|answer| answer.release);

    let root = files.first().map(|(_, table)| table);
    let stated = root.and_then(version_of);
    let state = daemon.state.or_else(|| Some(root?.get("state")?.as_str()?.into()));
    let state = state.unwrap_or_else(|| "/run/containerd".into());
    let is_release_2 = match runtime.release {
        Some((major, _)) => major >= 2,
        None => stated >= Some(3) || state.join(MADE_BY_RELEASE_2).exists(),
    };
    runtime.kind = if is_release_2 { Kind::Containerd2 } else { Kind::Containerd1 };
    runtime.config = root.map(|_| config.into());
    let mut cri = merged(config, &files, &mut runtime);

    let cni = cri.get("cni").and_then(Value::as_table);
    let is_in_files = stated.is_some() && (gives(cni, "bin_dir") || gives(cni, "bin_dirs"));
    let mut is_known = is_in_files || runtime.k3s.is_some();
    match answer.map(|answer| answer.config) {
        Some(Config::Merged(all)) => {
            let plugin = cri_plugin(if is_release_2 { 3 } else { 2 });
            if let Some(Value::Table(told)) = lookup(&all, &["plugins", plugin]) {
                (cri, is_known) = (told.clone(), true);
            }
        }
        Some(Config::Refused(why)) if runtime.unreadable.is_empty() => {
            runtime.unreadable.push((config.into(), why));
        }
        _ => {}
    }
    apply(&cri, &mut runtime);
    if !is_known && runtime.unreadable.is_empty() {
        runtime.assume_bin_dirs("is not running, or could not be asked");
    }
    Some(runtime)
}

fn version_of(file: &Table) -> Option<i64> {
    file.get("version")?.as_integer()
}

fn gives(cni: Option<&Table>, key: &str) -> bool {
    cni.and_then(|cni| cni.get(key)).is_some_and(|value| value.as_str() != Some(""))
}

/// The versions whose tables count in a file of this `version`. Of two, the newer table wins.
fn tables_read(version: Option<i64>, kind: Kind, release: Option<Release>) -> RangeInclusive<i64> {
    match (version, release) {
        // containerd 2 migrates older tables.
        (Some(version), _) if kind == Kind::Containerd2 => version.clamp(1, 3)..=3,
        (Some(version), _) => version..=version,
        (None, Some((1, _))) => 1..=1,
        (None, Some((2, 0..=2))) => 3..=3,
        // 2.3 migrates from the oldest. For an unknown release, that is what the file's author meant.
        (None, _) => 1..=3,
    }
}

/// CRI's table as `files` give it. `runtime` learns which of them decides its bin dirs.
fn merged(config: &Path, files: &[(PathBuf, Table)], runtime: &mut Runtime) -> Table {
    let is_release_2 = runtime.kind == Kind::Containerd2;
    let stated = files.first().and_then(|(_, root)| version_of(root));
    let unstated = match (is_release_2, files.is_empty()) {
        (true, _) => 3,
        (false, true) => 2,
        (false, false) => 1,
    };
    let mut deciding = (config, cri_plugin(stated.unwrap_or(unstated)), None);

    let mut cri = Table::new();
    for (file, table) in files {
        let mut fault = wrong_type(table, &[("version", "integer"), ("imports", "array")]);
        if is_release_2 && input::read(file).is_ok_and(|text| text.starts_with('\u{feff}')) {
            fault = Some("it starts with a byte order mark".into());
        }
        let version = match runtime.release {
            _ if !is_release_2 => stated,
            Some(release) if release >= (2, 3) => version_of(table),
            _ => version_of(table).or(stated),
        };
        for plugin in tables_read(version, runtime.kind, runtime.release).map(cri_plugin) {
            let Some(Value::Table(new)) = lookup(table, &["plugins", plugin]) else { continue };
            let cni = new.get("cni").and_then(Value::as_table);
            if !is_release_2 {
                cri.clear();
            }
            if !is_release_2 || gives(cni, "bin_dir") || gives(cni, "bin_dirs") {
                deciding = (file, plugin, cni);
            }
            let new = as_read(new, plugin, runtime);
            let types = [("bin_dir", "string"), ("bin_dirs", "array"), ("conf_dir", "string")];
            fault = fault.or_else(|| wrong_type(new.get("cni")?.as_table()?, &types));
            merge(&mut cri, &new);
        }
        runtime.unreadable.extend(fault.map(|fault| (file.clone(), fault)));
    }

    let (file, plugin, cni) = deciding;
    let is_list = has_bin_dirs(runtime) && (plugin == cri_plugin(3) || gives(cni, "bin_dirs"));
    let is_after_2_0 = runtime.release.is_some() || stated >= Some(4) || gives(cni, "bin_dirs");
    runtime.setting = Setting {
        file: file.into(),
        table: format!("plugins.\"{plugin}\".cni"),
        key: if is_list { "bin_dirs" } else { "bin_dir" },
        replaces_bin_dir: is_list && gives(cni, "bin_dir"),
        may_be_containerd_2_0: is_list && !is_after_2_0,
        flag: None,
    };
    cri
}

/// `bin_dirs` came with containerd 2.1.
fn has_bin_dirs(runtime: &Runtime) -> bool {
    runtime.kind == Kind::Containerd2 && runtime.release != Some((2, 0))
}

/// The table of `plugin`, with only the keys for bin dirs that this release acts on.
fn as_read(table: &Table, plugin: &str, runtime: &Runtime) -> Table {
    let mut table = table.clone();
    let Some(Value::Table(cni)) = table.get_mut("cni") else { return table };
    if !has_bin_dirs(runtime) {
        cni.remove("bin_dirs");
    } else if plugin != cri_plugin(3) {
        // The migration of an older table turns its `bin_dir` into a list.
        if cni.get("bin_dir").and_then(Value::as_str).is_some_and(|dir| !dir.is_empty()) {
            let dirs = Vec::from_iter(cni.remove("bin_dir"));
            cni.insert("bin_dirs".into(), dirs.into());
        }
    } else if runtime.release >= Some((2, 4)) {
        cni.remove("bin_dir");
    }
    table
}

/// Says which of `keys` has another type than the one beside it, as in `version = "2"`.
fn wrong_type(table: &Table, keys: &[(&str, &str)]) -> Option<String> {
    keys.iter().find_map(|(key, wanted)| {
        let found = table.get(*key)?.type_str();
        (found != *wanted).then(|| format!("`{key}` must be of type {wanted}, not {found}"))
    })
}

/// The files in the order in which containerd merges them.
fn with_imports(config: &Path, runtime: &mut Runtime) -> Vec<(PathBuf, Table)> {
    let mut files = Vec::new();
    let mut seen = BTreeSet::new();
    let mut pending = VecDeque::from_iter(config.symlink_metadata().map(|_| config.to_owned()));
    while let Some(file) = pending.pop_front() {
        if !seen.insert(file.canonicalize().unwrap_or_else(|_| file.clone())) {
            continue;
        }
        let Some(table) = runtime.read_toml(&file) else { continue };
        let dir = file.parent().unwrap_or(Path::new("/"));
        for import in strings(table.get("imports")) {
            if import.contains('*') {
                pending.extend(input::matching(dir, import));
            } else {
                pending.push_back(dir.join(import));
            }
        }
        files.push((file, table));
    }
    files
}

fn merge(into: &mut Table, from: &Table) {
    for (key, value) in from {
        match (into.get_mut(key), value) {
            (Some(Value::Table(old)), Value::Table(new)) => merge(old, new),
            _ => drop(into.insert(key.clone(), value.clone())),
        }
    }
}

fn apply(cri: &Table, runtime: &mut Runtime) {
    let cni = |key| lookup(cri, &["cni", key]);
    let path =
        |value: Option<&Value>| value?.as_str().filter(|it| !it.is_empty()).map(PathBuf::from);
    let count = |value: Option<&Value>| value?.as_integer();
    let at_most = |count: i64| usize::try_from(count).ok().filter(|&n| n > 0).unwrap_or(usize::MAX);
    let bin_dirs: Vec<PathBuf> = strings(cni("bin_dirs")).map(PathBuf::from).collect();
    // Beside a `bin_dir`, containerd accepts only the `bin_dirs` that is its default.
    if let Some(dir) = path(cni("bin_dir")) {
        runtime.bin_dirs = vec![dir];
    } else if !bin_dirs.is_empty() {
        runtime.bin_dirs = bin_dirs;
    }
    if let Some(dir) = path(cni("conf_dir")) {
        runtime.conf_dir = dir;
    }
    runtime.conf_template = path(cni("conf_template"));
    runtime.max_networks = count(cni("max_conf_num")).map_or(runtime.max_networks, at_most);
    let handlers = lookup(cri, &["containerd", "runtimes"]).and_then(Value::as_table);
    for handler in handlers.into_iter().flat_map(Table::values) {
        let own = count(handler.get("cni_max_conf_num")).filter(|count| *count != 0);
        let max_networks = own.map_or(runtime.max_networks, at_most);
        runtime
            .other_conf_dirs
            .extend(path(handler.get("cni_conf_dir")).map(|dir| (dir, max_networks)));
    }
    runtime.internal_loopback = runtime.kind == Kind::Containerd2
        && cni("use_internal_loopback").and_then(Value::as_bool) == Some(true);

    let handler = lookup(cri, &["containerd", "default_runtime_name"]).and_then(Value::as_str);
    let option = ["containerd", "runtimes", handler.unwrap_or("runc"), "options", "SystemdCgroup"];
    runtime.systemd_cgroup = lookup(cri, &option).and_then(Value::as_bool) == Some(true);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_release_reads_a_file_with_no_version_in_its_own_way() {
        let read = |release| tables_read(None, Kind::Containerd2, Some(release));
        assert_eq!([(2, 0), (2, 2), (2, 3), (3, 0)].map(read), [3..=3, 3..=3, 1..=3, 1..=3]);
        assert_eq!(tables_read(None, Kind::Containerd1, Some((1, 7))), 1..=1);
    }
}
