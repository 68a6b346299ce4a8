//! Works out how a network is tried: which plugins run, on which files, and with what stand-ins.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use cni_shim_cni::caller::List;
use cni_shim_cni::flannel::{Config, SubnetEnv};
use cni_shim_cni::json::decode;
use serde_json::{Value, json};

use super::expected::Expected;
use super::root::Root;
use super::stand_in;
use super::subject::{Builds, Programs, Subject};
use crate::catalog::{self, Delegates, Plugin, Role};
use crate::netconf::{self, Fields, flannel};
use crate::node::{Kind, input};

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
    pub runtime: Kind,
    pub expected: Expected,
    pub root: Root,
    /// Every plugin that a real pod would run, with its program.
    pub needed: BTreeSet<(String, Option<PathBuf>)>,
    /// The plugins that the network needs and the node lacks.
    pub missing: BTreeSet<String>,
    /// One of those is a plugin that the trial would run.
    lacks_program: bool,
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
            runtime: subject.runtime,
            expected: Expected::default(),
            root: Root::default(),
            needed: BTreeSet::new(),
            missing: BTreeSet::new(),
            lacks_program: false,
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

    /// Whether there is something to run, and all of it is there.
    pub fn can_run(&self) -> bool {
        !self.lacks_program && self.programs.iter().any(|programs| !programs.is_empty())
    }

    fn add_plugin(&mut self, config: &Value, search: &[PathBuf], builds: &Builds) {
        // A malformed meta-plugin form is reported as an invalid configuration.
        let Ok(named) = netconf::plugin_of(config) else {
            self.lacks_program = true;
            return;
        };
        let bundle = named.bundle.and_then(|id| builds.bundles.get(id));
        if let (Some(id), None) = (named.bundle, bundle) {
            self.missing.insert(format!("bundle {id}"));
            self.lacks_program = true;
            return;
        }
        let find = |name: &str| {
            bundle.and_then(|it| it.get(name).cloned()).or_else(|| builds.find(name, search))
        };
        let mut config = config.clone();
        set(&mut config, "type", named.plugin.into());

        // flannel only completes the configuration of its delegate, which does the work.
        let delegates = catalog::get(named.plugin).map(|it| it.delegates).unwrap_or_default();
        let delegate = (delegates == Delegates::Flannel).then(|| self.delegate_of_flannel(&config));
        let worker = delegate.flatten().unwrap_or_else(|| config.clone());
        let ipam = worker.field("ipam").text("type").filter(|_| delegates != Delegates::None);
        let needed = [Some(named.plugin), worker.text("type"), ipam].into_iter().flatten();
        self.needed.extend(needed.clone().map(|name| (name.into(), find(name))));
        self.missing.extend(needed.filter(|name| find(name).is_none()).map(String::from));

        let role = self.role_of(worker.text("type").unwrap_or_default(), &worker);
        if role.is_none() && !self.list.plugins.is_empty() {
            return;
        }
        let real_ipam = ipam.filter(|name| self.role_of(name, &worker).is_some());
        self.expected.add_plugin(role, &config, &worker, real_ipam);
        self.prepare_files(&config, &worker);

        let mut names = Vec::from_iter(real_ipam);
        if role.is_some() {
            names.extend([named.plugin].into_iter().chain(worker.text("type")));
            self.leave_out_firewall_keys(named.plugin, &mut config);
        } else {
            self.is_wired_by_trial = true;
            let ipam = stand_in::with_pod_cidrs(worker.field("ipam"));
            config = json!({ "type": real_ipam.unwrap_or(stand_in::IPAM), "ipam": ipam });
        }
        if real_ipam.is_none() && (ipam.is_some() || role.is_none()) {
            set(&mut config, "ipam", json!({ "type": stand_in::IPAM }));
            let dir = bin_dir(self.list.plugins.len());
            self.root.files.extend(stand_in::ipam_files(&dir, &self.list, &self.expected.families));
        }
        self.lacks_program |= names.iter().any(|name| self.missing.contains(*name));
        let programs = names.into_iter().filter_map(|name| Some((name.into(), find(name)?)));
        self.programs.push(programs.collect());
        self.list.plugins.push(config);
    }

    /// What the plugin `name` does in a trial. If it must not run there, this notes why.
    fn role_of(&mut self, name: &str, config: &Value) -> Option<Role> {
        let reason = match catalog::get(name) {
            None => "cni-shim does not know, so it may talk to a daemon".into(),
            Some(Plugin { daemon: Some(daemon), .. }) => format!("talks to {daemon}"),
            Some(Plugin { daemon_backend: Some(daemon), .. })
                if config.text("backend") == Some(daemon) =>
            {
                format!("talks to {daemon}")
            }
            Some(Plugin { trial: Some(Role::Uplink), .. })
                if config.field("linkInContainer") == true =>
            {
                "needs a link from another network of the pod".into()
            }
            Some(Plugin { trial: Some(role), .. }) => return Some(*role),
            Some(_) => "needs the cluster's API, a daemon or the node's devices".into(),
        };
        self.not_tried.push(format!("{name}, which {reason}"));
        None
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
    fn prepare_files(&mut self, config: &Value, worker: &Value) {
        let ipam = worker.field("ipam");
        let data_dirs = [config, worker, ipam].map(|it| it.text("dataDir"));
        self.root.private.extend(data_dirs.into_iter().flatten().map(PathBuf::from));
        if let Some(path) = ipam.text("resolvConf")
            && let Ok(text) = input::read(path.as_ref())
        {
            self.root.files.insert(path.into(), text.into());
        }
    }

    fn leave_out_firewall_keys(&mut self, name: &str, config: &mut Value) {
        for key in catalog::get(name).into_iter().flat_map(|known| &known.firewall_keys) {
            if !config.field(key).is_null() {
                self.not_tried.push(format!("{name}'s {key}, which refers to the node's firewall"));
                set(config, key, Value::Null);
            }
        }
    }
}

/// Replaces the member `key`, in whichever case it was written. Null removes it.
fn set(config: &mut Value, key: &str, value: Value) {
    let Some(members) = config.as_object_mut() else { return };
    members.retain(|name, _| !name.eq_ignore_ascii_case(key));
    if !value.is_null() {
        members.insert(key.into(), value);
    }
}
