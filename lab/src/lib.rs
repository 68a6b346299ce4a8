//! Test support for cni-shim. Helpers panic where a test could only fail anyway.
//!
//! A suite is a directory `tests/<suite>/`, declared with `harness = false`, with a module per topic:
//!
//! ```ignore
//! fn main() -> ExitCode {
//!     cni_shim_lab::run([attach::tests()])
//! }
//!
//! pub fn tests() -> Vec<Test> {
//!     vec![Test::new(a_pod_gets_an_address).in_node().needs([Component::Plugins19])]
//! }
//!
//! fn a_pod_gets_an_address() {
//!     let (caller, pod) = (Caller::new(Component::Plugins19.path()), Netns::new("pod"));
//!     let chain = network::bridge_chain("1.0.0");
//!     let result = caller.add(&chain, &pod.attachment()).unwrap();
//!     caller.del(&chain, &pod.attachment(), Some(&result)).unwrap();
//!     assert_nothing_left();
//! }
//! ```

pub mod cache;
mod caller;
mod cnitool;
mod component;
pub mod containerd;
pub mod files;
pub mod guest;
mod harness;
pub mod k3s;
mod kube;
mod leftovers;
pub mod life_cycle;
mod load;
pub mod measure;
mod netns;
pub mod network;
pub mod node;
mod process;
pub mod records;
mod shim;
pub mod traffic;
pub mod workspace;

pub use caller::{Attachment, Caller};
pub use cnitool::cnitool;
pub use component::Component;
pub use containerd::{Containerd, Pod, PodSpec};
pub use guest::Guest;
pub use harness::{Test, run};
pub use k3s::K3s;
pub use kube::Kube;
pub use leftovers::{assert_nothing_left, leases, leftovers};
pub use load::under_load;
pub use netns::Netns;
pub use process::{Daemon, Output, Run, sh, try_sh, wait_for};
pub use shim::StableDir;
