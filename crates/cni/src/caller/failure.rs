//! The ways in which a call of a plugin fails.

use std::process::ExitStatus;
use std::{fmt, io};

use cni_shim_kernel::process::Output;
use serde_json::Value;

use super::Command;
use crate::{Error, json};

/// How many characters of a crashed plugin's output are kept. A panic gives its reason first.
const EXCERPT_LEN: usize = 400;

#[derive(Debug)]
pub struct Failure {
    /// The plugin's `type`.
    pub plugin: String,
    /// Its position in the list, from 0.
    pub index: usize,
    pub command: Command,
    pub cause: Cause,
}

#[derive(Debug)]
pub enum Cause {
    /// The plugin answered with an error of the protocol.
    Said(Error),
    /// It failed with no such answer. `stderr` is the start of what it printed.
    Crashed {
        status: ExitStatus,
        stderr: String,
    },
    /// It is missing, or the system could not start it.
    NotRun(io::Error),
    TimedOut,
    /// It printed too much, or it succeeded and printed no valid result.
    BadOutput(String),
}

impl Cause {
    pub(super) fn of_failed(output: &Output) -> Self {
        let answer = serde_json::from_slice::<Value>(&output.stdout).ok();
        if let Some(error) = answer.and_then(|answer| json::decode(&answer).ok()) {
            return Self::Said(error);
        }
        let printed = if output.stderr.is_empty() { &output.stdout } else { &output.stderr };
        let stderr = String::from_utf8_lossy(printed).trim().chars().take(EXCERPT_LEN).collect();
        Self::Crashed { status: output.status, stderr }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Said(error) => write!(f, "{error}"),
            Self::Crashed { status, stderr } if stderr.is_empty() => {
                write!(f, "it ended with {status}, and gave no reason")
            }
            Self::Crashed { status, stderr } => write!(f, "it ended with {status}: {stderr:?}"),
            Self::NotRun(cause) => write!(f, "it could not be run: {cause}"),
            Self::TimedOut => write!(f, "it did not answer in time, and was killed"),
            Self::BadOutput(fault) => write!(f, "its output cannot be used: {fault}"),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} failed: {}", self.command, self.plugin, self.cause)
    }
}

impl std::error::Error for Failure {}
