//! Is the network provider behind the winning configuration still there?

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Finding, Id, Node, Place, configs, kubeconfig};
use crate::catalog::{self, Delegates, Ranges};
use crate::names::Time;
use crate::netconf::{ConfFile, Fields, Need};

/// The API server accepts a token for this many seconds after it has expired.
const TOKEN_LEEWAY: u64 = 60;

pub fn check(node: &Node) -> Vec<Finding> {
    // A plugin that is missing has a finding of its own, which says the same.
    let needs = node.needs_in_use().filter(|(_, need)| is_installed(node, need));
    let mut findings = Vec::from_iter(needs.flat_map(|(place, need)| faults(node, &place, need)));
    findings.extend(winning_sample(node));
    findings
}

fn is_installed(node: &Node, need: &Need) -> bool {
    need.elsewhere.is_some() || node.dir().join(&need.plugin).is_file()
}

fn faults(node: &Node, place: &Place, need: &Need) -> impl Iterator<Item = Finding> + use<> {
    [dead_daemon(node, place, need), unusable_kubeconfig(place, need)].into_iter().flatten()
}

fn dead_daemon(node: &Node, place: &Place, need: &Need) -> Option<Finding> {
    let known = catalog::get(&need.plugin)?;
    let (socket, daemon) = (known.socket.as_ref()?, known.daemon.as_ref()?);
    let configured = socket.key.as_ref().and_then(|key| text_at(&need.config, key));
    let inherited =
        || node.runtime.as_ref()?.environment.as_ref()?.get(socket.variable.as_ref()?).cloned();
    let path = configured.map(String::from).or_else(inherited);
    let mut path = PathBuf::from(path.as_ref().unwrap_or(&socket.path));
    path.extend(&socket.file);

    let problem = match knock(&path).err()?.kind() {
        ErrorKind::NotFound => "which does not exist",
        ErrorKind::ConnectionRefused => "where nothing listens",
        _ => return None,
    };
    let cause = format!("{} calls {daemon} at {}, {problem}", need.plugin, path.display());
    let remedy = format!("start {daemon}; if it was uninstalled, move this file away");
    Some(Finding::new(Id::DaemonAbsent, place.clone(), cause, remedy).error())
}

/// Asks the kernel about a daemon's stream socket, without a connection that the daemon would see
/// or that would make systemd start it. If the daemon listens, the error is "wrong protocol type".
fn knock(socket: &Path) -> io::Result<()> {
    UnixDatagram::unbound()?.connect(socket)
}

fn unusable_kubeconfig(place: &Place, need: &Need) -> Option<Finding> {
    let (plugin, known) = (&need.plugin, catalog::get(&need.plugin)?);
    let file = if known.ranges == Some(Ranges::Whereabouts) {
        // A file that whereabouts cannot find has a finding of its own.
        configs::whereabouts_kubeconfig(need.config.field("ipam")).ok()?
    } else {
        PathBuf::from(text_at(&need.config, known.kubeconfig.as_ref()?)?)
    };
    let remedy = format!(
        "restart the pod that installs {plugin}, which writes a new one; if {plugin} was \
         uninstalled, move {} away",
        place.path
    );
    if file.try_exists().is_ok_and(|exists| !exists) {
        let cause = format!("{plugin}'s kubeconfig {} does not exist", file.display());
        return Some(Finding::new(Id::KubeconfigMissing, place.clone(), cause, remedy).error());
    }
    let expiry = kubeconfig::token_expiry(&file)?;
    (expiry.0.saturating_add(TOKEN_LEEWAY) < Time::now().0).then(|| {
        let cause =
            format!("the token with which {plugin} calls the API server expired at {expiry}");
        Finding::new(Id::TokenExpired, &file, cause, remedy).error()
    })
}

/// The string at a key such as `ipam.daemonSocketPath`.
fn text_at<'a>(config: &'a Value, key: &str) -> Option<&'a str> {
    let value = key.split('.').fold(config, |object, key| object.field(key));
    value.as_str().filter(|text| !text.is_empty())
}

/// A runtime's sample network that pods use, although a provider is ready to serve them.
fn winning_sample(node: &Node) -> Option<Finding> {
    if node.runtime.as_ref().is_some_and(|runtime| runtime.default_network.is_some()) {
        return None;
    }
    let (sample, name) = node.files.iter().flat_map(|file| &file.needs).find_map(|need| {
        let samples = &catalog::get(&need.plugin).filter(|_| need.wins)?.samples;
        Some((need, samples.iter().find(|name| need.config.text("name") == Some(name))?))
    })?;
    let hidden = node.files.iter().find(|file| !file.chosen && has_ready_provider(node, file))?;
    let cause = format!(
        "pods use the sample network {name:?} and not {}, so they get addresses that other nodes \
         cannot reach",
        hidden.path.display()
    );
    let remedy = "move this file out of the directory, then delete the pods that started on it";
    Some(Finding::new(Id::ConfigSample, &sample.file, cause, remedy).error())
}

/// Whether `file` runs a provider that shows signs of life. Its file may be the leftover instead.
fn has_ready_provider(node: &Node, file: &ConfFile) -> bool {
    let Some(first) = file.needs.first() else { return false };
    let is_provider = catalog::get(&first.plugin)
        .is_some_and(|known| known.delegates == Delegates::Flannel || known.daemon.is_some());
    let is_ready = |need: &Need| {
        is_installed(node, need)
            && faults(node, &Place::from(&file.path), need).next().is_none()
            && configs::own_files(node, Place::from(&file.path), need).is_none()
    };
    is_provider && file.needs.iter().all(is_ready)
}
