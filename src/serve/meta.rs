//! The meta-plugin form: `{"type": "cni-shim", "plugin": "bridge", "bundle": "core@1.9.1", …}`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use cni_shim_entry::call::{Call, Verb};
use cni_shim_entry::hosted;
use cni_shim_entry::layout::COMMAND;
use cni_shim_entry::route::{self, Fault, Lookup};
use cni_shim_entry::sys::{self, Process};
use serde_json::value::to_raw_value;
use serde_json::{Value, json};

use super::error::CniError;
use super::request::{self, Request};
use crate::names::{BundleId, PluginName, Time};
use crate::netconf::json::{self, Fields, RawObject};
use crate::store::{Depth, Store, disk};
use crate::text;
use crate::trace::Tracer;

/// It passes any version on. The build refuses one that it does not speak.
const VERSIONS: [&str; 7] = ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];

// The specification's error codes.
const IO_FAILURE: u64 = 5;
const UNDECODABLE: u64 = 6;
const INVALID_CONFIG: u64 = 7;

/// Serves a call to `cni-shim` itself, which is at `own_path`. Returns only if no build took over.
pub fn serve(own_path: &Path, process: &Process) -> i32 {
    let call = Call::from_env(process.env());
    if call.command == b"VERSION" {
        let answer = json!({ "cniVersion": VERSIONS.last(), "supportedVersions": VERSIONS });
        sys::print(format!("{answer}\n").as_bytes());
        return 0;
    }
    let mut request = Request::new(&call);
    let Err(error) = run(own_path, &call, &mut request);
    // As for an entry, the DEL of a refused ADD succeeds, so that the rest of the chain cleans up.
    if let Some(site) = &mut hosted::site_of(own_path) {
        Lookup::begin(site, &call).settle(site, &call);
        if route::undoes_refusal(site, &call) {
            return 0;
        }
        route::note_refusal(site, &call);
    }
    error.report(&call, &mut request)
}

fn run(
    own_path: &Path,
    call: &Call,
    request: &mut Request,
) -> Result<std::convert::Infallible, CniError> {
    let (plugin, bundle) = rewrite_request(request)?;
    let store = Store::open(own_path.parent().unwrap_or(own_path));
    let store = store.map_err(|error| CniError::store(call, format!("{error:#}")))?;

    // When the bundle is gone or broken, the table's build is better for a DEL than none.
    let config = request.bytes().unwrap_or_default();
    if let Some(error) = bundle.map(|it| exec_from_bundle(&store, &it, &plugin, call, config))
        && call.verb() != Verb::Del
    {
        return Err(error);
    }
    mark_use(&store.table_used_mark(), call);
    let entry = store.dir().join(&plugin);
    let cause = match Command::new(&entry).exec() {
        error if error.kind() == io::ErrorKind::NotFound => "it is not installed".into(),
        error => error.to_string(),
    };
    let remedy = "correct \"plugin\", or install it with `cni-shim install SOURCE`";
    Err(unavailable(
        call,
        format!("cannot run plugin {plugin} in {}: {cause}", store.dir().display()),
        remedy,
    ))
}

/// Gives standard input the plugin's own `type`. Every other value stays byte for byte as it was.
fn rewrite_request(request: &mut Request) -> Result<(PluginName, Option<BundleId>), CniError> {
    let unreadable = |error: &dyn std::fmt::Display| {
        CniError::new(
            IO_FAILURE,
            format!("cannot read the configuration: {error}"),
            "pass it on stdin",
        )
    };
    let undecodable = |error: &dyn std::fmt::Display| {
        CniError::new(
            UNDECODABLE,
            format!("cannot decode the configuration: {error}"),
            "pass a JSON object",
        )
    };
    let bytes = request.bytes().map_err(|error| unreadable(&error))?;
    let text = String::from_utf8_lossy(bytes);
    let mut members: RawObject = json::decode(&text).map_err(|error| undecodable(&error))?;
    let config =
        json::pick(&members, &["plugin", "bundle"]).map_err(|error| undecodable(&error))?;

    // An IPAM plugin gets its caller's configuration, so "plugin" would run the caller, without end.
    let ipams = members.iter().filter(|(key, _)| key.eq_ignore_ascii_case("ipam"));
    let mut ipams =
        ipams.filter_map(|(_, raw)| json::pick(&json::decode(raw.get()).ok()?, &["type"]).ok());
    if ipams.any(|ipam| ipam.text("type") == Some(COMMAND)) {
        return Err(CniError::new(
            INVALID_CONFIG,
            format!("{COMMAND:?} cannot be the type in \"ipam\""),
            "name the IPAM plugin itself there; it comes from the same bundle as \"plugin\"",
        ));
    }
    let plugin: PluginName = field(&config, "plugin")?.ok_or_else(|| {
        CniError::new(
            INVALID_CONFIG,
            "\"plugin\" is missing",
            "name the plugin to run, such as \"plugin\": \"bridge\"",
        )
    })?;
    members.retain(|key, _| !key.eq_ignore_ascii_case("type"));
    let name = to_raw_value(&plugin).map_err(|error| undecodable(&error))?;
    members.insert("type".into(), &name);
    let rewritten = serde_json::to_vec(&members).map_err(|error| undecodable(&error))?;
    request::replace_stdin(&rewritten[..]).map_err(|error| unreadable(&error))?;
    Ok((plugin, field(&config, "bundle")?))
}

