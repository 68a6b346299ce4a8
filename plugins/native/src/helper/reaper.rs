//! Whether a process that outlives the plugin would be reaped, or stay as a zombie.
//!
//! The kernel gives an orphan to the nearest ancestor that has asked for orphans, or else to PID 1.
//! Runtimes neither ask for orphans nor reap them. containerd's shim and conmon, which are the
//! parents of a `hostPID` pod such as multus's, do both. So the danger is a PID 1 that is no init:
//! the runtime itself, or the first process of a container that the runtime was executed into.
//!
//! Two cases cannot be detected: an ancestor that asks for orphans and never reaps them, and a PID 1
//! such as `sleep` that has started the runtime. containerd's shims become zombies there too.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::process;

/// Whether this process descends from PID 1 by way of a runtime. PID 1 has then started a service,
/// and is taken for an init. Whatever `/proc` does not show counts as a no.
pub fn orphans_are_reaped() -> bool {
    ancestors_below_init().is_some_and(|ancestors| ancestors.into_iter().any(is_runtime))
}

/// The parent, its parent and so on, without PID 1. `None` if they do not lead to PID 1.
fn ancestors_below_init() -> Option<Vec<u32>> {
    // The numbers differ if `/proc` is of another PID namespace, as after a chroot to the host.
    let (_, mut next) = pid_and_parent("self").filter(|(pid, _)| *pid == process::id())?;
    let mut ancestors = Vec::new();
    while next != 1 {
        ancestors.push(next);
        (_, next) = pid_and_parent(&next.to_string())?;
    }
    Some(ancestors)
}

fn pid_and_parent(process: &str) -> Option<(u32, u32)> {
    let mut start = [0; 128];
    let length = File::open(format!("/proc/{process}/stat")).ok()?.read(&mut start).ok()?;
    parse_stat(&String::from_utf8_lossy(&start[..length]))
}

/// Reads `PID (NAME) STATE PARENT ...`, where the name may hold any character.
fn parse_stat(stat: &str) -> Option<(u32, u32)> {
    let (pid, _) = stat.split_once(' ')?;
    let parent = stat.rsplit_once(") ")?.1.split(' ').nth(1)?;
    Some((pid.parse().ok()?, parent.parse().ok()?))
}

/// Tells a runtime from a plugin that has delegated to this one, or a wrapper script around it.
fn is_runtime(pid: u32) -> bool {
    File::open(format!("/proc/{pid}/environ")).is_ok_and(|environment| {
        let mut variables = BufReader::new(environment).split(0);
        variables.all(|variable| variable.is_ok_and(|text| !text.starts_with(b"CNI_COMMAND=")))
    })
}

#[cfg(test)]
mod tests {
    use super::parse_stat;

    #[test]
    fn a_name_cannot_pass_for_the_parent() {
        assert_eq!(parse_stat("70 (a) S 1 (b) R 69 70 70 0 -1"), Some((70, 69)));
    }
}
