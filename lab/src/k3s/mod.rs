//! A model of k3s's data directory, and of the steps by which k3s upgrades it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use sha2::{Digest, Sha256};

use crate::containerd::Layout;
use crate::{Component, StableDir, files, node, sh};

pub const DEFAULT_DATA_DIR: &str = "/var/lib/rancher/k3s";
pub const BUNDLED: [&str; 7] =
    ["bandwidth", "bridge", "firewall", "flannel", "host-local", "loopback", "portmap"];

/// A sample of the userland in `bin`, as programs and the links to them.
const USERLAND: [(&str, &[&str]); 4] = [
    ("busybox", &["sh", "reboot", "poweroff"]),
    ("containerd-shim-runc-v2", &[]),
    ("k3s", &["containerd", "ctr", "kubectl"]),
    ("runc", &[]),
];

/// What one k3s release carries.
#[derive(Clone, Debug)]
pub struct Release {
    name: String,
    plugins: BTreeMap<String, PathBuf>,
}

impl Release {
    /// The [`BUNDLED`] names from a set of Go plugins, with the flannel of `Plugins09`.
    pub fn new(name: &str, set: Component) -> Self {
        let plugins = BUNDLED.map(|plugin| (plugin.to_owned(), set.path().join(plugin))).into();
        Self { name: name.to_owned(), plugins }
            .with("flannel", Component::Plugins09.path().join("flannel"))
    }

    /// A release with no plugins yet.
    pub fn empty(name: &str) -> Self {
        Self { name: name.to_owned(), plugins: BTreeMap::new() }
    }

    /// Adds a name, or serves it with another program.
    pub fn with(mut self, plugin: &str, program: PathBuf) -> Self {
        self.plugins.insert(plugin.to_owned(), program);
        self
    }

    /// The name of its directory under `data`.
    pub fn hash(&self) -> String {
        format!("{:x}", Sha256::digest(&self.name))
    }
}

/// The order of an upgrade's steps. Both are in the field.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    /// `current` moves, and dangles until the release is in place. Then `data/cni` is relinked.
    CurrentFirst,
    /// Since October 2024: the release is put in place, `data/cni` is relinked, and `current` moves.
    LinksFirst,
}

/// Needs [`Component::Multicall`].
#[derive(Clone, Debug)]
pub struct K3s {
    data_dir: PathBuf,
    /// How long each name stays absent while it is relinked. Races are easier to hit with more.
    pub relink_gap: Duration,
    pub order: Order,
}

impl K3s {
    /// A node on which k3s has started once.
    pub fn install(data_dir: impl Into<PathBuf>, release: &Release) -> Self {
        let k3s = Self::at(data_dir.into());
        k3s.upgrade(release).unwrap();
        k3s
    }

