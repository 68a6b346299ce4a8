//! `cni-shim install`, with no arguments, on each kind of node.

use std::fs;
use std::path::Path;
use std::process::Command;

use cni_shim_lab::Component::{self, Containerd2, Containerd16, Plugins11, Plugins19, Shim};
use cni_shim_lab::containerd::Layout;
use cni_shim_lab::k3s::{BUNDLED, DEFAULT_DATA_DIR, Release};
use cni_shim_lab::{Containerd, K3s, Output, PodSpec, Run, StableDir, Test};
use cni_shim_lab::{assert_nothing_left, files, network};

use crate::support::{assert_reachable, copy_plugins, k3s_network, on_node, with_no_gap};

pub fn tests() -> Vec<Test> {
    let tests = [
        Test::new(k3s_is_taken_over_under_a_live_pod).needs([Containerd2]),
        Test::case(a_custom_data_dir_is_found, "config.yaml"),
        Test::case(a_custom_data_dir_is_found, "config.yaml.d/50-disk.yaml"),
        Test::new(stranded_add_ons_are_rescued),
        Test::new(k3s_on_the_hashed_path_is_told_what_to_change).needs([Containerd2]),
        Test::new(k3s_without_flannel_is_told_which_directory_counts),
        Test::case(containerds_bin_dir_is_taken_over, Containerd16).needs([Containerd16]),
        Test::case(containerds_bin_dir_is_taken_over, Containerd2).needs([Containerd2]),
        Test::case(a_configured_bin_dir_is_taken_over, "rke2"),
        Test::case(a_configured_bin_dir_is_taken_over, "k0s"),
        Test::case(a_configured_bin_dir_is_taken_over, "cri-o"),
        Test::new(with_no_runtime_the_usual_directory_is_taken_over),
    ];
    tests.map(on_node).into()
}

fn bare_install() -> Output {
    Command::new(Shim.path()).arg("install").run().ok()
}

/// Asserts that a bare `install` chooses `dir`, says so and keeps `plugins` as they were, with no gap.
#[track_caller]
fn assert_takes_over(dir: &StableDir, plugins: &[&str]) {
    let originals: Vec<_> =
        plugins.iter().map(|name| fs::read(dir.path().join(name)).unwrap()).collect();

    with_no_gap(dir, &["bridge", "host-local"], || {
        let output = bare_install();
        assert!(output.says(dir.path().to_str().unwrap()), "{output:?}");
    });

    for (plugin, original) in plugins.iter().zip(originals) {
        assert!(!dir.path().join(plugin).is_symlink(), "{plugin}");
        assert!(fs::read(dir.which(plugin)).unwrap() == original, "{plugin}");
    }
    let again = Command::new(Shim.path()).args(["install", "--json"]).run().ok();
    assert_eq!(again.json()["changed"], false);
}

fn k3s_is_taken_over_under_a_live_pod() {
    let release = Release::new("first", Plugins19);
    let k3s = K3s::install(DEFAULT_DATA_DIR, &release);
    let dir = k3s.stable_dir();
    let containerd = Containerd::start_in(Containerd2, k3s.layout(), &k3s_network());
    let pod = containerd.run(&PodSpec::new("old"));

    assert_takes_over(&dir, &BUNDLED);

    assert!(dir.run(["status"]).says(&format!("k3s@{}", &release.hash()[..7])));
    assert_eq!(fs::read_link(dir.path().join("cni")).unwrap(), k3s.bin(&release).join("cni"));
    let mut others = files::names(dir.path());
    others.retain(|name| !BUNDLED.contains(&name.as_str()));
    assert_eq!(others, [".cni-shim", "cni", "cni-shim"]);
    assert_reachable(&pod);
    containerd.delete(&pod);
    assert_nothing_left();
    k3s.assert_only_plugins_ran();
}

