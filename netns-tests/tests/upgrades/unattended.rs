//! A k3s node on which nobody runs a command after `install`, whatever happens to it.

use std::{env, fs};

use cni_shim_lab::Component::{self, Containerd2, Plugins11, Plugins19};
use cni_shim_lab::k3s::{DEFAULT_DATA_DIR, Release};
use cni_shim_lab::traffic::{self, NODE, Protocol::Tcp, Server, reach};
use cni_shim_lab::{
    Containerd, K3s, Netns, Pod, PodSpec, Test, cache, files, leftovers, records, sh, wait_for,
};
use serde_json::{Value, json};

use crate::support::{k3s_network, on_node};

const LEASES: &str = "/var/lib/cni/networks/cbr0";

/// What differs between a plain node and one with multus.
pub struct Scene<'a> {
    pub k3s: &'a K3s,
    pub containerd: Containerd,
    pub lan: &'a Netns,
    /// The network of k3s's pods.
    pub network: Value,
    pub release: &'a dyn Fn(&str, Component) -> Release,
    /// Makes the runtime use a network.
    pub configure: &'a dyn Fn(&mut Containerd, &Value),
    pub spec: &'a dyn Fn(&str) -> PodSpec,
}

impl Scene<'_> {
    /// The fates follow from a hash of the cycle's number, so that a failure can be repeated. Time
    /// passes by ageing the files of dead pods.
    pub fn soak(mut self, quick_cycles: u64) {
        let cycles = env::var("LAB_SOAK")
            .map_or(quick_cycles, |it| it.parse().ok().filter(|it| *it > 1).unwrap_or(2000));
        let dir = self.k3s.stable_dir();
        let keeper = self.containerd.run(&(self.spec)("keeper").host_port(Tcp, 9000, 80));
        let _server = Server::start("keeper", &keeper.netns, 80);
        let (mut live, mut crashed) = (Vec::<Pod>::new(), Vec::new());
        for cycle in 0..cycles {
            let dice = (cycle + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
            let set = [Plugins11, Plugins19][(dice / 16 % 2) as usize];
            match dice % 16 {
                0 => drop(sh("iptables -t nat -F")),
                1 => {
                    let staged = dir.path().join("portmap.tmp");
                    files::copy_program(set.path().join("portmap"), &staged);
                    fs::rename(staged, dir.path().join("portmap")).unwrap();
                }
                2 if cycle % 4 == 0 || cycles < 100 => {
                    self.k3s.upgrade(&(self.release)(&format!("r{cycle}"), set)).unwrap()
                }
                3 | 4 => {
                    let mut network = self.network.clone();
                    let plugins = network["plugins"].as_array_mut().unwrap();
                    plugins.truncate(1 + (dice / 32 % 3) as usize);
                    plugins.extend((dice % 16 == 4).then(|| json!({"type": "firewall"})));
                    (self.configure)(&mut self.containerd, &network);
                }
                _ => {}
            }
            let spec =
                (self.spec)(&format!("pod{cycle}")).host_port(Tcp, 10_000 + cycle as u16, 80);
            live.push(self.containerd.run(&spec.bandwidth("100M", "100M")));

            if live.len() > 3 {
                let pod = live.remove((dice / 96 % 4) as usize);
                if (dice / 384).is_multiple_of(6) {
                    // multus's daemon may hold the namespace, and so its link, for two more minutes.
                    pod.netns.sh("ip link delete eth0");
                    pod.netns.crash();
                    self.age(&pod);
                    crashed.push(pod.id);
                } else {
                    self.containerd.delete(&pod);
                }
            }
            if cycle % 10 == 9 {
                dir.make_heal_due();
            }
            for pod in live.iter().chain([&keeper]) {
                let lease = fs::read_to_string(format!("{LEASES}/{}", pod.address));
                assert!(lease.is_ok_and(|it| it.starts_with(&pod.id)), "cycle {cycle}: {pod:?}");
            }
        }

        live.iter().for_each(|pod| self.containerd.delete(pod));
        let mut passing = 0..;
        let mut pass_a_pod = || {
            dir.wait_for_heal();
            dir.make_heal_due();
            let spec = (self.spec)(&format!("last{}", passing.next().unwrap()));
            self.containerd.delete(&self.containerd.run(&spec));
            dir.wait_for_heal();
        };
        pass_a_pod();
        assert_eq!(reach(self.lan, Tcp, (NODE, 9000)).server, "keeper");
        self.containerd.delete(&keeper);
        wait_for("nothing to be left", || {
            pass_a_pod();
            let left = (leftovers(), files::names(cache::RUNTIME), files::names(cache::MULTUS));
            println!("{left:?}");
            left == Default::default()
        });
        println!("{cycles} life cycles, {} crashes", crashed.len());
    }

    fn age(&self, pod: &Pod) {
        let dir = self.k3s.stable_dir();
        sh(format!(
            "grep -rl {0} /var/lib/cni | xargs -r touch -cd '1 hour ago'
             find /var/lib/cni -name '*{0}*' | xargs -r touch -cd '1 hour ago'",
            pod.id
        ));
        records::age(&dir.path().join(".cni-shim/attachments").join(&pod.id), 3600);
    }
}

pub fn tests() -> Vec<Test> {
    let test = Test::new(soak_with_no_command);
    vec![on_node(test).needs([Containerd2])]
}

fn soak_with_no_command() {
    let k3s = &K3s::install(DEFAULT_DATA_DIR, &Release::new("first", Plugins19));
    let (network, lan) = (k3s_network(), &traffic::lan());
    let containerd = Containerd::start_in(Containerd2, k3s.layout(), &network);
    k3s.stable_dir().run(["install"]);
    let (release, configure) = (&Release::new, &Containerd::set_network);
    Scene { k3s, containerd, lan, network, release, configure, spec: &PodSpec::new }.soak(20);
}
