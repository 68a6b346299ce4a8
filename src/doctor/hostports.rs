//! hostPort rules that have outlived their pod, and would expose the next pod with its address.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::finding::some_of;
use super::{Finding, Id, Node};
use crate::catalog::RuleKind;

pub fn check(node: &Node) -> Vec<Finding> {
    let mut by_table = BTreeMap::<String, BTreeSet<&str>>::new();
    for pod in node.pods.leaking() {
        for rule in pod.rules.iter().filter(|rule| rule.kind == RuleKind::HostPort) {
            by_table.entry(rule.table()).or_default().insert(&pod.id.container);
        }
    }
    let finding = |(table, containers): (String, BTreeSet<&str>)| {
        let containers = Vec::from_iter(containers.iter().map(|it| it.escape_debug()));
        let cause = format!(
            "hostPort rules lead to no live pod, and will expose any that gets the address: sandbox {}",
            some_of(&containers)
        );
        let remedy = "run `cni-shim heal`, which removes such rules";
        Finding::new(Id::HostportStale, Path::new(&table), cause, remedy)
    };
    by_table.into_iter().map(finding).collect()
}
