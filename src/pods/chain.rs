//! The plugins that set a pod up, to judge by the caches.

use std::collections::BTreeSet;
use std::path::PathBuf;

use cni_shim_cni::caller::List;
use cni_shim_cni::json::Fields;
use serde_json::Value;

use super::pod::Pod;
use crate::catalog::{self, Delegates};
use crate::netconf::plugin_of;
use crate::node::input;
use crate::node::libcni::Cached;

/// One plugin of one attachment.
#[derive(Clone)]
pub struct Link<'a> {
    pub cached: &'a Cached,
    /// That plugin alone, under its real name.
    pub list: List,
    /// The bundle that the meta-plugin form named for it.
    pub bundle: Option<String>,
}

#[derive(Default)]
pub struct Chain<'a> {
    /// In the order of their ADD. flannel and multus only pass calls on, so their delegates stand in
    /// their place. multus itself is here only if its delegates are not known.
    pub links: Vec<Link<'a>>,
    /// The files in which those two have saved their delegates.
    pub saved: Vec<PathBuf>,
}

impl Pod {
    pub fn chain(&self) -> Chain<'_> {
        let mut chain = Chain::default();
        let has_delegates = self.cached.iter().any(|it| it.is_delegate);
        for cached in &self.cached {
            let Ok(mut list) = List::parse(&cached.config) else { continue };
            for config in std::mem::take(&mut list.plugins) {
                let Some(mut link) = Link::new(cached, &list, config) else { continue };
                let dir = catalog::saving_dir(link.plugin(), link.config());
                let Some(saved) = dir.map(|dir| dir.join(&self.id.container)) else {
                    chain.links.push(link);
                    continue;
                };
                let content = input::read(&saved).ok();
                if link.known().is_some_and(|it| it.delegates == Delegates::Flannel) {
                    let delegate = content.as_ref().and_then(|it| serde_json::from_str(it).ok());
                    link.list.plugins = Vec::from_iter(delegate);
                    chain.links.extend(link.list.plugin_name(0).is_some().then_some(link));
                } else if !has_delegates
                    && (content.is_some() || !saved.with_file_name("").exists())
                {
                    chain.links.push(link);
                }
                chain.saved.extend(content.map(|_| saved));
            }
        }
        chain
    }
}

impl<'a> Link<'a> {
    fn new(cached: &'a Cached, list: &List, mut config: Value) -> Option<Self> {
        let named = plugin_of(&config).ok()?;
        let bundle = named.bundle.map(String::from);
        config["type"] = named.plugin.into();
        Some(Self { cached, list: List { plugins: vec![config], ..list.clone() }, bundle })
    }

    pub fn plugin(&self) -> &str {
        self.list.plugin_name(0).unwrap_or_default()
    }

    pub fn config(&self) -> &Value {
        self.list.plugins.first().unwrap_or(&Value::Null)
    }

    pub fn known(&self) -> Option<&'static catalog::Plugin> {
        catalog::get(self.plugin())
    }

    /// The IPAM plugin that it runs on the node.
    pub fn ipam(&self) -> Option<&str> {
        let runs_ipam = self.known().is_none_or(|it| it.delegates == Delegates::Ipam);
        self.config().field("ipam").text("type").filter(|_| runs_ipam)
    }

    /// The `portMappings` that it got.
    pub fn mappings(&self) -> &[Value] {
        let passed = self.cached.pod.capability_args.get("portMappings");
        let passed = passed.filter(|_| self.config().field("capabilities")["portMappings"] == true);
        let own = self.config().field("runtimeConfig").list("portMappings");
        passed.and_then(Value::as_array).map_or(own, Vec::as_slice)
    }

    /// The devices that it plugged into the pod, such as a PCI address. One pod has each at a time.
    pub fn devices(&self) -> BTreeSet<String> {
        const KEY: &str = "deviceID";
        let config = self.config();
        let passed = self.cached.pod.capability_args.get(KEY).and_then(Value::as_str);
        let named = [config.text(KEY), config.field("runtimeConfig").text(KEY), passed];
        // multus saves a list of its delegates.
        let saved = catalog::saving_dir(self.plugin(), config)
            .and_then(|dir| input::read(&dir.join(&self.cached.pod.container_id)).ok())
            .and_then(|text| serde_json::from_str::<Vec<Value>>(&text).ok());
        let of_delegates = saved.iter().flatten().map(|delegate| delegate.text(KEY));
        named.into_iter().chain(of_delegates).flatten().map(String::from).collect()
    }
}
