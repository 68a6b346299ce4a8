//! Which builds serve a pod.

use std::collections::BTreeMap;

use anyhow::Result;
use cni_shim_cni::json::Fields;

use super::networks;
use super::pod::Pod;
use crate::names::{BundleId, Generation, PluginName};
use crate::netconf::Need;
use crate::store::{Build, Bundle, Store, Table};

/// The build that gets one plugin's calls for a pod.
#[derive(Clone, Copy, Debug)]
pub struct Serving<'a> {
    pub bundle: &'a BundleId,
    pub build: &'a Build,
    /// `None` if the pod's configuration names the bundle, in the meta-plugin form.
    pub generation: Option<Generation>,
    /// The active table has another build under this name, or none.
    pub is_outdated: bool,
}

/// The store's tables and bundles, read once for all pods.
pub struct Builds<'a> {
    store: &'a Store,
    /// The needs of the node's configurations.
    configured: &'a [Need],
    active: Option<Generation>,
    tables: BTreeMap<Generation, Table>,
    bundles: BTreeMap<BundleId, Bundle>,
}

impl<'a> Builds<'a> {
    pub fn read(store: &'a Store, configured: &'a [Need], pods: &[Pod]) -> Result<Self> {
        let state = store.state()?;
        let mut tables = BTreeMap::from_iter(state.active.zip(Some(store.active_table(&state)?)));
        for number in pods.iter().filter_map(Pod::routing).flat_map(|it| it.generations()) {
            if !tables.contains_key(&number)
                && let Ok(table) = store.table(number)
            {
                tables.insert(number, table);
            }
        }
        Ok(Self { store, configured, active: state.active, tables, bundles: store.bundles()? })
    }

    /// The build of each plugin that the pod runs. If that is not known, it may run any.
    pub fn all_of(&self, pod: &Pod) -> BTreeMap<PluginName, Serving<'_>> {
        let needs = self.needs_of(pod);
        let table = pod.generation().or(self.active).and_then(|it| self.tables.get(&it));
        let names = match &needs[..] {
            [] => Vec::from_iter(table.into_iter().flat_map(Table::keys).cloned()),
            _ => needs.iter().filter_map(|need| need.plugin.parse().ok()).collect(),
        };
        let serving = |name: PluginName| {
            let serving = self.find(pod, &name, pinned(&needs, &name))?;
            Some((name, serving))
        };
        names.into_iter().filter_map(serving).collect()
    }

    /// The build that a call of `name` for this pod would get.
    pub fn of(&self, pod: &Pod, name: &PluginName) -> Option<Serving<'_>> {
        self.find(pod, name, pinned(&self.needs_of(pod), name))
    }

    /// The same, for a call whose configuration names the bundle `label`, or none.
    pub fn find(&self, pod: &Pod, name: &PluginName, label: Option<&str>) -> Option<Serving<'_>> {
        let row =
            |number: Option<Generation>| Some((number, self.tables.get(&number?)?.get(name)?));
        let active = row(self.active);
        let from_bundle = || {
            let bundle = self.bundles.get(&label?.parse().ok()?)?;
            Some((&bundle.id, bundle.builds.get(name)?, None))
        };
        let from_table = || {
            let steered = pod.routing().and_then(|it| it.steering.of(name.as_str().as_bytes()));
            let own = steered.map(Generation).or(pod.generation());
            let tied =
                active.filter(|(_, row)| row.matches_daemon && pod.generation() != self.active);
            let (generation, row) = tied.or(row(own)).or(active)?;
            Some((&row.bundle, &row.build, generation))
        };
        let (bundle, build, generation) = from_bundle().or_else(from_table)?;
        let is_outdated = active.is_none_or(|(_, row)| row.build.digest != build.digest);
        Some(Serving { bundle, build, generation, is_outdated })
    }

    /// Every build of `name` in the store, the active one first.
    pub fn stored(&self, name: &PluginName) -> Vec<&Build> {
        let active =
            self.active.and_then(|it| self.tables.get(&it)?.get(name)).map(|row| &row.build);
        active
            .into_iter()
            .chain(self.bundles.values().filter_map(|it| it.builds.get(name)))
            .collect()
    }

    /// What its ADD ran if a cache says so, and otherwise what the node's configurations run today.
    fn needs_of(&self, pod: &Pod) -> Vec<Need> {
        let cached = networks::needs_of(&pod.cached, self.store.dir(), &[]);
        if cached.iter().any(|need| need.plugin != "loopback") {
            return cached;
        }
        let is_leased = |need: &Need| {
            pod.leases.iter().any(|it| need.config.text("name") == Some(&it.network()))
        };
        self.configured.iter().filter(|need| need.wins || is_leased(need)).cloned().collect()
    }
}

fn pinned<'a>(needs: &'a [Need], name: &PluginName) -> Option<&'a str> {
    needs.iter().filter(|need| need.plugin == name.as_str()).find_map(|need| need.bundle.as_deref())
}
