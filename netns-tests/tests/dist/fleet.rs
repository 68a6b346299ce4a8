//! The chart as it is shipped, under real helm, on a cluster of two k3s nodes.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use cni_shim_lab::Component::{Dist, Plugins11, Plugins19};
use cni_shim_lab::containerd::{PAUSE_IMAGE, image_of};
use cni_shim_lab::{Kube, Run, Test, files, sh, try_sh, wait_for};
use serde_json::{Value, json};

use crate::kubelet::{self, is_ready};
use crate::prometheus::{assert_positive, firing};
use crate::site::{REAL_POD, faulty};
use crate::support::{HELM, PROMTOOL, VERSION, sample, shipped};
use crate::worker::{self, STABLE_DIR, Worker};

/// It answers as a portmap does, and maps no port.
const FAULTY_PORTMAP: &str = r#"#!/bin/sh
case $CNI_COMMAND in
VERSION) echo '{"cniVersion":"1.0.0","supportedVersions":["0.4.0","1.0.0"]}' ;;
ADD) jq .prevResult ;;
esac
"#;
const READY_SECONDS: u64 = 3;

pub fn tests() -> Vec<Test> {
    let tests = [
        Test::new(two_nodes_follow_a_helm_release),
        Test::new(real_pods_stop_a_rollout).needs([PROMTOOL]),
    ];
    let on_cluster = |test: Test| {
        let test = test.in_node().needs([Dist, HELM, Plugins19]);
        test.needs(Kube::NEEDS).needs(kubelet::NEEDS).needs(worker::NEEDS)
    };
    tests.map(on_cluster).into()
}

fn two_nodes_follow_a_helm_release() {
    let cluster = Cluster::start();
    let [first, second] = &cluster.workers;
    let _controllers = kubelet::start_controllers();

    println!("1: helm installs cni-shim under live pods");
    cluster.workers.iter().for_each(|worker| cluster.run_pod(worker, 8080));
    cluster.release("install", "", json!([]));
    cluster.await_rollout();
    let original = portmap_of(first);
    assert!(original.starts_with("k3s@") && portmap_of(second) == original, "{original}");

    println!("2: an image brings a fixed portmap, to one node after the other");
    let patch = |label: &str| json!([{"source": "/plugins", "only": ["portmap"], "as": label}]);
    cluster.release("upgrade", "localhost/plugins:fixed", patch("fix@1"));
    cluster.await_rollout();
    assert_eq!(cluster.workers.each_ref().map(portmap_of), ["fix@1"; 2]);
    let [one, other] = cluster.workers.each_ref().map(time_of_last_change);
    assert!(one.abs_diff(other) >= READY_SECONDS, "the nodes changed at {one} and {other}");

    println!("3: a release that fails its trial stops at the first node, whose pods go on");
    let before = cluster.pods();
    cluster.release("upgrade", "localhost/plugins:faulty", patch("fix@2"));
    let mut refused = Value::Null;
    wait_for("a node to refuse twice", || {
        let has_failed = |pod: &Value| {
            let statuses = pod["status"]["initContainerStatuses"].as_array();
            let install = statuses.into_iter().flatten().find(|it| it["name"] == "install");
            install.is_some_and(|it| it["restartCount"].as_u64() > Some(1))
        };
        refused = cluster.pods().into_iter().find(has_failed).unwrap_or_default();
        !refused.is_null()
    });
    let said = refused["status"].to_string();
    assert!(said.contains("cni-shim: error: ") && said.contains("trial"), "{said}");
    let uid = |pod: &Value| pod["metadata"]["uid"].clone();
    let untouched =
        cluster.pods().into_iter().filter(|pod| before.iter().any(|it| uid(it) == uid(pod)));
    assert_eq!(Vec::from_iter(untouched.map(|pod| is_ready(&pod))), [true]);
    assert_eq!(cluster.workers.each_ref().map(portmap_of), ["fix@1"; 2]);
    let stopped = if refused["spec"]["nodeName"] == first.name { first } else { second };
    assert!(answers(stopped, 8080));
    cluster.run_pod(stopped, 8081);
    wait_for("the refusal to be counted", || metric(stopped, "changes_refused_total") > Some(0));

    println!("4: helm rollback brings both nodes to the release before, and then back to k3s's");
    for (revision, expected) in [("2", "fix@1"), ("1", &original), ("2", "fix@1")] {
        cluster.helm().args(["rollback", "cni-shim", revision]).run().ok();
        cluster.await_rollout();
        assert_eq!(cluster.workers.each_ref().map(portmap_of), [expected; 2]);
    }

    println!("5: a node's own rollback survives its pod's restart");
    first.cni_shim("rollback");
    let on_first = format!("--field-selector=spec.nodeName={}", first.name);
    cluster.kube.kubectl().args(["delete", "pods", "-n=kube-system", &on_first]).run().ok();
    wait_for("a new pod", || cluster.pods().iter().filter(|pod| is_ready(pod)).count() == 2);
    assert_eq!(cluster.workers.each_ref().map(portmap_of), [&original, "fix@1"]);
    wait_for("the hold to show", || metric(first, "held") == Some(1));
    assert_eq!(metric(second, "held"), Some(0));

    println!("6: the pod puts right an overwritten plugin, lost rules and a leaked lease");
    let lease = "/var/lib/cni/networks/cbr0/10.42.0.200";
    second.sh(&format!(
        "cp {:?} {STABLE_DIR}/portmap
         nft flush ruleset
         printf '%064d\\r\\neth0' 7 >{lease}; touch --date=-1hour {lease}",
        Plugins11.path().join("portmap")
    ));
    wait_for("the hostPort", || answers(second, 8080));
    wait_for("the entry", || portmap_of(second) == "fix@1");
    wait_for("the lease", || !second.try_sh(&format!("test -e {lease}")).success());
}

