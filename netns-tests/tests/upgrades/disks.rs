//! A disk that cannot take an install: the error names the cause, and nothing changes.

use std::path::Path;

use cni_shim_lab::Component::{Plugins11, Plugins19};
use cni_shim_lab::{Netns, StableDir, Test, assert_nothing_left, network, sh};

use crate::support::{copy_plugins, is_newest, on_node, snapshot};

const DISK: &str = "/opt/disk";

#[derive(Clone, Copy)]
struct Fault {
    name: &'static str,
    cause: &'static str,
    mount_options: &'static str,
    plugins_run: bool,
}

const FAULTS: [Fault; 3] = [
    Fault { name: "read-only", cause: "read-only", mount_options: "ro", plugins_run: true },
    Fault { name: "noexec", cause: "noexec", mount_options: "noexec", plugins_run: false },
    // Room for one plugin or two, so that the install fails half-way.
    Fault {
        name: "full",
        cause: "no space",
        mount_options: "size=$(($(df --output=used /opt/disk | tail -1) + 8000))k",
        plugins_run: true,
    },
];

pub fn tests() -> Vec<Test> {
    let mut tests = vec![on_node(Test::new(pods_come_and_go_with_no_byte_free))];
    for fault in FAULTS {
        let name = |stage| format!("disks::{stage}_is_refused::{}", fault.name);
        let first = move || refused(fault, |dir| copy_plugins(Plugins11, dir));
        let upgrade = move || refused(fault, |dir| drop(dir.install_set(Plugins11)));
        tests.push(on_node(Test::named(name("first_install"), first)));
        tests.push(on_node(Test::named(name("upgrade"), upgrade)));
    }
    tests
}

fn refused(fault: Fault, prepare: fn(&StableDir)) {
    let dir = dir_on_its_own_disk();
    prepare(&dir);
    let before = snapshot(dir.path());
    sh(format!("mount -o remount,{} {DISK}", fault.mount_options));

    let output = dir.try_run(["install".as_ref(), Plugins19.path().as_path()]);

    assert_eq!(output.status.code(), Some(1), "{output:?}");
    assert!(output.stderr.to_lowercase().contains(fault.cause) && output.says(DISK), "{output:?}");
    let after = snapshot(dir.path());
    let differing = |a: &str, b: &str| -> Vec<String> {
        a.lines().filter(|line| !b.contains(line)).map(str::to_owned).collect()
    };
    assert_eq!((differing(&before, &after), differing(&after, &before)), (vec![], vec![]));
    if fault.plugins_run {
        assert!(!is_newest(&dir, "bridge"));
        a_pod_comes_and_goes(&dir);
    }

    sh(format!("mount -o remount,rw,exec,size=1g {DISK}"));
    dir.install_set(Plugins19);
    assert!(is_newest(&dir, "bridge"));
}

fn pods_come_and_go_with_no_byte_free() {
    let dir = dir_on_its_own_disk();
    dir.install_set(Plugins11);
    let used = |column| sh(format!("df --output={column} {DISK} | tail -1"));
    sh(format!("mount -o remount,size={}k,nr_inodes={} {DISK}", used("used"), used("iused")));
    assert_eq!((used("avail"), used("iavail")), ("0".into(), "0".into()));

    a_pod_comes_and_goes(&dir);
}

fn dir_on_its_own_disk() -> StableDir {
    sh(format!("mkdir {DISK}; mount -t tmpfs -o mode=755 disk {DISK}"));
    StableDir::new(Path::new(DISK).join("bin"))
}

fn a_pod_comes_and_goes(dir: &StableDir) {
    let (chain, pod) = (network::bridge_chain("1.0.0"), Netns::new("pod").attachment());
    let result = dir.caller().add(&chain, &pod).unwrap();
    sh(format!("ping -c 1 {}", network::address(&result)));
    dir.caller().del(&chain, &pod, Some(&result)).unwrap();
    assert_nothing_left();
}
