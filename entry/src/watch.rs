//! How an entry learns that `heal` is due, and that the node has changed under a pod.
//!
//! The file has one line: when the next `heal` is due, and the fingerprint that the last one saw.
//! Then come the paths whose state makes that fingerprint, one on each line: the stable directory,
//! its plugins, k3s's release and the network configurations.

use crate::layout::WATCH;
use crate::line;
use crate::site::Site;
use crate::sys::{self, Access, File, Lock};
use crate::text::{Fingerprint, Text, decimal, fingerprint, hash, parse_decimal};

pub const WIDTH: usize = 64;
/// The size of the whole file.
pub const SIZE: usize = 2048;
/// The most seconds between two runs of `heal`, while pods come and go.
pub const INTERVAL: u64 = 60;

pub struct Watch {
    file: File,
    /// `None` if the first line is damaged, or has not been written yet.
    pub last: Option<Last>,
    /// The fingerprint of the paths now.
    pub now: Fingerprint,
}

/// What the last `heal` left for the entries.
#[derive(Clone, Copy)]
pub struct Last {
    /// A Unix time.
    pub due: u64,
    pub seen: Fingerprint,
}

impl Watch {
    /// Only the store's owner can open the file, so another user's call starts nothing.
    #[inline(never)]
    pub fn look(site: &mut Site) -> Option<Self> {
        let file = site.open(&[WATCH.as_bytes()], Access::Create).ok()?;
        let mut content = [0; SIZE];
        file.read_at(&mut content, 0).ok()?;
        let (first, paths) = content.split_first_chunk::<WIDTH>()?;
        let last = line::decode(0, first).and_then(|[due, seen]| {
            Some(Last { due: parse_decimal(due)?, seen: seen.try_into().ok()? })
        });
        let mut state = 0;
        for path in paths.split(|byte| *byte == b'\n').take_while(|path| path.first() > Some(&b' '))
        {
            let stat = match path.starts_with(b"/") {
                true => Text::<SIZE>::of(path).and_then(|it| sys::stat(it.as_c_str()?).ok()),
                false => site.at_top(&[path]).and_then(sys::stat).ok(),
            };
            for number in stat.map_or([0; 3], |stat| stat.version) {
                state = hash(state, &number.to_le_bytes());
            }
        }
        Some(Self { file, last, now: fingerprint(state, b"") })
    }

    /// Whether nothing that is watched has changed since the last `heal`.
    pub fn is_current(&self) -> bool {
        self.last.is_some_and(|last| last.seen == self.now)
    }

    /// Whether `heal` is due within `ahead` seconds. A time that lies beyond the interval is due as
    /// well, since the clock may have been set back.
    pub fn is_due(&self, now: u64, ahead: u64) -> bool {
        !self.is_current()
            || self.last.is_some_and(|it| !(now + ahead + 1..=now + INTERVAL).contains(&it.due))
    }

    /// Elects this call to start `heal`, unless one is running. The lock lasts for as long as any
    /// process has the returned file open.
    pub fn claim(self, now: u64) -> Option<File> {
        self.file.try_lock(Lock::Exclusive).ok()?;
        // Written first, so that a `heal` which crashes is not started again by the next call.
        self.note(Last { due: now + INTERVAL, seen: self.now }).then_some(self.file)
    }

    /// Writes the first line, and returns whether that worked.
    pub fn note(&self, Last { due, seen }: Last) -> bool {
        let line = line::encode::<WIDTH>(0, &[decimal(due).as_bytes(), &seen]);
        line.is_some_and(|line| self.file.write_at(&line, 0).is_ok())
    }
}
