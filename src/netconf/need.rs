//! What a configuration needs of the stable directory.

use std::path::PathBuf;
use std::sync::Arc;

use serde_json::Value;

use super::network::LOOPBACK_NETWORK;

/// A plugin that a pod would run.
#[derive(Clone, Debug)]
pub struct Need {
    /// The configuration that names it.
    pub file: PathBuf,
    pub plugin: String,
    /// The build must speak one of them.
    pub cni_versions: Vec<String>,
    /// The bundle that the meta-plugin form asks for.
    pub bundle: Option<String>,
    /// What it would get on stdin, as far as that can be known.
    pub config: Arc<Value>,
    /// Pods use this file.
    pub wins: bool,
    /// A file outside the stable directory that serves it now.
    pub elsewhere: Option<PathBuf>,
    /// `elsewhere` is searched before the stable directory, so an entry would not be run.
    pub hidden: bool,
    /// A file outside the stable directory that is searched later, and so does not serve it now.
    pub behind: Option<PathBuf>,
    /// Another plugin runs it, and not the runtime.
    pub is_delegate: bool,
    /// It is named by the meta-plugin form.
    pub is_meta: bool,
    /// Its caller completes `config` at each call, so what is absent now may be there then.
    pub derived: bool,
}

impl Need {
    /// Whether it may be run though no file names it.
    pub fn is_implicit(&self) -> bool {
        self.derived || self.config["name"] == LOOPBACK_NETWORK
    }
}
