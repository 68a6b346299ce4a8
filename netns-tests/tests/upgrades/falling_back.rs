//! A build that came by itself and starts no pod is undone, and no other build is.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::{fs, thread};

use cni_shim_lab::Component::{self, Containerd2, Plugins19, Upstream};
use cni_shim_lab::containerd::{Layout, PAUSE_IMAGE};
use cni_shim_lab::{Containerd, Kube, PodSpec, StableDir, Test, files, traffic, wait_for};
use serde_json::json;

use crate::site::{
    Driver, REAL_POD, Site, assert_has, driven, faulty, faulty_bridge, finding, plugin, syslog,
};
use crate::support::on_node;
use crate::{kubelet, multus};

pub fn tests() -> Vec<Test> {
    let upstream = ["flannel", "multus", "whereabouts"].map(Upstream);
    let under_kubelet = |name| {
        let test = Test::case(a_faulty_add_on_is_undone_under_kubelet, name);
        test.needs(upstream).needs(Kube::NEEDS).needs([Component::Program("kubelet")])
    };
    let tests = [
        Test::new(only_the_faulty_build_goes_whatever_has_happened_before),
        Test::new(a_build_that_few_pods_run_goes_while_the_others_start),
        Test::new(the_operators_build_that_few_pods_run_stays_an_error),
        Test::new(a_build_that_gives_no_address_is_not_proven),
        Test::new(an_outage_undoes_no_good_build),
        under_kubelet("multus"),
        under_kubelet("whereabouts"),
    ];
    let driven = [
        driven(k3s_brings_a_bridge_that_fails_only_real_pods),
        driven(a_shim_that_is_ahead_of_its_daemon_goes_and_returns),
        driven(an_installed_build_never_falls_back),
        driven(a_declared_build_never_falls_back),
    ];
    let tests = tests.into_iter().chain(driven.into_iter().flatten());
    tests.map(|test| on_node(test).needs([Containerd2])).collect()
}

/// Writes a new build as an installer does.
fn bring(dir: &StableDir, name: &str, program: &Path) {
    let staged = Path::new("/var/lib/installer").join(name);
    files::write_compiled(&staged, program);
    files::copy_program(staged, dir.path().join(".new"));
    fs::rename(dir.path().join(".new"), dir.path().join(name)).unwrap();
}

fn k3s_brings_a_bridge_that_fails_only_real_pods(driver: Driver) {
    let (log, site) = (syslog(), Site::driven_by(driver));
    let release = site.upgrade_k3s(faulty_bridge("true", "cannot create the veth pair"));
    assert_eq!(plugin(&site.dir, "bridge")["standing"], "unproven");
    assert_eq!(["a", "b"].map(|pod| site.attempts(pod)), [2, 2]);
    assert!(site.serves(&release), "two pods are too few");
    assert_has(&finding(&site.dir, "pods-failing").unwrap(), &["warning |", "veth pair"]);

    assert_eq!(site.attempts("c"), 2);
    wait_for("the rejection", || log().contains("rejected the new"));
    assert!(!site.serves(&release));
    let words = "3 pods failed on it and started on the build before: ADD of bridge (k3s@";
    assert_has(&log(), &[words]);
    assert_has(
        &finding(&site.dir, "build-rejected").unwrap(),
        &[words, "cannot create the veth pair"],
    );
    assert_has(&site.dir.run(["history"]).stdout, &["undo k3s@", "which failed real pods"]);
    assert_eq!(site.attempts("d"), 1);
    site.dir.run(["heal"]);
    assert!(!site.serves(&release));
    assert_eq!(["pods-failing", "sync-refused"].map(|id| finding(&site.dir, id)), [None, None]);

    assert_has(
        &site.dir.run(["status"]).stdout,
        &["real pods failed on the new plugins", "is rejected: real pods", "3 fell back"],
    );
    let listed = site.dir.run(["list"]).stdout;
    let row = listed.lines().find(|row| row.contains(" rejected ")).expect(&listed);
    let bundle = row.split(' ').next().unwrap();
    for args in [&["test", bundle][..], &["use", bundle, "--dry-run"]] {
        assert_has(&site.dir.run(args).stderr, &["a trial does not show", "the veth pair"]);
    }
}

