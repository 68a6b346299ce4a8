use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use tempfile::TempDir;

use super::*;

const V2: &str = "[plugins.\"io.containerd.grpc.v1.cri\".cni]";
const V3: &str = "[plugins.'io.containerd.cri.v1.runtime'.cni]";

pub fn tree(files: &[(&str, &str)]) -> TempDir {
    let root = TempDir::new().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    root
}

fn containerd_in(root: &TempDir) -> Option<Runtime> {
    containerd_with(root, None)
}

fn containerd_with(root: &TempDir, program: Option<PathBuf>) -> Option<Runtime> {
    let daemon = Daemon { state: Some(root.path().join("state")), program };
    containerd::read(Runtime::new("containerd"), &root.path().join("config.toml"), daemon)
}

/// A containerd that gives its `release`, and fails to print its configuration.
fn containerd_of(release: &str, config: &str) -> Runtime {
    let script = format!("#!/bin/sh\n[ $1 = --version ] && echo containerd path v{release}.0");
    let root = tree(&[("config.toml", config), ("script", &script)]);
    // A program that this process wrote could still be open in another test's child.
    let mut install = Command::new("install");
    assert!(install.args(["script", "containerd"]).current_dir(&root).status().unwrap().success());
    containerd_with(&root, Some(root.path().join("containerd"))).unwrap()
}

#[test]
fn each_release_reads_its_own_key_for_bin_dirs() {
    let (one, many) = ("bin_dir = '/one'", "bin_dirs = ['/many']");
    for (release, config, bin_dir) in [
        ("2.4", format!("version = 4\n{V3}\n{one}"), "/opt/cni/bin"),
        ("2.4", format!("version = 3\n{V3}\n{one}\n{many}"), "/many"),
        ("2.4", format!("version = 2\n{V2}\n{one}"), "/one"),
        ("2.4", format!("version = 2\n{V2}\n{one}\n{V3}\nconf_dir = '/n'"), "/one"),
        ("2.3", format!("version = 4\n{V3}\n{one}"), "/one"),
        ("2.1", format!("version = 3\n{V3}\n{many}"), "/many"),
        ("2.0", format!("version = 3\n{V3}\n{many}"), "/opt/cni/bin"),
    ] {
        let found = containerd_of(release, &config).bin_dirs;
        assert_eq!(found, [Path::new(bin_dir)], "{release}: {config}");
    }
}

#[test]
fn the_remedy_sets_a_key_that_the_release_reads() {
    let (one, many) = ("set `bin_dir = \"/s\"`", "set `bin_dirs = [\"/s\"]`");
    let (removal, of_2_0) = ("remove `bin_dir`", "containerd 2.0 takes `bin_dir = \"/s\"`");
    for (release, config, expected) in [
        ("2.4", "version = 4".into(), &[many][..]),
        ("2.4", String::new(), &[many]),
        ("2.4", format!("version = 3\n{V3}\nbin_dir = '/a'"), &[many, removal]),
        ("2.4", format!("version = 2\n{V2}\nbin_dir = '/a'"), &[one]),
        ("2.1", format!("version = 3\n{V3}\nbin_dir = '/a'"), &[many, removal]),
        ("2.0", format!("version = 3\n{V3}\nbin_dirs = ['/a']"), &[one]),
        ("1.7", format!("version = 2\n{V2}\nbin_dirs = ['/a']"), &[one]),
        ("unknown", "version = 4".into(), &[many]),
        ("unknown", "version = 3".into(), &[many, of_2_0]),
    ] {
        let remedy = containerd_of(release, &config).remedy(Path::new("/s"));
        let said = [one, many, removal, of_2_0].into_iter().filter(|it| remedy.contains(it));
        assert_eq!(Vec::from_iter(said), expected, "{release}: {config}: {remedy}");
    }
}

#[test]
fn each_config_version_has_its_own_table() {
    for (config, bin_dirs) in [
        ("[plugins.cri.cni]\nbin_dir = '/a'".to_owned(), &["/a"][..]),
        (format!("version = 2\n{V2}\nbin_dir = '/a'"), &["/a"]),
        (format!("version = 2\n{V2}\nbin_dirs = ['/a']"), &["/opt/cni/bin"]),
        (format!("version = 3\n{V2}\nbin_dir = '/a'"), &["/opt/cni/bin"]),
        (format!("version = 3\n{V3}\nbin_dir = '/a'\nbin_dirs = ['/opt/cni/bin']"), &["/a"]),
        (format!("version = 4\r\n{V3}\r\nbin_dir = ''\r\nbin_dirs = ['/a', '/b']"), &["/a", "/b"]),
    ] {
        let runtime = containerd_in(&tree(&[("config.toml", &config)])).unwrap();
        assert_eq!(runtime.bin_dirs, Vec::from_iter(bin_dirs.iter().map(Path::new)), "{config}");
    }
}

