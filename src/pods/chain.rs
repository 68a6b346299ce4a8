//! The plugins that set a pod up, to judge by the caches.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use cni_shim_cni::caller::List;
use cni_shim_cni::json::Fields;
use serde_json::Value;

use super::pod::Pod;
use crate::catalog::{self, Delegates};
use crate::netconf::{multus, plugin_of};
use crate::node::input;
use crate::node::libcni::Cached;

/// One plugin of one attachment.
#[derive(Clone)]
pub struct Link<'a> {
    pub cached: Cow<'a, Cached>,
    /// That plugin alone, under its real name.
    pub list: List,
    /// The bundle that the meta-plugin form named for it.
    pub bundle: Option<String>,
}

#[derive(Default)]
pub struct Chain<'a> {
    /// In the order of their ADD. flannel and multus only pass calls on, so their delegates stand in
    /// their place. multus itself is here only if this process cannot see where it saves them.
    pub links: Vec<Link<'a>>,
    /// The files in which those two have saved their delegates.
    pub saved: Vec<PathBuf>,
}

impl Pod {
    pub fn chain(&self) -> Chain<'_> {
        let mut chain = Chain::default();
        self.cached.iter().for_each(|cached| self.add_links(Cow::Borrowed(cached), &mut chain));
        chain
    }

    /// The directory that multus searches first for this pod's delegates, if it has set the pod up.
    pub fn multus_bin_dir(&self) -> Option<PathBuf> {
        let lists = self.cached.iter().map(|cached| &*cached.config);
        let mut configs = lists.flat_map(|list| list.list("plugins").iter().chain([list]));
        let is_multus = |config: &&Value| {
            let known = plugin_of(config).ok().and_then(|named| catalog::get(named.plugin));
            known.is_some_and(|it| it.delegates == Delegates::Multus)
        };
        configs.find(is_multus).map(|config| multus::bin_dir(config).into())
    }

    fn add_links<'a>(&self, cached: Cow<'a, Cached>, chain: &mut Chain<'a>) {
        let Ok(mut list) = List::parse(&cached.config) else { return };
        for config in std::mem::take(&mut list.plugins) {
            let Some(mut link) = Link::new(cached.clone(), &list, config) else { continue };
            let dir = catalog::saving_dir(link.plugin(), link.config());
            let Some(saved) = dir.map(|dir| dir.join(&self.id.container)) else {
                chain.links.push(link);
                continue;
            };
            let content = input::read(&saved).ok();
            let delegates: Value =
                content.as_ref().and_then(|it| it.parse().ok()).unwrap_or_default();
            if link.known().is_some_and(|it| it.delegates == Delegates::Flannel) {
                link.list.plugins = vec![delegates];
                chain.links.extend(link.list.plugin_name(0).is_some().then_some(link));
            } else if !saved.with_file_name("").exists() {
                chain.links.push(link);
            } else if !cached.is_delegate {
                let all = delegates.as_array().into_iter().flatten().enumerate();
                for delegate in
                    all.filter_map(|(index, it)| self.uncached_delegate(&link, index, it))
                {
                    self.add_links(Cow::Owned(delegate), chain);
                }
            }
            chain.saved.extend(content.map(|_| saved));
        }
    }

    /// What the cache would say of a delegate that multus has `saved`, if its own file is lost.
    fn uncached_delegate(&self, multus: &Link, index: usize, saved: &Value) -> Option<Cached> {
        let usual =
            if index == 0 { multus.cached.pod.ifname.clone() } else { format!("net{index}") };
        let ifname = saved.text("ifnameRequest").map_or(usual, String::from);
        if self.cached.iter().any(|it| it.is_delegate && it.pod.ifname == ifname) {
            return None;
        }
        let config = BASE64_STANDARD.decode(saved.text("Bytes")?).ok()?;
        let mut cached = multus.cached.clone().into_owned();
        cached.config = Arc::new(serde_json::from_slice(&config).ok()?);
        (cached.pod.ifname, cached.is_delegate) = (ifname, true);
        (cached.result, cached.outcome) = Default::default();
        Some(cached)
    }
}

impl<'a> Link<'a> {
    fn new(cached: Cow<'a, Cached>, list: &List, mut config: Value) -> Option<Self> {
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

    pub fn is_multus(&self) -> bool {
        self.known().is_some_and(|it| it.delegates == Delegates::Multus)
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
        named.into_iter().flatten().map(String::from).collect()
    }
}
