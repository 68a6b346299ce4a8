//! Saying which parts of nftables the kernel lacks, before the first pod or when one fails.

use nix::sched::{CloneFlags, unshare};

use crate::kernel::netlink;
use crate::nftables::{Feature, Netfilter, Transaction, lack_of};
use crate::protocol::{Code, Error, Result};

/// For `--check-config`: refuses `purpose` if the kernel lacks one of `features`. The process may be
/// in an empty network namespace afterwards.
pub fn require(features: &[Feature], purpose: &str) -> Result<()> {
    // There the probe cannot hold up kube-proxy. It changes nothing in the node's namespace either.
    let _ = unshare(CloneFlags::CLONE_NEWNET);
    lack_of(features).map_or(Ok(()), |lack| {
        let msg = format!("for {purpose}, {}", lack.msg);
        Err(Error::with_code(Code::UNSUPPORTED, msg).details(lack.details))
    })
}

/// Commits an ADD's `plan`. If that fails for want of one of `features`, the error names it.
pub fn transact(
    features: &[Feature],
    plan: impl Fn(&mut Transaction) -> netlink::Result<()>,
) -> Result<Netfilter> {
    let committed = Netfilter::open().and_then(|mut open| open.transact(plan).map(|()| open));
    Ok(committed.map_err(|error| lack_of(features).unwrap_or(error))?)
}
