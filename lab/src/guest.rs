//! A virtual machine with a distribution's kernel, as `lab/guest.sh` boots it.

use std::env;
use std::process::Command;

use crate::{Component, node, workspace};

/// Names the kernel that guests boot, such as `5.10`. Without it, tests that need one are skipped.
pub(crate) const KERNEL: &str = "LAB_KERNEL";
const BOOT: &str = "LAB_BOOT";

/// With [`Guest::disk`], the directory that survives [`cut_power`].
pub const DISK: &str = "/mnt/disk";

/// The machine that a test needs. It sees this machine's files, and cannot change them.
#[derive(Clone, Default)]
pub struct Guest {
    options: Vec<&'static str>,
}

impl Guest {
    pub fn new() -> Self {
        Self::default()
    }

    /// The kernel cannot load `module`, nor any module that depends on it.
    pub fn block(mut self, module: &'static str) -> Self {
        self.options.extend(["--block", module]);
        self
    }

    /// systemd is process 1.
    pub fn systemd(mut self) -> Self {
        self.options.push("--systemd");
        self
    }

    /// An ext4 disk is mounted at [`DISK`].
    pub fn disk(mut self) -> Self {
        self.options.push("--disk");
        self
    }

    /// `env`, as root in a new guest. Variables and then a program are to follow. What is needed is
    /// built first.
    pub(crate) fn command(&self, needs: &[Component]) -> Command {
        for component in needs {
            component.path();
        }
        let mut command = Command::new(workspace::root().join("lab/guest.sh"));
        command.args(&self.options).arg(env::var_os(KERNEL).unwrap()).arg("env");
        // The whole guest is the test's own, so it may change anything there.
        command.env(node::INSIDE, "1").env(workspace::BUILT, workspace::built());
        command
    }
}

pub fn is_inside() -> bool {
    env::var_os(BOOT).is_some()
}

/// How many times [`cut_power`] has been called in this test.
pub fn boot() -> u32 {
    env::var(BOOT).expect("the test is declared with `.in_guest()`").parse().unwrap()
}

/// Stops the guest without writing anything to its disk. The test starts again on the next boot.
pub fn cut_power() -> ! {
    panic!("the power is still on: {:?}", Command::new("/run/job/bin/power-cut").status());
}
