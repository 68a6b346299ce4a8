//! The manifest and the image as they are shipped, under a real kubelet on a k3s node.

use std::env::consts::ARCH;
use std::fs;

use cni_shim_lab::Component::{Containerd2, Dist, Multicall, Plugins09, Plugins11, Plugins19};
use cni_shim_lab::containerd::PAUSE_IMAGE;
use cni_shim_lab::k3s::{DEFAULT_DATA_DIR, Release};
use cni_shim_lab::{Containerd, K3s, Kube, Run, Test, files, network, sh, traffic, wait_for};
use serde_json::{Value, json};

use crate::kubelet::{self, is_ready};
use crate::support::{VERSION, shipped};

pub fn tests() -> Vec<Test> {
    let needs = [Dist, Containerd2, Multicall, Plugins09, Plugins11, Plugins19];
    vec![
        Test::new(it_manages_a_node)
            .in_node()
            .needs(needs)
            .needs(Kube::NEEDS)
            .needs(kubelet::NEEDS),
    ]
}

fn it_manages_a_node() {
    let _lan = traffic::lan();
    network::write_flannel_subnet();
    let k3s = K3s::install(DEFAULT_DATA_DIR, &Release::new("old", Plugins11));
    let mut containerd =
        Containerd::start_in(Containerd2, k3s.layout(), &network::flannel_chain("0.4.0"));
    containerd.import(&shipped("image.tar"), &format!("localhost/cni-shim:{VERSION}"));
    let kube = Kube::start();
    let _daemons = (kubelet::start(traffic::NODE), kubelet::start_controllers());
    let cluster = Cluster { kube: &kube, containerd: &containerd, k3s: &k3s };
    let program = k3s.stable_dir().path().join("cni-shim");

    println!("Release 0.1's manifest installs this cni-shim, and its pod becomes Ready");
    let manifest = include_str!("daemonset-0.1.yaml").replace("@VERSION@", VERSION);
    kube.kubectl().args(["apply", "--filename=-"]).run_with(manifest).ok();
    cluster.await_pod("to be Ready", is_ready);
    assert!(files::same_content(&program, shipped(ARCH)));
    assert_eq!(cluster.releases_that_attach("first"), ["old"]);

    println!("A k3s upgrade is followed");
    let new = Release::new("new", Plugins19);
    k3s.upgrade(&new).unwrap();
    // This pod's calls start the sync, but wait only briefly for it.
    assert_eq!(cluster.releases_that_attach("early").len(), 1);
    wait_for("the sync", || sh(format!("{program:?} --version")).contains(&new.hash()[..7]));
    assert_eq!(cluster.releases_that_attach("second"), ["new"]);

    println!("This release's manifest replaces that one, and its pod undoes no rollback");
    sh(format!("{program:?} rollback"));
    kube.kubectl().args(["apply", "--filename"]).arg(shipped("daemonset.yaml")).run().ok();
    cluster.await_pod("to be replaced", |pod| {
        pod["spec"]["initContainers"][1]["args"][0] == "apply" && is_ready(pod)
    });
    assert_eq!(cluster.releases_that_attach("third"), ["old"]);

    println!("An update that the node refuses does not become Ready");
    cluster.install_with(&["install", "/etc/hostname"]);
    cluster.await_pod("to be refused", |pod| {
        let statuses = pod["status"]["initContainerStatuses"].to_string();
        statuses.contains("cni-shim: error: ") && !is_ready(pod)
    });
    assert_eq!(cluster.releases_that_attach("fourth"), ["old"]);

    println!("Nor does one on a node where doctor finds an error, until that is mended");
    let leftover = k3s.layout().conflist.with_file_name("00-leftover.conf");
    files::write(&leftover, r#"{"cniVersion":"0.4.0","name":"gone","type":"gone"}"#);
    cluster.install_with(&["install", "--native"]);
    let pod = cluster.await_pod("to fail its probe", |_| {
        cluster.system(&["describe", "pods"]).contains("error[config-leftover]")
    });
    assert!(!is_ready(&pod));
    fs::remove_file(leftover).unwrap();
    cluster.await_pod("to recover", is_ready);

    println!("That update brought the native bundle, which outlives the DaemonSet");
    cluster.system(&["delete", "daemonset", "cni-shim", "--wait=false"]);
    cluster.system(&["delete", "pods", "--all"]);
    assert!(sh(format!("{program:?} status")).contains(&format!("native@{VERSION}")));
    assert_eq!(cluster.releases_that_attach("fifth"), [""; 0]);
    k3s.assert_only_plugins_ran();
}

struct Cluster<'a> {
    kube: &'a Kube,
    containerd: &'a Containerd,
    k3s: &'a K3s,
}

impl Cluster<'_> {
    /// kubectl, in the DaemonSet's namespace.
    #[track_caller]
    fn system(&self, args: &[&str]) -> String {
        self.kube.kubectl().arg("--namespace=kube-system").args(args).run().ok().stdout
    }

    /// Waits until the DaemonSet's pod is as `wanted`, and returns it.
    #[track_caller]
    fn await_pod(&self, what: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        let mut pod = Value::Null;
        wait_for(&format!("the DaemonSet's pod {what}"), || {
            pod = self.kube.get(&["pods", "--namespace=kube-system"])["items"][0].clone();
            wanted(&pod)
        });
        pod
    }

    fn install_with(&self, args: &[&str]) {
        let pod = json!({"spec": {"initContainers": [{"name": "install", "args": args}]}});
        let patch = json!({"spec": {"template": pod}}).to_string();
        self.system(&["patch", "daemonset", "cni-shim", "--patch", &patch]);
    }

    /// Runs an ordinary pod and pings it. Returns the k3s releases whose plugins set it up.
    #[track_caller]
    fn releases_that_attach(&self, name: &str) -> Vec<String> {
        self.kube.create(&json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name},
            "spec": {
                "nodeName": "node",
                "enableServiceLinks": false,
                "containers": [{"name": "main", "image": PAUSE_IMAGE}],
            },
        }));
        let pod = || self.kube.get(&["pod", name]);
        wait_for(&format!("the pod {name}"), || is_ready(&pod()));
        let address = pod()["status"]["podIP"].as_str().unwrap().to_owned();
        sh(format!("ping -c1 -W30 {address}"));

        let lease = fs::read_to_string(format!("/var/lib/cni/networks/cbr0/{address}")).unwrap();
        let sandbox = lease.lines().next().unwrap();
        assert!(self.containerd.sandboxes().iter().any(|id| id == sandbox));
        self.k3s.served("ADD", sandbox).into_keys().collect()
    }
}

/// Says what became of the pods, if the test fails.
impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{:?}", self.kube.kubectl().args(["describe", "pods", "-A"]).run());
        }
    }
}
