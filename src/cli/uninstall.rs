//! `cni-shim uninstall`.

use anyhow::Result;

use super::flags::Checked;
use super::{Context, Exit, Report, change};
use crate::change::report::Uninstalled;
use crate::change::{Change, Request};
use crate::store::Build;
use crate::{heal, pods, text, timer};

pub fn run(context: &Context, flags: Checked) -> Result<Exit> {
    let store = &context.store()?;
    let needs = &context.needs(store);
    let bundles = store.bundles().unwrap_or_default();
    let had_native = bundles.values().flat_map(|it| it.builds.values()).any(Build::is_native);
    let mut outcome = change::make(context, flags, &Request::Uninstall, Change::uninstalled)?;
    let (grace, dry_run) = (pods::GRACE, flags.changing.dry_run);
    let retire = || heal::retire_native_table(&heal::Options { store, needs, grace, dry_run });
    match had_native.then(retire).flatten() {
        Some(item) if item.outcome == heal::Outcome::Failed => {
            outcome.warnings.push(item.to_string())
        }
        item => outcome.removed_native_table = item.is_some(),
    }
    match timer::remove(store.dir(), dry_run) {
        Ok(was_there) => outcome.changed |= was_there,
        Err(error) => outcome.warnings.push(format!("heal's timer is still there: {error:#}")),
    }
    context.show(&outcome)?;
    Ok(flags.changing.exit(outcome.changed))
}

impl Report for Uninstalled {
    fn lines(&self) -> Vec<String> {
        let groups = [
            ("Links again", &self.links),
            ("Real files again", &self.files),
            ("Removed", &self.removed),
            ("k3s will not update these, since they are regular files", &self.not_updated_by_k3s),
        ];
        let groups = groups.iter().filter(|(_, names)| !names.is_empty());
        let mut lines = vec![format!("Stable directory: {}", self.dir.display())];
        if self.dry_run && self.changed {
            lines.push("Dry run: this is what would happen".into());
        }
        lines.extend(groups.map(|(what, names)| format!("{what}: {}", text::list(*names))));
        let table = "Also removed: the native plugins' nftables table, which no pod needs";
        lines.extend(self.removed_native_table.then(|| table.into()));
        lines.push(String::from(match (self.changed, self.dry_run) {
            (false, _) => "Nothing to do; cni-shim is not installed there",
            (true, false) => "Done; cni-shim is uninstalled",
            (true, true) => "Dry run: none of this was done",
        }));
        lines
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }
}
