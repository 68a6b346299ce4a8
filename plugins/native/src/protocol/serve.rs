//! The front door: from the environment and standard input to a verb, and back.

use std::ffi::OsStr;
use std::io::{self, Read, Write};

use serde_json::{Value, json};

use super::call::{required_variable, variable};
use super::{Attachment, Call, Code, Error, GcList, Outcome, Plugin, Result, Version};
use crate::kernel::netns;
use crate::live;

const RELEASE: &str = concat!("v", env!("CARGO_PKG_VERSION"));
/// The release of upstream's plugins that the bundle stands in for. It comes first in the banner,
/// because Nomad judges a plugin by the first version there.
const UPSTREAM_RELEASE: &str = "v1.9.1";
const MAX_CONFIG_BYTES: u64 = 64 << 20;
/// Enough to map every TCP and UDP port.
const MAX_PARSED_BYTES: usize = 256 << 20;

/// A command that comes with a configuration.
#[derive(Clone, Copy)]
pub enum Verb<'a> {
    Add(&'a Attachment),
    Check(&'a Attachment),
    Del(&'a Attachment),
    Gc,
    Status,
}

impl Verb<'_> {
    pub fn name(self) -> &'static str {
        match self {
            Self::Add(_) => "ADD",
            Self::Check(_) => "CHECK",
            Self::Del(_) => "DEL",
            Self::Gc => "GC",
            Self::Status => "STATUS",
        }
    }

    fn since(self) -> Version {
        match self {
            Self::Add(_) | Self::Del(_) => Version::V0_1_0,
            Self::Check(_) => Version::V0_4_0,
            Self::Gc | Self::Status => Version::V1_1_0,
        }
    }

    /// Runs the verb on `plugin`. Only ADD has an outcome.
    pub fn run(self, plugin: &dyn Plugin, call: &Call) -> Result<Option<Outcome>> {
        if call.version < self.since() {
            let (verb, since) = (self.name(), self.since());
            let msg = format!("{verb} needs cniVersion {since} or later, not {}", call.version);
            return Err(Error::with_code(Code::VERSION, msg));
        }
        match self {
            Self::Add(attachment) => {
                plugin.refuse_unsupported(&call.config)?;
                return plugin.add(call, attachment).map(Some);
            }
            Self::Check(attachment) => plugin.check(call, attachment)?,
            Self::Del(attachment) => plugin.del(call, attachment)?,
            Self::Gc => {
                // Neither a missing list nor `null` is an empty one, which frees every attachment.
                let valid = match call.valid_attachments()? {
                    GcList::Missing => None,
                    GcList::Null => live::attachments(call, plugin.bridge_of(call))?,
                    GcList::Given(valid) => Some(valid),
                };
                valid.map_or(Ok(()), |valid| plugin.gc(call, &valid))?;
            }
            Self::Status => plugin.status(call)?,
        }
        Ok(None)
    }
}

/// Serves the one call that this process was started for, and returns whether it succeeded.
/// `option` is the process's first argument.
pub fn serve(plugin: &dyn Plugin, option: &OsStr) -> bool {
    finish(answer(plugin, option))
}

