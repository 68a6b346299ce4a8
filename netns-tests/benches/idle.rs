//! What the DaemonSet's pod costs on a full node, with three sets of the chart's values.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use cni_shim_lab::Component::{Containerd2, Plugins19, Shim};
use cni_shim_lab::measure::heading;
use cni_shim_lab::traffic::Protocol;
use cni_shim_lab::{
    Containerd, Daemon, PodSpec, Run, StableDir, files, network, node, sh, traffic,
};
use nix::unistd::{SysconfVar, sysconf};

const PODS: u16 = 110;
const WITH_HOST_PORTS: u16 = 10;
/// The period of the chart's readiness probe. Prometheus scrapes as often.
const PERIOD: Duration = Duration::from_secs(30);
/// Together they are the default period of `heal`.
const PERIODS: u32 = 10;
/// Each with the arguments of the sidecar, if the pod has one.
const VALUES: [(&str, &[&str]); 3] = [
    ("`heal.enabled: false`", &[]),
    ("the defaults", &["idle", "--heal-every=5m"]),
    ("metrics on, `heal.every: 1m`", &["idle", "--heal-every=1m", "--metrics=:9743"]),
];

/// The processes of one pod, and the samples of their memory in KiB.
struct Pod {
    processes: Vec<Daemon>,
    at_start: Vec<u64>,
    later: Vec<u64>,
}

fn main() {
    node::enter(&[Shim, Plugins19, Containerd2]);
    let (_lan, stable) = (traffic::lan(), StableDir::new("/opt/cni/bin"));
    let containerd = Containerd::start(Containerd2, stable.path(), &network::bridge_chain("1.0.0"));
    // With the network in place the trial runs now, and not in the first heal.
    stable.install_set(Plugins19);
    for number in 0..PODS {
        let pod = PodSpec::new(&format!("web-{number}"));
        containerd.run(&match number < WITH_HOST_PORTS {
            true => pod.host_port(Protocol::Tcp, 8000 + number, 80),
            false => pod,
        });
    }

    let start = Instant::now();
    let mut pods = VALUES.map(|(_, sidecar)| Pod::start(&stable, sidecar));
    for period in 1..=PERIODS {
        while start.elapsed() < PERIOD * period {
            pods.iter_mut().for_each(|pod| pod.sample(period == 1));
            thread::sleep(Duration::from_millis(10));
        }
        let page = sh("curl --silent --fail --noproxy '*' http://127.0.0.1:9743/metrics");
        assert!(page.contains("cni_shim_attachments{"), "{page}");
        // The first page is from before the first heal.
        assert!(period < PERIODS || page.contains("cni_shim_heal_succeeded 1"), "{page}");
    }

    heading(
        "The DaemonSet's pod",
        "Values | Share of a core | Memory at rest | Peak memory | Peak while it starts",
    );
    for ((values, _), Pod { processes, at_start, later }) in VALUES.iter().zip(&mut pods) {
        let cpu: f64 = processes.iter().map(Daemon::id).map(cpu_seconds).sum();
        let percent = 100.0 * cpu / start.elapsed().as_secs_f64();
        later.sort();
        let [median, peak, first] =
            [later.get(later.len() / 2), later.last(), at_start.iter().max()]
                .map(|kib| *kib.unwrap() as f64 / 1024.0);
        println!("| {values} | {percent:.2}% | {median:.1} MiB | {peak:.1} MiB | {first:.1} MiB |");
    }
    stable.command(["doctor"]).run().ok();
}

impl Pod {
    fn start(stable: &StableDir, sidecar: &[&str]) -> Self {
        // With its own copy, a pod shares no memory with the others.
        let program = format!("/opt/pod-{}/cni-shim", sidecar.len());
        files::copy_program(Shim.path(), &program);
        let container =
            |args| Daemon::start(Command::new(&program).arg("--dir").arg(stable.path()).args(args));
        // As in the pod, the probe is no child of a container's first process. Its shell stays, to
        // account for its time.
        let (pause, dir) = (PERIOD.as_secs() - 1, stable.path());
        let probe = format!("while sleep {pause}; do {program} --dir {dir:?} doctor; done");
        let probes = Daemon::start(Command::new("sh").args(["-c", &probe]));
        let mut processes = vec![container(&["idle"][..]), probes];
        processes.extend((!sidecar.is_empty()).then(|| container(sidecar)));
        Self { processes, at_start: Vec::new(), later: Vec::new() }
    }

    fn sample(&mut self, is_starting: bool) {
        let samples = if is_starting { &mut self.at_start } else { &mut self.later };
        samples.push(self.processes.iter().map(Daemon::id).map(tree_kib).sum());
    }
}

/// The proportional set size of a process and its descendants.
fn tree_kib(pid: u32) -> u64 {
    let read = |file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let size = |line: &str| line.strip_prefix("Pss:")?.trim_end_matches("kB").trim().parse().ok();
    let own: u64 = read("smaps_rollup").lines().find_map(size).unwrap_or(0);
    let children = read(&format!("task/{pid}/children"));
    own + children.split_whitespace().map(|child| tree_kib(child.parse().unwrap())).sum::<u64>()
}

/// The user and system time of a process, and of the children that it has waited for.
fn cpu_seconds(pid: u32) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks = stat.split(' ').skip(13).take(4).map(|field| field.parse::<f64>().unwrap());
    ticks.sum::<f64>() / sysconf(SysconfVar::CLK_TCK).unwrap().unwrap() as f64
}
