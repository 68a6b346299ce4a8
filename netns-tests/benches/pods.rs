//! What it costs to look at a node's pods when nothing is wrong, to free a full range, and to get
//! past the cache files of pods that are long gone.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use cni_shim_lab::measure::{Samples, heading};
use cni_shim_lab::{
    Attachment, Component, Netns, Output, Run, StableDir, cache, files, network, node, traffic,
};
use cni_shim_lab::{assert_nothing_left, leases, sh, wait_for};
use serde_json::{Value, json};

const ROUNDS: usize = 21;
/// kubelet's usual limit, and ten times that.
const SIZES: [usize; 2] = [110, 1100];
/// A bridge takes 1,023 ports at most.
const PODS_OF_A_BRIDGE: usize = 1000;
const STALE: [usize; 3] = [2_000, 20_000, 200_000];
const SERVICES: usize = 500;
const COMMANDS: [&str; 2] = ["doctor", "heal"];
const EXCHANGE: &str = "cd /opt/cni; mv bin aside; mv other bin; mv aside other";

fn main() {
    node::enter(&[Component::Shim, Component::Plugins19, Component::Program("time")]);
    // SAFETY: there is no other thread yet. cargo's library path would slow dynamic programs down.
    unsafe { env::remove_var("LD_LIBRARY_PATH") };
    let stable = StableDir::new("/opt/cni/bin");
    stable.install_set(Component::Plugins19);
    files::write("/etc/containerd/config.toml", "version = 3");
    files::write("/etc/cni/net.d/10-lab.conflist", network_of(0).to_string());

    heading("One `heal` after 253 pods have died", "libcni's cache | Time, s | CPU, s");
    free_a_full_range(&stable, "has them");
    free_a_full_range(&stable, "was wiped");

    heading(
        "Stale cache files",
        "Files | `doctor`, s | Peak memory, MiB | `heal` for each pod, ms | Runs of `heal` | Peak memory, MiB",
    );
    STALE.into_iter().for_each(|count| clear_stale_files(&stable, count));

    traffic::lan();
    add_services();
    heading(
        "A healthy node",
        "Command | Pods | p50, ms | Slowest, ms | Peak memory, MiB | Ratio to the baseline",
    );
    let mut started = 0;
    for size in SIZES {
        (started..size).for_each(|number| start_pod(&stable, number));
        started = size;
        COMMANDS.iter().for_each(|command| measure(command, size));
    }
}

fn network_of(pod: usize) -> Value {
    let (mut list, bridge) = (network::bridge_chain("1.0.0"), pod / PODS_OF_A_BRIDGE);
    list["name"] = format!("cbr{bridge}").into();
    list["plugins"][0]["bridge"] = format!("cni{bridge}").into();
    list["plugins"][0]["ipam"]["ranges"] =
        json!([[{"subnet": format!("10.{}.0.0/20", 50 + bridge)}]]);
    list
}

fn free_a_full_range(stable: &StableDir, cache: &str) {
    (0..253).for_each(|number| start_pod(stable, number));
    sh("ip -all netns delete");
    wait_for("the links to go", || sh("ip link show master cni0").is_empty());
    if cache == "was wiped" {
        sh(format!("rm -r {}", cache::RUNTIME));
    }
    assert_eq!(leases().len(), 253);
    let mut samples = Samples::default();
    samples.take(|| stable.run(["heal", "--grace", "0s"]));
    assert_nothing_left();
    sh("rm /opt/cni/bin/.cni-shim/attachments/*");
    println!("| {cache} | {:.1} | {:.1} |", samples.max() / 1e3, samples.cpu() / 1e3);
}

/// Chains like kube-proxy's, which a reader of the node's rules must get past.
fn add_services() {
    let mut rules = String::from("*nat\n-N KUBE-SERVICES\n-A PREROUTING -j KUBE-SERVICES\n");
    for number in 0..SERVICES {
        let (chain, address) =
            (format!("KUBE-SVC-{number}"), format!("10.43.{}.{}", number / 256, number % 256));
        writeln!(rules, "-N {chain}\n-A KUBE-SERVICES -d {address} -j {chain}").unwrap();
        writeln!(rules, "-A {chain} -j DNAT --to 10.50.0.2").unwrap();
    }
    Command::new("iptables-restore").run_with(rules + "COMMIT\n").ok();
}

