//! What the runtime asks: the configuration, and the attachment that it is about.

use std::collections::BTreeSet;
use std::env;

use cni_shim_kernel::nftables::Owner;
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha512};

use super::{Code, Error, Outcome, Result, Version, json};

const VALID_ATTACHMENTS: &str = "cni.dev/valid-attachments";

/// A plugin's configuration, with the keys that all plugins share already checked.
#[derive(Debug)]
pub struct Call {
    pub config: Value,
    /// The network's name, which is safe as a file name.
    pub network: String,
    pub version: Version,
}

impl Call {
    /// Accepts `config` for a plugin that speaks `oldest` and later versions.
    pub fn new(config: Value, oldest: Version) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Head {
            name: Option<String>,
            cni_version: Option<String>,
        }
        let head: Head =
            json::decode(&config).map_err(|error| Error { code: Code::DECODING, ..error })?;
        let network = head.name.unwrap_or_default();
        if !is_identifier(&network) {
            let msg = format!("invalid network name {network:?}");
            return Err(Error::with_code(Code::CONFIG, msg).details(IDENTIFIER_RULE));
        }
        let asked = head.cni_version.as_deref();
        let Some(version) = Version::parse(asked).filter(|version| *version >= oldest) else {
            let (asked, spoken) = (asked.unwrap_or("0.1.0"), oldest.and_later());
            return Err(Error::with_code(Code::VERSION, "incompatible CNI versions")
                .details(format!("the configuration is {asked:?}, the plugin speaks {spoken:?}")));
        };
        Ok(Self { config, network, version })
    }

    /// The plugin's own keys, decoded by the rules of [`json`].
    pub fn decode<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        json::decode(&self.config)
    }

    pub fn prev_result(&self) -> Result<Option<Outcome>> {
        let previous = json::at(&self.config, &["prevResult"]);
        previous.map(|previous| Outcome::decode(previous, self.version)).transpose()
    }

    /// The previous result, for a verb that cannot do without it.
    pub fn required_prev_result(&self) -> Result<Outcome> {
        self.prev_result()?.ok_or_else(|| {
            Error::new("the configuration has no prevResult")
                .details("this call must follow the plugin that makes the interface")
        })
    }

    pub fn valid_attachments(&self) -> Result<GcList> {
        #[derive(Deserialize)]
        struct Listed {
            #[serde(rename = "containerID")]
            container_id: String,
            ifname: String,
        }
        // The first printing of the specification had the second spelling.
        let keys = [VALID_ATTACHMENTS, "cni.dev/attachments"];
        let Some(list) = keys.iter().find_map(|key| self.config.get(key)) else {
            return Ok(GcList::Missing);
        };
        let Some(listed) = json::decode::<Option<Vec<Listed>>>(list)? else {
            return Ok(GcList::Null);
        };
        let pairs = listed.into_iter().map(|listed| (listed.container_id, listed.ifname));
        Ok(GcList::Given(pairs.collect()))
    }

    /// How the native nftables table names this network's `attachment`.
    pub fn owner(&self, attachment: &Attachment) -> Owner {
        Owner::new(&self.network, &attachment.container_id, &attachment.ifname)
    }

    /// The hex SHA-512 from which the reference plugins derive a container's device and chain names.
    pub fn container_hash(&self, container_id: &str) -> String {
        let hash = Sha512::new().chain_update(&self.network).chain_update(container_id);
        format!("{:x}", hash.finalize())
    }
}

/// What a GC request says about the attachments that are valid.
#[derive(Debug)]
pub enum GcList {
    Missing,
    /// CRI-O sends `null` when no pod is valid, and also for a network whose pods it does not know.
    Null,
    Given(ValidAttachments),
}

/// The attachments that GC must leave alone.
#[derive(Debug, Default)]
pub struct ValidAttachments(BTreeSet<(String, String)>);

impl FromIterator<(String, String)> for ValidAttachments {
    /// Takes each container ID with its interface name.
    fn from_iter<T: IntoIterator<Item = (String, String)>>(pairs: T) -> Self {
        Self(pairs.into_iter().collect())
    }
}

impl ValidAttachments {
    pub fn contains(&self, container_id: &str, ifname: &str) -> bool {
        self.0.contains(&(container_id.to_owned(), ifname.to_owned()))
    }

    /// Whether any interface of this container is valid.
    pub fn contains_container(&self, container_id: &str) -> bool {
        let next = self.0.range((container_id.to_owned(), String::new())..).next();
        next.is_some_and(|(id, _)| id == container_id)
    }

