//! What a network's configuration promises a pod, and so which steps its trial has.

use std::collections::BTreeSet;

use cni_shim_cni::parse_cidr;
use cni_shim_kernel::nftables::Family;
use serde_json::Value;

use super::offer::Offer;
use super::stand_in::{POD_CIDR_IPV4, POD_CIDR_IPV6};
use crate::catalog::{self, Role};
use crate::netconf::Fields;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Gateway {
    /// The pods' gateway, if they have one, is nothing that the trial has.
    #[default]
    Unknown,
    Node,
    Lan,
}

#[derive(Default)]
pub struct Expected {
    /// What the first plugin does, unless the trial connects the pod in its place.
    pub role: Option<Role>,
    /// The plugin that connects the pod, for messages.
    pub connector: String,
    pub ipam: Option<String>,
    /// A pod gets an address of each of these.
    pub families: BTreeSet<Family>,
    /// The configuration leaves the addresses to the runtime, which passes these.
    pub offer: Option<Offer>,
    /// There is an address, or room on the uplink, for one pod only.
    pub is_single: bool,
    pub gateway: Gateway,
    /// The families in which a pod has a default route.
    pub default_routes: BTreeSet<Family>,
    pub masquerades: bool,
    /// Pods cannot reach each other.
    pub isolates: bool,
    /// A plugin moves the pod's routes, so that plain connections say nothing.
    pub reroutes: bool,
    /// The plugin that forwards hostPorts.
    pub port_mapper: Option<String>,
    /// The link of the node that pods are attached to.
    pub master: Option<String>,
}

impl Expected {
    /// Takes in the next plugin of the list. `worker` is the configuration of the plugin that does
    /// its work, which is its delegate if it has one. Without a `role`, a stand-in takes its place.
    /// `ipam` is its IPAM plugin, if that runs.
    pub fn add_plugin(
        &mut self,
        role: Option<Role>,
        config: &Value,
        worker: &Value,
        ipam: Option<&str>,
    ) {
        let name = worker.text("type").unwrap_or_default();
        if config.field("capabilities")["portMappings"] == true && role == Some(Role::Other) {
            self.port_mapper = Some(name.into());
        }
        self.reroutes |= role == Some(Role::Reroutes);
        self.isolates |= worker.text("ingressPolicy") == Some("isolated");
        if self.connector.is_empty() {
            self.connector = name.into();
            self.add_connector(role, worker);
            match ipam {
                Some(name) => self.add_ipam(name, worker),
                // The stand-in gives addresses and a gateway, and none of the configured routes.
                None if role.is_some() => self.default_routes.clear(),
                None => {}
            }
        }
    }

    fn add_connector(&mut self, role: Option<Role>, config: &Value) {
        let (ipam, is_on) = (config.field("ipam"), |key| config.field(key) == true);
        self.role = role;
        if role.is_none() || ipam.text("type").is_some() {
            add_families(ipam, &mut self.families);
            if self.families.is_empty() {
                self.families.insert(Family::V4);
            }
        }
        let routes = ipam.list("routes").iter().filter_map(|route| parse_cidr(route.text("dst")?));
        self.default_routes =
            routes.filter(|dst| dst.prefix() == 0).map(|dst| Family::of(dst.ip())).collect();
        if role.is_none() || role == Some(Role::Bridge) && is_on("isDefaultGateway") {
            self.default_routes.extend(Family::BOTH);
        }
        match role {
            None => self.gateway = Gateway::Node,
            Some(Role::Routed) => {
                (self.gateway, self.masquerades) = (Gateway::Node, is_on("ipMasq"))
            }
            Some(Role::Bridge) => {
                self.isolates |= is_on("portIsolation");
                if is_on("isGateway") || is_on("isDefaultGateway") {
                    (self.gateway, self.masquerades) = (Gateway::Node, is_on("ipMasq"));
                }
            }
            Some(Role::Uplink) => {
                let mode = config.text("mode").unwrap_or_default();
                self.master = config.text("master").map(String::from);
                self.isolates |= matches!(mode, "private" | "vepa");
                self.is_single |= mode == "passthru";
                if !matches!(mode, "l3" | "l3s") {
                    self.gateway = Gateway::Lan;
                }
            }
            Some(Role::Loopback) => self.is_single = true,
            Some(Role::Reroutes | Role::Other) => self.isolates = true,
        }
    }

    fn add_ipam(&mut self, name: &str, config: &Value) {
        let ipam = config.field("ipam");
        let has_ranges = catalog::get(name).is_some_and(|known| known.ranges.is_some());
        let mut ranges =
            ipam.list("ranges").iter().filter_map(Value::as_array).flatten().chain([ipam]);
        let is_one_address = |range: &Value| {
            range.text("rangeStart").is_some_and(|start| range.text("rangeEnd") == Some(start))
        };
        self.is_single |= !has_ranges || ranges.any(is_one_address);
        self.ipam = Some(name.into());

        let mut configured = BTreeSet::new();
        add_families(ipam, &mut configured);
        if configured.is_empty() {
            let offer = Offer::new(ipam.list("routes"), has_ranges);
            self.families.clone_from(&offer.families);
            self.offer = Some(offer);
        }
    }
}

/// Adds the family of each subnet or address that an IPAM plugin's configuration hands out.
fn add_families(config: &Value, families: &mut BTreeSet<Family>) {
    match config {
        Value::String(text) if text == POD_CIDR_IPV4 => families.extend([Family::V4]),
        Value::String(text) if text == POD_CIDR_IPV6 => families.extend([Family::V6]),
        // whereabouts also takes a range as `FIRST-LAST/LENGTH`.
        Value::String(text) => {
            let cidr = text.rsplit('-').next().and_then(parse_cidr);
            families.extend(cidr.map(|cidr| Family::of(cidr.ip())));
        }
        Value::Array(items) => items.iter().for_each(|item| add_families(item, families)),
        Value::Object(members) => {
            let others = members.iter().filter(|(key, _)| !key.eq_ignore_ascii_case("routes"));
            others.for_each(|(_, member)| add_families(member, families));
        }
        _ => {}
    }
}
