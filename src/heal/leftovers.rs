//! The repairs that need no plugin: of calls, links and files that no pod has a use for.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use cni_shim_kernel::rtnl::Rtnl;

use super::options::Options;
use super::plugins::Plugins;
use super::repair::Repair;
use super::report::{Item, Subject};
use super::turn::Turn;
use crate::pods::{Call, Diagnosis, Fault};
use crate::store::disk;

/// Where the files go that heal can do nothing with. No plugin or runtime looks there.
pub const SET_ASIDE_DIR: &str = "/var/lib/cni/set-aside";

pub fn orphaned_calls<'a>(
    _: &'a Options,
    _: &Plugins,
    diagnosis: &'a Diagnosis,
) -> Vec<Repair<'a>> {
    let repair = |fault: &'a Fault| {
        let Fault::OrphanedCall { pod, calls } = fault else { return None };
        let pids = Vec::from_iter(calls.iter().map(|call| call.pid.to_string())).join(" ");
        let what = format!("end the {} (process {pids})", calls.first()?.command);
        let why = "it hangs and holds others up, and its caller is gone";
        let end = move |_: &Turn| {
            let ended = calls.iter().try_for_each(Call::end);
            ended.with_context(|| format!("run `kill -KILL {pids}` on the node itself"))
        };
        Some(Repair::of_node(Item::due(Subject::OrphanedCall, what, why).about(pod), end))
    };
    diagnosis.faults.iter().filter_map(repair).collect()
}

pub fn links_and_files<'a>(
    _: &'a Options,
    _: &Plugins,
    diagnosis: &'a Diagnosis,
) -> Vec<Repair<'a>> {
    let repair = |fault: &'a Fault| match fault {
        Fault::IdleLink { name } => {
            let link =
                diagnosis.pods.idle_links.required().ok()?.iter().find(|it| it.name == *name)?;
            let why = "the bandwidth plugin made it for a pod that is gone";
            let item = Item::due(Subject::Leftover, format!("remove the link {name}"), why);
            // An ADD makes the link a moment before it connects it.
            Some(Repair::of_node(item, |turn| {
                turn.alone()?;
                Ok(Rtnl::open()?.delete_link(link)?)
            }))
        }
        Fault::EmptyFile { path } => {
            let what = format!("move {} to {SET_ASIDE_DIR}", path.display());
            let why = "it is empty or cut short, which can fail a DEL";
            Some(Repair::of_node(Item::due(Subject::EmptyFile, what, why), |_| set_aside(path)))
        }
        _ => None,
    };
    diagnosis.faults.iter().filter_map(repair).collect()
}

pub fn set_aside(path: &Path) -> Result<()> {
    let name = path.to_string_lossy().trim_start_matches("/var/lib/cni/").replace('/', "_");
    disk::ensure_dir(SET_ASIDE_DIR.as_ref(), disk::PRIVATE_DIR)?;
    // It is copied, since a plugin's directory can be on another file system.
    let moved =
        fs::copy(path, Path::new(SET_ASIDE_DIR).join(name)).and_then(|_| fs::remove_file(path));
    moved
        .or_else(|error| if path.exists() { Err(error) } else { Ok(()) })
        .with_context(|| format!("cannot move {}", path.display()))
}
