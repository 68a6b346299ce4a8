//! Calls that are killed, fail halfway, or run at the same time.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::{fs, thread};

use cni_shim_lab::{
    Attachment, Netns, Output, Run, Test, assert_nothing_left, files, leases, network, sh,
};
use serde_json::{Value, json};

use crate::support::*;

/// Every system call by which the plugins change something. Between two of them, one moment is as
/// good as another.
const CHANGING: [&str; 7] =
    ["sendto", "openat", "write", "?mkdir,?mkdirat", "linkat", "unlinkat", "ftruncate"];

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        on_node(Test::new(parallel_adds_by_both_sets_get_different_addresses)),
        on_node(Test::new(a_second_add_leaves_the_first_attached)),
        on_node(Test::new(del_copes_with_a_dead_namespace_and_a_bad_configuration)),
        on_node(Test::new(flannels_del_needs_no_key_but_its_directory)),
        on_node(Test::new(del_succeeds_in_an_environment_that_add_refused)),
        on_node(Test::new(a_call_gives_up_on_a_lock_that_stays_held)).needs([STRACE]),
        on_node(Test::new(del_fails_if_it_cannot_list_the_leases)).needs([STRACE]),
    ];
    for plugin in ["flannel", "bandwidth"] {
        tests.push(
            on_node(Test::case(del_after_a_killed_add_leaves_nothing, plugin)).needs([STRACE]),
        );
        tests.push(on_node(Test::case(a_failed_add_undoes_itself, plugin)).needs([STRACE]));
    }
    tests
}

fn del_after_a_killed_add_leaves_nothing(plugin: &str) {
    let kills = at_every_point(plugin, "signal=KILL", |output, attachment, _| {
        assert_eq!(output.status.code(), None, "{output:?}");
        native().del(&k3s_chain(), attachment, None).unwrap();
        assert_nothing_left();
        assert!(!files::names("/var/lib/cni/networks/cbr0").contains(&"lease.draft".into()));
        true
    });
    assert!(kills >= 15, "only {kills} points were tried");
}

fn a_failed_add_undoes_itself(plugin: &str) {
    let failures = at_every_point(plugin, "error=EIO", |output, _, before| {
        // Some failures do not matter. One that stops the answer leaves DEL to the runtime.
        let reported = output.json()["code"].is_number();
        assert!(!reported || footprint() == before, "{output:?}\n{before}\n{}", footprint());
        reported
    });
    assert!(failures >= 10, "only {failures} ADDs failed");
}

/// Runs `plugin`'s ADD once for each system call that changes something, with a fault injected there.
/// `judge` also gets the [`footprint`] from before. Returns how often it said yes.
fn at_every_point(
    plugin: &str,
    fault: &str,
    judge: impl Fn(&Output, &Attachment, &str) -> bool + Sync,
) -> usize {
    let attempt = |calls: &str, nth: usize, pod: &Netns| {
        let (attachment, chain) = (limited(pod), k3s_chain());
        let head = json!({"name": chain["name"], "cniVersion": chain["cniVersion"]});
        let mut config = merged(chain["plugins"][0].clone(), head.clone());
        if plugin == "bandwidth" {
            let previous = native().call("ADD", &config, &attachment).ok().json();
            config = merged(
                head,
                json!({"prevResult": previous, "runtimeConfig": attachment.capabilities}),
            );
        }
        let before = footprint();
        let call = native().command(plugin, "ADD", &attachment);
        let output = with_fault(&call, calls, &format!("{fault}:when={nth}"), &config);
        let trace = fs::read_to_string("/tmp/trace").unwrap();
        let injected = trace.contains("INJECTED") || trace.contains("killed by SIGKILL");
        assert!(injected || output.success(), "{output:?}");
        injected.then(|| judge(&output, &attachment, &before))
    };
    let verdicts = CHANGING.into_iter().flat_map(|calls| {
        (1..).map_while(move |nth| on_fresh_host(1, |pods| attempt(calls, nth, &pods[0])))
    });
    verdicts.filter(|verdict| *verdict).count()
}

