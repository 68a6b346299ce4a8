//! Errors in the form that the runtime reads.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

pub type Result<T> = std::result::Result<T, Error>;

/// An error code of the specification, or a delegate's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Code(pub u32);

impl Code {
    pub const VERSION: Self = Self(1);
    pub const UNSUPPORTED: Self = Self(2);
    pub const ENVIRONMENT: Self = Self(4);
    pub const IO: Self = Self(5);
    pub const DECODING: Self = Self(6);
    pub const CONFIG: Self = Self(7);
    pub const NETNS: Self = Self(8);
    pub const TRY_LATER: Self = Self(11);
    pub const UNAVAILABLE: Self = Self(50);
    /// What the reference plugins report for every failure of their own, a bad key included.
    pub const PLUGIN: Self = Self(999);
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Error {
    pub code: Code,
    #[serde(default)]
    pub msg: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub details: String,
}

impl Error {
    /// A plugin's own failure.
    pub fn new(msg: impl Into<String>) -> Self {
        Self::with_code(Code::PLUGIN, msg)
    }

    pub fn with_code(code: Code, msg: impl Into<String>) -> Self {
        Self { code, msg: msg.into(), details: String::new() }
    }

    /// The refusal of an option that the reference plugin has and this one lacks.
    pub fn unsupported(plugin: &str, option: &str) -> Self {
        Self::with_code(Code::UNSUPPORTED, format!("native {plugin} does not support {option}"))
            .details(format!("remove the option, or use upstream's {plugin} plugin"))
    }

    pub fn details(self, details: impl Into<String>) -> Self {
        Self { details: details.into(), ..self }
    }

    /// This error, once `undo` has been tried. If that failed too, the details say so.
    pub fn after(self, undo: std::result::Result<(), impl Into<Self>>) -> Self {
        undo.err().into_iter().map(Into::into).fold(self, Self::and)
    }

    fn and(self, other: Self) -> Self {
        let separator = if self.details.is_empty() { "" } else { "; " };
        let details = format!("{}{separator}also: {other}", self.details);
        self.details(details)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.details.as_str() {
            "" => write!(f, "{}", self.msg),
            details => write!(f, "{}; {details}", self.msg),
        }
    }
}

impl std::error::Error for Error {}

impl From<cni_shim_kernel::Error> for Error {
    fn from(error: cni_shim_kernel::Error) -> Self {
        Self::new(error.msg).details(error.details)
    }
}

/// Turns a system error into a plugin's failure: "cannot {action}: {cause}".
pub trait Context<T> {
    fn cannot(self, action: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn cannot(self, action: impl fmt::Display) -> Result<T> {
        Ok(cni_shim_kernel::Context::cannot(self, action)?)
    }
}

/// Takes every step of a teardown, whichever fail. The first error carries the others' text.
pub fn finish_all<E: Into<Error>>(
    steps: impl IntoIterator<Item = std::result::Result<(), E>>,
) -> Result<()> {
    let errors = steps.into_iter().filter_map(|step| step.err().map(E::into));
    errors.reduce(Error::and).map_or(Ok(()), Err)
}
