//! Keeps costly answers from one command to the next, for a node that runs `doctor` and `heal` all
//! day. They are files in [`RUN_DIR`]. Where that does not exist, nothing is kept.

use std::path::Path;
use std::{fs, io};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

/// Holds what commands share until the next boot. Only `heal` and `idle` make it.
pub const RUN_DIR: &str = "/run/cni-shim";

/// One question, and the place for its answer.
pub struct Memo {
    /// The file's name. It holds the answer to one question, the latest.
    pub name: String,
    /// All that the answer depends on.
    pub question: String,
}

impl Memo {
    pub fn recall<T: DeserializeOwned>(&self) -> Option<T> {
        let bytes = fs::read(Path::new(RUN_DIR).join(&self.name)).ok()?;
        let (question, answer): (String, T) = serde_json::from_slice(&bytes).ok()?;
        (question == self.question).then_some(answer)
    }

    /// A failure costs only time. Only root can read the file, since an answer may hold a secret.
    pub fn keep(&self, answer: &impl Serialize) {
        let write = || -> io::Result<()> {
            let file = NamedTempFile::new_in(RUN_DIR)?;
            fs::write(&file, serde_json::to_vec(&(&self.question, answer))?)?;
            file.persist(Path::new(RUN_DIR).join(&self.name))?;
            Ok(())
        };
        let _ = write();
    }
}
