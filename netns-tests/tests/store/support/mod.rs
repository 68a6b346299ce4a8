//! A stable directory with recording plugins, in a temporary directory of its own.

pub mod records;
pub mod strace;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, io};

use cni_shim_lab::k3s::Release;
use cni_shim_lab::{Attachment, K3s, Output, Run, StableDir, files, node};
use nix::sys::statvfs::{FsFlags, statvfs};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const REQUEST: &str = r#"{"cniVersion":"1.0.0","name":"net"}"#;
/// The plugins of a bundle or a k3s release, where a test does not care.
pub const NAMES: [&str; 2] = ["bridge", "portmap"];

pub struct Scene {
    root: TempDir,
    dir: StableDir,
    k3s: Option<K3s>,
}

impl Deref for Scene {
    type Target = StableDir;

    fn deref(&self) -> &StableDir {
        &self.dir
    }
}

impl Scene {
    /// An empty directory that is not managed.
    pub fn new() -> Self {
        let root = tempfile::Builder::new().prefix("faults-").tempdir_in(scratch()).unwrap();
        let dir = StableDir::new(root.path().join("node/bin"));
        fs::create_dir_all(dir.path()).unwrap();
        for name in ["netns", "net.d"] {
            fs::create_dir(root.path().join(name)).unwrap();
        }
        Self { root, dir, k3s: None }
    }

    /// A directory in which each of `bundles` was installed in turn.
    pub fn with(bundles: &[&str]) -> Self {
        let scene = Self::new();
        bundles.iter().for_each(|bundle| scene.put(bundle, &NAMES));
        scene
    }

    /// A k3s that runs the release `a`, and is not yet taken over.
    pub fn bare_k3s() -> Self {
        let scene = Self::new();
        let k3s = K3s::install(scene.at("node/k3s"), &scene.release("a", &NAMES));
        Self { dir: k3s.stable_dir(), k3s: Some(k3s), ..scene }
    }

    pub fn with_k3s() -> Self {
        let scene = Self::bare_k3s();
        scene.run(["install"]);
        scene
    }

    /// The same scene, with another stable directory.
    pub fn moved_to(self, dir: StableDir) -> Self {
        Self { dir, ..self }
    }

    pub fn k3s(&self) -> &K3s {
        self.k3s.as_ref().expect("the scene has a k3s")
    }

    /// A release whose plugins have the label `k3s@NAME`.
    pub fn release(&self, name: &str, plugins: &[&str]) -> Release {
        let program = self.program(&format!("k3s@{name}"));
        plugins.iter().fold(Release::empty(name), |it, plugin| it.with(plugin, program.clone()))
    }

    /// Upgrades k3s, and nothing else.
    pub fn upgrade_k3s(&self, name: &str) -> Release {
        let release = self.release(name, &NAMES);
        self.k3s().upgrade(&release).unwrap();
        release
    }

    /// A path in the scene. All that cni-shim may change is under `node`.
    pub fn at(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.path().join(path)
    }

