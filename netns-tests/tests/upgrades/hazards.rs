//! A good build of upstream's thick multus or whereabouts arrives while pods fail for other reasons.

use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::time::Duration;
use std::{env, fs, thread};

use cni_shim_lab::Component::{Containerd2, Upstream};
use cni_shim_lab::containerd::Layout;
use cni_shim_lab::{Containerd, Kube, Pod, PodSpec, StableDir, Test, files, sh, wait_for};
use serde_json::Value;

use crate::multus::Node;
use crate::site::plugin;
use crate::support::on_node;

pub fn tests() -> Vec<Test> {
    let upstream = ["flannel", "multus-shim", "multus-daemon", "whereabouts"].map(Upstream);
    let test = on_node(Test::new(soak_no_good_build_is_undone));
    vec![test.needs(upstream).needs([Containerd2]).needs(Kube::NEEDS)]
}

#[derive(Clone, Copy, Debug)]
enum Hazard {
    ApiServerDown,
    DaemonRestarts,
    FullRange,
    Burst,
    /// They take turns with a range that is too small for all of them.
    ShortJobs,
}

const HAZARDS: [Hazard; 5] = [
    Hazard::ApiServerDown,
    Hazard::DaemonRestarts,
    Hazard::FullRange,
    Hazard::Burst,
    Hazard::ShortJobs,
];

fn soak_no_good_build_is_undone() {
    let runs = if env::var_os("LAB_SOAK").is_some() { 200 } else { HAZARDS.len() };
    let (node, random) = (Node::start("multus-shim"), RandomState::new());
    let (dir, mut daemon) = (node.k3s.stable_dir(), Some(node.start_multus_daemon()));
    let generated = || fs::read_to_string(node.multus_conf()).ok()?.parse::<Value>().ok();
    wait_for("multus's configuration", || generated().is_some());
    let layout = Layout { conflist: node.multus_conf(), ..node.k3s.layout() };
    let containerd = &Containerd::start_in(Containerd2, layout, &generated().unwrap());

    node.define_network("small", "172.18.0.0/30", &[]);
    let pods = |name: &str, count: usize, networks: &str| {
        Vec::from_iter((0..count).map(|it| node.spec_on(&format!("{name}{it}"), networks)))
    };
    let (plain, small, holders) = (pods("p", 50, ""), pods("s", 4, "small"), pods("h", 2, "small"));
    job(containerd, &small[0]);

    for run in 0..runs {
        let pick = |what: &str, count: usize| random.hash_one((run, what)) as usize % count;
        let hazard = HAZARDS[run % HAZARDS.len()];
        let (name, pods) = match hazard {
            Hazard::Burst => ("multus-shim", &plain[..]),
            _ => (["multus-shim", "whereabouts"][pick("plugin", 2)], &small[..2 + pick("pods", 3)]),
        };
        let held = holders.iter().filter(|_| matches!(hazard, Hazard::FullRange));
        let held = Vec::from_iter(held.map(|spec| start(containerd, spec)));
        let (build, lasts) =
            (bring(&dir, name, run), Duration::from_millis(pick("end", 3000) as u64));
        println!("run {run}: {name} beside {hazard:?} for {lasts:?}, with {} pods", pods.len());

        if let Hazard::ApiServerDown = hazard {
            sh("iptables -I INPUT -p tcp --dport 6443 -j REJECT --reject-with tcp-reset");
        }
        thread::scope(|scope| {
            let rounds = if let Hazard::ShortJobs = hazard { 2 } else { 1 };
            for spec in pods {
                scope.spawn(move || (0..rounds).for_each(|_| job(containerd, spec)));
            }
            match hazard {
                Hazard::ApiServerDown => {
                    thread::sleep(lasts);
                    sh("iptables -D INPUT 1");
                }
                Hazard::DaemonRestarts => {
                    thread::sleep(lasts / 10);
                    drop(daemon.take());
                    thread::sleep(lasts);
                    daemon = Some(node.start_multus_daemon());
                }
                Hazard::FullRange => {
                    for pod in &held {
                        thread::sleep(lasts / 2);
                        containerd.delete(pod);
                    }
                }
                Hazard::Burst | Hazard::ShortJobs => {}
            }
        });
        job(containerd, &small[0]);
        wait_for("the new build to be proven", || {
            let active = plugin(&dir, name);
            active["sha256"] == build && active["standing"] == "proven"
        });
    }
    let page = dir.try_run(["doctor", "--prometheus"]).stdout;
    page.lines().filter(|it| it.contains("_total{")).for_each(|line| println!("{line}"));
    assert!(!page.contains(r#"{outcome="failed"} 0"#), "no hazard made a pod fail");
}

/// Brings the same program with other bytes, as an installer does. Returns their SHA-256.
fn bring(dir: &StableDir, name: &'static str, run: usize) -> String {
    let staged = dir.path().join(".new");
    files::copy_program(Upstream(name).path(), &staged);
    write!(fs::File::options().append(true).open(&staged).unwrap(), "{run}").unwrap();
    let sha256 = sh(format!("sha256sum {staged:?} | cut -c-64"));
    fs::rename(staged, dir.path().join(name)).unwrap();
    dir.try_run(["heal"]);
    sha256
}

/// Tries until the pod runs. Like kubelet, it first removes what a failed attempt has left.
fn start(containerd: &Containerd, spec: &PodSpec) -> Pod {
    let mut pod = None;
    wait_for("a pod to start", || {
        pod = containerd.try_run(spec).map_err(|error| remove_named_in(containerd, &error)).ok();
        pod.is_some()
    });
    pod.unwrap()
}

/// containerd keeps a sandbox whose DEL has failed too, and names it when the pod tries again.
fn remove_named_in(containerd: &Containerd, error: &str) {
    if let Some(id) = error.split("is reserved for \"").nth(1).and_then(|it| it.get(..64)) {
        let _ = containerd.stop(id).and_then(|()| containerd.remove(id));
    }
}

fn job(containerd: &Containerd, spec: &PodSpec) {
    let Pod { id, .. } = &start(containerd, spec);
    wait_for("a pod to stop", || containerd.stop(id).and_then(|()| containerd.remove(id)).is_ok());
}
