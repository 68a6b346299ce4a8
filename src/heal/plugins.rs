//! Chooses the plugins that a repair runs, and runs them as the runtime would.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use cni_shim_cni::caller::{self, Caller, Cause, Command, Failure, List};
use cni_shim_cni::find_plugin;
use cni_shim_cni::json::Fields;
use serde_json::Value;

use super::iptables::Iptables;
use crate::catalog::{self, Delegates};
use crate::netconf::Need;
use crate::node::memo::Memo;
use crate::node::{Environment, Runtime};
use crate::pods::{Backend, Builds, Pod, calls};
use crate::secrets::Secrets;
use crate::store::{Build, Store};

/// iptables can wait for its lock for a long time on a busy node.
const TIMEOUT: Duration = Duration::from_secs(30);

/// How the runtime runs plugins.
pub struct Setting {
    cni_path: Vec<PathBuf>,
    environment: Environment,
    pub iptables: Iptables,
}

impl Setting {
    /// What a running runtime shows is kept until the next boot, for the times when it is stopped.
    /// `path` is the `PATH` of the runtime's call that has started this run, if one has.
    pub fn learn(store: &Store, runtime: Option<&Runtime>, path: Option<String>) -> Self {
        let memo = Memo { name: "environment".into(), question: format!("{:?}", store.dir()) };
        let of_call = path.map(|path| Environment::from([("PATH".into(), path)]));
        let (seen, kept) =
            (runtime.and_then(|it| it.environment.clone()).or(of_call), memo.recall());
        if seen.is_some() && seen != kept {
            memo.keep(&seen);
        }
        let environment: Environment = seen.or(kept).unwrap_or_default();
        Self {
            cni_path: runtime.map_or(vec![store.dir().into()], |it| it.bin_dirs.clone()),
            iptables: Iptables::new(environment.get("PATH").map(Into::into), store.dir()),
            environment,
        }
    }
}

/// One call of one plugin.
pub struct Request<'a> {
    pub command: Command,
    pub pod: &'a Pod,
    /// That plugin alone.
    pub list: &'a List,
    pub attachment: &'a caller::Pod,
    pub result: Option<&'a Value>,
    /// `None` for the file that the runtime would find.
    pub build: Option<&'a Build>,
    /// The rules that it must reach, if not those that the runtime's `PATH` leads to.
    pub backend: Option<Backend>,
}

/// A request that is ready to run.
pub struct Launch {
    caller: Caller,
    /// The plugin, or one that it runs, may be called through an entry.
    pub may_pass_entries: bool,
    pub has_daemon: bool,
}

impl Launch {
    /// A failure goes to syslog, so it has no value from the configuration.
    pub fn run(&self, request: &Request, may_go_on: &dyn Fn() -> bool) -> Result<(), Failure> {
        let Request { command, list, attachment, result, .. } = *request;
        let answer = self.caller.one_while(command, list, 0, attachment, result, may_go_on);
        answer.map(drop).map_err(|mut failure| {
            let secrets = Secrets::of(&list.plugins);
            let hide = |words: &mut String| *words = secrets.hide(words);
            match &mut failure.cause {
                Cause::Said(error) => {
                    [&mut error.msg, &mut error.details].into_iter().for_each(hide)
                }
                Cause::Crashed { stderr: words, .. } | Cause::BadOutput(words) => hide(words),
                Cause::NotRun(_) | Cause::TimedOut => {}
            }
            failure
        })
    }
}

pub struct Plugins<'a> {
    store: &'a Store,
    /// `None` if the store is beyond reading. What stands in the stable directory may still work.
    builds: Option<Builds<'a>>,
    pub setting: &'a Setting,
}

impl<'a> Plugins<'a> {
    pub fn new(store: &'a Store, needs: &'a [Need], setting: &'a Setting, pods: &[Pod]) -> Self {
        Self { store, builds: Builds::read(store, needs, pods).ok(), setting }
    }