    pub fn top(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    pub fn store(&self, path: &str) -> PathBuf {
        self.top(".cni-shim").join(path)
    }

    /// A recording plugin outside the stable directory.
    pub fn program(&self, label: &str) -> PathBuf {
        let path = self.at("programs").join(label);
        if !path.exists() {
            write_plugin(&path, label);
        }
        path
    }

    /// A directory of plugins that have `bundle` for their label, each a build of its own.
    pub fn source(&self, bundle: &str, names: &[&str]) -> PathBuf {
        let dir = self.at("sources").join(bundle);
        for name in names.iter().filter(|name| !dir.join(name).exists()) {
            files::write_program(dir.join(name), plugin(bundle, &["1.0.0"], name));
        }
        dir
    }

    #[track_caller]
    pub fn put(&self, bundle: &str, names: &[&str]) {
        self.install(self.source(bundle, names), bundle);
    }

    #[track_caller]
    pub fn install_later(&self, bundle: &str, names: &[&str]) {
        let mut install = self.command(["install", "--no-activate", "--as", bundle]);
        install.arg(self.source(bundle, names)).run().ok();
    }

    /// The attachment of a pod `default/ID` whose netns exists.
    pub fn pod(&self, id: &str) -> Attachment {
        let netns = self.at("netns").join(id);
        File::create(&netns).unwrap();
        let args = format!("K8S_POD_NAMESPACE=default;K8S_POD_NAME=pod-{id}");
        Attachment { args, ..Attachment::new(id, netns.to_str().unwrap()) }
    }

    pub fn call(&self, verb: &str, plugin: &str, pod: &Attachment) -> Output {
        self.caller().command(plugin, verb, pod).run_with(REQUEST)
    }

    /// The label of the build that served a call, which must succeed.
    #[track_caller]
    pub fn served(&self, verb: &str, plugin: &str, pod: &Attachment) -> String {
        label(self.call(verb, plugin, pod))
    }

    /// The label of the build that serves `plugin`, asked so that nothing is recorded or followed.
    pub fn serving(&self, plugin: &str) -> Option<String> {
        Some(self.call("CHECK", plugin, &Attachment::default())).filter(Output::success).map(label)
    }

    #[track_caller]
    pub fn assert_serving(&self, plugins: &[&str], label: &str) {
        for plugin in plugins {
            assert_eq!(self.serving(plugin).as_deref(), Some(label), "{plugin}");
        }
    }

    /// A new pod, set up by `bridge`.
    #[track_caller]
    pub fn attach(&self, id: &str) -> Attachment {
        let pod = self.pod(id);
        self.served("ADD", "bridge", &pod);
        pod
    }

    /// Starts an ADD, and returns once its build runs. That goes on when its input is closed.
    pub fn begin_add(&self, plugin: &str, delegates: &str, pod: &Attachment) -> (Child, String) {
        let mut command = self.caller().command(plugin, "ADD", pod);
        command.env("DELEGATES", delegates).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let label = read_line(child.stdout.as_mut().unwrap());
        (child, label)
    }

    /// Starts a pod that leaves no record, and waits for any `heal` that this starts. Returns the
    /// label of its `bridge`.
    #[track_caller]
    pub fn pass_a_pod(&self) -> String {
        let label = self.served("ADD", "bridge", &self.pod("passing"));
        let _ = fs::remove_file(self.store("attachments/passing"));
        self.wait_for_heal();
        label
    }

    /// Asserts that the next pod has k3s followed, to the plugins that have `label`.
    #[track_caller]
    pub fn assert_follows(&self, label: &str) {
        self.pass_a_pod();
        self.assert_serving(&["bridge"], label);
    }

    pub fn generations(&self) -> Vec<u64> {
        let names = files::names(self.store("generations"));
        let mut numbers: Vec<_> = names.iter().map(|name| name.parse().unwrap()).collect();
        numbers.sort();
        numbers
    }

    /// What `status` says of one plugin, or of one foreign file.
    pub fn status_of(&self, list: &str, name: &str) -> Value {
        let status = self.json(["status"]);
        let mut items = status[list].as_array().unwrap().iter();
        items.find(|item| item["name"] == name).cloned().unwrap_or_default()
    }

    /// The mode of everything in the stable directory, with the kind of file in it.
    pub fn tree(&self) -> BTreeMap<PathBuf, u32> {
        let paths = walk(self.path()).into_iter();
        paths
            .map(|(path, it)| (path.strip_prefix(self.path()).unwrap().into(), it.mode()))
            .collect()
    }
}

/// The content of a recording plugin. `salt` tells builds with one label apart.
pub fn plugin(label: &str, versions: &[&str], salt: &str) -> Vec<u8> {
    let program = fs::read(env!("CARGO_BIN_EXE_recording-plugin")).unwrap();
    [program, format!("\0{label}\n{}\n{salt}", json!(versions)).into()].concat()
}

/// Puts a recording plugin in place of whatever is at `path`.
pub fn write_plugin(path: impl AsRef<Path>, label: &str) {
    files::write_program(path, plugin(label, &["1.0.0"], ""));
}

#[track_caller]
pub fn label(output: Output) -> String {
    output.ok().stdout.trim_end().into()
}

/// Runs a script that must succeed, with `paths` as `$1` and so on.
///
/// Programs are changed this way, since a `fork` in another thread would inherit an open file.
#[track_caller]
pub fn shell(script: &str, paths: &[&Path]) {
    Command::new("sh").args(["-ec", script, "sh"]).args(paths).run().ok();
}

pub fn truncate(path: impl AsRef<Path>) {
    shell(r#"truncate -s 1000 "$1""#, &[path.as_ref()]);
}

/// Reads a line, and not a byte more.
pub fn read_line(stream: &mut impl io::Read) -> String {
    let (mut line, mut byte) = (String::new(), [0]);
    while stream.read(&mut byte).unwrap() == 1 && byte != *b"\n" {
        line.push(byte[0].into());
    }
    line
}

pub fn walk(dir: &Path) -> Vec<(PathBuf, fs::Metadata)> {
    let mut found = Vec::new();
    for path in files::names(dir).iter().map(|name| dir.join(name)) {
        let metadata = path.symlink_metadata().unwrap();
        if metadata.is_dir() {
            found.extend(walk(&path));
        }
        found.push((path, metadata));
    }
    found
}

/// A tmpfs where there is a fit one, since the suite makes very many fsyncs.
fn scratch() -> PathBuf {
    let is_fit = statvfs("/dev/shm").is_ok_and(|disk| {
        let room = disk.blocks_available() as f64 * disk.fragment_size() as f64;
        room > 2e9 && !disk.flags().contains(FsFlags::ST_NOEXEC)
    });
    let dir = if is_fit && !node::is_inside() { "/dev/shm".into() } else { env::temp_dir() };
    dir.canonicalize().unwrap()
}
