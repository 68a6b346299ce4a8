//! Runs a program that is not trusted to end, or to stop printing.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, c_char};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{self, Path};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::prctl;
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

/// The most bytes that a program may print to each of its two outputs.
pub const OUTPUT_MAX: usize = 1 << 20;
/// Where a program finds others, unless it is given a `PATH`.
pub const STANDARD_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Program<'a> {
    pub path: &'a Path,
    pub args: &'a [&'a str],
    /// Added to a standard `PATH`; the last value of a name counts. Nothing is inherited.
    pub env: &'a [(&'a OsStr, &'a OsStr)],
    pub stdin: &'a [u8],
    pub timeout: Duration,
}

#[derive(Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

/// Why a program did not run to its end.
#[derive(Debug)]
pub enum Unfinished {
    /// The system could not start or watch it. The error number tells a bad file (`ENOEXEC`) from
    /// a busy machine (`EAGAIN`).
    NotRun(io::Error),
    TimedOut,
    /// It printed more than [`OUTPUT_MAX`].
    Flooded,
}

impl From<io::Error> for Unfinished {
    fn from(cause: io::Error) -> Self {
        Self::NotRun(cause)
    }
}

impl Program<'_> {
    /// Nothing that the program started in its process group outlives this call.
    pub fn run(&self) -> Result<Output, Unfinished> {
        self.run_while(&|| true)
    }

    /// The same, but the program's time is also up once `may_go_on` says no. It is asked every few
    /// milliseconds.
    pub fn run_while(&self, may_go_on: &dyn Fn() -> bool) -> Result<Output, Unfinished> {
        let mut child = self.spawn()?;
        let pid = Pid::from_raw(child.id().cast_signed());
        let mut streams = [Stream::new(child.stdout.take()), Stream::new(child.stderr.take())];
        let collected = self.collect(pid, &mut streams, may_go_on);
        // The child has not been reaped, so its number cannot have gone to another group.
        let _ = killpg(pid, Signal::SIGKILL);
        let _ = child.kill();
        let status = child.wait()?;
        collected?;
        let [stdout, stderr] = streams.map(|stream| stream.bytes);
        Ok(Output { status, stdout, stderr })
    }

    fn spawn(&self) -> io::Result<Child> {
        let path = path::absolute(self.path)?;
        let args = self.args.iter().map(|arg| arg.as_bytes());
        let args = CStrings::new([path.as_os_str().as_bytes()].into_iter().chain(args))?;
        let mut env = BTreeMap::from([(OsStr::new("PATH"), OsStr::new(STANDARD_PATH))]);
        env.extend(self.env.iter().copied());
        let pairs = env.iter().map(|(name, value)| [name.as_bytes(), value.as_bytes()].join(&b'='));
        let env = CStrings::new(pairs)?;

        // Unlike a pipe, a file cannot block this process if the program never reads it.
        let stdin = memory_file(self.stdin)?;

        let mut command = Command::new(&path);
        command.current_dir("/").process_group(0);
        command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
        // `Command` would use `execvp`, which gives a file that the kernel refuses to `sh`. A
        // container runtime does not, so neither may this.
        let exec = move || {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            // SAFETY: both arrays end in null, and `args` starts with the path.
            unsafe { libc::execve(*args.as_ptr(), args.as_ptr(), env.as_ptr()) };
            Err(io::Error::last_os_error())
        };
        // SAFETY: the forked child makes two system calls, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(exec) }.spawn()
    }

    /// Reads until the child has exited. A process that it left behind may keep the pipes open.
    fn collect(
        &self,
        pid: Pid,
        streams: &mut [Stream; 2],
        may_go_on: &dyn Fn() -> bool,
    ) -> Result<(), Unfinished> {
        let start = Instant::now();
        loop {
            let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
            let has_exited = waitid(Id::Pid(pid), flags) != Ok(WaitStatus::StillAlive);
            if !read_some(streams, if has_exited { 0 } else { 3 })? && has_exited {
                return Ok(());
            }
            if streams.iter().any(|stream| stream.bytes.len() > OUTPUT_MAX) {
                return Err(Unfinished::Flooded);
            }
            if !has_exited && (start.elapsed() >= self.timeout || !may_go_on()) {
                return Err(Unfinished::TimedOut);
            }
        }
    }
}

/// A file in memory with all that `content` gives, positioned at its start.
pub fn memory_file(mut content: impl Read) -> io::Result<File> {
    let mut file = File::from(memfd_create(c"cni-request", MFdFlags::MFD_CLOEXEC)?);
    io::copy(&mut content, &mut file)?;
    file.rewind()?;
    Ok(file)
}

/// Strings as `execve` takes them, prepared before the fork.
struct CStrings {
    _strings: Vec<CString>,
    /// The address of each string, and then null. Unlike pointers, numbers are `Send`.
    addresses: Vec<usize>,
}

impl CStrings {
    fn new(texts: impl Iterator<Item = impl Into<Vec<u8>>>) -> io::Result<Self> {
        let strings = texts.map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let pointers = strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]);
        let addresses = pointers.map(|pointer| pointer.expose_provenance()).collect();
        Ok(Self { _strings: strings, addresses })
    }

    fn as_ptr(&self) -> *const *const c_char {
        self.addresses.as_ptr().cast()
    }
}

/// One of the child's outputs. The pipe is dropped at its end.
struct Stream {
    pipe: Option<File>,
    bytes: Vec<u8>,
}

impl Stream {
    fn new(pipe: Option<impl Into<OwnedFd>>) -> Self {
        Self { pipe: pipe.map(|pipe| File::from(pipe.into())), bytes: Vec::new() }
    }
}

/// Waits up to `milliseconds` for output, and returns whether there was any.
fn read_some(streams: &mut [Stream; 2], milliseconds: u8) -> io::Result<bool> {
    let pipes = streams.iter().filter_map(|stream| stream.pipe.as_ref());
    let mut fds: Vec<_> = pipes.map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLIN)).collect();
    if fds.is_empty() {
        // A process closes its files a moment before it can be waited for.
        thread::sleep(Duration::from_micros(200));
        return Ok(false);
    }
    match poll(&mut fds, milliseconds) {
        // A signal cut the wait short, so the caller must look again.
        Err(Errno::EINTR) => return Ok(true),
        polled => polled?,
    };
    let ready: Vec<_> = fds.iter().map(|fd| fd.any().unwrap_or(true)).collect();

    let open = streams.iter_mut().filter(|stream| stream.pipe.is_some());
    for (stream, _) in open.zip(&ready).filter(|(_, is_ready)| **is_ready) {
        let mut buffer = [0; 16 << 10];
        match stream.pipe.as_mut().map_or(Ok(0), |pipe| pipe.read(&mut buffer))? {
            0 => stream.pipe = None,
            length => stream.bytes.extend_from_slice(&buffer[..length]),
        }
    }
    Ok(ready.contains(&true))
}
