//! What is known about plugins, from `plugins/catalog.toml`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use cni_shim_cni::json::Fields;
use serde::Deserialize;
use serde_json::Value;

static CATALOG: LazyLock<BTreeMap<String, Plugin>> = LazyLock::new(|| {
    toml::from_str(include_str!("../plugins/catalog.toml")).expect("the built-in catalog is valid")
});

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Plugin {
    /// The bundle name for plugins that are released together.
    pub family: Option<String>,
    /// The daemon whose version the plugin must match.
    pub daemon: Option<String>,
    /// Its installer watches the file, and copies it back as soon as it changes.
    pub watched: bool,
    pub delegates: Delegates,
    pub ranges: Option<Ranges>,
    pub rules: Option<RuleKind>,
    pub saves: Option<Saves>,
    /// Once a pod's namespace is gone, and its rules, links and addresses too, the plugin holds
    /// nothing for it. `heal` then sends it no DEL.
    pub ends_with_namespace: bool,
    pub node: Vec<Requirement>,
    pub link: Option<LinkKind>,
    /// The links that its daemon makes, each with the bytes that it adds to a packet.
    pub tunnels: BTreeMap<String, u32>,
    pub socket: Option<Socket>,
    /// The key that names its kubeconfig. A dot separates the keys of nested objects.
    pub kubeconfig: Option<String>,
    /// The names of the sample networks that runtimes ship, and that run this plugin.
    pub samples: Vec<String>,
    /// What it does in a trial. A plugin that has no role is never run there.
    pub trial: Option<Role>,
    /// The value of `backend` with which it talks to a daemon after all.
    pub daemon_backend: Option<String>,
    /// Keys that refer to the node's own firewall rules, which a trial's node does not have.
    pub firewall_keys: Vec<String>,
}

/// What a plugin that needs nothing but the kernel does for a pod.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// It connects the pod to a bridge, which can be its gateway.
    Bridge,
    /// It connects the pod to the node, which routes for it.
    Routed,
    /// It puts the pod on the LAN, through the link that `master` names.
    Uplink,
    Loopback,
    /// It moves or replaces the pod's routes.
    Reroutes,
    /// It gives addresses, or adjusts a pod that another plugin has connected.
    Other,
}

/// How a plugin's configuration names the plugins that it runs.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Delegates {
    /// `ipam.type`, as in the specification.
    #[default]
    Ipam,
    /// `delegate` and `ipam`, completed from a subnet file.
    Flannel,
    /// Whole networks, in `delegates`, `clusterNetwork` and `defaultNetworks`.
    Multus,
    /// It runs none, whatever `ipam` says: its daemon has plugins of its own.
    None,
}

/// How an IPAM plugin's configuration gives its addresses.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Ranges {
    HostLocal,
    Whereabouts,
}

/// The netfilter rules that a plugin can make for a pod.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "lowercase")]
pub enum RuleKind {
    HostPort,
    Firewall,
    Masquerade,
}

impl std::fmt::Display for RuleKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::HostPort => "hostPort",
            Self::Firewall => "firewall",
            Self::Masquerade => "masquerade",
        })
    }
}

/// Where a plugin keeps a file for each container, from its ADD until its DEL.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Saves {
    pub dir: std::path::PathBuf,
    /// The key of its configuration that names another directory.
    pub key: String,
}

/// What the pod of a plugin's daemon needs of the node.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Requirement {
    Flexvolume,
    SharedMounts,
}

/// How a plugin connects a pod to the node.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum LinkKind {
    /// A port of a bridge, which can be the pods' gateway.
    Bridge,
    /// A veth pair whose end on the node is the pod's gateway.
    PointToPoint,
    /// A child of one of the node's links. The node does not route its traffic.
    Macvlan,
}

/// Where a plugin calls its daemon.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Socket {
    pub path: String,
    /// The key of the configuration that replaces `path`.
    pub key: Option<String>,
    /// The variable of the runtime's environment that replaces `path`.
    pub variable: Option<String>,
    /// The socket's name, if the path is that of its directory.
    pub file: Option<String>,
}

pub fn names() -> impl Iterator<Item = &'static str> {
    CATALOG.keys().map(String::as_str)
}

pub fn get(name: &str) -> Option<&'static Plugin> {
    CATALOG.get(name)
}

/// The directory in which the plugin `name` saves a file for each container, if it does.
pub fn saving_dir<'a>(name: &str, config: &'a Value) -> Option<&'a Path> {
    let saves = get(name)?.saves.as_ref()?;
    Some(config.text(&saves.key).map_or(&saves.dir, Path::new))
}

pub fn is_host_local(name: &str) -> bool {
    get(name).is_some_and(|known| known.ranges == Some(Ranges::HostLocal))
}

/// Whether a provider's daemon makes the link of this name, to reach the pods of other nodes.
pub fn is_tunnel(link: &str) -> bool {
    CATALOG.values().any(|plugin| plugin.tunnels.contains_key(link))
}

pub fn can_be_tried(name: &str) -> bool {
    get(name).is_some_and(|known| known.trial.is_some())
}

pub fn is_watched(name: &str) -> bool {
    get(name).is_some_and(|known| known.watched)
}

/// Whether it adds the networks that a pod asks for. Tenants define those, in no file of the node.
pub fn adds_pods_networks(name: &str) -> bool {
    get(name).is_some_and(|plugin| plugin.delegates == Delegates::Multus)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn knows_plugins_and_not_the_rest_of_a_userland() {
        assert_eq!(get("bridge").unwrap().family.as_deref(), Some("core"));
        assert_eq!(get("multus-shim").unwrap().delegates, Delegates::Multus);
        for name in ["cni", "cni-shim", "iptables", "runc"] {
            assert!(get(name).is_none(), "{name}");
        }
    }
}
