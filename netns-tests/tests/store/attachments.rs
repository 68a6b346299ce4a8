//! An attachment keeps its generation, each exception to that, and the commands that show it.

use cni_shim_lab::{Attachment, Run, Test, files};
use serde_json::{Value, json};

use crate::support::records::EXPIRY;
use crate::support::{NAMES, Scene, label, plugin, write_plugin};

pub fn tests() -> Vec<Test> {
    vec![
        Test::new(every_later_call_uses_the_generation_of_the_first_add),
        Test::new(a_delegate_uses_it_when_the_switch_comes_in_mid_call),
        Test::new(further_interfaces_share_it_for_five_minutes),
        Test::new(a_version_that_only_the_active_build_speaks_goes_there),
        Test::new(age_alone_takes_no_build_from_a_pod),
        Test::new(an_add_after_a_del_starts_afresh),
        Test::new(a_name_that_the_generation_lacks_is_served_by_the_active_one),
        Test::new(a_plugin_that_must_match_its_daemon_is_never_held_back),
        Test::new(attachments_which_and_status_show_who_holds_what),
        Test::new(release_moves_some_or_all),
        Test::new(uninstall_lists_the_pods_that_need_another_build),
        Test::new(pods_in_libcnis_cache_belong_to_the_plugins_that_were_there),
    ]
}

/// The pod `old` holds `core@1`, and `core@2` is active.
fn upgraded() -> (Scene, Attachment) {
    let scene = Scene::with(&["core@1"]);
    let pod = scene.attach("old");
    scene.put("core@2", &NAMES);
    (scene, pod)
}

fn on(interface: &str, pod: &Attachment) -> Attachment {
    Attachment { ifname: interface.into(), ..pod.clone() }
}

fn every_later_call_uses_the_generation_of_the_first_add() {
    let (scene, old) = upgraded();
    let new = scene.attach("new");
    for verb in ["ADD", "CHECK", "DEL", "DEL"] {
        assert_eq!(scene.served(verb, "portmap", &old), "core@1", "{verb}");
    }
    scene.run(["rollback"]);
    let stopped = Attachment { netns: String::new(), ..new };
    assert_eq!(scene.served("DEL", "bridge", &stopped), "core@2");
    assert_eq!(scene.served("STATUS", "bridge", &Attachment::default()), "core@1");
}

fn a_delegate_uses_it_when_the_switch_comes_in_mid_call() {
    let scene = Scene::with(&["core@1"]);
    let (call, first) = scene.begin_add("bridge", "portmap;", &scene.pod("a"));
    scene.put("core@2", &NAMES);
    let delegate = call.wait_with_output().unwrap().stdout;
    assert_eq!((&*first, &*delegate), ("core@1", &b"core@1\n"[..]));
}

fn further_interfaces_share_it_for_five_minutes() {
    let (scene, pod) = upgraded();
    assert_eq!(scene.served("ADD", "bridge", &on("net1", &pod)), "core@1");
    scene.age("old", EXPIRY);
    assert_eq!(scene.served("ADD", "bridge", &on("net2", &pod)), "core@2");
    for (interface, build) in [("eth0", "core@1"), ("net1", "core@1"), ("net2", "core@2")] {
        assert_eq!(scene.served("DEL", "bridge", &on(interface, &pod)), build);
    }
}