/// Both builds stand in for multus-shim, and each works only with its own release of the daemon.
fn a_shim_that_is_ahead_of_its_daemon_goes_and_returns(driver: Driver) {
    let mut site = Site::driven_by(driver);
    let shim = |release: &str| {
        let is_other = format!("[ $(cat /run/daemon) != {release} ]");
        let script = faulty(&Plugins19.path().join("ptp"), release, &is_other, "unknown request");
        bring(&site.dir, "multus-shim", &script);
        site.dir.try_run(["heal"]);
        plugin(&site.dir, "multus-shim")["sha256"].clone()
    };
    let ipam = json!({"type": "host-local", "subnet": "10.43.0.0/24"});
    let plugins = [json!({"type": "multus-shim", "ipam": ipam})];
    site.containerd
        .set_network(&json!({"name": "multus", "cniVersion": "1.0.0", "plugins": plugins}));
    files::write("/run/daemon", "1");
    let old = shim("1");
    site.attempts("before");
    let (new, active) = (shim("2"), || plugin(&site.dir, "multus-shim")["sha256"].clone());
    assert_ne!(new, old);

    assert_eq!(["a", "b", "c"].map(|pod| site.attempts(pod)), [2, 2, 2]);
    wait_for("the old build", || active() == old);
    files::write("/run/daemon", "2");
    assert_eq!(site.attempts("d"), 2);
    wait_for("the new build", || active() == new);
    assert_eq!(site.attempts("e"), 1);
    assert_eq!(plugin(&site.dir, "multus-shim")["standing"], "proven");
    assert_eq!(finding(&site.dir, "build-rejected"), None);
}

fn an_installed_build_never_falls_back(driver: Driver) {
    never_falls_back(driver, "install", |dir, bridge| drop(dir.install(bridge, "fix@1")));
}

fn a_declared_build_never_falls_back(driver: Driver) {
    never_falls_back(driver, "apply", |dir, bridge| {
        files::write("/tmp/plugins.yaml", format!("plugins: [{{source: {bridge:?}, as: fix@1}}]"));
        dir.run(["apply", "/tmp/plugins.yaml"]);
    });
}

fn never_falls_back(driver: Driver, command: &str, change: impl Fn(&StableDir, &Path)) {
    let site = Site::driven_by(driver);
    // The pods do fall back from k3s's other new plugins.
    site.upgrade_k3s(Plugins19.path().join("bridge"));
    change(&site.dir, &faulty_bridge("true", "this pod is refused"));
    for pod in ["a", "b", "c", "a", "b", "c", "a"] {
        assert_has(&site.fail(pod), &["this pod is refused"]);
    }
    assert_eq!(site.dir.try_run(["doctor"]).status.code(), Some(1));
    let found = finding(&site.dir, "pods-failing").unwrap();
    let cause = format!("generation 3, {command} fix@1");
    assert_has(&found, &[&cause, "`cni-shim rollback 2 --only bridge`"]);
    site.dir.run(found.rsplit('`').nth(1).unwrap().split(' ').skip(1));
    assert_eq!(site.attempts("d"), 1);
    assert_eq!(finding(&site.dir, "pods-failing"), None);
}

/// Brings a build of `name` that fails the pods for which `condition` holds.
fn bring_faulty(site: &Site, name: &str, condition: &str) {
    let condition = format!("{REAL_POD} && {condition}");
    bring(&site.dir, name, &faulty(&Plugins19.path().join(name), name, &condition, "it is faulty"));
    site.dir.try_run(["heal"]);
}

