//! Chooses the plugins that a repair runs, and runs them as the runtime would.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use cni_shim_cni::caller::Caller;

use super::Options;
use crate::names::PluginName;
use crate::node;
use crate::pods::{Backend, Builds, Pod, Pods};
use crate::store::{Build, Store};

/// iptables can wait for its lock for a long time on a busy node.
const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Plugins<'a> {
    store: &'a Store,
    /// `None` if the store is beyond reading. What stands in the stable directory may still work.
    builds: Option<Builds<'a>>,
    as_runtime: Caller,
}

impl<'a> Plugins<'a> {
    pub fn new(options: &Options<'a>, pods: &Pods) -> Self {
        let (store, dir) = (options.store, options.store.dir());
        let cni_path = node::runtime_using(dir).map_or(vec![dir.into()], |it| it.bin_dirs);
        // The runtime's PATH decides which of the two kinds of iptables its pods' rules are in.
        let env =
            Vec::from_iter(node::runtime_variable("PATH").map(|it| ("PATH".into(), it.into())));
        let builds = Builds::read(store, options.needs, &pods.all).ok();
        Self { store, builds, as_runtime: Caller { cni_path, timeout: TIMEOUT, env } }
    }

    /// Calls that pass the entries, and so reach the builds on record and are recorded.
    pub fn as_runtime(&self) -> &Caller {
        &self.as_runtime
    }

    /// The build of `name` that set the pod up, unless a file that is no entry did.
    pub fn own_build(&self, pod: &Pod, name: &str, bundle: Option<&str>) -> Option<&Build> {
        let is_foreign = bundle.is_none() && self.store.top().look(name).kind.serves_itself();
        let serving = self.builds.as_ref()?.find(pod, &name.parse().ok()?, bundle);
        serving.filter(|_| !is_foreign).map(|it| it.build)
    }

    /// Calls that go straight to `build`. A repeated ADD must not pass an entry, which would take
    /// one that follows a DEL for a new attempt, and give it the active generation.
    pub fn straight_to(&self, build: Option<&Build>) -> Caller {
        let first: Option<PathBuf> = build.map(|it| self.store.build_dir(&it.digest));
        let cni_path = first.into_iter().chain(self.as_runtime.cni_path.iter().cloned()).collect();
        Caller { cni_path, ..self.as_runtime.clone() }
    }

    /// The builds of `name` that can work on the rules of `backend`, the pod's own first.
    pub fn builds_for(&self, pod: &Pod, name: &str, backend: Backend) -> Result<Vec<&Build>> {
        let parsed: PluginName = name.parse()?;
        let stored = self.builds.iter().flat_map(|builds| builds.stored(&parsed));
        let mut builds: Vec<&Build> = Vec::new();
        for build in self.own_build(pod, name, None).into_iter().chain(stored) {
            let is_able = match backend {
                Backend::Native => build.is_native(),
                // Upstream's release 1.6 brought both the nftables back end and this version.
                Backend::Nftables => !build.is_native() && build.speaks("1.1.0"),
                Backend::IptablesLegacy | Backend::IptablesNft => !build.is_native(),
            };
            builds.extend((is_able && !builds.contains(&build)).then_some(build));
        }
        Ok(builds)
    }
}
