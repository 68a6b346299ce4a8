//! Nodes on which the obvious guess about the runtime is wrong.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use cni_shim_lab::Component::{
    self, Containerd2, Containerd16, Plugins09, Plugins11, Plugins19, Program, Shim,
};
use cni_shim_lab::containerd::Layout;
use cni_shim_lab::k3s::{DEFAULT_DATA_DIR, Release};
use cni_shim_lab::{
    Containerd, K3s, Output, PodSpec, Run, StableDir, Test, files, network, sh, wait_for,
};
use serde_json::{Value, json};

use crate::support::{assert_reachable, copy_plugins, is_newest, k3s_network, on_node};

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(debians_containerd_searches_usr_lib_cni_first).needs([Containerd2]),
        Test::new(an_empty_bin_dir_is_an_error).needs([Containerd2]),
        Test::new(containerd_1_6_cannot_use_cni_version_1_1).needs([Containerd16]),
        Test::new(k3s_runs_from_the_default_data_dir_with_its_agent_elsewhere).needs([Containerd2]),
        Test::new(an_upgrade_of_k3ss_image_is_followed).needs([Containerd2]),
        Test::new(a_tab_in_k3ss_config_is_named),
        Test::new(an_edit_that_waits_for_a_restart_is_named).needs([Containerd2]),
        Test::new(k3s_is_given_another_runtime).needs([Containerd2]),
        Test::new(k3ss_directory_stays_the_default_for_another_runtime),
        Test::new(an_edit_that_only_containerd_refuses_is_seen).needs([Containerd16]),
        Test::new(on_a_healed_node_containerd_is_asked_once)
            .needs([Containerd2, Program("strace")]),
        Test::case(with_no_runtime_every_configuration_counts, "/etc/cni/net.d"),
        Test::case(with_no_runtime_every_configuration_counts, "/opt/cni/config"),
    ];
    for release in [Containerd16, Containerd2] {
        let with_containerd = [
            Test::case(what_containerd_refuses_is_unreadable, release),
            Test::case(a_file_with_no_version_is_read_as_this_release_reads_it, release),
            Test::case(a_template_is_checked_before_it_is_rendered, release),
            Test::case(a_handlers_own_directory_is_checked, release),
        ];
        tests.extend(with_containerd.map(|test| test.needs([release])));
    }
    tests.into_iter().map(on_node).collect()
}

fn with_no_dir(args: &[&str]) -> Output {
    Command::new(Shim.path()).args(args).run()
}

/// The findings of `doctor --json`, each as its severity and ID.
fn findings(report: &Value) -> Vec<String> {
    let words = |it: &Value| ["severity", "id"].map(|key| it[key].as_str().unwrap()).join(" ");
    report["findings"].as_array().unwrap().iter().map(words).collect()
}

fn managed() -> StableDir {
    let dir = StableDir::new("/opt/cni/bin");
    let plugins = Plugins19.path();
    dir.run([
        "install",
        "--no-trial",
        plugins.to_str().unwrap(),
        "--only=bandwidth,bridge,host-local,loopback,portmap",
    ]);
    dir
}

fn start(release: Component, bin_dir: impl AsRef<Path>) -> Containerd {
    Containerd::start(release, bin_dir.as_ref(), &network::bridge_chain("1.0.0"))
}

fn edit(file: &Path, from: &str, to: &str) {
    let text = fs::read_to_string(file).unwrap();
    assert!(text.contains(from), "{text}");
    files::write(file, text.replace(from, to));
}

/// Plugins 0.9 do not speak the cniVersion of `file`.
#[track_caller]
fn assert_old_plugins_are_refused(dir: &StableDir, file: &str) {
    let old = Plugins09.path();
    let output = dir.try_run(["install", old.to_str().unwrap(), "--only=bridge"]);
    assert!(output.says(file), "{output:?}");
    output.fails_with("does not speak cniVersion 1.0.0");
}

