//! Upstream's flannel, multus and whereabouts on the k3s model, against a real API server.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use cni_shim_lab::Component::{self, Containerd2, Plugins11, Plugins19, Upstream};
use cni_shim_lab::containerd::Layout;
use cni_shim_lab::k3s::{DEFAULT_DATA_DIR, Release};
use cni_shim_lab::traffic::{self, Protocol::Tcp, Server, reach};
use cni_shim_lab::{Containerd, Daemon, K3s, Kube, Netns, Pod, PodSpec, Run, Test};
use cni_shim_lab::{assert_nothing_left, files, network, wait_for};
use serde_json::{Value, json};

use crate::support::{assert_follows, assert_reachable, on_node};
use crate::unattended::Scene;

pub fn tests() -> Vec<Test> {
    let tests = [
        Test::new(thin).needs([Upstream("multus")]),
        Test::new(thick).needs([Upstream("multus-shim"), Upstream("multus-daemon")]),
        Test::new(a_pod_is_torn_down_after_multus_is_removed).needs([Upstream("multus")]),
        Test::new(soak_with_no_command).needs([Upstream("multus-shim"), Upstream("multus-daemon")]),
    ];
    let upstream = [Upstream("flannel"), Upstream("whereabouts"), Containerd2];
    tests.map(|test| on_node(test).needs(upstream).needs(Kube::NEEDS)).into()
}

fn thin() {
    let node = Node::start("multus");
    let dir = node.k3s.stable_dir();
    for (plugin, banner) in [("multus", "meta-plugin"), ("whereabouts", "whereabouts")] {
        let by_hand = Command::new(dir.path().join(plugin)).run().ok();
        assert!(by_hand.says(banner), "{by_hand:?}");
        assert_eq!(by_hand.stderr, Command::new(Upstream(plugin).path()).run().stderr);
    }

    node.pods_live_through_an_upgrade(&node.thin_multus());
}

fn a_pod_is_torn_down_after_multus_is_removed() {
    let node = Node::start("multus");
    let layout = Layout { conflist: node.multus_conf(), ..node.k3s.layout() };
    let mut containerd = Containerd::start_in(Containerd2, layout, &node.thin_multus());
    let _held_off = node.k3s.stable_dir().hold_heal_off();
    let pod = containerd.run(&node.spec("web").host_port(Tcp, 8080, 80));
    assert_eq!(node.allocations(), 1);

    fs::remove_file(node.multus_conf()).unwrap();
    containerd.layout = node.k3s.layout();
    containerd.set_network(&network::flannel_chain("1.0.0"));
    containerd.delete(&pod);
    assert_eq!(node.allocations(), 0);
    assert_nothing_left();
}

fn soak_with_no_command() {
    let node = Node::start("multus-shim");
    let mut daemon = node.start_multus_daemon();
    let generated = || fs::read_to_string(node.multus_conf()).ok()?.parse::<Value>().ok();
    daemon.wait_until(|| generated().is_some());
    let layout = Layout { conflist: node.multus_conf(), ..node.k3s.layout() };
    let containerd = Containerd::start_in(Containerd2, layout, &generated().unwrap());
    // multus reads this file at each ADD.
    let configure = &|_: &mut Containerd, network: &Value| {
        let conflist = node.k3s.layout().conflist;
        files::write(conflist.with_extension("new"), network.to_string());
        fs::rename(conflist.with_extension("new"), conflist).unwrap();
    };
    let (k3s, lan, network) = (&node.k3s, &node.lan, network::flannel_chain("1.0.0"));
    let spec = &|name: &str| node.spec(name);
    Scene { k3s, containerd, lan, network, release: &release, configure, spec }.soak(12);
    assert_eq!(node.allocations(), 0);
}

fn thick() {
    let node = Node::start("multus-shim");
    let mut daemon = node.start_multus_daemon();
    let generated = || fs::read_to_string(node.multus_conf()).ok()?.parse::<Value>().ok();
    daemon.wait_until(|| generated().is_some());

    node.pods_live_through_an_upgrade(&generated().unwrap());
}

fn release(name: &str, set: Component) -> Release {
    Release::new(name, set).with("flannel", Upstream("flannel").path())
}

