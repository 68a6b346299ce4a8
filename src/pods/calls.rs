//! The plugin calls that are running now, found by their environment in `/proc`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use cni_shim_entry::call;
use procfs_core::process::Stat;
use procfs_core::{FromBufRead, FromRead, Locks};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::thread::CapabilitySet;

use crate::answer::Answer;
use crate::os;

/// A call that has run for this long hangs.
pub const HANG: Duration = Duration::from_secs(60);
const ENVIRONMENT_MAX: usize = 256 << 10;

/// The variable that marks this process's own calls, which are left out here.
pub static OWN_MARK: LazyLock<(&str, String)> =
    LazyLock::new(|| ("CNI_SHIM_REPAIR", cni_shim_kernel::random().to_string()));

/// A plugin, or a program that it started, at work on a container.
#[derive(Clone, Debug)]
pub struct Call {
    pub pid: i32,
    pub parent: i32,
    /// The name of the process, such as `portmap` or `iptables`.
    pub program: String,
    /// `ADD`, `CHECK` or `DEL`.
    pub command: String,
    pub container: String,
    pub netns: String,
    /// The tick of this boot at which the process started.
    pub started: u64,
}

pub struct Calls {
    pub all: Vec<Call>,
    /// Known if no process was hidden.
    pub sight: Answer<()>,
}

/// Only root's processes count, since anybody can set these variables.
pub fn running() -> Calls {
    let own = fs::read_link("/proc/self").unwrap_or_default();
    let mark = format!("{}={}", OWN_MARK.0, OWN_MARK.1);
    let (mut all, mut was_refused) = (Vec::new(), false);
    let mut buffer = vec![0; ENVIRONMENT_MAX];
    for (_, dir) in os::processes() {
        if dir.file_name() == own.file_name() || !dir.metadata().is_ok_and(|it| it.uid() == 0) {
            continue;
        }
        // One read gives all of it. Between two, the process could end and leave a part.
        match File::open(dir.join("environ")).and_then(|mut file| file.read(&mut buffer)) {
            Ok(length) => all.extend(Call::read(&dir, &buffer[..length], &mark)),
            Err(error) => was_refused |= error.kind() == ErrorKind::PermissionDenied,
        }
    }
    // With the capability, a refusal comes from a security module, and is about some other service.
    let sight = match was_refused && !os::has_capabilities(CapabilitySet::SYS_PTRACE) {
        true => Answer::unknown("seeing them takes root with CAP_SYS_PTRACE"),
        false => Answer::Known(()),
    };
    Calls { all, sight }
}

impl Call {
    fn read(dir: &Path, environment: &[u8], own_mark: &str) -> Option<Self> {
        let variables = || environment.split(|byte| *byte == 0);
        let call = call::Call::from_env(variables());
        if call.command.is_empty()
            || call.container.is_empty()
            || variables().any(|it| it == own_mark.as_bytes())
        {
            return None;
        }
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let stat = Stat::from_file(dir.join("stat")).ok()?;
        Some(Self {
            pid: stat.pid,
            parent: stat.ppid,
            program: stat.comm,
            command: text(call.command),
            container: text(call.container),
            netns: text(call.netns),
            started: stat.starttime,
        })
    }

    /// For how long the process has run. Setting the clock does not change it.
    pub fn age(&self) -> Duration {
        os::age_of_process(self.started)
    }

    /// Whether its answer goes into a pipe that nobody reads any more.
    pub fn has_lost_its_caller(&self) -> bool {
        let stdout = dir_of(self.pid).join("fd/1");
        let is_broken = || -> io::Result<bool> {
            let pipe = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&stdout)?;
            let mut ends = [PollFd::new(&pipe, PollFlags::OUT)];
            poll(&mut ends, Some(&Timespec::default()))?;
            Ok(ends[0].revents().contains(PollFlags::ERR))
        };
        stdout.metadata().is_ok_and(|it| it.file_type().is_fifo()) && is_broken().unwrap_or(false)
    }

    /// Kills the process, and never a later one with its number.
    pub fn end(&self) -> io::Result<()> {
        let dir = dir_of(self.pid);
        let Ok(process) = File::open(&dir) else { return Ok(()) };
        if Stat::from_file(dir.join("stat")).is_ok_and(|it| it.starttime == self.started) {
            match rustix::process::pidfd_send_signal(process, rustix::process::Signal::KILL) {
                Ok(()) | Err(rustix::io::Errno::SRCH) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }
}

/// A process that holds a lock for which others wait.
#[derive(Clone, Debug)]
pub struct Holder {
    pub pid: i32,
    pub program: String,
}

/// The node's file locks, as `/proc/locks` has them.
#[derive(Default)]
pub struct FileLocks {
    /// The inodes that each process has locked.
    pub held: BTreeMap<i32, Vec<u64>>,
    /// For each process that waits for a lock, the one that has it.
    pub awaited: BTreeMap<i32, Holder>,
}

impl FileLocks {
    pub fn read() -> Self {
        let (mut locks, mut holder) = (Self::default(), None);
        // Those that wait follow the holder, each with an arrow, which procfs-core passes over.
        for line in fs::read_to_string("/proc/locks").unwrap_or_default().lines() {
            let lock = Locks::from_buf_read(line.as_bytes()).ok().and_then(|mut it| it.0.pop());
            let lock = lock.and_then(|lock| Some((lock.pid.filter(|pid| *pid > 0)?, lock.inode)));
            if !line.contains("->") {
                holder = lock.map(|(pid, _)| pid);
                lock.into_iter()
                    .for_each(|(pid, inode)| locks.held.entry(pid).or_default().push(inode));
            } else if let Some(((waiter, _), pid)) = lock.zip(holder) {
                let stat = Stat::from_file(dir_of(pid).join("stat"));
                locks.awaited.extend(stat.map(|it| (waiter, Holder { pid, program: it.comm })));
            }
        }
        locks
    }
}

fn dir_of(pid: i32) -> PathBuf {
    Path::new("/proc").join(pid.to_string())
}