    /// A node in k3s's container image, as k3d runs it. The release is in `/bin`, and `data/cni`
    /// is on a volume.
    pub fn in_image(release: &Release) -> Self {
        node::assert_inside();
        sh("mkdir /run/node/bin /run/node/bin-work
            mount -t overlay -o lowerdir=/bin,upperdir=/run/node/bin,workdir=/run/node/bin-work node /bin");
        let k3s = Self::at(DEFAULT_DATA_DIR.into());
        k3s.replace_image(release);
        k3s.relink(release, Path::new("/bin/cni")).unwrap();
        k3s
    }

    /// Starts the container again from another image. Nothing on the volume changes.
    pub fn replace_image(&self, release: &Release) {
        let unpacked = Path::new("/run/node/images").join(release.hash());
        if !unpacked.exists() {
            self.unpack(release, &unpacked).unwrap();
        }
        let names = Vec::from_iter(release.plugins.keys().map(String::as_str)).join(" ");
        sh(format!("cd {unpacked:?}; cp -a --remove-destination cni k3s {names} /bin/"));
    }

    fn at(data_dir: PathBuf) -> Self {
        Self { data_dir, relink_gap: Duration::ZERO, order: Order::LinksFirst }
    }

    /// `<data-dir>/data`.
    pub fn data(&self) -> PathBuf {
        self.data_dir.join("data")
    }

    pub fn bin(&self, release: &Release) -> PathBuf {
        self.data().join(release.hash()).join("bin")
    }

    pub fn stable_dir(&self) -> StableDir {
        StableDir::new(self.data().join("cni"))
    }

    /// Where k3s writes containerd's configuration and flannel's.
    pub fn layout(&self) -> Layout {
        Layout {
            config: self.data_dir.join("agent/etc/containerd/config.toml"),
            conflist: self.data_dir.join("agent/etc/cni/net.d/10-flannel.conflist"),
            bin_dir: self.data().join("cni"),
        }
    }

    /// What any k3s subcommand does first. An error here is fatal to k3s.
    pub fn upgrade(&self, release: &Release) -> io::Result<()> {
        let data = self.data();
        let (dir, current) = (data.join(release.hash()), data.join("current"));
        fs::create_dir_all(&data)?;
        let lock = File::options().append(true).create(true).open(data.join(".lock"))?;
        lock.lock()?;
        if dir.exists() {
            return Ok(());
        }

        let unpacked = data.join(format!("{}-tmp", release.hash()));
        self.unpack(release, &unpacked.join("bin"))?;
        let move_current = || {
            if current.is_symlink() {
                fs::rename(&current, data.join("previous"))?;
            }
            symlink(&dir, &current)
        };
        if self.order == Order::CurrentFirst {
            move_current()?;
        }
        fs::rename(unpacked, &dir)?;
        self.relink(release, &dir.join("bin/cni"))?;
        if self.order == Order::LinksFirst {
            move_current()?;
        }
        Ok(())
    }

    fn relink(&self, release: &Release, multicall: &Path) -> io::Result<()> {
        let stable = self.data().join("cni");
        fs::create_dir_all(&stable)?;
        let _ = fs::remove_file(stable.join("cni"));
        symlink(multicall, stable.join("cni"))?;
        for link in release.plugins.keys().map(|name| stable.join(name)) {
            match link.symlink_metadata() {
                Ok(existing) if existing.is_symlink() => drop(fs::remove_file(&link)),
                Ok(_) => continue,
                Err(_) => {}
            }
            thread::sleep(self.relink_gap);
            symlink(multicall, link)?;
        }
        Ok(())
    }

    fn unpack(&self, release: &Release, bin: &Path) -> io::Result<()> {
        let mut multicall = fs::read(Component::Multicall.path())?;
        multicall.extend(format!("\0{}\n{}\n", release.name, self.calls_log().display()).bytes());
        fs::create_dir_all(bin)?;
        for (name, program) in &release.plugins {
            multicall.extend(format!("{name} {}\n", program.display()).bytes());
            symlink("cni", bin.join(name))?;
        }
        files::write_program(bin.join("cni"), multicall);

        let alarm = format!("#!/bin/sh\necho \"$0\" >>{:?}\n", self.userland_log());
        for (program, links) in USERLAND {
            files::write_program(bin.join(program), &alarm);
            links.iter().try_for_each(|link| symlink(program, bin.join(link)))?;
        }
        Ok(())
    }

    /// The releases that have served `verb` for a container, each with the plugins that it ran.
    pub fn served(&self, verb: &str, container_id: &str) -> BTreeMap<String, BTreeSet<String>> {
        let mut served: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for line in fs::read_to_string(self.calls_log()).unwrap_or_default().lines() {
            let call = line.strip_suffix(&format!(" {verb} {container_id}"));
            if let Some((release, plugin)) = call.and_then(|call| call.split_once(' ')) {
                served.entry(release.to_owned()).or_default().insert(plugin.to_owned());
            }
        }
        served
    }

    /// How often any release has served `verb` as `plugin`.
    pub fn times_served(&self, plugin: &str, verb: &str) -> usize {
        let log = fs::read_to_string(self.calls_log()).unwrap_or_default();
        log.matches(&format!(" {plugin} {verb} ")).count()
    }

    #[track_caller]
    pub fn assert_only_plugins_ran(&self) {
        let ran = fs::read_to_string(self.userland_log()).unwrap_or_default();
        assert_eq!(ran, "", "programs of k3s's userland were run");
    }

    fn calls_log(&self) -> PathBuf {
        self.data_dir.join("lab-calls.log")
    }

    fn userland_log(&self) -> PathBuf {
        self.data_dir.join("lab-userland.log")
    }
}
