//! What a file must be before it goes live: a whole executable for this machine that answers VERSION.

use std::ffi::OsStr;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::Duration;
use std::{error, fmt};

use anyhow::{Error, Result, anyhow, bail, ensure};
use cni_shim_kernel::process::{OUTPUT_MAX, Output, Program, Unfinished};
use libc::{EAGAIN, EMFILE, ENFILE, ENOMEM, ETXTBSY, SIGKILL};
use serde_json::Value;

pub use crate::executable::{check_format, check_program};
use crate::netconf::Fields;
use crate::store::Build;
use crate::text::excerpt;

const TIMEOUT: Duration = Duration::from_secs(10);
/// A banner only helps to name a bundle, so it is not waited for as long.
const BANNER_TIMEOUT: Duration = Duration::from_secs(2);
/// The answer is kept in every manifest. Real ones have a hundred bytes.
const ANSWER_MAX: usize = 16 << 10;

/// A failure that a busy machine could have caused, and that so proves nothing about the program.
#[derive(Debug)]
pub struct Inconclusive(String);

impl fmt::Display for Inconclusive {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl error::Error for Inconclusive {}

/// The plugin's answer to VERSION. Errors are sentences about "it".
pub fn version(path: &Path) -> Result<Value> {
    check_format(path)?;
    // What libcni sends. Older plugins insist on the other variables.
    let env = [
        ("CNI_COMMAND", "VERSION"),
        ("CNI_CONTAINERID", ""),
        ("CNI_NETNS", "dummy"),
        ("CNI_IFNAME", "dummy"),
        ("CNI_PATH", "dummy"),
    ];
    let env = &env.map(|(name, value)| (OsStr::new(name), OsStr::new(value)));
    let stdin = br#"{"cniVersion":"1.1.0"}"#;
    let output = ask("VERSION", &Program { path, args: &[], env, stdin, timeout: TIMEOUT })?;
    let said = || format!("{:?}", excerpt(&printed(&output), 200));
    ensure!(
        output.status.success(),
        "it failed VERSION ({}), and printed {}",
        output.status,
        said()
    );
    ensure!(
        output.stdout.len() <= ANSWER_MAX,
        "its answer to VERSION is over {} KiB",
        ANSWER_MAX >> 10
    );

    let answer: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    let versions = answer.list("supportedVersions");
    if versions.is_empty() || !versions.iter().all(Value::is_string) {
        bail!("it did not answer VERSION as a CNI plugin does, but printed {}", said());
    }
    Ok(answer)
}

/// What a verified plugin prints when it is run by hand.
#[derive(Default)]
pub struct Banner {
    pub text: String,
    /// If not, the text may only tell of a passing fault, such as a lack of memory.
    pub has_succeeded: bool,
}

pub fn banner(path: &Path) -> Banner {
    let program = Program { path, args: &[], env: &[], stdin: b"", timeout: BANNER_TIMEOUT };
    let banner = |it: Output| Banner { text: printed(&it), has_succeeded: it.status.success() };
    program.run().map(banner).unwrap_or_default()
}

/// Why a build would refuse `config`, if it is one that can be asked beforehand. An error means
/// that it should have answered, and did not.
pub fn objection(path: &Path, build: &Build, config: &Value) -> Result<Option<String>> {
    const UNSUPPORTED_FIELD: u64 = 2;
    if !build.is_native() {
        return Ok(None);
    }
    let (flag, stdin) = ("--check-config", config.to_string());
    let output = ask(
        flag,
        &Program { path, args: &[flag], env: &[], stdin: stdin.as_bytes(), timeout: TIMEOUT },
    )?;
    let error: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    ensure!(
        output.status.success() || error["code"].is_u64(),
        "it failed {flag} ({})",
        output.status
    );
    let message = || excerpt(error.text("msg").unwrap_or_default(), 300);
    Ok((error["code"] == UNSUPPORTED_FIELD).then(message))
}

fn ask(question: &str, program: &Program) -> Result<Output> {
    let inconclusive = |reason: String| Err(Error::new(Inconclusive(reason)));
    match program.run() {
        // The kernel kills processes in this way when it is out of memory.
        Ok(output) if output.status.signal() == Some(SIGKILL) => {
            inconclusive(format!("it was killed during {question} ({})", output.status))
        }
        Ok(output) => Ok(output),
        Err(Unfinished::NotRun(error)) => match error.raw_os_error() {
            Some(EAGAIN | ENOMEM | EMFILE | ENFILE | ETXTBSY) => {
                inconclusive(format!("it could not be started: {error}"))
            }
            _ => Err(anyhow!("it cannot be executed: {error}")),
        },
        Err(Unfinished::TimedOut) => {
            let seconds = program.timeout.as_secs();
            inconclusive(format!("it hangs: no answer to {question} within {seconds} s"))
        }
        Err(Unfinished::Flooded) => {
            bail!("it floods its output: over {} MiB in answer to {question}", OUTPUT_MAX >> 20)
        }
    }
}

fn printed(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].join(&b'\n')).into_owned()
}
