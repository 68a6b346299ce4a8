//! `cni-shim apply`.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};

use super::flags::{Checked, Healing};
use super::{Context, Exit, change, pod};
use crate::change::Request;
use crate::declaration::{self, Item};
use crate::source::{Import, Source, checksum};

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
    /// With --root, the paths of this file and its sources are still those outside that root.
    file: PathBuf,

    /// If the file declares no plugins, fail while there are none to take over
    #[arg(long)]
    require_plugins: bool,

    #[command(flatten)]
    healing: Healing,

    #[command(flatten)]
    flags: Checked,
}

/// An item of the declaration, before the node's root is entered.
pub enum Pending {
    Open(Import),
    /// Its source is one of the node's files. It is opened once the node's root is entered, since
    /// an absolute link in its path would lead to the wrong file before that.
    OnNode {
        item: Item,
        checksum_file: Option<PathBuf>,
    },
}

/// Reads the declaration, and opens the sources that are not under the node's `root`.
pub fn read(args: &Args, own_path: &Path, root: Option<&Path>) -> Result<Vec<Pending>> {
    let own_root = root.map(|_| pod::keep_open("/".as_ref())).transpose()?;
    let root = root.map(std::path::absolute).transpose()?;
    let on_node = |path: &Path| Some(Path::new("/").join(path.strip_prefix(root.as_ref()?).ok()?));
    let from_node = |path: PathBuf| {
        on_node(&path).or_else(|| Some(own_root.as_ref()?.join(path.strip_prefix("/").ok()?)))
    };
    let prepare = |item: Item| -> Result<Pending> {
        let checksum_file = item.sha256.as_ref().map(|it| declaration::beside(&args.file, it));
        let checksum_file = checksum_file.transpose()?;
        if let source @ Some(_) = item.source.as_deref().and_then(on_node) {
            let checksum_file = checksum_file.and_then(from_node);
            return Ok(Pending::OnNode { item: Item { source, ..item }, checksum_file });
        }
        open(item, checksum_file, own_path, own_root.as_deref()).map(Pending::Open)
    };
    declaration::read(&args.file)?.into_iter().map(prepare).collect()
}

/// `own_root` leads back to this root, if the process is about to leave it.
fn open(
    Item { lines, source, label, only, all, sha256 }: Item,
    checksum_file: Option<PathBuf>,
    own_path: &Path,
    own_root: Option<&Path>,
) -> Result<Import> {
    let source = source.as_deref().map_or_else(|| Source::native(own_path), Source::open);
    let source = source.and_then(|source| match own_root {
        Some(own_root) => source.reached_through(own_root, &only),
        None => Ok(source),
    });
    let source = source.context(lines.source.clone())?;
    let expected = |(text, file): (String, PathBuf)| checksum::expected(&text, &file, &source.path);
    let sha256 = sha256.zip(checksum_file).map(expected).transpose();
    let sha256 = sha256.context(lines.sha256.clone())?;
    Ok(Import { source, label, only, all, sha256, lines: Some(lines) })
}

pub fn run(context: &Context, args: Args, items: Vec<Pending>) -> Result<Exit> {
    let import = |pending| match pending {
        Pending::Open(import) => Ok(import),
        Pending::OnNode { item, checksum_file } => {
            open(item, checksum_file, &context.own_path, None)
        }
    };
    let imports = items.into_iter().map(import).collect::<Result<_>>()?;
    let request = Request::Apply {
        imports,
        heal: args.healing.choice(),
        require_plugins: args.require_plugins,
    };
    change::set_up(context, args.flags, &request)
}
