//! Runs the plugins of a configuration list, as libcni does for a container runtime.
//!
//! It keeps no cache: whoever calls CHECK or DEL passes the result of the ADD.

mod failure;
mod list;
#[cfg(test)]
mod tests;

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, io};

use cni_shim_kernel::process::{OUTPUT_MAX, Output, Program, Unfinished};
use serde_json::{Map, Value};

pub use self::failure::{Cause, Failure};
pub use self::list::List;
use crate::{Outcome, Version, find_plugin, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Add,
    Check,
    Del,
    /// It is about no pod, so pass `Pod::default()`.
    Status,
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Add => "ADD",
            Self::Check => "CHECK",
            Self::Del => "DEL",
            Self::Status => "STATUS",
        })
    }
}

/// What a runtime tells plugins about one attachment.
#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub container_id: String,
    /// The namespace's path. It is empty for the DEL of a pod whose namespace is gone.
    pub netns: String,
    pub ifname: String,
    /// The pairs of `CNI_ARGS`.
    pub args: Vec<(String, String)>,
    /// Such as `portMappings`. Each plugin gets those that its `capabilities` ask for.
    pub capability_args: Map<String, Value>,
}

#[derive(Clone, Debug)]
pub struct Caller {
    /// The directories to look for plugins in, which they also get as `CNI_PATH`.
    pub cni_path: Vec<PathBuf>,
    /// How long each plugin may take. Then it is killed, with its process group.
    pub timeout: Duration,
    /// More variables for the plugins. They get a standard `PATH` unless this has one, and
    /// inherit nothing.
    pub env: Vec<(OsString, OsString)>,
}

impl Caller {
    /// Gives each plugin the result of the one before, and returns the last result. After a
    /// failure, what the earlier plugins set up stays until [`Self::del`].
    pub fn add(&self, list: &List, pod: &Pod) -> Result<Value, Failure> {
        let mut result = None;
        for index in 0..list.plugins.len() {
            result = self.one(Command::Add, list, index, pod, result.as_ref())?;
        }
        Ok(result.unwrap_or_default())
    }

    /// Runs nothing unless the list [takes](List::takes) CHECK.
    pub fn check(&self, list: &List, pod: &Pod, result: Option<&Value>) -> Result<(), Failure> {
        (0..list.plugins.len())
            .try_for_each(|index| self.one(Command::Check, list, index, pod, result).map(drop))
    }

    /// Runs the plugins in reverse order, and stops at the first that fails.
    pub fn del(&self, list: &List, pod: &Pod, result: Option<&Value>) -> Result<(), Failure> {
        (0..list.plugins.len())
            .rev()
            .try_for_each(|index| self.one(Command::Del, list, index, pod, result).map(drop))
    }

    /// Runs the plugin at `index` of the list alone, if the list [takes](List::takes) the command.
    /// Only ADD has a result.
    pub fn one(
        &self,
        command: Command,
        list: &List,
        index: usize,
        pod: &Pod,
        previous: Option<&Value>,
    ) -> Result<Option<Value>, Failure> {
        self.one_while(command, list, index, pod, previous, &|| true)
    }

    /// The same, but the plugin's time is also up once `may_go_on` says no.
    pub fn one_while(
        &self,
        command: Command,
        list: &List,
        index: usize,
        pod: &Pod,
        previous: Option<&Value>,
        may_go_on: &dyn Fn() -> bool,
    ) -> Result<Option<Value>, Failure> {
        if !list.takes(command) {
            return Ok(None);
        }
        let plugin = list.plugin_name(index).unwrap_or_default();
        let config = list.config_for(command, index, pod, previous);
        let answer =
            self.execute(command, plugin, pod, &config, may_go_on).and_then(
                |output| match command {
                    _ if !output.status.success() => Err(Cause::of_failed(&output)),
                    Command::Add => {
                        result_in(&output.stdout, list).map(Some).map_err(Cause::BadOutput)
                    }
                    Command::Check | Command::Del | Command::Status => Ok(None),
                },
            );
        answer.map_err(|cause| Failure { plugin: plugin.into(), index, command, cause })
    }

    fn execute(
        &self,
        command: Command,
        plugin: &str,
        pod: &Pod,
        config: &Value,
        may_go_on: &dyn Fn() -> bool,
    ) -> Result<Output, Cause> {
        let cni_path = self.cni_path.iter().map(|dir| dir.as_os_str()).collect::<Vec<_>>();
        let cni_path = cni_path.join(OsStr::new(":"));
        let path = find_plugin(plugin, &self.cni_path).ok_or_else(|| {
            let message = format!("there is no such plugin in {cni_path:?}");
            Cause::NotRun(io::Error::new(io::ErrorKind::NotFound, message))
        })?;
        let args: Vec<_> = pod.args.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let (command, args) = (command.to_string(), args.join(";"));
        let protocol: [(&str, &OsStr); 6] = [
            ("CNI_COMMAND", command.as_ref()),
            ("CNI_CONTAINERID", pod.container_id.as_ref()),
            ("CNI_NETNS", pod.netns.as_ref()),
            ("CNI_IFNAME", pod.ifname.as_ref()),
            ("CNI_ARGS", args.as_ref()),
            ("CNI_PATH", &cni_path),
        ];
        let extra = self.env.iter().map(|(name, value)| (name.as_os_str(), value.as_os_str()));
        let env: Vec<_> =
            extra.chain(protocol.map(|(name, value)| (name.as_ref(), value))).collect();
        let (stdin, timeout) = (config.to_string().into_bytes(), self.timeout);
        let program = Program { path: &path, args: &[], env: &env, stdin: &stdin, timeout };
        program.run_while(may_go_on).map_err(|unfinished| match unfinished {
            Unfinished::NotRun(cause) => Cause::NotRun(cause),
            Unfinished::TimedOut => Cause::TimedOut,
            Unfinished::Flooded => Cause::BadOutput(format!("it is over {} MiB", OUTPUT_MAX >> 20)),
        })
    }
}

/// The result that a plugin printed. One that states no version is at the list's.
fn result_in(stdout: &[u8], list: &List) -> Result<Value, String> {
    let mut result = serde_json::from_slice::<Map<String, Value>>(stdout)
        .map(Value::Object)
        .map_err(|cause| format!("it is not a JSON object: {cause}"))?;
    if json::text(&result, "cniVersion").is_none() {
        result["cniVersion"] = list.version().unwrap_or(Version::LATEST).as_str().into();
    }
    Outcome::of_result(&result).map_err(|error| error.to_string())?;
    Ok(result)
}
