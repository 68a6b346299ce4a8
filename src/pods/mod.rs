//! The one list of what is attached to this node, and whether it is alive.
//!
//! [`Survey::look`] joins cni-shim's records, the runtimes' and multus's caches, the plugins' files
//! and rules, the running calls and the kernel's namespaces, by container ID. `judge` then gives
//! each pod its state, and [`Survey::diagnose`] says what is wrong. Nothing here changes a pod.

mod builds;
pub mod calls;
mod chain;
mod diagnosis;
mod expected;
mod faults;
mod files;
mod judge;
mod list;
mod mounts;
mod namespaces;
mod networks;
mod pod;
mod rule;
pub mod rules;
mod shaping;
mod survey;

pub use self::builds::Builds;
pub use self::calls::Call;
pub use self::chain::Link;
pub use self::diagnosis::Diagnosis;
pub use self::expected::ExpectedRules;
pub use self::faults::Fault;
pub use self::list::Pods;
pub use self::networks::{delegated_needs, needs_of};
pub use self::pod::{Pod, PodId, Stage, State};
pub use self::rule::{Backend, Owner, Rule};
pub use self::survey::{GRACE, Survey};
