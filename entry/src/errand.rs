//! What an entry has `cni-shim` do beside a call. It runs in another process, so whatever becomes of
//! it, the call goes on.

use crate::call::Call;
use crate::layout::{COMMAND, ON_CALL_FLAG, TEAR_DOWN_FLAG};
use crate::record;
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

/// Has the pod torn down as it was set up, if the runtime would now do that in another way. Returns
/// when that is over.
#[cold]
#[inline(never)]
pub fn tear_down(site: &mut Site, call: &Call, process: &Process) {
    // Noted first, so that if this hangs, the runtime's next try does not wait for it again.
    record::note_del(site, call, sys::now());
    let Ok(command) = site.at_top(&[COMMAND.as_bytes()]) else { return };
    sys::in_child(|| {
        sys::leave_call(None);
        process.exec(command, &[command, TEAR_DOWN_FLAG, process.path()]);
    });
}
