//! The files that plugins keep for pods: host-local's leases, and the configurations that flannel
//! and multus save for a DEL.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use cni_shim_cni::host_local;
use cni_shim_cni::json::Fields;
use serde_json::Value;

use crate::answer::Answer;
use crate::catalog::{self, Delegates, is_host_local};
use crate::names::Time;
use crate::netconf::Need;
use crate::node::input;
use crate::node::stamp::Seen;

/// An address that host-local has given out.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lease {
    /// The directory of one network, which is named after it.
    pub dir: PathBuf,
    pub address: IpAddr,
    /// Empty if the writer was killed, or the power failed before the disk had the file's content.
    pub container: String,
    pub interface: Option<String>,
    pub file: Seen,
}

impl Lease {
    /// Whether the file is still the one that was read.
    pub fn is_unchanged(&self) -> bool {
        self.file.is_unchanged() && lessee(&self.file.path).is_some_and(|it| it == self.container)
    }

    pub fn network(&self) -> String {
        self.dir.file_name().unwrap_or_default().to_string_lossy().into()
    }
}

/// A configuration that a plugin has saved under a container's ID.
#[derive(Clone, Debug)]
pub struct Saved {
    pub file: Seen,
    pub container: String,
    /// It is not JSON. A power cut leaves such files.
    pub is_damaged: bool,
}

/// The directories of every network in the usual place, and of those in `needs` wherever they are.
pub fn lease_dirs(needs: &[&Need]) -> BTreeSet<PathBuf> {
    let configured = needs.iter().filter(|need| is_host_local(&need.plugin));
    let configured =
        configured.filter_map(|it| host_local::directory(&it.config, it.config.text("name")?).ok());
    let usual = input::matching(host_local::DEFAULT_DATA_DIR.as_ref(), "*");
    usual.into_iter().chain(configured).filter(|dir| dir.is_dir()).collect()
}

pub fn leases(dir: &Path) -> Answer<Vec<Lease>> {
    let mut leases = Vec::new();
    let scanned = host_local::scan_unlocked(dir, |address, owner| {
        let file = Seen::now(dir.join(address.to_string()));
        // A directory, or a note that is not UTF-8, names no container either. It is no empty lease.
        let container = match owner.container_id.trim_matches('\0') {
            "" => lessee(&file.path),
            container => Some(container.into()),
        };
        let (dir, interface) = (dir.into(), owner.ifname.map(Into::into));
        leases.extend(container.map(|container| Lease {
            dir,
            address,
            container,
            interface,
            file,
        }));
    });
    scanned.map_or_else(|error| Answer::unknown(error.to_string()), |()| Answer::Known(leases))
}

/// The container that the lease at `path` names now.
fn lessee(path: &Path) -> Option<String> {
    let text = input::read(path).ok()?;
    Some(text.trim().lines().next().unwrap_or_default().trim_matches('\0').into())
}

/// Each plugin's usual directory for what it saves, and those that `needs` name.
pub fn saving_dirs(needs: &[&Need]) -> BTreeSet<PathBuf> {
    let usual = catalog::names().map(|name| (name, &Value::Null));
    let all = usual.chain(needs.iter().map(|need| (need.plugin.as_str(), &*need.config)));
    // What multus saves is of use only together with the runtime's cache, which leads to it.
    let is_alone = |name| catalog::get(name).is_some_and(|it| it.delegates != Delegates::Multus);
    let dirs = all.filter(|(name, _)| is_alone(name));
    dirs.filter_map(|(name, config)| catalog::saving_dir(name, config)).map(Into::into).collect()
}

pub fn saved(dir: &Path) -> Vec<Saved> {
    let read = |path: PathBuf| {
        let container: String = path.file_name()?.to_str()?.into();
        // The directory is the operator's choice, and may hold other things too.
        (is_generated(&container) || path.starts_with("/var/lib/cni")).then_some(())?;
        let file = Seen::now(path);
        let content = serde_json::from_str::<Value>(&input::read(&file.path).ok()?);
        // Any other leads to addresses that only a DEL can free, so it has to stay.
        let is_local =
            |it: &Value| is_host_local(it.field("ipam").text("type").unwrap_or_default());
        let is_damaged = content.is_err();
        content.as_ref().map_or(true, is_local).then_some(Saved { file, container, is_damaged })
    };
    input::matching(dir, "*").into_iter().filter_map(read).collect()
}

/// Whether a runtime made this ID up. They end in 64 hex digits, in cnitool's 20, or in a UUID.
pub fn is_generated(container: &str) -> bool {
    let end = container.bytes().rev().filter(|byte| *byte != b'-');
    !container.contains(char::is_whitespace) && end.take_while(u8::is_ascii_hexdigit).count() >= 20
}

pub fn modified(path: &Path) -> Option<Time> {
    path.metadata().and_then(|file| file.modified()).ok().map(Time::of)
}
