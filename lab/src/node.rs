//! A node in private namespaces, as `lab/node.sh` sets it up.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};

use nix::unistd::geteuid;

use crate::{Component, workspace};

/// Set, it lets what needs root get it through sudo.
const SUDO: &str = "LAB_SUDO";
/// Set where a test may change the system.
pub(crate) const INSIDE: &str = "LAB_NODE";
const PASSED_THROUGH_SUDO: [&str; 5] = ["PATH", "LAB_", "CNI_SHIM_UPSTREAM", "PROPTEST_", "RUST_"];

/// For a benchmark's `main`: starts this program again on a node, and returns only there.
pub fn enter(needs: &[Component]) {
    if is_inside() {
        return;
    }
    if let Some(reason) = obstacle(true, needs) {
        println!("skipped: {reason}");
        process::exit(0);
    }
    let mut command = as_root(needs);
    wrap(&mut command, needs, "1h");
    let error = command.arg(env::current_exe().unwrap()).args(env::args_os().skip(1)).exec();
    panic!("cannot start a node: {error}");
}

pub fn is_inside() -> bool {
    env::var_os(INSIDE).is_some()
}

/// Guards whatever would otherwise change the machine itself.
#[track_caller]
pub fn assert_inside() {
    assert!(is_inside(), "this changes the system: declare the test with `.in_node()`");
}

/// Why something with these needs cannot run here, if so.
pub(crate) fn obstacle(root: bool, needs: &[Component]) -> Option<String> {
    if root && !geteuid().is_root() && env::var_os(SUDO).is_none() {
        return Some(format!("needs root: set {SUDO}=1, as `make test` does"));
    }
    needs.iter().find_map(|component| component.missing())
}

/// `env`, as root. Variables and then a program are to follow. What is needed is built first, by
/// the user.
pub(crate) fn as_root(needs: &[Component]) -> Command {
    for component in needs {
        component.path();
    }
    let mut command = Command::new("env");
    if !geteuid().is_root() {
        command.args(["sudo", "env"]);
        let ours = |name: &str| PASSED_THROUGH_SUDO.iter().any(|prefix| name.starts_with(prefix));
        let variables = env::vars().filter(|(name, _)| ours(name));
        command.args(variables.map(|(name, value)| format!("{name}={value}")));
    }
    command.env_remove("CNI_SHIM_DIR").arg(format!("{}={}", workspace::BUILT, workspace::built()));
    command
}

/// Puts the program that follows on a new node that can see what it needs, killed after `limit`.
pub(crate) fn wrap(command: &mut Command, needs: &[Component], limit: &str) {
    let mut keep = vec![workspace::root().to_owned(), workspace::profile_dir()];
    for path in needs.iter().map(|component| component.path()) {
        keep.push(if path.is_dir() { path } else { path.parent().unwrap().to_owned() });
    }
    command.args(["timeout", "--foreground", "--verbose", "--signal=KILL", limit]);
    command.arg(workspace::root().join("lab/node.sh"));
    for path in keep {
        command.arg("--keep").arg(path);
    }
}

/// Makes every process of this node look so much older.
pub fn let_time_pass(seconds: u32) {
    assert_inside();
    let uptime = std::fs::read_to_string("/proc/uptime").unwrap();
    let uptime: f64 = uptime.split(' ').next().unwrap().parse().unwrap();
    crate::files::write("/tmp/uptime", format!("{} 0\n", uptime + f64::from(seconds)));
    crate::sh("mount --bind /tmp/uptime /proc/uptime");
}
