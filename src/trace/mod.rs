//! What happens to real pods.
//!
//! While a call is traced, the slow path stays behind as the plugin's parent and records it: see
//! `tracer`. `events` turns that on for the pods that may fail, and keeps the `ledger` of what
//! became of them. From that, `health` tells whether pods get through, and `probation` whether a
//! new build stays.

mod attempt;
mod counts;
mod events;
mod failures;
mod file;
mod follow;
mod health;
mod ledger;
mod probation;
pub mod report;
mod sandbox;
mod span;
#[cfg(test)]
mod tests;
mod tracer;

pub use self::attempt::{Ending, Outcome};
pub use self::counts::{BOUNDS_MS, Latencies};
pub use self::events::current;
pub use self::failures::{Cause, Failure, Group, group};
pub use self::file::{latencies, read};
pub use self::follow::{FOLLOW_FLAG, conclude, follow, note_call};
pub use self::health::Trouble;
pub use self::ledger::{Ledger, micros};
pub use self::span::Span;
pub use self::tracer::Tracer;
