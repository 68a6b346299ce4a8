//! The kernel's interfaces for networks and processes, with nothing of CNI in them.

mod error;
pub mod exemption;
pub mod firewall;
pub mod iptables;
pub mod mac;
pub mod mounts;
pub mod netlink;
pub mod netns;
pub mod nftables;
pub mod process;
pub mod rtnl;
pub mod sysctl;

use std::hash::{BuildHasher, RandomState};

pub use error::{Context, Error, Result};

/// Fresh bits for a name or an address, from the seed that the kernel gives the standard library.
pub fn random() -> u64 {
    RandomState::new().hash_one(0)
}
