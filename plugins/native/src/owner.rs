//! The alias that tells GC, and whoever runs `ip link`, which attachment a device was made for.

use std::collections::BTreeSet;

use crate::helper;
use crate::kernel::netns;
use crate::kernel::rtnl::{Link, Rtnl};
use crate::protocol::{Attachment, Call, Result, ValidAttachments, finish_all};

pub fn mark(host: &Rtnl, device: &str, call: &Call, attachment: &Attachment) -> Result<()> {
    let Attachment { container_id, ifname, .. } = attachment;
    Ok(host.set_alias(device, format!("cni:{}/{container_id}/{ifname}", call.network))?)
}

/// The container ID and the interface name in the alias of `link`, if it is of this network.
fn owner_of<'a>(link: &'a Link, call: &Call) -> Option<(&'a str, &'a str)> {
    link.alias.strip_prefix(&format!("cni:{}/", call.network))?.split_once('/')
}

/// Deletes this network's devices of one `kind` that are marked for no valid attachment.
pub fn delete_stale_devices(kind: &str, call: &Call, valid: &ValidAttachments) -> Result<()> {
    let stale = Rtnl::open()?.links()?.into_iter().filter(|link| {
        let owner = owner_of(link, call);
        link.kind == kind && owner.is_some_and(|(id, ifname)| !valid.contains(id, ifname))
    });
    finish_all(stale.map(|link| helper::delete_link(&link.name)))
}

/// The network's live attachments, for a GC whose runtime names none. A veth lasts as long as its
/// pod's namespace, and its alias names the pod. `None` if there may be a pod that no alias names.
///
/// `bridge` is the one that the network's pods are joined to, if the plugin knows it.
pub fn live_attachments(call: &Call, bridge: Option<String>) -> Result<Option<ValidAttachments>> {
    let links = Rtnl::open()?.every_link()?;
    let veths = || links.iter().filter(|link| link.kind == "veth");
    let marked = || veths().filter_map(|veth| Some((veth, owner_of(veth, call)?)));
    if bridge.is_none() && marked().next().is_none() {
        // The pods may have macvlans or devices of their own, which leave no sign on the host.
        return Ok((!netns::any_is_mounted()?).then(ValidAttachments::default));
    }
    let named = links.iter().find(|link| Some(&link.name) == bridge.as_ref());
    let in_use = marked().filter_map(|(veth, _)| veth.master);
    let bridges: BTreeSet<u32> = in_use.chain(named.map(|link| link.index)).collect();
    // Upstream's bridge plugin names its ports as this one does, and gives them no alias.
    let has_unmarked_pod = veths().any(|veth| {
        veth.name.starts_with("veth")
            && !veth.alias.starts_with("cni:")
            && veth.master.is_some_and(|master| bridges.contains(&master))
    });
    let owners = marked().map(|(_, (id, ifname))| (id.to_owned(), ifname.to_owned()));
    Ok((!has_unmarked_pod).then(|| owners.collect()))
}
