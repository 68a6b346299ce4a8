//! `cni-shim uninstall`.

use anyhow::Result;

use super::args::Checked;
use super::{Context, Exit, Report, change};
use crate::change::Request;
use crate::change::report::Uninstalled;
use crate::text;

pub fn run(context: &Context, flags: Checked) -> Result<Exit> {
    let outcome = change::make(context, flags, &Request::Uninstall)?.uninstalled();
    context.show(&outcome)?;
    Ok(flags.changing.exit(outcome.changed))
}

impl Report for Uninstalled {
    fn lines(&self) -> Vec<String> {
        let groups = [
            ("k3s's own links again", &self.links),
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
