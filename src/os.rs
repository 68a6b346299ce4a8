//! What neither `std` nor `nix` offers of the operating system: a few system calls, `/proc`, threads.

use std::collections::BTreeMap;
use std::ffi::{CString, c_int};
use std::fs::{self, File};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{io, thread};

use nix::sys::signal::{SigHandler, Signal, signal};
use procfs_core::{FromRead, Uptime};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::thread::{CapabilitySet, capabilities};

/// Swaps two files in one step.
pub fn exchange(a: &Path, b: &Path) -> io::Result<()> {
    rename_with(a, b, RenameFlags::EXCHANGE)
}

/// Renames, unless `to` exists.
pub fn rename_new(from: &Path, to: &Path) -> io::Result<()> {
    rename_with(from, to, RenameFlags::NOREPLACE)
}

/// Fails with [`io::ErrorKind::Unsupported`] on a file system that lacks the flag.
fn rename_with(from: &Path, to: &Path, flags: RenameFlags) -> io::Result<()> {
    renameat_with(CWD, from, CWD, to, flags).map_err(|errno| match errno {
        rustix::io::Errno::INVAL => io::ErrorKind::Unsupported.into(),
        errno => errno.into(),
    })
}

pub fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

/// The absolute `path`, free of links as far as it exists.
pub fn real_path(path: &Path) -> PathBuf {
    let real = |known: &Path| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?));
    path.ancestors().find_map(real).as_deref().unwrap_or(path).components().collect()
}

/// Whether two paths are equal or lead to one file.
pub fn same_file(a: &Path, b: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|meta| (meta.dev(), meta.ino()));
    a == b || identity(a).is_some_and(|a| Some(a) == identity(b))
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

pub fn has_capabilities(needed: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|own| own.effective.contains(needed))
}

/// The time since the machine started, which no setting of the clock changes.
pub fn uptime() -> Duration {
    Uptime::from_file("/proc/uptime").map_or(Duration::MAX, |it| it.uptime_duration())
}

/// For how long a process has run, given its start as `/proc` has it. That counts in hundredths of a
/// second on every architecture that Kubernetes runs on.
pub fn age_of_process(started: u64) -> Duration {
    uptime().saturating_sub(Duration::from_millis(started.saturating_mul(10)))
}

/// Runs `work` on each item, in up to `threads` threads, and returns the results that it gives, in
/// the order of the items. This thread is one of them, so none need be started.
pub fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    threads: usize,
    work: impl Fn(&T) -> Option<R> + Sync,
) -> Vec<R> {
    let (queue, results) = (Mutex::new(items.iter().enumerate()), Mutex::new(BTreeMap::new()));
    let serve = || {
        while let Some((index, item)) = queue.lock().ok().and_then(|mut queue| queue.next()) {
            let result = work(item).map(|result| (index, result));
            results.lock().unwrap_or_else(PoisonError::into_inner).extend(result);
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads.min(items.len()) {
            let _ = thread::Builder::new().spawn_scoped(scope, serve);
        }
        serve();
    });
    results.into_inner().unwrap_or_else(PoisonError::into_inner).into_values().collect()
}

/// The ID and the directory in `/proc` of every process.
pub fn processes() -> impl Iterator<Item = (u32, PathBuf)> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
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

/// A file of the store must not become standard output because that was closed.
pub fn open_standard_descriptors() {
    while let Ok(null) = File::options().read(true).write(true).open("/dev/null")
        && null.as_raw_fd() <= 2
    {
        let _ = null.into_raw_fd();
    }
}
