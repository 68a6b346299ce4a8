//! A k3s node after a bare `install`, on which pods that fail are tried again.

use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fmt, thread};

use cni_shim_lab::Component::{self, Containerd2, Plugins19};
use cni_shim_lab::containerd::PAUSE_IMAGE;
use cni_shim_lab::k3s::{DEFAULT_DATA_DIR, Release};
use cni_shim_lab::{Containerd, Daemon, K3s, Kube, Netns, Pod, PodSpec, Run, StableDir, Test};
use cni_shim_lab::{files, network, sh, traffic, wait_for};
use serde_json::{Value, json};

use crate::kubelet;

/// A shell condition. The trial's pods are in another namespace.
pub const REAL_POD: &str = "echo $CNI_ARGS | grep -q K8S_POD_NAMESPACE=default";

/// Who asks containerd for pods. kubelet waits about ten seconds between two attempts.
#[derive(Clone, Copy, PartialEq)]
pub enum Driver {
    Direct,
    Kubelet,
}

impl fmt::Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Kubelet { "kubelet" } else { "direct" })
    }
}

/// The test with each driver.
pub fn driven(test: impl Fn(Driver) + Copy + Send + Sync + 'static) -> [Test; 2] {
    let under_kubelet = Test::case(test, Driver::Kubelet).needs([Component::Program("kubelet")]);
    [Test::case(test, Driver::Direct), under_kubelet.needs(Kube::NEEDS)]
}

pub struct Site {
    pub k3s: K3s,
    pub dir: StableDir,
    cluster: Option<(Daemon, Kube, Netns)>,
    pub containerd: Containerd,
}

impl Site {
    /// One pod has started, so the builds are proven.
    pub fn start(network: &Value) -> Self {
        let k3s = K3s::install(DEFAULT_DATA_DIR, &Release::new("first", Plugins19));
        let containerd = Containerd::start_in(Containerd2, k3s.layout(), network);
        let site = Self { dir: k3s.stable_dir(), k3s, containerd, cluster: None };
        site.dir.run(["install"]);
        site.run("first");
        wait_for("the proof", || plugin(&site.dir, "bridge")["standing"] == "proven");
        site
    }

    pub fn with_bridge() -> Self {
        Self::start(&network::bridge_chain("1.0.0"))
    }

    pub fn driven_by(driver: Driver) -> Self {
        let site = Self::with_bridge();
        let cluster = (driver == Driver::Kubelet).then(|| {
            let (lan, kube) = (traffic::lan(), Kube::start());
            (kubelet::start(traffic::NODE), kube, lan)
        });
        let site = Self { cluster, ..site };
        site.attempts("second");
        site
    }

    /// Waits for the pod to run, and returns how many attempts that took.
    #[track_caller]
    pub fn attempts(&self, name: &str) -> usize {
        let Some((_, kube, _)) = &self.cluster else { return self.run(name).1 };
        create(kube, name);
        wait_for(name, || kube.get(&["pod", name])["status"]["podIP"].is_string());
        self.kubelets_errors(name).len() + 1
    }

    fn kubelets_errors(&self, name: &str) -> Vec<String> {
        let (log, pod) = (self.cluster.as_ref().unwrap().0.log(), format!("\"default/{name}\""));
        let lines = log.lines().filter(|it| it.contains("] \"Failed to create sandbox for pod\""));
        lines.filter(|line| line.contains(&pod)).map(String::from).collect()
    }

    /// The pod, and how many attempts it took. It fails the test if that is more than three.
    #[track_caller]
    pub fn run(&self, name: &str) -> (Pod, usize) {
        run(&self.containerd, &PodSpec::new(name))
    }

    /// The error of the pod's next attempt.
    #[track_caller]
    pub fn fail(&self, name: &str) -> String {
        let Some((_, kube, _)) = &self.cluster else {
            return self.containerd.try_run(&PodSpec::new(name)).unwrap_err();
        };
        let known = self.kubelets_errors(name).len();
        create(kube, name);
        wait_for("a failure", || self.kubelets_errors(name).len() > known);
        self.kubelets_errors(name).remove(known)
    }

