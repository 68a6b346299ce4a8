//! Errors that say what could not be done, and why.

use std::{fmt, io};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub struct Error {
    pub msg: String,
    /// What to do about it. It may be empty.
    pub details: String,
}

impl Error {
    pub fn new(msg: impl Into<String>) -> Self {
        Self { msg: msg.into(), details: String::new() }
    }

    pub fn details(self, details: impl Into<String>) -> Self {
        Self { details: details.into(), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.details.is_empty() { "" } else { "; " };
        write!(f, "{}{separator}{}", self.msg, self.details)
    }
}

impl std::error::Error for Error {}

/// Turns a system error into "cannot {action}: {cause}".
pub trait Context<T> {
    fn cannot(self, action: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn cannot(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| failure(&action, &cause.into()))
    }
}

fn failure(action: &dyn fmt::Display, cause: &io::Error) -> Error {
    // containerd takes the usual wording of ENOENT for a successful DEL.
    let cause = cause.to_string().replace("No such file or directory", "it does not exist");
    Error::new(format!("cannot {action}: {cause}"))
}
