//! What an entry has `cni-shim` do beside a call. It runs in another process, so whatever becomes of
//! it, the call goes on.

use core::ffi::CStr;

use crate::layout::{COMMAND, ON_CALL_FLAG};
use crate::site::Site;
use crate::sys::{self, Process};
use crate::text::decimal;
use crate::watch::Watch;

/// Starts `heal`, unless one is running.
///
/// It is nobody's child, and has none of the call's descriptors or variables but `PATH`.
#[cold]
#[inline(never)]
pub fn start_heal(site: &mut Site, process: &Process, watch: Watch) {
    // The first process of a container would inherit `heal`, and may never wait for it.
    let caller = sys::parent();
    let Some(lock) = (caller != 1).then(|| watch.claim(sys::now())).flatten() else { return };
    let (Ok(command), caller) = (site.at_top(&[COMMAND.as_bytes()]), decimal(caller)) else {
        return;
    };
    sys::in_child(|| {
        sys::leave_call(Some(&lock));
        if sys::is_new_orphan() {
            let caller = caller.as_c_str().unwrap_or_default();
            process.exec_with_path_only(command, &[command, c"heal", ON_CALL_FLAG, caller]);
        }
    });
}

/// Has `cni-shim` do for this call what `flag` asks. Returns when that is over.
#[cold]
#[inline(never)]
pub fn run(flag: &CStr, site: &mut Site, process: &Process) {
    let Ok(command) = site.at_top(&[COMMAND.as_bytes()]) else { return };
    sys::in_child(|| {
        sys::leave_call(None);
        process.exec(command, &[command, flag, process.path()]);
    });
}
