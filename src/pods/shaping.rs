//! The links through which the bandwidth plugin sends what a pod sends. They are on the node, so
//! they outlive the pod, and their names are only hashes.

use std::collections::BTreeSet;

use cni_shim_kernel::rtnl::{Link, Rtnl};

use super::pod::{Pod, State};
use crate::answer::Answer;

/// Those that no link of the node feeds, and that no pod which may be live has in its result.
pub fn idle_links(links: Vec<Link>, pods: &[Pod]) -> Answer<Vec<Link>> {
    let not_dead = pods.iter().filter(|pod| pod.state != State::Dead);
    let named = BTreeSet::from_iter(not_dead.flat_map(Pod::host_links));
    let (mut idle, others): (Vec<_>, Vec<_>) =
        links.into_iter().partition(|link| is_bandwidths(link) && !named.contains(&*link.name));
    if idle.is_empty() {
        return Answer::Known(idle);
    }
    let fed = Rtnl::open().and_then(|host| {
        let veths = others.iter().filter(|link| link.kind == "veth");
        veths.map(|link| host.ingress_targets(link)).collect::<Result<Vec<_>, _>>()
    });
    match fed.map(|fed| fed.concat()) {
        Ok(fed) => idle.retain(|link| !fed.contains(&link.index)),
        Err(error) => return Answer::unknown(error.to_string()),
    }
    Answer::Known(idle)
}

fn is_bandwidths(link: &Link) -> bool {
    let is_hash = |hash: &str| hash.len() == 12 && hash.bytes().all(|it| it.is_ascii_hexdigit());
    link.kind == "ifb" && link.name.strip_prefix("bwp").is_some_and(is_hash)
}
