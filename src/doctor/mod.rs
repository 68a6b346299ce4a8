//! `doctor`: looks for what stops pods, or will, and changes nothing.
//!
//! The node is read once, into a [`Node`], and each of the [`CHECKS`] turns that into findings. A
//! new finding needs an [`Id`], a row in `docs/findings.md` and a fault in
//! `netns-tests/tests/doctor`.

mod addresses;
mod configs;
mod entries;
mod exemptions;
mod facts;
mod finding;
mod firewall;
mod forwarding;
mod given;
mod host;
mod hostports;
mod kubeconfig;
mod links;
mod network;
mod outcomes;
mod plugins;
mod pods;
mod pools;
mod providers;
mod routed;
mod runtime;
mod standings;
mod store;

use std::path::{Path, PathBuf};

use serde::Serialize;

use self::facts::{Contents, Node};
pub use self::finding::Id;
use self::finding::{Finding, Place, Severity};
use self::network::Host;
use crate::names::PluginName;
use crate::pods::{Builds, GRACE, Pods, Survey, delegated_needs};
use crate::store::Store;
use crate::{netconf, node, trace};

const CHECKS: &[fn(&Node) -> Vec<Finding>] = &[
    store::check,
    store::mount,
    store::builds,
    entries::check,
    entries::permissions,
    runtime::check,
    runtime::hidden_entries,
    runtime::stranded_add_ons,
    runtime::cni_versions,
    configs::check,
    configs::plugin_files,
    plugins::check,
    plugins::foreign,
    addresses::check,
    hostports::check,
    exemptions::check,
    given::check,
    host::check,
    providers::check,
    links::check,
    forwarding::check,
    pods::check,
    outcomes::failing,
    outcomes::chain,
];

#[derive(Serialize)]
pub struct Diagnosis {
    pub dir: String,
    pub runtime: Option<String>,
    /// What was assumed about the runtime, since it could not be asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub assumption: Option<String>,
    pub conf_dir: Option<String>,
    /// The configurations that win.
    pub configs: Vec<String>,
    /// The networks that were found in the files on the command line.
    pub given: Vec<Place>,
    /// What doctor could not look at, each with the reason.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unchecked: Vec<String>,
    pub errors: usize,
    pub warnings: usize,
    pub findings: Vec<Finding>,
    #[serde(skip)]
    node: Node,
}

impl Diagnosis {
    pub fn has_error(&self, id: Id) -> bool {
        self.findings.iter().any(|it| (it.id, it.severity) == (id, Severity::Error))
    }

    pub fn pods(&self) -> &Pods {
        &self.node.pods.pods
    }

    /// A plugin's name for each running pod that has another build of it than the active one.
    pub fn outdated_builds(&self) -> Vec<PluginName> {
        let (node, pods) = (&self.node, &self.pods().all);
        let configured = Vec::from_iter(node.needs().map(|(_, need)| need.clone()));
        let Ok(builds) = Builds::read(&node.store, &configured, pods) else { return Vec::new() };
        let all = pods.iter().filter(|pod| pod.is_running()).flat_map(|pod| builds.all_of(pod));
        all.filter(|(_, serving)| serving.is_outdated).map(|(name, _)| name).collect()
    }
}

/// Examines the node, and `files` as if they were on it.
pub fn diagnose(store: &Store, conf_dir: Option<&PathBuf>, files: &[PathBuf]) -> Diagnosis {
    let mut node = Node::read(store, conf_dir);
    node.given = files.iter().flat_map(|path| given::read(path, &node)).collect();
    let mut findings = node.findings();
    // doctor takes no lock. What looked wrong in the middle of a change gets a second look.
    if !findings.is_empty()
        && store.state().ok().as_ref() != node.contents.as_ref().ok().map(|it| &it.state)
    {
        node.contents = Contents::read(store);
        findings = node.findings();
    }

    let errors = findings.iter().filter(|finding| finding.severity == Severity::Error).count();
    let shown = |path: &Path| path.display().to_string();
    Diagnosis {
        dir: shown(store.dir()),
        unchecked: node.unchecked(),
        assumption: node.runtime.as_ref().and_then(|runtime| runtime.assumption.clone()),
        runtime: node
            .runtime
            .as_ref()
            .filter(|it| it.kind != node::Kind::Unknown)
            .map(|it| it.name.clone()),
        conf_dir: node.conf_dir.as_deref().map(shown),
        configs: node
            .files
            .iter()
            .filter(|file| file.chosen)
            .map(|file| shown(&file.path))
            .collect(),
        given: node
            .given
            .iter()
            .filter(|it| !it.needs.is_empty())
            .map(|it| it.place.clone())
            .collect(),
        errors,
        warnings: findings.len() - errors,
        findings,
        node,
    }
}

impl Node {
    fn read(store: &Store, conf_dir: Option<&PathBuf>) -> Self {
        let dir = store.dir();
        let runtime = node::runtimes(Some(dir)).into_iter().next();
        let user = runtime.as_ref().filter(|runtime| runtime.uses(dir));
        let conf_dir = store.state().unwrap_or_default().conf_dir(conf_dir, user);
        let files =
            conf_dir.as_ref().and_then(|conf_dir| netconf::read_dir(conf_dir, dir, user).ok());
        let mut node = Self {
            store: store.clone(),
            contents: Contents::read(store),
            runtime,
            conf_dir,
            files: files.unwrap_or_default(),
            given: Vec::new(),
            host: Host::read(),
            delegated: Vec::new(),
            pods: Default::default(),
            ledger: trace::current(store).unwrap_or_default(),
        };
        if node.is_real() {
            let configured = Vec::from_iter(node.needs().map(|(_, need)| need.clone()));
            node.pods = Survey::new(store, &configured, GRACE).diagnose();
            let cached = node.pods.pods.not_dead().flat_map(|pod| &pod.cached);
            let delegates = cached.filter(|it| it.is_delegate).cloned().collect();
            node.delegated = delegated_needs(delegates, &configured, dir, &node.bin_dirs());
        }
        node
    }

    fn findings(&self) -> Vec<Finding> {
        let mut findings = Vec::from_iter(CHECKS.iter().flat_map(|check| check(self)));
        findings.sort();
        findings.dedup();
        findings
    }

    fn unchecked(&self) -> Vec<String> {
        let has_networks = self.needs_in_use().next().is_some();
        let gap = match &self.host {
            Err(error) => Some(format!("the node's links, sysctls and firewall: {error:#}")),
            Ok(host) if host.ruleset.is_err() => {
                Some("the firewall's rules: reading them takes CAP_NET_ADMIN".into())
            }
            Ok(_) => None,
        };
        let of_pods = self.pods.gaps(self.runtime.as_ref()).into_iter().map(|gap| gap.to_string());
        gap.filter(|_| has_networks && self.is_real()).into_iter().chain(of_pods).collect()
    }
}