/// Three pods start at their second attempt, and then `name` has another build.
#[track_caller]
fn assert_undone(site: &Site, name: &str, mut attempts: impl FnMut(&str) -> usize) {
    let faulty = plugin(&site.dir, name)["sha256"].clone();
    assert_eq!([1, 2, 3].map(|pod| attempts(&format!("{name}{pod}"))), [2; 3]);
    wait_for("the rejection", || plugin(&site.dir, name)["sha256"] != faulty);
}

fn only_the_faulty_build_goes_whatever_has_happened_before() {
    let site = Site::with_bridge();
    bring_faulty(&site, "bridge", "true");
    assert_undone(&site, "bridge", |pod| site.attempts(pod));

    bring_faulty(&site, "portmap", "true");
    bring_faulty(&site, "host-local", "false");
    let good = plugin(&site.dir, "host-local")["sha256"].clone();
    site.dir.install(faulty(&Plugins19.path().join("bandwidth"), "mine", "false", ""), "mine@1");
    assert_undone(&site, "portmap", |pod| site.attempts(pod));
    assert_eq!(plugin(&site.dir, "host-local")["sha256"], good);
    assert_eq!(plugin(&site.dir, "bandwidth")["bundle"], "mine@1");
}

/// As multus runs whereabouts for some pods, this bridge runs static for those named after it.
fn with_a_delegate() -> Site {
    let (site, bridge) = (Site::with_bridge(), Plugins19.path().join("bridge"));
    let script = format!(
        r#"#!/bin/sh
case "$CNI_COMMAND $CNI_ARGS" in ADD*NAME=static*)
    said=$(echo '{{"cniVersion": "1.0.0", "name": "a", "ipam": {{}}}}' | "$CNI_PATH/static") ||
        {{ echo "$said"; exit 1; }}
esac
exec {bridge:?}"#
    );
    files::write_program("/var/lib/mine/bridge", script);
    site.dir.install("/var/lib/mine/bridge", "mine@1");
    bring(&site.dir, "static", &Plugins19.path().join("static"));
    site.dir.try_run(["heal"]);
    site.run("static");
    site
}

fn the_operators_build_that_few_pods_run_stays_an_error() {
    let site = with_a_delegate();
    let build = faulty(&Plugins19.path().join("static"), "fix", REAL_POD, "it is faulty");
    site.dir.install(build, "fix@1");
    site.fail("static1");
    (0..5).for_each(|number| drop(site.run(&format!("plain{number}"))));
    assert_has(&finding(&site.dir, "pods-failing").unwrap(), &["error |", "--only static`"]);
}

fn a_build_that_few_pods_run_goes_while_the_others_start() {
    let site = with_a_delegate();
    bring_faulty(&site, "static", "true");
    assert_undone(&site, "static", |pod| {
        site.fail(pod);
        (0..5).for_each(|number| drop(site.run(&format!("before-{pod}-{number}"))));
        1 + site.attempts(pod)
    });
}

fn a_build_that_gives_no_address_is_not_proven() {
    let (site, real) = (Site::with_bridge(), Plugins19.path().join("portmap"));
    let script = format!(
        "#!/bin/sh\n[ $CNI_COMMAND = ADD ] && {REAL_POD} && exec jq '.prevResult | del(.ips)'\nexec {real:?}"
    );
    files::write_program("/var/lib/odd/portmap", script);
    bring(&site.dir, "portmap", "/var/lib/odd/portmap".as_ref());
    // No call fails, so only further attempts can tell that this one is not at fault.
    bring_faulty(&site, "bridge", "false");
    let [odd, good] = ["portmap", "bridge"].map(|name| plugin(&site.dir, name)["sha256"].clone());
    assert_eq!(["a", "b", "c"].map(|pod| site.attempts(pod)), [3, 2, 2]);
    wait_for("the rejection", || plugin(&site.dir, "portmap")["sha256"] != odd);
    assert_eq!(plugin(&site.dir, "bridge")["sha256"], good);
    assert_has(&finding(&site.dir, "build-rejected").unwrap(), &["has no address"]);
}

