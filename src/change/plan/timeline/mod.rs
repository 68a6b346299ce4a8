//! The generations and states that follow one another in a change.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::catalog;
use crate::names::{BundleId, Digest, Generation, PluginName, Time};
use crate::store::{
    Adoption, Build, Builds, Declared, Event, LOG_MAX, Manifest, Row, State, Table,
};

/// Some or all of a bundle's builds.
#[derive(Clone, Debug)]
pub struct Claim {
    pub bundle: BundleId,
    pub builds: Builds,
}

/// One atomic switch.
#[derive(Clone, Debug)]
pub struct Step {
    pub command: String,
    pub manifest: Manifest,
    /// The generation is made for this step, as opposed to returned to.
    pub is_new: bool,
    pub changes: Vec<Difference>,
    /// The state that makes it active.
    pub state: State,
}

/// How one name differs between two tables.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Difference {
    pub plugin: PluginName,
    pub from: Option<BundleId>,
    pub to: Option<BundleId>,
    /// Afterwards it keeps a build that the latest version of its bundle lacks.
    pub carried: bool,
}

#[derive(Clone, Debug)]
pub struct Timeline {
    pub steps: Vec<Step>,
    /// The state and the active table when all is done.
    pub state: State,
    pub table: Table,
    /// For the log: the digest of each source that this change has read.
    pub sources: BTreeMap<BundleId, Digest>,
    now: Time,
    user: String,
}

impl Timeline {
    /// A timeline that changes nothing.
    pub fn new(state: State, table: Table, now: Time, user: &str) -> Self {
        Self { steps: Vec::new(), state, table, sources: BTreeMap::new(), now, user: user.into() }
    }

    /// Makes the plugins that were there before cni-shim the original generation.
    pub fn take_over(&mut self, claims: &[Claim]) {
        let table = self.with_claims(claims);
        if table != self.table {
            self.state.original = Some(Generation::after(self.state.last));
            self.advance("take over".into(), table);
        }
    }

    /// Brings foreign files under the table.
    pub fn adopt(&mut self, command: String, claims: &[Claim]) {
        let since = Generation::after(self.state.last);
        for (name, row) in self.with_claims(claims) {
            if !self.table.contains_key(&name) {
                self.state.adopted.insert(name, Adoption { since, row });
            }
        }
        self.claim(command, claims);
    }

    /// Gives names to bundles, and leaves the bundles' other names as they are.
    pub fn claim(&mut self, command: String, claims: &[Claim]) {
        let table = self.with_claims(claims);
        self.advance(command, table);
    }

    /// Moves to a whole version of a bundle. A name that it lacks keeps its last build.
    pub fn upgrade(&mut self, command: String, claim: &Claim) {
        let mut table = self.with_claims(std::slice::from_ref(claim));
        for row in table.values_mut().filter(|row| row.bundle.name() == claim.bundle.name()) {
            row.carried = row.bundle != claim.bundle;
        }
        self.advance(command, table);
    }

    /// Like [`Self::upgrade`], but a name that another bundle owns stays with it. The new generation
    /// notes the foreign files that are `left` in place of entries.
    pub fn follow(&mut self, command: String, claim: &Claim, left: BTreeMap<PluginName, Digest>) {
        let mut own = claim.clone();
        own.builds.retain(|name, _| {
            self.table.get(name).is_none_or(|row| row.bundle.name() == claim.bundle.name())
        });
        let earlier = self.steps.len();
        self.upgrade(command, &own);
        if let Some(step) = self.steps.get_mut(earlier) {
            step.manifest.files_left = Some(left);
        }
    }

    /// Moves to `table`. The declaration that asks for it is recorded in the same write.
    pub fn declare(&mut self, command: String, declared: Declared, table: Table) {
        let bundles = Vec::from_iter(declared.pinned.values().map(|pin| pin.row.bundle.clone()));
        self.state.declared = Some(declared);
        if table == self.table {
            self.log_with_sources(command, &bundles);
        } else {
            self.advance(command, table);
        }
    }

    /// Keeps a bundle for later, unless it is in use.
    pub fn shelve(&mut self, command: String, bundle: &BundleId) {
        let is_in_use = self.table.values().any(|row| row.bundle == *bundle);
        if !is_in_use && self.state.waiting.insert(bundle.clone()) {
            self.log_with_sources(command, [bundle]);
        }
    }

