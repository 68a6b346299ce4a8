//! `cni-shim apply`.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};

use super::args::Checked;
use super::{Context, Exit, change, pod};
use crate::change::{Import, Request};
use crate::declaration::{self, Item};
use crate::source::{Source, checksum};

pub const EXAMPLE: &str = "\
A declaration:

    plugins:
      - source: cni-plugins-linux-amd64-v1.9.1.tgz    # relative to this file
        sha256: SHA256SUMS
        only: [portmap]
      - source: /var/cache/multus

An item's keys are install's flags: source or native, as, only, all and sha256. If two items have
the same plugin, the later one wins.";

#[derive(clap::Args)]
pub struct Args {
    /// The declaration, in YAML or JSON; - is stdin
    ///
    /// Under --root, this file and its sources are not read on the node, but where cni-shim runs.
    file: PathBuf,

    /// If the file declares no plugins, fail while there are none to take over
    #[arg(long)]
    require_plugins: bool,

    #[command(flatten)]
    flags: Checked,
}

/// Reads the declaration and opens its sources. This comes before the node's root is entered.
pub fn read(args: &Args, own_path: &Path, will_change_root: bool) -> Result<Vec<Import>> {
    let own_root = will_change_root.then(|| pod::keep_open("/".as_ref())).transpose()?;
    let import = |Item { lines, source, label, only, all, sha256 }| -> Result<Import> {
        let open = || {
            let source =
                source.as_deref().map_or_else(|| Source::native(own_path), Source::open)?;
            match &own_root {
                Some(own_root) => source.reached_through(own_root, &only),
                None => Ok(source),
            }
        };
        let source = open().context(lines.source.clone())?;
        let expected = |text: String| {
            checksum::expected(&text, &declaration::beside(&args.file, &text)?, &source.path)
        };
        let sha256 = sha256.map(expected).transpose().context(lines.sha256.clone())?;
        Ok(Import { source, label, only, all, sha256, lines: Some(lines) })
    };
    declaration::read(&args.file)?.into_iter().map(import).collect()
}

pub fn run(context: &Context, args: Args, imports: Vec<Import>) -> Result<Exit> {
    let request = Request::Apply { imports, require_plugins: args.require_plugins };
    change::run(context, args.flags, &request)
}
