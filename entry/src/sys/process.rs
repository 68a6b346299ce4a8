//! The arguments and environment exactly as the kernel laid them out, ready to be handed on.

use core::ffi::{CStr, c_char};

use super::Errno;

/// The most arguments that can be handed on behind a prefix. Runtimes pass one.
const ARGS_MAX: usize = 64;

#[derive(Clone, Copy)]
pub struct Process {
    path: &'static CStr,
    /// Both end in a null pointer, which the slices leave out.
    argv: &'static [*const c_char],
    envp: &'static [*const c_char],
}

impl Process {
    /// # Safety
    ///
    /// `argv` and `envp` are the null-terminated arrays of C strings that the process was started
    /// with, the kernel's auxiliary vector follows `envp`, and nothing ever changes them.
    pub unsafe fn new(argv: *const *const c_char, envp: *const *const c_char) -> Self {
        // SAFETY: the caller vouches for both arrays, and for what follows the second.
        unsafe {
            let (argv, envp) = (until_null(argv), until_null(envp));
            let path = super::executed_path(envp.as_ptr().add(envp.len() + 1).cast());
            Self { path: if path.is_null() { c"" } else { CStr::from_ptr(path) }, argv, envp }
        }
    }

    /// The path that was given to `execve`. Unlike `argv[0]` it is true, and it needs no `/proc`.
    pub fn path(&self) -> &'static CStr {
        self.path
    }

    pub fn args(&self) -> impl DoubleEndedIterator<Item = &'static [u8]> + use<> {
        strings(self.argv)
    }

    pub fn env(&self) -> impl DoubleEndedIterator<Item = &'static [u8]> + use<> {
        strings(self.envp)
    }

    /// The same process without its first `count` arguments.
    pub fn skip_args(self, count: usize) -> Self {
        Self { argv: &self.argv[count.min(self.argv.len())..], ..self }
    }

    /// Executes `path` with the same environment, and `prefix` before the same arguments.
    pub fn exec(&self, path: &CStr, prefix: &[&CStr]) -> Errno {
        if prefix.is_empty() {
            // SAFETY: both slices are followed by their null pointers, and hold C strings.
            return unsafe { super::execve(path, self.argv.as_ptr(), self.envp.as_ptr()) };
        }
        let mut argv = [core::ptr::null(); ARGS_MAX];
        if prefix.len() + self.argv.len() >= ARGS_MAX {
            return Errno::TOO_LONG;
        }
        let args = prefix.iter().map(|arg| arg.as_ptr()).chain(self.argv.iter().copied());
        argv.iter_mut().zip(args).for_each(|(slot, arg)| *slot = arg);
        // SAFETY: as above; the length check has left at least one null pointer at the end.
        unsafe { super::execve(path, argv.as_ptr(), self.envp.as_ptr()) }
    }

    /// Executes `path` with `args` alone, and no variable but this process's `PATH`.
    pub fn exec_with_path_only(&self, path: &CStr, args: &[&CStr]) -> Errno {
        let at = self.env().position(|variable| variable.starts_with(b"PATH="));
        let envp = [
            at.and_then(|at| self.envp.get(at)).map_or(core::ptr::null(), |it| *it),
            core::ptr::null(),
        ];
        let mut argv = [core::ptr::null(); ARGS_MAX];
        argv.iter_mut().take(ARGS_MAX - 1).zip(args).for_each(|(slot, arg)| *slot = arg.as_ptr());
        // SAFETY: both arrays hold C strings, and end in a null pointer.
        unsafe { super::execve(path, argv.as_ptr(), envp.as_ptr()) }
    }
}

/// # Safety
///
/// `array` ends in a null pointer, and lives unchanged for as long as the process.
unsafe fn until_null(array: *const *const c_char) -> &'static [*const c_char] {
    let mut len = 0;
    // SAFETY: no element past the null pointer is read.
    unsafe {
        while !array.add(len).read().is_null() {
            len += 1;
        }
        core::slice::from_raw_parts(array, len)
    }
}

fn strings(array: &'static [*const c_char]) -> impl DoubleEndedIterator<Item = &'static [u8]> {
    // SAFETY: only the arrays of a `Process` come here, and those hold C strings that never go.
    array.iter().map(|string| unsafe { CStr::from_ptr(*string) }.to_bytes())
}
