//! bridge's configuration.

use serde::Deserialize;
use serde_json::Value;

use crate::kernel::mac::Mac;
use crate::protocol::{
    Call, Delegate, Dns, Error, INTERFACE_NAME_RULE, Result, is_interface_name, json,
};

const DEFAULT_BRIDGE: &str = "cni0";

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Config {
    bridge: Option<String>,
    is_gateway: bool,
    pub is_default_gateway: bool,
    pub force_address: bool,
    pub ip_masq: bool,
    mtu: u32,
    pub hairpin_mode: bool,
    pub promisc_mode: bool,
    pub port_isolation: bool,
    #[serde(rename = "enabledad")]
    pub enable_dad: bool,
    pub disable_container_interface: bool,
    pub dns: Dns,
    args: Args,
    runtime_config: MacRequest,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Args {
    cni: MacRequest,
}

#[derive(Debug, Default, Deserialize)]
struct MacRequest {
    mac: Option<String>,
}

impl Config {
    pub fn new(call: &Call) -> Result<Self> {
        let config: Self = call.decode()?;
        if !is_interface_name(config.bridge()) {
            let msg = format!("invalid bridge name {:?}", config.bridge());
            return Err(Error::new(msg).details(INTERFACE_NAME_RULE));
        }
        if config.hairpin_mode && config.promisc_mode {
            return Err(Error::new("hairpinMode and promiscMode exclude each other"));
        }
        if config.disable_container_interface && ipam_type(call)?.is_some() {
            return Err(Error::new("disableContainerInterface and ipam exclude each other"));
        }
        Ok(config)
    }

    pub fn bridge(&self) -> &str {
        self.bridge.as_deref().unwrap_or(DEFAULT_BRIDGE)
    }

    pub fn is_gateway(&self) -> bool {
        self.is_gateway || self.is_default_gateway
    }

    pub fn mtu(&self) -> Option<u32> {
        Some(self.mtu).filter(|mtu| *mtu != 0)
    }

    /// The MAC asked for the container's end. `mac_arg` is the `MAC` of `CNI_ARGS`.
    pub fn mac(&self, mac_arg: Option<&str>) -> Result<Option<Mac>> {
        let asked = self.runtime_config.mac.as_deref().or(self.args.cni.mac.as_deref()).or(mac_arg);
        let parse =
            |text| Mac::parse(text).ok_or_else(|| Error::new(format!("invalid MAC {text:?}")));
        asked.map(parse).transpose()
    }
}

/// The IPAM plugin, if there is one. DEL needs no other key, so a mistake in one cannot fail it.
pub fn ipam(call: &Call) -> Result<Option<Delegate>> {
    ipam_type(call)?.map(|name| Delegate::find(&name)).transpose()
}

/// The bridge's name, for GC, which no other key may fail.
pub fn name_in(config: &Value) -> String {
    json::text(config, "bridge").unwrap_or(DEFAULT_BRIDGE).to_owned()
}

/// `ipMasq`, for calls that no other key may fail.
pub fn masquerades(config: &Value) -> bool {
    json::at(config, &["ipMasq"]).is_some_and(|value| *value == true)
}

fn ipam_type(call: &Call) -> Result<Option<String>> {
    #[derive(Deserialize)]
    struct Keys {
        ipam: Option<Ipam>,
    }
    #[derive(Deserialize)]
    struct Ipam {
        r#type: Option<String>,
    }
    Ok(call.decode::<Keys>()?.ipam.and_then(|ipam| ipam.r#type))
}

pub fn refuse_unsupported(config: &Value) -> Result<()> {
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Keys {
        vlan: i64,
        vlan_trunk: Option<Value>,
        macspoofchk: bool,
        group_fwd_mask: i64,
        ip_masq: bool,
        ip_masq_backend: Option<String>,
    }
    let keys: Keys = json::decode(config)?;
    let backend = keys.ip_masq_backend.filter(|_| keys.ip_masq);
    let options = [
        ("vlan", keys.vlan != 0),
        ("vlanTrunk", keys.vlan_trunk.is_some()),
        ("macspoofchk", keys.macspoofchk),
        ("groupFwdMask", keys.group_fwd_mask != 0),
        ("ipMasqBackend other than \"nftables\"", backend.is_some_and(|name| name != "nftables")),
    ];
    match options.into_iter().find(|(_, used)| *used) {
        Some((option, _)) => Err(Error::unsupported("bridge", option)),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::properties::{call, damaged, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_damaged_configuration_is_refused_or_names_a_link(config in damaged(json!({
            "bridge": "br0", "mtu": 1400, "isGateway": true, "dns": {"search": ["a"]},
            "args": {"cni": {"mac": "0200.0000.0001"}}, "ipam": {"type": "host-local"},
        }))) {
            if let Ok(config) = Config::new(&call(config)) && config.mac(None).is_ok() {
                let name = config.bridge();
                prop_assert!(name.len() < 16 && !name.contains(['/', '%']) && name != "..");
            }
        }

        #[test]
        fn a_mac_is_read_in_each_notation(bytes in any::<[u8; 6]>(), extra in "[0-9g:+.-]") {
            let colons = Mac(bytes).to_string();
            let bare = colons.replace(':', "");
            let dots = format!("{}.{}.{}", &bare[..4], &bare[4..8], &bare[8..]);
            for text in [colons.replace(':', "-").to_uppercase(), colons, bare, dots] {
                prop_assert_eq!(Mac::parse(&text), Some(Mac(bytes)));
                prop_assert_eq!(Mac::parse(&format!("{extra}{text}")), None);
            }
        }
    }
}
