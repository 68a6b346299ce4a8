//! bridge: joins the container to a bridge on the host, by a veth pair.

mod check;
mod config;
mod container;
mod gateway;
mod host;

use serde_json::Value;

use crate::kernel::mac::Mac;
use crate::kernel::netns::Netns;
use crate::kernel::rtnl::{Link, Rtnl};
use crate::protocol::{
    Attachment, Call, Delegate, Dns, Error, Interface, Outcome, Plugin, Result, ValidAttachments,
    Verb, finish_all, warn,
};
use crate::{helper, masquerade, owner, portmap};
use config::Config;
pub use config::name_in;

/// The place of the container's end in a result, after the bridge and the host's end.
const CONTAINER_INTERFACE: i64 = 2;

pub struct Bridge;

impl Plugin for Bridge {
    fn name(&self) -> &'static str {
        "bridge"
    }

    fn refuse_unsupported(&self, config: &Value) -> Result<()> {
        config::refuse_unsupported(config)
    }

    fn refuse_node(&self, config: &Value) -> Result<()> {
        if config::masquerades(config) { masquerade::refuse_node(config) } else { Ok(()) }
    }

    fn add(&self, call: &Call, attachment: &Attachment) -> Result<Outcome> {
        let config = Config::new(call)?;
        let mac = config.mac(attachment.only_arg("MAC")?)?.unwrap_or_else(Mac::random);
        let ipam = config::ipam(call)?;
        let netns = Netns::open(&attachment.netns)?;
        let host = Rtnl::open()?;
        let bridge = host::ensure_bridge(&host, &config)?;
        portmap::guard::restore_for(&bridge.name);
        let port = host::add_port(&host, &config, &bridge, (&netns, &attachment.ifname, mac))?;

        let setup = Setup { call, attachment, config, netns, host, bridge, port, mac };
        setup.complete(ipam).map_err(|error| error.after(helper::delete_link(&setup.port)))
    }

    fn check(&self, call: &Call, attachment: &Attachment) -> Result<()> {
        let config = Config::new(call)?;
        if config.ip_masq && call.config[cni_shim_cni::RESTORE_KEY] == true {
            return masquerade::add(call, attachment, &call.required_prev_result()?);
        }
        forward_to_ipam(Verb::Check(attachment), call)?;
        let reported = call.required_prev_result()?;
        check::verify(&config, attachment, &reported)?;
        // Upstream's passes without its rules, and a runtime kills the pod if this one does not.
        if config.ip_masq && self.refuse_unsupported(&call.config).is_ok() {
            warn(masquerade::add(call, attachment, &reported));
        }
        Ok(())
    }

    fn del(&self, call: &Call, attachment: &Attachment) -> Result<()> {
        let unmasqueraded =
            config::masquerades(&call.config).then(|| masquerade::del(call, attachment));
        // The link goes before the lease, so that no address is leased again while it is in use.
        if let Some(netns) = Netns::open_if_alive(&attachment.netns)? {
            netns.enter(|| helper::delete_link(&attachment.ifname))?;
        }
        finish_all([forward_to_ipam(Verb::Del(attachment), call), unmasqueraded.unwrap_or(Ok(()))])
    }

    fn gc(&self, call: &Call, valid: &ValidAttachments) -> Result<()> {
        finish_all([
            owner::delete_stale_devices("veth", call, valid),
            if config::masquerades(&call.config) { masquerade::gc(call, valid) } else { Ok(()) },
            forward_to_ipam(Verb::Gc, call),
        ])
    }

    fn bridge_of(&self, call: &Call) -> Option<String> {
        Some(name_in(&call.config))
    }

    fn status(&self, call: &Call) -> Result<()> {
        forward_to_ipam(Verb::Status, call)
    }
}

fn forward_to_ipam(verb: Verb, call: &Call) -> Result<()> {
    config::ipam(call)?.map_or(Ok(()), |ipam| ipam.call(verb, &call.config))
}

/// An ADD that has made its veth pair.
struct Setup<'a> {
    call: &'a Call,
    attachment: &'a Attachment,
    config: Config,
    netns: Netns,
    host: Rtnl,
    bridge: Link,
    /// The name of the host's end.
    port: String,
    /// The address of the container's end.
    mac: Mac,
}

impl Setup<'_> {
    /// On failure no lease is left, and the veth pair is the caller's to delete.
    fn complete(&self, ipam: Option<Delegate>) -> Result<Outcome> {
        let Self { call, attachment, config, host, port, .. } = self;
        owner::mark(host, port, call, attachment)?;
        host::configure_port(host, config, port)?;
        let Some(ipam) = ipam else {
            if !config.disable_container_interface {
                self.netns.enter(Rtnl::open)?.set_up(&attachment.ifname, true)?;
            }
            return self.report(Outcome::default());
        };
        // IPAM comes after the link because some, such as dhcp, talk through it.
        let leased = ipam.add(attachment, &call.config)?;
        self.apply(leased)
            .map_err(|error| error.after(ipam.call(Verb::Del(attachment), &call.config)))
    }

    fn apply(&self, mut leased: Outcome) -> Result<Outcome> {
        if leased.ips.is_empty() {
            return Err(Error::new("the IPAM plugin returned no address"));
        }
        leased.ips.iter_mut().for_each(|ip| ip.interface = Some(CONTAINER_INTERFACE));
        if self.config.is_gateway() {
            gateway::complete(&mut leased, self.config.is_default_gateway);
            gateway::serve(&self.host, &self.config, &self.bridge, &leased.ips)?;
        }
        let (ifname, detect_duplicates) = (&self.attachment.ifname, self.config.enable_dad);
        let container =
            self.netns.enter(|| container::configure(ifname, &leased, detect_duplicates))?;
        if detect_duplicates && self.config.is_gateway() {
            gateway::await_addresses(&self.host, &self.bridge, &leased.ips)?;
        } else if self.config.is_gateway()
            && !self.bridge.is_up()
            && leased.ips.iter().any(|ip| ip.address.is_ipv6())
        {
            // This call raised the bridge, and a busy kernel is slow to confirm its link-local address.
            container::await_ipv6(&self.host, &self.bridge, |_| true)?;
        }
        let outcome = self.report(leased)?;
        // The announcement that `arp_notify` made is lost if the port did not forward yet, and the
        // host would go on sending to the address's last owner. Setting the MAC makes another.
        container.set_mac(ifname, self.mac)?;
        // This is atomic and comes last, so it never needs undoing.
        if self.config.ip_masq {
            masquerade::add(self.call, self.attachment, &outcome)?;
        }
        Ok(outcome)
    }

    /// Waits until traffic can pass, and adds the interfaces to the result.
    fn report(&self, mut outcome: Outcome) -> Result<Outcome> {
        let (bridge, port) = host::await_forwarding(&self.host, &self.bridge.name, &self.port)?;
        outcome.interfaces = vec![
            Interface::new(&bridge.name, bridge.mac, ""),
            Interface::new(&port.name, port.mac, ""),
            Interface::new(&self.attachment.ifname, self.mac, &self.attachment.netns),
        ];
        if self.config.dns != Dns::default() {
            outcome.dns = self.config.dns.clone();
        }
        // A result that cannot be given is a failure, and this is the last moment to undo one.
        outcome.fits(self.call.version)?;
        Ok(outcome)
    }
}
