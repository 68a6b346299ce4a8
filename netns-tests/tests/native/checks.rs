//! CRI-O and Nomad send CHECK when they restart, and kill each workload that fails it. So wherever
//! upstream's plugins pass on a pod of their own, every pod must pass.

use std::fs::File;

use cni_shim_lab::Component::{Plugins19, Shim};
use cni_shim_lab::{Attachment, Caller, Netns, Run, StableDir, Test, sh};
use serde_json::{Value, json};

use crate::support::*;

/// The bursts that containerd and CRI-O send with every rate, in bits.
const CONTAINERD_BURST: u64 = u32::MAX as u64;
const CRIO_BURST: u64 = 8 * u32::MAX as u64 - 1;

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(each_set_passes_the_others_limits),
        Test::new(a_change_to_a_pod_fails_no_more_than_with_go),
        Test::new(a_held_lock_fails_no_check),
    ];
    for iptables in ["nft", "legacy"] {
        tests.push(Test::case(pods_outlive_flushes_and_switches, iptables).needs([Shim]));
    }
    tests.into_iter().map(on_node).collect()
}

struct Workload {
    pod: Attachment,
    added: Value,
}

impl Workload {
    fn start(caller: &Caller, pod: Attachment) -> Self {
        Self { added: caller.add(&chain(), &pod).unwrap(), pod }
    }

    /// The plugin's words, if it fails.
    fn check(&self, caller: &Caller) -> Result<(), String> {
        let failure = |output: cni_shim_lab::Output| format!("{:?}: {}", self.pod, output.stdout);
        caller.check(&chain(), &self.pod, &self.added).map_err(failure)
    }
}

fn chain() -> Value {
    list([
        bridge(json!({"ipMasq": true})),
        json!({"type": "portmap", "capabilities": {"portMappings": true}}),
        json!({"type": "bandwidth", "capabilities": {"bandwidth": true}}),
    ])
}

fn limited_to(name: &str, rate: u64, burst: u64) -> Attachment {
    let limits = json!({
        "ingressRate": rate, "ingressBurst": burst, "egressRate": rate, "egressBurst": burst,
    });
    Netns::new(name).attachment().with_capability("bandwidth", limits)
}

/// Kubernetes takes rates from 1 kbit/s to 1 Pbit/s.
fn each_set_passes_the_others_limits() {
    let rates = [1_000, 1_000_000, 15_500_000, 100_000_000, 1 << 30, 40e9 as u64, 1e15 as u64];
    let [bridge, _, bandwidth] = [0, 1, 2].map(|index| chain()["plugins"][index].clone());
    let (bridge, shaper) = (list([merged(bridge, json!({"ipMasq": false}))]), list([bandwidth]));
    for (adder, checker, name) in [(native(), go(), "native"), (go(), native(), "go")] {
        for (rate, burst) in rates.iter().flat_map(|it| [(it, CONTAINERD_BURST), (it, CRIO_BURST)])
        {
            let pod = limited_to(&format!("{name}-{rate}-{burst}"), *rate, burst);
            let linked = native().add(&bridge, &pod).unwrap();
            let added = adder.chain("ADD", &shaper, &pod, Some(&linked)).unwrap();
            assert!(checker.check(&shaper, &pod, &added).is_ok(), "{}", pod.container_id);
        }
    }
}

/// Upstream passes after each of these. `$port` is the host's end of the pod's veth pair.
fn a_change_to_a_pod_fails_no_more_than_with_go() {
    let pods = [(go(), "go"), (native(), "native")]
        .map(|(caller, name)| Workload::start(&caller, limited_to(name, 100_000_000, CRIO_BURST)));
    for change in [
        "ip -n $pod route replace default via 10.42.0.254",
        "ip -n $pod address add 10.9.0.2/24 dev eth0; ip -n $pod link set eth0 mtu 1300",
        "tc qdisc delete dev $port root",
        "tc qdisc delete dev $port ingress",
        "ip link set $port down; ip link set $port alias ''",
        "ip address flush cni0",
    ] {
        for Workload { pod, added } in &pods {
            sh(format!(
                "pod={} port={}; {change}",
                pod.container_id, added["interfaces"][1]["name"]
            ));
        }
        for (pod, checker) in pods.iter().flat_map(|pod| [(pod, go()), (pod, native())]) {
            assert_eq!(pod.check(&checker), Ok(()), "{change}, {checker:?}");
        }
    }
}

/// Upstream's CHECK waits for as long as it takes, and then passes.
fn a_held_lock_fails_no_check() {
    let pod = Workload::start(&native(), Netns::new("pod").attachment());
    let lock = File::open("/var/lib/cni/networks/net/lock").unwrap();
    lock.lock().unwrap();
    assert_eq!(pod.check(&native()), Ok(()));
}

fn pods_outlive_flushes_and_switches(iptables: &str) {
    sh(format!(
        "for name in iptables ip6tables; do ln -sfn /usr/sbin/$name-{iptables} /etc/alternatives/$name; done
         iptables --version | grep -q {}",
        if iptables == "nft" { "nf_tables" } else { "legacy" }
    ));
    let dir = StableDir::new("/opt/cni/bin");
    // One pod as CRI-O starts it, and one as Nomad does.
    let start = |name: &str, port: u16| {
        let ports = json!([{"hostPort": port, "containerPort": 80, "protocol": "tcp"}]);
        let job = Netns::new(&format!("{name}-job")).attachment();
        [limited_to(name, 100_000_000, CRIO_BURST), job.with_capability("portMappings", ports)]
            .map(|pod| Workload::start(&dir.caller(), pod))
    };
    let mut install = dir.command(["install", "--no-trial", "--only"]);
    install.arg("bandwidth,bridge,host-local,portmap").arg(Plugins19.path()).run().ok();
    let upstreams = start("go", 8001);
    dir.run(["install", "--native", "--no-trial"]);
    let natives = start("native", 8002);

    let mut compared = 0;
    let mut assert_no_worse_than_go = |step: &str, pods: &[Workload]| {
        for (upstreams, pod) in upstreams.iter().zip(pods) {
            if upstreams.check(&go()).is_ok() {
                assert_eq!(upstreams.check(&dir.caller()), Ok(()), "{step}");
                assert_eq!(pod.check(&dir.caller()), Ok(()), "{step}");
                compared += 1;
            }
        }
    };
    let flushes = ["nft flush table inet cni_shim", "iptables -t nat -F PREROUTING"];
    for step in flushes {
        sh(step);
        assert_no_worse_than_go(step, &natives);
    }
    dir.run(["rollback", "--no-trial"]);
    assert_no_worse_than_go("rollback", &natives);
    sh("nft flush ruleset");
    assert_no_worse_than_go("nft flush ruleset", &natives);
    dir.run(["uninstall", "--force"]);
    // Upstream's portmap cannot see a native hostPort, which is why this takes `--force`.
    assert_no_worse_than_go("uninstall", &natives[..1]);
    // Only iptables-nft loses upstream's hostPorts in that flush.
    assert_eq!(compared, if iptables == "nft" { 8 } else { 9 });
}
