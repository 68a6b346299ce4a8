//! What neither `std` nor `nix` offers of the operating system: a few system calls, `/proc`, threads.

use std::ffi::{CString, OsString, c_int};
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use nix::sys::signal::{SigHandler, Signal, signal};

/// Swaps two files in one step.
pub fn exchange(a: &Path, b: &Path) -> io::Result<()> {
    rename_with(a, b, libc::RENAME_EXCHANGE)
}

/// Renames, unless `to` exists.
pub fn rename_new(from: &Path, to: &Path) -> io::Result<()> {
    rename_with(from, to, libc::RENAME_NOREPLACE)
}

/// Fails with [`io::ErrorKind::Unsupported`] on a file system that lacks the flag.
fn rename_with(from: &Path, to: &Path, flags: libc::c_uint) -> io::Result<()> {
    let (from, to) = (c_path(from)?, c_path(to)?);
    let cwd = libc::AT_FDCWD;
    // SAFETY: both paths are C strings that outlive the call.
    match unsafe { libc::syscall(libc::SYS_renameat2, cwd, from.as_ptr(), cwd, to.as_ptr(), flags) }
    {
        0 => Ok(()),
        _ => Err(match io::Error::last_os_error() {
            error if error.kind() == io::ErrorKind::InvalidInput => {
                io::ErrorKind::Unsupported.into()
            }
            error => error,
        }),
    }
}

pub fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

/// The absolute `path`, free of links as far as it exists.
pub fn real_path(path: &Path) -> PathBuf {
    let real = |known: &Path| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?));
    path.ancestors().find_map(real).as_deref().unwrap_or(path).components().collect()
}

/// Opens a regular file to read. A FIFO or a device is refused, since it might never end.
pub fn open_regular(path: &Path) -> io::Result<File> {
    let check =
        |is_file: bool| is_file.then_some(()).ok_or(io::Error::other("it is not a regular file"));
    check(path.metadata()?.is_file())?;
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    check(file.metadata()?.is_file())?;
    Ok(file)
}

/// Whether any process, in any namespace, has the file open for writing.
///
/// The kernel refuses a read lease on such a file. Where leases are not to be had, the answer is no.
pub fn is_being_written(path: &Path) -> bool {
    const F_SETSIG: c_int = 10;
    let Ok(file) = open_regular(path) else { return false };
    // SAFETY: both commands take an integer, and the descriptor is open. A writer who comes before
    // the file is closed makes the kernel send a signal: SIGURG, which is ignored, and not SIGIO.
    let leased = unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG);
        libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK)
    };
    leased != 0 && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock
}

/// The time since the machine started, which no setting of the clock changes.
pub fn uptime() -> Duration {
    let text = fs::read_to_string("/proc/uptime").unwrap_or_default();
    let seconds = text.split(' ').next().and_then(|seconds| seconds.parse().ok());
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).unwrap_or(Duration::MAX)
}

/// Runs `work` on each item, in up to `threads` threads, and returns the results that it gives. If
/// a thread cannot be started, this one does its share.
pub fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    threads: usize,
    work: impl Fn(&T) -> Option<R> + Sync,
) -> Vec<R> {
    let share = |index| Vec::from_iter(items.iter().skip(index).step_by(threads).filter_map(&work));
    thread::scope(|scope| {
        let spawn = |index| thread::Builder::new().spawn_scoped(scope, move || share(index)).ok();
        let workers = Vec::from_iter((0..threads.min(items.len())).map(spawn));
        let results = workers.into_iter().enumerate();
        results
            .flat_map(|(index, worker)| {
                worker.and_then(|it| it.join().ok()).unwrap_or_else(|| share(index))
            })
            .collect()
    })
}

/// The ID and the directory in `/proc` of every process.
pub fn processes() -> impl Iterator<Item = (u32, PathBuf)> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
}

/// A path as `mountinfo` gives it. There a space, a tab, a newline or a backslash is written as `\`
/// and three octal digits.
pub fn mount_point(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte: u8, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

/// Gives `which` its default action. Returns whether it was ignored.
pub fn default_signal(which: Signal) -> bool {
    // SAFETY: no handler is installed, and this program never installs one that could be returned.
    let before = unsafe { signal(which, SigHandler::SigDfl) };
    matches!(before, Ok(SigHandler::SigIgn))
}

pub fn ignore_signal(which: Signal) {
    // SAFETY: as above.
    let _ = unsafe { signal(which, SigHandler::SigIgn) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_mount_point_with_a_space_and_a_backslash() {
        assert_eq!(mount_point(br"/mnt/my\040disk\134"), Path::new(r"/mnt/my disk\"));
    }
}
