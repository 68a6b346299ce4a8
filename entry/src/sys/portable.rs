//! The kernel through the standard library: for `cni-shim`, and for entries on the architectures
//! that have no tuned start.

use std::ffi::{CStr, OsStr, c_char, c_int, c_ulong};
use std::fs::{self, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::{Access, Errno, Lock, Stat};

impl From<io::Error> for Errno {
    fn from(error: io::Error) -> Self {
        error.raw_os_error().map_or(Self::INVALID, Self)
    }
}

impl From<Errno> for io::Error {
    fn from(errno: Errno) -> Self {
        Self::from_raw_os_error(errno.0)
    }
}

pub struct File(fs::File);

impl File {
    pub fn open(path: &CStr, access: Access) -> Result<Self, Errno> {
        Self::open_path(as_path(path), access)
    }

    pub fn open_path(path: &Path, access: Access) -> Result<Self, Errno> {
        let file = OpenOptions::new()
            .read(true)
            .write(access != Access::Read)
            .create(matches!(access, Access::Create | Access::Append))
            .append(access == Access::Append)
            .mode(0o600)
            .open(path)?;
        Ok(Self(file))
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize, Errno> {
        Ok(self.0.read_at(buffer, offset)?)
    }

    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<(), Errno> {
        Ok(self.0.write_all_at(bytes, offset)?)
    }

    pub fn stat(&self) -> Result<Stat, Errno> {
        Ok(decode(&self.0.metadata()?))
    }

    /// Sets the file's time to now, if that is allowed.
    pub fn touch(&self) {
        let _ = self.0.set_modified(SystemTime::now());
    }

    pub fn try_lock(&self, lock: Lock) -> Result<(), Errno> {
        let attempt = match lock {
            Lock::Shared => self.0.try_lock_shared(),
            Lock::Exclusive => self.0.try_lock(),
        };
        attempt.map_err(|error| match error {
            TryLockError::WouldBlock => Errno::BUSY,
            TryLockError::Error(error) => error.into(),
        })
    }
}

pub fn stat(path: &CStr) -> Result<Stat, Errno> {
    Ok(decode(&fs::metadata(as_path(path))?))
}

fn decode(metadata: &fs::Metadata) -> Stat {
    let modified = metadata.mtime().cast_unsigned();
    let version =
        [metadata.ino(), metadata.ctime().cast_unsigned(), metadata.ctime_nsec().cast_unsigned()];
    Stat { size: metadata.len(), modified, version, is_linked: metadata.nlink() > 0 }
}

/// As much of a link's target as fits in `buffer`.
pub fn read_link<'a>(path: &CStr, buffer: &'a mut [u8]) -> Result<&'a [u8], Errno> {
    let target = fs::read_link(as_path(path))?;
    let length = io::Read::read(&mut target.as_os_str().as_bytes(), buffer)?;
    Ok(&buffer[..length])
}

/// The Unix time in seconds.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

pub fn pause(milliseconds: u16) {
    std::thread::sleep(Duration::from_millis(milliseconds.into()));
}

/// Writes to standard output. There is nobody to tell if that fails.
pub fn print(bytes: &[u8]) {
    let _ = io::stdout().write_all(bytes).and_then(|()| io::stdout().flush());
}

pub fn as_path(path: &CStr) -> &Path {
    Path::new(OsStr::from_bytes(path.to_bytes()))
}

// SAFETY: these are the C library's declarations.
unsafe extern "C" {
    #[link_name = "execve"]
    fn c_execve(
        path: *const c_char,
        argv: *const *const c_char,
        envp: *const *const c_char,
    ) -> c_int;
    safe fn getauxval(key: c_ulong) -> c_ulong;
}

/// # Safety
///
/// `argv` and `envp` are null-terminated arrays of C strings.
pub(super) unsafe fn execve(
    path: &CStr,
    argv: *const *const c_char,
    envp: *const *const c_char,
) -> Errno {
    // SAFETY: the caller vouches for the arrays.
    unsafe { c_execve(path.as_ptr(), argv, envp) };
    io::Error::last_os_error().into()
}

/// # Safety
///
/// None is needed here, where libc has already found the auxiliary vector.
pub(super) unsafe fn executed_path(_auxv: *const [usize; 2]) -> *const c_char {
    const AT_EXECFN: c_ulong = 31;
    getauxval(AT_EXECFN) as *const c_char
}

/// What `child` is made of.
#[cfg(entry_program)]
pub(super) mod raw {
    use std::ffi::c_int;
    use std::os::fd::AsRawFd;

    use super::File;

    mod c {
        use std::ffi::c_int;

        // SAFETY: these are the C library's declarations.
        unsafe extern "C" {
            pub fn fork() -> c_int;
            pub fn waitpid(child: c_int, status: *mut c_int, options: c_int) -> c_int;
            pub fn dup2(from: c_int, to: c_int) -> c_int;
            pub fn close(descriptor: c_int) -> c_int;
            pub safe fn setsid() -> c_int;
            pub safe fn _exit(status: c_int) -> !;
        }
    }

    pub fn fork() -> Option<usize> {
        // SAFETY: an entry has one thread.
        unsafe { c::fork() }.try_into().ok()
    }

    pub fn wait(child: usize) {
        // SAFETY: the pointer may be null.
        unsafe { c::waitpid(child as c_int, std::ptr::null_mut(), 0) };
    }

    pub fn parent() -> u64 {
        std::os::unix::process::parent_id().into()
    }

    pub fn new_session() {
        c::setsid();
    }

    pub fn make_stdin(file: &File) {
        // SAFETY: nothing in a child reads the old standard input.
        unsafe { c::dup2(file.0.as_raw_fd(), 0) };
    }

    pub fn close_from(first: usize) {
        for descriptor in first as c_int..256 {
            // SAFETY: the child that calls this uses no `File` afterwards, and drops none.
            unsafe { c::close(descriptor) };
        }
    }

    pub fn exit(status: i32) -> ! {
        c::_exit(status)
    }
}

/// C's `main`, because Rust's would ignore SIGPIPE and reopen closed descriptors for the plugin.
#[cfg(entry_program)]
// SAFETY: the crate is `no_main`, so this is the only `main`.
#[unsafe(no_mangle)]
extern "C" fn main(_argc: c_int, argv: *const *const c_char, envp: *const *const c_char) -> c_int {
    // SAFETY: libc passes the kernel's own arrays, and the entry never sets a variable.
    crate::program::main(&unsafe { super::Process::new(argv, envp) })
}
