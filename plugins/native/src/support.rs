//! Saying why the native rules cannot serve this node, before the first pod or when one fails.

use nix::sched::{CloneFlags, unshare};

use crate::kernel::exemption::Exemption;
use crate::kernel::{self, netlink};
use crate::nftables::{Feature, Netfilter, Ruleset, Transaction, lack_of};
use crate::protocol::{Code, Error, Result};

/// For `--check-config`, ahead of [`require`]: refuses `purpose` if the site's firewall has a rule
/// that only upstream's plugins would obey. A user who may not read the rules learns nothing.
pub fn refuse_exemption(
    purpose: &str,
    find: impl Fn(&Ruleset) -> kernel::Result<Option<Exemption>>,
) -> Result<()> {
    let Ok(ruleset) = Ruleset::open() else { return Ok(()) };
    let msg = match find(&ruleset) {
        Ok(None) => return Ok(()),
        Ok(Some(rule)) => format!("native {purpose} would ignore {}", rule.describe()),
        Err(error) => format!("native {purpose} might ignore a rule in iptables: {error}"),
    };
    Err(Error::with_code(Code::UNSUPPORTED, msg).details("use upstream's plugin on this node"))
}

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
