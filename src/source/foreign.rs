//! Judges a file that somebody else has put where the runtime looks for plugins.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::files::{BEING_WRITTEN, obstacle};
use super::stage::PLUGIN_MAX;
use super::{Stage, is_temporary, label};
use crate::names::{Digest, PluginName};
use crate::store::{self, Build, Row};
use crate::verify::{self, Inconclusive};
use crate::{executable, os};

/// A foreign file.
#[derive(Clone, Debug, PartialEq)]
pub struct File {
    pub verdict: Verdict,
    /// Known if the file was read.
    pub digest: Option<Digest>,
    /// Where it leads, if it is a link out of the stable directory.
    pub link: Option<PathBuf>,
    pub is_script: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// Judging a file runs it as root, so only those that could be adopted are judged.
    NotAsked,
    Plugin(UnbundledPlugin),
    /// It is no working plugin, for this reason.
    Broken(String),
    /// It may be a working plugin, but cannot become a build, for this reason.
    Unsavable(String),
    BeingWritten,
    /// It may well be a working plugin: the attempt to run it failed, or took too long.
    Unjudged(String),
}

/// A verified plugin that came in no bundle.
#[derive(Clone, Debug, PartialEq)]
pub struct UnbundledPlugin {
    pub build: Build,
    /// From its banner.
    pub version: Option<String>,
}

impl File {
    /// The build that it is, if it was found to be a working plugin.
    pub fn build(&self) -> Option<&Build> {
        match &self.verdict {
            Verdict::Plugin(plugin) => Some(&plugin.build),
            _ => None,
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NotAsked => formatter.write_str("it was not examined"),
            Self::Plugin(_) => formatter.write_str("it is a working plugin"),
            Self::Broken(reason) | Self::Unsavable(reason) => formatter.write_str(reason),
            Self::BeingWritten => formatter.write_str(BEING_WRITTEN),
            Self::Unjudged(reason) => {
                write!(formatter, "it could not be judged ({reason}); try again")
            }
        }
    }
}

/// Stages and verifies a file as the plugin `name`. An error, such as a full disk, says nothing
/// about the file, and ends the change.
pub fn judge(stage: &mut Stage, name: &PluginName, path: &Path, row: Option<&Row>) -> Result<File> {
    let (verdict, is_script) = (verdict(stage, name, path, row)?, executable::is_script(path));
    let digest = match &verdict {
        Verdict::Plugin(plugin) => Some(plugin.build.digest.clone()),
        Verdict::BeingWritten => None,
        _ => hash(path),
    };
    Ok(File { verdict, digest, link: None, is_script })
}

/// With no room for a copy, a file is a plugin only if the store has it already.
pub fn judge_in_place(path: &Path, row: Option<&Row>) -> File {
    let digest = hash(path);
    let verdict = match row.filter(|row| Some(&row.build.digest) == digest.as_ref()) {
        _ if os::is_being_written(path) => Verdict::BeingWritten,
        Some(row) => Verdict::Plugin(UnbundledPlugin { build: row.build.clone(), version: None }),
        None => Verdict::Unsavable("the disk is too full for a copy of it".into()),
    };
    File { verdict, digest, link: None, is_script: executable::is_script(path) }
}

fn verdict(
    stage: &mut Stage,
    name: &PluginName,
    path: &Path,
    row: Option<&Row>,
) -> Result<Verdict> {
    if os::is_being_written(path) {
        return Ok(Verdict::BeingWritten);
    }
    let stamp = || path.metadata().ok().as_ref().map(store::top::Stamp::of);
    let (before, size) = (stamp(), path.metadata().map_or(0, |metadata| metadata.len()));
    let obstacle = obstacle(path).or(match () {
        () if is_temporary(name.as_str()) => {
            Some("it has the name of an installer's temporary file")
        }
        () if size > PLUGIN_MAX => Some("it is over the limit of 512 MiB for a plugin"),
        () => None,
    });
    if let Some(obstacle) = obstacle {
        return Ok(Verdict::Broken(obstacle.into()));
    }
    let blob = match stage.add_file(path) {
        Err(_) if before.is_none() || stamp() != before => return Ok(Verdict::BeingWritten),
        blob => blob?,
    };
    if let Some(row) = row.filter(|row| row.build.digest == blob.digest) {
        return Ok(Verdict::Plugin(UnbundledPlugin { build: row.build.clone(), version: None }));
    }
    Ok(match stage.verify(name, &blob)? {
        Ok(build) => Verdict::Plugin(UnbundledPlugin {
            version: label::banner_version(stage, name, &build),
            build,
        }),
        Err(error) if error.is::<Inconclusive>() => Verdict::Unjudged(format!("{error:#}")),
        Err(error) if executable::is_script(path) && verify::version(path).is_ok() => {
            Verdict::Unsavable(format!("it works only where it stands: elsewhere {error:#}"))
        }
        Err(error) => Verdict::Broken(format!("{error:#}")),
    })
}

/// `None` if the file cannot be read, or is too large for a plugin.
pub fn hash(path: &Path) -> Option<Digest> {
    path.metadata().ok().filter(|metadata| metadata.len() <= PLUGIN_MAX)?;
    store::hash_file(path).ok()
}
