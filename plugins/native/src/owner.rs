//! The alias that tells GC, and whoever runs `ip link`, which attachment a device was made for.

use crate::helper;
use crate::kernel::rtnl::Rtnl;
use crate::protocol::{Attachment, Call, Result, ValidAttachments, finish_all};

pub fn mark(host: &Rtnl, device: &str, call: &Call, attachment: &Attachment) -> Result<()> {
    let Attachment { container_id, ifname, .. } = attachment;
    Ok(host.set_alias(device, format!("cni:{}/{container_id}/{ifname}", call.network))?)
}

/// Deletes this network's devices of one `kind` that are marked for no valid attachment.
pub fn delete_stale_devices(kind: &str, call: &Call, valid: &ValidAttachments) -> Result<()> {
    let prefix = format!("cni:{}/", call.network);
    let host = Rtnl::open()?;
    let stale = host.links()?.into_iter().filter(|link| {
        let owner = link.alias.strip_prefix(&prefix).and_then(|owner| owner.split_once('/'));
        link.kind == kind && owner.is_some_and(|(id, ifname)| !valid.contains(id, ifname))
    });
    finish_all(stale.map(|link| helper::delete_link(&link.name)))
}