#[test]
fn an_import_replaces_the_table_in_release_1_and_merges_in_release_2() {
    let root = tree(&[
        ("config.toml", &format!("version = 2\nimports = ['d/*.toml']\n{V2}\nbin_dir = '/a'")),
        ("d/1.toml", &format!("version = 2\nimports = ['../config.toml']\n{V2}\nconf_dir = '/n'")),
    ]);
    let old = containerd_in(&root).unwrap();
    assert!(old.uses(Path::new("/opt/cni/bin")) && old.conf_dir == Path::new("/n"), "{old:?}");
    assert!(old.remedy(Path::new("/s")).contains("d/1.toml"));

    fs::create_dir_all(root.path().join("state/io.containerd.sandbox.controller.v1.shim")).unwrap();
    let new = containerd_in(&root).unwrap();
    assert!(new.uses(Path::new("/a")) && new.conf_dir == Path::new("/n"), "{new:?}");
}

#[test]
fn the_remedy_names_the_file_and_key_that_decide() {
    let root = tree(&[
        ("config.toml", "version = 3\nimports = ['cni.toml', 'absent.toml', 'bad.toml']"),
        ("cni.toml", &format!("version = 3\n{V3}\nbin_dirs = ['/a']")),
        ("bad.toml", "version = 3\n[plugins"),
    ]);
    let runtime = containerd_in(&root).unwrap();
    let expected = format!(
        "run cni-shim with `--dir /a`, or set `bin_dirs = [\"/s\"]` under \
         [plugins.\"io.containerd.cri.v1.runtime\".cni] in {}/cni.toml and restart containerd",
        root.path().display()
    );
    assert_eq!(runtime.remedy(Path::new("/s")), expected);
    let [(absent, _), (_, why)] = &runtime.unreadable[..] else { panic!("{runtime:?}") };
    assert!(absent.ends_with("absent.toml") && why.ends_with("at line 2"), "{runtime:?}");
}

#[test]
fn dockers_containerd_is_no_runtime_of_pods() {
    assert!(containerd_in(&tree(&[("config.toml", "disabled_plugins = ['cri']")])).is_none());
}

#[test]
fn crio_applies_drop_ins_in_order() {
    let root = tree(&[
        ("crio.conf", "[crio.network]\nplugin_dirs = ['/a']\nnetwork_dir = '/n'"),
        ("d/20", "[crio.network]\nplugin_dirs = ['/c/', '/d']"),
        ("d/10.conf", "[crio]\nnetwork.plugin_dirs = ['/b']\nruntime.cgroup_manager = 'cgroupfs'"),
    ]);
    let runtime = crio::read(&root.path().join("crio.conf"), &root.path().join("d"), None);
    assert_eq!(runtime.bin_dirs, [Path::new("/c"), Path::new("/d")]);
    assert_eq!((runtime.conf_dir.as_path(), runtime.systemd_cgroup), (Path::new("/n"), false));
}

#[test]
fn the_data_dir_is_found_wherever_k3s_takes_it_from() {
    let data = TempDir::with_prefix("k3s data").unwrap();
    let unit = "etc/systemd/system/k3s.service";
    for (file, text) in [
        ("etc/rancher/k3s/config.yaml", "\u{feff}# edge\r\ndata-dir: \"@\"\r\n"),
        ("etc/rancher/k3s/config.yaml.d/10-disk.yml", "data-dir: @"),
        ("etc/rancher/k3s/config.yaml.d/10-disk.YAML", "data-dir: @"),
        ("etc/rancher/k3s/config.yaml.d/10-disk.yaml", "data-dir+: @"),
        (unit, "Description=It's k3s\nExecStart=/bin/k3s \\\n server \\\n\t'-d' \\\n\t'@' \\\n\n"),
        (unit, "ExecStart=/bin/k3s agent \"--data-dir=@\"\n#ExecStart=/bin/k3s -d /usr\n"),
        ("etc/systemd/system/k3s-agent.service.d/a.conf", "Environment=A=b \"K3S_DATA_DIR=@\""),
        ("etc/systemd/system/k3s.service.env", "K3S_DATA_DIR='@'"),
        ("etc/init.d/k3s", "command_args=\"server \\\n'--data-dir' '@' \\\n >>/log 2>&1\""),
    ] {
        let root = tree(&[(file, &text.replace('@', data.path().to_str().unwrap()))]);
        let found = Settings::read("k3s", root.path(), &[]).data_dir();
        assert_eq!(found.as_deref(), Some(data.path()), "{text}");
    }
}

