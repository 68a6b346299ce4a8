//! Tears a pod down as it was set up, before the runtime does so in today's way.
//!
//! A runtime sends DEL with the configuration that it has now, to whichever files now have the
//! plugins' names. A plugin that has left the chain, or that an installer has replaced, would get no
//! DEL. So at a pod's first DEL, the chain in libcni's cache gets its own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use cni_shim_cni::caller::{self, Caller, Command};
use cni_shim_entry::call::Call;
use cni_shim_entry::hosted;
use cni_shim_entry::record::Record;
use cni_shim_entry::sys::{self, Access};
use nix::unistd::alarm;

use crate::catalog::{self, Ranges, RuleKind};
use crate::names::Time;
use crate::netconf::{self, Need};
use crate::node::libcni::Cached;
use crate::pods::{Builds, Link, Pod};
use crate::store::{State, Store, disk};
use crate::{node, pods, text};

/// For all the plugins together. The runtime gives its whole DEL about a minute.
pub const TIMEOUT: Duration = Duration::from_secs(30);
const LOOPBACK: &str = "lo";

/// Nobody hears of a failure but syslog. The rules and addresses that are left then, `heal` frees.
pub fn run(entry: &Path, call: &Call) {
    // The call is waiting.
    alarm::set(TIMEOUT.as_secs() as u32 + 10);
    if let Err(error) = tear_down(entry, call) {
        let container = String::from_utf8_lossy(call.container);
        log::warn!("cannot tear sandbox {container} down as it was set up: {error:#}");
    }
}

fn tear_down(entry: &Path, call: &Call) -> Result<()> {
    let mut site = hosted::site_of(entry).context("its entry has gone")?;
    let dir = sys::as_path(site.at_top(&[]).map_err(std::io::Error::from)?).canonicalize()?;
    let store = &Store::open(&dir)?;
    let runtime = node::runtime_using(&dir);
    let state = store.state()?;
    let Some(conf_dir) = state.conf_dir(None, runtime.as_ref()) else { return Ok(()) };
    let files = netconf::read_dir(&conf_dir, &dir, runtime.as_ref()).unwrap_or_default();
    let needs = Vec::from_iter(files.into_iter().flat_map(|file| file.needs));

    let string = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let (container, interface) = (string(call.container), string(call.interface));
    let mut pod = Pod::from_caches(store, &needs, &container)?;
    // Only containerd has loopback, and starts with it. Another DEL may be of one interface alone.
    let is_meant = |name: &str| name != LOOPBACK && (interface == LOOPBACK || interface == name);
    pod.cached.retain(|it| it.is_delegate || is_meant(&it.pod.ifname));
    let builds = Builds::read(store, &needs, std::slice::from_ref(&pod))?;
    let own = Vec::from_iter(pod.cached.iter().filter(|it| !it.is_delegate).cloned());
    let original = pods::needs_of(&own, &dir, &[]);
    let replaced = replaced_builds(store, &state, &builds, &pod);
    let is_unchanged = |then: &Need| {
        needs
            .iter()
            .any(|now| now.wins && (&now.plugin, &now.config) == (&then.plugin, &then.config))
    };
    if original.is_empty() || replaced.is_empty() && original.iter().all(is_unchanged) {
        return Ok(());
    }

    // The plugins pass entries, which must not take this for a first DEL again.
    let records = store.records(&container, Access::Update).map_err(std::io::Error::from)?;
    let is_torn_down = |it: &Record| {
        pod.cached.iter().any(|cached| cached.pod.ifname.as_bytes() == it.interface.as_bytes())
    };
    for (line, record) in records.iter().filter(|(_, it)| it.deleted.is_none() && is_torn_down(it))
    {
        let _ = records.write(line, &Record { deleted: Some(Time::now().0), ..record });
    }
    drop(records);

    let runtimes = Vec::from_iter(env::split_paths(&env::var_os("CNI_PATH").unwrap_or_default()));
    let search = Vec::from_iter(pod.multus_bin_dir().into_iter().chain(runtimes));
    let (env, netns) = (Vec::from_iter(env::vars_os()), string(call.netns));
    let (chain, start, mut left) = (pod.chain(), Instant::now(), Vec::new());
    for link in chain.links.iter().rev() {
        // The address goes last, and only if all that leads to it has gone.
        let must_wait = link.ipam().is_some() && !left.is_empty();
        if must_wait || !Path::new(&netns).exists() && could_hit_another_pod(link) {
            left.push(link);
            continue;
        }
        let own = match &link.bundle {
            Some(label) => Vec::from_iter(label.parse().ok().map(|it| store.bundle_bin(&it))),
            None => names_in(link).filter_map(|name| replaced.get(name).cloned()).collect(),
        };
        let cni_path = [own, search.clone()].concat();
        let caller =
            Caller { cni_path, timeout: TIMEOUT.saturating_sub(start.elapsed()), env: env.clone() };
        let attachment = caller::Pod { netns: netns.clone(), ..link.cached.pod.clone() };
        let result = link.cached.result.as_ref();
        // The plugin's own words may quote a secret, so they stay out of syslog.
        if caller.one(Command::Del, &link.list, 0, &attachment, result).is_err() {
            left.push(link);
        }
    }
    let is_lost = |ipam: &str| {
        catalog::get(ipam).is_none_or(|it| it.ranges != Some(Ranges::HostLocal))
            && original.iter().any(|then| then.plugin == ipam && !is_unchanged(then))
    };
    if left.iter().filter_map(|link| link.ipam()).any(is_lost) {
        own.iter().try_for_each(keep_for_heal)?;
    }
    ensure!(
        left.is_empty(),
        "{} could not be undone",
        text::list(left.iter().map(|it| it.plugin()))
    );
    // As after any DEL. The runtime's own then passes no result, whose addresses are free now.
    let cached = pod.cached.iter().map(|cached| &cached.path);
    chain.saved.iter().chain(cached).try_for_each(|path| disk::remove(path))?;
    log::info!("tore {} down with the plugins and the configuration of its ADD", pod.id);
    Ok(())
}

