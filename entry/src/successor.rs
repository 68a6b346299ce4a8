//! `uninstall` can replace an entry, and remove the store, after a call has started that entry.
//! The call then goes to whatever took the entry's place.

use core::ffi::CStr;

use crate::layout::{ENTRY_MAX, MARK};
use crate::route;
use crate::site::Site;
use crate::sys::{Access, File, Process};

/// Executes `path` again, if the file that it led to is no longer an entry.
#[cold]
#[inline(never)]
pub fn exec(site: &mut Site, path: &CStr, process: &Process) {
    let name = site.name();
    let file = site.at_top(&[name.as_bytes()]).and_then(|found| File::open(found, Access::Read));
    if file.is_ok_and(|file| is_other_program(&file)) {
        route::exec(path, process);
    }
}

/// Whether the file lacks the mark that every entry has. On a read error the answer is no, because
/// an entry that took itself for another program would execute itself for ever.
fn is_other_program(file: &File) -> bool {
    let mut piece = [0; 4096];
    for offset in (0..ENTRY_MAX).step_by(piece.len() - MARK.len()) {
        let Ok(length) = file.read_at(&mut piece, offset) else { return false };
        let mut windows = piece.get(..length).unwrap_or_default().windows(MARK.len());
        if windows.any(is_mark) {
            return false;
        } else if length == 0 {
            break;
        }
    }
    true
}

fn is_mark(bytes: &[u8]) -> bool {
    bytes.iter().zip(MARK).all(|(byte, mark)| *byte == mark.to_ascii_uppercase())
}
