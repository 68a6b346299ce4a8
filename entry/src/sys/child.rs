//! Processes beside the call, of which the plugin and its caller see nothing.

use super::{File, raw};

/// Runs `work` in a copy of this process, and waits until that has ended. If none can be made,
/// nothing happens.
pub fn in_child(work: impl FnOnce()) {
    match raw::fork() {
        Some(0) => {
            work();
            raw::exit(0)
        }
        Some(child) => raw::wait(child),
        None => {}
    }
}

/// Makes a copy of this process in a session of its own, and returns true in that copy. Once the
/// original has ended, the copy is the child of the machine's first process.
pub fn is_new_orphan() -> bool {
    raw::new_session();
    raw::fork() == Some(0)
}

/// Closes every descriptor, so that no pipe or lock of the call outlasts it. `kept` becomes
/// standard input.
pub fn leave_call(kept: Option<&File>) {
    kept.into_iter().for_each(raw::make_stdin);
    raw::close_from(kept.is_some().into());
}

pub use raw::parent;
