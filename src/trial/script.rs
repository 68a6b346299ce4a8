//! Works out how a network is tried: which plugins run, on which files, and with what stand-ins.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cni_shim_cni::caller::List;
use cni_shim_cni::flannel::{Config, SubnetEnv};
use cni_shim_cni::json::decode;
use serde_json::{Value, json};

use super::expected::Expected;
use super::root::Root;
use super::stand_in;
use super::subject::{Builds, Programs, Subject};
use crate::catalog::{self, Delegates, Role};
use crate::netconf::{self, Fields, flannel};
use crate::node::input;

/// What flannel's daemon writes on the first node of a cluster with k3s's defaults.
const SUBNET_FILE: &str = "FLANNEL_NETWORK=10.42.0.0/16\nFLANNEL_SUBNET=10.42.0.1/24\n\
                           FLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n";

pub struct Script {
    /// The plugins that run, with the configurations that they get.
    pub list: List,
    /// For each plugin of `list`, its program and those of its delegates.
    pub programs: Vec<Programs>,
    /// The network's own first plugin does not run. The first of `list` is then an IPAM plugin,
    /// and the trial connects the pod itself.
    pub is_wired_by_trial: bool,
    pub is_checked_by_runtime: bool,
    pub expected: Expected,
    pub root: Root,
    /// The plugins that the network needs and the node lacks.
    pub missing: Vec<String>,
    /// What is left out, and why.
    pub not_tried: Vec<String>,
}

/// The directory that is `CNI_PATH` for the plugin at `index` of the list.
pub fn bin_dir(index: usize) -> PathBuf {
    Path::new(stand_in::HOME).join(format!("bin{index}"))
}

impl Script {
    pub fn new(subject: &Subject, builds: &Builds) -> Self {
        let network = &subject.network;
        let mut script = Self {
            list: List {
                name: network.name.clone(),
                // Where the runtime's age leaves a choice, the oldest is the one that must work.
                cni_version: network.cni_versions.last().cloned().unwrap_or_default(),
                disable_check: network.disable_check,
                plugins: Vec::new(),
            },
            programs: Vec::new(),
            is_wired_by_trial: false,
            is_checked_by_runtime: subject.is_checked_by_runtime,
            expected: Expected::default(),
            root: Root::default(),
            missing: Vec::new(),
            not_tried: Vec::new(),
        };
        for config in &network.plugins {
            script.add_plugin(config, &subject.search, builds);
        }
        for (index, programs) in script.programs.iter().enumerate() {
            let bound =
                programs.iter().map(|(name, path)| (bin_dir(index).join(name), path.clone()));
            script.root.bound.extend(bound);
        }
        script
    }

    /// Whether any of the node's own programs runs.
    pub fn is_empty(&self) -> bool {
        self.programs.iter().all(BTreeMap::is_empty)
    }

    fn add_plugin(&mut self, config: &Value, search: &[PathBuf], builds: &Builds) {
        let Ok(meta) = netconf::plugin_of(config) else {
            return self.missing.push("the plugin that the meta-plugin form names".into());
        };
        let bundle = meta.bundle.map(|id| builds.bundles.get(id).ok_or(id)).transpose();
        let bundle = match bundle {
            Ok(bundle) => bundle,
            Err(id) => return self.missing.push(format!("bundle {id}")),
        };
        let find = |name: &str| {
            bundle.and_then(|it| it.get(name).cloned()).or_else(|| builds.find(name, search))
        };
        let mut config = config.clone();
        set(&mut config, "type", meta.plugin.into());

        // flannel only completes the configuration of its delegate, which does the work.
        let is_flannel = delegates_of(meta.plugin) == Delegates::Flannel;
        let delegate = is_flannel.then(|| self.delegate_of_flannel(&config)).flatten();
        let worker = delegate.unwrap_or_else(|| config.clone());
        let mut names = vec![meta.plugin];
        names.extend(worker.text("type").filter(|_| is_flannel));
        let ipam = worker.field("ipam").text("type");
        let ipam = ipam.filter(|_| delegates_of(meta.plugin) != Delegates::None);
        let missing = names.iter().copied().chain(ipam).filter(|name| find(name).is_none());
        self.missing.extend(missing.map(String::from));

        let is_first = self.list.plugins.is_empty();
        let role = role_of(worker.text("type").unwrap_or_default(), &worker);
        match role {
            Ok(_) => self.prepare_files(&mut config, &worker),
            Err(ref reason) => {
                self.not_tried.push(reason.clone());
                if !is_first {
                    return;
                }
                self.is_wired_by_trial = true;
                names.clear();
                config = json!({ "ipam": stand_in::with_pod_cidrs(worker.field("ipam")) });
                self.prepare_files(&mut config.clone(), &config);
            }
        }
        self.expected.add_plugin(role.as_ref().ok().copied(), &config, &worker);

        let ipam = match ipam.map(|name| (name, role_of(name, &worker))) {
            Some((name, Ok(_))) => {
                names.push(name);
                self.expected.add_ipam(name, &worker);
                Some(name)
            }
            Some((_, Err(reason))) => {
                self.not_tried.push(reason);
                Some(stand_in::IPAM)
            }
            None => role.is_err().then_some(stand_in::IPAM),
        };
        if ipam == Some(stand_in::IPAM) {
            set(&mut config, "ipam", json!({ "type": stand_in::IPAM }));
            let dir = bin_dir(self.list.plugins.len());
            self.root.files.extend(stand_in::ipam_files(&dir, &self.list, &self.expected.families));
            self.expected.add_stand_in_ipam();
        }
        if role.is_err() {
            set(&mut config, "type", ipam.into());
        }
        self.list.plugins.push(config);
        let programs = names.into_iter().filter_map(|name| Some((name.into(), find(name)?)));
        self.programs.push(programs.collect());
    }

