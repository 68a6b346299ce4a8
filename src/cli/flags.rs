//! The flags that several commands share.

use clap::Args;

use super::output::Exit;

/// The flags of every command that changes something.
#[derive(Args, Clone, Copy)]
pub struct Changing {
    /// Verify and show the change, but do not make it
    #[arg(long, display_order = 90)]
    pub dry_run: bool,

    /// With --dry-run, exit with 3 if a change is due
    #[arg(long, requires = "dry_run", display_order = 91)]
    pub exit_code: bool,
}

/// Those of a change that a check can refuse.
#[derive(Args, Clone, Copy)]
pub struct Checked {
    #[command(flatten)]
    pub changing: Changing,

    /// Go on even if new pods would fail, or running pods could not be deleted cleanly
    #[arg(long, display_order = 92)]
    pub force: bool,

    /// Do not try the new builds on a trial pod first
    #[arg(long, display_order = 93)]
    pub no_trial: bool,
}

impl From<Changing> for Checked {
    fn from(changing: Changing) -> Self {
        Self { changing, force: false, no_trial: false }
    }
}

impl Changing {
    pub fn exit(self, changed: bool) -> Exit {
        if self.exit_code && changed { Exit::ChangeDue } else { Exit::Done }
    }
}

/// Those of `install` and `apply` that say whether the node heals by itself.
#[derive(Args, Clone, Copy)]
pub struct Healing {
    /// From now on, run no timer, and free and restore nothing unless `heal` is run by hand
    #[arg(long, conflicts_with = "heal", display_order = 80)]
    no_heal: bool,

    /// Undo an earlier --no-heal
    #[arg(long, display_order = 81)]
    heal: bool,
}

impl Healing {
    pub fn choice(self) -> Option<bool> {
        (self.heal || self.no_heal).then_some(self.heal)
    }
}
