//! `attachments`, `which`, `status`, the sweep and doctor agree on what is attached and alive.

use std::fs::{self, File};
use std::process::Command;

use cni_shim_lab::Component::{self, Containerd2, Containerd16, Plugins11, Plugins19};
use cni_shim_lab::traffic::Protocol::Tcp;
use cni_shim_lab::{Attachment, Containerd, Daemon, Netns, PodSpec, Test};
use cni_shim_lab::{assert_nothing_left, cache, files, sh, wait_for};
use serde_json::{Value, json};

use crate::site::{BIN_DIR, Maker, POD_PORT, Site, age_files, attachment, on_node};

pub fn tests() -> Vec<Test> {
    let lost =
        |release| Test::case(a_pod_that_lost_its_namespace_is_dead, release).needs([release]);
    let tests = [
        lost(Containerd16),
        lost(Containerd2),
        Test::case(a_live_pod_needs_no_cache_file, "cri-dockerd"),
        Test::case(a_live_pod_needs_no_cache_file, "deleted"),
        Test::new(a_sweep_keeps_the_record_of_a_pod_that_holds_a_rule),
        Test::new(a_failed_del_and_a_gc_are_shown_as_such),
        Test::case(a_plugin_that_only_multus_names_is_checked, "adopted"),
        Test::case(a_plugin_that_only_multus_names_is_checked, "foreign"),
        Test::new(pods_are_counted_and_not_their_interfaces).needs([Containerd2]),
        Test::new(a_pod_on_a_meta_plugin_network_is_listed_with_its_build).needs([Plugins11]),
        Test::new(only_running_pods_are_listed_unless_all_are_asked_for),
        Test::new(outdated_gives_one_row_for_each_pod).needs([Plugins11]),
        Test::new(a_stopped_call_that_holds_its_record_stops_no_command),
    ];
    tests.map(on_node).into()
}

fn a_pod_that_lost_its_namespace_is_dead(release: Component) {
    let site = Site::new(Maker::Iptables);
    let containerd = Containerd::start(release, BIN_DIR, &site.list);
    let lost = containerd.run(&PodSpec::new("lost").host_port(Tcp, 8080, POD_PORT));
    containerd.run(&PodSpec::new("kept").host_port(Tcp, 8081, POD_PORT));
    lost.netns.crash();
    age_files();

    let doctor = site.dir.run(["doctor"]);
    assert_eq!(site.findings(), ["lease-orphaned", "hostport-stale"], "{doctor:?}");
    assert!(doctor.says(&format!("lease of {}\n", lost.address)), "{doctor:?}");
    assert_eq!([site.shown_as("lost"), site.shown_as("kept")], ["dead", "live"]);
    assert_eq!(site.dir.json(["status"])["attachments"]["pods"], 1);
}

fn a_live_pod_needs_no_cache_file(fate: &str) {
    let site = Site::unmanaged(Maker::Iptables);
    files::write("/etc/cni/net.d/10-lab.conflist", site.list.to_string());
    let _pod = site.start("web", Some(8080));
    match fate {
        "cri-dockerd" => sh("cd /var/lib/cni; mkdir -p cache/results; mv results/* cache/results"),
        _ => sh("rm /var/lib/cni/results/*"),
    };
    age_files();
    assert_eq!(site.findings(), ["not-installed"]);
    site.assert_serves(8080, "web");
}

fn a_sweep_keeps_the_record_of_a_pod_that_holds_a_rule() {
    let site = Site::new(Maker::Iptables);
    let pod = site.start("go", Some(8080));
    site.dir.run(["install", "--native"]);
    let (attachment, result) = pod.crash();

    site.dir.make_heal_due();
    site.delete(site.start("sweeper", None));
    site.dir.wait_for_heal();

    let attachment = Attachment { netns: String::new(), ..attachment };
    site.dir.caller().del(&site.list, &attachment, Some(&result)).unwrap();
    assert_nothing_left();
}

