//! The files that plugins keep for pods: host-local's leases, and the configurations that flannel
//! and multus save for a DEL.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use cni_shim_cni::host_local;
use cni_shim_cni::json::Fields;
use serde_json::Value;

use crate::catalog::{self, Ranges};
use crate::netconf::Need;
use crate::node::input;
use crate::node::stamp::Stamp;

/// An address that host-local has given out.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lease {
    /// The directory of one network, which is named after it.
    pub dir: PathBuf,
    pub address: IpAddr,
    /// Empty if the writer was killed, or the power failed before the disk had the file's content.
    pub container: String,
    pub interface: Option<String>,
    stamp: Option<Stamp>,
}

impl Lease {
    pub fn path(&self) -> PathBuf {
        self.dir.join(self.address.to_string())
    }

    /// Whether the file is still the one that was read.
    pub fn is_unchanged(&self) -> bool {
        Stamp::of(&self.path()) == self.stamp
            && lessee(&self.dir, self.address).is_some_and(|it| it == self.container)
    }

    pub fn network(&self) -> String {
        self.dir.file_name().unwrap_or_default().to_string_lossy().into()
    }
}

/// A configuration that a plugin has saved under a container's ID.
#[derive(Clone, Debug)]
pub struct Saved {
    pub path: PathBuf,
    pub container: String,
    /// It is not JSON. A power cut leaves such files.
    pub is_damaged: bool,
}

/// The leases of every network in the usual place, and of those in `needs` wherever they are.
pub fn leases(needs: &[&Need]) -> Vec<Lease> {
    let configured = needs.iter().filter(|need| is_host_local(&need.plugin));
    let configured =
        configured.filter_map(|it| host_local::directory(&it.config, it.config.text("name")?).ok());
    let usual = input::matching(host_local::DEFAULT_DATA_DIR.as_ref(), "*");
    let mut leases = Vec::new();
    for dir in distinct(usual.into_iter().chain(configured)) {
        // What cannot be read is not known, and so is never freed.
        let _ = host_local::scan_unlocked(&dir, |address, owner| {
            let (container, interface) =
                (owner.container_id.trim_matches('\0').into(), owner.ifname.map(Into::into));
            let stamp = Stamp::of(&dir.join(address.to_string()));
            leases.push(Lease { dir: dir.clone(), address, container, interface, stamp });
        });
    }
    leases
}

/// The container that the lease of `address` in `dir` names now.
pub fn lessee(dir: &Path, address: IpAddr) -> Option<String> {
    let text = input::read(&dir.join(address.to_string())).ok()?;
    Some(text.trim().lines().next().unwrap_or_default().trim_matches('\0').into())
}

/// The directory in which the plugin `name` saves a file for each container, if it does.
pub fn saving_dir<'a>(name: &str, config: &'a Value) -> Option<&'a Path> {
    let saves = catalog::get(name)?.saves.as_ref()?;
    Some(config.text(&saves.key).map_or(&saves.dir, Path::new))
}

/// The files in each plugin's usual directory, and in those that `needs` name.
pub fn saved(needs: &[&Need]) -> Vec<Saved> {
    let usual = catalog::names().filter_map(|name| saving_dir(name, &Value::Null));
    let configured = needs.iter().filter_map(|need| saving_dir(&need.plugin, &need.config));
    let read = |path: PathBuf| {
        let container: String = path.file_name()?.to_str()?.into();
        // The directory is the operator's choice, and may hold other things too.
        let is_id = container.len() >= 32
            && container.bytes().all(|it| it.is_ascii_hexdigit() || it == b'-');
        (is_id || path.starts_with("/var/lib/cni")).then_some(())?;
        let content = serde_json::from_str::<Value>(&input::read(&path).ok()?);
        // Any other leads to addresses that only the runtime's DEL can free, so it has to stay.
        let is_local =
            |it: &Value| is_host_local(it.field("ipam").text("type").unwrap_or_default());
        content.as_ref().map_or(true, is_local).then_some(Saved {
            is_damaged: content.is_err(),
            container,
            path,
        })
    };
    let dirs = distinct(usual.chain(configured).map(PathBuf::from));
    dirs.flat_map(|dir| input::matching(&dir, "*")).filter_map(read).collect()
}

fn is_host_local(plugin: &str) -> bool {
    catalog::get(plugin).is_some_and(|known| known.ranges == Some(Ranges::HostLocal))
}

/// One name for each directory that exists.
fn distinct(dirs: impl Iterator<Item = PathBuf>) -> impl Iterator<Item = PathBuf> {
    let mut seen = BTreeSet::new();
    dirs.filter(move |dir| dir.canonicalize().is_ok_and(|real| seen.insert(real)))
}