fn field<T: std::str::FromStr<Err = anyhow::Error>>(
    config: &Value,
    key: &str,
) -> Result<Option<T>, CniError> {
    let invalid = |cause: String| {
        CniError::new(
            INVALID_CONFIG,
            format!("{key:?}: {cause}"),
            "correct the network configuration",
        )
    };
    match config.field(key) {
        Value::Null => Ok(None),
        Value::String(text) if text.is_empty() => Ok(None),
        Value::String(text) => {
            text.parse().map(Some).map_err(|error| invalid(text::excerpt(&format!("{error}"), 300)))
        }
        _ => Err(invalid("it must be a string".into())),
    }
}

/// Becomes the bundle's build, with the bundle first in `CNI_PATH` for its delegates.
fn exec_from_bundle(
    store: &Store,
    id: &BundleId,
    plugin: &PluginName,
    call: &Call,
    config: &[u8],
) -> CniError {
    let is_traced = store.state().is_ok_and(|state| state.tracing_until(Time::now()).is_some());
    let tracer = is_traced.then(|| Tracer::start(store, plugin, call, config, ()).0).flatten();
    let Ok(bundle) = store.bundle(id) else {
        let installed = text::list(store.bundle_ids().unwrap_or_default());
        let remedy = format!(
            "install it with `cni-shim install SOURCE --no-activate`, or name one of: {installed}"
        );
        return unavailable(
            call,
            format!("bundle {id} is not installed in {}", store.dir().display()),
            &remedy,
        );
    };
    let Some(build) = bundle.builds.get(plugin) else {
        let remedy = format!("name one of its plugins: {}", text::list(bundle.builds.keys()));
        return unavailable(call, format!("bundle {id} has no plugin {plugin}"), &remedy);
    };
    mark_use(&store.bundle_used_mark(id), call);

    let cause = match store.check_build(plugin, build, Depth::Size) {
        Err(damage) => damage.to_string(),
        Ok(()) => {
            if let Some(tracer) = &tracer {
                tracer.note_build(build.digest.as_str().as_bytes());
            }
            let mut command = Command::new(store.build_path(plugin, build));
            format!(
                "cannot be executed: {}",
                command.env("CNI_PATH", search_path(store.bundle_bin(id))).exec()
            )
        }
    };
    let remedy = "run `cni-shim sync` to restore it from its source, or install it again";
    let code = Fault::WrongSize(0).code(call.verb());
    CniError::new(code, format!("cannot run plugin {plugin} of {id}: its build {cause}"), remedy)
}

/// A NetworkAttachmentDefinition is in no file on the node, so `prune` and `uninstall` learn of it
/// this way.
fn mark_use(mark: &Path, call: &Call) {
    if call.verb() == Verb::Add && !mark.exists() {
        let _ = disk::create(mark, disk::PUBLIC_FILE);
    }
}

fn search_path(first: PathBuf) -> std::ffi::OsString {
    let mut path = first.into_os_string();
    if let Some(rest) = env::var_os("CNI_PATH").filter(|rest| !rest.is_empty()) {
        path.extend([OsStr::from_bytes(b":"), &rest]);
    }
    path
}

/// The configuration names something that the node lacks.
fn unavailable(call: &Call, cause: String, remedy: &str) -> CniError {
    let code = if call.verb() == Verb::Status {
        Fault::Unknown.code(Verb::Status)
    } else {
        INVALID_CONFIG
    };
    CniError::new(code, cause, remedy)
}
