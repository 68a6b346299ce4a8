//! `cni-shim heal`.

use std::time::Duration;

use anyhow::Result;

use super::flags::Changing;
use super::{Context, Exit, Report};
use crate::heal::{self, Occasion, Options, Outcome};
use crate::{node, text};

/// The text shows this many items of one kind and outcome. The JSON has them all.
const SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// Wait this long for the runtime to clean up a dead pod
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = humantime::parse_duration)]
    grace: Duration,

    /// How an entry runs it, with the process that has called the entry
    #[arg(long, hide = true, value_name = "PID")]
    on_call: Option<i32>,

    #[command(flatten)]
    flags: Changing,
}

pub fn run(context: &Context, Args { grace, on_call, flags }: Args) -> Result<Exit> {
    if on_call.is_some() && !heal::step_back() {
        return Ok(Exit::Done);
    }
    let store = &context.store()?;
    let runtime = node::runtime_using(store.dir());
    let (conf_dir, files) = context.configurations(store, runtime.as_ref());
    let needs = &Vec::from_iter(files.iter().flat_map(|file| file.needs.clone()));
    let options = Options { store, needs, grace, dry_run: flags.dry_run };
    let occasion = Occasion {
        own_path: &context.own_path,
        runtime: runtime.as_ref(),
        conf_dir: conf_dir.as_deref(),
        files: &files,
        caller: on_call,
    };
    let report = heal::run(&options, &occasion)?;
    context.show(&report)?;
    let has_unrepaired = report.items.iter().any(|it| it.remains && it.outcome != Outcome::Due);
    Ok(match flags.exit(report.changed) {
        Exit::Done if has_unrepaired => Exit::Failed,
        exit => exit,
    })
}

impl Report for heal::Report {
    fn lines(&self) -> Vec<String> {
        let mut lines = vec![format!("Stable directory: {}", self.dir.display())];
        for alike in self.items.chunk_by(|a, b| (a.kind, a.outcome) == (b.kind, b.outcome)) {
            lines.extend(alike.iter().take(SHOWN).map(ToString::to_string));
            if let more @ 1.. = alike.len().saturating_sub(SHOWN) {
                lines.push(format!("  and {more} more of the kind; --json lists them all"));
            }
        }
        let count = |outcome| self.items.iter().filter(|it| it.outcome == outcome).count();
        let mut last = match (count(Outcome::Done), count(Outcome::Due)) {
            (0, 0) if self.healthy => "Nothing to do".into(),
            (0, 0) => "Nothing was repaired".into(),
            (done, 0) => format!("Done; made {}", text::count(done, "repair")),
            (_, due) => format!("Dry run: would make {}", text::count(due, "repair")),
        };
        let faults = self.items.iter().filter(|it| it.remains && it.outcome != Outcome::Due);
        if let remaining @ 1.. = faults.count() {
            last += &format!("; {} left", text::count(remaining, "fault"));
        }
        lines.push(last);
        lines
    }
}
