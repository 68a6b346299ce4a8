//! A fault is a shell script, run on a healthy node, and the one finding that it must cause.

use std::process::Command;

use cni_shim_lab::{Component, Output, Run, StableDir, Test, files, network};

pub const CONFLIST: &str = "/etc/cni/net.d/10-lab.conflist";

/// What every script can use. It runs in `/tmp`, and doctor is given any files `given*` there.
///
/// To the shell, an unquoted `[table]` is a pattern for one letter. With a file for each letter, a
/// script that forgets the quotes fails on every machine, and not only on some.
const PRELUDE: &str = r#"
    BIN=/opt/cni/bin NET=/etc/cni/net.d CONTAINERD=/etc/containerd/config.toml
    CNI='[plugins."io.containerd.cri.v1.runtime".cni]'
    CRI_2='plugins."io.containerd.grpc.v1.cri"'
    cd /tmp
    touch a b c d e f g h i j k l m n o p q r s t u v w x y z
    put() { file=$1; shift; mkdir -p "$(dirname "$file")"; printf '%s\n' "$@" >"$file"; }
    plugin() { install -D /tmp/source/bridge "$1"; }
    network() { put $NET/05-first.conf "{\"cniVersion\": \"1.0.0\", \"name\": \"first\", $1}"; }
    ipam() { network "\"type\": \"bridge\", \"ipam\": {\"type\": \"$1\", $2}"; }
"#;

pub struct Fault {
    /// The finding's severity and ID, or nothing for a change that only resembles a fault.
    expected: Option<(&'static str, &'static str)>,
    /// A finding that comes with it, and sorts before it.
    companion: Option<&'static str>,
    case: &'static str,
    script: String,
    says: Vec<&'static str>,
    needs_native: bool,
    cure: Option<&'static str>,
}

pub fn error(id: &'static str, case: &'static str, script: impl Into<String>) -> Fault {
    Fault { expected: Some(("error", id)), ..harmless(case, script) }
}

pub fn warning(id: &'static str, case: &'static str, script: impl Into<String>) -> Fault {
    Fault { expected: Some(("warning", id)), ..harmless(case, script) }
}

pub fn harmless(case: &'static str, script: impl Into<String>) -> Fault {
    Fault {
        expected: None,
        companion: None,
        case,
        script: script.into(),
        says: Vec::new(),
        needs_native: false,
        cure: None,
    }
}

impl Fault {
    /// The finding's path, cause or remedy must hold `text`.
    pub fn says(mut self, text: &'static str) -> Self {
        self.says.push(text);
        self
    }

    pub fn after(self, companion: &'static str) -> Self {
        Self { companion: Some(companion), ..self }
    }

    /// The remedy must name `cni-shim COMMAND`, and running it must leave no finding.
    pub fn cured_by(self, command: &'static str) -> Self {
        Self { cure: Some(command), ..self }
    }

    /// The script finds the native bundle's program at `$NATIVE`.
    pub fn with_native(self) -> Self {
        Self { needs_native: true, ..self }
    }

    pub fn id(&self) -> Option<&'static str> {
        self.expected.map(|(_, id)| id)
    }

    pub fn into_test(self) -> Test {
        let name = format!("{}::{}", self.id().unwrap_or("harmless"), self.case);
        let needs =
            [Component::Shim].into_iter().chain(self.needs_native.then_some(Component::Native));
        Test::named(name, move || self.check()).in_node().needs(needs)
    }

    fn check(self) {
        let stable = healthy_node();
        let native = if self.needs_native { Component::Native.path() } else { "".into() };
        plant(&format!("NATIVE={native:?}\n{}", self.script));
        let given = files::names("/tmp").into_iter().filter(|name| name.starts_with("given"));
        let output = stable.command(["doctor", "--json"]).args(given).current_dir("/tmp").run();

        let expected = self.expected.map(|(severity, id)| format!("{severity} {id}"));
        let expected = Vec::from_iter(self.companion.map(String::from).into_iter().chain(expected));
        assert_eq!(findings(&output), expected, "{output:?}");
        let is_error = expected.iter().any(|finding| finding.starts_with("error"));
        assert_eq!(output.status.code(), Some(is_error.into()), "{output:?}");
        let finding = &output.json()["findings"][usize::from(self.companion.is_some())];
        let parts = ["path", "definition", "cause", "remedy"].map(|key| finding[key].as_str());
        let said = parts.map(Option::unwrap_or_default).join(" ");
        for text in self.says {
            assert!(said.contains(text), "no {text:?} in: {said}");
        }
        if let Some(command) = self.cure {
            assert!(said.contains(&format!("`cni-shim {command}`")), "no {command} in: {said}");
            stable.run(command.split(' '));
            assert_eq!(findings(&stable.try_run(["doctor", "--json"])), [""; 0]);
        }
    }
}

/// A node set up for containerd 2 and k3s's default chain. Its plugins only answer VERSION.
pub fn healthy_node() -> StableDir {
    const PLUGINS: &str =
        "bandwidth bridge calico flannel host-local loopback macvlan multus portmap whereabouts";
    files::write(CONFLIST, format!("{:#}", network::flannel_chain("1.0.0")));
    network::write_flannel_subnet();
    let answer = r#"{"cniVersion": "1.0.0", "supportedVersions": ["0.3.1", "0.4.0", "1.0.0"]}"#;
    plant(&format!(
        "put $CONTAINERD 'version = 3'
         for name in {PLUGINS}; do put source/$name '#!/bin/sh' \"# $name\" \"echo '{}'\"; done
         chmod +x source/*",
        answer.replace('"', "\\\"")
    ));
    let stable = StableDir::new("/opt/cni/bin");
    stable.install("/tmp/source", "fake@1");
    stable
}

#[track_caller]
pub fn plant(script: &str) {
    Command::new("sh").arg("-ec").arg(format!("{PRELUDE}{script}")).run().ok();
}

/// The findings of `doctor --json`, each as its severity and ID.
#[track_caller]
pub fn findings(output: &Output) -> Vec<String> {
    let report = output.json();
    let findings = report["findings"].as_array().unwrap_or_else(|| panic!("{output:?}"));
    let words = |finding: &serde_json::Value| {
        ["severity", "id"].map(|key| finding[key].as_str().unwrap()).join(" ")
    };
    findings.iter().map(words).collect()
}
