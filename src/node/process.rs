//! The node's own running daemons.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use procfs_core::FromRead;
use procfs_core::process::{Stat, Status};

use super::input;
use crate::os;

pub type Environment = BTreeMap<String, String>;

pub struct Process {
    pub pid: i32,
    pub parent: i32,
    /// Its directory in `/proc`.
    pub dir: PathBuf,
    pub name: String,
    pub args: Vec<String>,
}

impl Process {
    /// The process in `dir`, if it has one of these `names`. Anyone can give a process such a name,
    /// so only root's count, and none in a container.
    pub fn read(dir: PathBuf, names: &[&str]) -> Option<Self> {
        let name = fs::read_to_string(dir.join("comm")).ok()?.trim_end().to_owned();
        names.contains(&name.as_str()).then_some(())?;
        let status = Status::from_file(dir.join("status")).ok().filter(belongs_to_node)?;
        let args = Some(nul_separated(&dir.join("cmdline"))).filter(|args| !args.is_empty())?;
        Some(Self { pid: status.pid, parent: status.ppid, dir, name, args })
    }

    /// `/proc` rounds times down, so this errs a little towards later.
    pub fn started(&self) -> Option<SystemTime> {
        let stat = Stat::from_file(self.dir.join("stat")).ok()?;
        SystemTime::now().checked_sub(os::age_of_process(stat.starttime + 1))
    }

    pub fn executable(&self) -> Option<PathBuf> {
        fs::read_link(self.executable_link()).ok()
    }

    pub fn executable_link(&self) -> PathBuf {
        self.dir.join("exe")
    }

    pub fn environment(&self) -> Vec<String> {
        nul_separated(&self.dir.join("environ"))
    }

    /// The environment that its children get. k3s's title overwrites its first variable, so one
    /// with no `PATH` is taken for unknown.
    pub fn inherited(&self) -> Option<Environment> {
        let pair = |pair: &String| pair.split_once('=').map(|(name, to)| (name.into(), to.into()));
        let all = Environment::from_iter(self.environment().iter().filter_map(pair));
        all.contains_key("PATH").then_some(all)
    }

    /// The value of a flag that names a file.
    pub fn path_flag(&self, names: &[&str]) -> Option<PathBuf> {
        let cwd = fs::read_link(self.dir.join("cwd")).unwrap_or_else(|_| "/".into());
        flag(&self.args, names).map(|path| cwd.join(path))
    }
}

/// Finds the runtimes, their supervisors and kubelet.
pub fn daemons() -> Vec<Process> {
    const NAMES: [&str; 7] =
        ["containerd", "crio", "k3s", "k3s-agent", "k3s-server", "kubelet", "rke2"];
    os::processes().filter_map(|(_, dir)| Process::read(dir, &NAMES)).collect()
}

fn belongs_to_node(status: &Status) -> bool {
    [status.ruid, status.euid, status.suid, status.fuid] == [0; 4]
        && status.nspid.as_ref().is_none_or(|pids| pids.len() == 1)
}

fn nul_separated(path: &Path) -> Vec<String> {
    input::read(path).unwrap_or_default().split_terminator('\0').map(String::from).collect()
}

/// The last value given to a flag.
pub fn flag<'a>(args: &'a [String], names: &[&str]) -> Option<&'a str> {
    flags(args, names).last()
}

/// The values given to a flag, in any form that Go takes: `--name value`, `-name=value`.
pub fn flags<'a>(args: &'a [String], names: &[&str]) -> impl Iterator<Item = &'a str> {
    args.iter().enumerate().filter_map(|(index, arg)| {
        let arg = arg.strip_prefix('-')?.trim_start_matches('-');
        match arg.split_once('=') {
            Some((name, value)) => names.contains(&name).then_some(value),
            None => args.get(index + 1).filter(|_| names.contains(&arg)).map(String::as_str),
        }
    })
}

/// Whether the value of a switch means "on", to Go's flags or to its YAML.
pub fn is_true(value: &str) -> bool {
    ["true", "t", "1", "yes", "y", "on"].iter().any(|word| value.eq_ignore_ascii_case(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_spelling_of_a_flag_counts() {
        let config = |line| flag(&shlex::split(line).unwrap(), &["config", "c"]).map(String::from);
        assert_eq!(config("containerd --config /a -c=/b --root /c").as_deref(), Some("/b"));
        assert_eq!(config("containerd -config /a").as_deref(), Some("/a"));
        assert_eq!(config("containerd config /a --config-dir=/b --config"), None);
    }

    #[test]
    fn users_and_containers_cannot_pose_as_the_runtime() {
        let belongs = |ruid, nspid: &[i32]| {
            let mut status = Status::from_file("/proc/self/status").unwrap();
            (status.ruid, status.euid, status.suid, status.fuid) = (ruid, 0, 0, 0);
            status.nspid = Some(nspid.into());
            belongs_to_node(&status)
        };
        assert!(belongs(0, &[812]));
        assert!(!belongs(1000, &[812]));
        assert!(!belongs(0, &[812, 1]));
    }
}