fn answer(plugin: &dyn Plugin, option: &OsStr) -> Result<Option<Value>> {
    let versions = || plugin.oldest_version().and_later();
    let attachment;
    let verb = match variable("CNI_COMMAND")?.as_str() {
        "" if option == "--check-config" => {
            let config = read_config()?;
            plugin.refuse_unsupported(&config)?;
            return plugin.refuse_node(&config).map(|()| None);
        }
        "" => {
            let (name, versions) = (plugin.name(), versions().join(", "));
            tell(&format!(
                "CNI {name} plugin {UPSTREAM_RELEASE} (cni-shim native {RELEASE})\n\
                 CNI protocol versions supported: {versions}\n"
            ));
            return Ok(None);
        }
        "VERSION" => {
            return Ok(Some(json!({
                "cniVersion": Version::LATEST.as_str(),
                "supportedVersions": versions(),
                "cni-shim.checksConfig": true,
            })));
        }
        command @ ("ADD" | "CHECK" | "DEL") => {
            attachment = Attachment::from_environment(command == "DEL")?;
            match command {
                "ADD" => Verb::Add(&attachment),
                "CHECK" => Verb::Check(&attachment),
                _ => Verb::Del(&attachment),
            }
        }
        "GC" => Verb::Gc,
        "STATUS" => Verb::Status,
        other => {
            return Err(Error::with_code(Code::ENVIRONMENT, format!("unknown command {other:?}"))
                .details("CNI_COMMAND is ADD, CHECK, DEL, GC, STATUS or VERSION"));
        }
    };
    required_variable("CNI_PATH")?;
    let call = Call::new(read_config()?, plugin.oldest_version())?;
    if let Verb::Add(attachment) | Verb::Del(attachment) = verb {
        refuse_own_netns(attachment)?;
    }
    verb.run(plugin, &call)?.map(|outcome| outcome.encode(call.version)).transpose()
}

fn read_config() -> Result<Value> {
    let mut bytes = Vec::with_capacity(4096);
    io::stdin().take(MAX_CONFIG_BYTES + 1).read_to_end(&mut bytes).map_err(|cause| {
        Error::with_code(Code::IO, format!("cannot read the configuration: {cause}"))
    })?;
    if bytes.len() as u64 > MAX_CONFIG_BYTES {
        return Err(Error::with_code(Code::IO, "the configuration is larger than 64 MiB"));
    }
    if cni_shim_cni::footprint::of_text(&bytes).bytes > MAX_PARSED_BYTES {
        return Err(Error::with_code(Code::IO, "the configuration needs over 256 MiB of memory"));
    }
    serde_json::from_slice(&bytes).map_err(|cause| {
        Error::with_code(Code::DECODING, format!("the configuration is not JSON: {cause}"))
    })
}

/// A mistaken path must not get the host's own interfaces deleted.
fn refuse_own_netns(attachment: &Attachment) -> Result<()> {
    let overridden = variable("CNI_NETNS_OVERRIDE")?;
    if overridden == "1" || overridden.eq_ignore_ascii_case("true") {
        return Ok(());
    }
    if netns::is_current(&attachment.netns) {
        return Err(Error::with_code(Code::NETNS, "CNI_NETNS is the plugin's own namespace")
            .details("name the container's namespace, or set CNI_NETNS_OVERRIDE=1"));
    }
    Ok(())
}

/// Answers for the binary when it is run under a name that is no plugin's, such as its own.
pub fn explain(name: &str, option: &OsStr, plugins: &[&dyn Plugin]) -> bool {
    let names = plugins.iter().map(|plugin| plugin.name()).collect::<Vec<_>>().join(" ");
    if std::env::var_os("CNI_COMMAND").is_some_and(|command| !command.is_empty()) {
        let error = Error::new(format!("the native bundle has no plugin called {name:?}"));
        return finish(Err(error.details(format!("run it under one of these names: {names}"))));
    }
    let mut text = format!("cni-shim-plugins {RELEASE} (cni-shim native)\n");
    if option != "--version" && option != "-V" {
        text += &format!(include_str!("usage.txt"), names = names);
    }
    print(&text)
}

fn finish(answer: Result<Option<Value>>) -> bool {
    match answer {
        Ok(document) => document.is_none_or(|document| print(&format!("{document}\n"))),
        Err(error) => {
            print(&format!("{}\n", json!(error)));
            false
        }
    }
}

/// Returns whether the caller got it.
fn print(text: &str) -> bool {
    let mut stdout = io::stdout();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).is_ok()
}

/// Reports a failure that is no reason to fail the call.
pub fn warn(result: Result<()>) {
    if let Err(error) = result {
        tell(&format!("cni-shim-plugins: {error}\n"));
    }
}

/// Writes to standard error, which the caller is free to close.
fn tell(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}
