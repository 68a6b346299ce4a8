//! `cni-shim history`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;

use super::{Context, Exit, Report};
use crate::names::{BundleId, Digest, Generation, Time};
use crate::store::{Event, LOG_MAX, Manifest};
use crate::text;

/// How many of the latest changes the text shows.
const SHOWN: usize = 10;

#[derive(Serialize)]
struct History {
    dir: PathBuf,
    /// The active one.
    generation: Option<Generation>,
    /// Those that `rollback` can return to, oldest first.
    generations: Vec<Item>,
    /// The latest changes, rollbacks among them, oldest first.
    changes: Vec<Event>,
    /// The log is full, so it drops its oldest change at each new one.
    truncated: bool,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct Item {
    generation: Generation,
    active: bool,
    parent: Option<Generation>,
    created: Time,
    command: String,
    bundles: BTreeSet<BundleId>,
}

pub fn run(context: &Context) -> Result<Exit> {
    let store = context.store()?;
    let state = store.state()?;
    let (mut generations, mut warnings) = (Vec::new(), Vec::new());
    for number in store.retained(&state)? {
        match store.manifest(number) {
            Ok(Manifest { parent, created, command, layers, .. }) => {
                let bundles = layers.resolve().into_values().map(|row| row.bundle).collect();
                let active = state.active == Some(number);
                generations.push(Item {
                    generation: number,
                    active,
                    parent,
                    created,
                    command,
                    bundles,
                });
            }
            // It may have been pruned just now.
            Err(_) if !store.generation_dir(number).exists() => {}
            Err(error) => warnings.push(format!("{error:#}")),
        }
    }
    context.show(&History {
        dir: store.dir().into(),
        generation: state.active,
        generations,
        truncated: state.log.len() >= LOG_MAX,
        changes: state.log,
        warnings,
    })
}

impl Report for History {
    fn lines(&self) -> Vec<String> {
        let number =
            |generation: Option<Generation>| generation.map_or("-".into(), |it| it.to_string());
        let generation = |item: &Item| {
            let label =
                format!("{}{}", item.generation, if item.active { " (active)" } else { "" });
            [label, number(item.parent), item.created.to_string(), text::list(&item.bundles)]
        };
        let change = |event: &Event| {
            let digests = event.sources.values().map(Digest::short);
            let digests = if event.sources.is_empty() { "-".into() } else { text::list(digests) };
            let user = event.user.clone().unwrap_or("-".into());
            [event.time.to_string(), number(event.generation), user, digests, event.command.clone()]
        };
        let latest = &self.changes[self.changes.len().saturating_sub(SHOWN)..];
        let cut = (latest.len() < self.changes.len()).then(|| {
            let count = self.changes.len();
            let older = if self.truncated { ", and older ones are not kept" } else { "" };
            format!("These are the last {SHOWN} changes; --json shows {count}{older}")
        });
        [
            vec![format!("Stable directory: {}", self.dir.display())],
            text::columns(
                ["GENERATION", "PARENT", "CREATED", "BUNDLES"],
                self.generations.iter().map(generation),
            ),
            vec![String::new()],
            text::columns(
                ["TIME", "GENERATION", "BY", "SOURCE SHA-256", "CHANGE"],
                latest.iter().map(change),
            ),
            Vec::from_iter(cut),
        ]
        .concat()
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }
}