    /// The build of `name` that set the pod up, unless a file that is no entry did.
    pub fn own_build(&self, pod: &Pod, name: &str, bundle: Option<&str>) -> Option<&Build> {
        let serving = self.builds.as_ref()?.find(pod, &name.parse().ok()?, bundle)?;
        let found = || find_plugin(name, &self.cni_path(pod));
        let is_hidden =
            || found().is_some_and(|it| !crate::os::same_file(&it, &self.store.dir().join(name)));
        let is_foreign = || is_hidden() || self.store.top().look(name).kind.serves_itself();
        (bundle.is_some() || !is_foreign()).then_some(serving.build)
    }

    /// The builds of `name` that can work on the rules of `backend`, the pod's own first.
    pub fn builds_for(&self, pod: &Pod, name: &str, backend: Backend) -> Vec<&Build> {
        let mut builds = self.builds_of(pod, name, None);
        builds.retain(|build| match backend {
            Backend::Native => build.is_native(),
            // Upstream's release 1.6 brought both the nftables back end and this version.
            Backend::Nftables => !build.is_native() && build.speaks("1.1.0"),
            Backend::IptablesLegacy | Backend::IptablesNft => !build.is_native(),
        });
        builds
    }

    /// Every build of `name`: the pod's own, then the active one, then the rest.
    pub fn builds_of(&self, pod: &Pod, name: &str, bundle: Option<&str>) -> Vec<&Build> {
        let stored = self.builds.as_ref().zip(name.parse().ok());
        let stored = stored.into_iter().flat_map(|(builds, name)| builds.stored(&name));
        let mut builds: Vec<&Build> = Vec::new();
        for build in self.own_build(pod, name, bundle).into_iter().chain(stored) {
            builds.extend((!builds.contains(&build)).then_some(build));
        }
        builds
    }

    /// Whether the runtime would find a file for `name`.
    pub fn is_installed(&self, pod: &Pod, name: &str) -> bool {
        find_plugin(name, &self.cni_path(pod)).is_some()
    }

    fn cni_path(&self, pod: &Pod) -> Vec<PathBuf> {
        pod.multus_bin_dir().into_iter().chain(self.setting.cni_path.iter().cloned()).collect()
    }

    /// Calls go straight to the builds. An entry would wait for the record's lock, and would take a
    /// repeated ADD for a new attempt.
    pub(super) fn launch(&self, request: &Request) -> Result<Launch> {
        let name = request.list.plugin_name(0).unwrap_or_default();
        let ipam = request.list.plugins.iter().find_map(|config| config.field("ipam").text("type"));
        let ipam_build = ipam.and_then(|ipam| self.own_build(request.pod, ipam, None));
        let builds = [request.build, ipam_build].into_iter().flatten();
        let dirs = builds.map(|build| self.store.build_dir(&build.digest));
        let cni_path = dirs.chain(self.cni_path(request.pod)).collect();

        let is_entry = |name: &str| self.store.top().look(name).kind.is_entry();
        let may_pass_entries = catalog::get(name)
            .is_none_or(|it| it.delegates == Delegates::Multus)
            || request.build.is_none() && is_entry(name)
            || ipam_build.is_none() && ipam.is_some_and(is_entry);

        let has_daemon = catalog::get(name).is_some_and(|it| it.daemon.is_some());
        let path = self.setting.iptables.path_to(request.backend).required()?.clone();
        let inherited = self.setting.environment.iter().map(|(name, value)| (name.as_str(), value));
        let mut env = Vec::from_iter(
            inherited
                .chain([(calls::OWN_MARK.0, &calls::OWN_MARK.1)])
                .map(|(name, value)| (OsString::from(name), OsString::from(value))),
        );
        env.push(("PATH".into(), path));
        Ok(Launch {
            caller: Caller { cni_path, timeout: TIMEOUT, env },
            may_pass_entries,
            has_daemon,
        })
    }
}