fn a_failed_del_and_a_gc_are_shown_as_such() {
    let mut site = Site::new(Maker::Native);
    site.list["cniVersion"] = "1.1.0".into();
    let [stuck, collected, gone] = ["stuck", "collected", "gone"].map(|it| site.start(it, None));
    site.delete(gone);

    let mut broken = site.list.clone();
    broken["plugins"][2]["type"] = "bridge".into();
    broken["cniVersion"] = "9.9.9".into();
    site.dir.caller().del(&broken, &stuck.attachment, None).unwrap_err();

    let mut gc = site.list.clone();
    gc["cni.dev/valid-attachments"] = json!([{"containerID": "stuck", "ifname": "eth0"}]);
    site.dir.caller().chain("GC", &gc, &Attachment::default(), None).unwrap();
    fs::remove_file(cache::path(cache::RUNTIME, &site.list, &collected.attachment)).unwrap();

    wait_for("the DEL's helper to end", || site.shown_as("gone") == "deleted");
    assert_eq!([site.shown_as("stuck"), site.shown_as("collected")], ["del-failed", "freed"]);
}

fn a_plugin_that_only_multus_names_is_checked(standing: &str) {
    let site = Site::new(Maker::Iptables);
    let (conf_dir, file) = ("/etc/cni/net.d", format!("{BIN_DIR}/whereabouts"));
    files::write(format!("{conf_dir}/10-lab.conflist"), site.list.to_string());
    let settings = json!({"kubernetes": {"kubeconfig": "/etc/hostname"}});
    files::write(format!("{conf_dir}/whereabouts.d/whereabouts.conf"), settings.to_string());
    site.dir.run(["sync", "--conf-dir", conf_dir]);
    files::copy_program(Plugins19.path().join("static"), &file);

    let ipam = json!({"type": "whereabouts", "range": "172.17.0.0/24"});
    let definition = json!({"cniVersion": "1.0.0", "name": "lan", "type": "bridge", "ipam": ipam});
    let pod = Attachment { ifname: "net1".into(), ..attachment(&Netns::new("web"), None) };
    cache::write(cache::MULTUS, &definition, &pod, &json!({"cniVersion": "1.0.0"}));

    let mut served = file.into();
    if standing == "adopted" {
        site.dir.run(["adopt", "whereabouts"]);
        site.dir.try_run(["remove", "whereabouts"]).fails_with("it runs whereabouts");
        served = site.dir.which("whereabouts");
    }
    site.dir.run(["doctor"]);
    File::create(served).unwrap();
    site.dir.try_run(["doctor"]).fails_with("whereabouts");
}

fn pods_are_counted_and_not_their_interfaces() {
    let site = Site::unmanaged(Maker::Iptables);
    let containerd = Containerd::start(Containerd2, BIN_DIR, &site.list);
    for name in ["one", "two"] {
        containerd.run(&PodSpec::new(name));
    }
    let install = site.dir.run(["install"]);
    assert!(install.says("2 pods"), "{install:?}");
    site.dir.run(["install", "--native"]);
    assert!(
        site.dir.run(["attachments", "release", "--all", "--dry-run"]).says("2 running pods would")
    );
    assert!(site.dir.run(["status"]).says("2 (2 on generation 1)"));
    assert_eq!(site.dir.run(["attachments"]).stdout.matches("default/").count(), 2);
}

fn a_pod_on_a_meta_plugin_network_is_listed_with_its_build() {
    let mut site = Site::new(Maker::Iptables);
    let mut install = site.dir.command(["install", "--as", "core@1.1.1", "--no-activate"]);
    install.args(["--only", "bridge,host-local"]).arg(Plugins11.path());
    cni_shim_lab::Run::run(&mut install).ok();
    let mut bridge = site.list["plugins"][0].clone();
    (bridge["type"], bridge["plugin"]) = ("cni-shim".into(), "bridge".into());
    bridge["bundle"] = "core@1.1.1".into();
    site.list["plugins"] = json!([bridge]);
    let _pod = site.start("pinned", None);

    let listing = site.dir.run(["attachments"]).stdout;
    assert!(
        listing.lines().any(|row| row.contains("default/pinned") && row.contains("core@1.1.1"))
    );
    for plugin in ["bridge", "host-local"] {
        assert!(files::same_content(
            site.dir.which_for(plugin, "pinned"),
            Plugins11.path().join(plugin)
        ));
    }
}

