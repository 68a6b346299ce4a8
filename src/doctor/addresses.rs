//! Address ranges and host-local's leases.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::Value;

use super::finding::{Place, some_of};
use super::pools::{self, Pool, Span};
use super::{Finding, Id, Node, configs};
use crate::catalog::{self, Ranges};
use crate::netconf::flannel::{self, SubnetEnv};
use crate::netconf::{Fields, Need};

const NEARLY_USED_UP_PERCENT: u128 = 90;

struct Claim {
    span: Span,
    place: Place,
    /// Whoever keeps track of these addresses. One ledger never gives an address twice.
    ledger: Option<PathBuf>,
}

pub fn check(node: &Node) -> Vec<Finding> {
    let (mut findings, mut claims) = (orphaned(node), Vec::new());
    for (place, need) in node.needs_in_use() {
        let Some(ranges) = catalog::get(&need.plugin).and_then(|known| known.ranges) else {
            continue;
        };
        let pools = match read_pools(need, ranges) {
            Ok(pools) => pools,
            Err(error) => {
                let cause = format!("{} cannot allocate addresses: {error:#}", need.plugin);
                findings
                    .push(Finding::new(Id::RangeInvalid, place, cause, "correct \"ipam\"").error());
                continue;
            }
        };
        for Pool { label, ignored, .. } in pools.iter().filter(|pool| !pool.ignored.is_empty()) {
            let (plugin, ends) = (&need.plugin, some_of(ignored));
            let cause =
                format!("{plugin} ignores {ends} as an end of {label}, and allocates past it");
            findings.push(Finding::new(Id::RangeInvalid, place.clone(), cause, "correct \"ipam\""));
        }
        let ledger = (ranges == Ranges::HostLocal).then(|| lease_dir(need));
        if let Some(dir) = &ledger {
            let leases = leases(dir);
            findings.extend(pools.iter().filter_map(|pool| used_up(pool, dir, &leases)));
        }
        let spans = pools.into_iter().flat_map(|pool| pool.spans);
        claims.extend(spans.map(|span| Claim {
            span,
            place: place.clone(),
            ledger: ledger.clone(),
        }));
    }
    findings.extend(overlaps(claims));
    findings
}

pub fn read_pools(need: &Need, ranges: Ranges) -> Result<Vec<Pool>> {
    let ipam = need.config.field("ipam");
    let has_any = |keys: &[&str]| keys.iter().any(|key| !ipam.field(key).is_null());
    match ranges {
        Ranges::HostLocal => {
            let from_runtime = need.config.field("capabilities").field("ipRanges") == true;
            let given = need.derived
                || from_runtime
                || has_any(&["subnet"])
                || !ipam.list("ranges").is_empty();
            ensure!(given, "it has no \"subnet\" or \"ranges\"");
            // Under Canal, flannel's file is where the node's own subnets can be learnt.
            let flannel = SubnetEnv::read(flannel::subnet_file(&Value::Null));
            pools::host_local(ipam, &flannel.map(|it| it.subnets).unwrap_or_default())
        }
        Ranges::Whereabouts if has_any(&["range", "ipRanges", "addresses"]) => {
            pools::whereabouts(ipam)
        }
        Ranges::Whereabouts => {
            let pools =
                pools::whereabouts(&configs::whereabouts_defaults(ipam).unwrap_or_default())?;
            ensure!(!pools.is_empty(), "it has no \"range\" or \"ipRanges\"");
            Ok(pools)
        }
    }
}

/// Reports each place whose addresses another ledger hands out too.
fn overlaps(mut claims: Vec<Claim>) -> Vec<Finding> {
    claims.sort_by_key(|claim| claim.span);
    let mut reported = BTreeSet::new();
    let mut findings = Vec::new();
    // The furthest-reaching claims so far, of two ledgers, so that one is never the next claim's.
    let mut furthest: Vec<&Claim> = Vec::new();
    for claim in &claims {
        if let Some(other) = furthest.iter().find(|other| other.ledger != claim.ledger)
            && let Some(shared) = other.span.shared_with(claim.span)
            && reported.insert(BTreeSet::from([&claim.place, &other.place]))
        {
            let cause = format!(
                "{shared} is also handed out by {}, so two pods can get one address",
                other.place
            );
            let remedy = "give each network its own range, unless the two are never connected";
            findings.push(Finding::new(Id::RangeOverlap, claim.place.clone(), cause, remedy));
        }
        furthest.push(claim);
        furthest.sort_by_key(|claim| std::cmp::Reverse(claim.span.last));
        furthest.dedup_by_key(|claim| &claim.ledger);
        furthest.truncate(2);
    }
    findings
}

fn lease_dir(need: &Need) -> PathBuf {
    let data_dir = need
        .config
        .field("ipam")
        .text("dataDir")
        .unwrap_or(cni_shim_cni::host_local::DEFAULT_DATA_DIR);
    Path::new(data_dir).join(need.config.text("name").unwrap_or_default())
}

fn file_names(dir: &Path) -> impl Iterator<Item = String> {
    dir.read_dir()
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
}

fn leases(dir: &Path) -> BTreeSet<IpAddr> {
    file_names(dir).filter_map(|name| name.parse().ok()).collect()
}

fn used_up(pool: &Pool, dir: &Path, leases: &BTreeSet<IpAddr>) -> Option<Finding> {
    let in_pool = |lease: &&IpAddr| pool.spans.iter().any(|span| span.contains(**lease));
    let (used, size) = (leases.iter().filter(in_pool).count() as u128, pool.size());
    (used * 100 >= size.saturating_mul(NEARLY_USED_UP_PERCENT)).then(|| {
        let cause = format!("{used} of the {size} addresses of {} are leased", pool.label);
        let remedy =
            "free dead pods' leases with `cni-shim heal`, widen the range, or run fewer pods on this node";
        Finding::new(Id::RangeUsedUp, dir, cause, remedy).error_if(used == size)
    })
}

/// The leases of dead pods and those that name no pod, by their directory.
fn orphaned(node: &Node) -> Vec<Finding> {
    let mut orphans = BTreeMap::<&Path, BTreeSet<IpAddr>>::new();
    for lease in node.pods.leaking().flat_map(|pod| &pod.leases) {
        orphans.entry(&lease.dir).or_default().insert(lease.address);
    }
    let finding = |(dir, addresses): (&Path, BTreeSet<IpAddr>)| {
        let addresses = some_of(&Vec::from_iter(addresses));
        let cause = format!("no live attachment has the lease of {addresses}");
        Finding::new(Id::LeaseOrphaned, dir, cause, "run `cni-shim heal`, which frees such leases")
    };
    orphans.into_iter().map(finding).collect()
}
