//! After a bare `install`, with no timer and no command, calls have the node healed.

use cni_shim_lab::Component::{self, Containerd2, Containerd16, Plugins11, Plugins19};
use cni_shim_lab::traffic::{NODE, Protocol::Tcp, Server, probe};
use cni_shim_lab::{Containerd, PodSpec, Test, files, leases, records, sh};

use crate::iptables::with_kind;
use crate::site::{BIN_DIR, Maker, POD_PORT, Site, age_files, on_node};

pub fn tests() -> Vec<Test> {
    let mut tests = Vec::new();
    for release in [Containerd16, Containerd2] {
        tests.push(Test::case(a_full_range_takes_pods_again, release).needs([release]));
    }
    for way in ["rename", "cp"] {
        tests.push(
            Test::case(an_installer_is_noticed_at_the_next_pod, way)
                .needs([Containerd2, Plugins11]),
        );
    }
    tests.push(Test::new(no_heal_is_remembered).needs([Containerd2]));
    tests.push(Test::new(a_call_from_elsewhere_teaches_heal_nothing).needs([Containerd2]));
    tests.into_iter().map(on_node).collect()
}

/// Makes all that the node's pods have done `seconds` old.
pub fn age_pods(seconds: i64) {
    age_files();
    let dir = format!("{BIN_DIR}/.cni-shim/attachments");
    files::names(&dir).iter().for_each(|it| records::age(format!("{dir}/{it}").as_ref(), seconds));
}

fn a_full_range_takes_pods_again(release: Component) {
    let site = Site::unmanaged(Maker::Iptables).with_last_address(3);
    let containerd = Containerd::start(release, BIN_DIR, &site.list);
    assert!(site.dir.run(["install"]).says("no systemd for a timer"));
    ["one", "two"].iter().for_each(|name| containerd.run(&PodSpec::new(name)).netns.crash());

    // heal finds them within their grace, and asks to be run again when that ends.
    age_pods(114);
    site.dir.make_heal_due();
    containerd.try_run(&PodSpec::new("refused")).unwrap_err();
    let mut attempts = 0..;
    for _ in ["one", "two"] {
        cni_shim_lab::wait_for("a pod to start", || {
            site.dir.wait_for_heal();
            let name = format!("next{}", attempts.next().unwrap());
            containerd.try_run(&PodSpec::new(&name)).is_ok()
        });
    }
    let status = site.dir.run(["status"]);
    assert!(status.says("heal last ran at") && status.says("free the address"), "{status:?}");
}

fn an_installer_is_noticed_at_the_next_pod(way: &str) {
    let site = Site::unmanaged(Maker::Iptables);
    let containerd = Containerd::start(Containerd2, BIN_DIR, &site.list);
    let declared = Plugins19.path().join("portmap");
    files::write("/tmp/plugins.yaml", format!("plugins: [{{source: {declared:?}}}]"));
    site.dir.run(["apply", "/tmp/plugins.yaml"]);
    let entry = std::fs::read(format!("{BIN_DIR}/portmap")).unwrap();

    let older = Plugins11.path();
    if way == "cp" {
        sh(format!("cp {older:?}/portmap {BIN_DIR}"));
    } else {
        ["portmap", "tuning"]
            .iter()
            .for_each(|it| files::copy_program(older.join(it), format!("{BIN_DIR}/{it}")));
    }
    containerd.run(&PodSpec::new("next"));
    site.dir.wait_for_heal();

    assert!(std::fs::read(format!("{BIN_DIR}/portmap")).unwrap() == entry);
    assert!(files::same_content(site.dir.which("portmap"), declared));
    assert!(way == "cp" || files::same_content(site.dir.which("tuning"), older.join("tuning")));
}

fn no_heal_is_remembered() {
    let site = Site::unmanaged(Maker::Iptables);
    let containerd = Containerd::start(Containerd2, BIN_DIR, &site.list);
    assert!(site.dir.run(["install", "--no-heal"]).says("Healing is off"));
    assert_eq!(site.dir.json(["install"])["changed"], false);
    let web = containerd.run(&PodSpec::new("web").host_port(Tcp, 8080, POD_PORT));
    let _server = Server::start("web", &web.netns, POD_PORT);
    containerd.run(&PodSpec::new("dead")).netns.crash();
    age_pods(200);
    sh("nft flush ruleset");
    let pass_a_pod = |name| {
        site.dir.make_heal_due();
        containerd.delete(&containerd.run(&PodSpec::new(name)));
        site.dir.wait_for_heal();
    };

    pass_a_pod("first");
    assert_eq!((leases().len(), probe(&site.lan, Tcp, (NODE, 8080))), (2, None));
    assert_eq!(site.dir.json(["status"])["heals"], false);

    site.dir.run(["install", "--heal"]);
    pass_a_pod("second");
    assert_eq!(leases().len(), 1);
    site.assert_serves(8080, "web");
}

/// The runtime has iptables-legacy, and a person with cnitool has not.
fn a_call_from_elsewhere_teaches_heal_nothing() {
    let site = Site::unmanaged(Maker::Iptables);
    site.dir.run(["install"]);
    let containerd =
        with_kind("legacy", "/opt/legacy", || Containerd::start(Containerd2, BIN_DIR, &site.list));
    site.dir.make_heal_due();
    let web = containerd.run(&PodSpec::new("web").host_port(Tcp, 8080, POD_PORT));
    let _server = Server::start("web", &web.netns, POD_PORT);
    site.dir.wait_for_heal();
    drop(containerd);
    sh("iptables-legacy -t nat -F; iptables-legacy -t nat -X");

    site.dir.make_heal_due();
    site.delete(site.start("by-hand", None));
    site.dir.wait_for_heal();
    site.assert_serves(8080, "web");
    assert!(!sh("iptables-nft-save").contains("CNI-"));
}
