//! The node's own running daemons.

use std::fs;
use std::path::{Path, PathBuf};

use super::input;
use crate::os;

pub struct Process {
    /// Its directory in `/proc`.
    pub dir: PathBuf,
    pub name: String,
    pub args: Vec<String>,
}

impl Process {
    pub fn executable(&self) -> Option<PathBuf> {
        fs::read_link(self.executable_link()).ok()
    }

    pub fn executable_link(&self) -> PathBuf {
        self.dir.join("exe")
    }

    pub fn environment(&self) -> Vec<String> {
        nul_separated(&self.dir.join("environ"))
    }

    /// The value of a flag that names a file.
    pub fn path_flag(&self, names: &[&str]) -> Option<PathBuf> {
        let cwd = fs::read_link(self.dir.join("cwd")).unwrap_or_else(|_| "/".into());
        flag(&self.args, names).map(|path| cwd.join(path))
    }
}

/// Finds the runtimes, their supervisors and kubelet.
///
/// Anyone can give a process one of these names, so only root's count, and none in a container.
pub fn daemons() -> Vec<Process> {
    const NAMES: [&str; 7] =
        ["containerd", "crio", "k3s", "k3s-agent", "k3s-server", "kubelet", "rke2"];
    let daemon = |dir: PathBuf| {
        let name = fs::read_to_string(dir.join("comm")).ok()?.trim_end().to_owned();
        let wanted = NAMES.contains(&name.as_str())
            && belongs_to_node(&fs::read_to_string(dir.join("status")).ok()?);
        wanted.then(|| Process { args: nul_separated(&dir.join("cmdline")), dir, name })
    };
    os::processes().filter_map(|(_, dir)| daemon(dir)).filter(|p| !p.args.is_empty()).collect()
}

fn belongs_to_node(status: &str) -> bool {
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
    field("Uid:").is_some_and(|ids| ids.split_whitespace().all(|id| id == "0"))
        && field("NSpid:").is_none_or(|pids| pids.split_whitespace().count() == 1)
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
        assert!(belongs_to_node("Uid:\t0\t0\t0\t0\nNSpid:\t812\n"));
        assert!(!belongs_to_node("Uid:\t1000\t0\t0\t0\nNSpid:\t812\n"));
        assert!(!belongs_to_node("Uid:\t0\t0\t0\t0\nNSpid:\t812\t1\n"));
    }
}