/// Each run brings a good bridge during an outage, which fails the old one too and ends at a random
/// call. Pods come in a burst, and are deleted as soon as they run.
fn an_outage_undoes_no_good_build() {
    let (runs, burst) = (2, 6);
    let (site, random) = (Site::with_bridge(), RandomState::new());
    let is_down = "echo >>/run/adds && [ $(wc -l </run/adds) -le $(cat /run/outage) ]";
    let bridge = faulty_bridge(is_down, "the API server is down");
    for run in 0..=runs {
        let pods = 1 + random.hash_one((run, "pods")) % burst;
        // The first build is the one that the next can fall back to.
        let outage = if run == 0 { 0 } else { 1 + random.hash_one((run, "outage")) % (3 * pods) };
        println!("run {run}: {pods} pods, and {outage} ADDs fail");
        files::write("/run/adds", "");
        files::write("/run/outage", outage.to_string());
        let build = format!("/var/lib/builds/{run}/bridge");
        files::copy_program(&bridge, &build);
        bring(&site.dir, "bridge", build.as_ref());
        site.dir.try_run(["heal"]);
        let job = |number: u64| {
            let spec = PodSpec::new(&format!("job{run}x{number}"));
            let pod = (0..=outage).find_map(|_| site.containerd.try_run(&spec).ok());
            site.containerd.delete(&pod.expect("it starts once the outage is over"));
        };
        thread::scope(|scope| (0..pods).for_each(|number| drop(scope.spawn(move || job(number)))));
        job(pods);
        wait_for("the proof", || plugin(&site.dir, "bridge")["standing"] == "proven");
        assert!(files::same_content(site.dir.which("bridge"), "/var/lib/installer/bridge"));
    }
}

/// The earlier builds are upstream's own, and so are the plugins around the faulty one.
fn a_faulty_add_on_is_undone_under_kubelet(name: &'static str) {
    let (log, node) = (syslog(), multus::Node::start("multus"));
    let (dir, layout) = (node.k3s.stable_dir(), node.k3s.layout());
    let layout = Layout { conflist: node.multus_conf(), ..layout };
    let _containerd = Containerd::start_in(Containerd2, layout, &node.thin_multus());
    let _kubelet = kubelet::start(traffic::NODE);
    wait_for("the node", || node.kube.get(&["nodes"])["items"][0].is_object());
    let host = node.kube.get(&["nodes"])["items"][0]["metadata"]["name"].clone();
    let run = |pods: &[&str]| {
        for pod in pods {
            let container =
                json!({"name": "main", "image": PAUSE_IMAGE, "imagePullPolicy": "Never"});
            node.kube.create(&json!({
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {"name": pod, "annotations": {"k8s.v1.cni.cncf.io/networks": "lan"}},
                "spec": {"nodeName": host, "containers": [container]},
            }));
        }
        for pod in pods {
            wait_for(pod, || node.kube.get(&["pod", pod])["status"]["podIP"].is_string());
            let failures = dir.try_run(["trace", "show", pod, "--json"]);
            let failures =
                if failures.success() { failures.json()["failures"].take() } else { json!([]) };
            let counts =
                failures.as_array().unwrap().iter().map(|it| it["count"].as_u64().unwrap());
            assert!(counts.sum::<u64>() <= 2, "{failures:#}");
        }
    };
    run(&["before"]);

    let script = faulty(&Upstream(name).path(), "faulty", "true", "the datastore is unknown");
    bring(&dir, name, &script);
    run(&["a"]);
    run(&["b", "c", "d"]);
    wait_for("the rejection", || log().contains(&format!("rejected the new {name}")));
    assert!(files::same_content(dir.which(name), Upstream(name).path()));
    assert_has(&finding(&dir, "build-rejected").unwrap(), &["the datastore is unknown"]);

    bring(&dir, name, &script);
    run(&["again"]);
    assert!(files::same_content(dir.which(name), Upstream(name).path()));
}