    /// Copies flannel's subnet file, and returns what flannel will make of it. If that is nothing,
    /// flannel says why when it runs.
    fn delegate_of_flannel(&mut self, config: &Value) -> Option<Value> {
        let path = flannel::subnet_file(config);
        let text = input::read(path).unwrap_or_else(|error| {
            let path = path.display();
            self.not_tried.push(format!("flannel's own subnet, as {path} cannot be read: {error}"));
            SUBNET_FILE.into()
        });
        let env = SubnetEnv::parse(&text).ok();
        self.root.files.insert(path.into(), text.into());
        decode::<Config>(config).ok()?.for_delegate(&self.list.name, env.as_ref()).ok()
    }

    /// Gives a plugin the places that it writes to, and copies of the files that it reads.
    fn prepare_files(&mut self, config: &mut Value, worker: &Value) {
        let ipam = worker.field("ipam");
        let data_dirs = [&*config, worker, ipam].map(|it| it.text("dataDir"));
        self.root.private.extend(data_dirs.into_iter().flatten().map(PathBuf::from));
        if let Some(path) = ipam.text("resolvConf")
            && let Ok(text) = input::read(path.as_ref())
        {
            self.root.files.insert(path.into(), text.into());
        }
        let name = config.text("type").unwrap_or_default().to_owned();
        for key in catalog::get(&name).into_iter().flat_map(|known| &known.firewall_keys) {
            if !config.field(key).is_null() {
                self.not_tried.push(format!("{name}'s {key}, which refers to the node's firewall"));
                set(config, key, Value::Null);
            }
        }
    }
}

/// What the plugin `name` does in a trial, or why it must not run there.
fn role_of(name: &str, config: &Value) -> Result<Role, String> {
    let why_not = |reason: &str| Err(format!("{name}, which {reason}"));
    let Some(known) = catalog::get(name) else {
        return why_not("cni-shim does not know, so it may talk to a daemon");
    };
    if let Some(backend) = known.daemon_backend.as_deref()
        && config.text("backend") == Some(backend)
    {
        return why_not(&format!("talks to {backend}"));
    }
    match (known.trial, &known.daemon) {
        (Some(Role::Uplink), _) if config.field("linkInContainer") == true => {
            why_not("needs a link from another network of the pod")
        }
        (Some(role), _) => Ok(role),
        (None, Some(daemon)) => why_not(&format!("talks to {daemon}")),
        (None, None) => why_not("needs the cluster's API, a daemon or the node's devices"),
    }
}

fn delegates_of(name: &str) -> Delegates {
    catalog::get(name).map(|known| known.delegates).unwrap_or_default()
}

/// Replaces the member `key`, in whichever case it was written. Null removes it.
fn set(config: &mut Value, key: &str, value: Value) {
    let Some(members) = config.as_object_mut() else { return };
    members.retain(|name, _| !name.eq_ignore_ascii_case(key));
    if !value.is_null() {
        members.insert(key.into(), value);
    }
}
