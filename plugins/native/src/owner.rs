//! The alias that tells GC, and whoever runs `ip link`, which attachment a device was made for.

use crate::helper;
use crate::kernel::rtnl::{Link, Rtnl};
use crate::protocol::{Attachment, Call, Result, ValidAttachments, finish_all};

pub fn mark(host: &Rtnl, device: &str, call: &Call, attachment: &Attachment) -> Result<()> {
    let Attachment { container_id, ifname, .. } = attachment;
    Ok(host.set_alias(device, format!("cni:{}/{container_id}/{ifname}", call.network))?)
}

/// The container ID and the interface name in the alias of `link`, if it is of this network.
pub fn owner_of<'a>(link: &'a Link, call: &Call) -> Option<(&'a str, &'a str)> {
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
