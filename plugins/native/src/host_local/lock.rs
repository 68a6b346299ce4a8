//! Waiting for a network's lock, for a limited time.

use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::unistd::alarm;

use crate::protocol::{Code, Context, Error, Result};

/// A call holds the lock for milliseconds, so even a long queue on a busy node takes less than this.
const PATIENCE_SECONDS: u32 = 30;

static TIME_IS_UP: AtomicBool = AtomicBool::new(false);

extern "C" fn note_alarm(_signal: c_int) {
    TIME_IS_UP.store(true, Ordering::Relaxed);
}

/// Runs `lock`, which waits for the lock in `directory`, and fails if its holder seems to be stuck.
/// Going on without the lock could give one address to two pods.
pub fn in_time<T>(directory: PathBuf, lock: fn(PathBuf) -> Result<T>) -> Result<T> {
    let file = directory.join("lock");
    // Without `SA_RESTART` the signal ends the wait, which unlike polling keeps its place in the queue.
    let action = SigAction::new(SigHandler::Handler(note_alarm), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler only stores to an atomic.
    unsafe { sigaction(Signal::SIGALRM, &action) }.cannot("set an alarm")?;
    alarm::set(PATIENCE_SECONDS);
    let locked = lock(directory);
    alarm::cancel();
    if locked.is_err() && TIME_IS_UP.load(Ordering::Relaxed) {
        let msg = format!("{file:?} is still locked after {PATIENCE_SECONDS} s");
        return Err(Error::with_code(Code::TRY_LATER, msg)
            .details("`lslocks` shows the process that holds it; continue or end that process"));
    }
    locked
}