fn a_version_that_only_the_active_build_speaks_goes_there() {
    let scene = Scene::new();
    let install = |bundle, versions: &[&str]| {
        let file = scene.at(bundle).join("bridge");
        files::write_program(&file, plugin(bundle, versions, ""));
        scene.install(file, bundle);
    };
    install("core@1", &["0.4.0", "1.0.0"]);
    let pod = scene.attach("a");
    install("core@2", &["1.0.0", "1.1.0"]);

    let padding = "é".repeat(100_000);
    for (request, build) in [
        (r#"{"cniVersion":"0.4.0"}"#.into(), "core@1"),
        (r#"{"cniVersion":"1.0.0"}"#.into(), "core@1"),
        (r#"{"cniVersion":"9.0.0"}"#.into(), "core@1"),
        ("no JSON".into(), "core@1"),
        (r#"{ "CNIVERSION" : "1.1.0" }"#.into(), "core@2"),
        (format!(r#"{{"padding":"{padding}","cniVersion":"1.1.0"}}"#), "core@2"),
    ] {
        let output = scene.caller().command("bridge", "DEL", &pod).run_with(&request);
        assert!(output.stderr == request, "the build did not get the same bytes");
        assert_eq!(label(output), build);
    }
}

fn age_alone_takes_no_build_from_a_pod() {
    let (scene, pod) = upgraded();
    scene.age("old", 1_000_000);
    assert_eq!(scene.served("DEL", "bridge", &pod), "core@1");
}

fn an_add_after_a_del_starts_afresh() {
    let (scene, pod) = upgraded();
    scene.served("ADD", "bridge", &on("lo", &pod));
    scene.served("DEL", "bridge", &pod);
    assert_eq!(scene.served("ADD", "bridge", &pod), "core@2");
    scene.put("core@3", &NAMES);
    scene.age("old", EXPIRY);
    assert_eq!(scene.served("DEL", "bridge", &pod), "core@2");
}

fn a_name_that_the_generation_lacks_is_served_by_the_active_one() {
    let (scene, pod) = upgraded();
    scene.put("multus@1", &["multus"]);
    assert_eq!(scene.served("DEL", "multus", &pod), "multus@1");
    assert_eq!(scene.served("DEL", "bridge", &pod), "core@1");
}

fn a_plugin_that_must_match_its_daemon_is_never_held_back() {
    let (scene, tied) = (Scene::new(), ["cilium-cni", "multus-shim", "calico", "dhcp"]);
    let names = [&tied[..], &["bridge"]].concat();
    scene.put("all@1", &names);
    let pod = scene.attach("a");
    scene.put("all@2", &names);
    for name in tied {
        assert_eq!(scene.served("DEL", name, &pod), "all@2", "{name}");
        assert_eq!(scene.which_for(name, "a"), scene.which(name));
    }
    assert_eq!(scene.served("DEL", "bridge", &pod), "all@1");
}

/// Each attachment's container and generation.
fn holders(scene: &Scene) -> Value {
    let listing = scene.json(["attachments"]);
    let all = listing["attachments"].as_array().unwrap().iter();
    all.map(|it| (it["container"].as_str().unwrap(), it["generation"].clone())).collect()
}

fn attachments_which_and_status_show_who_holds_what() {
    let (scene, _) = upgraded();
    scene.attach("new");
    scene.served("DEL", "bridge", &scene.attach("newer"));

    assert_eq!(holders(&scene), json!({"old": 1, "new": 2, "newer": 2}));
    let text = scene.run(["attachments", "--all"]).stdout;
    let row = |pod| text.lines().find(|line| line.starts_with(pod)).unwrap();
    assert!(row("default/pod-old").ends_with("live"), "{text}");
    assert!(row("default/pod-newer").ends_with("deleted"), "{text}");
    assert!(scene.run(["status"]).says("2 (1 on generation 1, 1 on generation 2)"));

    for pod in ["old", "ol", "pod-old", "default/pod-old"] {
        let build = scene.which_for("bridge", pod);
        assert!(files::same_content(build, scene.at("sources/core@1/bridge")), "{pod}");
    }
    assert_eq!(scene.which_for("bridge", "new"), scene.which("bridge"));
    scene.try_run(["which", "bridge", "--container", "ne"]).fails_with("could be any of");
    assert!(scene.run(["which", "bridge", "--container", "other"]).says("no attachment on record"));
}

fn release_moves_some_or_all() {
    let (scene, old) = upgraded();
    scene.served("ADD", "bridge", &on("net1", &old));
    scene.attach("second");
    scene.put("core@3", &NAMES);
    scene.attach("third");
    scene.put("core@4", &NAMES);
    let release = |args: &[&str]| scene.json([&["attachments", "release"], args].concat());

    assert_eq!(release(&["--all", "--dry-run"])["released"].as_array().unwrap().len(), 4);
    scene.try_run(["attachments", "release", "old", "typo"]).fails_with("typo");
    assert_eq!(holders(&scene), json!({"old": 1, "second": 2, "third": 3}));

    release(&["default/pod-old"]);
    assert_eq!(holders(&scene), json!({"old": 4, "second": 2, "third": 3}));
    assert_eq!(scene.served("DEL", "bridge", &on("net1", &old)), "core@4");
    release(&["--generation", "3"]);
    assert_eq!(holders(&scene), json!({"old": 4, "second": 2, "third": 4}));
    assert_eq!(release(&["--all"])["changed"], true);
    assert_eq!(holders(&scene), json!({"old": 4, "second": 4, "third": 4}));
    assert_eq!(release(&["--all"])["changed"], false);
}

fn uninstall_lists_the_pods_that_need_another_build() {
    let (scene, old) = upgraded();
    scene.attach("served-alike");
    scene.put("multus@1", &["multus"]);

    let before = scene.tree();
    let refusal = scene.try_run(["uninstall"]).fails_with("default/pod-old");
    assert!(refusal.says("core@1") && !refusal.says("served-alike"), "{refusal:?}");
    assert_eq!(scene.tree(), before);

    assert!(scene.run(["uninstall", "--force"]).says("default/pod-old"));
    assert_eq!(files::names(scene.path()), ["bridge", "multus", "portmap"]);
    assert_eq!(scene.served("DEL", "bridge", &old), "core@2");
}

fn pods_in_libcnis_cache_belong_to_the_plugins_that_were_there() {
    let scene = Scene::new();
    NAMES.iter().for_each(|name| write_plugin(scene.top(name), "core@1"));
    let cached = |id| json!({"containerId": id, "ifName": "eth0", "cniArgs": null}).to_string();
    files::write("/var/lib/cni/results/net-old-eth0", cached("old"));
    files::write("/var/lib/cni/results/net-odd-eth0", cached("../odd"));
    files::write("/var/lib/cni/results/net-torn-eth0", &cached("torn")[..20]);

    scene.put("core@2", &NAMES);
    assert_eq!(holders(&scene), json!({"old": 1}));
    assert_eq!(scene.served("DEL", "portmap", &scene.pod("old")), "core@1");
}
