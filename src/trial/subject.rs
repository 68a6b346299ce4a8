//! What a trial is about: the networks that pods use, and the programs that would serve them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use cni_shim_entry::hosted;
use serde_json::Value;

use crate::catalog::{self, Delegates};
use crate::names::{BundleId, PluginName};
use crate::netconf::{self, ConfFile, Network, multus};
use crate::node::libcni::Cached;
use crate::node::{Kind, Runtime, same_file};
use crate::store::{Build, Bundle, Store, Table};

/// From plugin name to an executable file.
pub type Programs = BTreeMap<String, PathBuf>;

/// What a stable directory would run, before a change or after it. Two paths that are equal stand
/// for the same build.
#[derive(Clone, Default, PartialEq)]
pub struct Builds {
    pub stable_dir: PathBuf,
    /// For each name in the directory: the build behind its entry, or the file that stands there.
    pub names: Programs,
    /// The builds of each bundle, for the meta-plugin form.
    pub bundles: BTreeMap<String, Programs>,
}

impl Builds {
    /// What `store` runs under `table`. A file that is not cni-shim's serves its own name, unless
    /// that is one of the `replaced`. `locate` says where a build can be run.
    pub fn of(
        store: &Store,
        table: &Table,
        bundles: &BTreeMap<BundleId, Bundle>,
        replaced: &BTreeSet<PluginName>,
        locate: &dyn Fn(&PluginName, &Build) -> PathBuf,
    ) -> Self {
        let program =
            |(name, build): (&PluginName, &Build)| (name.to_string(), locate(name, build));
        let mut names: Programs =
            table.iter().map(|(name, row)| program((name, &row.build))).collect();
        let top = store.top();
        for name in top.names().unwrap_or_default() {
            let Some(name) = name.to_str().and_then(|it| it.parse::<PluginName>().ok()) else {
                continue;
            };
            if !replaced.contains(&name) && top.look(&name).kind.serves_itself() {
                names.insert(name.to_string(), store.dir().join(name));
            }
        }
        let builds = |bundle: &Bundle| bundle.builds.iter().map(program).collect();
        let bundles = bundles.iter().map(|(id, bundle)| (id.to_string(), builds(bundle))).collect();
        Self { stable_dir: store.dir().into(), names, bundles }
    }

    /// The program that a caller finds as `name` when it searches the directories in `search`.
    pub(super) fn find(&self, name: &str, search: &[PathBuf]) -> Option<PathBuf> {
        let in_dir = |dir: &PathBuf| {
            let file = dir.join(name);
            if same_file(dir, &self.stable_dir) || same_file(&file, &self.stable_dir.join(name)) {
                self.names.get(name).cloned()
            } else {
                // An entry of another stable directory works only where it stands.
                file.is_file().then(|| hosted::build_behind(&file).unwrap_or(file))
            }
        };
        search.iter().filter(|_| !name.contains('/')).find_map(in_dir)
    }
}

/// A network to try.
#[derive(Clone, Debug)]
pub struct Subject {
    pub network: Network,
    /// The file that has its configuration.
    pub file: PathBuf,
    /// The directories in which its caller looks for plugins.
    pub(super) search: Vec<PathBuf>,
    /// The runtime, which decides whether pods get a CHECK.
    pub(super) runtime: Kind,
}

/// The networks of a node, in the order in which a pod meets them.
pub struct Subjects {
    pub all: Vec<Subject>,
    /// Why pods use a configuration that cannot be read, for each such file.
    pub unreadable: Vec<String>,
    conf_dir: Option<PathBuf>,
    bin_dirs: Vec<PathBuf>,
    runtime: Kind,
    /// The directory that the node's multus searches before `bin_dirs`.
    multus_dir: PathBuf,
}

impl Subjects {
    /// The `files` of `conf_dir` that the runtime picks, the networks that multus delegates to, and
    /// those of `delegates`, which are the attachments that multus has made on this node.
    pub fn of_node(
        stable_dir: &Path,
        conf_dir: Option<&Path>,
        runtime: Option<&Runtime>,
        files: &[ConfFile],
        delegates: &[Cached],
    ) -> Self {
        let mut subjects = Self {
            all: Vec::new(),
            unreadable: Vec::new(),
            conf_dir: conf_dir.map(PathBuf::from),
            bin_dirs: runtime.map_or_else(|| vec![stable_dir.into()], |it| it.bin_dirs.clone()),
            runtime: runtime.map_or(Kind::Unknown, |it| it.kind),
            multus_dir: multus::bin_dir(&Value::Null).into(),
        };
        let mut has_multus = false;
        for file in files.iter().filter(|file| file.chosen) {
            if let Some(error) = file.network.as_ref().err().or(file.broken_delegate.as_ref()) {
                subjects.unreadable.push(format!("{}: {error:#}", file.path.display()));
            }
            let is_over_limit =
                file.broken_delegate.as_ref().is_some_and(|it| it.is::<netconf::Unchecked>());
            let (Ok(network), false) = (&file.network, is_over_limit) else { continue };
            if subjects.all.is_empty() && !runtime.is_some_and(|it| it.internal_loopback) {
                subjects.add_configuration(Network::loopback(), &file.path);
            }
            if let Some(multus) = file.needs.iter().find(|need| is_multus(&need.plugin)) {
                subjects.multus_dir = multus::bin_dir(&multus.config).into();
                has_multus = true;
            }
            subjects.add_configuration(network.clone(), &file.path);
        }
        if has_multus {
            for cached in delegates {
                if let Ok(network) = Network::embedded(&cached.config)
                    && !subjects.all.iter().any(|known| known.network.name == network.name)
                {
                    subjects.add_definition(network, &cached.path);
                }
            }
        }
        subjects
    }

    /// Adds a network that the runtime would run.
    pub fn add_configuration(&mut self, network: Network, file: &Path) {
        let runs_multus =
            |config: &&Value| netconf::plugin_of(config).is_ok_and(|it| is_multus(it.plugin));
        self.add(network.clone(), file, self.bin_dirs.clone());
        let conf_dir = self.conf_dir.clone();
        for config in network.plugins.iter().filter(runs_multus) {
            for (file, delegate) in multus::networks(config, file, conf_dir.as_deref()).flatten() {
                self.add(delegate, &file, self.search_after(multus::bin_dir(config)));
            }
        }
    }

    /// Adds a network that multus would run.
    pub fn add_definition(&mut self, network: Network, file: &Path) {
        self.add(network, file, self.search_after(&self.multus_dir));
    }

    fn add(&mut self, network: Network, file: &Path, search: Vec<PathBuf>) {
        self.all.push(Subject { network, file: file.into(), search, runtime: self.runtime });
    }

    fn search_after(&self, first: &Path) -> Vec<PathBuf> {
        [&[first.into()], &self.bin_dirs[..]].concat()
    }
}

fn is_multus(plugin: &str) -> bool {
    catalog::get(plugin).is_some_and(|known| known.delegates == Delegates::Multus)
}