fn a_custom_data_dir_is_found(file: &str) {
    files::write(Path::new("/etc/rancher/k3s").join(file), "data-dir: /opt/big disk/k3s\n");
    let k3s = K3s::install("/opt/big disk/k3s", &Release::new("first", Plugins19));

    assert_takes_over(&k3s.stable_dir(), &BUNDLED);
}

fn stranded_add_ons_are_rescued() {
    let k3s = K3s::install(DEFAULT_DATA_DIR, &Release::new("old", Plugins11));
    k3s.upgrade(&Release::new("new", Plugins19)).unwrap();
    let stranded = [("previous", "macvlan"), ("current", "tuning")];
    for (link, plugin) in stranded {
        files::copy_program(
            Plugins19.path().join(plugin),
            k3s.data().join(link).join("bin").join(plugin),
        );
    }

    let output = bare_install();

    for (_, plugin) in stranded {
        assert!(output.says(plugin), "{output:?}");
        assert!(files::same_content(k3s.stable_dir().which(plugin), Plugins19.path().join(plugin)));
    }
    k3s.assert_only_plugins_ran();
}

fn k3s_on_the_hashed_path_is_told_what_to_change() {
    let release = Release::new("old", Plugins11);
    let k3s = K3s::install(DEFAULT_DATA_DIR, &release);
    fs::remove_dir_all(k3s.stable_dir().path()).unwrap();
    let layout = Layout { bin_dir: k3s.bin(&release), ..k3s.layout() };
    let _containerd = Containerd::start_in(Containerd2, layout, &k3s_network());

    let output = bare_install();

    assert!(
        output.says(k3s.bin(&release).to_str().unwrap()) && output.says("bin_dir"),
        "{output:?}"
    );
    assert!(files::same_content(k3s.stable_dir().which("bridge"), k3s.bin(&release).join("cni")));
}

fn k3s_without_flannel_is_told_which_directory_counts() {
    let k3s = K3s::install(DEFAULT_DATA_DIR, &Release::new("first", Plugins19));
    files::write("/etc/rancher/k3s/config.yaml", "flannel-backend: none\n");
    files::write(k3s.layout().config, "version = 3\n");
    copy_plugins(Plugins19, &StableDir::new("/opt/cni/bin"));

    let output = bare_install();

    assert!(output.says("--dir /opt/cni/bin"), "{output:?}");
}

fn containerds_bin_dir_is_taken_over(release: Component) {
    let dir = StableDir::new("/var/lib/plugins");
    copy_plugins(Plugins11, &dir);
    let containerd = Containerd::start(release, dir.path(), &network::bridge_chain("1.0.0"));
    let old = containerd.run(&PodSpec::new("old"));

    assert_takes_over(&dir, &["bandwidth", "bridge", "host-local", "loopback", "portmap"]);

    assert!(!Path::new("/opt/cni/bin").exists());
    for pod in [containerd.run(&PodSpec::new("new")), old] {
        assert_reachable(&pod);
        containerd.delete(&pod);
    }
    assert_nothing_left();
}

fn a_configured_bin_dir_is_taken_over(runtime: &str) {
    let dir = StableDir::new("/var/lib/plugins");
    copy_plugins(Plugins11, &dir);
    let containerd = r#"version = 2
        plugins."io.containerd.grpc.v1.cri".cni.bin_dir = "/var/lib/plugins""#;
    let crio = r#"crio.network.plugin_dirs = ["/var/lib/plugins"]"#;
    match runtime {
        "rke2" => {
            files::write("/var/lib/rancher/rke2/agent/etc/containerd/config.toml", containerd)
        }
        "k0s" => files::write("/etc/k0s/containerd.toml", containerd),
        _ => files::write("/etc/crio/crio.conf.d/10-cni.conf", crio),
    }

    assert_takes_over(&dir, &["bridge", "host-local"]);
}

fn with_no_runtime_the_usual_directory_is_taken_over() {
    let dir = StableDir::new("/opt/cni/bin");
    copy_plugins(Plugins11, &dir);

    assert_takes_over(&dir, &["bridge", "host-local"]);
}
