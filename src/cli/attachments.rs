//! `cni-shim attachments`.

use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgGroup, Subcommand};
use serde::Serialize;

use super::args::Changing;
use super::{Context, Exit, Report, change};
use crate::change::report::Released;
use crate::change::{Chosen, Request};
use crate::names::Generation;
use crate::store::attachments::Attachment;
use crate::text;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Move attachments to the active generation, whose builds will then tear them down
    Release(Release),
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("which").args(["pods", "generation", "all"]).required(true)))]
struct Release {
    /// A container ID or the start of one, a pod's name, or namespace/name
    #[arg(value_name = "POD")]
    pods: Vec<String>,
    /// Those that hold this generation
    #[arg(long, value_name = "N")]
    generation: Option<Generation>,
    /// All of them
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    flags: Changing,
}

#[derive(Serialize)]
struct Listing {
    dir: PathBuf,
    /// The active one.
    generation: Option<Generation>,
    attachments: Vec<Attachment>,
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    if let Some(Command::Release(args)) = args.command {
        return release(context, args);
    }
    let store = context.store()?;
    let mut attachments = store.attachments()?;
    attachments.sort_by_key(|it| (it.generation, it.added));
    context.show(&Listing {
        dir: store.dir().into(),
        generation: store.state()?.active,
        attachments,
    })
}

fn release(context: &Context, args: Release) -> Result<Exit> {
    let pods = match args.generation {
        Some(number) => Chosen::OfGeneration(number),
        None if args.all => Chosen::All,
        None => Chosen::Named(args.pods),
    };
    let released = change::make(context, args.flags.into(), &Request::Release(pods))?.released();
    context.show(&released)?;
    Ok(args.flags.exit(released.changed))
}

/// The attachments of the one pod that `pod` names.
pub fn of_pod<'a>(all: &'a [Attachment], pod: &str) -> Result<Vec<&'a Attachment>> {
    text::of_pod(all, pod, |it| (&it.container, it.pod.as_deref()))
}

fn table(attachments: &[Attachment]) -> Vec<String> {
    let row = |it: &Attachment| {
        let state = match (it.deleted, it.refused) {
            (Some(_), _) => "deleted",
            (None, true) => "refused",
            (None, false) => "live",
        };
        let (pod, container) =
            (it.pod.clone().unwrap_or_else(|| "-".into()), it.container.chars().take(24).collect());
        [
            pod,
            container,
            it.interface.clone(),
            it.generation.to_string(),
            it.added.to_string(),
            state.into(),
        ]
    };
    text::columns(
        ["POD", "CONTAINER", "INTERFACE", "GENERATION", "ADDED", "STATE"],
        attachments.iter().map(row),
    )
}

impl Report for Listing {
    fn lines(&self) -> Vec<String> {
        [vec![format!("Stable directory: {}", self.dir.display())], table(&self.attachments)]
            .concat()
    }
}

impl Report for Released {
    fn lines(&self) -> Vec<String> {
        let (count, generation) =
            (text::count(self.released.len(), "attachment"), text::list(self.generation));
        let mut lines = vec![format!("Stable directory: {}", self.dir.display())];
        lines.extend(table(&self.released).into_iter().filter(|_| self.changed));
        lines.push(match (self.changed, self.dry_run) {
            (false, _) => {
                format!(
                    "Nothing to do; none is to move to generation {generation}, which is active"
                )
            }
            (true, false) => format!("Done; moved {count} to generation {generation}"),
            (true, true) => format!("Dry run: {count} would move to generation {generation}"),
        });
        lines
    }
}