/// Gives a file of the cache a second name. The runtime is about to remove the first, and `heal` finds
/// no address without it but those of host-local.
fn keep_for_heal(Cached { path, .. }: &Cached) -> Result<()> {
    let name = format!("unfinished-{}", path.file_name().unwrap_or_default().display());
    Ok(fs::hard_link(path, path.with_file_name(name))?)
}

/// These DELs go by an address or a device, which a dead pod may have lost to a live one. Only `heal`
/// looks at the other pods.
fn could_hit_another_pod(link: &Link) -> bool {
    link.known().is_some_and(|it| it.rules == Some(RuleKind::Firewall))
        || !link.devices().is_empty()
}

fn names_in<'a>(link: &'a Link) -> impl Iterator<Item = &'a str> {
    [link.plugin()].into_iter().chain(link.ipam())
}

/// By name, the directories of the builds that set the pod up, and that the runtime would not reach:
/// an installer has replaced their entry, or they were an installer's file that has given way to one.
fn replaced_builds(
    store: &Store,
    state: &State,
    builds: &Builds,
    pod: &Pod,
) -> BTreeMap<String, PathBuf> {
    let records = store.records(&pod.id.container, Access::Read);
    let records = Vec::from_iter(records.iter().flat_map(|it| it.iter()).map(|(_, record)| record));
    let replaced = |name: &str| {
        let was_entry = records.iter().any(|it| it.may_have_passed(name.as_bytes()));
        let (is_entry, name) = (store.top().look(name).kind.is_entry(), name.parse().ok()?);
        let routed = &builds.find(pod, &name, None)?.build.digest;
        let installers =
            || state.offered.files.get(&name)?.sha256.as_ref().filter(|it| *it != routed);
        let digest = match (was_entry, is_entry) {
            (true, false) => routed,
            (false, true) => installers()?,
            _ => return None,
        };
        Some(store.build_dir(digest)).filter(|dir| dir.join(&name).is_file())
    };
    let chain = pod.chain();
    let links = chain.links.iter().filter(|link| link.bundle.is_none());
    links.flat_map(names_in).filter_map(|name| Some((name.into(), replaced(name)?))).collect()
}
