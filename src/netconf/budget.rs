//! Limits on the memory that configurations may take, however few bytes their files have.

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;

/// A configuration that cni-shim cannot judge. The runtime may well accept it.
#[derive(Debug)]
pub struct Unchecked(pub String);

impl fmt::Display for Unchecked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unchecked {}

/// Memory that may still be used. A clone draws on the same budget.
#[derive(Clone)]
pub struct Budget {
    mebibytes: usize,
    used: Rc<Cell<usize>>,
}

impl Budget {
    /// For one network, or all of a directory: about 10,000 JSON objects. A real one has a dozen.
    pub fn of_network() -> Self {
        Self::new(8)
    }

    /// For the networks in a file of definitions: about 5,000 real ones.
    pub fn of_definitions() -> Self {
        Self::new(16)
    }

    /// For such a file itself, or for what the plugins of its networks get.
    pub fn of_many() -> Self {
        Self::new(32)
    }

    fn new(mebibytes: usize) -> Self {
        Self { mebibytes, used: Rc::default() }
    }

    pub fn spend(&self, bytes: usize) -> Result<(), Unchecked> {
        let used = self.used.get().saturating_add(bytes);
        if used > self.mebibytes << 20 {
            let limit = self.mebibytes;
            return Err(Unchecked(format!(
                "reading it would pass the limit of {limit} MiB of memory"
            )));
        }
        self.used.set(used);
        Ok(())
    }
}