pub struct Node {
    pub k3s: K3s,
    pub kube: Kube,
    lan: Netns,
}

impl Node {
    /// The add-ons arrive as their installers leave them, and then come under the table.
    pub fn start(multus: &'static str) -> Self {
        let k3s = K3s::install(DEFAULT_DATA_DIR, &release("old", Plugins11));
        let dir = k3s.stable_dir();
        files::write(k3s.layout().conflist, network::flannel_chain("1.0.0").to_string());
        let add_ons = [
            Upstream(multus).path(),
            Upstream("whereabouts").path(),
            Plugins19.path().join("macvlan"),
        ];
        let name = |program: &Path| program.file_name().unwrap().to_str().unwrap().to_owned();
        for program in &add_ons {
            files::copy_program(program, dir.path().join(name(program)));
        }
        dir.run(["install"]);
        for program in &add_ons {
            assert!(files::same_content(dir.which(&name(program)), program));
            assert!(!files::same_content(dir.path().join(name(program)), program));
        }

        network::write_flannel_subnet();
        let lan = traffic::lan();
        lan.sh("ip address add 172.17.0.1/24 dev eth0");
        let node = Self { k3s, kube: Kube::start(), lan };
        node.define_lan_network();
        node
    }

    fn define_lan_network(&self) {
        let whereabouts = "whereabouts.cni.cncf.io";
        for definition in [
            crd(
                "k8s.cni.cncf.io",
                "v1",
                "NetworkAttachmentDefinition",
                "network-attachment-definitions",
            ),
            crd(whereabouts, "v1alpha1", "IPPool", "ippools"),
            crd(
                whereabouts,
                "v1alpha1",
                "OverlappingRangeIPReservation",
                "overlappingrangeipreservations",
            ),
        ] {
            self.kube.create(&definition);
        }
        wait_for("the definitions", || {
            let kinds = "network-attachment-definitions,ippools,overlappingrangeipreservations";
            self.kube.kubectl().args(["get", kinds]).run().success()
        });

        self.define_network("lan", "172.17.0.0/24", &["172.17.0.0/25"]);
    }

    /// A macvlan on the LAN, with addresses from whereabouts.
    pub fn define_network(&self, name: &str, range: &str, exclude: &[&str]) {
        let settings = self.k3s.layout().conflist.with_file_name("whereabouts.d/whereabouts.conf");
        files::write(&settings, json!({"datastore": "kubernetes"}).to_string());
        let config = json!({
            "cniVersion": "1.0.0",
            "type": "macvlan",
            "master": "lan0",
            "ipam": {
                "type": "whereabouts",
                "range": range,
                "exclude": exclude,
                "configuration_path": settings,
                "kubernetes": {"kubeconfig": Kube::KUBECONFIG},
            },
        });
        self.kube.create(&json!({
            "apiVersion": "k8s.cni.cncf.io/v1",
            "kind": "NetworkAttachmentDefinition",
            "metadata": {"name": name},
            "spec": {"config": config.to_string()},
        }));
    }

    /// In a root of its own with the mounts of upstream's DaemonSet. Of the stable directory's
    /// surroundings it sees nothing.
    pub fn start_multus_daemon(&self) -> Daemon {
        let (root, stable) = (Path::new("/var/lib/multus-pod"), self.k3s.stable_dir());
        let config = json!({
            "chrootDir": "/hostroot",
            "binDir": stable.path(),
            "socketDir": "/host/run/multus",
            "cniVersion": "1.0.0",
            "cniConfigDir": "/host/etc/cni/net.d",
            "multusAutoconfigDir": "/host/etc/cni/net.d",
            "multusConfigFile": "auto",
            "logLevel": "verbose",
            "logToStderr": true,
        });
        files::write(root.join("daemon-config.json"), config.to_string());
        files::write(root.join("etc/passwd"), "root:x:0:0::/:\n");
        files::copy_program(Upstream("multus-daemon").path(), root.join("multus-daemon"));
        // The first namespace makes /run/netns a mount point, which has to precede the daemon.
        Netns::new("first").delete();

        let script = r#"
            bind() { mkdir -p "./$2"; mount --rbind "$1" "./$2"; }
            bind / hostroot; bind /run host/run; bind /proc proc; bind /dev dev; bind "$0" "$0"
            bind /run/netns var/run/netns; bind "$1" host/etc/cni/net.d
            mkdir -p /var/lib/cni/multus; bind /var/lib/cni/multus var/lib/cni/multus
            exec chroot . /multus-daemon -config /daemon-config.json"#;
        let mut command = Command::new("unshare");
        command.args(["--mount", "--propagation=slave", "sh", "-ec", script]).arg(stable.path());
        command.arg(self.multus_conf().parent().unwrap());
        self.kube.as_in_cluster(command.current_dir(root).env("MULTUS_NODE_NAME", "node"), root);
        Daemon::start(&mut command)
    }

