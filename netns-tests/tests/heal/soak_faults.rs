//! `heal` runs in a loop beside real containerd, while DELs fail, crawl and hang.
//!
//! The range has six addresses, so one that is freed too early is soon given out again.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, RwLock};
use std::time::Duration;
use std::{env, fs, thread};

use cni_shim_lab::Component::Containerd2;
use cni_shim_lab::traffic::{NODE, Protocol::Tcp, Server, probe};
use cni_shim_lab::{
    Containerd, Pod, PodSpec, Test, assert_nothing_left, files, leases, sh, wait_for,
};
use serde_json::json;

use crate::iptables::with_kind;
use crate::site::{BIN_DIR, LEASES, Maker, POD_PORT, REFUSAL, Site, on_node, outcomes, plant};

const FAULTS: &str = "/run/faults";

pub fn tests() -> Vec<Test> {
    [Maker::Iptables, Maker::Legacy]
        .map(|maker| on_node(Test::case(no_rule_leads_astray, maker)).needs([Containerd2]))
        .into()
}

struct Live {
    pod: Pod,
    port: u16,
    _server: Server,
}

/// `maker` is the runtime's iptables. heal's own is always the other kind.
fn no_rule_leads_astray(maker: Maker) {
    let steps: u64 = if env::var_os("LAB_SOAK").is_some() { 600 } else { 24 };
    let is_legacy = maker == Maker::Legacy;
    let own = if is_legacy { Maker::Iptables } else { Maker::Legacy };
    let site = Site::unmanaged(own).with_firewall().with_last_address(7);
    for plugin in ["portmap", "firewall"] {
        let fault = format!("{FAULTS}/{plugin}-$CNI_CONTAINERID");
        // A hung DEL goes on once its fault is lifted, unless it has been killed.
        plant(
            plugin,
            &format!(
                "case $(cat {fault} 2>/dev/null) in fail) {REFUSAL};; slow) sleep 0.5;;
             hang) while [ -e {fault} ]; do sleep 0.05; done;; esac"
            ),
        );
    }
    site.take_over_with(&["portmap", "firewall"]);
    let start = || {
        let containerd = || Containerd::start(Containerd2, BIN_DIR, &site.list);
        with_kind(if is_legacy { "legacy" } else { "nft" }, "/opt/runtime", containerd)
    };
    let mut containerd = Some(start());
    let live = RwLock::new(Vec::<Live>::new());
    let (is_over, connections, lost) =
        (AtomicBool::new(false), AtomicUsize::new(0), Mutex::new(Vec::new()));

    thread::scope(|scope| {
        let healer = scope.spawn(|| {
            let (mut runs, mut freed) = (0, 0);
            while !is_over.load(Relaxed) {
                let report = site.try_heal().json();
                // Nothing flushes any rule here, so a lost one was taken by heal itself.
                assert!(!outcomes(&report, "lost-rules").contains(&"done"), "{report:#}");
                runs += 1;
                freed += outcomes(&report, "dead-pod").iter().filter(|it| **it == "done").count();
            }
            println!("{steps} steps, {runs} runs of heal, {freed} dead pods freed");
        });
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                for Live { pod, port, .. } in live.read().unwrap().iter() {
                    connections.fetch_add(1, Relaxed);
                    lost.lock().unwrap().extend(connect(&site, pod, *port).err());
                }
                thread::sleep(Duration::from_millis(20));
            }
        });
        let _end = End(&is_over);

        let (mut dead, mut owners) = (Vec::<String>::new(), BTreeMap::new());
        for step in 0..steps {
            let dice = (step + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
            let count = live.read().unwrap().len();
            let pick = |from: usize| (dice / 10) as usize % from;
            match dice % 10 {
                0 => containerd = containerd.is_none().then(start),
                1 => drop(sh(format!("rm -rf {FAULTS}"))),
                2..=4 if count > 0 => {
                    let Live { pod, .. } = live.write().unwrap().remove(pick(count));
                    let (plugin, fault) =
                        (["portmap", "firewall"][pick(2)], ["fail", "slow", "hang"][pick(3)]);
                    files::write(format!("{FAULTS}/{plugin}-{}", pod.id), fault);
                    match &containerd {
                        Some(containerd) if dice % 10 == 2 && fault != "hang" => {
                            drop(containerd.stop(&pod.id))
                        }
                        _ => {}
                    }
                    if fs::exists(pod.netns.path()).unwrap() {
                        pod.netns.crash();
                    }
                    dead.push(pod.id);
                }
                // The runtime's own DEL comes late, perhaps while heal is at work on that pod.
                5 if !dead.is_empty() && containerd.is_some() => {
                    let id = dead.remove(pick(dead.len()));
                    sh(format!("sed -i s/hang/slow/ {FAULTS}/*-{id} 2>/dev/null || :"));
                    containerd.iter().for_each(|it| drop(it.stop(&id)));
                }
                _ => {
                    let runtime = containerd.get_or_insert_with(start);
                    let port = 10_000 + step as u16;
                    match runtime.try_run(
                        &PodSpec::new(&format!("pod{step}")).host_port(Tcp, port, POD_PORT),
                    ) {
                        Ok(pod) => {
                            owners.insert(port, pod.id.clone());
                            let _server = Server::start(&pod.id, &pod.netns, POD_PORT);
                            sh(format!("ip neighbour flush to {}", pod.address));
                            site.assert_serves(port, &pod.id);
                            live.write().unwrap().push(Live { pod, port, _server });
                        }
                        Err(error) => {
                            assert!(error.contains("no IP addresses available"), "{error}")
                        }
                    }
                }
            }
            assert_rules_lead_to_their_pods(is_legacy, &owners);
            assert_eq!(*lost.lock().unwrap(), [""; 0], "after step {step}");
            assert!(!healer.is_finished());
        }
    });
    println!("{} connections", connections.load(Relaxed));

    let containerd = containerd.unwrap_or_else(start);
    live.into_inner().unwrap().iter().for_each(|it| containerd.delete(&it.pod));
    wait_for("a run that finds nothing", || site.try_heal().json()["items"] == json!([]));
    assert_nothing_left();
    assert_eq!(
        (sh("iptables-legacy-save; iptables-nft-save").matches("10.42.").count(), leases().len()),
        (0, 0)
    );
}

