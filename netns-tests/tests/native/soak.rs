//! Many pods come and go under real containerd, and some of their DELs are killed.

use std::{env, thread};

use cni_shim_lab::traffic::Protocol;
use cni_shim_lab::{
    Component, Containerd, PodSpec, StableDir, Test, assert_nothing_left, files, wait_for,
};

use crate::support::*;

const AT_A_TIME: usize = 4;

/// Where a DEL is killed: the plugin, and the system call that it is about to make.
const KILLS: [(&str, &str); 8] = [
    ("bandwidth", "socketpair"),
    ("bandwidth", "?poll,?ppoll"),
    ("portmap", "sendto"),
    ("portmap", "exit_group"),
    ("flannel", "setns"),
    ("flannel", "?poll,?ppoll"),
    ("flannel", "unlinkat"),
    ("flannel", "exit_group"),
];

/// Runs the plugin of its own name. A file in `/tmp/kill` makes one DEL die at a system call.
const WRAPPER: &str = r#"#!/bin/sh
export CNI_PATH=/opt/stable
plugin=${0##*/} order=/tmp/kill/$CNI_CONTAINERID-${0##*/}
[ -e "$order" ] || exec "$CNI_PATH/$plugin"
read -r calls <"$order"
rm "$order"
exec strace -o /dev/null -e "inject=$calls:signal=KILL" "$CNI_PATH/$plugin"
"#;

pub fn tests() -> Vec<Test> {
    let needs = [Component::Shim, Component::Containerd2, STRACE];
    vec![on_node(Test::new(life_cycles_leave_no_process_link_lease_or_rule)).needs(needs)]
}

fn life_cycles_leave_no_process_link_lease_or_rule() {
    let count = if env::var_os("LAB_SOAK").is_some() { 1000 } else { 3 * KILLS.len() };
    StableDir::new("/opt/stable").install_set(Component::Native);
    for name in NAMES {
        files::write_program(format!("/opt/wrappers/{name}"), WRAPPER);
    }
    let mut chain = k3s_chain();
    chain["plugins"][0]["delegate"]["ipMasq"] = true.into();
    let containerd = Containerd::start(Component::Containerd2, "/opt/wrappers", &chain);
    let processes = || {
        Vec::from_iter(files::names("/proc").into_iter().filter(|name| name.parse::<u32>().is_ok()))
    };
    let before = processes();

    thread::scope(|scope| {
        for first in 0..AT_A_TIME {
            let (numbers, containerd) = ((first..count).step_by(AT_A_TIME), &containerd);
            scope.spawn(move || numbers.for_each(|number| life_cycle(containerd, number)));
        }
    });

    assert!(containerd.sandboxes().is_empty());
    assert_nothing_left();
    wait_for("every process to be reaped", || processes().iter().all(|pid| before.contains(pid)));
}

/// Every third pod has a DEL killed. A worker's next pod takes the host port of its last.
fn life_cycle(containerd: &Containerd, number: usize) {
    let port = 8000 + u16::try_from(number % AT_A_TIME).unwrap();
    let spec = PodSpec::new(&format!("pod{number}"))
        .host_port(Protocol::Tcp, port, 80)
        .bandwidth("100M", "100M");
    let pod = containerd.run(&spec);
    if number.is_multiple_of(3) {
        let (plugin, calls) = KILLS[number / 3 % KILLS.len()];
        files::write(format!("/tmp/kill/{}-{plugin}", pod.id), format!("{calls}\n"));
        assert!(containerd.stop(&pod.id).is_err(), "{plugin} was not killed at {calls}");
    }
    containerd.delete(&pod);
}
