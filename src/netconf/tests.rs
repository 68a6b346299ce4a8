use std::fs::{self, File};

use nix::sys::stat::Mode;
use tempfile::TempDir;

use serde_json::json;

use super::*;
use crate::node::tests::tree;

const FLANNEL: &str = r#"{"name": "cbr0", "cniVersion": "1.0.0", "plugins": [
    {"type": "flannel", "subnetFile": "@/subnet.env", "delegate": {"hairpinMode": true}},
    {"Type": "portmap"}]}"#;

/// A node whose files have `@` for its root.
fn node(files: &[(&str, &str)]) -> TempDir {
    let root = tree(files);
    for (path, text) in files {
        let text = text.replace('@', root.path().to_str().unwrap());
        fs::write(root.path().join(path), text).unwrap();
    }
    root
}

fn files_of(root: &TempDir, change: impl FnOnce(&mut Runtime)) -> Vec<ConfFile> {
    let mut runtime = Runtime::new("containerd");
    runtime.bin_dirs = ["early", "stable", "late"].map(|dir| root.path().join(dir)).into();
    change(&mut runtime);
    read_dir(&root.path().join("net.d"), &root.path().join("stable"), Some(&runtime)).unwrap()
}

fn needs_of(root: &TempDir) -> Vec<Need> {
    files_of(root, |_| ()).into_iter().flat_map(|file| file.needs).collect()
}

fn names<'a>(needs: impl IntoIterator<Item = &'a Need>) -> String {
    Vec::from_iter(needs.into_iter().map(|need| need.plugin.as_str())).join(" ")
}

#[test]
fn flannel_is_followed_to_what_its_delegates_get() {
    let env = "FLANNEL_NETWORK=10.42.0.0/16\r\n\r\nFLANNEL_SUBNET=10.42.1.1/24\r\n\
               FLANNEL_MTU=1450\r\nFLANNEL_IPMASQ=false\r\n";
    let root = node(&[("net.d/10.conflist", FLANNEL), ("subnet.env", env)]);
    let files = read_dir(&root.path().join("net.d"), &root.path().join("stable"), None).unwrap();
    let needs: Vec<_> = files.into_iter().flat_map(|file| file.needs).collect();
    assert_eq!(names(&needs), "loopback flannel bridge host-local portmap");
    assert_eq!(needs[0].cni_versions, ["0.3.1"]);
    assert_eq!(needs[3].cni_versions, ["1.0.0"]);
    let expected = json!({
        "name": "cbr0", "cniVersion": "1.0.0", "type": "bridge",
        "hairpinMode": true, "isGateway": true, "ipMasq": true, "mtu": 1450,
        "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.42.1.0/24"}]],
                 "routes": [{"dst": "10.42.0.0/16"}]},
    });
    assert_eq!(*needs[2].config, expected);
}

