//! `cni-shim install`.

use std::path::PathBuf;

use anyhow::Result;
use clap::ArgGroup;

use super::flags::{Checked, Healing};
use super::{Context, Exit, change};
use crate::change::Request;
use crate::names::{BundleId, PluginName};
use crate::source::{Import, Source, checksum};

#[derive(clap::Args)]
#[command(group(ArgGroup::new("plugins").args(["source", "native"])))]
pub struct Args {
    /// A directory, one binary or script, or a .tgz or .tar
    source: Option<PathBuf>,

    /// Install cni-shim's own plugins, from beside this program, as the bundle "native"
    #[arg(long)]
    native: bool,

    /// The bundle's label, in place of an automatic one
    #[arg(long = "as", value_name = "NAME@VERSION", requires = "plugins")]
    label: Option<BundleId>,

    /// Take only these plugins, known or not
    #[arg(long, value_name = "A,B", value_delimiter = ',', conflicts_with = "all")]
    only: Vec<PluginName>,

    /// Take every executable, and not only known plugins; each is run as root to verify it
    #[arg(long)]
    all: bool,

    /// The SHA-256 that the source must have, or a checksum file
    #[arg(long, value_name = "HEX|FILE", requires = "plugins")]
    sha256: Option<String>,

    /// Store the bundle for a later `use`, or for one network alone
    #[arg(long, requires = "plugins")]
    no_activate: bool,

    /// With no source, fail if there are no plugins to take over yet
    #[arg(long, conflicts_with = "plugins")]
    require_plugins: bool,

    /// From now on, follow k3s's upgrades only when `sync` is run
    #[arg(long, conflicts_with = "follow")]
    no_follow: bool,

    /// Undo an earlier --no-follow
    #[arg(long)]
    follow: bool,

    #[command(flatten)]
    healing: Healing,

    #[command(flatten)]
    flags: Checked,
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    let source = match &args.source {
        Some(path) => Some(Source::open(path)?),
        None => args.native.then(|| Source::native(&context.own_path)).transpose()?,
    };
    let sha256 = args.sha256.as_ref().zip(source.as_ref());
    let sha256 = sha256
        .map(|(argument, source)| checksum::expected(argument, argument.as_ref(), &source.path))
        .transpose()?;
    let only = args.only.into_iter().collect();
    let follow = (args.follow || args.no_follow).then_some(args.follow);
    let heal = args.healing.choice();

    let Args { label, all, require_plugins, no_activate, flags, .. } = args;
    let request = match source {
        Some(source) => {
            let import = Import { source, label, only, all, sha256, lines: None };
            Request::Install { import, activate: !no_activate, follow, heal }
        }
        None => Request::TakeOver { only, all, follow, heal, require_plugins },
    };
    change::set_up(context, flags, &request)
}
