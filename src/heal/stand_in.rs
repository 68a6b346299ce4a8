//! A namespace that stands in for a dead pod's.
//!
//! Upstream's bridge removes a pod's masquerade rules only if it finds the pod's addresses on its
//! interface. So it is given an unconnected namespace that has them. Some other plugins fail a DEL
//! that has no namespace at all, and get an empty one.

use std::fs::{self, File};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::thread;

use anyhow::{Context, Result, anyhow};
use cni_shim_kernel::rtnl::Rtnl;
use nix::sched::{CloneFlags, unshare};

/// The namespace lasts for as long as this value.
pub struct StandIn {
    pub path: String,
    _namespace: File,
}

impl StandIn {
    /// It has `interface` only if there are `addresses`.
    pub fn new(interface: &str, addresses: &[IpAddr]) -> Result<Self> {
        let make = || -> Result<File> {
            unshare(CloneFlags::CLONE_NEWNET)?;
            if !addresses.is_empty() {
                let inside = Rtnl::open()?;
                inside.add_bridge(interface, None, None)?;
                let link = inside.link(interface)?;
                addresses
                    .iter()
                    .try_for_each(|it| inside.add_address(&link, (*it).into(), true))?;
            }
            Ok(File::open("/proc/thread-self/ns/net")?)
        };
        let made = thread::scope(|scope| {
            let thread = thread::Builder::new().spawn_scoped(scope, make)?;
            thread.join().map_err(|_| anyhow!("its thread failed"))?
        });
        let namespace = made.context("cannot make a namespace for the DEL")?;
        let process = fs::read_link("/proc/self")?;
        let path = format!("/proc/{}/fd/{}", process.display(), namespace.as_raw_fd());
        Ok(Self { path, _namespace: namespace })
    }
}