#[test]
fn containerd_takes_the_first_file_and_crio_the_first_that_works() {
    let root = node(&[
        ("net.d/00.conf.bak", "{"),
        ("net.d/01.conf", "{"),
        ("net.d/02.json", r#"{"name": "old", "type": "gone"}"#),
        ("net.d/03.conf", r#"{"name": "new", "type": "ptp"}"#),
        ("stable/ptp", ""),
    ]);
    let winners = |change: fn(&mut Runtime)| {
        names(files_of(&root, change).iter().flat_map(|file| &file.needs).filter(|need| need.wins))
    };
    assert_eq!(winners(|_| ()), "");
    assert_eq!(winners(|r| (r.kind, r.internal_loopback) = (Kind::CriO, true)), "ptp");
    fs::remove_file(root.path().join("net.d/01.conf")).unwrap();
    assert_eq!(winners(|_| ()), "loopback gone");
    assert_eq!(winners(|runtime| runtime.max_networks = 2), "loopback gone ptp");
}

#[test]
fn the_runtimes_age_decides_on_subdirectories_and_versions() {
    let list = r#"{"name": "n", "cniVersion": "0.4.0", "cniVersions": ["1.1.0", "1.0.0", "9.0.0"],
                   "plugins": [{"type": "ptp"}]}"#;
    let root = node(&[("net.d/1.conflist", list), ("net.d/n/a.conf", r#"{"type": "tuning"}"#)]);
    let new = needs_of(&root);
    assert_eq!(names(&new), "loopback ptp tuning");
    assert_eq!(new[2].cni_versions, ["1.1.0"]);
    let old = &files_of(&root, |runtime| runtime.kind = Kind::Containerd1)[0].needs;
    assert_eq!(names(old), "loopback ptp");
    assert_eq!(old[1].cni_versions, ["1.1.0", "0.4.0"]);
}

#[test]
fn multus_is_followed_through_paths_and_names() {
    let shim = r#"{"name": "m", "cniVersion": "0.3.1", "type": "multus-shim", "confDir": "@/more",
        "clusterNetwork": "/host/etc/cni/net.d/10.conflist",
        "defaultNetworks": ["lan", "in-api"]}"#;
    let root = node(&[
        ("net.d/00.conf", shim),
        ("net.d/10.conflist", FLANNEL),
        ("more/a.conf", r#"{"name": "lan", "type": "macvlan", "IPAM": {"TYPE": "whereabouts"}}"#),
    ]);
    let needs = needs_of(&root);
    let expected = "loopback multus-shim flannel bridge host-local portmap macvlan whereabouts";
    assert_eq!(names(&needs), expected);
    assert!(needs.iter().all(|need| need.wins) && needs[2].file.ends_with("10.conflist"));
    assert_eq!(needs[7].cni_versions, ["0.1.0"]);
}

#[test]
fn other_directories_hide_or_stand_in_for_an_entry() {
    let multus = r#"{"name": "m", "type": "multus", "binDir": "@/multus",
        "delegates": [{"name": "d", "plugins": [
            {"type": "ptp", "ipam": {"type": "static"}}, {"type": "sbr"}, {"type": "vrf"}]}]}"#;
    let mut files = vec![("net.d/00.conf", multus)];
    files.extend(["multus/multus", "multus/static", "early/ptp", "late/sbr"].map(|f| (f, "")));
    files.extend(["stable/static", "stable/vrf", "late/vrf"].map(|file| (file, "")));
    let root = node(&files);
    let found = Vec::from_iter(needs_of(&root).into_iter().filter_map(|need| {
        Some((need.elsewhere?.strip_prefix(root.path()).ok()?.to_owned(), need.hidden))
    }));
    let expected = [("early/ptp", true), ("multus/static", true), ("late/sbr", false)];
    assert_eq!(found, expected.map(|(path, hidden)| (PathBuf::from(path), hidden)));
}

#[test]
fn the_meta_plugin_form_passes_its_bundle_on() {
    let list = r#"{"name": "n", "plugins": [
        {"type": "cni-shim", "plugin": "flannel", "bundle": "core\u00401"}, {"type": "portmap"}]}"#;
    let needs = needs_of(&node(&[("net.d/1.conflist", list)]));
    let pinned = needs.iter().filter(|need| need.bundle.as_deref() == Some("core@1"));
    assert_eq!(names(pinned), "flannel bridge host-local");
    assert_eq!(needs[1].config["type"], "flannel");
}

#[test]
fn delegates_in_a_loop_end() {
    let multus = r#"{"name": "m", "type": "multus", "clusterNetwork": "@/net.d"}"#;
    let files = files_of(&node(&[("net.d/00.conf", multus)]), |_| ());
    assert!(files[0].broken_delegate.as_ref().unwrap().to_string().contains("loop"));
}

#[test]
fn what_libcni_rejects_is_rejected_with_the_cause() {
    let deep =
        |levels| format!(r#"{{"type": "a", "b": {}{}}}"#, "[".repeat(levels), "]".repeat(levels));
    let read = |name, text: &str| Network::read(&tree(&[(name, text)]).path().join(name), None);
    assert!(read("a.conf", &deep(127)).is_ok());
    for (name, text, cause) in [
        ("a.conf", "\u{feff}{}", "byte order mark"),
        ("a.conf", "{\r\n  // note\r\n}", "comment at line 2 column 3"),
        ("a.conf", "{\n\"type\": \"a\",\n}", "trailing comma at line 3 column 1"),
        ("a.conf", "\n", "empty"),
        ("a.conf", &deep(128), "128 levels"),
        ("a.conf", "[]", "not a JSON object"),
        ("a.conf", r#"{"type": "a", "ipam": "host-local"}"#, "\"ipam\" is not an object"),
        ("a.conf", FLANNEL, "must end in .conflist"),
        ("a.conflist", r#"{"name": "n", "type": "a"}"#, "must end in .conf"),
        ("a.conflist", r#"{"name": "n", "Plugins": [{"type": "a"}]}"#, "lower case"),
        ("a.conflist", r#"{"name": "n", "plugins": [{"type": "a"}, {}]}"#, "plugin 2"),
        ("a.conflist", r#"{"name": "n", "cniVersion": 1.0}"#, "not a string"),
    ] {
        let error = format!("{:#}", read(name, text).unwrap_err());
        assert!(error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn odd_files_are_refused_without_waiting() {
    let root = node(&[("net.d/dir.conf/a", "")]);
    let dir = root.path().join("net.d");
    nix::unistd::mkfifo(&dir.join("1.conf"), Mode::S_IRWXU).unwrap();
    std::os::unix::fs::symlink("/dev/zero", dir.join("2.conf")).unwrap();
    File::create(dir.join("3.conf")).unwrap().set_len(1 << 40).unwrap();
    let causes = files_of(&root, |_| ()).into_iter().map(|f| f.network.unwrap_err().to_string());
    let odd = "it is not a regular file";
    assert_eq!(Vec::from_iter(causes), [odd, odd, "it is over the limit of 16 MiB"]);
}
