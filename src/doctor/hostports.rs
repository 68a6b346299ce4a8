//! hostPort rules that have outlived their pod, and would expose the next pod with its address.

use std::collections::BTreeSet;
use std::path::Path;
use std::thread;
use std::time::Duration;

use cni_shim_kernel::iptables;
use cni_shim_kernel::nftables::{Family, Ruleset, TableFamily};
use memchr::memmem;

use super::finding::some_of;
use super::{Finding, Id, Node};
use crate::netconf::Fields;
use crate::node::libcni;

/// An ADD makes its rules a moment before libcni lists it.
const SECOND_LOOK: Duration = Duration::from_millis(150);

/// A container that has rules in one table.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct Owner {
    table: &'static str,
    container: String,
}

pub fn check(node: &Node) -> Vec<Finding> {
    let suspects = if node.is_real() { without_pod() } else { BTreeSet::new() };
    if suspects.is_empty() {
        return Vec::new();
    }
    thread::sleep(SECOND_LOOK);
    let stale = Vec::from_iter(without_pod().into_iter().filter(|owner| suspects.contains(owner)));
    let finding = |owners: &[Owner]| {
        let containers = Vec::from_iter(owners.iter().map(|owner| owner.container.escape_debug()));
        let cause = format!(
            "hostPort rules lead to no live pod, and will expose any that gets the address: sandbox {}",
            some_of(&containers)
        );
        let remedy = "if `crictl pods -q` lists the sandbox, stop it; otherwise remove its rules \
                      as docs/hostports.md shows under \"Stale rules\"";
        Finding::new(Id::HostportStale, Path::new(owners[0].table), cause, remedy)
    };
    stale.chunk_by(|a, b| a.table == b.table).map(finding).collect()
}

fn without_pod() -> BTreeSet<Owner> {
    let mut owners = owners();
    if !owners.is_empty() {
        let live = libcni::live().filter_map(|it| it.content.text("containerId").map(String::from));
        let live = BTreeSet::from_iter(live);
        // The native portmap cuts a long ID short, and adds `~` and a hash.
        owners.retain(|owner| match owner.container.split_once('~') {
            Some((start, _)) => !live.iter().any(|id| id.starts_with(start)),
            None => !live.contains(&owner.container),
        });
    }
    owners
}

fn owners() -> BTreeSet<Owner> {
    let mut owners = BTreeSet::new();
    let mut note = |table, containers: Vec<String>| {
        owners.extend(containers.into_iter().map(|container| Owner { table, container }));
    };
    for (family, table) in
        [(Family::V4, "iptables-legacy -t nat"), (Family::V6, "ip6tables-legacy -t nat")]
    {
        note(
            table,
            in_iptables_comments(&iptables::legacy_table(family, "nat").unwrap_or_default()),
        );
    }
    let Ok(nftables) = Ruleset::open() else { return owners };
    for (family, table) in
        [(TableFamily::Ip, "iptables-nft -t nat"), (TableFamily::Ip6, "ip6tables-nft -t nat")]
    {
        note(
            table,
            in_iptables_comments(
                &nftables.rules(family, "nat", "CNI-HOSTPORT-DNAT").unwrap_or_default().concat(),
            ),
        );
    }
    for (family, table) in
        [(TableFamily::Ip, "table ip cni_hostport"), (TableFamily::Ip6, "table ip6 cni_hostport")]
    {
        for chain in ["hostports", "hostip_hostports"] {
            note(table, nftables.rule_comments(family, "cni_hostport", chain).unwrap_or_default());
        }
    }
    for map in ["hostports4", "hostports6", "displaced4", "displaced6"] {
        let elements = nftables.elements(TableFamily::Inet, "cni_shim", map).unwrap_or_default();
        let containers = elements.iter().filter_map(|element| element.owner.container());
        note("table inet cni_shim", containers.map(str::to_owned).collect());
    }
    owners
}

/// The IDs in comments of the form `dnat name: "NETWORK" id: "ID"`.
fn in_iptables_comments(rules: &[u8]) -> Vec<String> {
    let container = |start: usize| {
        let comment = rules[start..].split(|byte| *byte == 0).next()?;
        Some(str::from_utf8(comment).ok()?.strip_suffix('"')?.rsplit_once(" id: \"")?.1.to_owned())
    };
    memmem::find_iter(rules, "dnat name: \"").filter_map(container).collect()
}
