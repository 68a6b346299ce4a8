//! The plugin calls that are running now, found by their environment in `/proc`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use cni_shim_entry::call;

use crate::os;

/// `/proc` counts time in hundredths of a second on every architecture that Kubernetes runs on.
const TICK: Duration = Duration::from_millis(10);

/// A plugin, or a program that it started, at work on a container.
#[derive(Clone, Debug)]
pub struct Call {
    pub pid: u32,
    /// The name of the process, such as `portmap` or `iptables`.
    pub program: String,
    /// `ADD`, `CHECK` or `DEL`.
    pub command: String,
    pub container: String,
    pub netns: String,
    /// For how long the process has run. Setting the clock does not change it.
    pub age: Duration,
}

/// Only root's processes count, since anybody can set these variables.
pub fn running() -> Vec<Call> {
    let own = fs::read_link("/proc/self").unwrap_or_default();
    os::processes()
        .filter(|(_, dir)| dir.file_name() != own.file_name())
        .filter(|(_, dir)| dir.metadata().is_ok_and(|it| it.uid() == 0))
        .filter_map(|(pid, dir)| read(pid, &dir))
        .collect()
}

fn read(pid: u32, dir: &Path) -> Option<Call> {
    let environment = fs::read(dir.join("environ")).ok()?;
    let call = call::Call::from_env(environment.split(|byte| *byte == 0));
    if call.command.is_empty() || call.container.is_empty() {
        return None;
    }
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let stat = fs::read(dir.join("stat")).ok()?;
    let stat = text(&stat);
    let (program, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
    // The start time is field 22, and `rest` begins with field 3.
    let ticks: u64 = rest.split_whitespace().nth(19)?.parse().ok()?;
    Some(Call {
        pid,
        program: program.into(),
        command: text(call.command),
        container: text(call.container),
        netns: text(call.netns),
        age: os::uptime().saturating_sub(TICK.mul_f64(ticks as f64)),
    })
}
