//! Runs cni-shim's own commands as child processes, and waits as a container's first process must.
//!
//! That process gets only the signals that it asks for, and inherits every orphan in the container.

use std::ffi::OsString;
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use cni_shim_kernel::process::memory_file;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::time::TimeValLike;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

/// A command that takes longer is killed, so that the next one can run.
const TIMEOUT: Duration = Duration::from_secs(10 * 60);

pub struct Runner {
    program: PathBuf,
    /// The options that name the node and its stable directory.
    options: Vec<OsString>,
    signals: SignalFd,
    is_stopping: bool,
}

/// A command that ran to its end, whatever its exit status.
pub struct Finished {
    pub stdout: String,
    /// The processor time that it and its own children took.
    pub cpu: Duration,
}

impl Runner {
    /// Call it before any thread is started, so that none of them takes a signal.
    pub fn new(program: PathBuf, options: Vec<OsString>) -> Result<Self> {
        let wanted = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGCHLD]);
        let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
        let signals = wanted.thread_block().and_then(|()| SignalFd::with_flags(&wanted, flags));
        let signals = signals.context("cannot wait for signals")?;
        Ok(Self { program, options, signals, is_stopping: false })
    }

    /// Whether SIGTERM or SIGINT has come.
    pub fn is_stopping(&self) -> bool {
        self.is_stopping
    }

    /// Runs `cni-shim ARGS`. Its standard error is this process's.
    pub fn run(&mut self, args: &[&str]) -> Result<Finished> {
        let name = format!("`cni-shim {}`", args.join(" "));
        let (mut stdout, cpu_before) = (memory_file(io::empty())?, children_cpu()?);
        let mut command = Command::new(&self.program);
        command.args(args).args(&self.options).stdin(Stdio::null()).stdout(stdout.try_clone()?);
        // SAFETY: setting the signal mask is async-signal-safe, and allocates nothing.
        unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
        let child = command.spawn().with_context(|| format!("cannot run {name}"))?;
        let pid = Pid::from_raw(child.id().cast_signed());

        let deadline = Instant::now() + TIMEOUT;
        loop {
            match self.pause(Some(deadline))?.into_iter().find(|it| it.pid() == Some(pid)) {
                Some(WaitStatus::Signaled(_, signal, _)) => bail!("{name} was ended by {signal}"),
                Some(_) => break,
                None if self.is_stopping => kill(pid, Signal::SIGTERM)?,
                None => {}
            }
            if Instant::now() >= deadline {
                kill(pid, Signal::SIGKILL)?;
                bail!("{name} was killed after {}", humantime::format_duration(TIMEOUT));
            }
        }
        stdout.rewind()?;
        let cpu = children_cpu()?.saturating_sub(cpu_before);
        Ok(Finished { stdout: io::read_to_string(stdout)?, cpu })
    }

    /// Waits for a signal, but not beyond `deadline`. Returns the children that have ended.
    pub fn pause(&mut self, deadline: Option<Instant>) -> Result<Vec<WaitStatus>> {
        let timeout = deadline.map_or(PollTimeout::NONE, |deadline| {
            // poll rounds down to whole milliseconds.
            let left =
                deadline.saturating_duration_since(Instant::now()) + Duration::from_millis(1);
            left.try_into().unwrap_or(PollTimeout::MAX)
        });
        poll(&mut [PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)], timeout)
            .context("cannot wait for signals")?;
        while let Some(signal) = self.signals.read_signal()? {
            self.is_stopping |= signal.ssi_signo != Signal::SIGCHLD as u32;
        }
        let reap = || waitpid(None, Some(WaitPidFlag::WNOHANG)).ok();
        Ok(std::iter::from_fn(reap).take_while(|it| *it != WaitStatus::StillAlive).collect())
    }
}

fn children_cpu() -> Result<Duration> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    let microseconds = (usage.user_time() + usage.system_time()).num_microseconds();
    Ok(Duration::from_micros(microseconds.unsigned_abs()))
}
