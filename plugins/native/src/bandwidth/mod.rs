//! bandwidth: shapes a container's traffic at the host's end of its veth pair.
//!
//! A qdisc shapes only what a link sends. So what the container sends is redirected, as the host's
//! end receives it, to an ifb device, and shaped there.

mod limits;

use crate::kernel::mac::Mac;
use crate::kernel::netns::Netns;
use crate::kernel::rtnl::{Link, Rtnl, TokenBucket};
use crate::protocol::{
    Attachment, Call, Error, Interface, Outcome, Plugin, Result, ValidAttachments, Version,
};
use crate::{helper, owner};
use limits::Limits;

pub struct Bandwidth;

impl Plugin for Bandwidth {
    fn name(&self) -> &'static str {
        "bandwidth"
    }

    fn oldest_version(&self) -> Version {
        Version::V0_3_0
    }

    fn add(&self, call: &Call, attachment: &Attachment) -> Result<Outcome> {
        let limits = Limits::new(call)?;
        let mut outcome = call.required_prev_result()?;
        if limits.are_none() {
            return Ok(outcome);
        }
        let shaper = Shaper::new(call, attachment, &outcome)?;
        let Shaper { host, port, .. } = &shaper;
        if let Some(bucket) = limits.ingress {
            host.add_token_bucket(port, bucket)?;
        }
        if let Some(bucket) = limits.egress {
            let undo = || limits.ingress.map_or(Ok(()), |_| host.delete_token_bucket(port));
            let ifb = shaper.shape_egress(bucket).map_err(|error| error.after(undo()))?;
            outcome.interfaces.push(Interface::new(&ifb.name, ifb.mac, ""));
        }
        Ok(outcome)
    }

    fn check(&self, call: &Call, attachment: &Attachment) -> Result<()> {
        let limits = Limits::new(call)?;
        let Shaper { host, port, .. } =
            Shaper::new(call, attachment, &call.required_prev_result()?)?;
        let verify = |link: &Link, wanted| match host.token_bucket(link)? {
            Some(found) if !limits::agree(wanted, found) => {
                Err(Error::new(format!("{} has another limit than the one set", link.name)))
            }
            // As with upstream, a pod passes if its qdisc has been removed.
            _ => Ok(()),
        };
        if let Some(wanted) = limits.ingress {
            verify(&port, wanted)?;
        }
        if let Some(wanted) = limits.egress {
            verify(&host.link(&ifb_name(call, attachment))?, wanted)?;
        }
        Ok(())
    }

    /// The qdiscs of the host's end go with it.
    fn del(&self, call: &Call, attachment: &Attachment) -> Result<()> {
        helper::delete_link(&ifb_name(call, attachment))
    }

    fn gc(&self, call: &Call, valid: &ValidAttachments) -> Result<()> {
        owner::delete_stale_devices("ifb", call, valid)
    }
}

fn ifb_name(call: &Call, attachment: &Attachment) -> String {
    format!("bwp{:.12}", call.container_hash(&attachment.container_id))
}

struct Shaper<'a> {
    call: &'a Call,
    attachment: &'a Attachment,
    host: Rtnl,
    /// The host's end of the container's veth pair.
    port: Link,
}

impl<'a> Shaper<'a> {
    fn new(call: &'a Call, attachment: &'a Attachment, previous: &Outcome) -> Result<Self> {
        let container = Netns::open(&attachment.netns)?.enter(Rtnl::open)?;
        let host = Rtnl::open()?;
        let port = host.veth_peer(&container.link(&attachment.ifname)?)?;
        let is_port = |listed: &Interface| listed.name == port.name && listed.sandbox.is_empty();
        if !previous.interfaces.iter().any(is_port) {
            return Err(Error::new(format!("prevResult does not list the link {:?}", port.name)));
        }
        Ok(Self { call, attachment, host, port })
    }

    /// Returns the new ifb, or leaves nothing.
    fn shape_egress(&self, bucket: TokenBucket) -> Result<Link> {
        let name = ifb_name(self.call, self.attachment);
        self.host.add_ifb(&name, self.port.mtu, Mac::random())?;
        self.connect(&name, bucket).map_err(|error| error.after(helper::delete_link(&name)))
    }

    fn connect(&self, ifb_name: &str, bucket: TokenBucket) -> Result<Link> {
        let Self { call, attachment, host, port } = self;
        owner::mark(host, ifb_name, call, attachment)?;
        let ifb = host.link(ifb_name)?;
        // Changing the qdisc of a link that is up would wait for the old one to drain.
        host.add_token_bucket(&ifb, bucket)?;
        host.set_up(ifb_name, true)?;
        host.add_ingress_qdisc(port)?;
        let redirected = host.redirect_ingress(port, &ifb);
        redirected.map_err(|error| Error::from(error).after(host.delete_ingress_qdisc(port)))?;
        Ok(ifb)
    }
}