fn k3s_settings(files: &[(&str, &str)]) -> Settings {
    Settings::read("k3s", tree(files).path(), &[])
}

#[test]
fn k3s_takes_its_config_file_from_the_variable_before_the_flag() {
    for (variable, expected) in [("a.yaml", "--from=variable"), ("", "--from=flag")] {
        let unit =
            format!("Environment=K3S_CONFIG_FILE={variable}\nExecStart=k3s server -c b.yaml");
        let settings = k3s_settings(&[
            ("etc/systemd/system/k3s.service", &unit),
            ("a.yaml", "kubelet-arg: from=variable"),
            ("b.yaml", "kubelet-arg: from=flag"),
        ]);
        assert_eq!(settings.kubelet_args(), [expected]);
    }
}

#[test]
fn k3s_unpacks_where_the_variable_says_and_keeps_its_agent_where_the_flag_says() {
    let (unpacked, agent) = (tree(&[("data/cni/cni", "")]), tree(&[("agent/etc/a", "")]));
    let (unpacked, agent) = (unpacked.path(), agent.path());
    let unit = format!("Environment=K3S_DATA_DIR={unpacked:?}\nExecStart=k3s server -d {agent:?}");
    let settings = k3s_settings(&[("etc/systemd/system/k3s.service", &unit)]);
    assert_eq!(settings.data_dir().as_deref(), Some(unpacked));
    assert_eq!(settings.dir_of_agent(unpacked), agent);
}

#[test]
fn a_drop_in_of_k3s_replaces_a_value_unless_its_key_ends_in_a_plus() {
    let with = |drop_in| {
        k3s_settings(&[
            ("etc/systemd/system/k3s.service", "ExecStart=k3s server --kubelet-arg flag"),
            (
                "etc/rancher/k3s/config.yaml",
                "kubelet-arg: [a, b]\nflannel-backend: none\ndocker: true",
            ),
            ("etc/rancher/k3s/config.yaml.d/1.yaml", drop_in),
            ("etc/rancher/k3s/config.yaml.d/2.yaml.bak", "kubelet-arg: [unread]"),
        ])
    };
    for (drop_in, expected) in [
        ("kubelet-arg: [c]", "--c --flag"),
        ("kubelet-arg: []", "--flag"),
        ("kubelet-arg:", "--flag"),
        ("kubelet-arg+: [c, d]", "--a --b --c --d --flag"),
        ("kubelet-arg+: c", "--a --b --c --flag"),
    ] {
        assert_eq!(with(drop_in).kubelet_args().join(" "), expected, "{drop_in}");
    }
    assert!(with("").without_flannel() && !with("flannel-backend:").without_flannel());
    assert!(with("docker: 'true'").has_docker() && !with("docker: 'false'").has_docker());
}

#[test]
fn a_k3s_stable_directory_belongs_to_its_own_containerd() {
    let root = tree(&[("data/cni/host-local", ""), ("agent/etc/containerd/certs.d/a", "")]);
    let (stable, link) = (root.path().join("data/cni"), root.path().join("link"));
    symlink(&stable, &link).unwrap();
    assert_eq!(
        runtime_using(&link).map(|it| it.conf_dir),
        Some(root.path().join("agent/etc/cni/net.d"))
    );

    let hashed = root.path().join("data/5a64dad0/bin");
    let config = format!("version = 2\n{V2}\nbin_dir = {hashed:?}");
    fs::write(root.path().join(GENERATED_CONFIG), config).unwrap();
    let [runtime] = &runtimes(Some(&stable))[..] else { panic!("more than k3s's containerd") };
    assert_eq!(runtime.versioned_dir(), Some(hashed.as_path()));
    assert!(runtime.remedy(&stable).contains(".toml.tmpl"));
    assert_eq!(runtime_using(&stable).map(|it| it.conf_dir), None);
}

#[test]
fn k3s_without_flannel_keeps_containerds_defaults() {
    let data = TempDir::new().unwrap();
    let config = format!("data-dir: {:?}\nflannel-backend: none", data.path());
    let root = tree(&[("etc/rancher/k3s/config.yaml", &config)]);
    let runtime = k3s(data.path(), &Settings::read("k3s", root.path(), &[]), &[]).unwrap();
    assert!(runtime.remedy(Path::new("/s")).contains("--dir /opt/cni/bin"));
}

#[test]
fn a_yaml_bomb_is_refused() {
    let mut bomb = "a0: &a0 [x, x]\n".to_owned();
    for level in 1..40 {
        bomb += &format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1);
    }
    assert!(input::yaml(&bomb).is_err());
    let nested = |depth| input::yaml(&format!("{}{}", "[".repeat(depth), "]".repeat(depth)));
    assert!(nested(128).is_ok() && nested(129).is_err());
}
