//! The kernel without libc, on x86_64 and aarch64.

use core::arch::asm;
use core::ffi::{CStr, c_char};

use super::{Access, Errno, Lock, Stat};

/// A system call, by its numbers on x86_64 and on aarch64.
#[derive(Clone, Copy)]
struct Syscall(usize, usize);

const CLOCK_GETTIME: Syscall = Syscall(228, 113);
const CLONE: Syscall = Syscall(56, 220);
const CLOSE: Syscall = Syscall(3, 57);
const CLOSE_RANGE: Syscall = Syscall(436, 436);
const DUP3: Syscall = Syscall(292, 24);
const EXECVE: Syscall = Syscall(59, 221);
const EXIT_GROUP: Syscall = Syscall(231, 94);
const FLOCK: Syscall = Syscall(73, 32);
const FSTAT: Syscall = Syscall(5, 80);
const GETPPID: Syscall = Syscall(110, 173);
const NANOSLEEP: Syscall = Syscall(35, 101);
const NEWFSTATAT: Syscall = Syscall(262, 79);
const OPENAT: Syscall = Syscall(257, 56);
const PREAD64: Syscall = Syscall(17, 67);
const PWRITE64: Syscall = Syscall(18, 68);
const READLINKAT: Syscall = Syscall(267, 78);
const SETSID: Syscall = Syscall(112, 157);
const UTIMENSAT: Syscall = Syscall(280, 88);
const WAIT4: Syscall = Syscall(61, 260);
const WRITE: Syscall = Syscall(1, 64);

const AT_FDCWD: usize = -100isize as usize;

impl Syscall {
    /// # Safety
    ///
    /// Each argument that this call takes for a pointer is valid for what the call does with it.
    #[inline(always)]
    unsafe fn make(self, [a, b, c, d]: [usize; 4]) -> Result<usize, Errno> {
        let result: isize;
        // SAFETY: this is the kernel's calling convention, and the caller vouches for the memory.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            asm!("syscall", inlateout("rax") self.0 => result, in("rdi") a, in("rsi") b,
                in("rdx") c, in("r10") d, lateout("rcx") _, lateout("r11") _, options(nostack));
        }
        // SAFETY: likewise.
        #[cfg(target_arch = "aarch64")]
        unsafe {
            asm!("svc 0", in("x8") self.1, inlateout("x0") a => result, in("x1") b, in("x2") c,
                in("x3") d, options(nostack));
        }
        usize::try_from(result).map_err(|_| Errno(-result as i32))
    }
}

/// `struct stat`. Its size, and the place of the link count, differ between the architectures.
#[derive(Default)]
struct RawStat([u64; 18]);

impl RawStat {
    fn decode(&self) -> Stat {
        let links = if cfg!(target_arch = "x86_64") { self.0[2] } else { self.0[2] >> 32 };
        Stat {
            size: self.0[6],
            modified: self.0[11],
            version: [self.0[1], self.0[13], self.0[14]],
            is_linked: links > 0,
        }
    }
}

pub struct File(usize);

impl File {
    pub fn open(path: &CStr, access: Access) -> Result<Self, Errno> {
        const O_RDWR: usize = 0o2;
        const O_CREAT: usize = 0o100;
        const O_APPEND: usize = 0o2000;
        const O_CLOEXEC: usize = 0o2000000;
        let flags = match access {
            Access::Read => O_CLOEXEC,
            Access::Update => O_CLOEXEC | O_RDWR,
            Access::Create => O_CLOEXEC | O_RDWR | O_CREAT,
            Access::Append => O_CLOEXEC | O_RDWR | O_CREAT | O_APPEND,
        };
        // SAFETY: the path is a C string.
        unsafe { OPENAT.make([AT_FDCWD, path.as_ptr() as usize, flags, 0o600]) }.map(Self)
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize, Errno> {
        let args = [self.0, buffer.as_mut_ptr() as usize, buffer.len(), offset as usize];
        // SAFETY: the kernel writes no more than the buffer's length.
        unsafe { PREAD64.make(args) }
    }

    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<(), Errno> {
        const ENOSPC: Errno = Errno(28);
        let args = [self.0, bytes.as_ptr() as usize, bytes.len(), offset as usize];
        // SAFETY: the kernel reads no more than the slice's length.
        let written = unsafe { PWRITE64.make(args) }?;
        if written == bytes.len() { Ok(()) } else { Err(ENOSPC) }
    }

    pub fn stat(&self) -> Result<Stat, Errno> {
        let mut stat = RawStat::default();
        // SAFETY: the buffer is as large as the larger `struct stat`.
        unsafe { FSTAT.make([self.0, stat.0.as_mut_ptr() as usize, 0, 0]) }?;
        Ok(stat.decode())
    }

    /// Sets the file's times to now, if that is allowed.
    pub fn touch(&self) {
        // SAFETY: both pointers may be null: the descriptor is the file, and the time is now.
        let _ = unsafe { UTIMENSAT.make([self.0, 0, 0, 0]) };
    }

    pub fn try_lock(&self, lock: Lock) -> Result<(), Errno> {
        const LOCK_SH: usize = 1;
        const LOCK_EX: usize = 2;
        const LOCK_NB: usize = 4;
        let operation = if lock == Lock::Shared { LOCK_SH } else { LOCK_EX };
        // SAFETY: no pointers.
        unsafe { FLOCK.make([self.0, operation | LOCK_NB, 0, 0]) }.map(drop)
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: no pointers, and the descriptor is this value's own.
        let _ = unsafe { CLOSE.make([self.0, 0, 0, 0]) };
    }
}

pub fn stat(path: &CStr) -> Result<Stat, Errno> {
    let mut stat = RawStat::default();
    let args = [AT_FDCWD, path.as_ptr() as usize, stat.0.as_mut_ptr() as usize, 0];
    // SAFETY: the path is a C string, and the buffer is as large as the larger `struct stat`.
    unsafe { NEWFSTATAT.make(args) }?;
    Ok(stat.decode())
}

/// As much of a link's target as fits in `buffer`.
pub fn read_link<'a>(path: &CStr, buffer: &'a mut [u8]) -> Result<&'a [u8], Errno> {
    let args = [AT_FDCWD, path.as_ptr() as usize, buffer.as_mut_ptr() as usize, buffer.len()];
    // SAFETY: the path is a C string, and the kernel writes no more than the buffer's length.
    let length = unsafe { READLINKAT.make(args) }?;
    buffer.get(..length).ok_or(Errno::INVALID)
}

