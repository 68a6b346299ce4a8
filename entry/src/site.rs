//! Where an entry is. Everything is found from there, and nothing through the environment.

use core::ffi::CStr;

use crate::layout::{NAME_MAX, STORE, is_identifier};
use crate::sys::{self, Access, Errno, File};
use crate::text::Text;

const PATH_MAX: usize = 4096;
/// As many links as the kernel follows.
const LINKS_MAX: usize = 40;

/// The stable directory and the plugin's name, with room to build one path at a time.
#[derive(Default)]
pub struct Site {
    path: Text<PATH_MAX>,
    /// How much of `path` is the stable directory, with its final slash.
    dir_len: usize,
    name: Text<{ NAME_MAX + 1 }>,
}

impl Site {
    /// Moves to the file that was executed as `path`. A link to an entry, from anywhere and under
    /// any name, stands for that entry.
    pub fn locate(&mut self, path: &CStr) -> Result<(), Errno> {
        self.follow(path.to_bytes());
        for _ in 0..LINKS_MAX {
            // An empty buffer is invalid, so one byte asks whether this is a link at all.
            if sys::read_link(self.path.as_c_str().ok_or(Errno::TOO_LONG)?, &mut [0]).is_err() {
                let name = self.path.as_bytes().get(self.dir_len..).unwrap_or_default();
                self.name = Text::of(name).filter(|_| is_identifier(name)).ok_or(Errno::INVALID)?;
                return Ok(());
            }
            // If the link has just been replaced, the next round sees what stands there now.
            let _ = self.follow_link();
        }
        Err(Errno::TOO_LONG)
    }

    /// Out of line, so that the usual call never touches the stack that this needs.
    #[inline(never)]
    fn follow_link(&mut self) -> Result<(), Errno> {
        let mut buffer = [0; PATH_MAX];
        let target = sys::read_link(self.path.as_c_str().ok_or(Errno::TOO_LONG)?, &mut buffer)?;
        self.follow(target);
        Ok(())
    }

    fn follow(&mut self, target: &[u8]) {
        let kept = if target.starts_with(b"/") { 0 } else { self.dir_len };
        let path = self.path.truncate(kept).push(target).as_bytes();
        self.dir_len = path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
    }

    /// The plugin's name.
    pub fn name(&self) -> Text<{ NAME_MAX + 1 }> {
        self.name
    }

    /// The path of `parts`, joined by slashes, in the stable directory.
    pub fn at_top(&mut self, parts: &[&[u8]]) -> Result<&CStr, Errno> {
        self.path.truncate(self.dir_len).push(".");
        self.join(parts)
    }

    /// The path of `parts`, joined by slashes, in the store.
    pub fn in_store(&mut self, parts: &[&[u8]]) -> Result<&CStr, Errno> {
        self.path.truncate(self.dir_len).push(STORE);
        self.join(parts)
    }

    fn join(&mut self, parts: &[&[u8]]) -> Result<&CStr, Errno> {
        for part in parts {
            self.path.push("/").push(part);
        }
        self.path.as_c_str().ok_or(Errno::TOO_LONG)
    }

    /// Opens a file in the store.
    pub fn open(&mut self, parts: &[&[u8]], access: Access) -> Result<File, Errno> {
        File::open(self.in_store(parts)?, access)
    }
}
