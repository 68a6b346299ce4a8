//! What doctor prints, and what it can do without a node or without root.

use std::process::Command;

use cni_shim_lab::Component::{Plugins19, Shim};
use cni_shim_lab::{Netns, Run, StableDir, Test, files, network};
use serde_json::json;

use crate::fault::{CONFLIST, findings, healthy_node, plant};

pub fn tests() -> Vec<Test> {
    let tests = [
        Test::new(text_gives_the_cause_and_the_remedy),
        Test::new(hostile_text_stays_on_its_line),
        Test::new(a_workstation_checks_definitions_on_stdin),
        Test::new(a_given_file_cannot_choose_what_doctor_runs),
        Test::new(a_user_sees_no_errors_in_what_only_root_may_read),
        Test::new(prometheus_gets_versions_findings_and_attachments).needs([Plugins19]),
    ];
    tests.map(|test| test.in_node().needs([Shim])).into()
}

fn text_gives_the_cause_and_the_remedy() {
    let stable = healthy_node();
    assert!(stable.run(["doctor"]).stdout.ends_with("\nNo findings\n"));

    plant("rm $BIN/bandwidth $BIN/macvlan");
    let expected = "\
Stable directory: /opt/cni/bin
Runtime:          containerd
Pods use:         /etc/cni/net.d/10-lab.conflist
Not certain:      containerd is not running, or could not be asked, so it is assumed to run plugins from /opt/cni/bin

error[entry-missing] /opt/cni/bin/bandwidth
  cause:  the entry for bandwidth of fake@1 is gone
  remedy: run `cni-shim sync`

warning[entry-missing] /opt/cni/bin/macvlan
  cause:  the entry for macvlan of fake@1 is gone
  remedy: run `cni-shim sync`

1 error, 1 warning
";
    assert_eq!(stable.try_run(["doctor"]).fails_with("error").stdout, expected);
}

fn hostile_text_stays_on_its_line() {
    let stable = healthy_node();
    let config = json!({"name": "n", "type": "\u{1b}[2J\nNo findings"});
    files::write("/etc/cni/net.d/99\n.conf", config.to_string());
    let text = stable.run(["doctor"]).stdout;
    assert!(text.contains("plugin-missing") && !text.contains('\u{1b}'), "{text}");
    assert_eq!(text.lines().count(), 10, "{text}");
}

fn a_workstation_checks_definitions_on_stdin() {
    let doctor = |range: &str| {
        let config = json!({"type": "macvlan", "ipam": {"type": "whereabouts", "range": range}});
        let definition = format!(
            "kind: NetworkAttachmentDefinition\nmetadata: {{name: lan}}\nspec:\n  config: |\n    \
             {config}"
        );
        Command::new(Shim.path()).args(["doctor", "-", "--json"]).run_with(definition)
    };
    let sound = doctor("172.17.0.0/24").ok().json();
    assert_eq!(sound["findings"], json!([]));
    assert_eq!(sound["given"], json!([{"path": "-", "definition": "lan"}]));
    assert_eq!(findings(&doctor("172.17.0.0")), ["error range-invalid"]);
}

fn a_given_file_cannot_choose_what_doctor_runs() {
    let stable = healthy_node();
    files::write_program("/tmp/other/bridge", "#!/bin/sh\ntouch /tmp/ran\n");
    let delegates = json!([{"cniVersion": "1.0.0", "name": "d", "type": "bridge"}]);
    let config = json!({"cniVersion": "1.0.0", "name": "n", "type": "multus",
                        "binDir": "/tmp/other", "delegates": delegates});
    let output = stable.command(["doctor", "-", "--json"]).run_with(config.to_string());
    assert_eq!(findings(&output), ["warning entry-hidden"]);
    assert!(!files::names("/tmp").contains(&"ran".into()));
}

fn a_user_sees_no_errors_in_what_only_root_may_read() {
    healthy_node();
    plant("chmod 600 $NET/*");
    let as_user = "--reuid=65534 --regid=65534 --clear-groups /opt/cni/bin/cni-shim doctor";
    let output = Command::new("setpriv").args(as_user.split(' ')).run().ok();
    assert!(output.says("run doctor as root") && output.says("0 errors, 1 warning"), "{output:?}");
}

fn prometheus_gets_versions_findings_and_attachments() {
    let stable = StableDir::new("/opt/a \"b\"");
    stable.run([
        "install",
        Plugins19.path().to_str().unwrap(),
        "--as=core@1.9.1",
        "--only=bridge,host-local",
    ]);
    let mut chain = network::bridge_chain("1.0.0");
    chain["plugins"].as_array_mut().unwrap().truncate(1);
    stable.caller().add(&chain, &Netns::new("pod").attachment()).unwrap();
    files::write(CONFLIST, chain.to_string());

    let output = stable.try_run(["doctor", "--prometheus", "--conf-dir=/etc/cni/net.d"]);
    assert_eq!(output.status.code(), Some(1), "loopback is missing: {output:?}");
    for sample in [
        r#"dir="/opt/a \"b\""} 1"#,
        "cni_shim_generation 1",
        r#"cni_shim_plugin_info{plugin="bridge",bundle="core",version="1.9.1"} 1"#,
        r#"cni_shim_attachments{generation="1"} 1"#,
        r#"cni_shim_findings{severity="error"} 1"#,
        r#"cni_shim_findings_by_id{id="plugin-missing"} 1"#,
        r#"cni_shim_findings_by_id{id="disk-full"} 0"#,
    ] {
        assert!(
            output.stdout.lines().any(|line| line.ends_with(sample)),
            "no {sample} in {output:?}"
        );
    }
}
