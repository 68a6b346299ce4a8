//! Nomad reads each plugin's banner, and places a bridged job only where the versions are recent.

use std::process::Command;

use cni_shim_lab::traffic::{self, NODE};
use cni_shim_lab::{
    Component, Daemon, Run, StableDir, Test, files, leftovers, sh, try_sh, wait_for,
};

use crate::support::*;

const NOMAD: Component = Component::Program("nomad");

/// The lists keep the agent from looking for Docker, Consul, Vault and clouds' metadata services.
const AGENT: &str = r#"
disable_update_check = true
consul {
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}
client {
  cni_path          = "/opt/cni/bin"
  cpu_total_compute = 1000
  network_interface = "lan0"
  options = {
    "driver.allowlist"      = "raw_exec"
    "fingerprint.allowlist" = "arch,bridge,cpu,host,memory,network,nomad,plugins_cni,signal,storage"
  }
}
"#;

const JOB: &str = r#"
job "web" {
  group "web" {
    network {
      mode = "bridge"
      port "http" {
        static = 8080
        to     = 80
      }
    }
    task "httpd" {
      driver = "raw_exec"
      config {
        command = "busybox"
        args    = ["httpd", "-f", "-h", "/tmp/site"]
      }
    }
  }
}
"#;

pub fn tests() -> Vec<Test> {
    let needs = [NOMAD, Component::Shim, Component::Program("busybox")];
    vec![on_node(Test::new(a_bridged_job_is_placed_and_answers)).needs(needs)]
}

fn a_bridged_job_is_placed_and_answers() {
    let (dir, lan) = (StableDir::new("/opt/cni/bin"), traffic::lan());
    // Nomad's network also has firewall, which stays Go's.
    dir.install_set(Component::Plugins19);
    dir.install_set(Component::Native);
    files::write("/tmp/agent.hcl", AGENT);
    files::write("/tmp/job.hcl", JOB);
    files::write("/tmp/site/index.html", "hello");
    // A node's cgroups are the machine's, and read-only. Nomad writes to plain files in their place.
    sh("mount -t tmpfs none /sys/fs/cgroup");
    files::write("/sys/fs/cgroup/cpuset/cpuset.mems", "0");
    let nomad = |arguments: &str| {
        let mut command = Command::new(NOMAD.path());
        command.args(arguments.split(' '));
        command
    };
    let mut agent = Daemon::start(&mut nomad("agent -dev -config /tmp/agent.hcl"));
    agent.wait_until(|| nomad("node status").run().says("ready"));

    let plan = nomad("job plan /tmp/job.hcl").run();
    assert!(plan.says("All tasks successfully allocated"), "{plan:?}");
    nomad("job run -detach /tmp/job.hcl").run().ok();
    agent.wait_until(|| lan.try_sh(format!("curl -sm5 {NODE}:8080")).stdout == "hello");
    let leases = || try_sh("find /run/cni /var/lib/cni -name '172.*'").stdout.lines().count();
    assert_eq!(leases(), 1);

    nomad("job stop -detach web").run().ok();
    // Nomad keeps a rule of its own for its whole subnet.
    let is_nomads = |left: &String| left.contains("172.26.64.0/20") && !left.contains("eth0");
    wait_for("the job's DEL", || leases() == 0 && leftovers().iter().all(is_nomads));
}
