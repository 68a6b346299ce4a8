//! Running programs, and waiting for them.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use serde_json::Value;
use tempfile::NamedTempFile;

/// Generous, because it only matters when a test is about to fail.
const PATIENCE: Duration = Duration::from_secs(120);

/// What a finished program did.
#[derive(Clone)]
pub struct Output {
    pub command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn success(&self) -> bool {
        self.status.success()
    }

    /// Asserts that the program succeeded.
    #[track_caller]
    pub fn ok(self) -> Self {
        assert!(self.success(), "{self:?}");
        self
    }

    /// Asserts that the program failed, and said `text` on either stream.
    #[track_caller]
    pub fn fails_with(self, text: &str) -> Self {
        assert!(!self.success() && self.says(text), "expected a failure with {text:?}: {self:?}");
        self
    }

    pub fn says(&self, text: &str) -> bool {
        self.stdout.contains(text) || self.stderr.contains(text)
    }

    /// Standard output as JSON: a result or a CNI error, and `null` if there is none.
    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_str(&self.stdout) {
            Ok(value) => value,
            Err(_) if self.stdout.trim().is_empty() => Value::Null,
            Err(error) => panic!("{error}: {self:?}"),
        }
    }
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}\n{}{}", self.command, self.status, self.stdout, self.stderr)
    }
}

/// Runs a [`Command`] to its end.
pub trait Run {
    fn run_with(&mut self, stdin: impl AsRef<[u8]>) -> Output;

    fn run(&mut self) -> Output {
        self.run_with("")
    }
}

impl Run for Command {
    /// A program that cannot be started has status 127, as in a shell.
    fn run_with(&mut self, stdin: impl AsRef<[u8]>) -> Output {
        let command = format!("{self:?}");
        self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = match self.spawn() {
            Ok(child) => child,
            Err(error) => {
                let (status, stderr) = (ExitStatus::from_raw(127 << 8), error.to_string());
                return Output { command, status, stdout: String::new(), stderr };
            }
        };
        let (pipe, input) = (child.stdin.take().unwrap(), stdin.as_ref());
        let output = thread::scope(|scope| {
            // A program need not read its input, so a failed write is no error.
            let feed = move || drop({ pipe }.write_all(input));
            if input.len() <= nix::libc::PIPE_BUF {
                feed();
            } else {
                scope.spawn(feed);
            }
            child.wait_with_output().unwrap()
        });
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
        Output { command, status: output.status, stdout, stderr }
    }
}

/// Runs a shell script that must succeed, and returns its standard output, trimmed.
#[track_caller]
pub fn sh(script: impl AsRef<str>) -> String {
    try_sh(script).ok().stdout.trim().to_owned()
}

pub fn try_sh(script: impl AsRef<str>) -> Output {
    Command::new("sh").args(["-ec", script.as_ref()]).run()
}

/// Polls until `ready` holds.
#[track_caller]
pub fn wait_for(what: &str, mut ready: impl FnMut() -> bool) {
    let start = Instant::now();
    while !ready() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep((start.elapsed() / 10).max(Duration::from_millis(5)));
    }
}

/// A background process. It is killed when dropped, and shows the end of its log if a test fails.
pub struct Daemon {
    name: String,
    child: Child,
    log: NamedTempFile,
}

impl Daemon {
    pub fn start(command: &mut Command) -> Self {
        let name = command.get_program().display().to_string();
        let log = NamedTempFile::new().unwrap();
        let stream = || log.as_file().try_clone().unwrap();
        let child = command.stdin(Stdio::null()).stdout(stream()).stderr(stream()).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        Self { name, child, log }
    }

    /// Polls until `ready` holds, and fails at once if the process ends.
    #[track_caller]
    pub fn wait_until(&mut self, mut ready: impl FnMut() -> bool) {
        wait_for(&self.name.clone(), || {
            assert!(self.is_running(), "{} ended", self.name);
            ready()
        });
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap_or_default()).into_owned()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- {}\n{}", self.name, lines[lines.len().saturating_sub(10)..].join("\n"));
        }
    }
}
