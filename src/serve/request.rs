//! A call's standard input, which is read only when something depends on it, and is then put back.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;

use cni_shim_entry::call::{Call, Verb};
use cni_shim_kernel::process::memory_file;

use crate::netconf::json::{self, Fields};

/// The most of a request that is parsed. A longer one is handed on whole, unread.
const PARSED_MAX: u64 = 16 << 20;

pub struct Request {
    /// Whether the caller is one that sends a configuration, and then closes the pipe.
    is_due: bool,
    /// What has been read: all of it, or one byte beyond the limit.
    head: Option<io::Result<Vec<u8>>>,
}

impl Request {
    pub fn new(call: &Call) -> Self {
        let is_due =
            call.verb() != Verb::None && call.command != b"VERSION" && !io::stdin().is_terminal();
        Self { is_due, head: None }
    }

    /// Takes the request from standard input. One beyond the limit is not read to its end.
    pub fn bytes(&mut self) -> io::Result<&[u8]> {
        match self
            .head
            .get_or_insert_with(|| if self.is_due { read_head() } else { Ok(Vec::new()) })
        {
            Ok(head) if head.len() as u64 <= PARSED_MAX => Ok(head),
            Ok(_) => {
                Err(io::Error::other(format!("it is over the limit of {} MiB", PARSED_MAX >> 20)))
            }
            Err(error) => Err(io::Error::new(error.kind(), error.to_string())),
        }
    }

    /// Its cniVersion, for a call that no build will serve.
    pub fn take_cni_version(&mut self) -> Option<String> {
        let members = serde_json::from_slice(self.bytes().ok()?).ok()?;
        let config = json::pick(&members, &["cniVersion"]).ok()?;
        // A configuration that gives no version is of the first.
        Some(config.text("cniVersion").unwrap_or("0.1.0").into())
    }

    /// Its bytes, or none if there are too many. The build can still read them all.
    pub fn peek(&mut self) -> &[u8] {
        self.cni_version();
        self.bytes().unwrap_or_default()
    }

    /// Its cniVersion. Standard input then is a file in memory, with all the bytes that it had.
    pub fn cni_version(&mut self) -> Option<String> {
        let is_in_place = self.head.is_some() || !self.is_due;
        let version = self.take_cni_version();
        if let (false, Some(Ok(head))) = (is_in_place, &self.head)
            && let Err(error) = stdin().and_then(|rest| replace_stdin(head.chain(rest)))
        {
            log::error!("cannot hand the configuration on: {error}");
        }
        version
    }
}

/// Gives the build `content` to read.
pub fn replace_stdin(content: impl Read) -> io::Result<()> {
    Ok(nix::unistd::dup2_stdin(memory_file(content)?)?)
}

fn read_head() -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    stdin()?.take(PARSED_MAX + 1).read_to_end(&mut head)?;
    Ok(head)
}

/// Unbuffered, so that no byte is read ahead and lost.
fn stdin() -> io::Result<File> {
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}