fn only_running_pods_are_listed_unless_all_are_asked_for() {
    let site = Site::new(Maker::Iptables);
    let [_web, ended, lost] = ["web", "ended", "lost"].map(|name| site.start(name, None));
    site.dir.run(["install", "--native", "--no-heal"]);
    site.delete(ended);
    lost.crash();
    age_files();
    let shown = |args: &str| {
        let text = site.dir.run(args.split(' ')).stdout;
        let rows = text.lines().filter_map(|row| row.strip_prefix("default/")?.split(' ').next());
        let mut names = Vec::from_iter(rows);
        names.sort();
        (names.join(" "), text.lines().last().unwrap().to_owned())
    };

    let hint = "Not shown: 2 ended pods; `cni-shim attachments --all` lists them";
    assert_eq!(shown("attachments"), ("web".into(), hint.into()));
    assert_eq!(shown("attachments --all").0, "ended lost web");
    assert_eq!(site.dir.json(["attachments"])["pods"].as_array().unwrap().len(), 3);

    assert_eq!(shown("attachments release --all --dry-run").0, "ended lost web");
    let done = "Done; moved 1 running pod and 2 ended pods to generation 2";
    assert_eq!(shown("attachments release --generation 1"), ("web".into(), done.into()));
    assert_eq!(site.dir.json(["attachments", "release", "--all"])["changed"], false);
}

fn outdated_gives_one_row_for_each_pod() {
    let site = Site::new(Maker::Iptables);
    let (_old, ended) = (site.start("old", None), site.start("ended", None));
    site.delete(ended);
    site.dir.install(Plugins11.path().join("portmap"), "core@1.1.1");
    let _new = site.start("new", None);
    let rows = |args: &[&str]| -> Value {
        let text = site.dir.run([&["attachments"], args].concat()).stdout;
        text.lines().skip(1).map(|row| Vec::from_iter(row.split_whitespace().take(2))).collect()
    };

    assert_eq!(rows(&["--outdated"]), json!([["default", "old"]]));
    assert_eq!(rows(&["--outdated", "--plugin", "portmap"]), json!([["default", "old"]]));
    assert_eq!(rows(&["--outdated", "--plugin", "bridge"]), json!([]));
    assert_eq!(rows(&["--plugin", "portmap"]), json!([["default", "old"], ["default", "new"]]));
    assert_eq!(rows(&["--plugin", "firewall"]), json!([]));
    site.dir.try_run(["attachments", "--outdated", "--plugin", "portmpa"]).fails_with("portmpa");
}

fn a_stopped_call_that_holds_its_record_stops_no_command() {
    let site = Site::new(Maker::Iptables);
    let _pods = ["stopped", "other"].map(|name| site.start(name, None));
    site.dir.run(["install", "--native"]);
    // A call holds the lock for microseconds, so another program stands in for the stopped one.
    let record = format!("{BIN_DIR}/.cni-shim/attachments/stopped");
    let mut call = Daemon::start(Command::new("flock").args(["-F", &record, "sleep", "600"]));
    call.wait_until(|| File::open(&record).unwrap().try_lock_shared().is_err());

    assert!(site.dir.run(["attachments"]).says(&record));
    assert_eq!(site.shown_as("stopped"), "live");
    assert!(site.dir.run(["prune", "--keep", "0"]).says(&record));
    for choice in ["other", "--all"] {
        assert!(site.dir.run(["attachments", "release", choice]).says(&record));
        assert_eq!(site.dir.which_for("bridge", "other"), site.dir.which("bridge"));
    }
    assert!(files::same_content(
        site.dir.which_for("bridge", "stopped"),
        Plugins19.path().join("bridge")
    ));
}
