//! The answer of a check: yes, no, or that it could not tell and why.

use std::fmt;

/// What a look at the node found. It has no default, so whoever wants the value must also say what
/// happens when there is none.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub enum Answer<T = bool> {
    Known(T),
    Unknown(Doubt),
}

/// Why something could not be told, with the remedy if there is one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Doubt(pub String);

/// Something that was not checked. `doctor` and `heal` print each one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gap {
    /// Such as "the rules of pods".
    pub subject: String,
    pub doubt: Doubt,
    /// The operator can close it. Otherwise it is beyond what cni-shim can ever check.
    pub has_remedy: bool,
}

impl<T> Answer<T> {
    pub fn unknown(why: impl Into<String>) -> Self {
        Self::Unknown(Doubt(why.into()))
    }

    /// The value, for work that stops if it is not known.
    pub fn required(&self) -> Result<&T, Doubt> {
        match self {
            Self::Known(value) => Ok(value),
            Self::Unknown(doubt) => Err(doubt.clone()),
        }
    }

    pub fn gap(&self, subject: &str) -> Option<Gap> {
        self.required().err().map(|Doubt(why)| Gap::new(subject, why))
    }
}

impl Gap {
    pub fn new(subject: impl Into<String>, why: impl Into<String>) -> Self {
        Self { subject: subject.into(), doubt: Doubt(why.into()), has_remedy: true }
    }

    pub fn without_remedy(self) -> Self {
        Self { has_remedy: false, ..self }
    }
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Doubt {}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.subject, self.doubt)
    }
}
