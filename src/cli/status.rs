//! `cni-shim status`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;

use super::{Context, Exit, Report};
use crate::names::PluginName;
use crate::pods::Pods;
use crate::status::{
    Attachments, Declaration, Entry, Following, Foreign, Overwrite, Plugin, Rejected, Status,
};
use crate::store::{Judge, Origin};
use crate::text;

pub fn run(context: &Context) -> Result<Exit> {
    let store = context.store()?;
    // With no record there is nothing to count, and no reason to read the node.
    let pods = match store.attachments() {
        Ok(all) if all.is_empty() => Pods::default(),
        _ => Pods::read(&store, &[]),
    };
    context.show(&Status::read(&store, context.conf_dir.as_ref(), &pods)?)
}

impl Report for Status {
    fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        let mut fact =
            |label: &str, value: String| lines.push(format!("{:18}{value}", format!("{label}:")));
        fact("Stable directory", self.dir.display().to_string());
        fact(
            "Generation",
            match self.generation {
                Some(generation) => generation.to_string(),
                None if self.managed => "none; `cni-shim use` activates a bundle".into(),
                None => "none; the directory is not managed until `cni-shim install`".into(),
            },
        );
        fact(
            "Configurations",
            self.conf_dir
                .as_ref()
                .map_or("unknown, so none are checked".into(), |it| it.display().to_string()),
        );
        if self.managed {
            if let Some(k3s) = &self.k3s {
                fact("k3s plugins", k3s_plugins(k3s, &self.plugins));
                fact("k3s upgrades", k3s_upgrades(k3s, &self.plugins));
                let reasons = k3s.sync_failure.iter().flat_map(|reason| reason.split("\n  "));
                reasons.for_each(|reason| fact("Reason", reason.into()));
            }
            self.declaration.iter().for_each(|it| fact("Declaration", declaration(it)));
            fact("Pods", attachments(&self.attachments));
            fact("Healing", healing(self));
        }
        self.tracing_until.iter().for_each(|until| fact("Tracing", until.as_end()));
        if !self.retired.is_empty() {
            fact("Kept for DEL", text::list(&self.retired));
        }

        if !self.plugins.is_empty() {
            lines.push(String::new());
            lines.extend(text::columns(
                ["PLUGIN", "BUNDLE", "FROM", "VERSION", "SHA-256", "CNI", "STANDING", "NOTE"],
                self.plugins.iter().map(plugin),
            ));
        }
        if !self.foreign.is_empty() {
            lines.push(String::new());
            let pinned = self.declaration.iter().flat_map(|it| it.pinned.keys());
            let pinned = Vec::from_iter(pinned.map(PluginName::as_str));
            let row = |file: &Foreign| foreign(file, pinned.contains(&file.name.as_str()));
            lines.extend(text::columns(["FOREIGN FILE", "NOTE"], self.foreign.iter().map(row)));
        }
        lines
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

/// The names of `plugins` by version, the most common first. A build that gives no version goes by
/// its bundle.
fn by_version<'a>(plugins: impl Iterator<Item = &'a Plugin>) -> Vec<(String, Vec<&'a PluginName>)> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for plugin in plugins {
        let version = plugin.version.clone().unwrap_or_else(|| plugin.bundle.to_string());
        groups.entry(version).or_default().push(&plugin.name);
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, names)| Reverse(names.len()));
    groups
}

/// "new pods get version 1.7.1, with flannel at 1.6.0; core@1.9.1 replaces k3s's portmap".
fn k3s_plugins(k3s: &Following, plugins: &[Plugin]) -> String {
    let is_served = |it: &&Plugin| it.origin == Origin::K3s && it.entry != Entry::Overwritten;
    let mut groups = by_version(plugins.iter().filter(is_served)).into_iter();
    let mut sentence = match groups.next() {
        None => "new pods get none of them".into(),
        Some((bundle, _)) if bundle.contains('@') => format!("new pods get {bundle}"),
        Some((version, _)) => format!("new pods get version {version}"),
    };
    let others = Vec::from_iter(groups.map(|(it, names)| format!("{} at {it}", text::and(names))));
    if !others.is_empty() {
        sentence += &format!(", with {}", text::and(others));
    }
    let mut overrides = BTreeMap::<_, Vec<_>>::new();
    k3s.hidden.iter().for_each(|(name, bundle)| overrides.entry(bundle).or_default().push(name));
    let replaces = |(bundle, names)| format!("; {bundle} replaces k3s's {}", text::and(names));
    sentence + &overrides.into_iter().map(replaces).collect::<String>()
}