/// The Unix time in seconds.
pub fn now() -> u64 {
    const CLOCK_REALTIME: usize = 0;
    let mut time = [0u64; 2];
    // SAFETY: the array has the layout of `struct timespec`.
    let _ = unsafe { CLOCK_GETTIME.make([CLOCK_REALTIME, time.as_mut_ptr() as usize, 0, 0]) };
    time[0]
}

pub fn pause(milliseconds: u16) {
    let milliseconds = u64::from(milliseconds);
    let time = [milliseconds / 1000, milliseconds % 1000 * 1_000_000];
    // SAFETY: the array has the layout of `struct timespec`, and the second pointer may be null.
    let _ = unsafe { NANOSLEEP.make([time.as_ptr() as usize, 0, 0, 0]) };
}

/// Writes to standard output. There is nobody to tell if that fails.
pub fn print(bytes: &[u8]) {
    // SAFETY: the kernel reads no more than the slice's length.
    let _ = unsafe { WRITE.make([1, bytes.as_ptr() as usize, bytes.len(), 0]) };
}

/// What `child` is made of.
pub(super) mod raw {
    pub(in crate::sys) use super::exit;
    use super::{CLONE, CLOSE, CLOSE_RANGE, DUP3, Errno, File, GETPPID, SETSID, WAIT4};

    /// Unlike libc's, the child sends no signal at its end, which the plugin could inherit.
    pub fn fork() -> Option<usize> {
        const EINVAL: Errno = Errno(22);
        const SIGCHLD: usize = 17;
        // SAFETY: with no flags but the signal, and no stack, the child gets a copy of all memory,
        // and no argument is a pointer that is used.
        let clone = |signal| unsafe { CLONE.make([signal, 0, 0, 0]) };
        match clone(0) {
            // qemu-user, which runs Arm programs on other machines, insists on the signal.
            Err(EINVAL) if cfg!(target_arch = "aarch64") => clone(SIGCHLD).ok(),
            child => child.ok(),
        }
    }

    pub fn wait(child: usize) {
        const OF_ANY_KIND: usize = 0x4000_0000;
        const EINTR: Errno = Errno(4);
        // SAFETY: both pointers may be null.
        while unsafe { WAIT4.make([child, 0, OF_ANY_KIND, 0]) } == Err(EINTR) {}
    }

    pub fn parent() -> u64 {
        // SAFETY: no pointers.
        unsafe { GETPPID.make([0; 4]) }.unwrap_or(0) as u64
    }

    pub fn new_session() {
        // SAFETY: no pointers.
        let _ = unsafe { SETSID.make([0; 4]) };
    }

    pub fn make_stdin(file: &File) {
        // SAFETY: no pointers, and nothing in a child reads the old standard input.
        let _ = unsafe { DUP3.make([file.0, 0, 0, 0]) };
    }

    /// The child that calls this uses no `File` afterwards.
    pub fn close_from(first: usize) {
        // SAFETY: no pointers.
        if unsafe { CLOSE_RANGE.make([first, u32::MAX as usize, 0, 0]) }.is_err() {
            // Linux before 5.9.
            for descriptor in first..256 {
                // SAFETY: no pointers.
                let _ = unsafe { CLOSE.make([descriptor, 0, 0, 0]) };
            }
        }
    }
}

pub(super) fn exit(status: i32) -> ! {
    loop {
        // SAFETY: no pointers.
        let _ = unsafe { EXIT_GROUP.make([status as usize, 0, 0, 0]) };
    }
}

/// # Safety
///
/// `argv` and `envp` are null-terminated arrays of C strings.
pub(super) unsafe fn execve(
    path: &CStr,
    argv: *const *const c_char,
    envp: *const *const c_char,
) -> Errno {
    // SAFETY: the path is a C string, and the caller vouches for the arrays.
    let outcome = unsafe { EXECVE.make([path.as_ptr() as usize, argv as usize, envp as usize, 0]) };
    outcome.err().unwrap_or(Errno::INVALID)
}

/// # Safety
///
/// `auxv` is the auxiliary vector: pairs of a key and a value, up to the key 0.
pub(super) unsafe fn executed_path(mut auxv: *const [usize; 2]) -> *const c_char {
    const AT_EXECFN: usize = 31;
    // SAFETY: nothing past the last pair is read.
    unsafe {
        loop {
            match auxv.read() {
                [0, _] => return core::ptr::null(),
                [AT_EXECFN, path] => return path as *const c_char,
                _ => auxv = auxv.add(1),
            }
        }
    }
}