    /// Puts the list in a delegate's configuration.
    pub fn add_to(&self, config: &mut Value) {
        let list = self.iter().map(|(id, ifname)| json!({ "containerID": id, "ifname": ifname }));
        config[VALID_ATTACHMENTS] = list.collect();
    }

    /// Each container ID with its interface name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(id, ifname)| (id.as_str(), ifname.as_str()))
    }
}

/// The subject of ADD, CHECK and DEL.
#[derive(Debug)]
pub struct Attachment {
    /// Safe as a file name.
    pub container_id: String,
    pub ifname: String,
    /// The namespace's path. Only DEL may have none, and then it is empty.
    pub netns: String,
    /// `CNI_ARGS`, which only plugins that have arguments look into.
    args: String,
}

impl Attachment {
    pub fn from_environment(is_del: bool) -> Result<Self> {
        let container_id = required_variable("CNI_CONTAINERID")?;
        if !is_identifier(&container_id) {
            let msg = format!("invalid CNI_CONTAINERID {container_id:?}");
            return Err(Error::with_code(Code::ENVIRONMENT, msg).details(IDENTIFIER_RULE));
        }
        let ifname = required_variable("CNI_IFNAME")?;
        // The DEL that follows a refused ADD must succeed, and to a lookup `%` is no pattern.
        let literal = if is_del { &ifname.replace('%', "_") } else { &ifname };
        if !is_interface_name(literal) {
            let msg = format!("invalid CNI_IFNAME {ifname:?}");
            return Err(Error::with_code(Code::ENVIRONMENT, msg).details(INTERFACE_NAME_RULE));
        }
        let netns = if is_del { variable } else { required_variable }("CNI_NETNS")?;
        let args = env::var_os("CNI_ARGS").unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { container_id, ifname, netns, args })
    }

    /// The value of `key` in `CNI_ARGS`, for a plugin that knows no other key.
    pub fn only_arg(&self, key: &str) -> Result<Option<&str>> {
        only_arg(&self.args, key)
    }
}

pub(crate) fn only_arg<'a>(args: &'a str, wanted: &str) -> Result<Option<&'a str>> {
    if args.is_empty() {
        return Ok(None);
    }
    let (mut found, mut unknown, mut ignore_unknown) = (None, None, false);
    for pair in args.split(';') {
        let invalid = || Error::new(format!("invalid pair {pair:?} in CNI_ARGS"));
        match pair.split_once('=').filter(|(_, value)| !value.contains('=')).ok_or_else(invalid)? {
            (key, value) if key == wanted => found = Some(value),
            ("IgnoreUnknown", value) => match value.to_ascii_lowercase().as_str() {
                "1" | "true" => ignore_unknown = true,
                "0" | "false" => ignore_unknown = false,
                _ => return Err(invalid()),
            },
            (key, _) => unknown = Some(key),
        }
    }
    match unknown {
        Some(key) if !ignore_unknown => Err(Error::new(format!("unknown key {key:?} in CNI_ARGS"))
            .details("remove it, or add IgnoreUnknown=1")),
        _ => Ok(found.filter(|value| !value.is_empty())),
    }
}

/// An environment variable; an unset one is empty.
pub fn variable(name: &str) -> Result<String> {
    let value = env::var_os(name).unwrap_or_default().into_string();
    value.map_err(|_| Error::with_code(Code::ENVIRONMENT, format!("{name} is not valid UTF-8")))
}

pub fn required_variable(name: &str) -> Result<String> {
    Some(variable(name)?).filter(|value| !value.is_empty()).ok_or_else(|| {
        Error::with_code(Code::ENVIRONMENT, format!("the environment variable {name} is required"))
    })
}

const IDENTIFIER_RULE: &str = "use a letter or digit, then letters, digits, '_', '.' and '-'";

/// Whether the specification allows this as a network's name or a container's ID.
pub fn is_identifier(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

pub const INTERFACE_NAME_RULE: &str = "use at most 15 bytes, with no '/', ':', '%' or white space";

/// Whether the kernel would give a link exactly this name. It takes `%` for a pattern.
pub fn is_interface_name(text: &str) -> bool {
    (1..libc::IFNAMSIZ).contains(&text.len())
        && !matches!(text, "." | "..")
        && !text.contains(|c: char| "/:%\0".contains(c) || c.is_whitespace())
}
