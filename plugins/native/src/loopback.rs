//! loopback: raises the container's `lo`, whatever interface the call names.

use crate::kernel::netns::Netns;
use crate::kernel::rtnl::Rtnl;
use crate::protocol::{Attachment, Call, Error, Interface, IpConfig, Outcome, Plugin, Result};

const LO: &str = "lo";

pub struct Loopback;

impl Plugin for Loopback {
    fn name(&self) -> &'static str {
        "loopback"
    }

    fn add(&self, call: &Call, attachment: &Attachment) -> Result<Outcome> {
        let previous = call.prev_result()?;
        let container = Netns::open(&attachment.netns)?.enter(Rtnl::open)?;
        container.set_up(LO, true)?;
        let lo = container.link(LO)?;
        let addresses: Vec<_> = container.addresses(&lo)?.iter().map(|found| found.cidr).collect();
        if let Some(stray) = addresses.iter().find(|address| !address.ip().is_loopback()) {
            return Err(Error::new(format!("lo has {stray}, which is not a loopback address")));
        }
        let first_of_family = |ipv4| addresses.iter().find(|address| address.is_ipv4() == ipv4);
        Ok(previous.unwrap_or_else(|| Outcome {
            interfaces: vec![Interface::new(LO, lo.mac, &attachment.netns)],
            ips: [true, false]
                .into_iter()
                .filter_map(first_of_family)
                .map(|&address| IpConfig { interface: Some(0), address, gateway: None })
                .collect(),
            ..Outcome::default()
        }))
    }

    fn check(&self, _call: &Call, attachment: &Attachment) -> Result<()> {
        let container = Netns::open(&attachment.netns)?.enter(Rtnl::open)?;
        if container.link(LO)?.is_up() { Ok(()) } else { Err(Error::new("lo is down")) }
    }

    fn del(&self, _call: &Call, attachment: &Attachment) -> Result<()> {
        match Netns::open_if_alive(&attachment.netns)? {
            Some(netns) => Ok(netns.enter(Rtnl::open)?.set_up(LO, false)?),
            None => Ok(()),
        }
    }
}
