//! What the node shows of one attempt: which builds it ran, whether it started, and where it stopped.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::Result;
use cni_shim_entry::record::Record;
use cni_shim_entry::sys::Access;

use super::failures::Cause;
use super::probation::{Alternative, Builds};
use super::{Span, file};
use crate::names::{Generation, PluginName};
use crate::node::libcni;
use crate::store::{Standing, State, Store, Table};
use crate::{netconf, node, text};

const LOOPBACK: &str = "lo";

/// Among one container's files in libcni's cache, by interface, one which shows that it has started.
pub fn proof_of_start(files: &BTreeMap<String, PathBuf>) -> Option<&PathBuf> {
    main_files(files).find(|file| libcni::has_address(file))
}

fn main_files(files: &BTreeMap<String, PathBuf>) -> impl Iterator<Item = &PathBuf> {
    files.iter().filter(|(interface, _)| *interface != LOOPBACK).map(|(_, file)| file)
}

/// One container, as its records have it.
pub struct Sandbox<'a> {
    store: &'a Store,
    container: &'a str,
    pub records: Vec<Record>,
}

impl<'a> Sandbox<'a> {
    pub fn read(store: &'a Store, container: &'a str) -> Self {
        let records = store.records(container, Access::Read);
        let records = records.iter().flat_map(|it| it.iter()).map(|(_, record)| record).collect();
        Self { store, container, records }
    }

    pub fn generation(&self) -> Option<Generation> {
        self.records.last().map(|record| Generation(record.generation))
    }

    /// Has its ADDs and DELs traced from this Unix time on, or no longer.
    pub fn set_traced(&self, traced: Option<u64>) {
        let Ok(records) = self.store.records(self.container, Access::Update) else { return };
        for (line, record) in records.iter().filter(|(_, it)| it.traced != traced) {
            let _ = records.write(line, &Record { traced, ..record });
        }
    }

    pub fn is_steered(&self) -> bool {
        self.records.iter().any(|it| !it.steering.is_empty())
    }

    pub fn has_run(&self, name: &PluginName) -> bool {
        self.records.iter().any(|it| it.passed_at(name.as_str().as_bytes()).is_some())
    }

    /// Its files in libcni's cache, by interface.
    pub fn cached(&self) -> BTreeMap<String, PathBuf> {
        libcni::interfaces_of(&[self.container].into()).into_values().next().unwrap_or_default()
    }

    /// The rows whose builds have served its ADD.
    fn ran(&self) -> Table {
        let Some(record) = self.records.last() else { return Table::new() };
        let mut table = self.store.table(Generation(record.generation)).unwrap_or_default();
        table.retain(|name, _| self.has_run(name));
        for (name, row) in &mut table {
            let other = record.steering.of(name.as_str().as_bytes());
            if let Some(other) =
                other.and_then(|it| self.store.table(Generation(it)).ok()?.remove(name))
            {
                *row = other;
            }
        }
        table
    }

    /// The builds whose standing its start changes.
    pub fn proves(&self, state: &State) -> Builds {
        self.ran_with(state, |standing| {
            *standing == Standing::Unproven || standing.has_failed_pods()
        })
    }

    pub fn ran_with(&self, state: &State, is_wanted: fn(&Standing) -> bool) -> Builds {
        let builds = self.ran().into_iter().map(|(name, row)| (name, row.build.digest));
        builds.filter(|(name, digest)| is_wanted(state.standings.of(name, digest))).collect()
    }

    /// The other builds that its pod can get, for the active ones that it ran.
    pub fn alternatives(&self, state: &State) -> Result<BTreeMap<PluginName, Alternative>> {
        let (active, ran) = (self.store.active_layers(state)?, self.ran());
        let retained = self.store.retained(state)?.into_iter();
        let retained = Vec::from_iter(retained.flat_map(|it| self.store.manifest(it)));
        let retained = Vec::from_iter(&retained);
        let mut found =
            BTreeMap::from_iter(active.resolve().into_iter().filter_map(|(name, row)| {
                let other = state.alternative(&active, &retained, &name)?;
                let standing =
                    state.standings.of(&name, &other.layers.top(&name)?.row.build.digest);
                let alternative = Alternative {
                    generation: other.number,
                    is_second_chance: standing.has_failed_pods(),
                    has_run: ran.get(&name).is_some_and(|it| it.build.digest == row.build.digest),
                    replaces: row.build.digest,
                };
                Some((name, alternative))
            }));
        // k3s's one file has many names, and they go and come back together.
        let files = found.values().filter(|it| it.has_run).map(|it| it.replaces.clone());
        let files = BTreeSet::from_iter(files);
        found.retain(|_, it| files.contains(&it.replaces));
        Ok(found)
    }

    /// Why its ADD failed.
    pub fn cause(&self, state: &State) -> Cause {
        let mut calls = file::recent(self.store, self.container);
        calls.retain(|call| call.verb == "ADD");
        let failed = calls.iter().rfind(|call| call.public_error.is_some());
        let hung = || calls.iter().rfind(|call| call.exit_status.is_none());
        failed.or_else(hung).map_or_else(|| self.untraced_cause(state, &calls), Cause::of)
    }

    /// With no plugin's words there is still the last entry that it passed, and what has no entry.
    fn untraced_cause(&self, state: &State, calls: &[Span]) -> Cause {
        let mut cause = Cause { verb: "ADD".into(), ..Cause::default() };
        let foreign = self.foreign_files(state);
        let record = self.records.iter().rfind(|it| it.interface.as_bytes() != LOOPBACK.as_bytes());
        let position = |name: &PluginName| record?.passed_at(name.as_str().as_bytes());
        let last = self.ran().into_iter().filter(|it| position(&it.0).is_some());
        let last = last.max_by_key(|(name, _)| position(name));
        let mut error = match (last, calls.is_empty()) {
            (Some((name, row)), true) => {
                (cause.plugin, cause.bundle) = (Some(name), Some(row.bundle));
                cause.sha256 = Some(row.build.digest);
                String::from("the chain stopped here, and this attempt was not traced")
            }
            (Some(_), false) if main_files(&self.cached()).next().is_some() => {
                cause.traced = true;
                "every plugin succeeded, but their result has no address".into()
            }
            (Some(_), false) => "no traced call failed".into(),
            (None, _) => "the chain stopped before its first entry".into(),
        };
        if let [first, ..] = &foreign[..] {
            cause.plugin = cause.plugin.or_else(|| first.parse().ok());
            error += &format!(
                "; a foreign file, which cannot be traced, serves {}",
                text::list(&foreign)
            );
        }
        let interface = record.map(|it| String::from_utf8_lossy(it.interface.as_bytes()).into());
        Cause {
            interface: interface.unwrap_or_default(),
            public_error: error.clone(),
            error,
            ..cause
        }
    }

    /// The plugins of the node's network that no entry serves.
    fn foreign_files(&self, state: &State) -> Vec<String> {
        let (dir, top) = (self.store.dir(), self.store.top());
        let runtime = node::runtime_using(dir);
        let files = state.conf_dir(None, runtime.as_ref());
        let files = files.and_then(|it| netconf::read_dir(&it, dir, runtime.as_ref()).ok());
        let needs = files.into_iter().flatten().flat_map(|file| file.needs).filter(|it| it.wins);
        let foreign = needs.filter(|it| it.hidden || top.look(&it.plugin).kind.serves_itself());
        foreign.map(|need| need.plugin).collect()
    }
}
