//! `heal` runs in a loop, with no grace, while pods come, go and crash at random.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::{env, fs, thread};

use cni_shim_lab::traffic::{NODE, Protocol::Tcp, probe};
use cni_shim_lab::{Netns, Test, assert_nothing_left, cache, files, sh, wait_for};
use serde_json::{Value, json};

use crate::site::{
    BIN_DIR, LEASES, Maker, Site, Workload, attachment, generated_id, on_node, outcomes,
};

const WORKERS: usize = 4;

pub fn tests() -> Vec<Test> {
    [Maker::Native, Maker::Nftables]
        .map(|maker| on_node(Test::case(pods_churn_and_crash, maker)))
        .into()
}

struct Churn {
    site: Site,
    maker: Maker,
    /// The addresses of the pods that are up.
    in_use: Mutex<BTreeSet<IpAddr>>,
}

fn pods_churn_and_crash(maker: Maker) {
    let cycles = match (env::var_os("LAB_SOAK"), maker) {
        (None, _) => 16,
        (Some(_), Maker::Native) => 2000,
        (Some(_), _) => 200,
    };
    // In so small a range, an address that is freed by mistake is soon given out again.
    let mut site = Site::new(maker).with_last_address(40);
    site.list["plugins"][0]["ipMasq"] = (maker == Maker::Native).into();
    let churn = Churn { site, maker, in_use: Mutex::default() };
    let keeper = churn.start("keeper", 9000);
    let (next, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));

    thread::scope(|scope| {
        let healer = scope.spawn(|| {
            let (mut runs, mut freed) = (0, 0);
            while !is_over.load(Relaxed) {
                let output = churn.site.dir.try_run(["heal", "--grace", "0s", "--json"]);
                let report = output.json();
                assert!(report["items"].is_array(), "{output:?}");
                // Nothing flushes any rule here, so a lost one was taken by heal itself.
                assert!(
                    outcomes(&report, "lost-rules").iter().all(|it| *it == "left"),
                    "{report:#}"
                );
                (runs, freed) = (runs + 1, freed + outcomes(&report, "dead-pod").len());
            }
            println!("{cycles} life cycles, {runs} runs of heal, {freed} dead pods");
        });
        let work = || {
            while let number = next.fetch_add(1, Relaxed)
                && number < cycles
                && !healer.is_finished()
            {
                churn.life_cycle(number);
                churn.assert_whole(&keeper, 9000);
            }
        };
        let workers =
            thread::scope(|scope| [(); WORKERS].map(|()| scope.spawn(work)).map(|it| it.join()));
        is_over.store(true, Relaxed);
        assert!(workers.iter().all(Result::is_ok));
    });

    churn.site.delete(keeper);
    wait_for("a run that finds nothing", || churn.site.heal()["items"] == json!([]));
    assert_nothing_left();
    assert_eq!(files::names(cache::RUNTIME), [""; 0]);
}

impl Churn {
    fn start(&self, name: &str, port: u16) -> Workload {
        let has_room = || cni_shim_lab::leases().len() < 39 - WORKERS;
        wait_for("heal to free an address", has_room);
        let pod = self.site.start(name, Some(port));
        // Under load the node can miss the one ARP announcement of Go's bridge, and keep the MAC of
        // the last pod with this address.
        if self.maker != Maker::Native {
            sh(format!("ip neighbour flush to {}", pod.address()));
        }
        assert!(
            self.in_use.lock().unwrap().insert(pod.address()),
            "{} was given twice",
            pod.address()
        );
        pod
    }

    /// The fates follow from a hash of the number, so that a failure can be repeated.
    fn life_cycle(&self, number: usize) {
        let dice = (number as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        let (name, port) = (generated_id(number), 10_000 + number as u16);
        if dice.is_multiple_of(7) {
            return self.crash_during_add(&name, port);
        }
        let pod = self.start(&name, port);
        if (dice / 7).is_multiple_of(2) {
            fs::remove_file(cache::path(cache::RUNTIME, &self.site.list, &pod.attachment)).unwrap();
        }
        let is_recorded = !(dice / 14).is_multiple_of(3);
        if !is_recorded {
            fs::remove_file(format!("{BIN_DIR}/.cni-shim/attachments/{name}")).unwrap();
        }
        self.assert_whole(&pod, port);
        self.site.dir.run(["attachments"]);
        self.assert_whole(&pod, port);

        self.in_use.lock().unwrap().remove(&pod.address());
        match dice / 42 % 4 {
            0 => drop(pod.crash()),
            1 => {
                let mut tail = self.site.list.clone();
                tail["plugins"].as_array_mut().unwrap().remove(0);
                self.site.dir.caller().del(&tail, &pod.attachment, Some(&pod.result)).unwrap();
                pod.crash();
            }
            _ => self.site.delete(pod),
        }
    }

    fn crash_during_add(&self, name: &str, port: u16) {
        wait_for("heal to free an address", || cni_shim_lab::leases().len() < 39 - WORKERS);
        let (netns, mut head): (_, Value) = (Netns::new(name), self.site.list.clone());
        head["plugins"].as_array_mut().unwrap().truncate(1);
        self.site.dir.caller().add(&head, &attachment(&netns, Some(port))).unwrap();
        netns.crash();
    }

    fn assert_whole(&self, pod: &Workload, port: u16) {
        let name = &pod.attachment.container_id;
        let lease = fs::read_to_string(format!("{LEASES}/{}", pod.address()));
        assert_eq!(lease.ok(), Some(format!("{name}\r\neth0")));
        // A loaded machine can miss one answer. A rule that is gone stays gone, or fails the healer.
        let answer = (0..40).find_map(|_| probe(&self.site.lan, Tcp, (NODE, port)));
        let evidence = || {
            let address = pod.address();
            sh(format!(
                "ip neighbour show {address}; ip -n {name} link; nft list ruleset | grep -wE '{address}|{port}' || :"
            ))
        };
        assert_eq!(answer.map(|it| it.server).as_ref(), Some(name), "{}", evidence());
    }
}
