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
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Each call of a plugin has a much shorter limit. This one is for a mount that never answers.
const TIME_LIMIT: Duration = Duration::from_secs(300);

const NAMESPACES: CloneFlags = CloneFlags::CLONE_NEWNET
    .union(CloneFlags::CLONE_NEWNS)
    .union(CloneFlags::CLONE_NEWPID)
    .union(CloneFlags::CLONE_NEWIPC)
    .union(CloneFlags::CLONE_NEWUTS);

/// Returns what `work` returns, once every process in the namespaces is gone.
pub fn run<T: Serialize + DeserializeOwned>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (reader, writer) = io::pipe().context("cannot make a pipe")?;
    // SAFETY: no other thread runs during a trial, so the child may do all that this process can.
    let ForkResult::Parent { child } = unsafe { fork() }.context("cannot start a process")? else {
        drop(reader);
        // A panic must not unwind into the caller, whose destructors would then run twice.
        let _ = catch_unwind(AssertUnwindSafe(|| {
            if let Some(answer) = enter_namespaces(&writer, work).transpose() {
                let _ = serde_json::to_writer(&writer, &answer.map_err(|it| format!("{it:#}")));
            }
        }));
        // SAFETY: it only ends this process, and leaves the parent's buffers and files alone.
        unsafe { libc::_exit(0) }
    };
    drop(writer);
    let answer = read_answer(reader).inspect_err(|_| _ = kill(child, Signal::SIGKILL));
    let _ = waitpid(child, None);
    let answer: Result<T, String> =
        serde_json::from_slice(&answer?).map_err(|_| anyhow!("its process was killed"))?;
    answer.map_err(|reason| anyhow!(reason))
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
        _ => anyhow!("cannot make namespaces: {}", errno.desc()),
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
