//! Gives the pods that a foreign file set up to the generation that has adopted the file.

use std::collections::{BTreeMap, BTreeSet};

use cni_shim_entry::layout::ATTACHMENTS;
use cni_shim_entry::record::Record;
use cni_shim_entry::sys::Access;

use super::{Store, Table, disk};
use crate::names::{Generation, PluginName};

impl Store {
    /// Foreign files stood at `names`, and the generation `heir` has their builds.
    ///
    /// A record says which entries served its ADD. A pod that passed none of these names' entries
    /// was served by the files, if at all. It moves to `heir`, provided that every build which did
    /// serve it is the same there.
    pub fn inherit_recorded_pods(&self, heir: Generation, names: &BTreeSet<PluginName>) {
        let Ok(adopted) = self.table(heir) else { return };
        let differences = |number: u64| -> Vec<PluginName> {
            let Ok(held) = self.table(Generation(number)) else { return Vec::new() };
            let digest =
                |table: &Table, name: &PluginName| Some(table.get(name)?.build.digest.clone());
            let all = held.keys().chain(names);
            all.filter(|name| digest(&held, name) != digest(&adopted, name)).cloned().collect()
        };
        let mut known = BTreeMap::new();
        for container in disk::list(&self.path(ATTACHMENTS)).unwrap_or_default() {
            let Ok(records) = self.records(&container, Access::Update) else { continue };
            let lines = Vec::from_iter(records.iter());
            for (line, record) in &lines {
                let differing = known
                    .entry(record.generation)
                    .or_insert_with(|| differences(record.generation));
                let is_in_use = |name: &PluginName| {
                    lines.iter().any(|(_, it)| it.may_have_passed(name.as_str().as_bytes()))
                };
                if differing.iter().any(|name| names.contains(name))
                    && !differing.iter().any(is_in_use)
                {
                    // From now on these builds are its own, so a later adoption does not move it.
                    let mut moved = Record { generation: heir.0, ..*record };
                    for name in differing.iter().filter(|name| names.contains(name)) {
                        if !moved.may_have_passed(name.as_str().as_bytes()) {
                            moved.note_passing(name.as_str().as_bytes());
                        }
                    }
                    // As for a call, a record that cannot be written fails nothing.
                    let _ = records.write(*line, &moved);
                }
            }
        }
    }
}
