//! What the DaemonSet's pod costs on a full node, with healing and metrics on.

use std::time::{Duration, Instant};
use std::{fs, thread};

use cni_shim_lab::Component::{Containerd2, Plugins19, Shim};
use cni_shim_lab::measure::heading;
use cni_shim_lab::traffic::Protocol;
use cni_shim_lab::{Containerd, Daemon, PodSpec, Run, StableDir, network, node, sh, traffic};
use nix::unistd::{SysconfVar, sysconf};

const PODS: u16 = 110;
const WITH_HOST_PORTS: u16 = 10;
/// The period of the chart's readiness probe. Prometheus scrapes as often.
const PERIOD: Duration = Duration::from_secs(30);
const PERIODS: u32 = 6;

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
    let worker = Daemon::start(&mut stable.command(["idle", "--heal-every=1m", "--metrics=:9743"]));
    let keeper = Daemon::start(&mut stable.command(["idle"]));
    // As in the pod, the probe is no child of either. Its shell stays, to account for its time.
    let probe = format!("while sleep {}; do {:?} doctor; done", PERIOD.as_secs() - 1, Shim.path());
    let probes = Daemon::start(std::process::Command::new("sh").args(["-c", &probe]));
    let pids = [worker.id(), keeper.id(), probes.id()];

    let (mut at_start, mut memory) = (Vec::new(), Vec::new());
    for period in 1..=PERIODS {
        while start.elapsed() < PERIOD * period {
            let samples = if period == 1 { &mut at_start } else { &mut memory };
            samples.push(pids.into_iter().map(tree_kib).sum::<u64>());
            thread::sleep(Duration::from_millis(10));
        }
        let page = sh("curl --silent --fail --noproxy '*' http://127.0.0.1:9743/metrics");
        assert!(page.contains("cni_shim_attachments{"), "{page}");
        // The first page is from before the first heal.
        assert!(period < PERIODS || page.contains("cni_shim_heal_succeeded 1"), "{page}");
    }
    let cpu: f64 = pids.into_iter().map(cpu_seconds).sum();
    let percent = 100.0 * cpu / start.elapsed().as_secs_f64();
    stable.command(["doctor"]).run().ok();

    memory.sort();
    at_start.sort();
    let [median, peak, first_peak] = [memory.get(memory.len() / 2), memory.last(), at_start.last()]
        .map(|kib| *kib.unwrap() as f64 / 1024.0);
    heading(
        "The DaemonSet's pod",
        "Pods | Share of a core | Memory at rest | Peak memory | Peak while it starts",
    );
    println!("| {PODS} | {percent:.2}% | {median:.1} MiB | {peak:.1} MiB | {first_peak:.1} MiB |");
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
