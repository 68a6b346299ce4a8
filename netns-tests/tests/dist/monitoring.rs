//! What the fleet sees of a node whose real pods fail: metrics, the dashboard and a node condition.

use std::fs;
use std::process::Command;

use cni_shim_lab::Component::{Containerd2, Multicall, Plugins19, Shim};
use cni_shim_lab::{Run, Test, network, sh, wait_for, workspace};
use serde_json::Value;

use crate::prometheus::{assert_positive, chart, firing};
use crate::site::{Site, faulty_bridge};
use crate::support::{PROMTOOL, sample};

pub fn tests() -> Vec<Test> {
    let tests = [
        Test::new(pods_and_calls_are_counted),
        Test::new(every_panel_shows_a_node_that_has_fallen_back).needs([PROMTOOL]),
        Test::new(the_node_condition_has_the_cause),
    ];
    tests.map(|test| test.in_node().needs([Shim, Containerd2, Multicall, Plugins19])).into()
}

fn page(site: &Site) -> String {
    site.dir.try_run(["doctor", "--prometheus"]).stdout
}

/// k3s brings a bridge on which three pods fail, so that it is rejected.
fn fall_back(site: &Site) {
    site.upgrade_k3s(faulty_bridge("true", "no veth"));
    ["a", "b", "c"].iter().for_each(|pod| drop(site.run(pod)));
    wait_for("the rejection", || page(site).contains(r#"standing="rejected""#));
}

fn pods_and_calls_are_counted() {
    let site = Site::with_bridge();
    let untraced = site.run("untraced").0;
    site.containerd.delete(&untraced);
    fall_back(&site);
    site.dir.install(faulty_bridge("false", "never"), "mine@1");
    // A second heal counts no pod again.
    (0..2).for_each(|_| drop(site.dir.try_run(["heal"])));
    let counted = page(&site);
    for (name, expected) in [
        (r#"pod_setups_total{outcome="started"}"#, 2),
        (r#"pod_setups_total{outcome="fell-back"}"#, 3),
        (r#"pod_setups_total{outcome="failed"}"#, 3),
        (r#"call_failures_total{plugin="bridge",verb="ADD"}"#, 3),
        (r#"outdated_pods{plugin="bridge"}"#, 4),
        (r#"outdated_pods{plugin="portmap"}"#, 0),
    ] {
        assert_eq!(sample(&counted, name), Some(expected), "{name} in {counted}");
    }

    site.dir.run(["trace", "on", "--for", "always"]);
    let adds = || {
        let name = r#"call_duration_seconds_bucket{plugin="bridge",verb="ADD",le="+Inf"}"#;
        sample(&page(&site), name).unwrap()
    };
    let before = adds();
    // The trace fills up twice, so that the calls from before are in none of its files.
    for pod in ["d", "e"] {
        let trace = site.dir.path().join(".cni-shim/trace");
        sh(format!("printf '%1600000s\\n' '' >>{trace:?}"));
        site.dir.caller().call(
            "VERSION",
            &network::bridge_chain("1.0.0")["plugins"][0],
            &Default::default(),
        );
        site.run(pod);
    }
    assert!(!site.dir.try_run(["trace", "show", "first"]).success());
    assert_eq!(adds(), before + 2);
}

fn every_panel_shows_a_node_that_has_fallen_back() {
    let site = Site::with_bridge();
    let before = page(&site);
    fall_back(&site);
    site.dir.install(faulty_bridge("false", "never"), "mine@1");
    let after = page(&site);
    Command::new(PROMTOOL.path()).args(["check", "metrics"]).run_with(&after).ok();

    let dashboard = fs::read_to_string(chart().join("dashboard.json")).unwrap();
    let dashboard: Value = serde_json::from_str(&dashboard.replace("$node", ".*")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let queries = panels.map(|panel| panel["targets"][0]["expr"].as_str().unwrap().to_owned());
    let queries = Vec::from_iter(queries.chain([firing("CniShimBuildRejected")]));
    assert_positive([&before, &after], &queries);
}

/// node-problem-detector takes exit status 0 for no problem and 1 for a problem, and shows the start
/// of standard output. Here the rule runs as it would in that pod, with the node's root mounted.
fn the_node_condition_has_the_cause() {
    let site = Site::with_bridge();
    let config = workspace::root().join("packaging/kubernetes/node-problem-detector.json");
    let config = fs::read_to_string(config).unwrap().replace("/host", "/run/host");
    let rule = &serde_json::from_str::<Value>(&config).unwrap()["rules"][0];
    let check = || {
        let script = r#"mkdir -p /run/host; mount --rbind / /run/host; exec "$@""#;
        let mut pod = Command::new("unshare");
        pod.args(["--mount", "sh", "-ec", script, "sh", rule["path"].as_str().unwrap()]);
        let output =
            pod.args(rule["args"].as_array().unwrap().iter().flat_map(Value::as_str)).run();
        assert_eq!(output.stdout.lines().count(), 1, "{output:?}");
        (output.status.code(), String::from_iter(output.stdout.chars().take(80)))
    };
    assert_eq!(check().0, Some(0));
    let unmounted = site.dir.try_run(["doctor", "--brief", "--root=/missing"]);
    assert!(!unmounted.success() && unmounted.stdout.contains("/missing"), "{unmounted:?}");

    let words =
        "[default/web/2f0c9d6e-51b7]: error adding container to network: the datastore is unknown";
    site.dir.install(faulty_bridge("true", words), "mine@1");
    site.fail("web");
    assert_eq!(check(), (Some(1), "pods-failing: bridge: the datastore is unknown\n".into()));
    site.dir.run(["rollback"]);
    assert_eq!(check().0, Some(0));

    fs::write(site.dir.path().join(".cni-shim/format"), "99\n").unwrap();
    assert!(matches!(check(), (Some(1), line) if line.contains("has format 99")), "{:?}", check());
}
