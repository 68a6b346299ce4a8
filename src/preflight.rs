//! Checks a table against everything that the node's network configurations would run.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use cni_shim_entry::layout::COMMAND;
use serde::Serialize;

use crate::names::{BundleId, PluginName};
use crate::netconf::Need;
use crate::store::{Build, Bundle, Store, Table};
use crate::{text, verify};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Problem {
    pub kind: Kind,
    pub file: PathBuf,
    pub plugin: String,
    /// Pods use this file.
    pub wins: bool,
    pub cause: String,
    pub remedy: String,
    /// The plugin's own words, if it refuses an option.
    #[serde(skip)]
    refusal: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// Nothing serves the name.
    Unresolved,
    /// Its build does not speak the configuration's cniVersion.
    UnspokenVersion,
    /// Its build refuses an option.
    UnsupportedOption,
    /// Its build could not be asked about the options.
    Unchecked,
}

impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let standing = if self.wins { "" } else { " (which pods do not use now)" };
        write!(formatter, "{}{standing}: {}; {}", self.file.display(), self.cause, self.remedy)
    }
}

/// The kind, the cause and the remedy.
type Objection = (Kind, String, String);

/// A stable directory as it is, or as a change would leave it.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub store: &'a Store,
    pub table: &'a Table,
    pub bundles: &'a BTreeMap<BundleId, Bundle>,
    /// Names at which the change puts an entry, so that the file now there serves nothing.
    pub replaced: &'a BTreeSet<PluginName>,
    /// Where a build can be run: in the store, or in a change's stage.
    pub locate: &'a dyn Fn(&PluginName, &Build) -> PathBuf,
}

impl View<'_> {
    pub fn problems(&self, needs: &[Need]) -> Vec<Problem> {
        let mut problems = Vec::new();
        for problem in needs.iter().filter_map(|need| self.problem(need)) {
            if !problems.contains(&problem) {
                problems.push(problem);
            }
        }
        problems
    }

    fn problem(&self, need: &Need) -> Option<Problem> {
        let problem = |(kind, cause, remedy): Objection| {
            let (file, plugin) = (need.file.clone(), need.plugin.clone());
            Problem { kind, file, plugin, wins: need.wins, cause, remedy, refusal: None }
        };
        let (name, bundle, build) = match self.resolve(need) {
            Ok(served) => served?,
            Err(objection) => return Some(problem(objection)),
        };
        let wanted = &need.cni_versions;
        if !wanted.is_empty() && !wanted.iter().any(|version| build.speaks(version)) {
            let (wanted, spoken) = (wanted.join(" or "), text::list(build.versions()));
            return Some(problem((
                Kind::UnspokenVersion,
                format!("{name} of {bundle} does not speak cniVersion {wanted}, only {spoken}"),
                format!("use a {name} that does, or change the file's cniVersion"),
            )));
        }
        Some(
            match verify::objection(&(self.locate)(&name, build), build, &need.config)
                .transpose()?
            {
                Ok(refusal) => {
                    let cause =
                        format!("{name} of {bundle} refuses this configuration ({refusal})");
                    let remedy = format!(
                        "keep another bundle's {name} with --only, or drop what it refuses"
                    );
                    Problem {
                        refusal: Some(refusal),
                        ..problem((Kind::UnsupportedOption, cause, remedy))
                    }
                }
                Err(error) => problem((
                    Kind::Unchecked,
                    format!(
                        "{name} of {bundle} could not be asked about this configuration ({error:#})"
                    ),
                    "try again".into(),
                )),
            },
        )
    }

    /// The build that serves a need, or `None` if a file that is not cni-shim's does.
    fn resolve(&self, need: &Need) -> Result<Option<(PluginName, &BundleId, &Build)>, Objection> {
        if need.plugin == COMMAND && !need.is_meta {
            let cause = format!("{COMMAND:?} cannot be the type in \"ipam\"");
            return Err((Kind::Unresolved, cause, "name the IPAM plugin itself there".into()));
        }
        let name = need.plugin.parse::<PluginName>().ok();
        if let Some(label) = &need.bundle {
            let Some(bundle) = label.parse().ok().and_then(|id| self.bundles.get(&id)) else {
                let installed = text::list(self.bundles.keys());
                let remedy = format!("install it with --no-activate, or name one of: {installed}");
                return Err((Kind::Unresolved, format!("bundle {label} is not installed"), remedy));
            };
            if let Some((name, build)) =
                name.as_ref().and_then(|it| bundle.builds.get_key_value(it))
            {
                return Ok(Some((name.clone(), &bundle.id, build)));
            } else if need.is_meta {
                let remedy =
                    format!("name one of its plugins: {}", text::list(bundle.builds.keys()));
                return Err((Kind::Unresolved, format!("{label} has no {}", need.plugin), remedy));
            }
        }

        let is_foreign = !need.plugin.contains('/')
            && !name.as_ref().is_some_and(|name| self.replaced.contains(name))
            && self.store.top().look(&need.plugin).kind.serves_itself()
            && self.store.dir().join(&need.plugin).is_file();
        match name.as_ref().and_then(|name| self.table.get_key_value(name)) {
            _ if need.hidden || is_foreign => Ok(None),
            Some((name, row)) => Ok(Some((name.clone(), &row.bundle, &row.build))),
            None if need.elsewhere.is_some() => Ok(None),
            None => Err(self.unresolved(need, name)),
        }
    }

    fn unresolved(&self, need: &Need, name: Option<PluginName>) -> Objection {
        let (plugin, dir) = (&need.plugin, self.store.dir().display());
        let has_it =
            |bundle: &&Bundle| name.as_ref().is_some_and(|it| bundle.builds.contains_key(it));
        let owners: Vec<_> =
            self.bundles.values().filter(has_it).map(|bundle| &bundle.id).collect();
        let mut remedy = match (&need.behind, &owners[..]) {
            (Some(file), _) => format!(
                "its entry stays while attachments need it, and hides {0}, so serve that with \
                 `cni-shim install {0}`",
                file.display()
            ),
            (None, []) => "install it with `cni-shim install SOURCE`".into(),
            (None, _) => format!(
                "serve it with `cni-shim use BUNDLE --only {plugin}` (from {})",
                text::list(owners)
            ),
        };
        if !need.is_implicit() {
            remedy += ", or take it out of the file";
        }
        (Kind::Unresolved, format!("it runs {plugin}, which nothing in {dir} serves"), remedy)
    }
}

/// The problems after a change: first those that it would cause or make worse, then the rest.
pub fn compare(before: &View, after: &View, needs: &[Need]) -> (Vec<Problem>, Vec<Problem>) {
    let (mut new, mut old) = (Vec::new(), Vec::new());
    for need in needs {
        let Some(problem) = after.problem(need) else { continue };
        let list = if is_old(before, after, need, &problem) { &mut old } else { &mut new };
        if !list.contains(&problem) {
            list.push(problem);
        }
    }
    (new, old)
}

/// Whether pods fared no better before the change than they do with `problem`.
fn is_old(before: &View, after: &View, need: &Need, problem: &Problem) -> bool {
    let build = |view: &View| Some(view.resolve(need).ok()??.2.digest.clone());
    if build(after).is_some() && build(after) == build(before) {
        return true;
    }
    before.problem(need).is_some_and(|old| match old.kind {
        // Every pod failed already.
        Kind::Unresolved | Kind::UnspokenVersion => true,
        // A refused option may stop only some pods, so only the same refusal is no worse.
        Kind::UnsupportedOption => old.refusal == problem.refusal,
        Kind::Unchecked => false,
    })
}
