//! Network namespaces on a node: pods, and hosts around it.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::{panic, thread};

use nix::sched::{CloneFlags, setns};

use crate::{Attachment, Output, Run, files, node, sh, wait_for};

/// It lasts until [`Netns::delete`], or as long as the node.
#[derive(Clone, Debug)]
pub struct Netns {
    path: String,
}

impl Netns {
    /// A new namespace, with `lo` down as a runtime leaves it.
    pub fn new(name: &str) -> Self {
        node::assert_inside();
        Command::new("ip").args(["netns", "add", name]).run().ok();
        Self::at(format!("/run/netns/{name}"))
    }

    /// The node's own namespace.
    pub fn host() -> Self {
        node::assert_inside();
        Self::at("/proc/1/ns/net")
    }

    pub fn at(path: impl Into<String>) -> Self {
        Self { path: path.into() }
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap()
    }

    /// `eth0` in this namespace, whose name serves as the container ID.
    pub fn attachment(&self) -> Attachment {
        Attachment::new(self.name(), &self.path)
    }

    /// Runs `work` on a thread in this namespace. Its sockets and child processes stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let file = File::open(&self.path).unwrap_or_else(|error| panic!("{}: {error}", self.path));
        let inside = || {
            setns(file, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|p| panic::resume_unwind(p))
    }

    #[track_caller]
    pub fn sh(&self, script: impl AsRef<str>) -> String {
        self.try_sh(script).ok().stdout.trim().to_owned()
    }

    pub fn try_sh(&self, script: impl AsRef<str>) -> Output {
        let script = script.as_ref();
        self.enter(|| crate::try_sh(script))
    }

    /// Ends the namespace as a crash does: its processes are killed, and no DEL is sent. Returns
    /// once the kernel has removed the links that led to it.
    pub fn crash(&self) {
        let peers = self.sh("ip -oneline link show type veth | sed 's/^[^@]*@if//; s/:.*//'");
        let own = fs::metadata(&self.path).unwrap().ino();
        for pid in files::names("/proc").iter().filter(|name| name.parse::<u32>().is_ok()) {
            // This process may have a thread in the namespace, but its first is never there.
            if fs::metadata(format!("/proc/{pid}/ns/net")).is_ok_and(|it| it.ino() == own) {
                crate::try_sh(format!("kill -KILL {pid}"));
            }
        }
        // containerd removes the file too, if it looks once that is no longer a mount.
        sh(format!("umount --lazy {0}; rm -f {0}", self.path));
        wait_for("the namespace's links to go", || {
            let links = sh("ip -oneline link show | sed 's/:.*//'");
            !links.lines().any(|index| peers.lines().any(|peer| peer == index))
        });
    }

    pub fn delete(self) {
        sh(format!("ip netns delete {}", self.name()));
    }
}
