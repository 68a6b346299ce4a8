//! Reads the state and the manifests, in any format, and makes the best of damaged ones.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use cni_shim_entry::head::{self, Head};
use cni_shim_entry::layout::STATE;
use cni_shim_entry::route::Fault;
use cni_shim_entry::table;

use super::dir::{MANIFEST, read_json};
use super::disk::At;
use super::state::STATE_COPY;
use super::{Bundle, Layers, Manifest, OfferedRelease, Row, State, Store, Table, format1};
use crate::names::{Generation, Time};

impl Store {
    /// The state, or the best that can be made of a damaged one.
    pub fn state(&self) -> Result<State> {
        Ok(self.read_state()?.0)
    }

    /// Like [`Self::state`], and says what is wrong with the file if it should be written again.
    pub fn read_state(&self) -> Result<(State, Option<&'static str>)> {
        let bytes = self.state_bytes(STATE)?;
        let head = match Head::decode(bytes.get(..head::WIDTH).unwrap_or_default()) {
            Err(Fault::NewerFormat) => bail!(
                "{} is of a newer format than this cni-shim's; upgrade cni-shim",
                self.path(STATE).display()
            ),
            head => head.ok(),
        };
        let parse = |bytes: &[u8]| serde_json::from_slice::<State>(bytes.get(head::WIDTH..)?).ok();
        match parse(&bytes) {
            Some(state) if head == Some(state.head()) => return Ok((state, None)),
            Some(state) if head.is_none() => return Ok((state, Some("its first line is damaged"))),
            _ => {}
        }
        if let Some(mut copy) = parse(&self.state_bytes(STATE_COPY)?) {
            // The copy is one switch behind if a change was killed between the two files.
            if let Some(active @ 1..) = head.map(|head| head.generation) {
                copy.active = Some(Generation(active));
                copy.last = copy.last.max(copy.active);
            }
            return Ok((copy, Some("it is damaged or lost, and its copy stands in")));
        }
        match format1::state(self, &bytes) {
            Some(state) => Ok((state, head.is_none().then_some("its first line is damaged"))),
            None => self.guess_state(head),
        }
    }

    pub fn is_state_copied(&self) -> bool {
        self.state_bytes(STATE).ok() == self.state_bytes(STATE_COPY).ok()
    }

    fn state_bytes(&self, name: &str) -> Result<Vec<u8>> {
        let path = self.path(name);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            bytes => bytes.at("read", &path),
        }
    }

    /// A state is written before the first generation is. So if there are generations and no
    /// readable state, the state was lost.
    fn guess_state(&self, head: Option<Head>) -> Result<(State, Option<&'static str>)> {
        let generations = self.generations()?;
        let Some(&last) = generations.last() else { return Ok((State::default(), None)) };
        let manifests = Vec::from_iter(generations.iter().flat_map(|it| self.manifest(*it)));
        let (active, damage) = match head {
            Some(head) => (Some(Generation(head.generation)), "its settings and log are lost"),
            None => (
                manifests.last().map(|newest| newest.number),
                "it is lost, so the newest generation is taken for the active one",
            ),
        };
        let mut state = State {
            active: active.filter(|active| active.0 > 0),
            last: Some(last),
            original: generations.first().copied().filter(|first| first.0 == 1),
            waiting: self.bundles()?.into_keys().collect(),
            no_follow: head.is_some_and(|head| head.followed.is_none()),
            ..State::default()
        };
        for (_, wish) in manifests.iter().flat_map(|manifest| manifest.layers.wishes()) {
            state.waiting.remove(&wish.row.bundle);
        }
        // Which release was seen is lost. Taking the present one changes no plugin.
        let release = self.k3s().and_then(|k3s| k3s.release());
        state.offered.k3s = release.map(|it| OfferedRelease { target: it.target, sha256: None });
        Ok((state, Some(damage)))
    }

    pub fn manifest(&self, number: Generation) -> Result<Manifest> {
        let path = self.generation_dir(number).join(MANIFEST);
        let manifest = read_json::<Manifest>(&path)
            // The last try is for a file that a migration has replaced between the first two.
            .or_else(|_| format1::manifest(self, &path).map_or_else(|| read_json(&path), Ok))?;
        ensure!(manifest.number == number, "{} belongs to another generation", path.display());
        Ok(manifest)
    }

    pub fn table(&self, number: Generation) -> Result<Table> {
        Ok(self.manifest(number)?.layers.resolve())
    }

    /// The active generation's layers, or empty ones before the first.
    pub fn active_layers(&self, state: &State) -> Result<Layers> {
        let Some(active) = state.active else { return Ok(Layers::default()) };
        let manifest = self.manifest(active).with_context(|| {
            format!(
                "generation {active} is active and damaged; run `cni-shim sync`, and if that \
                 fails, name another to `cni-shim rollback`"
            )
        })?;
        Ok(manifest.layers)
    }

    pub fn active_table(&self, state: &State) -> Result<Table> {
        Ok(self.active_layers(state)?.resolve())
    }

    /// For a generation whose manifest is lost: the one that its table, the bundles and the
    /// declaration imply.
    pub fn salvage(&self, number: Generation, state: &State) -> Option<Manifest> {
        let file = fs::File::open(self.table_path(number)).ok()?;
        let read = |line: &mut [u8], at| file.read_exact_at(line, at).map_err(|_| Fault::Damaged);
        let mut bundles = Vec::from_iter(self.bundles().ok()?.into_values());
        // Of two bundles with the same build, the later is taken for the name's owner.
        bundles.sort_by_key(|bundle| bundle.installed);
        let mut table = Table::new();
        for Bundle { id, builds, .. } in bundles {
            for (name, build) in builds {
                let found = table::lookup(number.0, name.as_str().as_bytes(), read).ok()?;
                if let Some(table::Row { digest, matches_daemon, .. }) = found
                    && digest == build.digest.as_str().as_bytes()
                {
                    let row = Row { matches_daemon, ..Row::new(&name, &id, &build) };
                    table.insert(name, row);
                }
            }
        }
        let is_declared = |name: &_, row: &Row| {
            state.declared(name).filter(|it| it.build.digest == row.build.digest).map(|_| None)
        };
        let layers = format1::layers(self, table, is_declared);
        let parent = self.generations().ok()?.into_iter().rfind(|other| *other < number);
        let (created, command) = (Time::now(), "repaired".into());
        let manifest = Manifest { number, parent, created, command, layers };
        self.is_table_intact(&manifest).then_some(manifest)
    }
}
