//! `--root` and `idle`, without the minutes that a kubelet takes.

use std::fs;
use std::process::Command;

use cni_shim_lab::Component::{Native, Shim};
use cni_shim_lab::{Run, StableDir, Test, files, sh, wait_for};

use crate::support::{BIN_DIR, portmap};

pub fn tests() -> Vec<Test> {
    vec![
        Test::new(a_pod_installs_from_its_image_into_the_host).in_node().needs([Shim, Native]),
        Test::new(a_pod_applies_a_declaration_from_its_image).in_node().needs([Shim, Native]),
        Test::new(what_is_no_root_is_refused).needs([Shim]),
        Test::new(idle_ends_when_it_is_told_to).in_node().needs([Shim]),
    ]
}

/// The image and the host each have an `/opt` that the other cannot see.
fn a_pod_installs_from_its_image_into_the_host() {
    let (shim, native) = (Shim.path(), Native.path());
    let pod = format!(
        "mkdir /run/host; mount --rbind / /run/host
         mount -t tmpfs image /opt; cp {shim:?} {native:?} /opt
         CNI_SHIM_ROOT=/run/host /opt/cni-shim install --native --conf-dir /etc/cni/net.d
         ls /opt"
    );
    let output = Command::new("unshare").args(["--mount", "sh", "-ec", &pod]).run().ok();
    assert!(output.stdout.ends_with("active\ncni-shim\ncni-shim-plugins\n"), "{output:?}");

    let dir = StableDir::new(BIN_DIR);
    assert!(files::same_content(dir.path().join("cni-shim"), shim));
    assert!(files::same_content(dir.which("bridge"), native));
    let remembered = sh(format!("find {BIN_DIR} -name state -o -name '*.json' | xargs cat"));
    assert!(remembered.contains(r#""/etc/cni/net.d""#), "{remembered}");
    assert!(["/run/host", "/proc", "/opt/cni-shim"].iter().all(|it| !remembered.contains(it)));
}

/// The host has a decoy at each of the image's paths, and both have absolute links.
fn a_pod_applies_a_declaration_from_its_image() {
    files::write_program("/tmp/image/real/portmap", portmap("1.9.1"));
    files::write_program("/opt/real/portmap", portmap("0.0.0"));
    files::write_program("/opt/release/ptp", portmap("1.9.1"));
    sh("ln -s /opt/release /opt/current; cd /opt/release; sha256sum ptp >SUMS");
    let declaration = "plugins:
        - {native: true, only: [loopback]}
        - {source: set.tgz, sha256: SUMS}
        - {source: /opt/linked}
        - {source: sbr}
        - {source: /run/host/opt/current/ptp, sha256: /run/host/opt/current/SUMS}";
    files::write("/tmp/image/plugins.yaml", declaration);
    let (shim, native) = (Shim.path(), Native.path());
    let pod = format!(
        "mkdir /run/host; mount --rbind / /run/host; mount --bind /tmp/image /opt; cd /opt
         cp {shim:?} {native:?} .; mkdir bin linked; ./cni-shim copy-programs bin
         cp real/portmap real/vlan; tar -czf set.tgz -C real vlan; sha256sum set.tgz >SUMS
         ln -s /opt/real/portmap linked; ln -s /opt/real/portmap sbr
         bin/cni-shim --root /run/host apply plugins.yaml"
    );
    Command::new("unshare").args(["--mount", "sh", "-ec", &pod]).run().ok();

    let dir = StableDir::new(BIN_DIR);
    assert!(files::same_content(dir.which("loopback"), native));
    for name in ["portmap", "ptp", "sbr", "vlan"] {
        assert!(files::same_content(dir.which(name), "/tmp/image/real/portmap"), "{name}");
    }
    let bundles = dir.json(["list"])["bundles"].as_array().unwrap().clone();
    let sources = Vec::from_iter(bundles.iter().map(|it| &it["source"]).filter(|it| *it != ""));
    assert_eq!(sources, ["/opt/current/ptp"], "a repair must not look for the image on the host");
}

fn what_is_no_root_is_refused() {
    let empty = tempfile::tempdir().unwrap();
    let mut install = Command::new(Shim.path());
    install.args(["install", "--root"]).arg(empty.path()).run().fails_with("mount the host's /");
    assert_eq!(files::names(empty.path()), [""; 0]);
}

/// As the first process of a PID namespace, which no default action of a signal ends.
fn idle_ends_when_it_is_told_to() {
    let mut unshare = Command::new("unshare");
    let mut pod = unshare.args(["--pid", "--fork"]).arg(Shim.path()).arg("idle").spawn().unwrap();
    let read = |path: String| fs::read_to_string(path).unwrap_or_default();
    let parent = pod.id();
    wait_for("idle to end", || {
        let child = read(format!("/proc/{parent}/task/{parent}/children"));
        // Until it waits, the signal is dropped, so it is sent again.
        if read(format!("/proc/{}/comm", child.trim())) == "cni-shim\n" {
            Command::new("kill").arg(child.trim()).run();
        }
        pod.try_wait().unwrap().is_some()
    });
    assert!(pod.wait().unwrap().success());
}
