//! `heal`: frees what dead pods hold, and restores the rules that live pods have lost.
//!
//! [`crate::pods`] says what is wrong, and nothing here judges a pod again. A planner turns faults
//! into `Repair`s, and `run` carries them out. Five rules hold for every kind of repair, and each
//! has one place that keeps it:
//!
//! 1. An address is freed last, and only when nothing leads to it: that takes an `address::Cleared`.
//! 2. A repair never overlaps the runtime's own calls: it gets a `Turn`, which is its only way to
//!    run a plugin.
//! 3. Plugins run as the runtime runs them: see `plugins` and `iptables`.
//! 4. Live pods come first, and a run's work is bounded: see `run`.
//! 5. It converges. A repair removes the evidence of its own need last, so the next run finishes the
//!    work of one that was killed, and a failure names a remedy.

mod address;
mod directory;
mod free;
mod iptables;
mod leftovers;
mod occasion;
mod options;
mod plugins;
mod repair;
mod report;
mod restore;
mod run;
mod stand_in;
mod table;
mod totals;
mod turn;
mod unhook;

pub use self::occasion::{run, step_back};
pub use self::options::{Occasion, Options};
pub use self::report::{Outcome, Report};
pub use self::run::retire_native_table;
pub use self::totals::Totals;
