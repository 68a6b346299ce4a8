//! Which members of a source are taken. Verifying one runs it as root, so none is taken on a guess.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use super::files::{Content, Member, Standing};
use crate::names::PluginName;
use crate::{catalog, text};

/// The most names in a table.
pub const NAMES_MAX: usize = 1024;

#[derive(Clone, Default)]
pub struct Selection {
    pub only: BTreeSet<PluginName>,
    pub all: bool,
    /// The plugins that the node's network configurations name.
    pub configured: BTreeSet<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Skipped {
    pub name: String,
    pub reason: String,
}

impl Selection {
    pub fn is_known(&self, name: &str) -> bool {
        catalog::get(name).is_some() || self.configured.contains(name)
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.only.iter().any(|only| only.as_str() == name)
    }

    /// Whether it takes a file of this name from a directory that is no source, such as the stable one.
    pub fn takes(&self, name: &str) -> bool {
        self.is_named(name) || self.only.is_empty() && (self.all || self.is_known(name))
    }

    pub fn choose(
        &self,
        members: Vec<Member>,
        source: &Path,
    ) -> Result<(BTreeMap<PluginName, Member>, Vec<Skipped>)> {
        let offered = text::list(members.iter().take(40).map(|member| &member.name));
        let (mut chosen, mut skipped) = (BTreeMap::new(), Vec::new());
        for member in members {
            let is_named = self.is_named(&member.name);
            if !self.only.is_empty() && !is_named {
                continue;
            }
            match self.admit(&member, is_named) {
                Ok(name) => ensure!(
                    chosen.insert(name.clone(), member).is_none(),
                    "{} has two files named {name}; unpack it and install the one that you mean",
                    source.display()
                ),
                Err(reason) if is_named || member.standing == Standing::Given => {
                    bail!("refused {:?} from {}: {reason}", member.name, source.display())
                }
                // A userland has hundreds of programs, and nobody expects them to be taken.
                Err(_) if crate::k3s::is_bin(source) => {}
                Err(reason) => skipped.push(Skipped { name: member.name, reason }),
            }
        }
        if let Some(name) = self.only.iter().find(|name| !chosen.contains_key(name)) {
            bail!("{} has no {name}; it has: {offered}", source.display());
        }
        ensure!(
            chosen.len() <= NAMES_MAX,
            "{} has {} plugins, and the limit is {NAMES_MAX} names; choose some with --only",
            source.display(),
            chosen.len()
        );
        Ok((chosen, skipped))
    }

    /// The member's name if it is taken, or else why not.
    fn admit(&self, member: &Member, is_named: bool) -> Result<PluginName, String> {
        if is_temporary(&member.name) {
            return Err("it has the name of an installer's temporary file".into());
        }
        let is_wanted = is_named || self.is_known(&member.name);
        let objection = match (member.standing, &member.content) {
            (Standing::Barred(reason), _) => Some(reason),
            (Standing::Userland, _) if !self.is_known(&member.name) => Some("it is part of k3s"),
            (Standing::Given, _) => None,
            _ if is_wanted => None,
            (Standing::Multicall, _) => Some("it is taken under the names of its links"),
            _ if is_document(&member.name) => Some("it is a document"),
            (_, Content::Unusable(reason)) => Some(*reason),
            _ if self.all => None,
            _ => Some("it is not a known plugin; take it with --only or --all"),
        };
        objection
            .map_or_else(|| member.name.parse().map_err(|it| format!("{it}")), |it| Err(it.into()))
    }
}

/// Whether an installer or a package manager would give this name to a file on its way in or out.
pub fn is_temporary(name: &str) -> bool {
    const STEMS: [&str; 11] =
        ["tmp", "temp", "new", "install", "part", "bak", "old", "orig", "rpmnew", "rpmsave", "swp"];
    let is_suffix = |suffix: &str| {
        STEMS.contains(&suffix.trim_end_matches(|c: char| c.is_ascii_digit()))
            || ["dpkg-", "tmp-", "temp-"].iter().any(|start| suffix.starts_with(start))
    };
    name.starts_with(['.', '_']) || name.ends_with('~') || name.split('.').skip(1).any(is_suffix)
}

fn is_document(name: &str) -> bool {
    let stem = name.split('.').next().unwrap_or_default();
    ["LICENSE", "LICENCE", "README", "NOTICE", "COPYING", "CHANGELOG"].contains(&stem)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn knows_the_temporary_files_of_installers() {
        for name in ["x.tmp", ".x.new", "x.temp123", "_x123", "x.install", "x.tmp.42", "x.dpkg-new"]
        {
            assert!(is_temporary(name), "{name}");
        }
        for name in ["bridge", "install", "my.plugin", "x.newer", "tmp"] {
            assert!(!is_temporary(name), "{name}");
        }
    }
}
