//! The chart's templates, its schema and its alert rules, with no cluster.

use std::fs;
use std::process::Command;

use cni_shim_lab::Component::Shim;
use cni_shim_lab::{Output, Run, Test, workspace};

use crate::prometheus::chart;
use crate::support::{HELM, PROMTOOL};

const EVERYTHING: &str = "heal.enabled=true,metrics.enabled=true,metrics.podMonitor=true,\
                          metrics.alerts=true,metrics.dashboard=true,metrics.latencies=true,\
                          pluginImage=plugins:1,plugins[0].source=/plugins";

pub fn tests() -> Vec<Test> {
    vec![
        Test::new(helm_lint_passes).needs([HELM]),
        Test::new(wrong_values_are_refused).needs([HELM]),
        Test::new(values_reach_the_pod).needs([HELM]),
        Test::new(the_manuals_example_renders).needs([HELM]),
        Test::new(the_manuals_example_needs_no_pod_network),
        Test::new(every_command_in_the_chart_exists).needs([HELM, Shim]),
        Test::new(the_alerts_fire_on_their_faults).needs([PROMTOOL]),
    ]
}

fn template() -> Command {
    let mut helm = Command::new(HELM.path());
    helm.args(["template", "cni-shim"]).arg(chart());
    helm
}

fn render(values: &str) -> Output {
    template().args(["--set", values]).run()
}

fn helm_lint_passes() {
    for values in ["trial=true", "trial=false", EVERYTHING] {
        for version in ["1.28.0", "1.34.0"] {
            let flags = ["lint", "--strict", "--kube-version", version, "--set", values];
            Command::new(HELM.path()).args(flags).arg(chart()).run().ok();
        }
    }
}

fn wrong_values_are_refused() {
    for (values, named) in [
        ("plugin[0].native=true", "plugin"),
        ("plugins[0].source=/a,plugins[0].onyl[0]=b", "onyl"),
        ("plugins[0].source=relative", "source"),
        ("plugins[0].source=/a,plugins[0].native=true", "oneOf"),
        ("plugins[0].source=/a,plugins[0].sha256=abc", "sha256"),
        ("maxUnavailable=0", "maxUnavailable"),
        ("heal.every=often", "every"),
        ("metrics.port=70000", "port"),
        ("metrics.alerts=true", "metrics.enabled"),
        ("metrics.dashboard=true", "metrics.enabled"),
    ] {
        render(values).fails_with(named);
    }
}

fn values_reach_the_pod() {
    let default = render("trial=true").ok();
    assert!(["- --heal\n", "--heal-every", "SYS_PTRACE"].iter().all(|it| default.says(it)));
    let plain = render("heal.enabled=false").ok();
    assert!(plain.says("--no-heal"));
    assert!(["--metrics", "--heal-every", "SYS_PTRACE"].iter().all(|it| !plain.says(it)));
    assert!(!render("trial=false,heal.enabled=false").ok().says("SYS_ADMIN"));
    for (values, expected) in [
        (EVERYTHING, "    grafana_dashboard: \"1\"\n"),
        (EVERYTHING, "--for=always"),
        ("maxUnavailable=2", "maxUnavailable: 2\n"),
        ("maxUnavailable=10%", "maxUnavailable: 10%\n"),
        ("stableDir=/opt/cni/bin", "value: \"/opt/cni/bin\"\n"),
        ("nodeSelector.pool=edge", "  pool: edge\n"),
        ("imagePullSecrets[0].name=ours", "- name: ours\n"),
        ("image.repository=a/b,image.tag=c", "image: \"a/b:c\"\n"),
        (
            "plugins[0].native=true",
            "declaration: |\n          plugins:\n          - native: true\n",
        ),
    ] {
        let output = render(values).ok();
        assert!(output.says(expected), "no {expected:?} in {output:?}");
    }
    // Kubernetes 1.28 would wait for a sidecar to end, and has no field for AppArmor.
    let old = template().args(["--kube-version=1.28.15", "--set", EVERYTHING]).run().ok();
    assert!(old.says("--heal-every") && old.says("apparmor.security.beta"), "{old:?}");
    assert!(!old.says("restartPolicy") && !old.says("appArmorProfile"), "{old:?}");
}

fn the_manuals_example_renders() {
    let manual = fs::read_to_string(workspace::root().join("docs/fleet.md")).unwrap();
    let (_, example) = manual.split_once("valuesContent: |\n").unwrap();
    let values = &example[..example.find("```").unwrap()];
    let output = template().arg("--values=-").run_with(values).ok();
    assert!(output.says("whereabouts") && output.says("--heal-every"), "{output:?}");
}

/// k3s runs helm in a job, which is on the host's network only with this key.
fn the_manuals_example_needs_no_pod_network() {
    let manual = fs::read_to_string(workspace::root().join("docs/fleet.md")).unwrap();
    let (_, example) = manual.split_once("kind: HelmChart\n").unwrap();
    let (spec, _) = example.split_once("valuesContent").unwrap();
    assert!(spec.contains("\n  bootstrap: true"), "{spec}");
}

fn every_command_in_the_chart_exists() {
    let manifest = render(&format!("{EVERYTHING},trial=false")).ok().stdout;
    let lists = Vec::from_iter(manifest.split(" args:").skip(1));
    assert_eq!(lists.len(), 4, "{manifest}");
    for list in lists {
        // The list ends with the last line before the next key.
        let list = list.lines().filter(|line| !line.contains('#'));
        let list = list.take_while(|line| !line.contains(": ") && !line.ends_with(':'));
        let words = list.flat_map(|line| line.split([' ', '[', ']', ',']));
        let words = words.filter(|word| !["", "-"].contains(word));
        Command::new(Shim.path()).args(words).arg("--help").run().ok();
    }
}

fn the_alerts_fire_on_their_faults() {
    let check = ["check", "rules"];
    Command::new(PROMTOOL.path()).args(check).arg(chart().join("alerts.yaml")).run().ok();
    let cases = workspace::root().join("netns-tests/tests/dist/alerts-test.yaml");
    Command::new(PROMTOOL.path()).args(["test", "rules"]).arg(cases).run().ok();
}
