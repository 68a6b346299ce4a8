//! host-local's address ranges and lease files.

mod range;
mod store;

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::Value;

pub use self::range::{Range, RangeKeys, RangeSet, first_host};
pub use self::store::{Owner, Store, scan_unlocked};
use crate::{Result, json};

/// Holds a directory of leases for each network, unless `ipam.dataDir` names another place.
pub const DEFAULT_DATA_DIR: &str = "/var/lib/cni/networks";

/// The same object can be read as several types, so that each reader decodes only what it needs.
#[derive(Deserialize)]
struct Ipam<T> {
    ipam: T,
}

/// The directory of `network`'s leases. It is all that DEL needs, so a mistake in a range cannot
/// fail it.
pub fn directory(config: &Value, network: &str) -> Result<PathBuf> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Keys {
        data_dir: Option<PathBuf>,
    }
    let data_dir = json::decode::<Ipam<Keys>>(config)?.ipam.data_dir;
    Ok(data_dir.unwrap_or_else(|| DEFAULT_DATA_DIR.into()).join(network))
}

/// The range sets that `ipam` gives, not yet checked. The old form, with `subnet` in `ipam`
/// itself, comes before `ranges`.
pub fn configured_ranges(ipam: &Value) -> Result<Vec<Vec<RangeKeys>>> {
    #[derive(Deserialize)]
    struct Keys {
        #[serde(default)]
        ranges: Vec<Vec<RangeKeys>>,
    }
    let example = r#"write ipam as in {"ranges": [[{"subnet": "10.1.0.0/24"}]]}"#;
    let Keys { mut ranges } = json::decode(ipam).map_err(|error| error.details(example))?;
    let old_form: RangeKeys = json::decode(ipam)?;
    if old_form.subnet.is_some() {
        ranges.insert(0, vec![old_form]);
    }
    Ok(ranges)
}