/// Runs `call` with a fault injected into these system calls, which it lists in `/tmp/trace`.
pub fn with_fault(call: &Command, calls: &str, fault: &str, config: &Value) -> Output {
    Command::new(STRACE.path())
        .args(["-o", "/tmp/trace", "-e", &format!("trace={calls}")])
        .args(["-e", &format!("inject={calls}:{fault}")])
        .arg(call.get_program())
        .envs(call.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .env_remove("LD_LIBRARY_PATH")
        .run_with(config.to_string())
}

/// The links, qdiscs and files that belong to pods.
fn footprint() -> String {
    let devices =
        sh("tc qdisc | grep -v -e 'dev lo' -e 'dev cni0' || true; ip -o link | cut -d: -f2");
    let devices: Vec<_> = devices.lines().map(str::trim).filter(|line| *line != "cni0").collect();
    format!("{devices:?} {:?} {:?}", leases(), files::names("/var/lib/cni/flannel"))
}

fn parallel_adds_by_both_sets_get_different_addresses() {
    let (sets, chain) = ([native(), go()], list([bridge(json!({}))]));
    let pods: Vec<_> = (0..250).map(|number| Netns::new(&format!("pod{number}"))).collect();
    let all_at_once = |call: &(dyn Fn(usize, &Attachment) -> Value + Sync)| {
        thread::scope(|scope| {
            let start = |(number, pod): (usize, &Netns)| {
                let attachment = pod.attachment();
                scope.spawn(move || call(number, &attachment))
            };
            let calls: Vec<_> = pods.iter().enumerate().map(start).collect();
            calls.into_iter().map(|call| call.join().unwrap()).collect::<Vec<_>>()
        })
    };
    let results = all_at_once(&|number, pod| sets[number % 2].add(&chain, pod).unwrap());
    assert_eq!(BTreeSet::from_iter(results.iter().map(network::address)).len(), 250);
    for (pod, result) in pods.iter().zip(&results) {
        let lease = format!("/var/lib/cni/networks/net/{}", network::address(result));
        assert_eq!(fs::read_to_string(lease).unwrap(), format!("{}\r\neth0", pod.name()));
    }
    all_at_once(&|number, pod| sets[(number + 1) % 2].chain("DEL", &chain, pod, None).unwrap());
    assert_nothing_left();
}

fn a_second_add_leaves_the_first_attached() {
    let (chain, pod) = (k3s_chain(), Netns::new("pod"));
    native().add(&chain, &limited(&pod)).unwrap();
    let attached = footprint();

    native().add(&chain, &limited(&pod)).unwrap_err().fails_with("already has a link");
    let elsewhere = Attachment::new("pod", Netns::new("other").path());
    native().add(&chain, &elsewhere).unwrap_err().fails_with("already has 10.42.0.2");
    assert_eq!(footprint(), attached);

    native().del(&chain, &limited(&pod), None).unwrap();
    assert_nothing_left();
}

fn del_copes_with_a_dead_namespace_and_a_bad_configuration() {
    let (pod, limits) = (Netns::new("pod"), json!({"egressRate": 8000, "egressBurst": 80000}));
    let shaper = |keys| merged(json!({"type": "bandwidth"}), keys);
    native().add(&list([bridge(json!({})), shaper(limits)]), &pod.attachment()).unwrap();
    // What a crash between unmounting and unlinking leaves.
    sh("ip -n pod link delete eth0; umount /run/netns/pod");

    let ipam = json!({"type": "host-local", "subnet": "10.42.0.1/99"});
    let mistaken = list([
        json!({"type": "loopback"}),
        bridge(json!({"mtu": "large", "vlan": 7, "ipam": ipam})),
        shaper(json!({"egressRate": 1})),
    ]);
    native().del(&mistaken, &Attachment { args: "?".into(), ..pod.attachment() }, None).unwrap();
    assert_nothing_left();
}

fn flannels_del_needs_no_key_but_its_directory() {
    let (mut chain, pod) = (k3s_chain(), Netns::new("pod"));
    native().add(&chain, &pod.attachment()).unwrap();
    chain["plugins"][0] = json!({"type": "flannel", "delegate": [], "ipam": 1, "subnetFile": 1});
    native().del(&chain, &pod.attachment(), None).unwrap();
    assert_nothing_left();
}

/// A runtime repeats DEL until it succeeds, and keeps the pod until then.
fn del_succeeds_in_an_environment_that_add_refused() {
    let config = bridge(json!({"name": "net", "cniVersion": "1.1.0"})).to_string();
    let pod = Netns::new("pod");
    for (variable, value) in [("CNI_IFNAME", &b"net%d"[..]), ("CNI_ARGS", b"KEY=\xff")] {
        let call = |verb| {
            let mut command = native().command("bridge", verb, &pod.attachment());
            command.env(variable, OsStr::from_bytes(value)).run_with(&config)
        };
        call("ADD").fails_with(variable);
        call("DEL").ok();
    }
    assert_nothing_left();
}

fn del_fails_if_it_cannot_list_the_leases() {
    let config = json!({"name": "net", "cniVersion": "1.1.0", "ipam": dual_stack()});
    let pod = Netns::new("pod");
    let call = |verb| native().command("host-local", verb, &pod.attachment());
    call("ADD").run_with(config.to_string()).ok();
    with_fault(&call("DEL"), "getdents64", "error=EIO", &config).fails_with("cannot list");
    call("DEL").run_with(config.to_string()).ok();
    assert_nothing_left();
}

fn a_call_gives_up_on_a_lock_that_stays_held() {
    const LOCK: &str = "/var/lib/cni/networks/net/lock";
    let config = bridge(json!({"name": "net", "cniVersion": "1.1.0"}));
    let pod = Netns::new("pod").attachment();
    files::write(LOCK, "");
    let held = fs::File::open(LOCK).unwrap();
    held.lock().unwrap();
    for verb in ["ADD", "DEL"] {
        // strace sends the alarm's signal at once, to spare the test the wait.
        let call = native().command("bridge", verb, &pod);
        let output = with_fault(&call, "flock", "signal=ALRM", &config).fails_with(LOCK);
        assert_eq!(output.json()["code"], 11);
        assert_nothing_left();
    }
    drop(held);
    with_fault(
        &native().command("bridge", "ADD", &pod),
        "?alarm,?setitimer",
        "delay_exit=1",
        &config,
    )
    .ok();
    sh("grep -E 'alarm.30.|tv_sec=30' /tmp/trace");
}
