//! Helper processes, which wait for the kernel so that the runtime does not have to.
//!
//! The kernel removes a link or an nftables element at once, and then keeps the calling process
//! for 20 to 45 ms, until no CPU can still be using the memory. A helper is a fork of the plugin
//! that makes such a call and outlives it. Only speed depends on a helper: where there can be none,
//! or one dies, the plugin makes the call itself.

mod reaper;

use std::collections::BTreeSet;
use std::io::Read;
use std::iter;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::unistd::{ForkResult, fork};

use crate::kernel::rtnl::{Removals, Rtnl};
use crate::protocol::Result;

/// Deletes the link of the current namespace that is called `name`, if there is one. When this
/// returns, the link carries no traffic, and its name and addresses are free.
pub fn delete_link(name: &str) -> Result<()> {
    let rtnl = Rtnl::open()?;
    let Some(link) = rtnl.link_by_name(name)? else { return Ok(()) };
    let removals = Removals::watch()?;
    let helper = Helper::start(&[rtnl.as_fd()], || drop(rtnl.delete_link(&link)));
    if helper.is_some_and(|helper| removals.wait_for(&link, helper.0.as_fd())) {
        return Ok(());
    }
    // If the kernel refused the helper, it refuses again here, and gives its reason. The socket is
    // a new one because a helper that was killed may have left a reply unread.
    Ok(Rtnl::open()?.delete_link(&link)?)
}

/// Closes sockets whose closing makes the kernel wait, as netfilter's do after a removal.
pub fn close<const N: usize>(sockets: [impl AsFd; N]) {
    let helper = Helper::start(&sockets.each_ref().map(AsFd::as_fd), || {});
    // The wait falls to the process that closes a socket last.
    drop(sockets);
    drop(helper);
}

/// The plugin's end of a connection to a helper. It becomes readable when the helper has done its
/// work or has died. The helper exits once its work is done and this is dropped.
struct Helper(UnixStream);

impl Helper {
    /// Runs `work` in a helper, where it may use no descriptor of the plugin's but `kept`: the
    /// runtime's pipes and all locks are closed there. `None` if there can be no helper.
    fn start(kept: &[BorrowedFd], work: impl FnOnce()) -> Option<Self> {
        if !reaper::orphans_are_reaped() {
            return None;
        }
        let (plugin_end, mut helper_end) = UnixStream::pair().ok()?;
        // SAFETY: the plugin has one thread, so the child may do all that the parent may.
        if let ForkResult::Parent { .. } = unsafe { fork() }.ok()? {
            return Some(Self(plugin_end));
        }
        // SAFETY: this process ends below without running a destructor, and `work` uses only `kept`.
        if unsafe { close_all_but(&[kept, &[helper_end.as_fd()]].concat()) }.is_ok() {
            work();
            let _ = helper_end.shutdown(Shutdown::Write);
            let _ = helper_end.read(&mut [0]);
        }
        // SAFETY: `_exit` takes no pointer, and flushes none of the buffers that the fork copied.
        unsafe { libc::_exit(0) }
    }
}

/// Fails before Linux 5.9.
///
/// # Safety
///
/// The owners of the other descriptors must never use or drop them again.
unsafe fn close_all_but(kept: &[BorrowedFd]) -> nix::Result<()> {
    let kept: BTreeSet<u32> = kept.iter().map(|fd| fd.as_raw_fd().cast_unsigned()).collect();
    let starts = iter::once(0).chain(kept.iter().map(|fd| fd + 1));
    let ends = kept.iter().copied().chain([u32::MAX]);
    for (start, end) in starts.zip(ends).filter(|(start, end)| start < end) {
        // SAFETY: the call takes no pointer, and the caller has given these descriptors up.
        Errno::result(unsafe { libc::syscall(libc::SYS_close_range, start, end - 1, 0) })?;
    }
    Ok(())
}