    /// Upgrades k3s to a release with this bridge, and has that followed.
    pub fn upgrade_k3s(&self, bridge: PathBuf) -> Release {
        let release = Release::new("second", Plugins19).with("bridge", bridge);
        self.k3s.upgrade(&release).unwrap();
        self.dir.run(["heal"]);
        assert!(self.serves(&release));
        release
    }

    pub fn serves(&self, release: &Release) -> bool {
        files::same_content(self.dir.which("bridge"), self.k3s.bin(release).join("cni"))
    }
}

/// Makes the pod, unless it is there.
fn create(kube: &Kube, name: &str) {
    let container = json!({"name": "main", "image": PAUSE_IMAGE, "imagePullPolicy": "Never"});
    let spec = json!({"nodeName": "node", "enableServiceLinks": false, "containers": [container]});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
    kube.kubectl().args(["apply", "--filename=-"]).run_with(pod.to_string()).ok();
}

#[track_caller]
pub fn run(containerd: &Containerd, spec: &PodSpec) -> (Pod, usize) {
    let mut errors = Vec::new();
    for attempt in 1..=3 {
        match containerd.try_run(spec) {
            Ok(pod) => return (pod, attempt),
            Err(error) => errors.push(error),
        }
    }
    panic!("three attempts have failed: {errors:#?}");
}

/// A script that fails an ADD with `words` if the shell `condition` holds, and otherwise is `real`.
pub fn faulty(real: &Path, label: &str, condition: &str, words: &str) -> PathBuf {
    let path = Path::new("/var/lib/builds").join(label).join(real.file_name().unwrap());
    let script = format!(
        "#!/bin/sh\nif [ \"$CNI_COMMAND\" = ADD ] && {condition}; then\n\
         echo \"{{\\\"code\\\": 999, \\\"msg\\\": \\\"{words}\\\"}}\"; exit 1\nfi\nexec {real:?}\n"
    );
    files::write_program(&path, script);
    path
}

pub fn faulty_bridge(condition: &str, words: &str) -> PathBuf {
    let condition = format!("{REAL_POD} && {condition}");
    faulty(&Plugins19.path().join("bridge"), "faulty", &condition, words)
}

/// What `status` says of one plugin.
pub fn plugin(dir: &StableDir, name: &str) -> Value {
    let status = dir.json(["status"]);
    status["plugins"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap().clone()
}

/// doctor's finding with this ID as one line, which begins with its severity.
pub fn finding(dir: &StableDir, id: &str) -> Option<String> {
    let report = dir.try_run(["doctor", "--json"]).json();
    let found = report["findings"].as_array().unwrap().iter().find(|it| it["id"] == id)?;
    Some(["severity", "cause", "remedy"].map(|key| found[key].as_str().unwrap()).join(" | "))
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "no {part:?} in: {text}"));
}

/// Gives the node a syslog of its own. The closure returns all that it has got.
pub fn syslog() -> impl Fn() -> String {
    sh("mkdir /run/dev; mount -n --rbind /dev /run/dev; mount -n --make-rprivate /run/dev
        mount -n -t tmpfs dev /dev; ln -s /run/dev/* /dev; rm -f /dev/log /dev/null /dev/shm
        touch /dev/null; mount -n --bind /run/dev/null /dev/null; mkdir /dev/shm");
    let (socket, log) = (UnixDatagram::bind("/dev/log").unwrap(), Arc::<Mutex<String>>::default());
    let (written, mut buffer) = (Arc::clone(&log), [0; 4096]);
    thread::spawn(move || {
        while let Ok(length) = socket.recv(&mut buffer) {
            *written.lock().unwrap() +=
                &format!("{}\n", String::from_utf8_lossy(&buffer[..length]));
        }
    });
    move || log.lock().unwrap().clone()
}