/// Does what containerd does. Every tenth pod has a hostPort.
fn start_pod(stable: &StableDir, number: usize) {
    let netns = Netns::new(&format!("cni-{number}"));
    let args = format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=web-{number}");
    let mut pod = Attachment { args, ..Attachment::new(&format!("{number:064x}"), netns.path()) };
    if number.is_multiple_of(10) {
        let mapping = json!({"hostPort": 10_000 + number, "containerPort": 80, "protocol": "tcp"});
        pod = pod.with_capability("portMappings", json!([mapping]));
    }
    let loopback =
        json!({"cniVersion": "0.3.1", "name": "cni-loopback", "plugins": [{"type": "loopback"}]});
    for (list, ifname) in [(loopback, "lo"), (network_of(number), "eth0")] {
        pod.ifname = ifname.into();
        let result = stable.caller().add(&list, &pod).unwrap();
        cache::write(cache::RUNTIME, &list, &pod, &result);
    }
}

/// Each file is a copy of a real pod's, under another ID.
fn clear_stale_files(stable: &StableDir, count: usize) {
    let (netns, list) = (Netns::new("model"), network_of(0));
    let result = stable.caller().add(&list, &netns.attachment()).unwrap();
    stable.caller().del(&list, &netns.attachment(), Some(&result)).unwrap();
    netns.delete();
    for number in 0..count {
        let args = format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=job-{number}");
        let pod = Attachment::new(&format!("{number:064x}"), &format!("/run/netns/cni-{number}"));
        cache::write(cache::RUNTIME, &list, &Attachment { args, ..pod }, &result);
    }
    let (mut doctor, mut doctor_peak) = (Samples::default(), 0.0);
    for _ in 0..3 {
        doctor_peak = doctor.take(|| timed(&Component::Shim.path(), &["doctor"])).1;
    }
    let (start, mut runs, mut heal_peak) = (Instant::now(), 0, 0.0_f64);
    while fs::read_dir(cache::RUNTIME).unwrap().next().is_some() {
        heal_peak = heal_peak.max(timed(&Component::Shim.path(), &["heal", "--grace", "0s"]).1);
        runs += 1;
    }
    let (doctor, each) = (doctor.p50() / 1e3, start.elapsed().as_secs_f64() * 1e3 / count as f64);
    println!("| {count} | {doctor:.2} | {doctor_peak:.1} | {each:.2} | {runs} | {heal_peak:.1} |");
}

/// Runs a `cni-shim`, and also gives its peak memory in MiB.
fn timed(program: &Path, args: &[&str]) -> (Output, f64) {
    let output = Command::new("time").arg("--format=%M").arg(program).args(args).run();
    let peak_kib: f64 = output.stderr.lines().last().unwrap().parse().unwrap();
    (output, peak_kib / 1024.0)
}

fn measure(command: &str, pods: usize) {
    let (mut samples, mut of_baseline, mut peak) =
        (Samples::default(), Samples::default(), 0.0_f64);
    let baseline = env::var_os("LAB_BASELINE");
    // It may not read this release's store, so it has its own, with the same pods on record.
    if let Some(baseline) = &baseline {
        let set = Component::Plugins19.path();
        sh(format!(
            "cd /opt/cni; {baseline:?} --dir other install {set:?} --as core@1.9.1
             cp -a bin/.cni-shim/attachments other/.cni-shim"
        ));
    }
    for _ in 0..ROUNDS {
        let (output, memory) =
            samples.take(|| timed(&Component::Shim.path(), &[command, "--json"]));
        let report = output.ok().json();
        assert!(report["findings"] == json!([]) || report["items"] == json!([]), "{report}");
        peak = peak.max(memory);
        if let Some(baseline) = &baseline {
            sh(EXCHANGE);
            of_baseline.take(|| timed(baseline.as_ref(), &[command, "--json"])).0.ok();
            sh(EXCHANGE);
        }
    }
    let (p50, slowest) = (samples.p50(), samples.max());
    let ratio = baseline.map_or("-".into(), |_| format!("{:.2}", p50 / of_baseline.p50()));
    println!("| `{command}` | {pods} | {p50:.0} | {slowest:.0} | {peak:.1} | {ratio} |");
}