fn k3s_upgrades(k3s: &Following, plugins: &[Plugin]) -> String {
    let sentence = match (k3s.follows, k3s.sync_due) {
        _ if k3s.failed_trial => {
            "k3s was upgraded, but its new plugins were refused; `cni-shim sync` tries them again"
        }
        _ if k3s.sync_failure.is_some() => {
            "k3s was upgraded, but the switch to its new plugins failed"
        }
        (true, true) => {
            "k3s was upgraded; cni-shim switches to its new plugins after the next pod starts, or \
             when you run `cni-shim sync`"
        }
        (false, true) => "k3s was upgraded; run `cni-shim sync` to switch to its new plugins",
        _ if !k3s.held_back.is_empty() => {
            let held = plugins.iter().filter(|it| k3s.held_back.contains(&it.name));
            let why = match held.clone().flat_map(|it| &it.rejected).any(|it| it.by == Judge::Pods)
            {
                true => "real pods failed on the new plugins, as `cni-shim doctor` explains",
                false => "rolled back until the next k3s upgrade",
            };
            let stays = by_version(held).into_iter().map(|(version, names)| {
                let verb = if names.len() == 1 { "stays" } else { "stay" };
                format!("{} {verb} at {version}", text::and(names))
            });
            let stays = Vec::from_iter(stays).join(", and ");
            return format!("{why}: {stays}");
        }
        (true, false) => "cni-shim tests the new plugins and switches to them by itself",
        (false, false) => "cni-shim switches to the new plugins only when you run `cni-shim sync`",
    };
    sentence.into()
}

fn healing(status: &Status) -> String {
    let mut parts = vec![String::from(if status.heals { "on" } else { "off" })];
    let Some(last) = &status.last_heal else { return parts.concat() + "; heal has not run yet" };
    parts.push(format!("heal last ran at {}", last.time));
    parts.push(last.repairs.as_ref().map_or("it has repaired nothing".into(), |it| {
        let more = if it.count > 1 { ", the first being" } else { "" };
        format!("at {} it made {}{more}: {}", it.time, text::count(it.count, "repair"), it.first)
    }));
    if last.faults > 0 {
        parts.push(format!(
            "it left {}, which `cni-shim heal` shows",
            text::count(last.faults, "fault")
        ));
    }
    parts.join("; ")
}

fn declaration(Declaration { pinned, held }: &Declaration) -> String {
    if held.is_empty() {
        return format!("pins {}", text::list(pinned.keys()));
    }
    let declared = |name| match pinned.get(name) {
        Some(bundle) => format!("{name} (declared: {bundle})"),
        None => format!("{name} (no longer declared)"),
    };
    let names = text::list(held.iter().map(declared));
    format!("held until it changes, since a command on this node changed {names}")
}

fn attachments(attachments: &Attachments) -> String {
    let split = attachments
        .pods_by_generation
        .iter()
        .map(|(generation, count)| format!("{count} on generation {generation}"));
    let mut count = match attachments.pods {
        None => "only root can count them".into(),
        Some(0) => "0".into(),
        Some(live) => format!("{live} ({})", text::list(split)),
    };
    if attachments.fallen_back > 0 {
        count += &format!("; {} fell back to other builds", attachments.fallen_back);
    }
    count.extend(attachments.unrecorded.map(|why| format!("; calls run unrecorded, since {why}")));
    count
}

fn plugin(plugin: &Plugin) -> [String; 8] {
    let overwritten = match &plugin.overwritten_by {
        Some(Overwrite { version, sha256: Some(sha256) }) => format!(
            "overwritten: another file serves this name (version {}, SHA-256 {})",
            version.as_deref().unwrap_or("unknown"),
            sha256.short()
        ),
        _ => "overwritten: another file serves this name".into(),
    };
    let entry = match plugin.entry {
        Entry::Ok => None,
        Entry::Missing => Some("its entry is missing; run `cni-shim sync`"),
        Entry::Damaged => Some("its entry is damaged; run `cni-shim sync`"),
        Entry::Overwritten => Some(overwritten.as_str()),
    };
    let carried =
        plugin.carried.then_some("carried: kept, though the latest version of its bundle lacks it");
    let notes = [entry, plugin.damage.as_deref(), carried].into_iter().flatten().map(String::from);
    let notes = Vec::from_iter(notes.chain(plugin.rejected.iter().map(rejection)));
    let versions = match &plugin.cni_versions[..] {
        [first, .., last] => format!("{first}-{last}"),
        versions => versions.concat(),
    };
    [
        plugin.name.to_string(),
        plugin.bundle.to_string(),
        plugin.origin.to_string(),
        plugin.version.as_deref().unwrap_or("unknown").into(),
        plugin.sha256.short().into(),
        versions,
        plugin.standing.as_str().into(),
        notes.join("; "),
    ]
}

fn rejection(Rejected { sha256, by }: &Rejected) -> String {
    let why = match by {
        Judge::Preflight => "a network could not use it",
        Judge::Trial => "it failed its trial",
        Judge::Pods => "real pods failed on it",
        Judge::Rollback => "you rolled it back",
    };
    format!("the build {} is rejected: {why}", sha256.short())
}

fn foreign(file: &Foreign, is_pinned: bool) -> [String; 2] {
    let note = match (&file.hides, file.unfinished) {
        (Some(bundle), false) if is_pinned => {
            format!(
                "runs in place of {bundle}; the next change or `cni-shim heal` puts the entry back"
            )
        }
        (Some(bundle), false) => {
            format!(
                "runs in place of {bundle}; unless it is a script, cni-shim will save it and test it on a trial pod"
            )
        }
        (Some(bundle), true) => format!("runs in place of {bundle}; still being written"),
        (None, true) => "temporary, or still being written".into(),
        (None, false) => "not adopted".into(),
    };
    [file.name.clone(), note]
}
