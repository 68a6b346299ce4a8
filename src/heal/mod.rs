//! `heal`: frees what dead pods hold, and restores the rules that live pods have lost.
//!
//! [`crate::pods::diagnose`] says what is wrong, and nothing here judges a pod again. Each repair
//! leaves the evidence of its own need until last, so a run that is killed is finished by the next.

mod directory;
mod free;
mod plugins;
mod report;
mod restore;
mod stand_in;
mod table;

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

pub use self::report::{Item, Outcome, Report, Subject};
use crate::netconf::Need;
use crate::node::RUN_DIR;
use crate::pods::{self, Diagnosis, Fault, Pod, Pods, State};
use crate::store::{Store, disk};
use crate::text;

/// Where the files go that are no JSON. No plugin or runtime looks there.
const SET_ASIDE_DIR: &str = "/var/lib/cni/set-aside";

pub struct Options<'a> {
    pub store: &'a Store,
    /// What the node's network configurations run.
    pub needs: &'a [Need],
    /// A dead pod is left to the runtime until its newest file is this old.
    pub grace: Duration,
    pub dry_run: bool,
}

impl Options<'_> {
    fn diagnose(&self) -> Diagnosis {
        pods::diagnose(self.store, self.needs, self.grace)
    }

    fn read_pods(&self) -> Pods {
        Pods::read_with(self.store, self.needs, self.grace)
    }

    /// Makes a repair, unless this is a dry run.
    fn attempt(&self, item: Item, repair: impl FnOnce() -> Result<()>) -> Item {
        if self.dry_run { item } else { item.tried(repair()) }
    }
}

/// `own_path` is the running `cni-shim`.
pub fn run(options: &Options, own_path: &Path) -> Result<Report> {
    ensure!(
        geteuid().is_root(),
        "only root can see and repair what pods hold; run cni-shim as root"
    );
    let _turn = (!options.dry_run).then(take_turn).transpose()?;
    // The plugins must work before they can repair anything.
    let mut items = directory::sync(options, own_path);
    let mut diagnosis = options.diagnose();

    let start = items.len();
    items.extend(diagnosis.faults.iter().filter_map(|fault| clear_file(options, fault)));
    items.extend(free::dead_pods(options, &diagnosis));
    // A dead pod's rules go first, since they would outrank those that are restored.
    if items[start..].iter().any(|it| matches!(it.outcome, Outcome::Done | Outcome::Failed)) {
        diagnosis = options.diagnose();
    }
    items.extend(restore::lost_rules(options, &diagnosis));
    items.extend(table::retire(options, &diagnosis.pods));
    items.extend(unsure(&diagnosis.pods));
    let left =
        items.iter().filter(|it| it.remains && it.outcome == Outcome::Left && !options.dry_run);
    left.for_each(|item| log::warn!("heal: {item}"));
    Ok(Report::new(options.store.dir().into(), options.dry_run, items))
}

/// The one repair that `uninstall` makes: it removes the native table if no pod needs it.
pub fn retire_native_table(options: &Options) -> Option<Item> {
    table::retire(options, &options.read_pods())
}

/// Two runs at once could both add a rule.
fn take_turn() -> Result<File> {
    disk::ensure_dir(RUN_DIR.as_ref(), disk::PRIVATE_DIR)?;
    let path = Path::new(RUN_DIR).join("heal.lock");
    let file = disk::open_or_create(&path, disk::PRIVATE_FILE)?;
    file.lock().with_context(|| format!("cannot lock {}", path.display()))?;
    Ok(file)
}

/// Repairs a fault that is one file.
fn clear_file(options: &Options, fault: &Fault) -> Option<Item> {
    match fault {
        Fault::EmptyLease { lease } => {
            let what = format!("free the address {} on {}", lease.address, lease.network());
            let item = Item::due(
                Subject::EmptyLease,
                what,
                "its lease is empty, and nothing has the address",
            );
            Some(options.attempt(item, || free::release(lease)))
        }
        Fault::EmptyFile { path } => {
            let what = format!("move {} to {SET_ASIDE_DIR}", path.display());
            let item = Item::due(
                Subject::EmptyFile,
                what,
                "it is empty or cut short, which can fail a DEL",
            );
            Some(options.attempt(item, || set_aside(path)))
        }
        _ => None,
    }
}

fn set_aside(path: &Path) -> Result<()> {
    let name = path.to_string_lossy().trim_start_matches("/var/lib/cni/").replace('/', "_");
    disk::ensure_dir(SET_ASIDE_DIR.as_ref(), disk::PRIVATE_DIR)?;
    // It is copied, since a plugin's directory can be on another file system.
    let moved =
        fs::copy(path, Path::new(SET_ASIDE_DIR).join(name)).and_then(|_| fs::remove_file(path));
    moved
        .or_else(|error| if path.exists() { Err(error) } else { Ok(()) })
        .with_context(|| format!("cannot move {}", path.display()))
}

fn unsure(pods: &Pods) -> Vec<Item> {
    let all = pods.all.iter().chain(&pods.nameless);
    let unsure = all.filter(|pod| pod.state == State::Unsure && pod.holds_anything());
    let item = |pod: &Pod| {
        let item = Item::due(Subject::UnsurePod, format!("free {}", holdings(pod)), "");
        Item { remains: pods.blindness.is_some(), ..item.about(&pod.id).left(&pod.reason) }
    };
    let mut items = Vec::from_iter(unsure.map(item));
    let unread = "they cannot be read without CAP_NET_ADMIN and CAP_NET_RAW";
    if let Some(why) = pods.blindness.or(pods.forwarded.is_none().then_some(unread)) {
        items.push(Item::due(Subject::LostRules, "check the rules of live pods", "").left(why));
    }
    items
}

/// "the address 10.42.0.7 and the hostPort 80/tcp".
fn holdings(pod: &Pod) -> String {
    let ports = std::collections::BTreeSet::from_iter(
        pod.rules.iter().filter_map(|it| Some(it.port?.to_string())),
    );
    let mut parts = Vec::from_iter(pod.leases.iter().map(|it| format!("address {}", it.address)));
    if !ports.is_empty() {
        parts.push(format!("hostPort {}", text::excerpt(&Vec::from_iter(ports).join(" "), 80)));
    }
    if pod.rules.iter().any(|rule| rule.kind == crate::catalog::RuleKind::Masquerade) {
        parts.push("masquerade".into());
    }
    match parts.is_empty() {
        true if pod.rules.is_empty() => "the attachment".into(),
        true => "the rules".into(),
        false => format!("the {}", parts.join(" and the ")),
    }
}