    /// Drops plugins from the table, and bundles from those that wait.
    pub fn remove(
        &mut self,
        command: String,
        names: &BTreeSet<PluginName>,
        bundles: &BTreeSet<BundleId>,
    ) {
        let was_waiting = !self.state.waiting.is_disjoint(bundles);
        self.state.waiting.retain(|bundle| !bundles.contains(bundle));
        let mut table = self.table.clone();
        table.retain(|name, row| !names.contains(name) && !bundles.contains(&row.bundle));
        if table != self.table {
            self.advance(command, table);
        } else if was_waiting {
            self.log(command);
        }
    }

    /// The adopted files that were foreign in an earlier generation. Each served its name then, so
    /// going back there must not remove it.
    pub fn foreign_in(&self, manifest: &Manifest) -> Table {
        let undone = self.state.adopted.iter().filter(|(name, adoption)| {
            manifest.number < adoption.since && !manifest.table.contains_key(*name)
        });
        undone.map(|(name, adoption)| (name.clone(), adoption.row.clone())).collect()
    }

    /// Makes an earlier generation the active one again, with the files that are `given_back`.
    pub fn return_to(&mut self, manifest: Manifest, given_back: &Table) {
        if self.state.active == Some(manifest.number) {
            return;
        }
        let command = format!("rollback {}", manifest.number);
        // Files go back one by one, so what runs must first change in a switch of its own.
        let is_other = |(name, file): (&PluginName, &Row)| {
            self.table.get(name).is_some_and(|row| row.build.digest != file.build.digest)
        };
        if given_back.iter().any(is_other) {
            let table = manifest.table.clone().into_iter().chain(given_back.clone()).collect();
            self.advance(format!("{command}, with the adopted files"), table);
        }
        for name in self.foreign_in(&manifest).keys() {
            self.state.adopted.remove(name);
        }
        self.switch(command, manifest, false);
    }

    fn with_claims(&self, claims: &[Claim]) -> Table {
        let mut table = self.table.clone();
        for Claim { bundle, builds } in claims {
            table.extend(
                builds.iter().map(|(name, build)| (name.clone(), row(name, bundle, build))),
            );
        }
        table
    }

    fn advance(&mut self, command: String, table: Table) {
        if table == self.table {
            return;
        }
        let number = Generation::after(self.state.last);
        self.state.last = Some(number);
        let (parent, created) = (self.state.active, self.now);
        let files_left = None;
        let manifest =
            Manifest { number, parent, created, command: command.clone(), table, files_left };
        self.switch(command, manifest, true);
    }

    fn switch(&mut self, command: String, manifest: Manifest, is_new: bool) {
        let changes = differences(&self.table, &manifest.table);
        self.table = manifest.table.clone();
        self.state.active = Some(manifest.number);
        self.state.waiting.retain(|bundle| self.table.values().all(|row| row.bundle != *bundle));
        let moved = changes.iter().filter(|change| change.from != change.to);
        self.log_with_sources(command.clone(), moved.flat_map(|change| &change.to));
        self.steps.push(Step { command, manifest, is_new, changes, state: self.state.clone() });
    }

    pub fn log(&mut self, command: String) {
        self.log_with_sources(command, []);
    }

    fn log_with_sources<'a>(
        &mut self,
        command: String,
        bundles: impl IntoIterator<Item = &'a BundleId>,
    ) {
        let source = |id: &BundleId| Some((id.clone(), self.sources.get(id)?.clone()));
        let (user, sources) =
            (Some(self.user.clone()), bundles.into_iter().filter_map(source).collect());
        let log = &mut self.state.log;
        log.push(Event { time: self.now, command, generation: self.state.active, user, sources });
        log.drain(..log.len().saturating_sub(LOG_MAX));
    }
}

pub fn row(name: &PluginName, bundle: &BundleId, build: &Build) -> Row {
    let matches_daemon = catalog::get(name.as_str()).is_some_and(|known| known.daemon.is_some());
    Row { bundle: bundle.clone(), build: build.clone(), carried: false, matches_daemon }
}

fn differences(before: &Table, after: &Table) -> Vec<Difference> {
    let names: BTreeSet<_> = before.keys().chain(after.keys()).collect();
    let changed = names.into_iter().filter(|name| before.get(*name) != after.get(*name));
    let difference = |name: &PluginName| Difference {
        plugin: name.clone(),
        from: before.get(name).map(|row| row.bundle.clone()),
        to: after.get(name).map(|row| row.bundle.clone()),
        carried: after.get(name).is_some_and(|row| row.carried),
    };
    changed.map(difference).collect()
}
