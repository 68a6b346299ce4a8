//! Queueing behind other calls, so that a burst of them does not keep restarting one another.
//! Only speed depends on it, so a call that has been stopped is passed by.

use std::cell::Cell;
use std::fs::{File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

pub const LOCK: &str = "/run/cni-shim-plugins.lock";
/// A holder that works touches the lock this often.
const HEARTBEAT: Duration = Duration::from_millis(50);
/// One that has not touched it for this long is taken to be stopped.
const SILENCE: Duration = Duration::from_millis(500);
/// The lock is not fair, so even a queue that moves is left after this long.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

pub struct Turn {
    lock: File,
    touched: Cell<Instant>,
}

impl Turn {
    /// `None` if the call has to go on without the lock.
    pub fn take() -> Option<Self> {
        let lock = File::options().append(true).create(true).mode(0o600).open(LOCK).ok()?;
        let start = Instant::now();
        let (mut stamp, mut stamp_seen) = (None, start);
        while let Err(error) = lock.try_lock() {
            let latest = lock.metadata().and_then(|metadata| metadata.modified()).ok();
            if latest != stamp {
                (stamp, stamp_seen) = (latest, Instant::now());
            }
            let is_moving = stamp_seen.elapsed() < SILENCE && start.elapsed() < LONGEST_WAIT;
            if !is_moving || !matches!(error, TryLockError::WouldBlock) {
                return None;
            }
            thread::sleep(HEARTBEAT.min(Duration::from_micros(200) + start.elapsed() / 8));
        }
        let turn = Self { lock, touched: Cell::new(start) };
        turn.touch();
        Some(turn)
    }

    /// Tells the calls that wait that this one is still at work.
    pub fn show_progress(&self) {
        if self.touched.get().elapsed() >= HEARTBEAT {
            self.touch();
        }
    }

    fn touch(&self) {
        let _ = self.lock.set_modified(SystemTime::now());
        self.touched.set(Instant::now());
    }
}
