//! What a run of `heal` did, and what it left alone.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use crate::answer::{Doubt, Gap};
use crate::pods::PodId;

#[derive(Debug, Serialize)]
pub struct Report {
    pub dir: PathBuf,
    pub dry_run: bool,
    /// Something was repaired, or in a dry run would be.
    pub changed: bool,
    /// Nothing is known to be wrong any more.
    pub healthy: bool,
    pub items: Vec<Item>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Item {
    pub kind: Subject,
    pub outcome: Outcome,
    /// `namespace/name`, if the item is about a pod whose name is known.
    pub pod: Option<String>,
    pub container: Option<String>,
    /// The repair, such as "free the address 10.42.0.7".
    pub what: String,
    /// Why it was needed, or else why it failed or was not made.
    pub why: String,
    /// A fault stays on the node. A pod that is only unsure is no fault.
    pub remains: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Subject {
    StableDirectory,
    DeadPod,
    UnsurePod,
    EmptyLease,
    EmptyFile,
    LostRules,
    NativeTable,
    /// A link or rules that name no pod, and that no pod uses.
    Leftover,
    OrphanedCall,
    /// Something that heal could not look at.
    Unchecked,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// It is still to be done, as everything is in a dry run.
    Due,
    Done,
    Failed,
    /// It was left alone on purpose.
    Left,
}

/// Ends a repair that must wait for something which will pass. That is no fault.
#[derive(Debug)]
pub struct Busy(pub String);

impl Busy {
    pub fn runtime() -> Self {
        Self("the runtime is at work on it, or on a pod that could get what it holds".into())
    }
}

impl fmt::Display for Busy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Busy {}

impl Report {
    pub fn new(dir: PathBuf, dry_run: bool, items: Vec<Item>) -> Self {
        let changed = items.iter().any(|it| matches!(it.outcome, Outcome::Due | Outcome::Done));
        Self { dir, dry_run, changed, healthy: !items.iter().any(|it| it.remains), items }
    }
}

impl Item {
    pub fn due(kind: Subject, what: impl Into<String>, why: impl Into<String>) -> Self {
        let (what, why) = (what.into(), why.into());
        Self { kind, outcome: Outcome::Due, pod: None, container: None, what, why, remains: true }
    }

    pub fn about(self, pod: &PodId) -> Self {
        let container = Some(pod.container.clone()).filter(|id| !id.is_empty());
        Self { pod: pod.name.clone(), container, ..self }
    }

    pub fn left(self, why: impl Into<String>) -> Self {
        Self { outcome: Outcome::Left, why: why.into(), ..self }
    }

    /// The same, where that is no fault.
    pub fn skipped(self, why: impl Into<String>) -> Self {
        Self { remains: false, ..self.left(why) }
    }

    /// The item once its repair has been tried. It is logged here, so that the log is true even
    /// if the run is killed before its end.
    pub fn tried(self, result: anyhow::Result<()>) -> Self {
        let item = match result {
            Ok(()) => Self { outcome: Outcome::Done, remains: false, ..self },
            Err(error) if error.is::<Busy>() => return self.skipped(error.to_string()),
            Err(error) if error.is::<Doubt>() => return self.left(format!("{error:#}")),
            Err(error) => Self { outcome: Outcome::Failed, why: format!("{error:#}"), ..self },
        };
        let level = if item.remains { log::Level::Warn } else { log::Level::Info };
        log::log!(level, "heal: {item}");
        item
    }
}

impl From<Gap> for Item {
    fn from(gap: Gap) -> Self {
        let item = Self::due(Subject::Unchecked, format!("check {}", gap.subject), "");
        Self { remains: gap.has_remedy, ..item.left(gap.doubt.0) }
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcome = match self.outcome {
            Outcome::Due => "due",
            Outcome::Done => "done",
            Outcome::Failed => "failed",
            Outcome::Left => "left alone",
        };
        write!(f, "{outcome}: {}", self.what)?;
        match (&self.pod, &self.container) {
            (Some(pod), Some(container)) => write!(f, " of {pod} (sandbox {container:.13})")?,
            (None, Some(container)) => write!(f, " of sandbox {container}")?,
            _ => {}
        }
        write!(f, ": {}", self.why)
    }
}