fn real_pods_stop_a_rollout() {
    let (cluster, _controllers) = (Cluster::start(), kubelet::start_controllers());
    let [first, second] = &cluster.workers;
    cluster.release("install", "", json!([]));
    cluster.await_rollout();
    let (original, soak) = (portmap_of(first), Duration::from_secs(80));
    // Kubernetes replaces at once every pod that has been ready for less than that.
    thread::sleep(soak);

    println!("1: a portmap passes its trial on one node, and fails the pods there");
    let values = json!({
        "plugins": [{"source": "/plugins", "as": "subtle@1"}],
        "pluginImage": "localhost/plugins:subtle",
        "minReadySeconds": soak.as_secs(),
        "metrics": {"enabled": true, "latencies": true},
    });
    cluster.release_with("upgrade", values);
    wait_for("a node to change", || cluster.workers.iter().any(|it| portmap_of(it) != original));
    let [stopped, spared] =
        if portmap_of(first) == original { [second, first] } else { [first, second] };
    let is_healthy = |worker: &Worker| {
        cluster.pods().iter().any(|pod| pod["spec"]["nodeName"] == worker.name && is_ready(pod))
    };
    wait_for("its pod to be ready", || is_healthy(stopped));
    let ready = Instant::now();
    assert!(stopped.cni_shim("status")["tracing_until"].is_string());
    cluster.create_pod(stopped, 8080);
    wait_for("its pod to be not ready", || !is_healthy(stopped));

    println!("2: an alert fires, and the other node keeps its plugins");
    let mut page = String::new();
    wait_for("the metrics to tell", || {
        page = fetch(stopped, 9743, "/metrics");
        sample(&page, r#"call_failures_total{plugin="portmap",verb="ADD"}"#) > Some(0)
    });
    assert_positive([&page, &page], &[firing("CniShimPodsFailing")]);
    cluster.run_pod(spared, 8080);
    thread::sleep((soak + Duration::from_secs(15)).saturating_sub(ready.elapsed()));
    assert!(portmap_of(spared) == original && is_healthy(spared));

    println!("3: helm rollback reaches the failing node");
    cluster.helm().args(["rollback", "cni-shim", "1"]).run().ok();
    cluster.await_rollout();
    assert_eq!(portmap_of(stopped), original);
    wait_for("the pod's hostPort", || answers(stopped, 8080));
    assert!(stopped.cni_shim("status")["tracing_until"].is_null());
}

/// The bundle that serves portmap.
fn portmap_of(worker: &Worker) -> String {
    let status = worker.cni_shim("status");
    let row = status["plugins"].as_array().unwrap().iter().find(|it| it["name"] == "portmap");
    let key = if row.unwrap()["entry"] == "ok" { "bundle" } else { "entry" };
    row.unwrap()[key].as_str().unwrap().into()
}

fn time_of_last_change(worker: &Worker) -> u64 {
    let history = worker.cni_shim("history");
    let time = &history["changes"].as_array().unwrap().last().unwrap()["time"];
    sh(format!("date +%s --date={time}")).parse().unwrap()
}

/// The page at a port of a worker, asked from the LAN.
fn fetch(worker: &Worker, port: u16, path: &str) -> String {
    let url = format!("http://{}:{port}{path}", worker.address);
    try_sh(format!("curl --silent --noproxy '*' --max-time 5 {url}")).stdout
}

fn answers(worker: &Worker, host_port: u16) -> bool {
    fetch(worker, host_port, "/etc/hostname").starts_with(&worker.name)
}

fn metric(worker: &Worker, name: &str) -> Option<u64> {
    sample(&fetch(worker, 9743, "/metrics"), name)
}

struct Cluster {
    workers: [Worker; 2],
    kube: Kube,
}

impl Cluster {
    fn start() -> Self {
        worker::prepare();
        worker::offer_image(&format!("localhost/cni-shim:{VERSION}"), &shipped("image.tar"));
        files::copy_program(Plugins19.path().join("portmap"), "/tmp/fixed/plugins/portmap");
        files::write_program("/tmp/faulty/plugins/portmap", FAULTY_PORTMAP);
        let subtle = faulty(&Plugins19.path().join("portmap"), "subtle", REAL_POD, "no such chain");
        files::copy_program(subtle, "/tmp/subtle/plugins/portmap");
        for tag in ["fixed", "faulty", "subtle"] {
            let (name, root) = (format!("localhost/plugins:{tag}"), format!("/tmp/{tag}"));
            worker::offer_image(&name, image_of(root.as_ref(), &name, &[]).path());
        }
        let kube = Kube::start();
        let workers = [1, 2].map(Worker::start);
        wait_for("both nodes", || {
            let nodes = kube.get(&["nodes"]);
            nodes["items"].as_array().unwrap().iter().filter(|node| is_ready(node)).count() == 2
        });
        Self { workers, kube }
    }

    fn helm(&self) -> Command {
        let mut helm = Command::new(HELM.path());
        helm.args(["--kubeconfig", Kube::KUBECONFIG, "--namespace=kube-system"])
            .env("HOME", "/tmp");
        helm
    }

    /// `helm install` or `helm upgrade`, with healing and metrics on.
    fn release(&self, verb: &str, plugin_image: &str, plugins: Value) {
        let values = json!({
            "plugins": plugins,
            "pluginImage": plugin_image,
            "minReadySeconds": READY_SECONDS,
            "heal": {"enabled": true, "every": "10s"},
            "metrics": {"enabled": true},
        });
        self.release_with(verb, values);
    }

    fn release_with(&self, verb: &str, values: Value) {
        let mut helm = self.helm();
        helm.args([verb, "cni-shim", "--values=-"]).arg(shipped("chart.tgz"));
        helm.run_with(values.to_string()).ok();
    }

    #[track_caller]
    fn await_rollout(&self) {
        let status = ["rollout", "status", "daemonset/cni-shim", "-n=kube-system", "--timeout=3m"];
        self.kube.kubectl().args(status).run().ok();
    }

    /// The DaemonSet's pods.
    fn pods(&self) -> Vec<Value> {
        self.kube.get(&["pods", "-n=kube-system"])["items"].as_array().unwrap().clone()
    }

    /// Starts a web server behind a hostPort, and waits until it answers there.
    fn run_pod(&self, worker: &Worker, host_port: u16) {
        self.create_pod(worker, host_port);
        wait_for("the pod's hostPort", || answers(worker, host_port));
    }

    fn create_pod(&self, worker: &Worker, host_port: u16) {
        self.kube.create(&json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": format!("{}-{host_port}", worker.name)},
            "spec": {
                "nodeName": worker.name,
                "enableServiceLinks": false,
                "containers": [{
                    "name": "main",
                    "image": PAUSE_IMAGE,
                    "command": ["/busybox", "httpd", "-f"],
                    "ports": [{"containerPort": 80, "hostPort": host_port}],
                }],
            },
        }));
    }
}

/// Says what became of the pods, if the test fails.
impl Drop for Cluster {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{:?}", self.kube.kubectl().args(["describe", "pods", "-A"]).run());
            for worker in &self.workers {
                eprintln!("{:?}", worker.try_sh("tail /var/log/pods/kube-system_*/*/*.log"));
            }
        }
    }
}
