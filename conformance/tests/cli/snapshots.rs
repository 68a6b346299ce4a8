//! The output of the main commands. Scripts rely on the JSON: a field may be added, but not renamed
//! or dropped. `INSTA_UPDATE=always` accepts a change.

use cni_shim_lab::{Run, Test};
use serde_json::Value;

use crate::support::Sandbox;

const COMMANDS: [&str; 21] = [
    "install --only bridge,loopback,vlan --conf-dir net.d",
    "install cni-plugins-v2.0 --conf-dir net.d --dry-run",
    "install cni-plugins-v2.0 --conf-dir net.d",
    "install cni-plugins-v2.0",
    "trace on",
    "ADD",
    "trace show",
    "trace off",
    "remove bridge",
    "adopt mine",
    "status",
    "list",
    "which bridge",
    "rollback 1",
    "attachments",
    "use core@2.0 --only bridge",
    "rollback --only bridge",
    "history",
    "prune --keep 0",
    "--version",
    "uninstall --force",
];

/// What differs from run to run, or from build to build.
const FILTERS: [(&str, &str); 7] = [
    (r"\d{4}-\d\d-\d\dT[\d:]{8}Z", "2000-01-01T00:00:00Z"),
    (r#"(_us|pid|entry_size)": \d+"#, r#"$1": 0"#),
    (r#"(?m)^(  "(version|commit|target|entry)": )".*""#, r#"$1"…""#),
    (r"(?m)^((commit|target|entry): +).*", "$1…"),
    (r"cni-shim \d+\.\d+\.\d+", "cni-shim VERSION"),
    (r"\d+\.\d ms", "…"),
    (r"(…|TIME|P50) +(…|ok|RESULT|P99)", "$1  $2"),
];

pub fn tests() -> Vec<Test> {
    ["text", "json"].map(|form| Test::case(a_run_of_commands, form)).into()
}

fn a_run_of_commands(form: &str) {
    let sandbox = Sandbox::new();
    sandbox.source("stable", "1", &["bridge", "loopback", "mine", "vlan"]);
    sandbox.source("cni-plugins-v2.0", "2", &["bridge", "loopback", "portmap", "unknown"]);
    sandbox.file("net.d/10.conf", r#"{"cniVersion":"1.0.0","name":"n","type":"bridge"}"#);

    let mut transcript = String::new();
    for line in COMMANDS {
        if line == "ADD" {
            let mut add = sandbox.call_command("bridge", "ADD", "0123456789abcdef");
            add.env("CNI_ARGS", "K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web").run().ok();
            continue;
        }
        let mut command = sandbox.command(line.split(' '));
        // These plugins connect no pod, and only root could find that out.
        let is_tried = ["install", "rollback", "use"].iter().any(|verb| line.starts_with(verb));
        command.args(is_tried.then_some("--no-trial"));
        command.env("SUDO_USER", "ada").env_remove("KUBERNETES_SERVICE_HOST");
        let output =
            command.args((form == "json").then_some("--json")).current_dir(sandbox.at("")).run();
        let shown =
            if form == "json" { pretty(output.json()) } else { output.stdout + &output.stderr };
        transcript += &format!("$ cni-shim {line}\n");
        transcript.extend(shown.split_inclusive('\n').filter(|line| !is_about_this_machine(line)));
        transcript += &format!("({})\n\n", output.status);
    }
    insta::with_settings!({filters => FILTERS, prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!(form, transcript.replace(&sandbox.at(""), "/"));
    });
}

fn pretty(mut json: Value) -> String {
    if let Some(warnings) = json.get_mut("warnings").and_then(Value::as_array_mut) {
        warnings.retain(|warning| !is_about_this_machine(warning.as_str().unwrap()));
    }
    format!("{json:#}\n")
}

/// The machine that runs the tests may have a runtime of its own.
fn is_about_this_machine(warning: &str) -> bool {
    warning.contains("runs plugins from")
}