/// A refusal or another pod's answer is a lost connection. On a loaded machine an answer may only
/// be late.
fn connect(site: &Site, pod: &Pod, port: u16) -> Result<(), String> {
    let connect =
        || std::net::TcpStream::connect_timeout(&(NODE, port).into(), Duration::from_secs(20));
    site.lan.enter(connect).map_err(|error| format!("{port}: {error}"))?;
    match probe(&site.lan, Tcp, (NODE, port)) {
        Some(answer) if answer.server != pod.id => Err(format!("{port}: {answer:?}")),
        _ => Ok(()),
    }
}

/// The leases are read first: a rule that is there afterwards has had its lease all along.
fn assert_rules_lead_to_their_pods(is_legacy: bool, owners: &BTreeMap<u16, String>) {
    let read =
        |name: String| (fs::read_to_string(format!("{LEASES}/{name}")).unwrap_or_default(), name);
    let lessees = BTreeMap::from_iter(
        files::names(LEASES).into_iter().map(read).map(|(id, name)| (name, id)),
    );
    let (own, other) = if is_legacy { ("legacy", "nft") } else { ("nft", "legacy") };
    for rule in sh(format!("iptables-{own}-save")).lines() {
        let after = |flag| rule.split(' ').skip_while(|word| *word != flag).nth(1);
        let address = |text: &str| text.split([':', '/']).next().unwrap().to_owned();
        if let Some((to, port)) = after("--to-destination").zip(after("--dport")) {
            let owner = &owners[&port.parse().unwrap()];
            assert!(
                lessees.get(&address(to)).is_some_and(|it| it.starts_with(owner)),
                "{rule}: {lessees:?}"
            );
        } else if let Some(source) = after("-s").filter(|_| rule.starts_with("-A CNI-FORWARD")) {
            assert!(lessees.contains_key(&address(source)), "{rule}: {lessees:?}");
        }
    }
    assert!(!sh(format!("iptables-{other}-save")).contains("CNI-"));
}

/// Lifts the faults and ends the other threads, even after a panic.
struct End<'a>(&'a AtomicBool);

impl Drop for End<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(FAULTS);
        self.0.store(true, Relaxed);
    }
}