    pub fn thin_multus(&self) -> Value {
        json!({
            "cniVersion": "1.0.0",
            "name": "multus",
            "type": "multus",
            "capabilities": {"portMappings": true},
            "kubeconfig": Kube::KUBECONFIG,
            "binDir": self.k3s.stable_dir().path(),
            "delegates": [network::flannel_chain("1.0.0")],
        })
    }

    pub fn multus_conf(&self) -> PathBuf {
        self.k3s.layout().conflist.with_file_name("00-multus.conf")
    }

    fn pods_live_through_an_upgrade(&self, multus: &Value) {
        let layout = Layout { conflist: self.multus_conf(), ..self.k3s.layout() };
        let containerd = Containerd::start_in(Containerd2, layout, multus);

        let before = self.run_pod(&containerd, "before");
        self.assert_on_both_networks(&before);
        let new = release("new", Plugins19);
        self.k3s.upgrade(&new).unwrap();
        assert_follows(&self.k3s, &new, &containerd, self.run_pod(&containerd, "early"));
        let after = self.run_pod(&containerd, "after");

        let pods = [(before, "old"), (after, "new")];
        pods.iter().for_each(|(pod, _)| self.assert_on_both_networks(pod));
        for (index, (pod, release)) in pods.iter().enumerate() {
            assert_eq!(self.allocations(), pods.len() - index);
            containerd.delete(pod);
            for verb in ["ADD", "DEL"] {
                let served = self.k3s.served(verb, &pod.id);
                assert_eq!(served.keys().collect::<Vec<_>>(), [release], "{verb}");
                assert!(served[*release].contains("flannel"));
            }
        }
        assert_eq!(self.allocations(), 0);
        assert_eq!(self.kube.get(&["overlappingrangeipreservations", "-A"])["items"], json!([]));
        assert_nothing_left();
        self.k3s.assert_only_plugins_ran();
    }

    fn run_pod(&self, containerd: &Containerd, name: &str) -> Pod {
        containerd.run(&self.spec(name))
    }

    fn spec(&self, name: &str) -> PodSpec {
        self.spec_on(name, "lan")
    }

    pub fn spec_on(&self, name: &str, networks: &str) -> PodSpec {
        let object = self.kube.create(&json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "annotations": {"k8s.v1.cni.cncf.io/networks": networks}},
            "spec": {"nodeName": "node", "containers": [{"name": "main", "image": "unused"}]},
        }));
        PodSpec::with_uid(name, object["metadata"]["uid"].as_str().unwrap())
    }

    fn assert_on_both_networks(&self, pod: &Pod) {
        assert_reachable(pod);
        let net1 = pod.netns.try_sh("ip -json -4 address show net1").ok().json();
        let address: IpAddr = net1[0]["addr_info"][0]["local"].as_str().unwrap().parse().unwrap();
        assert!(
            matches!(address, IpAddr::V4(v4) if matches!(v4.octets(), [172, 17, 0, 128..=254])),
            "{address}"
        );
        let _server = Server::start(&pod.id, &pod.netns, 80);
        assert_eq!(reach(&self.lan, Tcp, (address, 80)).server, pod.id);
    }

    fn allocations(&self) -> usize {
        let pools = self.kube.get(&["ippools", "-A"]);
        pools["items"][0]["spec"]["allocations"].as_object().unwrap().len()
    }
}

fn crd(group: &str, version: &str, kind: &str, plural: &str) -> Value {
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}],
        },
    })
}
