//! Runs a function as the first process of new network, mount, PID, IPC and UTS namespaces.
//!
//! When the first process of a PID namespace ends, the kernel kills all others in it. That process
//! in turn dies with cni-shim, so nothing that a plugin starts can outlive the trial.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, fork, setsid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Each call of a plugin has a much shorter limit. This one is for a mount that never answers.
const TIME_LIMIT: Duration = Duration::from_secs(300);

const NAMESPACES: CloneFlags = CloneFlags::CLONE_NEWNET
    .union(CloneFlags::CLONE_NEWNS)
    .union(CloneFlags::CLONE_NEWPID)
    .union(CloneFlags::CLONE_NEWIPC)
    .union(CloneFlags::CLONE_NEWUTS);

/// Why a function did not run to its end.
#[derive(Serialize, Deserialize)]
pub enum Stopped {
    /// This process lacks a privilege, or the kernel a feature.
    Unavailable(String),
    /// It was killed, or the machine was short of something. Another try may succeed.
    Aborted(String),
}

impl Stopped {
    fn of_setup(error: anyhow::Error) -> Self {
        let of_io = || error.downcast_ref::<io::Error>()?.raw_os_error().map(Errno::from_raw);
        match error.downcast_ref::<Errno>().copied().or_else(of_io) {
            Some(Errno::ENOMEM | Errno::EAGAIN | Errno::EMFILE | Errno::ENFILE) => {
                Self::Aborted(format!("{error:#}"))
            }
            _ => Self::Unavailable(format!("{error:#}")),
        }
    }

    pub fn reason(self) -> String {
        let (Self::Unavailable(reason) | Self::Aborted(reason)) = self;
        reason
    }
}

/// Returns what `work` returns, once every process in the namespaces is gone.
pub fn run<T: Serialize + DeserializeOwned>(
    work: impl FnOnce() -> Result<T>,
) -> Result<T, Stopped> {
    let answer = answer_of_child(work).map_err(|error| Stopped::Aborted(format!("{error:#}")))?;
    serde_json::from_slice(&answer)
        .map_err(|_| Stopped::Aborted("its process was killed".into()))?
}

fn answer_of_child<T: Serialize>(work: impl FnOnce() -> Result<T>) -> Result<Vec<u8>> {
    let (reader, writer) = io::pipe().context("cannot make a pipe")?;
    // SAFETY: no other thread runs during a trial, so the child may do all that this process can.
    let ForkResult::Parent { child } = unsafe { fork() }.context("cannot start a process")? else {
        drop(reader);
        // A panic must not unwind into the caller, whose destructors would then run twice.
        let _ = catch_unwind(AssertUnwindSafe(|| {
            if let Some(answer) = enter_namespaces(&writer, work).transpose() {
                let _ = serde_json::to_writer(&writer, &answer.map_err(Stopped::of_setup));
            }
        }));
        // SAFETY: it only ends this process, and leaves the parent's buffers and files alone.
        unsafe { libc::_exit(0) }
    };
    drop(writer);
    let answer = read_answer(reader).inspect_err(|_| _ = kill(child, Signal::SIGKILL));
    let _ = waitpid(child, None);
    answer
}

/// Only a child enters a new PID namespace, so this forks again. It returns `work`'s value in the
/// child, and `None` in the parent when the child has ended.
fn enter_namespaces<T>(
    answers: &PipeWriter,
    work: impl FnOnce() -> Result<T>,
) -> Result<Option<T>> {
    die_with_parent(answers)?;
    unshare(NAMESPACES).map_err(|errno| match errno {
        Errno::EPERM => anyhow!("it takes root with CAP_SYS_ADMIN and CAP_NET_ADMIN"),
        _ => anyhow!(errno).context("cannot make namespaces"),
    })?;
    // SAFETY: a forked process has one thread.
    if let ForkResult::Parent { child } = unsafe { fork() }.context("cannot start a process")? {
        let _ = waitpid(child, None);
        return Ok(None);
    }
    die_with_parent(answers)?;
    // A plugin can then signal no process group outside, and has no terminal.
    setsid()?;
    work().map(Some)
}

fn die_with_parent(answers: &PipeWriter) -> Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    // If cni-shim died before that, the pipe has no reader, which `poll` reports as an event.
    let events = poll(&mut [PollFd::new(answers.as_fd(), PollFlags::empty())], PollTimeout::ZERO)?;
    ensure!(events == 0, "cni-shim has ended");
    Ok(())
}

fn read_answer(mut reader: PipeReader) -> Result<Vec<u8>> {
    let mut pipe = [PollFd::new(reader.as_fd(), PollFlags::POLLIN)];
    let events = poll(&mut pipe, PollTimeout::try_from(TIME_LIMIT)?)?;
    ensure!(events > 0, "it did not end within {} s", TIME_LIMIT.as_secs());
    let mut answer = Vec::new();
    reader.read_to_end(&mut answer)?;
    Ok(answer)
}