fn debians_containerd_searches_usr_lib_cni_first() {
    sh("mkdir /tmp/upper /tmp/work
        mount -t overlay -o lowerdir=/usr/lib,upperdir=/tmp/upper,workdir=/tmp/work node /usr/lib");
    copy_plugins(Plugins19, &StableDir::new("/usr/lib/cni"));
    let containerd = start(Containerd2, "");
    let dir = managed();
    assert!(
        dir.run(["install"]).says("searches /usr/lib/cni first, so pods never reach /opt/cni/bin")
    );

    containerd.run(&PodSpec::new("pod"));
    assert!(files::names(dir.path().join(".cni-shim/attachments")).is_empty(), "an entry was run");

    let report = with_no_dir(&["doctor", "--json"]).json();
    assert_eq!(report["dir"], "/opt/cni/bin");
    assert_eq!(findings(&report), ["warning entry-hidden"; 5]);
    assert_eq!(report["findings"][1]["path"], "/usr/lib/cni/bridge");
    assert_eq!(report.get("assumption"), None);
}

fn an_empty_bin_dir_is_an_error() {
    let dir = managed();
    fs::create_dir("/opt/empty").unwrap();
    let containerd = start(Containerd2, "/opt/empty");
    assert!(containerd.try_run(&PodSpec::new("pod")).is_err());

    let output = dir.try_run(["doctor", "--json"]).fails_with("no pod can start");
    assert_eq!(findings(&output.json()), ["error runtime-other-dir"]);

    copy_plugins(Plugins19, &StableDir::new("/opt/empty"));
    assert_eq!(findings(&dir.json(["doctor"])), ["warning runtime-other-dir"]);
}

fn containerd_1_6_cannot_use_cni_version_1_1() {
    let dir = managed();
    let containerd = Containerd::start(Containerd16, dir.path(), &network::bridge_chain("1.1.0"));
    let failure = containerd.try_run(&PodSpec::new("pod")).err().unwrap();
    assert!(failure.contains("1.1.0"), "{failure}");

    let output = dir.try_run(["doctor", "--json"]).fails_with("containerd 1.6 does not speak");
    assert_eq!(findings(&output.json())[0], "error version-unspoken");
}

fn k3s_runs_from_the_default_data_dir_with_its_agent_elsewhere() {
    let k3s = K3s::install(DEFAULT_DATA_DIR, &Release::new("first", Plugins19));
    files::write("/etc/rancher/k3s/config.yaml", "data-dir: /opt/k3s\n");
    let layout = Layout {
        config: "/opt/k3s/agent/etc/containerd/config.toml".into(),
        conflist: "/opt/k3s/agent/etc/cni/net.d/10-flannel.conflist".into(),
        ..k3s.layout()
    };
    let containerd = Containerd::start_in(Containerd2, layout, &k3s_network());
    with_no_dir(&["install"]).ok();

    let report = with_no_dir(&["doctor", "--json"]).json();
    assert_eq!(report["dir"], json!(k3s.stable_dir().path()));
    assert_eq!(report["configs"], json!([containerd.layout.conflist]));
    assert_eq!(report["findings"], json!([]));
    k3s.stable_dir().try_run(["remove", "portmap"]).fails_with("10-flannel.conflist");
}

fn an_upgrade_of_k3ss_image_is_followed() {
    let (old, new) = (Release::new("old", Plugins11), Release::new("newer", Plugins19));
    let k3s = K3s::in_image(&old);
    let dir = k3s.stable_dir();
    let containerd = Containerd::start_in(Containerd2, k3s.layout(), &k3s_network());
    with_no_dir(&["install"]).ok();
    let before = containerd.run(&PodSpec::new("before"));
    assert_eq!(findings(&dir.json(["doctor"])), [""; 0]);

    dir.wait_for_heal();
    k3s.replace_image(&new);
    containerd.delete(&containerd.run(&PodSpec::new("early")));
    wait_for("its calls to have the upgrade followed", || is_newest(&dir, "bridge"));
    let after = containerd.run(&PodSpec::new("after"));
    for (pod, release) in [(before, "old"), (after, "newer")] {
        assert_reachable(&pod);
        containerd.delete(&pod);
        assert_eq!(Vec::from_iter(k3s.served("DEL", &pod.id).into_keys()), [release]);
    }

    // A rollback holds when the container is made again from the same image.
    dir.run(["rollback"]);
    k3s.replace_image(&new);
    dir.run(["sync"]);
    assert!(!is_newest(&dir, "bridge"));

    k3s.replace_image(&Release::new("the newest", Plugins19));
    dir.run(["sync"]);
    dir.run(["uninstall"]);
    assert!(
        dir.path().join("bridge").is_symlink()
            && files::same_content(dir.path().join("bridge"), "/bin/cni")
    );
    k3s.assert_only_plugins_ran();
}

/// The configuration that k3s once wrote for its own containerd is still there.
fn k3s_is_given_another_runtime() {
    let k3s = K3s::install(DEFAULT_DATA_DIR, &Release::new("first", Plugins19));
    let own = k3s.stable_dir();
    let is_guessed = || own.try_run(["doctor"]).says("has no configuration yet");
    assert!(is_guessed());

    drop(Containerd::start_in(Containerd2, k3s.layout(), &k3s_network()));
    let endpoint = "container-runtime-endpoint: unix:///run/containerd/containerd.sock";
    files::write("/etc/rancher/k3s/config.yaml", endpoint);
    copy_plugins(Plugins19, &StableDir::new("/opt/cni/bin"));
    let _containerd = start(Containerd2, "/opt/cni/bin");

    assert_eq!(with_no_dir(&["install", "--json"]).json()["dir"], "/opt/cni/bin");
    assert!(own.run(["install"]).says("containerd runs plugins from /opt/cni/bin, not"));
    assert_eq!(findings(&own.json(["doctor"])), ["warning runtime-other-dir"]);

    // With Docker the endpoint is Docker's, and k3s still chooses the directories.
    files::write("/etc/rancher/k3s/config.yaml.d/docker.yaml", "docker: true");
    assert_eq!(with_no_dir(&["status", "--json"]).json()["dir"], json!(own.path()));
    fs::remove_file(k3s.layout().config).unwrap();
    assert!(!is_guessed());
}

fn k3ss_directory_stays_the_default_for_another_runtime() {
    let k3s = K3s::install(DEFAULT_DATA_DIR, &Release::new("first", Plugins19));
    files::write(
        "/etc/rancher/k3s/config.yaml",
        "container-runtime-endpoint: unix:///run/cri.sock",
    );
    let default = || with_no_dir(&["status", "--json"]).json()["dir"].clone();
    assert_eq!(default(), "/opt/cni/bin");

    let release = k3s.data().join("current/bin");
    let config =
        format!("version = 2\nplugins.'io.containerd.grpc.v1.cri'.cni.bin_dir = {release:?}");
    files::write("/etc/containerd/config.toml", config);
    assert_eq!(default(), json!(k3s.stable_dir().path()), "an upgrade would replace the other");

    with_no_dir(&["install"]).ok();
    fs::remove_file("/etc/containerd/config.toml").unwrap();
    assert_eq!(default(), json!(k3s.stable_dir().path()), "it has the store");
}

/// TOML 1.1 allows that comma, so the two files give the same tables.
fn an_edit_that_only_containerd_refuses_is_seen() {
    let dir = managed();
    let containerd = start(Containerd16, dir.path());
    edit(&containerd.layout.config, "version =", "debug = {level = 'info'}\nversion =");
    dir.run(["heal"]);
    assert_eq!(findings(&dir.json(["doctor"])), [""; 0]);

    edit(&containerd.layout.config, "'info'}", "'info',}");
    assert_eq!(findings(&dir.json(["doctor"])), ["warning runtime-config-unreadable"]);
}

fn an_edit_that_waits_for_a_restart_is_named() {
    let dir = managed();
    let containerd = start(Containerd2, "/opt/other");
    let config = containerd.layout.config.clone();
    edit(&config, "/opt/other", "/opt/cni/bin");
    wait_for("the edit to be later than the start", || {
        sh(format!("touch -d yesterday {config:?}"));
        dir.try_run(["doctor"]).says("so containerd may need a restart to use it")
    });

    drop(containerd);
    let _containerd = start(Containerd2, dir.path());
    assert_eq!(dir.json(["doctor"])["assumption"], json!(null));
}

fn a_tab_in_k3ss_config_is_named() {
    K3s::install("/opt/k3s", &Release::new("first", Plugins19));
    files::write("/etc/rancher/k3s/config.yaml", "data-dir: /opt/k3s\ntls-san:\n\t- a.example\n");

    let report = with_no_dir(&["doctor", "--json"]).json();
    let is_named = |it: &Value| {
        it["id"] == "runtime-config-unreadable" && it["path"] == "/etc/rancher/k3s/config.yaml"
    };
    assert!(report["findings"].as_array().unwrap().iter().any(is_named), "{report}");
    assert_ne!(report["dir"], "/opt/cni/bin");
    assert!(with_no_dir(&["install", "--dry-run"]).says("config.yaml cannot be read"));
}

fn with_no_runtime_every_configuration_counts(conf_dir: &str) {
    let dir = managed();
    files::write(format!("{conf_dir}/a.conf"), r#"{"name": "a", "type": "loopback"}"#);
    files::write(format!("{conf_dir}/b.conflist"), network::bridge_chain("1.0.0").to_string());

    assert_old_plugins_are_refused(&dir, "b.conflist");

    let report = dir.json(["doctor"]);
    assert_eq!((&report["runtime"], findings(&report).len()), (&Value::Null, 0));
    assert_eq!(report["configs"].as_array().unwrap().len(), 2);
    assert!(report["assumption"].as_str().unwrap().contains("no container runtime was found"));
}

/// Only containerd knows that this key takes a number.
fn what_containerd_refuses_is_unreadable(release: Component) {
    let dir = managed();
    let containerd = start(release, dir.path());
    edit(&containerd.layout.config, "version =", "oom_score = 'low'\nversion =");

    assert_eq!(findings(&dir.json(["doctor"])), ["warning runtime-config-unreadable"]);
}

fn on_a_healed_node_containerd_is_asked_once() {
    let dir = managed();
    let containerd = start(Containerd2, dir.path());
    let doctor_asks = || {
        let mut strace = Command::new("strace");
        strace.args(["-f", "--trace=execve"]).arg(Shim.path()).arg("doctor");
        strace.run().stderr.contains("--version")
    };
    assert_eq!([doctor_asks(), doctor_asks()], [true, true]);
    assert!(!Path::new("/run/cni-shim").exists(), "doctor changed the node");

    dir.run(["heal"]);
    dir.run(["doctor"]);
    assert!(!doctor_asks());
    let kept = Path::new("/run/cni-shim/containerd");
    assert_eq!(kept.metadata().unwrap().permissions().mode() & 0o077, 0);
    fs::write(kept, "{").unwrap();
    assert_eq!([doctor_asks(), doctor_asks()], [true, false]);

    edit(&containerd.layout.config, "/opt/cni/bin", "/opt/empty");
    assert_eq!(findings(&dir.try_run(["doctor", "--json"]).json()), ["error runtime-other-dir"]);
}

/// 2.3 is the first release that takes version 2's table from such a file.
fn a_file_with_no_version_is_read_as_this_release_reads_it(release: Component) {
    let containerd = start(release, "/opt/cni/bin");
    let table = r#"plugins."io.containerd.grpc.v1.cri".cni.bin_dir = "/opt/other""#;
    files::write(&containerd.layout.config, table);
    let dump = sh(format!("{:?} config dump", release.path().join("containerd")));
    let expected = if dump.contains("/opt/other") { "/opt/other" } else { "/opt/cni/bin" };

    assert_eq!(with_no_dir(&["status", "--json"]).json()["dir"], expected);

    drop(containerd);
    let report = with_no_dir(&["doctor", "--json"]).json();
    assert_eq!(report["dir"], "/opt/other");
    assert!(report["assumption"].as_str().unwrap().contains("is not running"), "{report}");
    assert!(with_no_dir(&["install", "--dry-run"]).says("assumed to run plugins from /opt/other"));
}

fn a_template_is_checked_before_it_is_rendered(release: Component) {
    let dir = managed();
    let containerd = start(release, dir.path());
    let template = network::bridge_chain("1.0.0").to_string().replace(
        r#"[{"subnet":"10.42.0.0/24"}]"#,
        r#"{{range $n, $cidr := .PodCIDRRanges}}{{if $n}},{{end}}[{"subnet":"{{$cidr}}"}]{{end}}"#,
    );
    assert!(template.contains("{{range"));
    files::write("/etc/cni/pods.template", template);
    edit(
        &containerd.layout.config,
        "conf_dir =",
        "conf_template = '/etc/cni/pods.template'\nconf_dir =",
    );
    fs::remove_dir_all("/etc/cni/net.d").unwrap();

    assert_old_plugins_are_refused(&dir, "pods.template");
    assert_eq!(findings(&dir.json(["doctor"])), [""; 0]);
}

fn a_handlers_own_directory_is_checked(release: Component) {
    let dir = managed();
    let containerd = Containerd::start(release, dir.path(), &network::bridge_chain("0.4.0"));
    files::write("/etc/cni/runc.d/own.conflist", network::bridge_chain("1.0.0").to_string());
    edit(
        &containerd.layout.config,
        "runtime_type =",
        "cni_conf_dir = '/etc/cni/runc.d'\nruntime_type =",
    );

    assert_old_plugins_are_refused(&dir, "own.conflist");
    let report = dir.json(["doctor"]);
    assert_eq!(findings(&report), [""; 0]);
    assert_eq!(report["configs"][1], "/etc/cni/runc.d/own.conflist");
}
