//! What `apply` promises, beyond what every request does.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::node::{Node, build, name, offer, plugin};
use super::{Command, Item, after, config, history, items, run};
use crate::names::{Digest, PluginName};

/// The build that each name is to have. dhcp must match its daemon, so it is skipped.
fn declared(items: &[Item]) -> BTreeMap<PluginName, Digest> {
    let mut builds = BTreeMap::new();
    for &(bundle, version, is_part) in items {
        let taken = offer(bundle, version).builds.into_iter();
        let taken =
            taken.filter(|(it, _)| *it != name("dhcp") && (!is_part || *it == name("bridge")));
        builds.extend(taken.map(|(name, build)| (name, build.digest)));
    }
    builds
}

/// A managed node with nothing declared, and nothing left to sync.
fn settled(node: Node) -> Node {
    let install = Command::Install { bundle: "core", version: 1, is_part: true, activate: true };
    let node = run(run(node, install), Command::Apply(vec![("extra", 3, true)]));
    run(node, Command::Apply(Vec::new()))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: config().cases / 4, ..config() })]

    #[test]
    fn only_a_command_on_the_node_moves_a_declared_name(
        past in history(),
        items in items(),
        command in prop::sample::select(vec![Command::Sync, Command::TakeOver, Command::Prune(0)]),
    ) {
        let mut node = run(settled(after(past)), Command::Apply(items.clone()));
        let declared = declared(&items);
        for (name, digest) in &declared {
            prop_assert_eq!(node.serves(name, None), Some(digest.clone()));
            node.disk.occupants.insert(name.clone(), plugin(build(7)));
        }
        node.upgrade_k3s();
        let node = run(run(node, Command::FollowK3s), command);
        for (name, digest) in declared {
            prop_assert_eq!(node.serves(&name, None), Some(digest));
        }
    }

    #[test]
    fn names_that_leave_get_what_they_would_have_had(past in history(), first in items(), second in items()) {
        let mut undeclared = settled(after(past));
        // A declaration sets a broken file aside for good, and k3s can then have its name.
        undeclared.disk.occupants.retain(|_, it| it.file().is_none_or(|it| it.build().is_some()));
        let mut node = run(undeclared.clone(), Command::Apply(first));
        node.upgrade_k3s();
        for command in [Command::Apply(second), Command::Prune(0), Command::Apply(Vec::new())] {
            node = run(node, command);
        }
        undeclared.upgrade_k3s();
        prop_assert_eq!(node.table(), run(undeclared, Command::Sync).table());
    }

    #[test]
    fn a_rollback_holds(past in history(), items in items()) {
        let node = run(settled(after(past)), Command::Apply(items.clone()));
        let held = run(node, Command::Rollback(None));
        prop_assert_eq!(run(held.clone(), Command::Apply(items)).table(), held.table());
    }
}
