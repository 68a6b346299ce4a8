//! Real containerd on a node, driven through CRI as kubelet drives it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::Value;

use crate::{Component, Daemon, Run, files, node};
use grpc::Message;
pub use image::{PAUSE_IMAGE, image_of};
pub use pod::{Pod, PodSpec};

mod grpc;
mod image;
mod pod;

pub const SOCKET: &str = "/run/containerd/containerd.sock";
const RUNC: &str = "/run/node/runc-without-cgroups";

/// Where containerd's configuration and its network configuration are written, and its CNI bin dir.
#[derive(Clone, Debug)]
pub struct Layout {
    pub config: PathBuf,
    pub conflist: PathBuf,
    pub bin_dir: PathBuf,
}

impl Layout {
    /// The usual places under `/etc`.
    pub fn with_bin_dir(bin_dir: impl Into<PathBuf>) -> Self {
        Self {
            config: "/etc/containerd/config.toml".into(),
            conflist: "/etc/cni/net.d/10-lab.conflist".into(),
            bin_dir: bin_dir.into(),
        }
    }
}

/// Dropping it kills the daemon only. Pods live on, and the next one started finds them.
pub struct Containerd {
    pub layout: Layout,
    pub daemon: Daemon,
    release: PathBuf,
}

impl Containerd {
    /// Starts `Containerd16` or `Containerd2` with the network configuration list `network`.
    pub fn start(release: Component, bin_dir: impl Into<PathBuf>, network: &Value) -> Self {
        Self::start_in(release, Layout::with_bin_dir(bin_dir), network)
    }

    pub fn start_in(release: Component, layout: Layout, network: &Value) -> Self {
        node::assert_inside();
        files::write_program(RUNC, include_str!("runc.sh"));
        files::write(&layout.config, configuration(release, &layout));
        files::write(&layout.conflist, network.to_string());
        let release = release.path();
        let mut daemon = Daemon::start(
            Command::new(release.join("containerd"))
                .arg("--config")
                .arg(&layout.config)
                .env("PATH", format!("{}:{}", release.display(), env::var("PATH").unwrap())),
        );
        daemon.wait_until(|| has_loaded(network));

        let mut containerd = Self { layout, daemon, release };
        containerd.import(image::pause().path(), PAUSE_IMAGE);
        containerd
    }

    /// Loads an image archive, and waits until CRI knows the image `name`.
    pub fn import(&mut self, archive: &Path, name: &str) {
        self.ctr().args(["images", "import"]).arg(archive).run().ok();
        let request = Message::default().nest(1, Message::default().text(1, name));
        self.daemon.wait_until(|| {
            let status = grpc::call(SOCKET, "ImageService/ImageStatus", request.clone());
            status.is_ok_and(|status| !status.all(1).is_empty())
        });
    }

    /// `ctr`, in CRI's namespace.
    pub fn ctr(&self) -> Command {
        let mut command = Command::new(self.release.join("ctr"));
        command.args(["--address", SOCKET, "--namespace", "k8s.io"]);
        command
    }

    /// Replaces the network configuration list, and waits until containerd uses it.
    pub fn set_network(&mut self, network: &Value) {
        let staged = self.layout.conflist.with_extension("new");
        files::write(&staged, network.to_string());
        fs::rename(staged, &self.layout.conflist).unwrap();
        self.daemon.wait_until(|| has_loaded(network));
    }

    #[track_caller]
    pub fn run(&self, spec: &PodSpec) -> Pod {
        self.try_run(spec).expect("the pod starts")
    }

    /// The error is what the pod's events would show.
    pub fn try_run(&self, spec: &PodSpec) -> Result<Pod, String> {
        self.status(&runtime("RunPodSandbox", spec.request())?.get(1).into_text())
    }

    pub fn status(&self, id: &str) -> Result<Pod, String> {
        runtime("PodSandboxStatus", sandbox(id).number(2, 1))
            .map(|status| Pod::from_status(&status))
    }

    pub fn stop(&self, id: &str) -> Result<(), String> {
        runtime("StopPodSandbox", sandbox(id)).map(drop)
    }

    pub fn remove(&self, id: &str) -> Result<(), String> {
        runtime("RemovePodSandbox", sandbox(id)).map(drop)
    }

    /// Stops and removes a pod.
    #[track_caller]
    pub fn delete(&self, pod: &Pod) {
        self.stop(&pod.id).expect("the pod stops");
        self.remove(&pod.id).expect("the pod is removed");
    }

    /// The IDs of all sandboxes, also those that failed to start and could not be cleaned up.
    pub fn sandboxes(&self) -> Vec<String> {
        let list = runtime("ListPodSandbox", Message::default()).unwrap();
        list.all(1).iter().map(|sandbox| sandbox.get(1).into_text()).collect()
    }
}

fn runtime(method: &str, request: Message) -> Result<Message, String> {
    grpc::call(SOCKET, &format!("RuntimeService/{method}"), request)
}

fn sandbox(id: &str) -> Message {
    Message::default().text(1, id)
}

fn has_loaded(network: &Value) -> bool {
    let status = runtime("Status", Message::default().number(1, 1)).unwrap_or_default();
    let loaded: Value = status.lookup(2, "cniconfig").parse().unwrap_or_default();
    // The first network is containerd's own loopback. A lone plugin is loaded as a list of one.
    let list = &loaded["Networks"][1]["Config"];
    let sources = [&list["Source"], &list["Plugins"][0]["Source"]];
    sources
        .iter()
        .filter_map(|source| source.as_str()?.parse::<Value>().ok())
        .any(|source| source == *network)
}

fn configuration(release: Component, layout: &Layout) -> String {
    let (head, cri) = match release {
        Component::Containerd16 => {
            let cri = r#"plugins."io.containerd.grpc.v1.cri""#;
            (format!("version = 2\n[{cri}]\nsandbox_image = {PAUSE_IMAGE:?}"), cri)
        }
        Component::Containerd2 => {
            let images = r#"plugins."io.containerd.cri.v1.images".pinned_images"#;
            let cri = r#"plugins."io.containerd.cri.v1.runtime""#;
            (format!("version = 3\n[{images}]\nsandbox = {PAUSE_IMAGE:?}\n[{cri}]"), cri)
        }
        other => panic!("{other} is not containerd"),
    };
    let (bin_dir, conf_dir) = (&layout.bin_dir, layout.conflist.parent().unwrap());
    format!(
        r#"{head}
restrict_oom_score_adj = true
disable_apparmor = true
[{cri}.cni]
bin_dir = {bin_dir:?}
conf_dir = {conf_dir:?}
[{cri}.containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = {RUNC:?} }}
"#
    )
}
